/* The answer of W4A4's integer product. */
#ifndef VERIFY_OPERATIONS_INT8_H
#define VERIFY_OPERATIONS_INT8_H

#include "verify/operations/allowance.h"

/* The activations' side of gemm_int8 or linear_int8. */
typedef struct int8_rows {
    const code_range *codes; /* [m, k] */
    const float *norms;      /* [m] */
    double norm_error;
    bool bounded; /* the kernel may round the epilogue in its own order */
} int8_rows;

/* Sets the expected y, its bound if there is one and, if `with_acc`, the expected acc. */
qc_status int8_answer(const int8_rows *rows, bool with_acc, problem *p, qc_error *error);

#endif
