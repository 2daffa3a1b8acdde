/* The worst-case error of a float sum, for vectors that cancel and overflow on purpose. */
#ifndef VERIFY_VECTORS_SUM_BOUND_H
#define VERIFY_VECTORS_SUM_BOUND_H

#include <quantcheck/ops.h>

typedef struct sum_bound {
    double error; /* the most by which a correct kernel's output may differ from the stored one */
    bool near_overflow; /* a correct kernel may land on either side of the output's range */
} sum_bound;

/* One for each element of a planned product's y, for free(). QC_ERROR_UNSUPPORTED says why a kernel
 * with this accumulator cannot be judged on the call. */
qc_status sum_bounds(const qc_call *call, qc_dtype accumulate, sum_bound **bounds, qc_error *error);

#endif
