/* The exact probes that look like real data, for kernels that are careful only with data that does
 * not. x is Gaussian, rounded to the finest grid on which no sum can round. */
#include "verify/probes/drawing.h"

enum {
    GAUSSIAN_SCALE_DIGITS = 3,
    /* The scales of the probes with one term lie around 2 to this power, as real ones do. */
    SCALE_EXPONENT = -7,
    /* x keeps this many bits where the scales take the rest. */
    LEAST_X_DIGITS = 3,
    /* A row reaches this many of its deviations. */
    DEVIATIONS = 4
};

/* The magnitude of a Gaussian averages 0.8 deviations. The margin lets most rows fit at once. */
static const double MEAN_MAGNITUDE = 0.9;

/* The largest that a partial sum can be, with scales of 1, if the magnitudes in a row of x add up
 * to `in_row`, and those of one group to `in_group`. A kernel may sum x * level and x * zero apart,
 * and may carry a constant through one group at a time. */
static int64_t largest_partial_sum(const probe_operands *o, int64_t in_row, int64_t in_group) {
    /* A group that runs across columns may meet the values of two groups of x. */
    int64_t groups_met = o->row_groups ? 1 : 2;
    return in_row * weight_reach(o) + groups_met * in_group * carried_constant(o);
}

static int64_t row_cost(const probe_operands *o, const float *x) {
    int64_t in_row = 0;
    int64_t in_group = 0;
    int32_t *group_totals = o->scratch;
    memset(group_totals, 0, 2 * (size_t)o->k * sizeof *group_totals);
    for (int64_t k = 0; k < o->k; k++) {
        int32_t *total = &group_totals[o->layer->group_of[k]];
        in_row += (int64_t)fabsf(x[k]);
        *total += (int32_t)fabsf(x[k]);
        in_group = max_i64(in_group, *total);
    }
    return largest_partial_sum(o, in_row, in_group);
}

/* The deviation, in steps of x's grid, at which a row costs about `budget`. */
static double affordable_deviation(const probe_operands *o, int64_t budget) {
    int64_t row_of_ones = largest_partial_sum(o, o->k, min_i64(o->group_size, o->k));
    return (double)budget / (MEAN_MAGNITUDE * (double)row_of_ones);
}

/* Draws whole numbers of up to `x_digits` bits, for scales that are whole numbers below
 * 2^scale_digits in some unit. Every partial sum is then a whole number below 2^24 of that unit.
 * The rows' factor is a power of two, which gives x a deviation near 1 and moves no significand. */
static void draw_rows_on_grid(probe_operands *o, int x_digits, int scale_digits) {
    int64_t budget = F32_INTEGERS >> scale_digits;
    float largest = ldexpf(1, x_digits);
    double deviation = fmax(fmin(affordable_deviation(o, budget), (double)largest / DEVIATIONS), 1);
    for (int64_t m = 0; m < o->m; m++) {
        float *x = o->x + m * o->k;
        for (int64_t k = 0; k < o->k; k++) {
            float value = rintf((float)deviation * rng_gaussian(&o->random));
            x[k] = fmaxf(-largest, fminf(value, largest));
        }
        /* Halving toward zero ends at a row of zeros, which costs nothing. */
        while (row_cost(o, x) > budget) {
            for (int64_t k = 0; k < o->k; k++) {
                x[k] = truncf(x[k] / 2);
            }
        }
        o->row_factors[m] = ldexpf(1, -ilogb(deviation));
    }
}

/* The codes are Gaussian. The scales have a few bits and lie within two binades, so they are whole
 * multiples of one unit, and need one bit more than that. No weight rounds, the sum is exact in
 * f32, and it is rounded once, to the type of y. */
void probe_gaussian(probe_operands *o) {
    int digits = min_int(exact_scale_digits(o), GAUSSIAN_SCALE_DIGITS);
    draw_gaussian_layer(o, digits);
    float least = o->scales[0];
    for (int64_t i = 0; i < o->group_count; i++) {
        least = fminf(least, o->scales[i]);
    }
    float beyond_two_binades = ldexpf(1, ilogbf(least) + 2);
    for (int64_t i = 0; i < o->group_count; i++) {
        o->scales[i] /= o->scales[i] >= beyond_two_binades ? 2 : 1;
    }
    if (o->bias) {
        memset(o->bias, 0, (size_t)o->n * sizeof *o->bias);
    }
    draw_rows_on_grid(o, significand_bits(o->model.dtype), digits + 1);
}

/* Gives each column one weight, in which the level, the zero point and their difference are 0 or
 * powers of two. An output is then one value of x times one scale. */
static void draw_single_weights(probe_operands *o, int scale_digits) {
    const operand_model *model = &o->model;
    for (int64_t i = 0; i < o->group_count; i++) {
        o->scales[i] = ldexpf(full_significand(&o->random, scale_digits), SCALE_EXPONENT);
        o->zeros[i] = (float)model->middle_zero;
    }
    uint8_t zero_code = code_of_level(&model->weight_levels, model->middle_zero);
    uint8_t choices[MAX_LEVELS];
    int32_t count = list_power_of_two_codes(&model->weight_levels, model->middle_zero, choices);
    memset(o->codes, zero_code, (size_t)(o->n * o->k));
    for (int64_t n = 0; n < o->n; n++) {
        uint8_t *code = &o->codes[n * o->k + o->order[n % o->k]];
        while (*code == zero_code) {
            *code = choices[rng_below(&o->random, count)];
        }
    }
}

/* Without zero points a kernel sums nothing but the one term, so x needs no common grid. No value
 * is so small that its term would be subnormal in f16. */
static void draw_floating_rows(probe_operands *o) {
    float least = ldexpf(1, min_exponent(QC_F16) - SCALE_EXPONENT);
    for (int64_t i = 0; i < o->m * o->k; i++) {
        float value = rng_gaussian(&o->random);
        o->x[i] = round_to_digits(copysignf(fmaxf(fabsf(value), least), value), o->sum_digits);
    }
}

/* The scales are powers of two, so y reads back an x that has all the bits which y and the
 * accumulator hold. */
void probe_gaussian_x(probe_operands *o) {
    draw_single_weights(o, 1);
    if (o->model.has_zero_points) {
        draw_rows_on_grid(o, o->sum_digits, 0);
    } else {
        draw_floating_rows(o);
    }
}

/* The scales have as many bits as a dense row of x leaves room for. The bits of x and of the scale
 * together fit y and the accumulator, so the one term of each output does not round. */
void probe_dense_scale(probe_operands *o) {
    int beside_a_row = ilogb(fmax(affordable_deviation(o, F32_INTEGERS), 1)) - 1;
    int digits = min_int(beside_a_row, o->sum_digits - LEAST_X_DIGITS);
    digits = min_int(digits, significand_bits(scale_dtype_of(o)));
    if (digits <= 1) {
        probe_gaussian_x(o);
        return;
    }
    draw_single_weights(o, digits);
    draw_rows_on_grid(o, o->sum_digits - digits, digits);
}
