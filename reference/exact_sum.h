/* A sum with no rounding and so no order: a fixed-point number wide enough for any product of four
 * f32 values. The product of two f32 values is exact as a double, which is how terms arrive. */
#ifndef REFERENCE_EXACT_SUM_H
#define REFERENCE_EXACT_SUM_H

#include <stdint.h>

enum {
    EXACT_SUM_DIGITS = 46
};

/* Zero-initialise it. */
typedef struct exact_sum {
    /* Base 2^32, lowest first. Carries wait in the upper halves. */
    int64_t digits[EXACT_SUM_DIGITS];
    int32_t terms_since_carry;
    /* The IEEE sum of the infinite and NaN terms, or 0. */
    double non_finite;
} exact_sum;

/* A finite term is a multiple of 2^-700, of magnitude at most 2^600. */
void exact_sum_add(exact_sum *sum, double term);

/* Adds a[i] * b[i] for each i. */
void exact_sum_add_products(exact_sum *sum, const float *a, const float *b, int64_t count);

void exact_sum_multiply(exact_sum *sum, float factor);

/* The sum rounded to odd: rounding that to f32, f16 or bf16 equals rounding the sum once, and
 * comparing it with a number of at most 52 bits equals comparing the sum. Zero is +0. */
double exact_sum_value(const exact_sum *sum);

#endif
