/* Mistakes with codes that are small floats, that index a table, or whose bits lie in two places.
 */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/minifloat_misreadings.h"
#include "verify/diagnosis/stored_values.h"

static void set_level(term *t, double level) {
    t->level = level;
    t->has_level = true;
}

static bool has_e4m3_codes(const call_model *s) {
    return s->layer.layout.levels == LEVELS_E4M3;
}

static void misread_code(const call_model *s, const candidate *tried, term *t) {
    if (has_e4m3_codes(s)) {
        set_level(t, misread_e4m3(tried->first, (uint8_t)t->code));
    }
}

static void give_zero_a_leading_one(const call_model *s, const candidate *tried, term *t) {
    bool subnormals_too = tried->first;
    double level = term_level(s, t);
    if (has_e4m3_codes(s) && level == 0) {
        set_level(t, copysign(ldexp(1, E4M3_MIN_EXPONENT - 1), level));
    } else if (has_e4m3_codes(s) && subnormals_too) {
        set_level(t, misread_e4m3(E4M3_WITHOUT_SUBNORMALS, (uint8_t)t->code));
    }
}

static void flush_code(const call_model *s, const candidate *tried, term *t) {
    bool keeps_sign = tried->first;
    double level = term_level(s, t);
    if (has_e4m3_codes(s) && level != 0 && ilogb(level) < E4M3_MIN_EXPONENT) {
        set_level(t, keeps_sign ? copysign(0, level) : 0);
    }
}

static void swap_zero_sign(const call_model *s, const candidate *tried, term *t) {
    double level = term_level(s, t);
    (void)tried;
    if (level == 0 && t->code >= model_middle(s)) {
        set_level(t, -level);
    }
}

static void read_code_as_nan(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    if (t->code == tried->first) {
        set_level(t, NAN);
    }
}

static void negate_level(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    set_level(t, -term_level(s, t));
}

static void lose_sign(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    set_level(t, fabs(term_level(s, t)));
}

static void multiply_by_power_of_two(const call_model *s, const candidate *tried, term *t) {
    const layout_field *scales = &s->layer.layout.fields[ROLE_SCALE];
    if (has_e4m3_codes(s) || scales->kind == FIELD_POWER_OF_TWO || scales->dtype == QC_E4M3) {
        t->scale = ldexp(t->scale, tried->first);
    }
}

static void explain_power_of_two(const call_model *s, const candidate *tried, message *text) {
    const layout_field *scales = &s->layer.layout.fields[ROLE_SCALE];
    if (scales->kind == FIELD_POWER_OF_TWO) {
        append_message(text, " A bias of %d for the scales' exponents, not %d, does that.",
                       -scales->addend - tried->first, -scales->addend);
    } else {
        int bias = 1 - E4M3_MIN_EXPONENT;
        append_message(text, " A bias of %d for E4M3's exponent, not %d, does that%s.",
                       bias - tried->first, bias, tried->first == -1 ? ", as in E4M3FNUZ" : "");
    }
    if (model_has(s, HAS_X_SCALES)) {
        append_message(text, " So may the same mistake with x.");
    }
}

/* Tables */

typedef enum table_substitute {
    THE_CODE,
    THE_CENTRED_CODE,
    THE_SIGNED_CODE,
    SIGN_AND_MAGNITUDE,
    EVEN_STEPS,
    THE_TABLE_REVERSED,
    THE_HALVES_SWAPPED
} table_substitute;

static const char *const table_substitutes[] = {
    [THE_CODE] = "is not used: a code stands for itself",
    [THE_CENTRED_CODE] = "is not used: a code stands for itself less 2^(bits-1)",
    [THE_SIGNED_CODE] = "is not used: a code is read as a signed integer",
    [SIGN_AND_MAGNITUDE] = "is not used: a code is read as a sign and a whole magnitude",
    [EVEN_STEPS] = "is taken to rise in even steps from its first to its last",
    [THE_TABLE_REVERSED] = "is in reverse order",
    [THE_HALVES_SWAPPED] = "has its two halves swapped"};

static void substitute_table(const call_model *s, const candidate *tried, term *t) {
    const double *table = s->w_levels;
    int32_t middle = model_middle(s);
    int32_t code = t->code;
    const double levels[] = {[THE_CODE] = code,
                             [THE_CENTRED_CODE] = code - middle,
                             [THE_SIGNED_CODE] = sign_extended(s, code),
                             [SIGN_AND_MAGNITUDE] = code < middle ? code : middle - code,
                             [EVEN_STEPS] =
                                 (float)(table[0] + (table[s->top] - table[0]) * code / s->top),
                             [THE_TABLE_REVERSED] = table[s->top - code],
                             [THE_HALVES_SWAPPED] = table[code ^ middle]};
    if (!has_e4m3_codes(s)) {
        set_level(t, levels[tried->first]);
    }
}

static void read_table_unsigned(const call_model *s, const candidate *tried, term *t) {
    double level = term_level(s, t);
    (void)tried;
    set_level(t, level < 0 ? level + UINT8_MAX + 1 : level);
}

static void use_other_table(const call_model *s, const candidate *tried, term *t) {
    if (!has_e4m3_codes(s)) {
        set_level(t, known_table_at(tried->first)->levels[t->code]);
    }
}

static void change_constant(const call_model *s, const candidate *tried, term *t) {
    if (!model_has(s, HAS_TABLE)) {
        t->zero = tried->first;
    }
}

static void explain_constant(const call_model *s, const candidate *tried, message *text) {
    (void)tried;
    append_message(text, " The format takes off %d.", s->constant_zero);
}

/* Codes in two parts */

typedef enum code_part {
    WHOLE_CODE,
    LOW_BITS,
    HIGH_BITS
} code_part;

static int32_t mask_of(const call_model *s, code_part part) {
    int32_t low = (1 << s->low_bits) - 1;
    const int32_t masks[] = {[WHOLE_CODE] = s->top, [LOW_BITS] = low, [HIGH_BITS] = s->top - low};
    return masks[part];
}

/* The hypothesis's `mistake` is the part. */
static void take_part_from(const call_model *s, const candidate *tried, int64_t k, term *t) {
    int32_t mask = mask_of(s, (code_part)tried->hypothesis->mistake);
    t->code = code_of_field(s, (t->code & s->top & ~mask) | (model_code(s, t->n, k) & mask));
}

static void reorder_part(const call_model *s, const candidate *tried, term *t) {
    take_part_from(s, tried, reordered(tried->second, tried->first, t->k), t);
}

static void transpose_part(const call_model *s, const candidate *tried, term *t) {
    int64_t run = tried->first;
    int64_t columns = tried->second;
    int64_t lane = t->k % run;
    if (columns < run) {
        take_part_from(s, tried, t->k - lane + lane % columns * (run / columns) + lane / columns,
                       t);
    }
}

static void slip_part(const call_model *s, const candidate *tried, term *t) {
    take_part_from(s, tried, slipped(tried->first, t->k, s->k), t);
}

static void invert_high_bits(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code ^= mask_of(s, HIGH_BITS);
}

static void lose_high_bits(const call_model *s, const candidate *tried, term *t) {
    bool are_ones = tried->first;
    t->code = are_ones ? t->code | mask_of(s, HIGH_BITS) : t->code & mask_of(s, LOW_BITS);
}

static const char *const bit_values[] = {"0", "1"};

static void shift_high_bits(const call_model *s, const candidate *tried, term *t) {
    bool is_added = tried->second;
    int32_t low = t->code & mask_of(s, LOW_BITS);
    int32_t high = t->code >> s->low_bits << tried->first;
    t->code = is_added ? low + high : low | high;
}

#define RUNS                                                                                       \
    { DOUBLING, 2, 256 }
#define TRANSPOSED "Of each $1 inputs, in rows of $2, "
#define OF_PART(edit, part) .term = (edit), .mistake = (part)

enum {
    LEVELS = HAS_PLANES | HAS_TABLE,
    MOST_BINADES_OFF = 16
};

static const hypothesis table[] = {
    {"code-type", "Each E4M3 code is read $1.", LEVELS, NAMED(e4m3_misreadings),
     .explains_nan = true, .term = misread_code},
    {"code-type", "An E4M3 code whose exponent is 0 gets a leading 1, so that 0 becomes 2^-7.",
     LEVELS, EITHER, .term = give_zero_a_leading_one},
    {"flush-to-zero", "Subnormal E4M3 codes, those below 2^-6, are taken for 0.", LEVELS, EITHER,
     .term = flush_code},
    {"zero-sign", "The second code for zero gets the other sign than the format gives it.",
     LEVELS | OUTPUTS_WEIGHTS, .term = swap_zero_sign},
    {"code-value",
     "Code $1 is read as NaN.",
     LEVELS,
     {EACH_CODE},
     .general = true,
     .explains_nan = true,
     .term = read_code_as_nan},
    {"code-sign", "Every level has the wrong sign.", LEVELS, .term = negate_level},
    {"code-sign", "Every level loses its sign.", LEVELS, .term = lose_sign},
    {"exponent-bias",
     "Every term is 2^$1 times the right one.",
     HAS_PLANES,
     {EACH, -MOST_BINADES_OFF, MOST_BINADES_OFF},
     .term = multiply_by_power_of_two,
     .explain = explain_power_of_two},
    {"code-table", "The table of levels $1.", LEVELS, NAMED(table_substitutes), .general = true,
     .term = substitute_table},
    {"code-table",
     "The levels are those of $1.",
     LEVELS,
     {EACH_TABLE},
     .general = true,
     .term = use_other_table},
    {"table-sign", "The table's entries are read as unsigned bytes.", LEVELS,
     .term = read_table_unsigned},
    {"code-offset",
     "The constant that is taken off each code is $1.",
     HAS_PLANES,
     {EACH_CODE},
     .term = change_constant,
     .explain = explain_constant},
    {"code-order", TRANSPOSED "the codes are read down the columns.", HAS_PLANES, RUNS, RUNS,
     OF_PART(transpose_part, WHOLE_CODE)},
    {"code-order", "The low bits of the codes are taken $1 at a time $2.", HAS_SPLIT_CODES, RUNS,
     NAMED(field_order_names), OF_PART(reorder_part, LOW_BITS)},
    {"code-order", TRANSPOSED "the codes' low bits are read down the columns.", HAS_SPLIT_CODES,
     RUNS, RUNS, OF_PART(transpose_part, LOW_BITS)},
    {"high-bits", "The high bits of the codes are taken $1 at a time $2.", HAS_SPLIT_CODES, RUNS,
     NAMED(field_order_names), OF_PART(reorder_part, HIGH_BITS)},
    {"high-bits",
     "The plane of the codes' high bits is transposed. " TRANSPOSED
     "they are read down the columns.",
     HAS_SPLIT_CODES, RUNS, RUNS, OF_PART(transpose_part, HIGH_BITS)},
    {"high-bits",
     "For each input, the code's high bits are taken from $1.",
     HAS_SPLIT_CODES,
     {EACH_SLIP},
     OF_PART(slip_part, HIGH_BITS)},
    {"high-bits", "The high bits of each code, which are stored apart, are inverted.",
     HAS_SPLIT_CODES, .term = invert_high_bits},
    {"high-bits", "The high bits of each code, which are stored apart, are taken to be $1.",
     HAS_SPLIT_CODES, NAMED(bit_values), .term = lose_high_bits},
    {"high-bits",
     "The high bits of each code, which are stored apart, are put at bit $1.",
     HAS_SPLIT_CODES,
     {EACH, 0, BYTE_BITS - 1},
     EITHER,
     .term = shift_high_bits},
    {0},
};

const hypothesis_table level_hypotheses = {HAS_PLANES, table, predict_from_codes};
