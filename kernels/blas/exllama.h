/* GPTQ's exllama operation, around a backend's own fused product. */
#ifndef KERNELS_BLAS_EXLLAMA_H
#define KERNELS_BLAS_EXLLAMA_H

#include "kernels/blas/groupwise.h"

/* Otherwise the call reconstructs the dense layer in `temp_dq`, and multiplies that. */
bool exllama_is_fused(const qc_call *call);
size_t exllama_bytes(const qc_call *call, const fused_product *fused);
qc_status exllama_run(const qc_call *call, const fused_product *fused, qc_error *error);

extern const host_op blas_exllama_ops[];

#endif
