/* Mistakes in reading or writing packed fields, be they codes or zero points. Each is stated in
 * terms of the places that the format gives its fields, so it holds for every format. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

struct stored_field {
    const packed_matrix *matrix;
    plane_position at;
    bit_place place;
    int32_t value; /* its bits, unsigned */
};

static void edit_code(const call_model *s, const candidate *tried, term *t) {
    const packed_matrix *codes = &s->packed_codes;
    stored_field right = {codes, {t->n, t->k}, packed_place(codes, t->n, t->k), t->code & s->top};
    t->code = code_of_field(s, tried->hypothesis->field(s, tried, &right));
}

static void edit_zero(const call_model *s, const candidate *tried, term *t) {
    const packed_matrix *zeros = &s->packed_zeros;
    if (!zeros->bits) {
        return;
    }
    stored_field right = {zeros, {t->n, t->group}, packed_place(zeros, t->n, t->group)};
    right.value = model_has(s, PACKS) ? (int32_t)t->zero : packed_read(zeros, right.place);
    int32_t wrong = tried->hypothesis->field(s, tried, &right);
    if (model_has(s, PACKS)) {
        t->zero = wrong;
    } else if (wrong != right.value) {
        const layout_field *field = &s->zero_fields[s->variant];
        int32_t zero = wrong + field->addend + (int32_t)(field->word_addend & (uint32_t)s->top);
        t->zero = field->wraps || field->word_addend ? zero & s->top : zero;
    }
}

static void edit_both(const call_model *s, const candidate *tried, term *t) {
    edit_code(s, tried, t);
    edit_zero(s, tried, t);
}

/* The field that a packer ought to store at a position, or 0 outside the matrix. */
static int32_t field_to_store(const call_model *s, const packed_matrix *p, plane_position at) {
    if (at.row >= p->rows || at.column >= p->columns) {
        return 0;
    }
    return p->role == ROLE_ZERO ? (int32_t)model_zero(s, at.row, at.column)
                                : model_code(s, at.row, at.column) & s->top;
}

/* The same for the field with this index, counting row by row. */
static int32_t flat_field(const call_model *s, const packed_matrix *p, int64_t index) {
    return field_to_store(s, p, (plane_position){index / p->columns, index % p->columns});
}

static int32_t field_at_bit(const packed_matrix *p, int64_t bit) {
    return packed_read(p, packed_place_at(p, bit));
}

/* The order within a word */

/* A kernel's order is one of these, with its slots then rearranged. */
typedef enum base_order {
    FORMAT_ORDER,
    PLAIN_ORDER,
    INVERSE_ORDER /* the format's table of slots is taken for a table of fields */
} base_order;

/* The rearrangements are each field_order, and these. */
enum {
    NEIGHBOURS_SWAPPED = ORDER_COUNT,
    NOT_REARRANGED
};

#define WORD_ORDERS                                                                                \
    {EACH, FORMAT_ORDER, INVERSE_ORDER}, {                                                         \
        EACH, 0, NOT_REARRANGED                                                                    \
    }

static int32_t slot_in_format(const packed_matrix *p, int32_t field) {
    int32_t slot = 0;
    while (p->field_in_slot[slot] != field) {
        slot++;
    }
    return slot;
}

/* Which of a word's fields the kernel has in this slot. */
static int32_t field_in_kernel_slot(const packed_matrix *p, const candidate *tried, int32_t slot) {
    base_order base = tried->first;
    int32_t rearrangement = tried->second;
    if (rearrangement == NEIGHBOURS_SWAPPED) {
        slot ^= 1;
    } else if (rearrangement != NOT_REARRANGED) {
        slot = (int32_t)reordered(rearrangement, p->slot_count, slot);
    }
    if (base == PLAIN_ORDER) {
        return slot;
    }
    return base == FORMAT_ORDER ? p->field_in_slot[slot] : slot_in_format(p, slot);
}

static int32_t reorder_word(const call_model *s, const candidate *tried,
                            const stored_field *right) {
    const packed_matrix *p = right->matrix;
    if (p->slot_count < 2 || p->word_bits != WORD_BITS) {
        return right->value;
    }
    int64_t shift = right->place.low.bit % WORD_BITS;
    int32_t own_slot = (int32_t)(shift / p->bits);
    int32_t own_field = p->field_in_slot[own_slot];
    if (model_has(s, PACKS)) {
        int64_t first = packed_stream_index(p, right->at) - own_field;
        int64_t stored = first + field_in_kernel_slot(p, tried, own_slot);
        return field_to_store(s, p, packed_stream_position(p, right->at, stored));
    }
    int64_t slot = 0;
    while (field_in_kernel_slot(p, tried, (int32_t)slot) != own_field) {
        slot++;
    }
    return field_at_bit(p, right->place.low.bit - shift + slot * p->bits);
}

static void explain_order(const call_model *s, const candidate *tried, message *text) {
    const packed_matrix *p =
        tried->hypothesis->term == edit_zero ? &s->packed_zeros : &s->packed_codes;
    append_message(text, " From the lowest bits up, the kernel has them as");
    for (int32_t slot = 0; slot < p->slot_count; slot++) {
        append_message(text, " %d", field_in_kernel_slot(p, tried, slot));
    }
    append_message(text, ", and the format as");
    for (int32_t slot = 0; slot < p->slot_count; slot++) {
        append_message(text, " %d", p->field_in_slot[slot]);
    }
    append_message(text, ".");
}

/* Signs */

static int32_t flip_top_bit(const call_model *s, const candidate *tried,
                            const stored_field *right) {
    (void)tried;
    /* In a table's index, or in a bit that lies apart, that is another mistake. */
    bool is_offset = !model_has(s, HAS_PLANES | HAS_TABLE) && s->low_bits != s->bits - 1;
    return is_offset ? right->value ^ model_middle(s) : right->value;
}

static int32_t extend_sign(const call_model *s, const candidate *tried, const stored_field *right) {
    (void)tried;
    return sign_extended(s, right->value);
}

static void keep_zero_offset(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->zero += s->packed_zeros.bits ? s->plain_offset : 0;
}

/* Fields that span two words */

typedef enum tear {
    LOSES_HIGH_BITS,
    LOSES_LOW_BITS,
    HIGH_BITS_TOO_LOW,
    HIGH_BITS_TOO_HIGH,
    LOSES_ALL_BITS
} tear;

static const char *const tears[] = {[LOSES_HIGH_BITS] = "loses the bits in the second",
                                    [LOSES_LOW_BITS] = "loses the bits in the first",
                                    [HIGH_BITS_TOO_LOW] = "takes the second's bits one place off",
                                    [HIGH_BITS_TOO_HIGH] = "takes the second's bits one place off",
                                    [LOSES_ALL_BITS] = "is read as 0"};

/* By the number of bits in the first word, with 0 for any. */
static const char *const torn_fields[] = {"A code", "A code with one bit", "A code with two bits"};

static int32_t tear_field(const call_model *s, const candidate *tried, const stored_field *right) {
    tear how = tried->first;
    int32_t only_width = tried->second;
    int32_t low_width = right->place.low.width;
    if (!right->place.high.width || (only_width && low_width != only_width)) {
        return right->value;
    }
    int32_t low = right->value & ((1 << low_width) - 1);
    int32_t high = right->value - low;
    const int32_t fields[] = {[LOSES_HIGH_BITS] = low,
                              [LOSES_LOW_BITS] = high,
                              [HIGH_BITS_TOO_LOW] = low | high >> 1,
                              [HIGH_BITS_TOO_HIGH] = (low | high << 1) & s->top,
                              [LOSES_ALL_BITS] = 0};
    return fields[how];
}

/* The arrangement of the words */

/* What a kernel gets that takes the rows to be one stream of bits with no gap in it. */
static int32_t without_gaps(const call_model *s, const stored_field *right) {
    const packed_matrix *p = right->matrix;
    if (!model_has(s, PACKS)) {
        return field_at_bit(p, (right->at.row * s->k + right->at.column) * p->bits);
    }
    int64_t index = right->place.low.bit / p->bits;
    int32_t two = flat_field(s, p, index) | flat_field(s, p, index + 1) << p->bits;
    return two >> right->place.low.bit % p->bits & s->top;
}

static int32_t ignore_spare_bits(const call_model *s, const candidate *tried,
                                 const stored_field *right) {
    (void)tried;
    return right->matrix->has_spare_bits ? without_gaps(s, right) : right->value;
}

static int32_t ignore_padding(const call_model *s, const candidate *tried,
                              const stored_field *right) {
    (void)tried;
    const packed_matrix *p = right->matrix;
    return p->is_row_major && !p->has_spare_bits ? without_gaps(s, right) : right->value;
}

static int32_t start_rows_on_words(const call_model *s, const candidate *tried,
                                   const stored_field *right) {
    const packed_matrix *p = right->matrix;
    bool rounds_down = tried->first;
    if (!p->is_row_major || model_has(s, PACKS)) {
        return right->value;
    }
    int64_t row_bits = packed_place(p, 0, s->k).low.bit;
    row_bits = rounds_down ? row_bits - row_bits % p->word_bits : round_up(row_bits, p->word_bits);
    return field_at_bit(p, right->at.row * row_bits + packed_place(p, 0, right->at.column).low.bit);
}

static bit_run in_transposed_words(const packed_matrix *p, int64_t word_rows, bit_run run) {
    int64_t word_columns = p->bit_count / p->word_bits / word_rows;
    int64_t word = run.bit / p->word_bits;
    word = word % word_columns * word_rows + word / word_columns;
    run.bit = word * p->word_bits + run.bit % p->word_bits;
    return run;
}

static int32_t transpose_words(const call_model *s, const candidate *tried,
                               const stored_field *right) {
    (void)tried;
    const packed_matrix *p = right->matrix;
    bool is_matrix = p->tensor.rank == 2;
    bool rows_fill_words = !p->has_spare_bits && p->columns * p->bits % p->word_bits == 0;
    if (model_has(s, PACKS) || !(is_matrix || rows_fill_words)) {
        return right->value;
    }
    int64_t word_rows = is_matrix ? p->tensor.shape[0] : p->rows;
    return packed_read(p, (bit_place){in_transposed_words(p, word_rows, right->place.low),
                                      in_transposed_words(p, word_rows, right->place.high)});
}

static int32_t skip_transpose(const call_model *s, const candidate *tried,
                              const stored_field *right) {
    (void)tried;
    const packed_matrix *written = &s->written_codes;
    if (!written->slot_count || written->stream != STREAM_OF_ROW || written->is_row_major) {
        return right->value;
    }
    int64_t bit = packed_place(written, right->at.row, right->at.column).low.bit;
    return flat_field(s, written, bit / s->bits);
}

static int32_t read_along_other_axis(const call_model *s, const candidate *tried,
                                     const stored_field *right) {
    const packed_matrix *p = right->matrix;
    bool words_of_a_stream_are_adjacent = tried->first;
    if (!p->slot_count || model_has(s, PACKS)) {
        return right->value;
    }
    bool along_rows = p->stream == STREAM_OF_COLUMN;
    int64_t index = along_rows ? right->at.column : right->at.row;
    int64_t stream = along_rows ? right->at.row : right->at.column;
    int64_t stream_words = ceil_div(along_rows ? p->columns : p->rows, p->slot_count);
    int64_t stream_count = along_rows ? p->rows : p->columns;
    int64_t word = words_of_a_stream_are_adjacent ? stream * stream_words + index / p->slot_count
                                                  : index / p->slot_count * stream_count + stream;
    return field_at_bit(p, word * p->word_bits + index % p->slot_count * p->bits);
}

#define IN_CODES(edit) .term = edit_code, .field = (edit)
#define IN_ZEROS(edit) .term = edit_zero, .field = (edit)
#define IN_BOTH(edit) .term = edit_both, .field = (edit)
#define MISTAKEN_SIGN "two's complement is mistaken for an offset, or the reverse."

static const hypothesis table[] = {
    {"code-order", "The codes within each word of $C are out of order.", MOVES_CODES, WORD_ORDERS,
     .needs_whole_output = true, IN_CODES(reorder_word), .explain = explain_order},
    {"code-order", "The fields within each word of both $C and $Z are out of order.",
     HAS_ZERO_FIELDS, WORD_ORDERS, .needs_whole_output = true, IN_BOTH(reorder_word),
     .explain = explain_order},
    {"zero-order", "The zero points within each word of $Z are out of order.", HAS_ZERO_FIELDS,
     WORD_ORDERS, .needs_whole_output = true, IN_ZEROS(reorder_word), .explain = explain_order},
    {"code-sign", "The top bit of each code is inverted: " MISTAKEN_SIGN, MOVES_CODES,
     IN_CODES(flip_top_bit)},
    {"code-sign", "The top bit of each code and each stored zero point is inverted: " MISTAKEN_SIGN,
     HAS_ZERO_FIELDS, IN_BOTH(flip_top_bit)},
    {"zero-point-sign", "The top bit of each stored zero point is inverted: " MISTAKEN_SIGN,
     HAS_ZERO_FIELDS | HAS_OFFSET_CODES, .needs_whole_output = true, IN_ZEROS(flip_top_bit)},
    {"zero-point-sign", "The offset of 2^(bits-1) in each stored zero point is not taken off.",
     HAS_ZERO_FIELDS | HAS_OFFSET_CODES, .needs_whole_output = true, .term = keep_zero_offset},
    {"zero-point-sign", "The unsigned fields of $Z are read as two's complement.", HAS_ZERO_FIELDS,
     .needs_whole_output = true, IN_ZEROS(extend_sign)},
    {"straddle", "$2 in one word that ends in the next $1.", MOVES_CODES, NAMED(tears),
     NAMED(torn_fields), .unless = HAS_SPLIT_CODES, IN_CODES(tear_field)},
    {"straddle", "$2 of $Z in one word that ends in the next $1.", HAS_ZERO_FIELDS, NAMED(tears),
     NAMED(torn_fields), IN_ZEROS(tear_field)},
    {"straddle", "$2 of $C or $Z in one word that ends in the next $1.", HAS_ZERO_FIELDS,
     NAMED(tears), NAMED(torn_fields), IN_BOTH(tear_field)},
    {"code-layout", "Codes run on across words, where the format leaves spare bits.", MOVES_CODES,
     IN_CODES(ignore_spare_bits)},
    {"code-layout", "Rows of $C are taken to follow one another without their padding.",
     MOVES_CODES, .unless = HAS_PLANES, IN_CODES(ignore_padding)},
    {"code-layout",
     "Each row is taken to start at a word or byte, where the format packs rows end to end.",
     MOVES_CODES, IN_CODES(start_rows_on_words)},
    {"code-layout",
     "The length of a row of $C is rounded down to whole words or bytes.",
     MOVES_CODES,
     {EACH, true, true},
     IN_CODES(start_rows_on_words)},
    {"code-layout", "The packed tensor is read as its transpose.", MOVES_CODES,
     IN_CODES(transpose_words)},
    {"code-layout", "The packed tensor is written without being transposed.", MOVES_CODES,
     IN_CODES(skip_transpose)},
    {"code-layout", "$C is read as if its codes were packed along the other axis.", MOVES_CODES,
     EITHER, .needs_whole_output = true, IN_CODES(read_along_other_axis)},
    {"zero-layout", "The words of $Z are read as their transpose.", HAS_ZERO_FIELDS,
     .needs_whole_output = true, IN_ZEROS(transpose_words)},
    {"zero-layout", "$Z is read as if its zero points were packed along the other axis.",
     HAS_ZERO_FIELDS, EITHER, .needs_whole_output = true, IN_ZEROS(read_along_other_axis)},
    {0},
};

const hypothesis_table packing_hypotheses = {MOVES_CODES, table, predict_from_codes};
