/* `gemm_quantized` and `gemm_experts`, made of calls of a backend's ordinary groupwise product. */
#ifndef KERNELS_HOST_DERIVED_H
#define KERNELS_HOST_DERIVED_H

#include "kernels/host/table.h"

enum {
    /* The ordinary product gets at most so many rows at a time, which bounds the workspace. */
    PART_ROWS = 256
};

static inline const host_op *ordinary_product(const qc_call *call) {
    return ((const host_context *)call->context)->ordinary;
}

/* Both lack a format. `ordinary` must outlive them, and take an f32 x, or give an f32 y, whatever
 * the call's dtype is. */
host_op host_quantized_product(const host_op *ordinary);
host_op host_experts_product(const host_op *ordinary);

#endif
