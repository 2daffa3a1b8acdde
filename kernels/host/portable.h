/* The primitives in plain C, for any processor. */
#ifndef KERNELS_HOST_PORTABLE_H
#define KERNELS_HOST_PORTABLE_H

#include "kernels/host/primitives.h"

extern const host_primitives portable_primitives;

#endif
