#include "verify/probes/drawing.h"

#include "base/status.h"
#include "verify/bound.h"

enum {
    /* One zero point in so many is the lowest, and as many are the highest. */
    EXTREME_ZERO_RARITY = 16,
    /* Among more groups than this, chance gives some zero point that is not the middle one. */
    FEW_GROUPS = 32
};

int exponent_limit(const probe_operands *o, qc_dtype a, qc_dtype b) {
    if (a == QC_F16 || b == QC_F16) {
        return F16_EXPONENT_LIMIT;
    }
    return F32_EXPONENT_LIMIT - o->model.range_margin;
}

/* Where a group may go on in the next column, all columns have to share one unit. */
float column_unit(const probe_operands *o, int64_t n, exponent_range units) {
    rng random = rng_seeded(o->column_seed, o->row_groups ? (uint64_t)n : 0);
    return power_of_two_between(&random, units.low, units.high);
}

void draw_scales(probe_operands *o, exponent_range units) {
    static const float multiples[] = {1, 2, -1, -2};
    int64_t choices = o->model.scales_are_norms ? 1 : (int64_t)LENGTH(multiples);
    int64_t per_column = o->row_groups ? o->row_groups : o->group_count;
    for (int64_t first = 0; first < o->group_count; first += per_column) {
        float unit = column_unit(o, first / per_column, units);
        for (int64_t i = first; i < first + per_column; i++) {
            o->scales[i] = unit * multiples[rng_below(&o->random, choices)];
        }
    }
}

void ensure_asymmetry(const probe_operands *o) {
    const operand_model *model = &o->model;
    if (model->lowest_zero < model->highest_zero && o->group_count < FEW_GROUPS &&
        o->zeros[0] == (float)model->middle_zero) {
        o->zeros[0] += model->lowest_zero < model->middle_zero ? -1 : 1;
    }
}

/* Readers disagree about the two extreme zero points, so those come up often at every width. */
void draw_zeros(probe_operands *o, int32_t lowest, int32_t highest) {
    const int32_t extremes[] = {lowest, highest};
    for (int64_t i = 0; i < o->group_count; i++) {
        size_t choice = (size_t)rng_below(&o->random, EXTREME_ZERO_RARITY);
        int64_t any = rng_between(&o->random, lowest, highest);
        o->zeros[i] = (float)(choice < LENGTH(extremes) ? extremes[choice] : any);
    }
    if (lowest < o->model.middle_zero) {
        ensure_asymmetry(o);
    }
}

void draw_zeros_among_levels(probe_operands *o) {
    const operand_model *model = &o->model;
    draw_zeros(o, model->lowest_zero, min_int(model->highest_zero, model->weight_levels.largest));
}

void draw_codes(probe_operands *o) {
    const int64_t codes_per_draw = sizeof(uint64_t);
    uint64_t mask = UINT64_MAX / UINT8_MAX * (uint64_t)top_code(o); /* the top code in each byte */
    uint64_t seed = rng_next(&o->random);
    int64_t width = o->k;
#pragma omp parallel for if (o->n * width > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        uint8_t *codes = o->codes + n * width;
        int64_t k = 0;
        for (; k + codes_per_draw <= width; k += codes_per_draw) {
            uint64_t drawn = rng_next(&random) & mask;
            memcpy(codes + k, &drawn, sizeof drawn);
        }
        for (; k < width; k++) {
            codes[k] = (uint8_t)(rng_next(&random) & mask);
        }
    }
}

void draw_layer(probe_operands *o, exponent_range units) {
    draw_scales(o, units);
    draw_zeros(o, o->model.lowest_zero, o->model.highest_zero);
    draw_codes(o);
}

int64_t sparse_term_count(const probe_operands *o) {
    int64_t count = ((int64_t)1 << o->sum_digits) / (2 * weight_reach(o)) - 1;
    return min_i64(max_i64(count, 1), o->k);
}

/* Successive rows take successive places, so that together they touch as many as they can. */
void draw_sparse_row(probe_operands *o, int64_t m, int64_t count, float factor) {
    o->row_factors[m] = factor;
    for (int64_t i = 0, place = m * count % o->k; i < count; i++) {
        o->x[m * o->k + o->order[place]] = random_sign(&o->random);
        place = place + 1 < o->k ? place + 1 : 0;
    }
}

int64_t carried_constant(const probe_operands *o) {
    return o->model.has_zero_points && o->model.dtype != QC_F32 ? CODE_OFFSET : 0;
}

/* A kernel may sum x * q and x * z apart, so each value counts with the whole reach, even where the
 * weight is 0. The factor of 2 is for scales of 2s. */
int64_t f32_sum_cost(const probe_operands *o, int64_t count, int64_t together) {
    return 2 * (count * weight_reach(o) + min_i64(together, count) * carried_constant(o));
}

int64_t draw_dense_row(probe_operands *o, int64_t m, int64_t largest, int64_t budget) {
    int64_t row_of_ones = f32_sum_cost(o, o->k, o->group_size);
    if (row_of_ones > budget) {
        draw_sparse_row(o, m, budget / f32_sum_cost(o, 1, 1), 1);
        return budget;
    }
    largest = min_i64(largest, budget / row_of_ones);
    rng random = {rng_next(&o->random)};
    float *x = o->x + m * o->k;
    for (int64_t k = 0, width = o->k; k < width; k++) {
        int64_t value = rng_between(&random, -largest, largest - 1);
        x[k] = (float)(value + (value >= 0));
    }
    return largest * row_of_ones;
}

void draw_row_of_levels(probe_operands *o, int64_t m) {
    const level_table *table = &o->model.x_levels;
    for (int64_t k = 0; k < o->k; k++) {
        o->x[m * o->k + k] = (float)table->levels[rng_below(&o->random, table->count)];
    }
}
