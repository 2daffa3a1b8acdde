/* The products of every groupwise format, on weights that `prepare` has repacked. x is widened to
 * f32 and never rounded. */
#ifndef KERNELS_X86_GROUPWISE_H
#define KERNELS_X86_GROUPWISE_H

#include "kernels/host/table.h"

qc_status x86_add_groupwise_products(host_table *table, qc_error *error);

#endif
