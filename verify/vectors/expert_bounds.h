#ifndef VERIFY_VECTORS_EXPERT_BOUNDS_H
#define VERIFY_VECTORS_EXPERT_BOUNDS_H

#include "verify/vectors/sum_bound.h"

/* As sum_bounds, for `gemm_experts`. */
qc_status expert_sum_bounds(const qc_call *call, qc_dtype accumulate, sum_bound **bounds,
                            qc_error *error);

#endif
