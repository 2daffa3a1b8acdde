/* The probe that measures a running sum. An output has the terms 2^a, 1 and -2^a, in some unit, and
 * every partial sum of them fits f32. A sum of P bits loses the 1 beside 2^a once a reaches P.
 *
 * In every other row the three lie side by side, and a varies with the row and the column; that
 * shows P. In the rest the large terms are at the two ends, and the 1 moves along K; it is kept
 * once it shares a span with neither, which shows the span. */
#include "verify/probes/scaled/recipe.h"

enum {
    WIDEST_GAP = F32_DIGITS - 1,
    /* The channels of the side-by-side terms, and of the pin in each block. */
    FIRST_LARGE = 0,
    NEAR_SMALL = 1,
    NEAR_LARGE = 2,
    PIN_PLACE = 3,
    LEAST_DISTANCE = 16,
    /* The 1 stays in the first third of K, so the last span reaches it only if the first does. */
    DISTANCE_SHARE = 3
};

/* 16, 32, 48, 64, 96, 128 and so on: the powers of two, and the points halfway between them. */
static int64_t distance_at(int64_t index) {
    return index == 0 ? LEAST_DISTANCE
                      : (LEAST_DISTANCE * (2 + (index + 1) % 2)) << (index - 1) / 2;
}

static int64_t last_live_channel(const probe_operands *o) {
    return o->channels.is_dead[o->k - 1] ? o->k - 2 : o->k - 1;
}

/* The side-by-side rows start with the widest gap. */
static int row_gap(const probe_operands *o, int64_t m) {
    int widest = o->accumulator_gaps.x;
    return m % 2 ? widest : widest - (int)(m / 2 % (widest + 1));
}

static int column_gap(const probe_operands *o, int64_t n) {
    int widest = o->accumulator_gaps.w;
    return widest - (int)(n % (widest + 1));
}

static int64_t row_distance(const probe_operands *o, int64_t m) {
    int64_t count = 1;
    while (distance_at(count) * DISTANCE_SHARE <= o->k) {
        count++;
    }
    return m % 2 ? distance_at(m / 2 % count) : 0;
}

accumulator_test accumulator_test_at(const probe_operands *o, int64_t m, int64_t n) {
    accumulator_test test = {.gap = row_gap(o, m) + column_gap(o, n),
                             .distance = row_distance(o, m),
                             .is_widest = column_gap(o, n) == o->accumulator_gaps.w};
    const running_sum *sum = &o->facts.running_sum;
    int64_t nearest = min_i64(test.distance, last_live_channel(o) - test.distance);
    test.may_be_lost = test.gap >= sum->bits && nearest < sum->span;
    return o->channels.is_dead[test.distance] ? (accumulator_test){0} : test;
}

/* Lists the codes whose levels are 1, 2, 4 and so on times the least normal power of two. */
static int list_doubling_codes(const probe_operands *o, uint8_t *codes) {
    float zero = (float)o->model.middle_zero;
    float sign = zero > 0 ? -1 : 1; /* offset codes reach farther below their zero point */
    int count = 0;
    for (int exponent = E4M3_MIN_EXPONENT; exponent <= ilogbf(E4M3_LARGEST); exponent++) {
        for (int32_t code = 0; code <= top_code(o); code++) {
            if (o->level_of[code] - zero == ldexpf(sign, exponent)) {
                codes[count++] = (uint8_t)code;
            }
        }
    }
    return count;
}

static void place_pin_channels(probe_operands *o, const recipe *r) {
    recipe without_pins = *r;
    without_pins.pins = PINS_LIVE;
    choose_channels(o, &without_pins);
    int64_t block = activation_block_length(&o->facts.x.scheme, o->k);
    for (int64_t start = 0; x_is_pinned(&o->facts) && start < o->k; start += block) {
        o->channels.is_dead[min_i64(start + PIN_PLACE, o->k - 1)] = true;
    }
}

static float large_level(const probe_operands *o, int gap) {
    return ldexpf(1, ilogbf(largest_x_level(&o->facts)) - o->accumulator_gaps.x + gap);
}

/* No partial sum is larger with the negative term than without it, unless codes are offset. */
static void add_negative_terms(probe_operands *o, const recipe *r) {
    for (int64_t m = 0; m < o->m; m++) {
        int64_t k = m % 2 ? last_live_channel(o) : NEAR_LARGE;
        o->coded.levels[m * o->k + k] = -large_level(o, row_gap(o, m));
    }
    plant_pins(o, r);
}

static void draw_accumulator(probe_operands *o, const recipe *r) {
    place_pin_channels(o, r);
    draw_weights(o, r);
    draw_x_scales(o, r);
    uint8_t doubling[MAX_LEVELS];
    int doubling_count = list_doubling_codes(o, doubling);
    assert(doubling_count > 0); /* every table has a 1 */
    int widest = significand_digits(r);
    o->accumulator_gaps.x = min_int(ilogbf(largest_x_level(&o->facts)) - E4M3_MIN_EXPONENT, widest);
    o->accumulator_gaps.w = min_int(doubling_count - 1, widest - o->accumulator_gaps.x);
    for (int64_t n = 0; n < o->n; n++) {
        uint8_t *codes = o->codes + n * o->k;
        uint8_t quiet = quiet_code(o, group_at(o, n, 0));
        for (int64_t k = 0; k < o->k; k++) {
            codes[k] = o->channels.is_dead[k] ? quiet : doubling[0];
        }
        codes[FIRST_LARGE] = codes[NEAR_LARGE] = codes[last_live_channel(o)] =
            doubling[column_gap(o, n)];
    }
    /* The terms cancel only under equal scales. */
    for (plane_role role = ROLE_SCALE; role <= o->traits.outer_scale; role++) {
        for (int64_t i = 0; i < plane_length(&o->layer->layout, role); i++) {
            o->layer->values[role][i] = fabsf(o->layer->values[role][i]);
        }
    }
    for (int64_t m = 0; m < o->m; m++) {
        float *levels = o->coded.levels + m * o->k;
        int64_t small = m % 2 ? row_distance(o, m) : NEAR_SMALL;
        levels[FIRST_LARGE] = large_level(o, row_gap(o, m));
        levels[small] = o->channels.is_dead[small] ? 0 : large_level(o, 0);
    }
    (o->traits.has_offsets ? add_negative_terms : plant_pins)(o, r);
    draw_bias(o, r);
}

recipe accumulator_recipe(const probe_operands *o) {
    recipe r = single_term_recipe(o);
    r.draw = draw_accumulator;
    r.finish = o->traits.has_offsets ? NULL : add_negative_terms;
    r.request.exceeds_running_sum = true;
    r.pins = PINS_DEAD;
    r.is_symmetric = true;
    r.size[SIZE_SCALE_TOP] = r.size[SIZE_SUPER_TOP] = r.size[SIZE_X_SCALE_TOP] = 1;
    r.size[SIZE_UNITS] = 0;
    r.size[SIZE_SIGNIFICAND] = (int64_t)1 << WIDEST_GAP;
    return r;
}
