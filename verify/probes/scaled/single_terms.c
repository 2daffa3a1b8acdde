/* The probes in which each output has one term, which can round only once. One factor of it has a
 * full significand, and the others are powers of two. */
#include "verify/probes/scaled/recipe.h"

enum {
    LOWEST_UNIT = -6,
    UNIT_BINADES = 4,
    /* Two wide scales differ in so many of their last bits, which even bf16 holds. */
    DIFFERING_BITS = 7,
    WIDE_SCALE_DIGITS = 21
};

recipe single_term_recipe(const probe_operands *o) {
    recipe r = dense_recipe(o);
    r.size[SIZE_X_COUNT] = r.size[SIZE_X_TOP] = 1;
    r.size[SIZE_IDLE_PINS] = r.size[SIZE_X_ZERO_TOP] = 0;
    r.size[SIZE_UNITS] = UNIT_BINADES;
    r.size[SIZE_SIGNIFICAND] = (int64_t)1 << operand_digits(o);
    r.lowest_unit = LOWEST_UNIT;
    r.scatters_x = true;
    r.pins = pins_may_be_alone(&o->facts, &o->traits, o->model.accumulate) ? PINS_ALONE : PINS_DEAD;
    return r;
}

/* All of x is 0, so the bias is the only term. */
static void add_full_bias(probe_operands *o, const recipe *r) {
    (void)r;
    draw_full_bias(o);
}

static float wide_significand(probe_operands *o, const recipe *r) {
    int digits = significand_digits(r);
    int64_t steps = rng_below(&o->random, (int64_t)1 << min_int(DIFFERING_BITS, digits - 1));
    return 1 + ldexpf((float)steps, 1 - digits);
}

static bool x_takes_wide_scales(const probe_operands *o) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    return o->facts.x_form == X_AS_CODES && scheme->scale_dtype == QC_F32 &&
           activation_row_blocks(scheme, o->k) > 1;
}

static uint8_t code_of_steps(const probe_operands *o, float steps) {
    uint8_t code = 0;
    while (o->level_of[code] - (float)o->model.middle_zero != steps) {
        code++;
    }
    return code;
}

/* A row has two values of 1, which meet levels of 1 and -1, so an output is the difference of two
 * scales. Each is 1 + i * 2^-20 with i below 128. Their difference fits any type, and is 0 if they
 * are narrowed. The scales of W and of x take turns. */
static void draw_wide_scales(probe_operands *o, const recipe *r) {
    choose_channels(o, r);
    draw_weights(o, r);
    draw_x_scales(o, r);
    const uint8_t codes[] = {code_of_steps(o, 1), code_of_steps(o, -1)};
    for (int64_t n = 0; n < o->n; n++) {
        for (int64_t i = 0; i < o->channels.live_count; i++) {
            o->codes[n * o->k + o->channels.live[i]] = codes[i % 2];
        }
    }
    for (int64_t i = 0; i < o->group_count; i++) {
        o->scales[i] = fabsf(o->scales[i]);
    }
    bool is_for_x = x_takes_wide_scales(o) && o->m % 2 == 0;
    float *scales = is_for_x ? o->coded.scales : o->scales;
    for (int64_t i = 0; i < (is_for_x ? o->coded.scale_count : o->group_count); i++) {
        scales[i] *= wide_significand(o, r);
    }
    for (int64_t m = 0; m < o->m; m++) {
        x_places places;
        list_x_places(o, r, m, &places);
        for (int64_t i = 0; i < places.count; i++) {
            o->coded.levels[m * o->k + places.at[i]] = x_step(o, r);
        }
    }
    plant_pins(o, r);
    draw_bias(o, r);
}

recipe bits_recipe(const probe_operands *o) {
    recipe r = single_term_recipe(o);
    r.has_power_levels = true;
    r.is_symmetric = true;
    switch (o->probe) {
    case PROBE_BITS_X:
        r.long_factor = LONG_X;
        r.size[SIZE_SIGNIFICAND] = (int64_t)1 << o->sum_digits;
        break;
    case PROBE_BITS_SCALE:
        r.long_factor = LONG_SCALE;
        break;
    case PROBE_BITS_ZERO:
        r.long_factor = LONG_ZERO;
        break;
    case PROBE_BITS_WIDE:
        r.draw = draw_wide_scales;
        r.request.has_wide_scales = true;
        r.pins = PINS_DEAD;
        r.lowest_unit = 0;
        r.size[SIZE_X_COUNT] = 2;
        r.size[SIZE_SCALE_TOP] = r.size[SIZE_X_SCALE_TOP] = 1;
        r.size[SIZE_UNITS] = 0;
        r.size[SIZE_SIGNIFICAND] = (int64_t)1 << WIDE_SCALE_DIGITS;
        break;
    default:
        r.size[SIZE_X_COUNT] = 0;
        r.finish = add_full_bias;
    }
    return r;
}
