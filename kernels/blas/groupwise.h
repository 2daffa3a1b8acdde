/* The products of every groupwise format. Panels hold the very weights that `dequantize` gives. */
#ifndef KERNELS_BLAS_GROUPWISE_H
#define KERNELS_BLAS_GROUPWISE_H

#include "kernels/host/groupwise.h"

/* A product that reads a groupwise layer's codes, so that the dense layer is never stored. */
typedef struct fused_product {
    size_t (*workspace_bytes)(const qc_call *call, const host_layer *layer);
    /* If `x_map` is not NULL, `x` has been gathered through it already. */
    qc_status (*run)(const qc_call *call, const host_layer *layer, const qc_tensor *x,
                     const int32_t *x_map, qc_error *error);
    bool needs_open_layer; /* `run` decodes the call's own tensors, and not a prepared copy */
} fused_product;

extern const fused_product blas_fused_product;

qc_status blas_add_groupwise_products(host_table *table, qc_error *error);

#endif
