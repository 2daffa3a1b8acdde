/* The probes in which one operand is nearly all zeros, so that a whole sum fits even a 16-bit type.
 *
 * Here p is the significand bits of the narrower of y and the accumulator, s is a power of two for
 * each output, and R bounds a level less its zero point. A sum of whole multiples of s is exact in
 * any order if their magnitudes add up to at most 2^p * s. */
#include "base/status.h"
#include "verify/probes/drawing.h"

enum {
    NAN_ROW_PERIOD = 3,
    /* With no zero points, nothing but the range of x limits an outlier. This is 2^24 times more
     * than any other value, and far from overflow. */
    FREE_OUTLIER_EXPONENT = 30,
    /* How far `spread` moves a group in each direction, unless some type is f16. */
    SPREAD_BINADES = 20,
    SPREAD_LOWEST_UNIT = -4
};

/* A norm is always s, and never 2s. Rows of x take that factor of 2 in its place, so that a kernel
 * which mixes up their norms is seen. */
static float draw_row_factor(probe_operands *o) {
    return o->model.scales_are_norms && rng_bool(&o->random) ? 2 : 1;
}

/* The bias is a whole multiple of s, and at most 2R of them.
 *
 * With wide codes in bf16, one term may fill the type. A sum then has just that term, and adding
 * the bias rounds. It rounds once, and so alike in every kernel, unless the accumulator is narrower
 * than y. In that case the bias stays 0. */
static void draw_sparse_bias(probe_operands *o, exponent_range units) {
    int64_t sum_limit = (int64_t)1 << o->sum_digits;
    int64_t largest_term = 2 * weight_reach(o);
    bool rounds = 2 * largest_term > sum_limit;
    if (!o->bias || (rounds && o->sum_digits < significand_bits(o->model.dtype))) {
        return;
    }
    int64_t bias_limit = (int64_t)1 << significand_bits(o->model.bias_dtype);
    int64_t largest = min_i64(min_i64(largest_term, sum_limit / 2), bias_limit);
    for (int64_t n = 0; n < o->n; n++) {
        float sign = random_sign(&o->random);
        o->bias[n] = sign * (float)rng_between(&o->random, 1, largest) * column_unit(o, n, units);
    }
}

/* Any weights meet a few values of 1 or -1 in each row of x. A term is at most 2R * s, and there
 * are at most 2^p / 2R - 1 of them, which leaves 2R * s for the bias. */
void probe_sparse_x(probe_operands *o) {
    draw_layer(o, SPARSE_UNITS);
    draw_sparse_bias(o, SPARSE_UNITS);
    for (int64_t m = 0; m < o->m; m++) {
        draw_sparse_row(o, m, sparse_term_count(o), draw_row_factor(o));
    }
}

/* The NaN is in turn last, first and anywhere in its row, which shows a neighbouring row that reads
 * too far. */
void plant_nans(probe_operands *o, float *x) {
    int64_t first = o->m > NAN_ROW_PERIOD ? rng_between(&o->random, 1, 2) : o->m / 2;
    size_t choice = rng_bool(&o->random);
    for (int64_t m = first; m < o->m; m += NAN_ROW_PERIOD, choice++) {
        const int64_t places[] = {o->k - 1, 0, rng_below(&o->random, o->k)};
        x[m * o->k + places[choice % LENGTH(places)]] = NAN;
    }
}

/* This is sparse-x with one NaN in every third row. All outputs of those rows are NaN, even where
 * the NaN meets a zero weight, and the other rows are as exact as before. */
void probe_isolation(probe_operands *o) {
    probe_sparse_x(o);
    plant_nans(o, o->x);
}

/* Makes the column 0 but at `count` places. Successive columns take successive places. */
static void draw_sparse_column(const probe_operands *o, int64_t n, uint64_t seed, int64_t count,
                               const code_span *nearby) {
    uint8_t *codes = o->codes + n * o->k;
    for (int64_t k = 0, end = 0; k < o->k; k = end) {
        end = run_end(o, n, k);
        memset(codes + k, zero_code_at(o, n, k), (size_t)(end - k));
    }
    rng random = rng_seeded(seed, (uint64_t)n);
    const int32_t *order = o->order;
    for (int64_t i = 0, width = o->k, place = n * count % width; i < count; i++) {
        uint8_t *code = &codes[order[place]];
        int64_t other = rng_between(&random, nearby[*code].first, nearby[*code].last - 1);
        *code = (uint8_t)(other + (other >= *code));
        place = place + 1 < width ? place + 1 : 0;
    }
}

/* Each column gets as many weights as sparse-x has terms, divided by the largest value of x.
 *
 * If there are too few columns to touch every k in that way, each takes more weights, and smaller
 * ones. Their terms then add up to at most 2^(p-1) * s, and the bias is no more than that. */
static void draw_sparse_layer(probe_operands *o, exponent_range units) {
    draw_scales(o, units);
    draw_zeros_among_levels(o);
    draw_sparse_bias(o, units);
    int64_t largest_x = max_i64(o->model.x_levels.largest, 1);
    int64_t count = sparse_term_count(o) / largest_x;
    int64_t largest_weight = weight_reach(o);
    if (count * o->n < o->k) {
        int64_t total_weight = ((int64_t)1 << (o->sum_digits - 2)) / largest_x;
        count = min_i64(ceil_div(o->k, o->n), total_weight);
        largest_weight = total_weight / count;
    }
    code_span nearby[MAX_LEVELS];
    list_codes_nearby(&o->model.weight_levels, largest_weight, nearby);
    uint64_t seed = rng_next(&o->random);
#pragma omp parallel for if (o->n * o->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        draw_sparse_column(o, n, seed, count, nearby);
    }
}

/* What a row of x may cost in an f32 sum, beside the largest bias. */
static int64_t budget_beside_bias(const probe_operands *o) {
    return F32_INTEGERS - 2 * weight_reach(o);
}

/* Fills the row with 1 and -1, or with the levels of x's table, and returns its cost. An x with a
 * table meets no zero points, so it costs nothing where the weight is 0. */
static int64_t draw_full_row(probe_operands *o, int64_t m, int64_t budget) {
    if (o->model.x_levels.count) {
        draw_row_of_levels(o, m);
        return 0;
    }
    return draw_dense_row(o, m, 1, budget);
}

/* A full x meets a few weights in each column, so the terms that are not 0 are bounded as in
 * sparse-x. A kernel that sums x * level and x * zero apart has larger sums, but it has to keep
 * those in f32, and the row's budget makes them exact there. */
void probe_sparse_w(probe_operands *o) {
    draw_sparse_layer(o, SPARSE_UNITS);
    for (int64_t m = 0; m < o->m; m++) {
        draw_full_row(o, m, budget_beside_bias(o));
        o->row_factors[m] = draw_row_factor(o);
    }
}

/* This is sparse-w with one channel of x as large as the row's budget allows. That channel's weight
 * is 0 in every column, so it adds nothing to a narrow sum, and the budget covers the sums in f32.
 * Every output then rests on values that are small beside the largest of their row and group. */
void probe_outliers(probe_operands *o) {
    draw_sparse_layer(o, SPARSE_UNITS);
    int64_t channel = rng_below(&o->random, o->k);
    for (int64_t n = 0; n < o->n; n++) {
        o->codes[n * o->k + channel] = zero_code_at(o, n, channel);
    }
    int highest = exponent_limit(o, o->model.dtype, o->model.accumulate) - 1;
    for (int64_t m = 0; m < o->m; m++) {
        int64_t left = budget_beside_bias(o) - draw_full_row(o, m, F32_INTEGERS / 2);
        int exponent = o->model.has_zero_points ? bit_length(left / f32_sum_cost(o, 1, 1)) - 1
                                                : FREE_OUTLIER_EXPONENT;
        o->x[m * o->k + channel] = ldexpf(random_sign(&o->random), min_int(exponent, highest));
    }
}

/* The exponents by which `spread` may move a group's x. */
static exponent_range spread_shifts(const probe_operands *o) {
    const operand_model *model = &o->model;
    if (model->dtype != QC_F16 && scale_dtype_of(o) != QC_F16 && model->accumulate != QC_F16) {
        return (exponent_range){-SPREAD_BINADES, SPREAD_BINADES};
    }
    /* Moving x down moves the weights up, and they must stay finite. Moving it up must leave the
     * scales normal, and a group's unscaled sum finite in an f16 accumulator. */
    exponent_range shifts = {bit_length(weight_reach(o)) - F16_EXPONENT_LIMIT,
                             SPREAD_LOWEST_UNIT - min_exponent(QC_F16)};
    if (model->accumulate == QC_F16) {
        shifts.high = F16_EXPONENT_LIMIT - significand_bits(QC_F16);
    }
    return shifts;
}

/* This is sparse-w with each group's x moved up or down by a power of two, and its scales moved the
 * other way. No term changes, and a sum within a group changes only by that power. Where groups run
 * across columns, a k has no one group, and nothing moves. */
void probe_spread(probe_operands *o) {
    const int32_t *group_of = o->layer->group_of;
    exponent_range limits = spread_shifts(o);
    draw_sparse_layer(o, (exponent_range){SPREAD_LOWEST_UNIT, SPARSE_UNITS.high});
    int32_t *shifts = o->scratch;
    for (int64_t group = 0; group < o->row_groups; group++) {
        shifts[group] = (int32_t)rng_between(&o->random, limits.low, limits.high);
    }
    if (o->row_groups > 1) {
        int64_t largest = group_of[rng_below(&o->random, o->k)];
        int64_t smallest =
            (largest + rng_between(&o->random, 1, o->row_groups - 1)) % o->row_groups;
        shifts[largest] = limits.high;
        shifts[smallest] = limits.low;
    }
    for (int64_t i = 0; o->row_groups && i < o->group_count; i++) {
        o->scales[i] = ldexpf(o->scales[i], -shifts[i % o->row_groups]);
    }
    for (int64_t m = 0; m < o->m; m++) {
        draw_dense_row(o, m, 1, budget_beside_bias(o));
        for (int64_t k = 0; k < o->k; k++) {
            o->x[m * o->k + k] *= ldexpf(1, shifts[group_of[k]]);
        }
    }
}
