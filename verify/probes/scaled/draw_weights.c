/* Weights that are whole multiples of one unit in each column.
 *
 * Their levels come from the part of the table that is short whole numbers of one step. Their
 * scales are small whole multiples of a power of two. A minimum is a whole number of its group's
 * scale, which makes it a zero point. */
#include "formats/packing.h"
#include "verify/probes/scaled/recipe.h"

#include <stdlib.h>

enum {
    /* E4M3 has every whole number up to this, times each power of two in the range below. */
    E4M3_WINDOW_TOP = 15,
    LOWEST_WINDOW = E4M3_MIN_EXPONENT,
    HIGHEST_WINDOW = 4,
    LOWEST_SHORT_WINDOW = -2, /* beside f16, windows run from here to 0 */
    /* A scale of one byte under a tensor's scale starts at this power of two. */
    LOWEST_INNER_EXPONENT = -3,
    /* One extreme column in so many is negative. */
    NEGATIVE_RARITY = 4,
    STREAM_WINDOW = 1,
    BYTES_PER_DRAW = sizeof(uint64_t)
};

/* The levels that sums draw on. */
typedef struct palette {
    level_table steps; /* in ascending order; its codes are indexes into the arrays below */
    float step;
    uint8_t codes[MAX_LEVELS];
    code_span nearby[MAX_LEVELS]; /* the entries that are at most SIZE_W_TOP away */
    int32_t quiet;                /* the entry nearest to 0 */
    /* Turns a uniform byte into one that has the recipe's shape. */
    uint8_t shaped[UINT8_MAX + 1];
} palette;

static bool is_short(const probe_operands *o, float level) {
    if (o->layer->layout.levels == LEVELS_E4M3) {
        return fabsf(level) <= E4M3_WINDOW_TOP && level == truncf(level);
    }
    return digits_of(level) <= significand_bits(QC_BF16);
}

static float table_step(const probe_operands *o) {
    float step = 1;
    for (int32_t code = 0; o->layer->layout.levels == LEVELS_TABLE && code < TABLE_LEVELS; code++) {
        float level = o->level_of[code];
        step = level != 0 && is_short(o, level) ? fminf(step, lowest_bit(level)) : step;
    }
    return step;
}

int64_t weight_reach_in_steps(const probe_operands *o) {
    float reach = 0;
    for (int32_t code = 0; code <= top_code(o); code++) {
        float level = o->level_of[code];
        if (is_short(o, level)) {
            reach = fmaxf(reach, fmaxf(fabsf(level - (float)o->model.lowest_zero),
                                       fabsf(level - (float)o->model.highest_zero)));
        }
    }
    return (int64_t)(reach / table_step(o));
}

static bool is_zero_or_power(float value) {
    return digits_of(value) == 1;
}

/* The mean of three uniform draws is near enough to a Gaussian. */
static void shape_bytes(probe_operands *o, const recipe *r, palette *p) {
    const int64_t draws = 3;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        int64_t total = 0;
        for (int64_t i = 0; i < draws; i++) {
            total += r->shape == VALUES_GAUSSIAN ? rng_below(&o->random, UINT8_MAX + 1) : byte;
        }
        p->shaped[byte] = (uint8_t)(total / draws);
    }
}

static void make_palette(probe_operands *o, const recipe *r, palette *p) {
    int32_t code_at[2 * MAX_LEVELS] = {0}; /* 1 + the first code of each number of steps */
    p->step = table_step(o);
    for (int32_t code = top_code(o); code >= 0; code--) {
        float level = o->level_of[code];
        bool is_power =
            is_zero_or_power(level) && is_zero_or_power(level - (float)o->model.middle_zero);
        if (is_short(o, level) && (is_power || !r->has_power_levels)) {
            code_at[MAX_LEVELS + (int32_t)(level / p->step)] = code + 1;
        }
    }
    int32_t steps[MAX_LEVELS];
    int32_t count = 0;
    p->quiet = 0;
    for (int32_t i = 0; i < 2 * MAX_LEVELS; i++) {
        if (code_at[i]) {
            steps[count] = i - MAX_LEVELS;
            p->codes[count] = (uint8_t)(code_at[i] - 1);
            p->quiet = abs(steps[count]) < abs(steps[p->quiet]) ? count : p->quiet;
            count++;
        }
    }
    p->steps = levels_from(steps, count);
    list_codes_nearby(&p->steps, r->size[SIZE_W_TOP], p->nearby);
    shape_bytes(o, r, p);
}

/* The palette's entry that is nearest to a weight of 0 in the group. */
static int32_t quiet_entry(const probe_operands *o, const palette *p, int64_t group) {
    if (!o->traits.has_offsets) {
        return p->quiet;
    }
    return code_of_level(&p->steps, min_int((int)o->zeros[group], p->steps.largest));
}

uint8_t quiet_code(const probe_operands *o, int64_t group) {
    if (o->traits.has_offsets) {
        return (uint8_t)min_int((int)o->zeros[group], top_code(o));
    }
    int32_t quiet = 0;
    for (int32_t code = 1; o->level_of[quiet] != 0 && code <= top_code(o); code++) {
        quiet = fabsf(o->level_of[code]) < fabsf(o->level_of[quiet]) ? code : quiet;
    }
    return (uint8_t)quiet;
}

/* The exponent of the step of column n's E4M3 levels. */
static int window_of(const probe_operands *o, const recipe *r, int64_t n) {
    if (o->layer->layout.levels != LEVELS_E4M3 || r->size[SIZE_UNITS] == 0) {
        return 0;
    }
    rng random = rng_seeded(o->column_seed + STREAM_WINDOW, (uint64_t)n);
    return (int)(has_short_range(o) ? rng_between(&random, LOWEST_SHORT_WINDOW, 0)
                                    : rng_between(&random, LOWEST_WINDOW, HIGHEST_WINDOW));
}

static bool has_tensor_scale(const probe_operands *o) {
    return o->traits.block_scale != o->traits.outer_scale;
}

/* The exponents of the block scales' units, moved into the declared range if they are not in it. */
static exponent_range unit_exponents(const probe_operands *o, const recipe *r) {
    int binades = (int)r->size[SIZE_UNITS];
    int low = has_tensor_scale(o) ? LOWEST_INNER_EXPONENT : r->lowest_unit;
    if (o->facts.has_scale_range) {
        exponent_range declared = o->facts.scale_range;
        /* A scale may be twice its unit. */
        binades = (int)max_i64(min_int(binades, declared.high - declared.low - 1), 0);
        low = (int)max_i64(min_int(low, declared.high - 1 - binades), declared.low);
    }
    return (exponent_range){low, low + binades};
}

static float tensor_scale_of(const probe_operands *o, const recipe *r) {
    return has_tensor_scale(o) ? ldexpf(1, r->lowest_unit - unit_exponents(o, r).low) : 1;
}

float weight_unit(const probe_operands *o, const recipe *r, int64_t n) {
    float unit = column_unit(o, n / o->block_rows, unit_exponents(o, r)) * tensor_scale_of(o, r);
    return ldexpf(unit * table_step(o), window_of(o, r, n));
}

/* No quantizer of FP8 or FP4 writes a negative scale, and tensor cores read an E4M3 one without its
 * sign. */
bool takes_negative_scales(const probe_operands *o, plane_role role) {
    const layout_field *field = &o->layer->layout.fields[role];
    if (field->kind == FIELD_INTEGER) {
        return field_least(field) < 0;
    }
    bool is_float8 = o->layer->layout.levels == LEVELS_E4M3 || has_tensor_scale(o);
    return field->kind == FIELD_FLOAT && (!is_float8 || o->facts.is_complete);
}

static bool is_extreme_column(const probe_operands *o, const recipe *r, int64_t n) {
    return r->shape == VALUES_EXTREME && (o->n == 1 || n % 2 == (int64_t)(o->column_seed % 2));
}

static bool is_positive_column(const probe_operands *o, int64_t n) {
    rng random = rng_seeded(~o->column_seed, (uint64_t)n);
    return rng_below(&random, NEGATIVE_RARITY) != 0;
}

/* Each value of the plane is its row's unit times a whole number up to `top`. */
static void draw_multiples(probe_operands *o, const recipe *r, plane_role role, int64_t top) {
    const layout_field *field = &o->layer->layout.fields[role];
    float *values = o->layer->values[role];
    bool is_signed = takes_negative_scales(o, role);
    exponent_range units = unit_exponents(o, r);
    for (int64_t row = 0; row < field->rows; row++) {
        float unit = role == o->traits.block_scale ? column_unit(o, row, units) : 1;
        bool is_extreme = is_extreme_column(o, r, row);
        for (int64_t i = row * field->columns; i < (row + 1) * field->columns; i++) {
            int64_t multiple = is_extreme ? top : rng_between(&o->random, 1, top);
            if (field->kind == FIELD_POWER_OF_TWO) {
                multiple = (int64_t)1 << (bit_length(multiple) - 1);
            }
            float sign = is_signed && !is_extreme ? random_sign(&o->random) : 1;
            values[i] = sign * unit * (float)multiple;
        }
    }
}

static void lengthen(probe_operands *o, const recipe *r, plane_role role, float factor) {
    const layer_layout *layout = &o->layer->layout;
    int digits = min_int(significand_digits(r), significand_bits(layout->fields[role].dtype));
    for (int64_t i = 0; i < plane_length(layout, role); i++) {
        o->layer->values[role][i] *= factor * full_significand(&o->random, digits);
    }
}

static void draw_weight_scales(probe_operands *o, const recipe *r) {
    draw_multiples(o, r, ROLE_SCALE, r->size[SIZE_SCALE_TOP]);
    if (has_tensor_scale(o)) {
        o->layer->values[ROLE_SUPER_SCALE][0] = tensor_scale_of(o, r);
    } else if (o->traits.outer_scale == ROLE_SUPER_SCALE) {
        draw_multiples(o, r, ROLE_SUPER_SCALE, r->size[SIZE_SUPER_TOP]);
    }
    if (r->long_factor == LONG_SCALE) {
        lengthen(o, r, o->traits.outer_scale, 1);
    }
}

static void draw_zero_levels(probe_operands *o, const recipe *r) {
    const operand_model *model = &o->model;
    if (r->is_symmetric || model->lowest_zero == model->highest_zero) {
        for (int64_t i = 0; i < o->group_count; i++) {
            o->zeros[i] = (float)model->middle_zero;
        }
        return;
    }
    draw_zeros(o, model->lowest_zero, model->highest_zero);
    for (int64_t n = 0; n < o->n; n++) {
        for (int64_t k = 0; is_extreme_column(o, r, n) && k < o->k; k = run_end(o, n, k)) {
            int32_t zero = is_positive_column(o, n) ? model->lowest_zero : model->highest_zero;
            o->zeros[group_at(o, n, k)] = (float)zero;
        }
    }
}

/* Some formats have a zero point beyond the last code, which no group that needs a weight of 0 can
 * have. */
static void keep_zeros_among_codes(const probe_operands *o, const recipe *r) {
    for (int64_t k = 0; o->model.highest_zero > top_code(o) && k < o->k; k++) {
        for (int64_t n = 0; (r->size[SIZE_W_COUNT] || o->channels.is_dead[k]) && n < o->n; n++) {
            float *zero = &o->zeros[group_at(o, n, k)];
            *zero = smaller(*zero, (float)top_code(o));
        }
    }
}

/* A super-minimum is its super-scale or half of that, so that a kernel cannot mix them up unseen.
 * A zero level that its minimum's field cannot hold comes down. */
static void store_minima(probe_operands *o) {
    const layer_layout *layout = &o->layer->layout;
    float *const *values = o->layer->values;
    if (o->traits.outer_min == ROLE_MIN) {
        for (int64_t i = 0; i < o->group_count; i++) {
            values[ROLE_MIN][i] =
                o->zeros[i] * o->scales[i] / layout->fields[ROLE_SUPER_MIN].constant;
        }
        return;
    }
    int64_t supers = plane_length(layout, ROLE_SUPER_MIN);
    int64_t sharing = o->group_count / supers;
    float greatest = (float)field_greatest(&layout->fields[ROLE_MIN]);
    for (int64_t super = 0; super < supers; super++) {
        float ratio = rng_bool(&o->random) ? 2 : 1;
        values[ROLE_SUPER_MIN][super] = values[ROLE_SUPER_SCALE][super] / ratio;
        for (int64_t i = super * sharing; i < (super + 1) * sharing; i++) {
            o->zeros[i] = smaller(o->zeros[i], floorf(greatest / (o->scales[i] * ratio)));
            values[ROLE_MIN][i] = o->zeros[i] * o->scales[i] * ratio;
        }
    }
}

/* Every code is 0, so a weight is the zero point or the minimum alone. */
static void draw_long_zeros(probe_operands *o, const recipe *r) {
    memset(o->codes, 0, (size_t)(o->n * o->k));
    if (!o->traits.has_minima) {
        lengthen(o, r, ROLE_ZERO, 0.5f);
        return;
    }
    for (int64_t i = 0; i < o->group_count; i++) {
        o->zeros[i] = 1;
    }
    store_minima(o);
    lengthen(o, r, o->traits.outer_min, 1);
}

static void draw_dense_column(const probe_operands *o, const recipe *r, const palette *p,
                              const uint8_t *codes_of, int64_t n, rng *random) {
    uint8_t *codes = o->codes + n * o->k;
    for (int64_t k = 0; k < o->k; k += BYTES_PER_DRAW) {
        uint64_t bytes = rng_next(random);
        memcpy(codes + k, &bytes, (size_t)min_i64(BYTES_PER_DRAW, o->k - k));
    }
    bool is_extreme = is_extreme_column(o, r, n);
    for (int64_t k = 0, end = 0; k < o->k;) {
        code_span span = p->nearby[quiet_entry(o, p, group_at(o, n, k))];
        if (is_extreme) {
            span.first = span.last = is_positive_column(o, n) ? span.last : span.first;
        }
        int choices = span.last - span.first + 1;
        for (end = run_end(o, n, k); k < end; k++) {
            codes[k] = codes_of[span.first + (p->shaped[codes[k]] * choices >> BYTE_BITS)];
        }
    }
}

/* Successive columns take successive places, so that together they touch as many as they can. */
static void draw_sparse_column(const probe_operands *o, const recipe *r, const palette *p,
                               const uint8_t *codes_of, int64_t n, rng *random) {
    uint8_t *codes = o->codes + n * o->k;
    for (int64_t k = 0, end = 0; k < o->k; k = end) {
        end = run_end(o, n, k);
        memset(codes + k, codes_of[quiet_entry(o, p, group_at(o, n, k))], (size_t)(end - k));
    }
    const channel_roles *channels = &o->channels;
    int64_t count = min_i64(r->size[SIZE_W_COUNT], channels->live_count);
    for (int64_t i = 0; i < count; i++) {
        int64_t k = channels->live[(n * count + i) % channels->live_count];
        int32_t quiet = quiet_entry(o, p, group_at(o, n, k));
        code_span span = p->nearby[quiet];
        if (span.first < span.last) {
            int64_t other = rng_between(random, span.first, span.last - 1);
            codes[k] = codes_of[other + (other >= quiet)];
        }
    }
}

static void draw_column(const probe_operands *o, const recipe *r, const palette *p, uint64_t seed,
                        int64_t n) {
    /* All the levels of a window are normal, so a window moves the exponent of their codes. */
    uint8_t moved[2 * E4M3_WINDOW_TOP + 1];
    int window = window_of(o, r, n);
    for (int32_t i = 0; window && i < p->steps.count; i++) {
        int move = p->steps.levels[i] ? window * (1 << E4M3_FRACTION_BITS) : 0;
        moved[i] = (uint8_t)(p->codes[i] + move);
    }
    const uint8_t *codes_of = window ? moved : p->codes;
    rng random = rng_seeded(seed, (uint64_t)n);
    if (r->size[SIZE_W_COUNT]) {
        draw_sparse_column(o, r, p, codes_of, n, &random);
        return;
    }
    draw_dense_column(o, r, p, codes_of, n, &random);
    for (int64_t i = o->channels.live_count; i < o->k; i++) {
        int64_t k = o->channels.live[i];
        o->codes[n * o->k + k] = codes_of[quiet_entry(o, p, group_at(o, n, k))];
    }
}

void draw_weights(probe_operands *o, const recipe *r) {
    draw_weight_scales(o, r);
    draw_zero_levels(o, r);
    if (r->long_factor == LONG_ZERO) {
        draw_long_zeros(o, r);
        return;
    }
    keep_zeros_among_codes(o, r);
    if (o->traits.has_minima) {
        store_minima(o);
    }
    palette p;
    make_palette(o, r, &p);
    uint64_t seed = rng_next(&o->random);
#pragma omp parallel for if (o->n * o->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        draw_column(o, r, &p, seed, n);
    }
}

void draw_bias(probe_operands *o, const recipe *r) {
    int64_t top = r->size[SIZE_BIAS_TOP];
    for (int64_t n = 0; o->bias && n < o->n; n++) {
        float sign = random_sign(&o->random);
        float units = top ? (float)rng_between(&o->random, 1, top) : 0;
        o->bias[n] = top ? sign * units * weight_unit(o, r, n) * x_unit(o, r) : 0;
    }
}
