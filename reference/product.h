/* What every format does with a dequantized weight, one row at a time. */
#ifndef REFERENCE_PRODUCT_H
#define REFERENCE_PRODUCT_H

#include "reference/op.h"

typedef enum bias_rule {
    BIAS_AS_GIVEN,     /* a term of the exact sum */
    BIAS_IN_X_DTYPE,   /* the same, after rounding to the type of x */
    BIAS_AFTER_F32_SUM /* added in f32 to the sum rounded to f32 */
} bias_rule;

/* Fills the output "y" from the inputs "x" and "bias". */
qc_status exact_product(const qc_call *call, weight_row *decode, bias_rule rule, qc_error *error);

/* Fills the output "weight". */
qc_status write_weight(const qc_call *call, weight_row *decode, qc_error *error);

/* Widens row `index` of a matrix, which may be strided. */
void load_row(const qc_tensor *matrix, int64_t index, float *row);
/* Rounds into row `index` of a contiguous matrix. */
void store_row(const qc_tensor *matrix, int64_t index, const float *row);

/* Room for `count` rows of the call's k values, for free(); NULL if memory ran out. */
float *allocate_rows(const qc_call *call, int count);

#endif
