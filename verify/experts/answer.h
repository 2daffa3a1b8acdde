/* The answer of `gemm_experts`, put together from those of ordinary products. */
#ifndef VERIFY_EXPERTS_ANSWER_H
#define VERIFY_EXPERTS_ANSWER_H

#include "verify/suite.h"

/* One slot's part in a row of y. */
typedef struct slot_answer {
    const problem *drawn;
    int64_t drawn_row, first_column; /* where the expert's outputs lie in the drawn problem's */
    float weight;
    /* The most that adding up the row's slots can lose of this one, as a share of its size. */
    double summing_loss;
} slot_answer;

/* Gives `p` the kinds of answer that `drawn` has, unless it has them. Its rows are 0 under top-k,
 * and otherwise NaN, as padding rows are once they have been fetched. */
qc_status answer_start(problem *p, const problem *drawn, qc_error *error);

qc_status answer_add(problem *p, int64_t row, const slot_answer *slot, qc_error *error);

#endif
