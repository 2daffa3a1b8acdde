/* Listing one groupwise product under all the names that it serves. */
#ifndef KERNELS_HOST_PRODUCTS_H
#define KERNELS_HOST_PRODUCTS_H

#include "kernels/host/table.h"

/* Adds `product`, which must outlive the table, as each of the format's groupwise products, and the
 * operations derived from it. It leaves out a product with scratch tensors, since only a kernel of
 * its own would know what to put in them. `partial` is that of each host_op. */
qc_status host_add_products(host_table *table, const weight_format *format, const host_op *product,
                            bool partial, qc_error *error);

#endif
