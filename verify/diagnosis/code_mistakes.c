/* Mistakes in reading or writing codes, and in the tables that give them values. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

static int32_t as_code(const call_model *s, int32_t field) {
    return model_has(s, HAS_SIGNED_CODES) ? ((field & 15) ^ 8) - 8 : field;
}

static int32_t sign_extended(const call_model *s, int32_t code) {
    int32_t half = (s->top + 1) / 2;
    return ((code & s->top) ^ half) - half;
}

static void reorder_codes(const call_model *s, const candidate *tried, term *t) {
    int64_t n = t->n;
    int64_t k = t->k;
    reorder_place(&s->layout, tried->second, tried->first, &n, &k);
    t->code = model_code(s, n, k);
}

static void shift_codes(const call_model *s, const candidate *tried, term *t) {
    t->code = model_code(s, t->n, slipped(tried->first, t->k, s->k));
}

static void take_other_row(const call_model *s, const candidate *tried, term *t) {
    t->code = model_code(s, slipped(tried->first, t->n, s->n), t->k);
}

static void swap_signedness(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code = model_has(s, HAS_SIGNED_CODES) ? t->code & s->top : sign_extended(s, t->code);
}

static void flip_top_bit(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code = as_code(s, t->code ^ (s->top + 1) / 2);
}

static void extend_last_of_word(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    if ((code_bit(&s->layout, t->n, t->k) + s->bits) % s->layout.word_bits == 0) {
        t->code = sign_extended(s, t->code);
    }
}

static void lose_bit(const call_model *s, const candidate *tried, term *t) {
    t->code = as_code(s, t->code & ~(1 << tried->first));
}

static void mask_narrowly(const call_model *s, const candidate *tried, term *t) {
    t->code = as_code(s, t->code & ((1 << tried->first) - 1));
}

static void replace_code(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    t->code = t->code == tried->first ? tried->second : t->code;
}

static void move_codes(const call_model *s, const candidate *tried, term *t) {
    t->code += model_has(s, HAS_ZEROS) && !model_has(s, PACKS) ? 0 : 2 * tried->first - 1;
}

static const char *const straddle_names[] = {
    "loses the bits in the second", "loses the bits in the first",
    "takes the second's bits one place off", "takes the second's bits one place off",
    "is read as 0"};
static const char *const straddlers[] = {"A code", "A code with one bit", "A code with two bits"};

/* The field, as a reader that mishandles the seam between two words gets it. */
static int32_t torn(const call_model *s, const candidate *tried, int64_t bit, int32_t word_bits,
                    int32_t field) {
    int32_t first = word_bits - (int32_t)(bit % word_bits);
    if (first >= s->bits || (tried->second && first != tried->second)) {
        return field;
    }
    int32_t low = field & ((1 << first) - 1);
    int32_t high = field - low;
    const int32_t fields[] = {low, high, low | high >> 1, (low | high << 1) & s->top, 0};
    return fields[tried->first];
}

static void tear_code(const call_model *s, const candidate *tried, term *t) {
    t->code = torn(s, tried, code_bit(&s->layout, t->n, t->k), s->layout.word_bits, t->code);
}

static void tear_zero(const call_model *s, const candidate *tried, term *t) {
    int32_t offset = !model_has(s, PACKS) && strcmp(zero_rule_names[s->zero_rule], "v2") != 0;
    int32_t field = ((int32_t)t->zero - offset) & s->top;
    int32_t read = torn(s, tried, t->n * s->bits, 32, field);
    bool wraps = strcmp(zero_rule_names[s->zero_rule], "v1_add") != 0;
    t->zero = read == field ? t->zero : (read + offset) & (wraps ? s->top : -1);
}

static void tear_both(const call_model *s, const candidate *tried, term *t) {
    tear_code(s, tried, t);
    tear_zero(s, tried, t);
}

static int32_t flat_code(const call_model *s, int64_t index) {
    return model_code(s, index / s->weights.columns, index % s->weights.columns);
}

/* The field at a bit of the packed tensor, or 0 past its end. */
static int32_t field_at(const call_model *s, int64_t bit) {
    code_matrix bits = {s->layout.data, 1, 1, 1, 8, PACKED_FLAT};
    int32_t field = 0;
    for (int32_t i = 0; i < s->bits && (size_t)(bit + i) < 8 * qc_tensor_bytes(&s->weights.tensor);
         i++) {
        field |= code_get(&bits, 0, bit + i) << i;
    }
    return as_code(s, field);
}

static void ignore_spare_bits(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    if (s->layout.packing != PACKED_FLAT_WORDS) {
        return;
    }
    if (!model_has(s, PACKS)) {
        t->code = field_at(s, code_index(&s->layout, t->n, t->k) * s->bits);
        return;
    }
    int64_t bit = code_bit(&s->layout, t->n, t->k);
    int32_t two = flat_code(s, bit / s->bits) | flat_code(s, bit / s->bits + 1) << s->bits;
    t->code = two >> bit % s->bits & s->top;
}

static void start_rows_on_words(const call_model *s, const candidate *tried, term *t) {
    if (s->layout.packing == PACKED_TRANSPOSED || model_has(s, PACKS)) {
        return;
    }
    int32_t word_bits = s->layout.word_bits;
    int64_t row_bits = code_bit(&s->layout, 0, s->k);
    row_bits = tried->first ? row_bits / word_bits * word_bits : round_up(row_bits, word_bits);
    t->code = field_at(s, t->n * row_bits + code_bit(&s->layout, 0, t->k));
}

static void ignore_padding(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->code = flat_code(s, t->n * s->k + t->k);
}

static void transpose_words(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    code_matrix other = s->layout;
    bool whole_words = other.columns * s->bits % other.word_bits == 0;
    if (whole_words && other.packing != PACKED_FLAT_WORDS && !model_has(s, PACKS)) {
        other.packing = other.packing == PACKED_FLAT ? PACKED_TRANSPOSED : PACKED_FLAT;
        t->code = as_code(s, code_get(&other, t->n, t->k));
    }
}

static void skip_transpose(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    const qc_argument *output = &s->call->outputs[0];
    code_matrix written = view_of(s->call, output->name, &output->tensor).codes;
    if (written.bits && written.packing == PACKED_TRANSPOSED && written.word_bits % s->bits == 0) {
        int64_t bit = code_bit(&written, t->n, t->k);
        t->code = flat_code(s, (8 * code_byte(&written, t->n, bit) + bit % 8) / s->bits);
    }
}

static const char *const table_uses[] = {"The two tables are swapped",
                                         "The weights' table is used for both operands",
                                         "The activations' table is used for both operands"};

static void mix_tables(const call_model *s, const candidate *tried, term *t) {
    t->x = tried->first == 2 ? t->x : s->w_levels[t->a_code];
    t->level = s->a_levels[t->code];
    t->has_level = tried->first != 1;
}

static const char *const sides[] = {"weights'", "activations'", "two"};

static void read_table_unsigned(const call_model *s, const candidate *tried, term *t) {
    t->level = term_level(s, t);
    t->has_level = true;
    t->level += tried->first != 1 && t->level < 0 ? 256 : 0;
    t->x += tried->first != 0 && t->x < 0 ? 256 : 0;
}

static void mirror_table(const call_model *s, const candidate *tried, term *t) {
    t->level = -s->w_levels[s->top - t->code];
    t->has_level = (t->code > s->top / 2) == tried->first;
}

static void replace_activation_code(const call_model *s, const candidate *tried, term *t) {
    t->x = t->a_code == tried->first ? s->a_levels[tried->second] : t->x;
}

static void keep_earlier_codes(const call_model *s, const candidate *tried, term *t) {
    term before = term_at(s->earlier, t->m, t->n, t->k);
    bool codes = tried->first != 3;
    bool parameters = tried->first != 2;
    t->level = term_level(tried->first < 2 ? s->earlier : s, codes ? &before : t);
    t->has_level = true;
    t->scale = parameters ? before.scale : t->scale;
    t->zero = parameters ? before.zero : t->zero;
}

static void keep_earlier_vectors(const call_model *s, const candidate *tried, epilogue *e) {
    const call_model *before = s->earlier;
    if (tried->first == 0 && model_has(s, HAS_BIAS)) {
        e->bias = tensor_float(&before->bias.tensor, e->n);
    }
    if (tried->first != 2 && tensor_present(&s->row_scale.tensor)) {
        e->row_scale = tensor_float(&before->row_scale.tensor, e->n);
    }
}

static const char *const stale_parts[] = {"weights", "weights, but not the bias,", "codes",
                                          "scales and zero points"};

static const hypothesis table[] = {
    {"code-order",
     "Codes are taken $1 at a time $2.",
     MOVES_CODES,
     {EACH, 2, 32},
     NAMED(code_order_names),
     .term = reorder_codes},
    {"code-order",
     "Codes are taken $1 at a time $2.",
     MOVES_CODES,
     {DOUBLING, 64, 256},
     NAMED(code_order_names),
     .term = reorder_codes},
    {"code-index", "For each input, the code is taken from $1.", MOVES_CODES, NAMED(slip_names),
     .general = true, .term = shift_codes},
    {"code-index", "For each output, the codes are taken from $1.", MOVES_CODES, NAMED(slip_names),
     .general = true, .term = take_other_row},
    {"code-sign",
     "Codes are read as unsigned where they are signed, or as signed where they are not.",
     MOVES_CODES, .term = swap_signedness},
    {"code-sign",
     "The top bit of each code is inverted: two's complement is mistaken for an offset, or the "
     "reverse.",
     MOVES_CODES, .term = flip_top_bit},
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
    {"straddle", "$2 in one word that ends in the next $1.", MOVES_CODES, NAMED(straddle_names),
     NAMED(straddlers), .term = tear_code},
    {"straddle", "$2 of qzeros in one word that ends in the next $1.", HAS_ZERO_FIELDS,
     NAMED(straddle_names), NAMED(straddlers), .term = tear_zero},
    {"straddle", "$2 of qweight or qzeros in one word that ends in the next $1.", HAS_ZERO_FIELDS,
     NAMED(straddle_names), NAMED(straddlers), .term = tear_both},
    {"code-layout", "Codes run on across words, where the format leaves spare bits.", MOVES_CODES,
     .term = ignore_spare_bits},
    {"code-layout",
     "Each row is taken to start at a word or byte, where the format packs rows end to end.",
     MOVES_CODES,
     {EACH, 0, 1},
     .term = start_rows_on_words},
    {"code-layout", "Rows are taken to follow one another without the padding of their last group.",
     MOVES_CODES, .term = ignore_padding},
    {"code-layout", "The packed tensor is read as its transpose.", MOVES_CODES,
     .term = transpose_words},
    {"code-layout", "The packed tensor is written without being transposed.", MOVES_CODES,
     .term = skip_transpose},
    {"tables-swapped", "$1.", HAS_TWO_TABLES, NAMED(table_uses), .term = mix_tables},
    {"table-sign", "The $1 table entries are read as unsigned bytes.", HAS_INTEGER_SUM,
     NAMED(sides), .term = read_table_unsigned},
    {"table-mirrored",
     "The weights' table is taken to be symmetric about 0.",
     HAS_TABLE,
     {EACH, 0, 1},
     .term = mirror_table},
    {"stale-weights", "The $1 of the earlier call at the same addresses are used.",
     HAS_EARLIER | DECODES, NAMED(stale_parts), .term = keep_earlier_codes,
     .epilogue = keep_earlier_vectors},
    {0},
};

const hypothesis_table code_hypotheses = {MOVES_CODES | SUMS, table, predict_from_codes};
