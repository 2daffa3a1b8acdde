/* What the probes share.
 *
 * Their arguments for exactness use these symbols:
 *
 *     p   the significand bits of the narrower of y and the accumulator: 24, 11 or 8
 *     q   a weight's level, and z its zero point; both are whole numbers
 *     R   the reach, which none of |q|, |z| and |q - z| exceeds: 2^b for plain codes of b bits
 *     s   a column's unit, which is a power of two. A column is the weights of one output
 *
 * They all rest on one rule. If every term of a sum is a whole multiple of s, and the terms'
 * magnitudes add up to at most 2^p * s, then every partial sum, in any order, is a whole multiple
 * of s that p bits can hold. No addition rounds. */
#ifndef VERIFY_PROBES_DRAWING_H
#define VERIFY_PROBES_DRAWING_H

#include "base/half.h"
#include "base/sizes.h"
#include "verify/probes/probes.h"
#include "verify/random_values.h"

enum {
    F32_INTEGERS = (1 << 24) - 1, /* f32 holds every whole number up to this one */
    /* Every finite value of the type is below 2 to this power. bf16 has the range of f32. */
    F16_EXPONENT_LIMIT = 16,
    F32_EXPONENT_LIMIT = 128,
    /* Below this many weights, threads cost more than they save. */
    THREADED_WEIGHTS = 1 << 19
};

/* With these units, weights are normal and the sparse probes' sums are finite, even in f16. */
#define SPARSE_UNITS ((exponent_range){-9, -2})

static inline int min_int(int a, int b) {
    return a < b ? a : b;
}

/* For a positive value. */
static inline int bit_length(int64_t value) {
    return (int)sizeof value * BYTE_BITS - __builtin_clzll((uint64_t)value);
}

static inline float round_to_digits(float value, int digits) {
    int shift = digits - 1 - ilogbf(value);
    return ldexpf(rintf(ldexpf(value, shift)), -shift);
}

static inline qc_dtype scale_dtype_of(const probe_operands *o) {
    return o->layer->layout.dims.scale_dtype;
}

static inline int32_t top_code(const probe_operands *o) {
    return o->model.weight_levels.count - 1;
}

/* R. Some formats have a zero point that lies one beyond the last level. */
static inline int64_t weight_reach(const probe_operands *o) {
    return o->model.weight_levels.largest + o->model.has_zero_points;
}

/* The code that makes W[n, k] zero. */
static inline uint8_t zero_code_at(const probe_operands *o, int64_t n, int64_t k) {
    return code_of_level(&o->model.weight_levels, (int32_t)o->zeros[group_at(o, n, k)]);
}

/* Every value that both types can hold is below 2 to this power, with the model's margin. */
int exponent_limit(const probe_operands *o, qc_dtype a, qc_dtype b);

/* Drawing the layer. */

float column_unit(const probe_operands *o, int64_t n, exponent_range units);
/* Each scale is s, 2s, -s or -2s. A norm is s. */
void draw_scales(probe_operands *o, exponent_range units);
void draw_zeros(probe_operands *o, int32_t lowest, int32_t highest);
/* Draws only zero points for which some code gives a weight of 0, so that |q - z| is at most the
 * largest level. */
void draw_zeros_among_levels(probe_operands *o);
/* A kernel may decline zero points by looking at them, so an asymmetric case has to have one that
 * is not the middle one. */
void ensure_asymmetry(const probe_operands *o);
void draw_codes(probe_operands *o);
/* Draws scales, any zero points and any codes. */
void draw_layer(probe_operands *o, exponent_range units);
/* Draws quantized Gaussian weights, whose scales have so many significant bits, and a bias. */
void draw_gaussian_layer(probe_operands *o, int scale_digits);
/* Only its scales, zero points and bias, for levels of that deviation. */
void draw_gaussian_groups(probe_operands *o, float code_deviation, int scale_digits);
/* Draws a bias with all the bits that fit. */
void draw_full_bias(probe_operands *o);
/* The most bits of a scale that leave q * scale, z * scale and the weight exact in each of the
 * case's types. */
int exact_scale_digits(const probe_operands *o);

/* Drawing x. */

/* How many terms of up to 2R units a sum of p bits can take, with 2R units to spare for a bias. It
 * is at least 1, and at most K. */
int64_t sparse_term_count(const probe_operands *o);
/* Gives row m that many values of 1 or -1, and the factor. */
void draw_sparse_row(probe_operands *o, int64_t m, int64_t count, float factor);

/* The constant that a kernel may add to the codes, and carry through the sum of one group. */
int64_t carried_constant(const probe_operands *o);
/* The most that `count` values of 1 in a row of x, `together` of them in one group, can add to a
 * partial sum in f32, in units of s. A row whose values cost at most F32_INTEGERS cannot round. */
int64_t f32_sum_cost(const probe_operands *o, int64_t count, int64_t together);
/* Fills row m with whole numbers other than 0, up to `largest` in magnitude. They are smaller, or
 * in the end fewer, if the row would otherwise cost more than `budget`. Returns its cost. */
int64_t draw_dense_row(probe_operands *o, int64_t m, int64_t largest, int64_t budget);
/* Fills row m with any of the levels of x's table. */
void draw_row_of_levels(probe_operands *o, int64_t m);

/* Draws a realistic x, in x's type. Rows shrink if terms of x times `largest_term` could overflow
 * f16.
 */
void draw_untidy_x(probe_operands *o, product_probe probe, float largest_term);
/* Puts a NaN into every third row of `x`, which is [m, k]. */
void plant_nans(probe_operands *o, float *x);

/* The probes, by file. */

void probe_sparse_x(probe_operands *o);
void probe_sparse_w(probe_operands *o);
void probe_isolation(probe_operands *o);
void probe_outliers(probe_operands *o);
void probe_spread(probe_operands *o);

void probe_dense(probe_operands *o);
void probe_dense_wide(probe_operands *o);
void probe_dense_top(probe_operands *o);

void probe_bits_x(probe_operands *o);
void probe_bits_scale(probe_operands *o);
void probe_bits_zero(probe_operands *o);
void probe_bits_table(probe_operands *o);
void probe_bits_bias(probe_operands *o);

void probe_high_x(probe_operands *o);
void probe_high_scale(probe_operands *o);
void probe_low_x(probe_operands *o);
void probe_low_scale(probe_operands *o);

void probe_gaussian(probe_operands *o);
void probe_gaussian_x(probe_operands *o);
void probe_dense_scale(probe_operands *o);

void probe_realistic(probe_operands *o);
void probe_realistic_x(probe_operands *o);

#endif
