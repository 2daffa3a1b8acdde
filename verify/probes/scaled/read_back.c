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
    FEWEST_VALUES = 2,
    /* A value is slow to round. A short layer goes through all of them, and a long one takes a few.
     */
    VALUES_TIMES_K = 1 << 25,
    CLAMP_DIGITS = 8,
    CLAMP_BINADES = 5,
    /* A scale that is computed in 16 bits has been rounded at most so often, with its uses. */
    NARROW_SCALE_ROUNDINGS = 6
};

/* ggml finds its codes in f32. An x of f32 can have maxima whose scales f16 then keeps exactly. */
static bool keeps_exact_f16_scales(const probe_operands *o) {
    return o->facts.x.scheme.rounds_scale_last && o->model.dtype == QC_F32;
}

float scale_margin(const probe_operands *o) {
    qc_dtype kept = o->facts.x.scheme.scale_dtype;
    return kept == QC_F32 || keeps_exact_f16_scales(o)
               ? 0x1p-20f
               : ldexpf(NARROW_SCALE_ROUNDINGS, -significand_bits(kept));
}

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
    case FINEST_ANSWER: {
        float away = nearest_level(scheme, value, zero, TIES_AWAY);
        float inward = nearest_level(scheme, nextafterf(value, 0), zero, TIES_EVEN);
        return inward != 0 && lowest_bit(inward) < lowest_bit(away) ? inward : away;
    }
    default:
        return nearest_level(scheme, value, zero, TIES_EVEN);
    }
}

void write_read_back_x(const probe_operands *o, answer_kind kind, float *x) {
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            float *values = x + m * o->k + block.start;
            for (int64_t i = 0; i < block.length; i++) {
                float given = block.levels[i] * block.scale;
                values[i] = given == 0 ? 0 : round_float(o->model.dtype, given);
                if (kind != ANSWER_UNQUANTIZED && fabsf(values[i]) > 0) {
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
        return sign * beyond * significand * power_of_two_between(&o->random, 0, CLAMP_BINADES);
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
    for (int64_t m = 0; m < o->m; m++) {
        x_places places;
        list_x_places(o, r, m, &places);
        for (int32_t *k = places.at; k < places.at + places.count; k++) {
            float zero = o->coded.zeros[activation_scale_index(scheme, o->k, m, *k)];
            o->coded.levels[m * o->k + *k] = o->probe == PROBE_CLAMP
                                                 ? draw_clamped_level(o)
                                                 : draw_rounding_level(o, r, &source, zero);
        }
    }
    plant_pins(o, r);
    draw_bias(o, r);
}

/* Gives a block any ends that x's type holds. Its zero point is then no whole number. */
static void loosen_scale(probe_operands *o, int64_t index) {
    qc_dtype dtype = o->model.dtype;
    float divisor = o->facts.x.scheme.divisor;
    float scale = o->coded.scales[index] * (1 + (float)rng_uniform(&o->random));
    if (keeps_exact_f16_scales(o)) {
        o->coded.scales[index] = round_float(QC_F16, scale);
        return;
    }
    float zero = o->coded.zeros[index];
    float below =
        zero > 0 ? round_float(dtype, (zero - (float)rng_uniform(&o->random) / 2) * scale) : 0;
    float above = round_float(dtype, (divisor - zero) * scale);
    o->coded.scales[index] = (above + below) / divisor;
    o->coded.zeros[index] = below / o->coded.scales[index];
}

/* Any value between the block's ends, or 0 if its code would change with a scale that is off by the
 * margin. Whole codes past the margin's reciprocal always would. */
static float draw_safe_level(probe_operands *o, const coded_block *block, bool is_negative) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    float margin = scale_margin(o);
    float end =
        is_negative && activation_has_zeros(scheme) ? block->zero : scheme->divisor - block->zero;
    float reach = fmaxf(end * (1 - 2 * margin) - 1, 0);
    reach = activation_is_float(scheme) ? reach : fminf(reach, 1 / (2 * margin));
    float drawn = (is_negative ? -reach : reach) * (float)rng_uniform(&o->random);
    float level = round_float(o->model.dtype, drawn * block->scale) / block->scale;
    float inner = nearest_level(scheme, level * (1 - margin), block->zero, TIES_EVEN);
    float outer = nearest_level(scheme, level * (1 + margin), block->zero, TIES_EVEN);
    return inner == outer ? level : 0;
}

static void loosen_scales(probe_operands *o, const recipe *r) {
    (void)r;
    const activation_scheme *scheme = &o->facts.x.scheme;
    for (int64_t i = 0; i < o->coded.scale_count; i++) {
        loosen_scale(o, i);
    }
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            for (int64_t i = 0; i < block.length; i++) {
                float *level = &block.levels[i];
                if (*level != 0 && !o->channels.is_dead[block.start + i]) {
                    *level = draw_safe_level(o, &block, *level < 0);
                } else if (*level != 0 && activation_has_zeros(scheme)) {
                    *level = *level > 0 ? scheme->divisor - block.zero : -block.zero;
                }
            }
        }
    }
}

recipe read_back_recipe(const probe_operands *o) {
    recipe r = dense_recipe(o);
    r.reads_back = true;
    r.pins = PINS_DEAD;
    r.is_symmetric = true;
    r.lowest_unit = LOWEST_UNIT;
    r.size[SIZE_UNITS] = r.size[SIZE_W_COUNT] = r.size[SIZE_W_TOP] = 1;
    r.size[SIZE_SCALE_TOP] = r.size[SIZE_SUPER_TOP] = 1;
    r.size[SIZE_IDLE_PINS] = 0;
    r.scatters_x = true;
    bool sums_whole_rows = o->model.middle_zero > 0 || scaled_carried_constant(o) > 0;
    /* Without a weight of 0, an output is a pin and one value. In `scale` a sum of parts rounds, so
     * it has to be short. */
    bool is_short = !o->traits.has_zero_weight || (sums_whole_rows && o->probe == PROBE_SCALE);
    int64_t affordable = max_i64(VALUES_TIMES_K / (o->m * o->k), FEWEST_VALUES);
    r.size[SIZE_X_COUNT] = is_short ? 1 : min_i64(min_i64(o->n, o->k), affordable);
    if (o->probe == PROBE_SCALE) {
        /* Both ends of an asymmetric block are then pins, which are no codes, and have to be
         * hidden. */
        int64_t highest = o->traits.has_zero_weight ? (int64_t)o->facts.x.scheme.divisor - 1 : 0;
        r.size[SIZE_X_ZERO_TOP] = min_i64(r.size[SIZE_X_ZERO_TOP], highest);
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
    r.first_step = (ladder_step){SIZE_X_COUNT, FEWEST_VALUES, FOR_F32 | FOR_BLOCKS};
    return r;
}
