/* The probes in which every term counts. They need an f32 accumulator.
 *
 * Every term is a whole multiple of one power of two, its column's unit. A row of x is kept so
 * small that no partial sum reaches 2^24 units, by any correct method, so f32 holds each exactly.
 * There is no bias. The sum is then rounded once, to the type of y, and so alike in every kernel.
 */
#include "verify/probes/drawing.h"

enum {
    SMALL_X = 7,
    BYTE_X = 127,
    /* This is more than TF32 keeps. A full f32 significand would leave no room for the weight. */
    WIDE_DIGITS = 13,
    WIDE_TRIES_PER_GROUP = 4,
    /* One extreme row or column in so many is negative. */
    NEGATIVE_RARITY = 4,
    /* In an extreme row of levels, one in so many is another level, which makes its sums untidy. */
    STRAY_LEVEL_RARITY = 16,
    ROW_FACTOR_BINADES = 3
};

/* Even 2^24 of these units are finite in f16. */
static const exponent_range DENSE_UNITS = {-13, -9};

/* The suite has chosen both tables so that its accumulator holds the sum. An integer one holds more
 * than 2^24 units, and the row's factor then takes the excess off, to keep y finite. */
static void draw_scaled_row_of_levels(probe_operands *o, int64_t m) {
    int64_t largest_sum = o->k * o->model.x_levels.largest * weight_reach(o);
    int highest = min_int(bit_length(F32_INTEGERS) - bit_length(largest_sum), 0);
    draw_row_of_levels(o, m);
    o->row_factors[m] = power_of_two_between(&o->random, highest - ROW_FACTOR_BINADES, highest);
}

/* Any weights meet whole numbers from 1 to 7 in magnitude, or the levels of x's table. */
void probe_dense(probe_operands *o) {
    draw_layer(o, DENSE_UNITS);
    for (int64_t m = 0; m < o->m; m++) {
        if (o->model.x_levels.count) {
            draw_scaled_row_of_levels(o, m);
        } else {
            draw_dense_row(o, m, SMALL_X, F32_INTEGERS);
        }
    }
}

/* Small values take a quarter of the row's budget. The rest goes to whole numbers with a full
 * significand, at most one in a group, whose products do not fit 16 bits. */
void probe_dense_wide(probe_operands *o) {
    draw_layer(o, DENSE_UNITS);
    int digits = min_int(significand_bits(o->model.dtype), WIDE_DIGITS);
    int64_t wide_limit = (int64_t)1 << digits;
    int64_t tries = WIDE_TRIES_PER_GROUP * ceil_div(o->k, o->group_size);
    /* A group that runs across columns may meet two of the wide values. */
    const int64_t together = 2;
    int32_t *rows_served = o->scratch; /* for each group, 1 + the last row that had a wide value */
    for (int64_t m = 0; m < o->m; m++) {
        int64_t left = F32_INTEGERS - draw_dense_row(o, m, SMALL_X, F32_INTEGERS / 4);
        int64_t count = 0;
        for (int64_t i = 0; i < tries && wide_limit * f32_sum_cost(o, count + 1, together) <= left;
             i++) {
            int64_t k = rng_below(&o->random, o->k);
            int32_t *served = &rows_served[o->layer->group_of[k]];
            if (*served <= m) {
                *served = (int32_t)(m + 1);
                float sign = random_sign(&o->random);
                o->x[m * o->k + k] =
                    sign * ldexpf(full_significand(&o->random, digits), digits - 1);
                count++;
            }
        }
    }
}

static bool draw_is_positive(probe_operands *o) {
    return rng_below(&o->random, NEGATIVE_RARITY) != 0;
}

/* Gives every weight of the column one sign, and the largest magnitude. */
static void draw_extreme_column(probe_operands *o, int64_t n) {
    const operand_model *model = &o->model;
    bool positive = draw_is_positive(o);
    float scale = column_unit(o, n, DENSE_UNITS) * (model->scales_are_norms ? 1.0f : 2.0f);
    memset(o->codes + n * o->k, positive ? top_code(o) : 0, (size_t)o->k);
    for (int64_t k = 0; k < o->k; k = run_end(o, n, k)) {
        o->zeros[group_at(o, n, k)] = (float)(positive ? model->lowest_zero : model->highest_zero);
        o->scales[group_at(o, n, k)] = scale;
    }
}

/* Gives the row one sign, and the largest magnitude that the budget allows. Returns its cost. */
static int64_t draw_constant_row(probe_operands *o, int64_t m, float sign, int64_t largest,
                                 int64_t budget) {
    float *x = o->x + m * o->k;
    int64_t cost = draw_dense_row(o, m, largest, budget);
    float value = sign * (float)max_i64(cost / f32_sum_cost(o, o->k, o->group_size), 1);
    for (int64_t k = 0; k < o->k; k++) {
        x[k] = x[k] != 0 ? value : 0;
    }
    return cost;
}

/* A run of 127 among ones fills the bytes of a kernel that turns x into int8. */
static void draw_row_with_full_bytes(probe_operands *o, int64_t m, float sign) {
    int64_t left = F32_INTEGERS - draw_constant_row(o, m, sign, 1, F32_INTEGERS / 2);
    int64_t length = min_i64(left / (BYTE_X * f32_sum_cost(o, 1, 1)), o->k);
    int64_t start = rng_between(&o->random, 0, o->k - length);
    for (int64_t k = start; k < start + length; k++) {
        o->x[m * o->k + k] = sign * BYTE_X;
    }
}

static void draw_extreme_row_of_levels(probe_operands *o, int64_t m, bool positive) {
    const level_table *table = &o->model.x_levels;
    float extreme = (float)table->levels[positive ? table->count - 1 : 0];
    draw_scaled_row_of_levels(o, m);
    for (int64_t k = 0; k < o->k; k++) {
        if (rng_below(&o->random, STRAY_LEVEL_RARITY) != 0) {
            o->x[m * o->k + k] = extreme;
        }
    }
}

static void draw_extreme_row(probe_operands *o, int64_t m, bool fills_bytes) {
    bool positive = draw_is_positive(o);
    float sign = positive ? 1.0f : -1.0f;
    if (o->model.x_levels.count) {
        draw_extreme_row_of_levels(o, m, positive);
    } else if (fills_bytes) {
        draw_row_with_full_bytes(o, m, sign);
    } else {
        draw_constant_row(o, m, sign, SMALL_X, F32_INTEGERS);
    }
}

/* Rows of one sign meet columns of one sign, so nothing cancels, and the sums come as near to the
 * row's budget as they can. That shows integer lanes that wrap or saturate. */
void probe_dense_top(probe_operands *o) {
    draw_layer(o, DENSE_UNITS);
    for (int64_t n = o->n > 1 && rng_bool(&o->random); n < o->n; n += 2) {
        draw_extreme_column(o, n);
    }
    for (int64_t m = 0, parity = rng_bool(&o->random); m < o->m; m++) {
        draw_extreme_row(o, m, m % 2 == parity);
    }
}
