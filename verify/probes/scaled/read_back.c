/* The probes of a kernel's own quantizer. Each column of W has a single weight, which is a power of
 * two, so y is one value of x as the kernel has quantized it. */
#include "verify/probes/scaled/recipe.h"

enum {
    LOWEST_UNIT = -4,
    /* `rounding` takes every value with the bits of f16 from this power of two up. */
    LOWEST_EXPONENT = -12,
    MOST_DIGITS = 11,
    /* Each step of the enumeration is this many values long. It is a prime, and divides no count.
     */
    STRIDE = 7919,
    /* One value in so many is a tie, or next to one. */
    TIE_RARITY = 4,
    /* Offset codes sum all of a row, so there its values lie on a grid: one that has the ties of
     * whole codes, or those of the least E4M3 codes. */
    WHOLE_GRID = 1 << 3,
    FLOAT_GRID = 1 << 10,
    LEAST_RUN = 8,
    CLAMP_DIGITS = 8,
    CLAMP_BINADES = 7
};

/* `scale` lets a kernel's scale be this far from ours. */
static const float SCALE_MARGIN = 0x1p-20f;

static float nearest_level(const activation_scheme *scheme, float value, float zero,
                           tie_rule ties) {
    if (activation_has_zeros(scheme)) {
        float steps = ties == TIES_AWAY ? roundf(value) : rintf(value);
        return smaller(larger(steps, -zero), UINT8_MAX - zero);
    }
    return activation_level(scheme, activation_nearest_code(scheme, value, ties));
}

/* The other limit of int8 is -127. A block of an MX format whose largest value is above the last
 * code may get twice the scale instead. */
static float level_at_other_limit(const activation_scheme *scheme, float value, float zero) {
    if (scheme->scale_dtype == QC_E8M0 && scheme->is_fixed) {
        return 2 * nearest_level(scheme, value / 2, zero, TIES_EVEN);
    }
    float level = nearest_level(scheme, value, zero, TIES_EVEN);
    return scheme->element == ELEMENT_INT8 ? larger(level, -INT8_MAX) : level;
}

static float read_back_level(const activation_scheme *scheme, answer_kind kind, float value,
                             float zero) {
    switch (kind) {
    case ANSWER_TIES_AWAY:
        return nearest_level(scheme, value, zero, TIES_AWAY);
    case ANSWER_TIES_INWARD:
        return nearest_level(scheme, nextafterf(value, 0), zero, TIES_EVEN);
    case ANSWER_OTHER_LIMIT:
        return level_at_other_limit(scheme, value, zero);
    default:
        return nearest_level(scheme, value, zero, TIES_EVEN);
    }
}

void write_read_back_x(const probe_operands *o, answer_kind kind, float *x) {
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            float *values = x + m * o->k + block.start;
            for (int64_t i = 0; i < block.length; i++) {
                values[i] = round_float(o->model.dtype, block.levels[i] * block.scale);
                if (kind != ANSWER_UNQUANTIZED && values[i] != 0) {
                    values[i] = block.scale * read_back_level(&o->facts.x.scheme, kind,
                                                              values[i] / block.scale, block.zero);
                }
            }
        }
    }
}

/* The distance between the codes around a positive value. */
static float code_step(const activation_scheme *scheme, float value) {
    if (scheme->element == ELEMENT_E4M3) {
        return ldexpf(1, (int)max_i64(ilogbf(value), E4M3_MIN_EXPONENT) - E4M3_FRACTION_BITS);
    }
    return scheme->element == ELEMENT_E2M1 ? ldexpf(0.5f, (int)max_i64(ilogbf(value), 0)) : 1;
}

typedef struct value_source {
    int digits;
    int64_t count, turn;
} value_source;

static float next_enumerated(value_source *source) {
    int64_t per_binade = (int64_t)1 << (source->digits - 1);
    source->turn = (source->turn + STRIDE) % source->count;
    int64_t index = source->turn / 2;
    float value = ldexpf((float)(per_binade + index % per_binade),
                         LOWEST_EXPONENT + (int)(index / per_binade) + 1 - source->digits);
    return source->turn % 2 ? -value : value;
}

/* Half are ties, and the rest their neighbours. Floats have as many in each binade. */
static float draw_near_tie(probe_operands *o, int digits) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    float largest = largest_x_level(&o->facts);
    float value = largest * (1 - (float)rng_uniform(&o->random) * (1 - 0x1p-10f));
    if (scheme->element == ELEMENT_E4M3) {
        value *= power_of_two_between(&o->random, LOWEST_EXPONENT + E4M3_MIN_EXPONENT, 0);
    }
    float step = code_step(scheme, value);
    float tie = (floorf(value / step) + 0.5f) * step;
    float side = rng_bool(&o->random) ? 0 : random_sign(&o->random);
    float sign = random_sign(&o->random);
    return sign * round_to_digits(tie + side * ldexpf(1, ilogbf(tie) + 1 - digits), digits);
}

static float draw_rounding_level(probe_operands *o, const recipe *r, value_source *source,
                                 float zero) {
    float highest = largest_x_level(&o->facts) - zero;
    float lowest = activation_has_zeros(&o->facts.x.scheme) ? -zero : -highest;
    float level = rng_below(&o->random, TIE_RARITY) ? next_enumerated(source)
                                                    : draw_near_tie(o, source->digits);
    level = level > lowest && level < highest ? level : -level;
    float grid = (float)r->size[SIZE_SIGNIFICAND];
    return level > lowest && level < highest ? truncf(level * grid) / grid : 0;
}

/* It is beyond the last code whatever the zero point. Under a scale that is found by rounding down,
 * it is below the next power of two, and is no tie at twice that scale. */
static float draw_clamped_level(probe_operands *o) {
    float largest = activation_largest_level(&o->facts.x.scheme);
    float beyond = ldexpf(2, ilogbf(largest));
    float sign = random_sign(&o->random);
    if (o->facts.x.is_static && rng_bool(&o->random)) {
        float significand = full_significand(&o->random, CLAMP_DIGITS);
        return sign * beyond * significand * power_of_two_between(&o->random, 0, CLAMP_BINADES - 2);
    }
    float step = ldexpf(beyond, -CLAMP_DIGITS);
    int64_t steps = (int64_t)fmaxf((beyond - largest) / step, 2);
    float level = largest + (float)(rng_below(&o->random, steps) | 1) * step;
    return sign * level;
}

static void draw_read_back(probe_operands *o, const recipe *r) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    choose_channels(o, r);
    draw_weights(o, r);
    draw_x_scales(o, r);
    for (int64_t i = 0; i < o->coded.scale_count; i++) {
        /* With an even zero point, a tie goes the same way before and after it is added. */
        o->coded.zeros[i] -= fmodf(o->coded.zeros[i], 2);
        if (o->probe == PROBE_CLAMP && scheme->has_tensor_scale) {
            o->coded.scales[i] = E4M3_LARGEST;
        }
    }
    value_source source = {.digits = min_int(significand_bits(o->model.dtype), MOST_DIGITS)};
    int binades = ilogbf(largest_x_level(&o->facts)) + 1 - LOWEST_EXPONENT;
    source.count = (int64_t)binades << source.digits;
    source.turn = rng_below(&o->random, source.count);
    int32_t *is_read = o->scratch + o->k;
    for (int64_t i = 0; i < o->k; i++) {
        is_read[o->channels.live[i]] = i < o->n || !o->traits.has_zero_weight;
    }
    for (int64_t m = 0; m < o->m; m++) {
        x_places places;
        list_x_places(o, r, m, &places);
        for (int32_t *k = places.at; k < places.at + places.count; k++) {
            float zero = o->coded.zeros[activation_scale_index(scheme, o->k, m, *k)];
            if (is_read[*k]) {
                o->coded.levels[m * o->k + *k] = o->probe == PROBE_CLAMP
                                                     ? draw_clamped_level(o)
                                                     : draw_rounding_level(o, r, &source, zero);
            }
        }
    }
    plant_pins(o, r);
    draw_bias(o, r);
}

/* Gives each block any maximum, and any values below it. A value goes if its code would change with
 * a scale that is a little off. A scale that is kept in f16 gets the maxima that it holds exactly.
 */
static void loosen_scales(probe_operands *o, const recipe *r) {
    (void)r;
    const activation_scheme *scheme = &o->facts.x.scheme;
    qc_dtype dtype = o->model.dtype;
    for (int64_t i = 0; i < o->coded.scale_count; i++) {
        float scale = o->coded.scales[i] * (1 + (float)rng_uniform(&o->random));
        o->coded.scales[i] = scheme->scale_dtype == QC_F32
                                 ? round_float(dtype, scale * scheme->divisor) / scheme->divisor
                                 : round_float(scheme->scale_dtype, scale);
    }
    float largest = largest_x_level(&o->facts) - 1;
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            for (int64_t i = 0; i < block.length; i++) {
                if (block.levels[i] == 0 || o->channels.is_dead[block.start + i]) {
                    continue;
                }
                float drawn = copysignf(largest * (float)rng_uniform(&o->random), block.levels[i]);
                float level = round_float(dtype, drawn * block.scale) / block.scale;
                float below = nearest_level(scheme, level * (1 - SCALE_MARGIN), 0, TIES_EVEN);
                float above = nearest_level(scheme, level * (1 + SCALE_MARGIN), 0, TIES_EVEN);
                block.levels[i] = below == above ? level : 0;
            }
        }
    }
}

recipe read_back_recipe(const probe_operands *o) {
    recipe r = dense_recipe(o);
    r.reads_back = true;
    r.pins = PINS_DEAD;
    r.zeros = ZEROS_LOWEST;
    r.lowest_unit = LOWEST_UNIT;
    r.size[SIZE_UNITS] = r.size[SIZE_W_COUNT] = r.size[SIZE_W_TOP] = 1;
    r.size[SIZE_SCALE_TOP] = r.size[SIZE_SUPER_TOP] = 1;
    r.size[SIZE_IDLE_PINS] = 0;
    bool sums_whole_rows = o->traits.has_offsets && o->model.lowest_zero > 0;
    /* Without a weight of 0, an output is a pin and one value. In `scale` a sum of parts rounds, so
     * it has to be short. */
    if (!o->traits.has_zero_weight || (sums_whole_rows && o->probe == PROBE_SCALE)) {
        r.size[SIZE_X_COUNT] = 1;
        r.scatters_x = true;
    }
    if (o->probe == PROBE_SCALE) {
        r.size[SIZE_X_ZERO_TOP] = 0;
        r.finish = loosen_scales;
        return r;
    }
    r.draw = draw_read_back;
    r.size[SIZE_SIGNIFICAND] = (int64_t)1 << (MOST_DIGITS - LOWEST_EXPONENT);
    if (o->traits.has_offsets && activation_is_float(&o->facts.x.scheme)) {
        r.size[SIZE_SIGNIFICAND] = FLOAT_GRID;
    } else if (o->facts.x.may_skip && (o->traits.has_offsets || !o->traits.has_zero_weight)) {
        r.size[SIZE_SIGNIFICAND] = WHOLE_GRID;
    }
    r.first_step.size = SIZE_X_COUNT;
    r.first_step.floor = LEAST_RUN;
    r.first_step.rules = QC_BIT(RULE_F32_SUM) | QC_BIT(RULE_BLOCK_SUM);
    return r;
}
