/* Mistakes in the values of codes, in their indices, and in the tables that give them values. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

static void reorder_codes(const call_model *s, const candidate *tried, term *t) {
    int64_t run = tried->first;
    field_order order = tried->second;
    plane_position at =
        packed_reordered(&s->packed_codes, order, run, (plane_position){t->n, t->k});
    t->code = model_code(s, at.row, at.column);
}

static void slip_input(const call_model *s, const candidate *tried, term *t) {
    t->code = model_code(s, t->n, slipped(tried->first, t->k, s->k));
}

static void slip_output(const call_model *s, const candidate *tried, term *t) {
    t->code = model_code(s, slipped(tried->first, t->n, s->n), t->k);
}

static void swap_signedness(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code = model_has(s, HAS_SIGNED_CODES) ? t->code & s->top : sign_extended(s, t->code);
}

static void keep_offset(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code += s->plain_offset;
}

static void extend_last_of_word(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    const packed_matrix *codes = &s->packed_codes;
    if ((packed_place(codes, t->n, t->k).low.bit + s->bits) % codes->word_bits == 0) {
        t->code = sign_extended(s, t->code);
    }
}

static void lose_bit(const call_model *s, const candidate *tried, term *t) {
    int32_t lost_bit = tried->first;
    t->code = lost_bit < s->low_bits ? code_of_field(s, t->code & ~(1 << lost_bit)) : t->code;
}

static void mask_narrowly(const call_model *s, const candidate *tried, term *t) {
    int32_t kept_bits = tried->first;
    if (kept_bits < s->low_bits) {
        t->code = code_of_field(s, t->code & ((1 << kept_bits) - 1));
    }
}

static void replace_code(const call_model *s, const candidate *tried, term *t) {
    int32_t misread = tried->first;
    int32_t taken_for = tried->second;
    bool only_zero_sign =
        model_has(s, HAS_PLANES | HAS_TABLE) && s->w_levels[misread] == s->w_levels[taken_for];
    t->code = t->code == misread && !only_zero_sign ? taken_for : t->code;
}

/* Where a zero point is subtracted, this is the same as moving that, which is likelier. */
static void move_codes(const call_model *s, const candidate *tried, term *t) {
    t->code += model_has(s, HAS_ZEROS | DECODES) ? 0 : step_in(tried->first);
}

typedef enum table_use {
    TABLES_SWAPPED,
    ONLY_WEIGHTS_TABLE,
    ONLY_ACTIVATIONS_TABLE
} table_use;

static const char *const table_uses[] = {
    [TABLES_SWAPPED] = "The two tables are swapped",
    [ONLY_WEIGHTS_TABLE] = "The weights' table is used for both operands",
    [ONLY_ACTIVATIONS_TABLE] = "The activations' table is used for both operands"};

static void mix_tables(const call_model *s, const candidate *tried, term *t) {
    table_use use = tried->first;
    t->x = use == ONLY_ACTIVATIONS_TABLE ? t->x : s->w_levels[t->a_code];
    t->level = s->a_levels[t->code];
    t->has_level = use != ONLY_WEIGHTS_TABLE;
}

typedef enum table_choice {
    WEIGHTS_TABLE,
    ACTIVATIONS_TABLE,
    BOTH_TABLES
} table_choice;

static const char *const table_choices[] = {
    [WEIGHTS_TABLE] = "weights'", [ACTIVATIONS_TABLE] = "activations'", [BOTH_TABLES] = "two"};

static void read_table_unsigned(const call_model *s, const candidate *tried, term *t) {
    table_choice misread = tried->first;
    t->level = term_level(s, t);
    t->has_level = true;
    t->level += misread != ACTIVATIONS_TABLE && t->level < 0 ? UINT8_MAX + 1 : 0;
    t->x += misread != WEIGHTS_TABLE && t->x < 0 ? UINT8_MAX + 1 : 0;
}

static void mirror_table(const call_model *s, const candidate *tried, term *t) {
    bool mirrors_upper_half = tried->first;
    t->level = -s->w_levels[s->top - t->code];
    t->has_level = (t->code > s->top / 2) == mirrors_upper_half;
}

static void replace_activation_code(const call_model *s, const candidate *tried, term *t) {
    int32_t misread = tried->first;
    int32_t taken_for = tried->second;
    t->x = t->a_code == misread ? s->a_levels[taken_for] : t->x;
}

typedef enum stale_part {
    STALE_LAYER,
    STALE_ALL_BUT_BIAS,
    STALE_CODES,
    STALE_PARAMETERS
} stale_part;

static const char *const stale_parts[] = {[STALE_LAYER] = "weights",
                                          [STALE_ALL_BUT_BIAS] = "weights, but not the bias,",
                                          [STALE_CODES] = "codes",
                                          [STALE_PARAMETERS] = "scales and offsets"};

static void keep_earlier_codes(const call_model *s, const candidate *tried, term *t) {
    stale_part stale = tried->first;
    term before = term_at(s->earlier, t->m, t->n, t->k);
    bool stale_table = stale == STALE_LAYER || stale == STALE_ALL_BUT_BIAS;
    t->level = term_level(stale_table ? s->earlier : s, stale == STALE_PARAMETERS ? t : &before);
    t->has_level = true;
    if (stale != STALE_CODES) {
        t->scale = before.scale;
        t->zero = before.zero;
        t->super_scale = before.super_scale;
        t->min = before.min;
        t->super_min = before.super_min;
    }
}

static void keep_earlier_vectors(const call_model *s, const candidate *tried, epilogue *e) {
    stale_part stale = tried->first;
    if (stale == STALE_LAYER && model_has(s, HAS_BIAS)) {
        e->bias = tensor_float(&s->earlier->bias.tensor, e->n);
    }
    if (stale != STALE_CODES && tensor_present(&s->row_scale.tensor)) {
        e->row_scale = tensor_float(&s->earlier->row_scale.tensor, e->n);
    }
}

static const hypothesis table[] = {
    {"code-order",
     "Codes are taken $1 at a time $2.",
     MOVES_CODES,
     {EACH, 2, 32},
     NAMED(field_order_names),
     .term = reorder_codes},
    {"code-order",
     "Codes are taken $1 at a time $2.",
     MOVES_CODES,
     {DOUBLING, 64, 256},
     NAMED(field_order_names),
     .term = reorder_codes},
    {"code-index",
     "For each input, the code is taken from $1.",
     MOVES_CODES,
     {EACH_SLIP},
     .general = true,
     .term = slip_input},
    {"code-index",
     "For each output, the codes are taken from $1.",
     MOVES_CODES,
     {EACH_SLIP},
     .general = true,
     .term = slip_output},
    {"code-sign",
     "Codes are read as unsigned where they are signed, or as signed where they are not.",
     MOVES_CODES, .term = swap_signedness},
    {"code-sign", "The offset of 2^(bits-1) in each stored code is not taken off.",
     MOVES_CODES | HAS_OFFSET_CODES, .term = keep_offset},
    {"code-sign", "The last code of each word is sign-extended, as by a signed shift with no mask.",
     MOVES_CODES, .term = extend_last_of_word},
    {"code-mask",
     "Only the low $1 bits of each code are kept.",
     MOVES_CODES,
     {EACH, 1, 7},
     .term = mask_narrowly},
    {"code-mask", "Bit $1 of each code is lost.", MOVES_CODES, {EACH, 0, 6}, .term = lose_bit},
    {"code-value",
     "Code $1 is taken for $2.",
     MOVES_CODES,
     {EACH_CODE},
     {EACH_LEVEL},
     .term = replace_code},
    {"code-value",
     "Activation code $1 is taken for $2.",
     HAS_TWO_TABLES,
     {EACH_CODE},
     {EACH_CODE},
     .term = replace_activation_code},
    {"code-offset", "Every code is taken for one $1.", MOVES_CODES, NAMED(directions),
     .term = move_codes},
    {"tables-swapped", "$1.", HAS_TWO_TABLES, NAMED(table_uses), .term = mix_tables},
    {"table-sign", "The $1 table entries are read as unsigned bytes.", HAS_INTEGER_SUM,
     NAMED(table_choices), .term = read_table_unsigned},
    {"table-mirrored", "The weights' table is taken to be symmetric about 0.", HAS_TABLE, EITHER,
     .term = mirror_table},
    {"stale-weights", "The $1 of the earlier call at the same addresses are used.",
     HAS_EARLIER | DECODES, NAMED(stale_parts), .term = keep_earlier_codes,
     .epilogue = keep_earlier_vectors},
    {0},
};

const hypothesis_table code_hypotheses = {MOVES_CODES | SUMS, table, predict_from_codes};
