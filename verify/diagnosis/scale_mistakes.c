/* Mistakes in decoding and applying scales and minima that are narrow or come in two levels. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/minifloat_misreadings.h"
#include "verify/diagnosis/stored_values.h"

static bool holds_integers(const stored_value *v) {
    return v->field->kind == FIELD_INTEGER || v->field->kind == FIELD_POWER_OF_TWO;
}

/* What an integer stands for, once the field's addend has been added to it. */
static double value_of_integer(const stored_value *v, int32_t integer) {
    return v->field->kind == FIELD_POWER_OF_TWO ? (float)ldexp(1, integer) : (double)integer;
}

static int32_t as_signed(const stored_value *v) {
    int32_t half = 1 << (v->field->bits - 1);
    return ((int32_t)v->bits ^ half) - half;
}

/* The scale's partner is the minimum of the same level, and the reverse. */
static plane_role partner_of(plane_role role) {
    const plane_role partners[ROLE_COUNT] = {[ROLE_SCALE] = ROLE_MIN,
                                             [ROLE_MIN] = ROLE_SCALE,
                                             [ROLE_SUPER_SCALE] = ROLE_SUPER_MIN,
                                             [ROLE_SUPER_MIN] = ROLE_SUPER_SCALE};
    return partners[role];
}

static stored_value partner(const call_model *s, const stored_value *v) {
    plane_role role = partner_of(v->role);
    return model_stores(s, role) ? stored_value_at(s, role, v->at) : *v;
}

/* Floats */

static double misread_byte(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    return v->field->dtype == QC_E4M3 ? misread_e4m3(tried->second, (uint8_t)v->bits) : v->value;
}

typedef enum half_misreading {
    AS_OTHER_TYPE,
    WITH_BYTES_SWAPPED,
    AS_INTEGER
} half_misreading;

static const char *const half_misreadings[] = {[AS_OTHER_TYPE] = "as bf16, not as f16",
                                               [WITH_BYTES_SWAPPED] = "with its two bytes swapped",
                                               [AS_INTEGER] = "as an integer, not as an f16"};

static double misread_half(const call_model *s, const candidate *tried, const stored_value *v) {
    uint16_t bits = f32_to_f16((float)v->value);
    const double values[] = {[AS_OTHER_TYPE] = bf16_to_f32(bits),
                             [WITH_BYTES_SWAPPED] = f16_to_f32(__builtin_bswap16(bits)),
                             [AS_INTEGER] = bits};
    (void)s;
    return v->field->dtype == QC_F16 ? values[tried->second] : v->value;
}

static double flush(const call_model *s, const candidate *tried, const stored_value *v) {
    bool keeps_sign = tried->second;
    qc_dtype dtype = v->field->dtype;
    int least = dtype == QC_E4M3 ? E4M3_MIN_EXPONENT : min_exponent(QC_F32);
    least = is_float_dtype(dtype) ? min_exponent(dtype) : least;
    (void)s;
    if (v->value == 0 || !(fabs(v->value) < ldexp(1, least))) {
        return v->value;
    }
    return keeps_sign ? copysign(0, v->value) : 0;
}

static void explain_flush(const call_model *s, const candidate *tried, message *text) {
    (void)tried;
    if (s->layer.layout.fields[ROLE_SCALE].kind == FIELD_POWER_OF_TWO) {
        append_message(text, " Byte 0 is 2^%d, which a shift into an f32's exponent does not give.",
                       s->layer.layout.fields[ROLE_SCALE].addend);
    }
}

static double narrow(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    return detoured(tried->second, v->value);
}

static void narrow_products(const call_model *s, const candidate *tried, term *t) {
    bool with_minimum = tried->second;
    if (model_stores(s, ROLE_SUPER_SCALE)) {
        t->scale = detoured(tried->first, (float)(t->scale * t->super_scale));
        t->super_scale = 1;
        t->min = with_minimum ? detoured(tried->first, t->min * t->super_min) : t->min;
        t->super_min = with_minimum ? 1 : t->super_min;
    }
}

static void scale_level_first(const call_model *s, const candidate *tried, term *t) {
    bool super_scale_first = tried->first;
    double first = super_scale_first ? t->super_scale : t->scale;
    double last = super_scale_first ? t->scale : t->super_scale;
    if (model_stores(s, ROLE_SUPER_SCALE)) {
        t->weight = (float)((float)((term_level(s, t) - t->zero) * first) * last) -
                    (float)(t->min * t->super_min);
        t->has_weight = true;
    }
}

typedef enum special_value {
    READ_AS_0,
    READ_AS_1,
    READ_AS_INFINITY,
    READ_AS_NAN,
    READ_AS_POWER_OF_TWO,
    READ_AS_NEIGHBOUR
} special_value;

static const char *const special_values[] = {[READ_AS_0] = "0",
                                             [READ_AS_1] = "1",
                                             [READ_AS_INFINITY] = "infinity",
                                             [READ_AS_NAN] = "NaN",
                                             [READ_AS_POWER_OF_TWO] = "2^128, not as NaN",
                                             [READ_AS_NEIGHBOUR] = "its neighbour is"};

/* Only the two ends of a field's range have a meaning that kernels disagree on. */
static void misread_end(const call_model *s, const candidate *tried, term *t) {
    bool is_top = tried->first;
    stored_value v = stored_value_of(s, ROLE_SCALE, t);
    if (v.field->kind == FIELD_POWER_OF_TWO && v.bits == (is_top ? UINT8_MAX : 0)) {
        double power = ldexp(1, (int)v.bits + v.field->addend);
        const double values[] = {
            [READ_AS_0] = is_top ? 0 : power, [READ_AS_1] = 1,
            [READ_AS_INFINITY] = INFINITY,    [READ_AS_NAN] = NAN,
            [READ_AS_POWER_OF_TWO] = power,   [READ_AS_NEIGHBOUR] = is_top ? power / 2 : power * 2};
        t->scale = values[tried->second];
    }
}

static const char *const end_bytes[] = {"0", "255"};

/* Integers */

typedef enum integer_misreading {
    AS_UNSIGNED,
    AS_SIGNED,
    AS_SIGNED_LESS_OFFSET,
    AS_OFFSET_BINARY
} integer_misreading;

static const char *const integer_misreadings[] = {
    [AS_UNSIGNED] = "as unsigned, with no offset taken off",
    [AS_SIGNED] = "as two's complement",
    [AS_SIGNED_LESS_OFFSET] = "as two's complement before its offset is taken off",
    [AS_OFFSET_BINARY] = "as unsigned, less half its range"};

static double misread_sign(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    bool only_moves_bias =
        v->field->kind == FIELD_POWER_OF_TWO && tried->second == AS_OFFSET_BINARY;
    if (!holds_integers(v) || only_moves_bias) {
        return v->value;
    }
    const int32_t integers[] = {[AS_UNSIGNED] = (int32_t)v->bits,
                                [AS_SIGNED] = as_signed(v),
                                [AS_SIGNED_LESS_OFFSET] = as_signed(v) + v->field->addend,
                                [AS_OFFSET_BINARY] =
                                    (int32_t)v->bits - (1 << (v->field->bits - 1))};
    return value_of_integer(v, integers[tried->second]);
}

static double leave_exponent(const call_model *s, const candidate *tried, const stored_value *v) {
    bool is_biased = tried->second;
    (void)s;
    if (v->field->kind != FIELD_POWER_OF_TWO) {
        return v->value;
    }
    return (int32_t)v->bits + (is_biased ? 0 : v->field->addend);
}

static double move_integer(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    return v->field->kind == FIELD_INTEGER ? v->value + tried->second : v->value;
}

static double mask_narrowly(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    if (!holds_integers(v) || tried->second >= v->field->bits) {
        return v->value;
    }
    return decode_field(v->field, v->bits & ((1u << tried->second) - 1));
}

static double leave_unmasked(const call_model *s, const candidate *tried, const stored_value *v) {
    bit_run run = v->place.low;
    (void)tried;
    if (v->field->kind != FIELD_INTEGER || v->place.high.width || v->field->bits == BYTE_BITS) {
        return v->value;
    }
    const uint8_t *bytes = s->layer.tensors[run.tensor].data;
    return (bytes[run.bit / BYTE_BITS] >> run.bit % BYTE_BITS) + v->field->addend;
}

/* Integers whose bits lie in two places */

/* A field in one place may be all of 32 bits wide, which is too far to shift. */
static uint32_t low_part(const stored_value *v) {
    return v->place.high.width ? v->bits & ((1u << v->place.low.width) - 1) : v->bits;
}

static uint32_t high_part(const stored_value *v) {
    return v->place.high.width ? v->bits >> v->place.low.width : 0;
}

static double joined(const stored_value *v, uint32_t low, uint32_t high) {
    if (!v->place.high.width) {
        return v->value;
    }
    return decode_field(v->field, low | high << v->place.low.width);
}

static double lose_high_part(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    (void)tried;
    return joined(v, low_part(v), 0);
}

static double shift_high_part(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    if (!v->place.high.width) {
        return v->value;
    }
    return (int32_t)(low_part(v) | high_part(v) << tried->second) + v->field->addend;
}

static const char *const field_parts[] = {"low", "high"};

static double take_part_of_partner(const call_model *s, const candidate *tried,
                                   const stored_value *v) {
    bool takes_high_part = tried->second;
    stored_value other = partner(s, v);
    return takes_high_part ? joined(v, low_part(v), high_part(&other))
                           : joined(v, low_part(&other), high_part(v));
}

static double move_high_part(const call_model *s, const candidate *tried, const stored_value *v) {
    bit_run run = v->place.high;
    const qc_tensor *tensor = &s->layer.tensors[run.tensor];
    run.bit += (int64_t)tried->second * run.width;
    if (!run.width || run.bit < 0 || run.bit + run.width > BYTE_BITS * qc_tensor_count(tensor)) {
        return v->value;
    }
    run.tensor = 0;
    return joined(v, low_part(v), read_bit_run(&tensor->data, run));
}

/* Applying them */

static double take_partner(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)tried;
    return partner(s, v).value;
}

static double lose_sign(const call_model *s, const candidate *tried, const stored_value *v) {
    (void)s;
    (void)tried;
    return fabs(v->value);
}

static void misuse_super_scale(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    t->super_scale = misused(tried->first, t->super_scale);
}

static void explain_super_scale(const call_model *s, const candidate *tried, message *text) {
    append_message(text, "The %s %s.", role_name(s, ROLE_SUPER_SCALE), scale_uses[tried->first]);
}

typedef enum min_use {
    MIN_NEGATED,
    MIN_LEFT_OUT,
    MIN_DOUBLED,
    MIN_UNSIGNED,
    MIN_SCALED,
    MIN_WITHOUT_SUPER_MIN,
    MIN_WITHOUT_OWN_FACTOR
} min_use;

static const char *const min_uses[] = {
    [MIN_NEGATED] = "has the wrong sign: it is added where the format subtracts it, or the reverse",
    [MIN_LEFT_OUT] = "is left out",
    [MIN_DOUBLED] = "is applied twice",
    [MIN_UNSIGNED] = "loses its sign",
    [MIN_SCALED] = "is multiplied by the scale, as a zero point would be",
    [MIN_WITHOUT_SUPER_MIN] = "is not multiplied by the super-block's",
    [MIN_WITHOUT_OWN_FACTOR] = "is the super-block's alone"};

static void misuse_min(const call_model *s, const candidate *tried, term *t) {
    bool has_two_levels = model_stores(s, ROLE_SUPER_MIN);
    double least = t->min * t->super_min;
    const double values[] = {[MIN_NEGATED] = -least,
                             [MIN_LEFT_OUT] = 0,
                             [MIN_DOUBLED] = 2 * least,
                             [MIN_UNSIGNED] =
                                 has_two_levels ? fabs(least) : fabs(t->min) * t->super_min,
                             [MIN_SCALED] = least * t->scale * t->super_scale,
                             [MIN_WITHOUT_SUPER_MIN] = has_two_levels ? t->min : least,
                             [MIN_WITHOUT_OWN_FACTOR] = has_two_levels ? t->super_min : least};
    if (model_stores(s, ROLE_MIN)) {
        t->min = values[tried->first];
        t->super_min = 1;
    }
}

static void apply_min_once(const call_model *s, const candidate *tried, epilogue *e) {
    (void)tried;
    for (int64_t k = 0; model_stores(s, ROLE_MIN) && k < s->k; k++) {
        term t = term_at(s, e->m, e->n, k);
        e->sum += (t.x - (k % s->group_size == 0)) * t.min * t.super_min;
    }
}

enum {
    /* In steps of the high part's width. It reaches across the scales of a super-block. */
    FARTHEST_HIGH_PART = 48,
    FARTHEST_OFFSET = 32
};

static const hypothesis table[] = {
    {"scale-type", "Each E4M3 $1 is read $2.", HAS_PLANES, ROLES, NAMED(e4m3_misreadings),
     .explains_nan = true, IN_VALUES(misread_byte)},
    {"scale-type", "Each $1 is read $2.", HAS_PLANES, ROLES, NAMED(half_misreadings),
     IN_VALUES(misread_half)},
    {"scale-type", "Each $1 is an exponent, but is used as a factor.", HAS_PLANES, ROLES, EITHER,
     IN_VALUES(leave_exponent)},
    {"flush-to-zero", "Each $1 is taken for 0 if it is subnormal.", HAS_PLANES, ROLES, EITHER,
     IN_VALUES(flush), .explain = explain_flush},
    {"scale-value", "A scale whose byte is $1 is read as $2.", HAS_PLANES, NAMED(end_bytes),
     NAMED(special_values), .explains_nan = true, .term = misread_end},
    {"scale-sign", "Each $1 is read $2.", HAS_PLANES, ROLES, NAMED(integer_misreadings),
     IN_VALUES(misread_sign)},
    {"scale-offset",
     "Each $1 is off by $2 before the super-block's is applied.",
     HAS_PLANES,
     ROLES,
     {EACH, -FARTHEST_OFFSET, FARTHEST_OFFSET},
     .general = true,
     IN_VALUES(move_integer)},
    {"scale-bits", "Each $1 that is stored in two parts loses its high bits.", HAS_PLANES, ROLES,
     IN_VALUES(lose_high_part)},
    {"scale-bits",
     "Each $1 keeps only its low $2 bits.",
     HAS_PLANES,
     ROLES,
     {EACH, 1, BYTE_BITS - 1},
     IN_VALUES(mask_narrowly)},
    {"scale-bits", "Each $1 is not masked, and so takes in the bits above it in its byte.",
     HAS_PLANES, ROLES, IN_VALUES(leave_unmasked)},
    {"scale-bits",
     "Each $1 that is stored in two parts has its high bits put at bit $2.",
     HAS_PLANES,
     ROLES,
     {EACH, 0, BYTE_BITS - 1},
     IN_VALUES(shift_high_part)},
    {"scale-bits",
     "Each $1 that is stored in two parts gets the wrong $2 bits: the scale's and the minimum's "
     "are confused.",
     HAS_PLANES, ROLES, NAMED(field_parts), IN_VALUES(take_part_of_partner)},
    {"scale-bits",
     "Each $1 that is stored in two parts takes its high bits from another field, at a distance of "
     "$2.",
     HAS_PLANES,
     ROLES,
     {EACH, -FARTHEST_HIGH_PART, FARTHEST_HIGH_PART},
     IN_VALUES(move_high_part)},
    {"scale-min-swapped", "Scales and minima are confused: each $1 is read from the other's place.",
     HAS_PLANES, ROLES, IN_VALUES(take_partner)},
    {"scale-misapplied", "", HAS_PLANES, NAMED(scale_uses), .term = misuse_super_scale,
     .explain = explain_super_scale},
    {"scale-misapplied", "Each $1 loses its sign.", HAS_PLANES, ROLES, .general = true,
     IN_VALUES(lose_sign)},
    {"min-misapplied", "Each group's minimum $1.", HAS_PLANES, NAMED(min_uses), .term = misuse_min},
    {"min-misapplied", "Each group's minimum is applied once, and not times the sum of its x.",
     HAS_PLANES | SUMS, .epilogue = apply_min_once},
    {"detour", "Each $1 is $2 on the way.", HAS_PLANES, ROLES, NAMED(detours), .general = true,
     .explains_nan = true, IN_VALUES(narrow)},
    {"detour", "The product of the two levels of scales is $1 on the way.", HAS_PLANES,
     NAMED(detours), EITHER, .general = true, .term = narrow_products},
    {"rounding-steps",
     "A code's level is multiplied by each scale in turn, where the format multiplies the two "
     "scales first.",
     HAS_PLANES | OUTPUTS_WEIGHTS, EITHER, .general = true, .term = scale_level_first},
    {0},
};

const hypothesis_table scale_hypotheses = {HAS_PLANES, table, predict_from_codes};
