/* The operations that are not products, which all CPU backends share. */
#ifndef KERNELS_HOST_CODECS_H
#define KERNELS_HOST_CODECS_H

#include "kernels/host/table.h"

/* Adds `dequantize` for every groupwise format, and the tuned quantizers and packers. */
qc_status host_add_codecs(host_table *table, qc_error *error);

#endif
