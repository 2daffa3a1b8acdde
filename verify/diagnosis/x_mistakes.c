/* Mistakes with the codes, scales and zero points of a quantized x, and in sums of integers. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/minifloat_misreadings.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/quantized_x.h"

typedef enum x_part {
    X_SCALE,
    X_ZERO,
    X_BOTH
} x_part;

static const char *const x_part_names[] = {
    [X_SCALE] = "scale", [X_ZERO] = "zero point", [X_BOTH] = "scale and zero point"};

static int64_t row_blocks(const call_model *s) {
    return activation_row_blocks(&s->x_facts.scheme, s->k);
}

static int64_t block_of(const call_model *s, const term *t) {
    return t->k / s->recipe.block_columns;
}

static void take_from_index(const call_model *s, x_part part, int64_t index, term *t) {
    x_parts own = x_parts_at(s, t->m, t->k);
    x_parts other = x_parts_of_block(s, index);
    s->blocks->used_open_scale |= model_has(s, QUANTIZES_X) && other.scale == 0 && t->x != 0;
    own.scale = part == X_ZERO ? own.scale : other.scale;
    own.zero = part == X_SCALE ? own.zero : other.zero;
    t->x = x_value(own);
}

static void take_from(const call_model *s, x_part part, int64_t m, int64_t block, term *t) {
    take_from_index(s, part, m * row_blocks(s) + min_i64(block, row_blocks(s) - 1), t);
}

static void slip_row(const call_model *s, const candidate *tried, term *t) {
    take_from(s, tried->first, slipped(tried->second, t->m, s->m), block_of(s, t), t);
}

static void slip_block(const call_model *s, const candidate *tried, term *t) {
    take_from(s, tried->first, t->m, slipped(tried->second, block_of(s, t), row_blocks(s)), t);
}

static void index_for_other_tile(const call_model *s, const candidate *tried, term *t) {
    int64_t tile = tried->first;
    bool starts_at_own_tile = tried->second;
    int64_t m = starts_at_own_tile ? t->m / (2 * tile) * (2 * tile) + t->m % tile
                                   : t->m / tile * (2 * tile) + t->m % tile;
    take_from(s, X_BOTH, min_i64(m, s->m - 1), block_of(s, t), t);
}

static void share_in_tile(const call_model *s, const candidate *tried, term *t) {
    take_from(s, X_SCALE, t->m - t->m % tried->first, block_of(s, t), t);
}

static void index_by_output(const call_model *s, const candidate *tried, term *t) {
    bool wraps_round = tried->first;
    take_from(s, X_SCALE, wraps_round ? t->n % s->m : min_i64(t->n, s->m - 1), block_of(s, t), t);
}

static void transpose_scales(const call_model *s, const candidate *tried, term *t) {
    bool were_written_transposed = tried->second;
    int64_t own = t->m * row_blocks(s) + block_of(s, t);
    take_from_index(s, tried->first,
                    were_written_transposed ? own % s->m * row_blocks(s) + own / s->m
                                            : block_of(s, t) * s->m + t->m,
                    t);
}

static void fix_block_length(const call_model *s, const candidate *tried, term *t) {
    take_from(s, X_BOTH, t->m, t->k / tried->first, t);
}

static void load_once_in_tile(const call_model *s, const candidate *tried, term *t) {
    take_from(s, X_BOTH, t->m, (t->k - t->k % tried->first) / s->recipe.block_columns, t);
}

static void change_row_length(const call_model *s, const candidate *tried, term *t) {
    int64_t multiple = tried->first;
    int64_t length = multiple == 1 ? max_i64(s->k / s->recipe.block_columns, 1)
                                   : round_up(row_blocks(s), multiple);
    take_from_index(s, X_BOTH, t->m * length + block_of(s, t), t);
}

/* The exponents of four f32 scales are shifted into one word, with no mask. */
static void spill_next_significand(const call_model *s, const candidate *tried, term *t) {
    const int exponent_shift = significand_bits(QC_F32) - 1;
    const int64_t per_word = WORD_BITS / BYTE_BITS;
    bool keeps_own_significand = tried->first;
    x_parts x = x_parts_at(s, t->m, t->k);
    int64_t block = block_of(s, t);
    uint32_t bits = f32_bits((float)x.scale);
    bits = keeps_own_significand ? bits : bits >> exponent_shift << exponent_shift;
    for (int64_t later = 1; block % per_word + later < per_word && block + later < row_blocks(s);
         later++) {
        x_parts other = x_parts_of_block(s, t->m * row_blocks(s) + block + later);
        uint32_t spilled = f32_bits((float)other.scale) << (BYTE_BITS * later) >> exponent_shift;
        bits |= later == 1 || tried->second ? (spilled & UINT8_MAX) << exponent_shift : 0;
    }
    x.scale = f32_from_bits(bits);
    t->x = x_value(x);
}

/* Edits one of the parts of the term's x. */
#define EDIT_X(name, statement)                                                                    \
    static void name(const call_model *s, const candidate *tried, term *t) {                       \
        x_parts x = x_parts_at(s, t->m, t->k);                                                     \
        (void)tried;                                                                               \
        statement;                                                                                 \
        t->x = x_value(x);                                                                         \
    }

static bool has_element(const call_model *s, activation_element element) {
    return s->x_facts.scheme.element == element;
}

static double power_of_two_near(double value, bool rounds_up) {
    double below = value == 0 || !isfinite(value) ? value : copysign(ldexp(1, ilogb(value)), value);
    return rounds_up && below != value ? 2 * below : below;
}

typedef enum x_zero_use {
    ZERO_LEFT_OUT,
    ZERO_ADDED,
    ZERO_AS_MIDDLE,
    ZERO_AS_SIGNED,
    ZERO_ONE_LESS,
    ZERO_ONE_MORE,
    ZERO_UNSCALED
} x_zero_use;

static const char *const zero_uses[] = {[ZERO_LEFT_OUT] = "is left out",
                                        [ZERO_ADDED] = "is added, not subtracted",
                                        [ZERO_AS_MIDDLE] = "is taken to be 128",
                                        [ZERO_AS_SIGNED] = "is read as a signed byte",
                                        [ZERO_ONE_LESS] = "is one less",
                                        [ZERO_ONE_MORE] = "is one more",
                                        [ZERO_UNSCALED] = "is not multiplied by x's scale"};

static double misused_zero(x_zero_use use, x_parts x) {
    const double zeros[] = {[ZERO_LEFT_OUT] = 0,
                            [ZERO_ADDED] = -x.zero,
                            [ZERO_AS_MIDDLE] = INT8_MAX + 1,
                            [ZERO_AS_SIGNED] = (int8_t)(uint8_t)x.zero,
                            [ZERO_ONE_LESS] = x.zero - 1,
                            [ZERO_ONE_MORE] = x.zero + 1,
                            [ZERO_UNSCALED] = x.zero / x.scale};
    return zeros[use];
}

static double in_a_byte(bool is_signed, double value) {
    qc_dtype byte = is_signed ? QC_I8 : QC_U8;
    return isfinite(value) ? filled_value(byte, (uint8_t)(int32_t)value) : value;
}

static double with_other_signedness(const call_model *s, double level) {
    if (has_element(s, ELEMENT_INT8) && level < 0) {
        return level + UINT8_MAX + 1;
    }
    return has_element(s, ELEMENT_UINT8) && level > INT8_MAX ? level - UINT8_MAX - 1 : level;
}

static double misread_level(const call_model *s, e4m3_misreading how, double level) {
    return has_element(s, ELEMENT_E4M3) ? misread_e4m3(how, f32_to_e4m3((float)level)) : level;
}

static double flushed_level(const call_model *s, double level) {
    double least = has_element(s, ELEMENT_E4M3) ? ldexp(1, E4M3_MIN_EXPONENT) : 1;
    return fabs(level) < least ? 0 : level;
}

static double without_lowest(const call_model *s, bool wraps, double level) {
    if (!has_element(s, ELEMENT_INT8) || level != INT8_MIN) {
        return level;
    }
    return wraps ? -level : level + 1;
}

EDIT_X(misuse_scale, x.scale = misused(tried->first, x.scale))
EDIT_X(misuse_tensor_scale, x.tensor_scale = misused(tried->first, x.tensor_scale))
EDIT_X(narrow_scale, x.scale = detoured(tried->first, x.scale))
EDIT_X(keep_exponent, x.scale = power_of_two_near(x.scale, tried->first))
EDIT_X(misuse_zero, x.zero = has_element(s, ELEMENT_UINT8) ? misused_zero(tried->first, x) : 0)
EDIT_X(wrap_difference, x.level = has_element(s, ELEMENT_UINT8)
                                      ? x.zero + in_a_byte(tried->first, x.level - x.zero)
                                      : x.level)
EDIT_X(swap_signedness, x.level = with_other_signedness(s, x.level))
EDIT_X(misread_code, x.level = misread_level(s, tried->first, x.level))
EDIT_X(flush_code, x.level = flushed_level(s, x.level))
EDIT_X(lose_lowest, x.level = without_lowest(s, tried->first, x.level))
EDIT_X(reorder_codes,
       x.level = x_parts_at(s, t->m,
                            min_i64(reordered(tried->second, tried->first, t->k), s->k - 1))
                     .level)

static void misread_both_operands(const call_model *s, const candidate *tried, term *t) {
    if (model_has(s, HAS_PLANES) && s->layer.layout.levels == LEVELS_E4M3) {
        misread_code(s, tried, t);
        t->level = misread_e4m3(tried->first, (uint8_t)t->code);
        t->has_level = true;
    }
}

/* A kernel with a zero point for x takes off that times the sum of the weights. */

typedef enum weight_sum {
    SUMS_STORED_CODES,
    SUMS_UNSCALED_WEIGHTS,
    SUMS_FIRST_GROUP,
    SUMS_ALL_BUT_LAST
} weight_sum;

static const char *const weight_sums[] = {
    [SUMS_STORED_CODES] = "takes the weights' codes without their own zero point",
    [SUMS_UNSCALED_WEIGHTS] = "lacks the weights' scale",
    [SUMS_FIRST_GROUP] = "takes only the weights of the first group",
    [SUMS_ALL_BUT_LAST] = "leaves out the last weight"};

static void add_to_correction(const call_model *s, int64_t k, double extra_weight, epilogue *e) {
    x_parts x = x_parts_of_block(s, block_index(&s->recipe, e->m, k));
    e->sum -= x.zero * x.scale * extra_weight;
}

static void missum_weights(const call_model *s, const candidate *tried, epilogue *e) {
    for (int64_t k = 0; has_element(s, ELEMENT_UINT8) && k < s->k; k++) {
        term t = term_at(s, e->m, e->n, k);
        double weight = term_weight(s, tried, &t);
        const double taken[] = {[SUMS_STORED_CODES] = weight + t.zero * t.scale * t.super_scale,
                                [SUMS_UNSCALED_WEIGHTS] = term_level(s, &t) - t.zero,
                                [SUMS_FIRST_GROUP] = k < s->group_size ? weight : 0,
                                [SUMS_ALL_BUT_LAST] = k + 1 < s->k ? weight : 0};
        add_to_correction(s, k, taken[tried->first] - weight, e);
    }
}

static void leave_tail_uncorrected(const call_model *s, const candidate *tried, epilogue *e) {
    for (int64_t k = s->k - s->k % tried->first; has_element(s, ELEMENT_UINT8) && k < s->k; k++) {
        term t = term_at(s, e->m, e->n, k);
        add_to_correction(s, k, -term_weight(s, tried, &t), e);
    }
}

static void correct_with_other_output(const call_model *s, const candidate *tried, epilogue *e) {
    bool keeps_own_scale = tried->second;
    for (int64_t k = 0; has_element(s, ELEMENT_UINT8) && k < s->k; k++) {
        term own = term_at(s, e->m, e->n, k);
        term other = term_at(s, e->m, slipped(tried->first, e->n, s->n), k);
        other.scale = keeps_own_scale ? own.scale : other.scale;
        add_to_correction(s, k, term_weight(s, tried, &other) - term_weight(s, tried, &own), e);
    }
}

/* Sums of integer products in 16 bits */

/* What is added to each operand's value to give the integer that the processor multiplies. */
typedef enum operand_offsets {
    AS_STORED,
    X_MADE_UNSIGNED,
    WEIGHT_MADE_UNSIGNED,
    AS_VALUES
} operand_offsets;

static const char *const offset_phrases[] = {[AS_STORED] = "",
                                             [X_MADE_UNSIGNED] = " with 128 added to x",
                                             [WEIGHT_MADE_UNSIGNED] = " with unsigned weights",
                                             [AS_VALUES] = ""};

typedef struct integer_term {
    double product, unit;
} integer_term;

static integer_term integer_term_at(const call_model *s, operand_offsets offsets, const epilogue *e,
                                    int64_t k) {
    term t = term_at(s, e->m, e->n, k);
    x_parts x = x_parts_at(s, e->m, k);
    double weight = term_level(s, &t) - t.zero;
    double level = offsets == AS_VALUES ? x.level - x.zero : x.level;
    level += offsets == X_MADE_UNSIGNED ? INT8_MAX + 1 : 0;
    if (offsets == WEIGHT_MADE_UNSIGNED) {
        weight = term_level(s, &t) + (model_has(s, HAS_SIGNED_CODES) ? model_middle(s) : 0);
    }
    return (integer_term){level * weight, x.scale * x.tensor_scale * t.scale * t.super_scale};
}

typedef enum short_sum {
    SATURATES_AT_END,
    SATURATES_AT_EACH_STEP,
    WRAPS
} short_sum;

/* The hypothesis's `mistake` is the kind of sum. */
static void sum_in_16_bits(const call_model *s, const candidate *tried, epilogue *e) {
    short_sum how = (short_sum)tried->hypothesis->mistake;
    bool has_integers = !activation_is_float(&s->x_facts.scheme);
    for (int64_t start = 0; has_integers && start < s->k; start += tried->first) {
        double exact = 0;
        double held = 0;
        integer_term last = {0};
        for (int64_t k = start; k < min_i64(start + tried->first, s->k); k++) {
            last = integer_term_at(s, tried->second, e, k);
            exact += last.product;
            held += last.product;
            held = how == SATURATES_AT_EACH_STEP ? saturate_i16(held) : held;
        }
        if (isfinite(held)) {
            held = how == WRAPS ? (int16_t)(int64_t)held : saturate_i16(held);
            e->sum += (held - exact) * last.unit;
        }
    }
}

static void hold_unscaled_sum(const call_model *s, const candidate *tried, epilogue *e) {
    qc_dtype dtype = narrow_dtype(tried->first);
    bool only_overflows = tried->second;
    double sum = 0;
    e->sum = 0;
    for (int64_t k = 0; k < s->k; k++) {
        integer_term t = integer_term_at(s, AS_VALUES, e, k);
        sum += t.product;
        if (k + 1 == s->k || (k + 1) % s->recipe.block_columns == 0 ||
            model_group(s, e->n, k + 1) != model_group(s, e->n, k)) {
            double held = round_double(dtype, sum);
            e->sum += (only_overflows && isfinite(held) ? sum : held) * t.unit;
            sum = 0;
        }
    }
}

static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    s->blocks->used_open_scale = false;
    double predicted = predict_product(s, tried, output, row, column);
    s->is_vague = s->blocks->used_open_scale;
    return s->is_vague ? view_value(&output->actual, row, column) : predicted;
}

#define PARTS NAMED(x_part_names)
#define OF_X(edit) .moves_x = true, .term = (edit)
#define SHORT_SUM(how) NAMED(offset_phrases), .epilogue = sum_in_16_bits, .mistake = (how)

static const hypothesis table[] = {
    {"x-scale-index",
     "For each row of x, the $1 is taken from $2.",
     0,
     PARTS,
     {EACH_SLIP},
     OF_X(slip_row)},
    {"x-scale-index",
     "For each block of x, the $1 is taken from $2.",
     0,
     PARTS,
     {EACH_SLIP},
     OF_X(slip_block)},
    {"x-scale-index",
     "The rows of x go in tiles of $1, but their scales are found as for tiles twice as tall.",
     0,
     {DOUBLING, 2, 128},
     EITHER,
     OF_X(index_for_other_tile)},
    {"x-scale-index",
     "Each $1 rows of x take the scale of the first of them.",
     0,
     {DOUBLING, 2, 128},
     OF_X(share_in_tile)},
    {"x-scale-index", "The scale of x is indexed by the output, not by the row.", 0, EITHER,
     OF_X(index_by_output)},
    {"x-scale-index", "The $1 of x is indexed with rows and blocks changing places.", 0, PARTS,
     EITHER, OF_X(transpose_scales)},
    {"x-scale-index",
     "The scales of x are applied as if each served $1 values.",
     0,
     {DOUBLING, 8, 1024},
     OF_X(fix_block_length)},
    {"x-scale-index",
     "The scale of x is loaded once for each $1 inputs, though a block ends among them.",
     0,
     {DOUBLING, 16, 1024},
     OF_X(load_once_in_tile)},
    {"x-scale-index",
     "A row of x's scales is taken to be shorter or longer than it is.",
     0,
     {DOUBLING, 1, 16},
     OF_X(change_row_length)},
    {"x-scale-misapplied", "The scale of x $1.", 0, NAMED(scale_uses), .term = misuse_scale},
    {"x-scale-misapplied", "The tensor scale of x $1.", 0, NAMED(scale_uses),
     .term = misuse_tensor_scale},
    {"scale-narrowed", "The scale of x is $1.", 0, NAMED(detours), .term = narrow_scale},
    {"scale-narrowed", "The scale of x is applied as a power of two.", 0, EITHER,
     .term = keep_exponent},
    {"x-scale",
     "The scales of x are packed as exponents with no mask, so one that is no power of two spills "
     "its significand into its neighbour.",
     0, EITHER, EITHER, .explains_nan = true, OF_X(spill_next_significand)},
    {"x-zero-point", "The zero point of x $1.", 0, NAMED(zero_uses), OF_X(misuse_zero)},
    {"x-zero-point", "A code of x less its zero point is held in a byte, where it wraps round.", 0,
     EITHER, .term = wrap_difference},
    {"x-zero-point", "The correction for the zero point of x $1.", 0, NAMED(weight_sums),
     .epilogue = missum_weights},
    {"x-zero-point",
     "The correction for the zero point of x leaves out the last K mod $1 weights.",
     0,
     {DOUBLING, 2, 512},
     .epilogue = leave_tail_uncorrected},
    {"x-zero-point",
     "For each output, the correction for the zero point of x takes the weights of $1.",
     0,
     {EACH_SLIP},
     EITHER,
     .epilogue = correct_with_other_output},
    {"x-code", "The codes of x are read as unsigned where they are signed, or the reverse.",
     OF_X(swap_signedness)},
    {"x-code", "Each E4M3 code of x is read $1.", 0, NAMED(e4m3_misreadings), .explains_nan = true,
     OF_X(misread_code)},
    {"code-type", "Each E4M3 code of both x and W is read $1.", 0, NAMED(e4m3_misreadings),
     .explains_nan = true, OF_X(misread_both_operands)},
    {"x-code", "The code -128 of x is taken for another, as when it is negated.", 0, EITHER,
     .term = lose_lowest},
    {"x-code",
     "The codes of x are taken $1 at a time $2.",
     0,
     {DOUBLING, 2, 32},
     NAMED(field_order_names),
     OF_X(reorder_codes)},
    {"flush-to-zero", "Subnormal codes of x are taken for 0.", .term = flush_code},
    {"early-overflow",
     "The sum of the codes' products is held in $1 before the scales are applied, where it "
     "overflows or loses bits.",
     0, NAMED(narrow_types), EITHER, .general = true, .epilogue = hold_unscaled_sum},
    {"int8-saturation",
     "Pairs of products saturate at 16 bits, as in pmaddubsw$2.",
     0,
     {EACH, 2, 2},
     SHORT_SUM(SATURATES_AT_END)},
    {"int8-saturation",
     "Sums of $1 products saturate at 16 bits$2.",
     0,
     {DOUBLING, 4, 8192},
     SHORT_SUM(SATURATES_AT_END)},
    {"int8-saturation",
     "Running sums of $1 products saturate at 16 bits$2.",
     0,
     {DOUBLING, 4, 8192},
     SHORT_SUM(SATURATES_AT_EACH_STEP)},
    {"int8-wraps",
     "Sums of up to $1 products wrap round at 16 bits$2.",
     0,
     {DOUBLING, 2, 8192},
     SHORT_SUM(WRAPS)},
    {0},
};

const hypothesis_table x_hypotheses = {HAS_X_SCALES, table, predict};
