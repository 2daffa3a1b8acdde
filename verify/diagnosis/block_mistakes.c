/* The mistakes of a block quantizer, be it an operation of its own or a step inside a product. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

static block_mistake mistake_of(const candidate *tried) {
    return (block_mistake){(block_mistake_kind)tried->hypothesis->mistake, tried->first,
                           tried->second, tried->style & STYLE_UNCLAMPED, tried->serial};
}

static plane_role role_of(const block_recipe *r, const comparison *output) {
    if (output->actual.packed.bits) {
        return output->actual.packed.role;
    }
    plane_role role = ROLE_CODE;
    while (role + 1 < ROLE_COUNT &&
           !(r->outputs[role] && strcmp(r->outputs[role], output->name) == 0)) {
        role++;
    }
    return role;
}

typedef enum zero_sign {
    ZERO_IS_POSITIVE,
    ZERO_KEEPS_SIGN,
    ZERO_IS_NEGATIVE
} zero_sign;

static const char *const zero_signs[] = {[ZERO_IS_POSITIVE] = "of +0",
                                         [ZERO_KEEPS_SIGN] = "with its own sign bit",
                                         [ZERO_IS_NEGATIVE] = "with the sign bit set"};

typedef struct element {
    double value;
    block_fit fit;  /* of its block */
    bool is_stated; /* the mistake itself decides it */
} element;

/* `index` counts through the whole tensor. */
static element code_at(call_model *s, const block_mistake *mistake, int64_t index) {
    const block_recipe *r = &s->recipe;
    int32_t top_bit = 1 << (r->bits - 1);
    if (mistake->kind == BLOCK_REORDERS) {
        index = reordered(mistake->second, mistake->first, index);
    }
    if (index >= r->rows * r->columns) {
        return (element){block_code(r, 0)};
    }
    plane_position at = {index / r->columns, index % r->columns};
    block_fit fit = fit_block(r, s->blocks, mistake, block_index(r, at.row, at.column));
    float level = block_level(r, mistake, &fit, at.row, at.column);
    int32_t code = block_code(r, fit.zero == 0 ? level : level + fit.zero);
    if (mistake->kind == BLOCK_MISSIGNS_ZERO && level == 0 && r->levels != LEVELS_WHOLE &&
        code % top_bit == 0) {
        bool is_negative = mistake->first == ZERO_IS_NEGATIVE ||
                           (mistake->first == ZERO_KEEPS_SIGN && signbit(level));
        return (element){is_negative ? top_bit : 0, fit, true};
    }
    bool is_stated = fit.is_empty && mistake->kind == BLOCK_MISHANDLES_ZEROS &&
                     mistake->second != ZEROS_GET_LEVEL_0;
    code ^= mistake->kind == BLOCK_FLIPS_TOP_BIT ? top_bit : 0;
    return (element){code, fit, is_stated};
}

/* A view that is not packed shows whole elements of its type. */
static element codes_in_view(call_model *s, const block_mistake *mistake, const view *v,
                             int64_t index) {
    if (!v->packed.bits && s->recipe.bits == NIBBLE_BITS) {
        element byte = code_at(s, mistake, 2 * index);
        byte.value += TABLE_LEVELS * code_at(s, mistake, 2 * index + 1).value;
        return byte;
    }
    element code = code_at(s, mistake, index);
    code.value = v->packed.bits ? code.value : filled_value(v->tensor.dtype, (uint8_t)code.value);
    return code;
}

static element element_at(call_model *s, const block_mistake *mistake, const comparison *output,
                          plane_position at) {
    plane_role role = role_of(&s->recipe, output);
    int64_t index = at.row * output->actual.columns + at.column;
    if (role == ROLE_CODE) {
        return codes_in_view(s, mistake, &output->actual, index);
    }
    block_fit fit = fit_block(&s->recipe, s->blocks, mistake, index);
    const float values[ROLE_COUNT] = {[ROLE_ZERO] = fit.zero,
                                      [ROLE_SCALE] = fit.scale,
                                      [ROLE_SUPER_SCALE] = fit.tensor_scale,
                                      [ROLE_MIN] = fit.min};
    bool is_stated = role == ROLE_SCALE && fit.is_empty &&
                     mistake->kind == BLOCK_MISHANDLES_ZEROS && s->recipe.scale_dtype != QC_E8M0;
    return (element){values[role], fit, is_stated};
}

static bool is_same_number(double a, double b) {
    return (isnan(a) && isnan(b)) || (a == b && !signbit(a) == !signbit(b));
}

/* A wrong scale leads a kernel where no sound one goes: past its last code, or to a range of 0 for
 * values that are not. What it does there is no evidence against the mistake. */
static bool is_open(call_model *s, block_mistake mistake, const comparison *output,
                    plane_position at, const element *sound, const element *mistaken) {
    double actual = view_value(&output->actual, at.row, at.column);
    plane_role role = role_of(&s->recipe, output);
    if (mistaken->fit.is_empty && !sound->fit.is_empty) {
        return role != ROLE_SCALE || actual == 1 || fabs(actual) <= LARGEST_FLOOR;
    }
    if (role != ROLE_CODE || mistaken->fit.step == sound->fit.step) {
        return false;
    }
    mistake.wraps = true;
    return element_at(s, &mistake, output, at).value != mistaken->value;
}

/* A quantizer of x may divide in any way, and may give a block of zeros any scale. */
static bool is_liberty_of_x(call_model *s, block_mistake mistake, const comparison *output,
                            plane_position at, const element *sound, const element *mistaken) {
    double actual = view_value(&output->actual, at.row, at.column);
    bool has_other_step = mistaken->fit.step != sound->fit.step;
    if (s->x_facts.scheme.element == ELEMENT_NONE || !output->by_value) {
        return false;
    }
    if (role_of(&s->recipe, output) != ROLE_CODE) {
        bool is_near = fabs(actual - mistaken->value) <= F32_ROUNDINGS * fabs(actual);
        return (sound->fit.is_empty && !mistaken->is_stated) || (has_other_step && is_near);
    }
    for (mistake.nudge = -1;
         (has_other_step || block_mistake_truncates(&mistake)) && mistake.nudge <= 1;
         mistake.nudge += 2) {
        if (element_at(s, &mistake, output, at).value == actual) {
            return true;
        }
    }
    return false;
}

/* A recipe leaves out the corners of its format, such as the scale of a block of zeros. So where a
 * mistake changes nothing in the model, the prediction is the reference's answer. */
static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    block_mistake mistake = mistake_of(tried);
    if (model_has(s, SUMS)) {
        return predict_with_quantizer(s, tried, &mistake, output, row, column);
    }
    plane_position at = {row, column};
    element sound = element_at(s, &no_block_mistake, output, at);
    element mistaken = element_at(s, &mistake, output, at);
    double actual = view_value(&output->actual, row, column);
    if (is_open(s, mistake, output, at, &sound, &mistaken) ||
        is_liberty_of_x(s, mistake, output, at, &sound, &mistaken)) {
        return actual;
    }
    bool is_corner = sound.fit.is_empty && !is_same_number(mistaken.value, actual);
    if (!mistaken.is_stated && (is_corner || is_same_number(sound.value, mistaken.value))) {
        return view_value(&output->expected, row, column);
    }
    return mistaken.value;
}

static const char *const skipped_ends[] = {[SKIPS_THE_LAST] = "the last",
                                           [SKIPS_THE_FIRST] = "the first",
                                           [SKIPS_ALL_AFTER] = "all after the first",
                                           [SKIPS_THE_REMAINDER] = "the tail past the last whole"};

static const char *const bit_states[] = {"clear", "set"};

static const char *const missing_abs_names[] = {
    [TAKES_GREATEST_OR_0] = "its greatest value",
    [TAKES_GREATEST] = "its greatest value",
    [TAKES_ABS_OF_GREATEST] = "the magnitude of its greatest value",
    [TAKES_ABS_OF_LEAST] = "the magnitude of its least value"};

static const char *const exponent_rules[EXPONENT_RULE_COUNT] = {
    [EXPONENT_FLOOR] = "the rule floor",
    [EXPONENT_UP] = "the rule up",
    [EXPONENT_EVEN] = "the rule even",
    [EXPONENT_NEAREST] = "rounding its logarithm to nearest",
    [EXPONENT_DOWN] = "rounding the maximum over the largest level down",
    [EXPONENT_CEILING] = "rounding the maximum's logarithm up"};

static const char *const scale_roundings[] = {"down", "up"};

static const char *const zero_blocks[] = {[ZEROS_GET_LEVEL_0] = "zeros",
                                          [ZEROS_GET_NAN] = "those of 0 / 0",
                                          [ZEROS_GET_LOWEST] = "the lowest, as 0 / 0 may become",
                                          [ZEROS_GET_HIGHEST] = "the highest, as 0 / 0 may become"};

static const char *const tensor_scale_uses[] = {
    [TENSOR_SCALE_INVERTED] = "is stored as its reciprocal",
    [TENSOR_SCALE_NOT_IN_CODES] = "is left out when the codes are found",
    [TENSOR_SCALE_NOT_IN_SCALES] = "is left out when the blocks' scales are found",
    [TENSOR_SCALE_IS_ONE] = "is taken to be 1",
    [TENSOR_SCALE_LACKS_LEVELS] = "is the maximum over 448, without the largest level"};

static const char *const overflows[] = {[OVERFLOW_WRAPS] = "wraps round, or becomes NaN in E4M3",
                                        [OVERFLOW_GIVES_0] = "becomes 0",
                                        [OVERFLOW_GIVES_LOWEST] = "becomes the lowest code"};

static void explain_divisor(const call_model *s, const candidate *tried, message *text) {
    append_message(text, "%g, not by %g.", (double)other_divisors[tried->first],
                   (double)s->recipe.divisor);
}

static void explain_small_number(const call_model *s, const candidate *tried, message *text) {
    (void)s;
    append_message(text, "%g.", (double)small_numbers[tried->first]);
}

static void explain_rounding(const call_model *s, const candidate *tried, message *text) {
    (void)tried;
    append_message(text, ", not %s.", level_roundings[s->recipe.rounding]);
}

static void explain_clamp(const call_model *s, const candidate *tried, message *text) {
    const block_recipe *r = &s->recipe;
    if (r->levels == LEVELS_E4M3) {
        append_message(text, "240 in magnitude, as in E4M3FNUZ, not to 448.");
    } else {
        append_message(text, "%g and %g.", (double)r->lowest + tried->first,
                       (double)r->highest - tried->second);
    }
}

#define MAKES(kind) .mistake = (kind)
#define SMALL_NUMBERS                                                                              \
    { EACH, 0, SMALL_NUMBER_COUNT - 1 }
/* More blocks than any row or column has. */
#define ALL                                                                                        \
    { EACH, 1 << 30, 1 << 30 }

static const hypothesis table[] = {
    {"tie-rule",
     "Ties are rounded $1",
     0,
     {EACH, ROUND_TIES_EVEN, ROUND_TIES_DOWN, level_roundings},
     EITHER,
     MAKES(BLOCK_ROUNDS_OTHERWISE),
     .explain = explain_rounding},
    {"truncation",
     "Codes are rounded $1, not to nearest.",
     0,
     {EACH, ROUND_TOWARD_ZERO, ROUND_HALF_ADDED, level_roundings},
     EITHER,
     MAKES(BLOCK_ROUNDS_OTHERWISE)},
    {"truncation",
     "The zero point is rounded $1, not to nearest.",
     0,
     {EACH, ROUND_TOWARD_ZERO, ROUND_UP, level_roundings},
     MAKES(BLOCK_MISROUNDS_ZERO_POINT)},
    {"reciprocal",
     "Values are multiplied by the scale's reciprocal where the format divides, or the reverse.",
     FITS_BLOCKS, MAKES(BLOCK_SWAPS_RECIPROCAL)},
    {"rounding-steps",
     "The product with the scale's reciprocal is fused with the addition that rounds it.",
     FITS_BLOCKS, MAKES(BLOCK_FUSES)},
    {"detour", "The quotient of a value and its scale is $1 on the way.", 0, NAMED(detours),
     .general = true, MAKES(BLOCK_NARROWS_QUOTIENT)},
    {"detour", "Each value is $1 before it is quantized.", 0, NAMED(detours), .general = true,
     MAKES(BLOCK_NARROWS_VALUES)},
    {"clamp-range", "Codes are not clamped: a value past the last level $1.", 0, NAMED(overflows),
     .explains_nan = true, MAKES(BLOCK_LACKS_CLAMP)},
    {"clamp-range",
     "Codes are clamped to ",
     0,
     {EACH, 0, 2},
     {EACH, 0, 1},
     MAKES(BLOCK_CLAMPS_NARROWLY),
     .explain = explain_clamp},
    {"code-type", "Values are rounded to E5M2, not to E4M3.", QUANTIZES_X, MAKES(BLOCK_TAKES_E5M2)},
    {"flush-to-zero", "A value whose code would be subnormal becomes 0.", 0, EITHER,
     MAKES(BLOCK_FLUSHES_CODES)},
    {"zero-sign", "A value that rounds to 0 gets the code $1.", FITS_BLOCKS, NAMED(zero_signs),
     MAKES(BLOCK_MISSIGNS_ZERO)},
    {"group-range",
     "A block's maximum leaves out $1 $2 of its values.",
     0,
     NAMED(skipped_ends),
     {DOUBLING, 1, 8192},
     .explains_nan = true,
     MAKES(BLOCK_SKIPS_ENDS)},
    {"group-range",
     "A block's maximum leaves out the values whose place has bit $1 $2.",
     0,
     {EACH, 0, 9},
     NAMED(bit_states),
     .explains_nan = true,
     MAKES(BLOCK_SKIPS_BY_BIT)},
    {"group-range",
     "A block's maximum leaves out one lane: value $2 of every $1, counting from 0.",
     0,
     {DOUBLING, 4, 128},
     {EACH, 0, 127},
     .explains_nan = true,
     MAKES(BLOCK_SKIPS_LANE)},
    {"group-range",
     "A block's maximum comes from its first $1 rows alone.",
     0,
     {DOUBLING, 1, 128},
     .explains_nan = true,
     MAKES(BLOCK_SKIPS_ROWS)},
    {"group-range",
     "A block's scale comes from $1, not from its largest magnitude: abs is missing.", 0,
     NAMED(missing_abs_names), .explains_nan = true, MAKES(BLOCK_LACKS_ABS)},
    {"group-range",
     "A block's scale ignores the sign of its largest value, which the format keeps.", 0, EITHER,
     MAKES(BLOCK_LOSES_PEAK_SIGN)},
    {"group-range",
     "A block's range is widened to include 0 where the format leaves it, or the reverse.",
     MAKES(BLOCK_MISPLACES_ZERO)},
    {"scale-shared", "One maximum serves the whole row.", 0, ALL, MAKES(BLOCK_SHARES_ALONG_ROW)},
    {"scale-shared",
     "One maximum serves the whole tensor.",
     0,
     ALL,
     {EACH, true, true},
     MAKES(BLOCK_SHARES_ACROSS_ROWS)},
    {"scale-shared", "One maximum serves the same block of every row.", 0, ALL,
     MAKES(BLOCK_SHARES_ACROSS_ROWS)},
    {"scale-shared",
     "One maximum serves $1 blocks of a row.",
     0,
     {DOUBLING, 2, 16},
     MAKES(BLOCK_SHARES_ALONG_ROW)},
    {"scale-shared",
     "One maximum serves the same block of $1 rows.",
     0,
     {DOUBLING, 2, 128},
     MAKES(BLOCK_SHARES_ACROSS_ROWS)},
    {"block-shape",
     "Each $1 values of x get a scale of their own, which is fewer than declared.",
     QUANTIZES_X,
     {DOUBLING, 4, 4096},
     MAKES(BLOCK_HAS_OTHER_LENGTH)},
    {"block-shape", "Each row of x gets a scale of its own, where one for the tensor is declared.",
     QUANTIZES_X, MAKES(BLOCK_IS_A_ROW)},
    {"scale-steps",
     "To find its scale, a block's range is divided by ",
     0,
     {EACH, 0, OTHER_DIVISOR_COUNT - 1},
     .general = true,
     MAKES(BLOCK_HAS_OTHER_DIVISOR),
     .explain = explain_divisor},
    {"scale-steps",
     "The codes are right, but for the scale a block's range is divided by ",
     0,
     {EACH, 0, OTHER_DIVISOR_COUNT - 1},
     MAKES(BLOCK_MIXES_DIVISORS),
     .explain = explain_divisor},
    {"group-range",
     "For each row, the maxima are taken from $1.",
     0,
     {EACH_SLIP},
     .general = true,
     MAKES(BLOCK_READS_OTHER_ROW)},
    {"group-range",
     "For each block, the maximum is taken from $1.",
     0,
     {EACH_SLIP},
     .general = true,
     MAKES(BLOCK_READS_OTHER_BLOCK)},
    {"scale-rule", "The scale is found through a reciprocal, where the format divides once.",
     FITS_BLOCKS, EITHER, MAKES(BLOCK_INVERTS_DIVISOR)},
    {"scale-rule", "The scale's exponent is found by $1.", 0, NAMED(exponent_rules),
     MAKES(BLOCK_HAS_OTHER_EXPONENT_RULE)},
    {"exponent-bias",
     "Every scale's exponent is off by $1.",
     0,
     {EACH, -8, 8},
     EITHER,
     MAKES(BLOCK_MOVES_EXPONENT)},
    {"scale-narrowed", "The scale is $1.", 0, NAMED(detours), EITHER, .explains_nan = true,
     MAKES(BLOCK_NARROWS_SCALE)},
    {"scale-narrowed", "The scale is made a power of two, by $1.", 0, NAMED(exponent_rules),
     .general = true, MAKES(BLOCK_TAKES_POWER_OF_TWO)},
    {"scale-narrowed", "The scale is rounded $1 to its type, not to nearest.", 0,
     NAMED(scale_roundings), MAKES(BLOCK_MISROUNDS_SCALE)},
    {"stored-scale",
     "Codes come from the stored scale where they should come from the f32 one, or the reverse.", 0,
     EITHER, MAKES(BLOCK_SWAPS_SCALE_ROUNDING)},
    {"scale-floor", "A block of zeros is mishandled: its codes are $2, and its scale is ", 0,
     SMALL_NUMBERS, NAMED(zero_blocks), .explains_nan = true, MAKES(BLOCK_MISHANDLES_ZEROS),
     .explain = explain_small_number},
    {"scale-floor", "A block's maximum is raised by, or kept above, ", 0, SMALL_NUMBERS, EITHER,
     .general = true, MAKES(BLOCK_FLOORS_MAXIMUM), .explain = explain_small_number},
    {"scale-floor", "The least scale is ", 0, SMALL_NUMBERS, .general = true,
     MAKES(BLOCK_FLOORS_SCALE), .explain = explain_small_number},
    {"scale-misapplied", "The scale is stored as its reciprocal.", FITS_BLOCKS, EITHER,
     MAKES(BLOCK_INVERTS_SCALE)},
    {"scale-misapplied", "The tensor scale $1.", FITS_BLOCKS, NAMED(tensor_scale_uses), EITHER,
     MAKES(BLOCK_MISUSES_TENSOR_SCALE)},
    {"scale-misapplied", "The given scale is ignored, and another is found from the values.",
     MAKES(BLOCK_IGNORES_GIVEN_SCALE)},
    {"zero-off-by-one", "Every zero point is one $1.", FITS_BLOCKS, NAMED(directions),
     MAKES(BLOCK_MISCOUNTS_ZERO_POINT)},
    {"code-order",
     "Codes are packed $1 at a time $2.",
     FITS_BLOCKS,
     {DOUBLING, 2, 32},
     NAMED(field_order_names),
     MAKES(BLOCK_REORDERS)},
    {"code-sign", "The top bit of each code is inverted.", FITS_BLOCKS, MAKES(BLOCK_FLIPS_TOP_BIT)},
    {0},
};

const hypothesis_table block_hypotheses = {FITS_BLOCKS | QUANTIZES_X, table, predict};
