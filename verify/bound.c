/* The bound on one output of a product whose sums round.
 *
 * The worst case, K * u * sum |x * w|, would pass nearly anything. But each sign in x is a fair
 * coin, and the errors of rounding W do not depend on it, so errors add up as a 2-norm. Let
 *
 *     r     the number of values in the output's row of x that are not 0
 *     u     2^-p, for the significand bits p of the narrowest of x, the scales and the accumulator
 *     u_a   the same for the accumulator, and u_y for the narrower of it and the output
 *     V     the 2-norm of the terms x * w
 *     A     the 2-norm of x * a, where a weight's part a is the most that the numbers which a
 *           kernel may subtract to get w can be together
 *     S, B  the exact sum, and the bias
 *
 * To first order in u, the error has four parts.
 *
 * 1. Rounding W. The format and the kernel round w up to i times between them, and its parts up to
 *    j times. The error is a sum of fixed amounts with random signs, which by Hoeffding's lemma is
 *    sub-Gaussian with the scale
 *        E1 = u * (i * V + j * A).
 *
 * 2. Sums in f32. An addition may truncate, and lose up to 2^-23 of a partial sum. That is always
 *    toward zero, so the losses grow as r. A partial sum is sub-Gaussian with a scale of at most
 *    sqrt(2) * A, and so is their mean size. A constant of 128, added to codes of b bits and
 *    carried through groups of g, has sums of its own:
 *        E2 = 2^-23 * ((r + 2) * (sqrt(2) * A + |B|) + 256 * 2^-b * sqrt(min(g, r) * r) * A).
 *
 * 3. Sums in 16 bits, if they are declared. They round to nearest, and are assumed to do so without
 *    bias, so the errors grow as sqrt(r). This is a product of two sub-Gaussian variables, whose
 *    tail is exponential:
 *        E3 = u_a * (sqrt(r) + 2) * (V + |B|).
 *
 * 4. The output. Rounding the sum, the bias and their total costs at most
 *        E4 = u_y * (|S| + |B| + |S + B|).
 *
 * A tensor core's running sum of P bits, over spans of L terms, adds to two of them. With
 * e = 2^(1 - P), E2 gains 2 * e * min(L / 16, r) * V, and E3 gains e * sqrt(min(L, r)) * V. Over a
 * long span that leaves little of the bound, but on rows with few values it stays tight. Each
 * rounding may also lose one step of a tiny value.
 *
 * An element must lie within 8 * (E1 + E2) + 35 * E3 + E4. Chernoff's bound gives the two factors.
 *
 * That takes every rounding at its worst, so a second limit holds the errors to their average. An
 * element's excess is its error less E4, and its deviation is the 2-norm of the standard deviations
 * of the other parts, if the bits that a rounding drops are evenly spread. Over M rows, the rms of
 * excess / deviation may not pass sqrt(1 + 2 * sqrt(25 / M) + 50 / M). That is Laurent and
 * Massart's bound for M independent variables: 7.8 for one row, and 1.17 for 1025. */
#include "verify/bound.h"

#include "base/status.h"
#include "base/tensor.h"

/* How many of its own scales each kind of error may reach: a sub-Gaussian sum, and a product of
 * two. Each is exceeded with a probability below 2e-13. */
static const double GAUSSIAN_TAIL = 8;
static const double PRODUCT_TAIL = 35;
/* The rms exceeds its limit with a probability below exp(-RMS_TAIL). */
static const double RMS_TAIL = 25;

/* The limit on one element lets a kernel carry this constant, with every step as bad as it can be.
 */
static const double ELEMENT_CODE_OFFSET = 128;
/* A rounding to nearest errs evenly within half a step, so its variance is at most u^2 / 3 of the
 * square of the value. */
static const double ROUNDING_VARIANCE = 1.0 / 3;
/* A truncation loses half a step on average, and a step is 2u at the start of a binade and u at its
 * end: 0.72u over values that are spread over several. This leaves a margin. */
static const double MEAN_TRUNCATION = 0.8;
/* Over so many columns the errors of rounding the weights come close to their variance. */
enum {
    AVERAGING_COLUMNS = 64,
    /* Beside the additions, a term is rounded as a product, and where sums are scaled and joined.
     */
    FINAL_STEPS = 6,
    /* A tensor core adds at least so many products in one step. */
    STEP_TERMS = 16
};

/* What one rounding may lose of a tiny value. Only f16 has to keep its subnormals. */
static double least_step(qc_dtype dtype) {
    return dtype == QC_F16 ? 0x1p-24 : 0x1p-126;
}

/* What multiplies each quantity of an element, in the three kinds of error. */
typedef struct row_factors {
    double weights, parts, bias, floor;  /* sub-Gaussian */
    double narrow_sums, narrow_floor;    /* of a 16-bit accumulator */
    double output_rounding, output_step; /* certain */
    /* The same for the standard deviation of the error. */
    double weight_deviation, part_deviation, sum_deviation, narrow_deviation, narrow_bias_deviation;
    /* Of a running sum that is cut to fewer bits than f32 has: each a multiple of V. */
    double cut_sums, cut_terms;
} row_factors;

/* The errors that the contract's own roundings cause on average, where the limit on one element
 * takes each rounding at its worst. */
static void add_deviations(const arithmetic *a, const product *whole, double terms, double u,
                           row_factors *f) {
    f->weight_deviation = u * a->weight_roundings;
    f->part_deviation = u * a->part_roundings;
    if (a->has_independent_scales && whole->n >= AVERAGING_COLUMNS) {
        /* Variances add. q * s and z * s are each about half of a weight's part. */
        f->weight_deviation = u * sqrt(ROUNDING_VARIANCE * a->weight_roundings);
        f->part_deviation = u * sqrt(ROUNDING_VARIANCE * a->part_roundings / 2);
    }
    /* A term stays in the partial sums from its turn on. If no term stands out, it is in half of
     * them on average, and in 1 / sqrt(3) of them in the mean square. */
    double share = a->has_uniform_rows ? 0.5 : 1;
    double rms_share = a->has_uniform_rows ? sqrt(1.0 / 3) : 1;
    double offset = a->has_offset_codes ? ldexp(CODE_OFFSET, -a->bits) : 0;
    double in_group = fmin((double)a->group_size, terms);
    f->sum_deviation = MEAN_TRUNCATION * unit_roundoff(QC_F32) *
                       (rms_share * (terms + offset * in_group) + FINAL_STEPS * (1 + offset));
    if (a->accumulate != QC_F32) {
        double step = unit_roundoff(a->accumulate) * sqrt(ROUNDING_VARIANCE);
        f->narrow_deviation = step * sqrt(share * terms + FINAL_STEPS);
        f->narrow_bias_deviation = step * sqrt(terms + FINAL_STEPS);
    }
}

/* Each step cuts the running sum twice, always toward zero. It cuts each product too, by an amount
 * that follows the running sum, with the product's own sign. Spans are independent. */
static void add_running_sum(const running_sum *sum, double terms, row_factors *f) {
    if (sum->bits == 0 || sum->bits >= significand_bits(QC_F32)) {
        return;
    }
    double last_bit = ldexp(1, 1 - sum->bits);
    double steps = ceil((double)sum->span / STEP_TERMS);
    f->cut_sums = 2 * last_bit * fmin(steps, terms);
    f->cut_terms = last_bit * sqrt(fmin((double)sum->span, terms));
}

static row_factors factors_of(const arithmetic *a, const product *whole, const float *x) {
    double terms = 0; /* adding a zero never rounds */
    double square = 0;
    for (int64_t i = 0; i < whole->k; i++) {
        terms += x[i] != 0;
        square += (double)x[i] * (double)x[i];
    }
    double u =
        fmax(fmax(unit_roundoff(a->output), unit_roundoff(a->scale)), unit_roundoff(a->accumulate));
    double step =
        fmax(fmax(least_step(a->output), least_step(a->scale)), least_step(a->accumulate));
    double truncation = 2 * unit_roundoff(QC_F32);
    double offset = a->has_offset_codes ? ldexp(ELEMENT_CODE_OFFSET, -a->bits) : 0;
    double offset_terms = 2 * offset * sqrt(fmin((double)a->group_size, terms) * terms);
    row_factors f = {
        .weights = u * a->weight_roundings,
        .parts = u * a->part_roundings + truncation * (M_SQRT2 * (terms + 2) + offset_terms),
        .bias = truncation * (terms + 2),
        .floor = step * sqrt(square) * (a->weight_roundings + 2 * a->part_roundings) / 2 +
                 2 * terms * least_step(QC_F32),
        .output_rounding = fmax(unit_roundoff(a->output), unit_roundoff(a->accumulate)),
        .output_step = least_step(a->output),
    };
    if (a->accumulate != QC_F32) {
        f.narrow_sums = unit_roundoff(a->accumulate) * (sqrt(terms) + 2);
        f.narrow_floor = least_step(a->accumulate) * (sqrt(terms) + 2);
    }
    add_running_sum(&a->running_sum, terms, &f);
    add_deviations(a, whole, terms, u, &f);
    return f;
}

static double two_norm(const double *values, size_t count) {
    double square = 0;
    for (size_t i = 0; i < count; i++) {
        square += values[i] * values[i];
    }
    return sqrt(square);
}

static void bound_row(const product *terms, const arithmetic *a, const product_sums *sums,
                      int64_t m, const problem *p) {
    row_factors f =
        factors_of(a, terms, (terms->x_parts ? terms->x_parts : terms->x) + m * terms->k);
    double output_u = unit_roundoff(a->output);
    for (int64_t n = 0; n < terms->n; n++) {
        int64_t i = m * terms->n + n;
        double bias = terms->bias ? (double)terms->bias[n] : 0;
        double y = sums->sum[i] + bias;
        double weights = sqrt(sums->weight_square[i]);
        double parts = sqrt(sums->part_square[i]);
        double gaussian =
            (f.weights + f.cut_sums) * weights + f.parts * parts + f.bias * fabs(bias) + f.floor;
        double narrow =
            f.narrow_sums * (weights + fabs(bias)) + f.cut_terms * weights + f.narrow_floor;
        double certain =
            f.output_rounding * (fabs(sums->sum[i]) + fabs(bias) + fabs(y)) + 2 * f.output_step;
        ((double *)p->expected[0].data)[i] = y;
        tensor_set_float(&p->bound[0], i,
                         (float)(GAUSSIAN_TAIL * gaussian + PRODUCT_TAIL * narrow + certain));
        const double sources[] = {f.weight_deviation * weights,
                                  f.part_deviation * parts,
                                  f.sum_deviation * parts + f.bias * fabs(bias),
                                  f.narrow_deviation * weights,
                                  f.narrow_bias_deviation * bias,
                                  (f.cut_sums + f.cut_terms) * weights};
        double deviation = two_norm(sources, LENGTH(sources)) + f.floor + f.narrow_floor;
        tensor_set_float(&p->deviation, i, (float)fmin(deviation, gaussian + narrow));
        /* Without a bias, the sum is rounded only once. */
        double once = f.output_rounding * fabs(y) + 2 * f.output_step;
        bool rounds_once = bias == 0 && a->accumulate == QC_F32;
        tensor_set_float(&p->rounding, i, (float)(rounds_once ? once : certain));
        tensor_set_float(&p->unit, i, (float)(output_u * sqrt(weights * weights + bias * bias)));
    }
}

qc_status bound_product(const product *terms, const arithmetic *a, problem *p, qc_error *error) {
    p->expected[0] = matrix_view(NULL, QC_F64, terms->m, terms->n);
    p->bound[0] = p->deviation = p->rounding = p->unit =
        matrix_view(NULL, QC_F32, terms->m, terms->n);
    qc_tensor *tensors[] = {&p->expected[0], &p->bound[0], &p->deviation, &p->rounding, &p->unit};
    for (size_t i = 0; i < LENGTH(tensors); i++) {
        TRY(qc_tensor_allocate(tensors[i], error));
    }
    product_sums sums;
    TRY(oracle_sums(terms, &sums, error));
    for (int64_t m = 0; m < terms->m; m++) {
        bound_row(terms, a, &sums, m, p);
    }
    product_sums_free(&sums);
    /* Rows are independent, but one row's errors may all move together. */
    double tail = RMS_TAIL / (double)terms->m;
    p->rms_limit = sqrt(1 + 2 * sqrt(tail) + 2 * tail);
    return QC_OK;
}
