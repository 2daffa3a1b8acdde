/* Fast answers for products, from OpenBLAS. */
#ifndef VERIFY_ORACLE_H
#define VERIFY_ORACLE_H

#include "base/sizes.h"
#include "verify/suite.h"

/* Writes row n of W and, unless `parts` is NULL, the size of what a kernel may subtract to get each
 * weight. Threads call it at once. */
typedef void weight_row_writer(const void *context, int64_t n, float *weights, float *parts);

/* y[m, n] = x[m, k] * W[n, k]^T + bias[n]. */
typedef struct product {
    int64_t m, n, k;
    const float *x;
    const float *bias;   /* may be NULL */
    const float *weight; /* W, or NULL if `row` gives it */
    weight_row_writer *row;
    const void *context;
    const float *x_parts; /* NULL, or what `parts` are to the weights; for oracle_sums */
} product;

/* For a product whose every partial sum is exact in f32. Allocates y, rounded to `dtype`. */
qc_status oracle_exact(const product *p, qc_dtype dtype, qc_tensor *y, qc_error *error);

/* Each is [m, n]. */
typedef struct product_sums {
    double *sum;           /* without the bias */
    double *weight_square; /* |x o w|^2 */
    double *part_square;   /* |x o parts|^2; a plain `weight` is its own part */
} product_sums;

qc_status oracle_sums(const product *p, product_sums *sums, qc_error *error);
void product_sums_free(product_sums *sums);

#endif
