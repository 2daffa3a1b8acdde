/* From the tensors of an ordinary product to those of `gemm_experts`. */
#ifndef VERIFY_EXPERTS_STACKING_H
#define VERIFY_EXPERTS_STACKING_H

#include "formats/experts.h"
#include "verify/unpacked.h"

/* The call in which each expert has a layer like that of `ordinary`, and x as many rows: for each
 * expert if the routing is masked. It is not planned, and has no data. */
qc_call stacked_call(const qc_call *ordinary, int64_t experts, routing_kind kind, int64_t slots);

/* Both are contiguous, and in host memory. */
void set_expert_part(const qc_tensor *stack, int64_t expert, const qc_tensor *part);

/* Adds to `unpacked`, which has the call, every expert's plain arrays along a leading axis. */
qc_status stack_plain_arrays(const qc_call *call, unpacked_call *unpacked, qc_error *error);

#endif
