/* The list of all that `blas` runs. Another CPU backend starts from it, and replaces the products
 * that it improves. */
#ifndef KERNELS_BLAS_PRODUCTS_H
#define KERNELS_BLAS_PRODUCTS_H

#include "kernels/host/table.h"

qc_status blas_add_operations(host_table *table, qc_error *error);

#endif
