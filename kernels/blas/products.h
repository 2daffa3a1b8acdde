/* The OpenBLAS products. Another CPU backend starts from them and replaces those it improves. */
#ifndef KERNELS_BLAS_PRODUCTS_H
#define KERNELS_BLAS_PRODUCTS_H

#include "kernels/host/table.h"

/* Fills the table with every operation. */
void blas_table_init(host_table *table, const char *name, const host_primitives *primitives);

extern const host_op blas_grouped_ops[], blas_exllama_ops[], blas_orbit_ops[], blas_dense_ops[];

/* A product that reads a grouped layer's codes. */
typedef struct grouped_product {
    size_t (*workspace_bytes)(const qc_call *call);
    /* If `x_map` is not NULL, `x` has been gathered through it already. */
    qc_status (*run)(const qc_call *call, const qc_tensor *x, const int32_t *x_map,
                     qc_error *error);
} grouped_product;

extern const grouped_product blas_grouped_product;

/* The exllama operation around a backend's own fused product. */
bool exllama_is_fused(const qc_call *call);
size_t exllama_bytes(const qc_call *call, const grouped_product *fused);
qc_status exllama_run(const qc_call *call, const grouped_product *fused, qc_error *error);

#endif
