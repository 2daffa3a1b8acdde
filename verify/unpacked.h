/* The extra inputs "q", "zeros", "levels", "scales" and "mins", for kernels that pack the codes
 * their own way. */
#ifndef VERIFY_UNPACKED_H
#define VERIFY_UNPACKED_H

#include <quantcheck/ops.h>

/* A planned call in host memory, with those of them that its operation has. The first two have the
 * format's `plain_form`. Zero points that are floats keep their type. Every layer of a format with
 * zero points gets `zeros`, even one that stores none, unless its groups run across rows. */
typedef struct unpacked_call {
    qc_call call;
    qc_tensor codes, zeros;
    /* In a format with no zero points and unsigned codes, W = levels[q] * scales - mins. All are
     * f32. `scales` is left out if the format has a tensor of that name, or groups run across rows.
     */
    qc_tensor levels, scales, mins;
    qc_tensor stacks[QC_MAX_INPUTS]; /* in `gemm_experts`, each array of all the experts */
} unpacked_call;

/* `unpacked` is fit for unpacked_call_free even on failure. */
qc_status unpacked_call_make(const qc_call *call, unpacked_call *unpacked, qc_error *error);
void unpacked_call_free(unpacked_call *unpacked);

#endif
