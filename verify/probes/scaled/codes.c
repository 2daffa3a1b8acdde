/* The probe that enumerates: every code of W and of x, and every value of each scale and minimum
 * that has 8 bits or fewer, with both zeros and the subnormals. It has no NaN.
 *
 * An output has one term, which rounds at most once. A code stays only where the weight, and each
 * product on the way to it, fits x's type and leaves the term in range; another takes its place
 * elsewhere. A level that is longer than x's type meets only powers of two. */
#include "formats/packing.h"
#include "verify/probes/scaled/recipe.h"

enum {
    TRIES = 4,
    ALL_BINADES = 256,
    /* A scale that is too wide to enumerate is a power of two, at most this far from 1. */
    WIDE_SCALE_BINADES = 20,
    /* Enumerated scales of x leave this many binades for a weight and its parts. */
    WEIGHT_MARGIN = 2,
    OFFSET_MARGIN = 10
};

/* Both operands' scales cannot go to their ends at once, nor beside all of the other's codes. So
 * where x comes as codes, cases take turns by their M. */
typedef enum enumeration {
    BOTH_CODES,
    WEIGHT_CODES_AND_SCALES,
    X_CODES_AND_SCALES,
    ENUMERATION_COUNT
} enumeration;

static enumeration enumeration_of(const probe_operands *o) {
    return o->facts.x_form == X_AS_CODES ? (enumeration)(o->m % ENUMERATION_COUNT)
                                         : WEIGHT_CODES_AND_SCALES;
}

/* Values that are dealt out in turn, and shuffled anew when all have been. */
typedef struct deck {
    float values[2 * MAX_LEVELS];
    int32_t order[2 * MAX_LEVELS];
    int32_t count, dealt;
} deck;

static void deck_add(deck *d, float value) {
    d->order[d->count] = d->count;
    d->values[d->count++] = value;
}

static float deck_deal(deck *d, rng *random) {
    if (d->dealt == 0) {
        shuffle(random, d->order, d->count);
    }
    float value = d->values[d->order[d->dealt]];
    d->dealt = d->dealt + 1 < d->count ? d->dealt + 1 : 0;
    return value;
}

static bool is_within(float value, bit_extent room) {
    return value == 0 || (lowest_bit(value) >= room.finest && fabsf(value) <= room.greatest);
}

static bit_extent within_binades(bit_extent room, int64_t binades) {
    return (bit_extent){fmax(room.finest, ldexp(1, (int)-binades)),
                        fmin(room.greatest, ldexp(1, (int)binades))};
}

/* If the room holds none, the audit moves a scale of 1 to where it can be. */
static void list_powers(deck *d, bit_extent room, bool is_signed) {
    for (int exponent = -ALL_BINADES / 2; exponent < ALL_BINADES / 2; exponent++) {
        float power = ldexpf(1, exponent);
        for (int sign = 1; is_within(power, room) && sign >= (is_signed ? -1 : 1); sign -= 2) {
            deck_add(d, (float)sign * power);
        }
    }
    if (d->count == 0) {
        deck_add(d, 1);
    }
}

static void list_e4m3_scales(deck *d, bit_extent room, bool is_signed, bool has_zeros) {
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        float scale = e4m3_to_f32((uint8_t)byte);
        bool fits = fabsf(scale) >= room.finest && fabsf(scale) <= room.greatest;
        if (scale == 0 ? has_zeros : fits && (is_signed || scale > 0)) {
            deck_add(d, scale);
        }
    }
    if (d->count == 0) {
        deck_add(d, 1);
    }
}

/* x */

static void list_x_levels(const probe_operands *o, deck *d) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    int codes = scheme->element == ELEMENT_E2M1 ? TABLE_LEVELS : UINT8_MAX + 1;
    float largest = largest_x_level(&o->facts);
    /* ggml's quantizers never write -128, and its kernels count on that. */
    float least = largest == INT8_MAX && !scheme->is_fixed ? INT8_MIN : -largest;
    for (int code = 0; code < codes; code++) {
        float level = activation_level(scheme, (uint8_t)code);
        if (level >= least && level <= largest) {
            deck_add(d, level);
        }
    }
}

static void enumerate_x(probe_operands *o, const recipe *r, bool with_scales) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    bit_extent room = operand_extent(o);
    double margin = ldexp(1, o->traits.has_offsets ? OFFSET_MARGIN : WEIGHT_MARGIN);
    room = (bit_extent){room.finest * (1 << WEIGHT_MARGIN), room.greatest / margin};
    deck levels = {0};
    deck scales = {0};
    list_x_levels(o, &levels);
    if (with_scales && scheme->scale_dtype == QC_E4M3) {
        list_e4m3_scales(&scales, (bit_extent){0, E4M3_LARGEST}, false, true);
    } else if (with_scales && scheme->scale_dtype == QC_E8M0 && scheme->extent != EXTENT_TENSOR) {
        list_powers(&scales, within_binades(room, r->size[SIZE_SHIFT]), false);
    }
    for (int64_t m = 0; m < o->m; m++) {
        x_places places;
        list_x_places(o, r, m, &places);
        float *scale = &o->coded.scales[activation_scale_index(scheme, o->k, m, places.at[0])];
        *scale = scales.count ? deck_deal(&scales, &o->random) : *scale;
        float level = deck_deal(&levels, &o->random);
        bool fits = !with_scales || is_within(level * *scale * o->coded.tensor_scale, room);
        o->coded.levels[m * o->k + places.at[0]] = fits ? level : 1;
    }
}

/* The scales */

/* The magnitudes of the levels that are not 0, less their zero points. */
static bit_extent extent_of_levels(const probe_operands *o) {
    bit_extent levels = {INFINITY, 0};
    for (int32_t code = 0; code <= top_code(o); code++) {
        float size = fabsf(o->level_of[code]);
        if (size > 0) {
            levels = (bit_extent){fmin(levels.finest, size), fmax(levels.greatest, size)};
        }
    }
    levels.greatest += o->traits.has_offsets;
    return levels;
}

/* The outermost scales beside which every level fits, and every value of an inner scale; or else
 * the highest beside which none overflows. */
static bit_extent room_for_all_codes(const probe_operands *o, const weight_room *room) {
    bit_extent inner = {1, 1};
    const layout_field *field = &o->layer->layout.fields[ROLE_SCALE];
    if (field->kind == FIELD_INTEGER) {
        inner.greatest = 1 << field->bits;
    } else if (o->traits.outer_scale != ROLE_SCALE) {
        inner = (bit_extent){e4m3_to_f32(1), E4M3_LARGEST};
    }
    bit_extent levels = extent_of_levels(o);
    double least = fmax(room->weights.finest, room->least_weight);
    if (o->traits.has_long_levels) {
        least = fmax(least, ldexp(room->weights.finest, operand_digits(o)));
    }
    /* A super-minimum may be half or twice its super-scale. */
    double greatest = room->weights.greatest / (levels.greatest * inner.greatest * 2);
    double finest = fmin(2 * least / (levels.finest * inner.finest), greatest / 2);
    bit_extent all = within_binades((bit_extent){finest, greatest}, WIDE_SCALE_BINADES);
    const layout_field *outer = &o->layer->layout.fields[o->traits.outer_scale];
    if (outer->dtype == QC_F16) {
        all = within_binades(all, -min_exponent(QC_F16));
    }
    return all;
}

static void list_values(const probe_operands *o, const recipe *r, const weight_room *room,
                        plane_role role, deck *d) {
    const layout_field *field = &o->layer->layout.fields[role];
    bool is_signed = takes_negative_scales(o, role);
    if (field->kind == FIELD_INTEGER) {
        for (int32_t value = field_least(field); value <= field_greatest(field); value++) {
            deck_add(d, (float)value);
        }
    } else if (field->dtype == QC_E4M3) {
        bool has_zeros = !o->facts.has_scale_range && !o->facts.scale_spread;
        list_e4m3_scales(d, room->block_scales, is_signed, has_zeros);
    } else if (field->kind == FIELD_POWER_OF_TWO && enumeration_of(o) != BOTH_CODES) {
        bit_extent scales = both(room->scales, room->block_scales);
        list_powers(d, within_binades(scales, r->size[SIZE_SHIFT]), false);
    } else {
        bit_extent scales = both(room_for_all_codes(o, room), room->scales);
        if (role == o->traits.block_scale) {
            bit_extent declared = both(scales, room->block_scales);
            scales = declared.finest <= declared.greatest ? declared : scales;
        }
        list_powers(d, scales, is_signed);
    }
}

/* Brings the scales of a row to within `binades` below its first one. */
static void narrow_spread(float *scales, int64_t count, int64_t binades, bit_extent room) {
    int top = ilogbf(scales[0]);
    for (int64_t i = 1; i < count; i++) {
        int own = ilogbf(scales[i]);
        int below = (int)(((top - own) % (binades + 1) + binades + 1) % (binades + 1));
        float moved = ldexpf(scales[i], top - below - own);
        scales[i] = is_within(moved, room) ? moved : scales[0];
    }
}

static void enumerate_plane(probe_operands *o, const recipe *r, const weight_room *room,
                            plane_role role) {
    const layout_field *field = &o->layer->layout.fields[role];
    float *values = o->layer->values[role];
    deck d = {0};
    list_values(o, r, room, role, &d);
    bit_extent listed = {INFINITY, 0};
    for (int32_t i = 0; i < d.count; i++) {
        listed.finest = d.values[i] ? fmin(listed.finest, lowest_bit(d.values[i])) : listed.finest;
        listed.greatest = fmax(listed.greatest, fabsf(d.values[i]));
    }
    int64_t count = field->rows * field->columns;
    for (int64_t i = 0; i < count; i++) {
        values[i] = deck_deal(&d, &o->random);
        /* Even the smallest weight has the bits of its scale, or of its minimum. */
        values[i] = field->kind == FIELD_POWER_OF_TWO
                        ? values[i]
                        : with_digits(values[i], significand_digits(r));
    }
    int64_t length = o->row_groups ? field->columns : count;
    bool is_narrowed = role == o->traits.block_scale && r->size[SIZE_SPREAD] < ALL_BINADES;
    for (int64_t first = 0; is_narrowed && first < count; first += length) {
        for (int64_t i = first; i < first + length; i++) {
            values[i] = values[i] == 0 ? (float)listed.greatest : values[i];
        }
        narrow_spread(values + first, length, r->size[SIZE_SPREAD], listed);
    }
}

/* A pin that has to meet a weight of 0 leaves no room for a minimum. */
static void enumerate_minima(probe_operands *o, const recipe *r, const weight_room *room) {
    const layer_layout *layout = &o->layer->layout;
    float *const *values = o->layer->values;
    bool has_dead_channels = o->channels.live_count < o->k;
    if (o->traits.outer_min == ROLE_SUPER_MIN) {
        enumerate_plane(o, r, room, ROLE_MIN);
        for (int64_t i = 0; i < plane_length(layout, ROLE_SUPER_MIN); i++) {
            float sign = random_sign(&o->random);
            values[ROLE_SUPER_MIN][i] =
                sign * values[ROLE_SUPER_SCALE][i] * power_of_two_between(&o->random, -1, 1);
        }
    }
    for (int64_t i = 0; i < o->group_count; i++) {
        o->zeros[i] = 0;
        if (has_dead_channels) {
            values[ROLE_MIN][i] = 0;
        } else if (o->traits.outer_min == ROLE_MIN) {
            int64_t steps = rng_between(&o->random, -top_code(o), top_code(o));
            values[ROLE_MIN][i] = o->scales[i] * (float)steps;
        }
    }
}

/* The codes */

typedef struct code_test {
    weight_room room;
    int digits;
    float levels[MAX_LEVELS]; /* rounded, where a long one may round; NaN if it has no turn */
} code_test;

static bool is_exact(const code_test *test, float value) {
    return digits_of(value) <= test->digits && is_within(value, test->room.weights);
}

static bool code_fits(const probe_operands *o, const code_test *test, int64_t group, uint8_t code) {
    float level = test->levels[code];
    float scale = o->merged.scales[group];
    float steps = level - o->layer->values[ROLE_ZERO][group];
    float weight = steps * scale - o->merged.mins[group];
    if (!is_exact(test, weight) || !(weight == 0 || fabsf(weight) >= test->room.least_weight)) {
        return false;
    }
    /* A product that underflows to 0 is not a weight of 0. */
    return o->traits.has_offsets ? is_exact(test, level * scale)
                                 : weight != 0 || level == 0 || scale == 0;
}

static void enumerate_codes(probe_operands *o, const recipe *r, const weight_room *room) {
    code_test test = {.room = *room, .digits = significand_digits(r)};
    bool may_round = enumeration_of(o) == WEIGHT_CODES_AND_SCALES &&
                     test.digits == significand_bits(o->model.dtype);
    for (int32_t code = 0; code <= top_code(o); code++) {
        float level = o->level_of[code];
        test.levels[code] = may_round && level != 0 && o->traits.has_long_levels
                                ? round_to_digits(level, test.digits)
                                : level;
    }
    uint64_t seed = rng_next(&o->random);
    uint8_t mask = (uint8_t)top_code(o);
#pragma omp parallel for if (o->n * o->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        for (int64_t k = 0; k < o->k;) {
            int64_t group = group_at(o, n, k);
            uint8_t quiet = quiet_code(o, group);
            for (int64_t end = run_end(o, n, k); k < end; k++) {
                uint64_t bytes = rng_next(&random);
                int tries = o->channels.is_dead[k] ? 0 : TRIES;
                while (tries > 0 && !code_fits(o, &test, group, (uint8_t)bytes & mask)) {
                    bytes >>= BYTE_BITS;
                    tries--;
                }
                o->codes[n * o->k + k] = tries > 0 ? (uint8_t)bytes & mask : quiet;
            }
        }
    }
}

static void enumerate_weights(probe_operands *o, const recipe *r) {
    write_product_x(o);
    weight_room room = room_for_weights(o);
    enumerate_plane(o, r, &room, ROLE_SCALE);
    if (o->traits.outer_scale == ROLE_SUPER_SCALE) {
        enumerate_plane(o, r, &room, ROLE_SUPER_SCALE);
    }
    if (o->traits.has_minima) {
        enumerate_minima(o, r, &room);
    } else {
        int32_t highest = o->model.highest_zero;
        bool has_dead_channels = o->channels.live_count < o->k;
        draw_zeros(o, o->model.lowest_zero,
                   has_dead_channels ? min_int(highest, top_code(o)) : highest);
    }
    merge_weight_scales(o);
    enumerate_codes(o, r, &room);
}

static void draw_enumeration(probe_operands *o, const recipe *r) {
    choose_channels(o, r);
    if (enumeration_of(o) == WEIGHT_CODES_AND_SCALES) {
        draw_x(o, r);
    } else {
        draw_x_scales(o, r);
        enumerate_x(o, r, enumeration_of(o) == X_CODES_AND_SCALES);
    }
    (enumeration_of(o) == X_CODES_AND_SCALES ? draw_weights : enumerate_weights)(o, r);
    draw_bias(o, r);
}

recipe codes_recipe(const probe_operands *o) {
    recipe r = single_term_recipe(o);
    r.draw = draw_enumeration;
    r.size[SIZE_UNITS] = 0;
    r.size[SIZE_X_SCALE_TOP] = 1;
    r.size[SIZE_SHIFT] = ALL_BINADES;
    r.size[SIZE_SPREAD] = o->facts.scale_spread ? o->facts.scale_spread : ALL_BINADES;
    if (enumeration_of(o) == X_CODES_AND_SCALES) {
        r.size[SIZE_W_TOP] = r.size[SIZE_SCALE_TOP] = r.size[SIZE_SUPER_TOP] = 1;
        r.is_symmetric = true;
        r.lowest_unit = 0;
    }
    /* A pin beside the one value makes a sum of their parts, which wants scales that are close. */
    bool sums_pin = o->traits.has_offsets || !o->traits.has_zero_weight;
    if (x_is_pinned(&o->facts) && r.pins == PINS_DEAD && sums_pin) {
        r.size[SIZE_SPREAD] = min_i64(r.size[SIZE_SPREAD], SPARSE_UNITS.high - SPARSE_UNITS.low);
        r.first_step = (ladder_step){SIZE_SPREAD, 0, FOR_TERMS};
    }
    return r;
}
