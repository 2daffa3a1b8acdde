/* The model of the quantizers that fit a scale to each group, and their mistakes. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

enum {
    ROUNDS_OTHERWISE = 1,
    ROUNDS_ZERO_OTHERWISE,
    MULTIPLIES,
    DIVIDES_IN_F64,
    DIVIDES_NARROWLY,
    ADDS_ZERO_FIRST,
    CLAMPS_LOW,
    CLAMPS_HIGH,
    WRAPS,
    SWAPS_SCALE_RULE,
    MISCOUNTS_STEPS,
    LACKS_FLOOR,
    SKIPS_VALUES,
    TAKES_SIGNED_MAX,
    LEAVES_ZERO_OUT,
    TAKES_ZERO_IN,
    LEAVES_ZERO_UNCLAMPED,
    WORKS_IN_F32,
    MIRRORS_RANGE,
    SWAPS_SYMMETRY,
    SWAPS_SCALE_ROUNDING,
    TRUNCATES_SCALE,
    ROUNDS_ZERO_WHOLE,
    MOVES_ZERO,
    FLUSHES,
    REORDERS,
    FLIPS_TOP_BIT,
    PADS_WITH_0
};

/* The format's quantizer with one mistake. Codes and zero points are counted as in the unpacked
 * tensors, since a format that rounds each step does so on those values. */
typedef struct quantizer {
    call_model *s;
    const quantizer_grid *grid;
    const candidate *tried;
    int mistake;
    float lowest, highest; /* of the codes */
} quantizer;

/* The candidate's first parameter if it makes this mistake, and otherwise -1. */
static int32_t way_of(const quantizer *q, int mistake) {
    return q->mistake == mistake ? q->tried->first : -1;
}

static float after_step(const quantizer *q, float value) {
    bool rounds = q->grid->rounds_each_step && q->mistake != WORKS_IN_F32;
    return rounds ? round_float(q->grid->scale_dtype, value) : value;
}

static float rounded(const quantizer *q, bool is_mistaken, float value) {
    if (!is_mistaken) {
        return rintf(value);
    }
    level_rounding rule = q->tried->first;
    const float values[] = {[ROUND_TIES_AWAY] = roundf(value),
                            [ROUND_TIES_UP] = floorf(value + 0.5f),
                            [ROUND_TIES_TOWARD_ZERO] = copysignf(ceilf(fabsf(value) - 0.5f), value),
                            [ROUND_TOWARD_ZERO] = truncf(value),
                            [ROUND_DOWN] = floorf(value),
                            [ROUND_UP] = ceilf(value),
                            [ROUND_HALF_ADDED] = truncf(value + 0.5f)};
    return values[rule];
}

static float weight_at(const quantizer *q, int64_t index) {
    const qc_tensor *weight = &q->s->weights.tensor;
    float value = tensor_float(weight, index);
    bool is_flushed =
        q->mistake == FLUSHES && fabsf(value) < ldexpf(1, min_exponent(weight->dtype));
    return is_flushed ? 0 : after_step(q, value);
}

typedef struct weight_range {
    float low, high;
} weight_range;

typedef enum skipped_values {
    SKIPS_LAST,
    SKIPS_FIRST,
    SKIPS_SECOND_HALF,
    SKIPS_AFTER_32,
    SKIPS_AFTER_64
} skipped_values;

static const char *const skips[] = {[SKIPS_LAST] = "last value",
                                    [SKIPS_FIRST] = "first value",
                                    [SKIPS_SECOND_HALF] = "second half",
                                    [SKIPS_AFTER_32] = "values after the 32nd",
                                    [SKIPS_AFTER_64] = "values after the 64th"};

static weight_range range_of_values(const quantizer *q, int64_t start, int64_t count) {
    const int64_t ends[] = {[SKIPS_LAST] = count - 1,
                            [SKIPS_FIRST] = count,
                            [SKIPS_SECOND_HALF] = count / 2,
                            [SKIPS_AFTER_32] = min_i64(count, 32),
                            [SKIPS_AFTER_64] = min_i64(count, 64)};
    int32_t skipped = way_of(q, SKIPS_VALUES);
    int64_t first = skipped == SKIPS_FIRST;
    bool omits_zero =
        q->grid->range_may_omit_zero ? q->mistake != TAKES_ZERO_IN : q->mistake == LEAVES_ZERO_OUT;
    weight_range range = {0, 0};
    if (omits_zero && first < count) {
        range.low = range.high = weight_at(q, start + first);
    }
    for (int64_t i = first; i < (skipped >= 0 ? ends[skipped] : count); i++) {
        range.low = fminf(range.low, weight_at(q, start + i));
        range.high = fmaxf(range.high, weight_at(q, start + i));
    }
    return range;
}

static bool is_symmetric(const quantizer *q) {
    bool can_choose = format_param_name(q->s->format, DIM_SYMMETRIC) != NULL;
    return q->grid->symmetric != (can_choose && q->mistake == SWAPS_SYMMETRY);
}

static weight_range range_of_group(const quantizer *q, int64_t start, int64_t count) {
    weight_range range = range_of_values(q, start, count);
    if (is_symmetric(q)) {
        bool stays =
            range.low >= 0 && q->grid->keeps_low_end_at_zero && q->mistake != MIRRORS_RANGE;
        range.high = q->mistake == TAKES_SIGNED_MAX ? range.high
                                                    : fmaxf(fabsf(range.low), fabsf(range.high));
        range.low = stays ? range.low : -range.high;
    }
    if (range.low == range.high && q->grid->empty_range != 0 && q->mistake != LACKS_FLOOR) {
        range = (weight_range){-q->grid->empty_range / 2, q->grid->empty_range / 2};
    }
    return range;
}

typedef enum miscount {
    ONE_STEP_FEWER,
    ONE_STEP_MORE,
    TWO_STEPS_FEWER,
    TWO_STEPS_MORE,
    HALF_A_STEP_MORE
} miscount;

static const char *const miscounts[] = {[ONE_STEP_FEWER] = "one step fewer",
                                        [ONE_STEP_MORE] = "one step more",
                                        [TWO_STEPS_FEWER] = "two steps fewer",
                                        [TWO_STEPS_MORE] = "two steps more",
                                        [HALF_A_STEP_MORE] = "half a step more"};

/* In f32. A range that is centred on 0 is halved, with the steps, so that it cannot overflow. */
static float scale_of(const quantizer *q, weight_range range) {
    static const float extra_steps[] = {[ONE_STEP_FEWER] = -1,
                                        [ONE_STEP_MORE] = 1,
                                        [TWO_STEPS_FEWER] = -2,
                                        [TWO_STEPS_MORE] = 2,
                                        [HALF_A_STEP_MORE] = 0.5f};
    int32_t miscounted = way_of(q, MISCOUNTS_STEPS);
    float steps = (float)q->grid->steps + (miscounted >= 0 ? extra_steps[miscounted] : 0);
    bool has_floors = q->mistake != LACKS_FLOOR;
    float least = has_floors ? after_step(q, q->grid->least_range) : 0;
    float width = fmaxf(after_step(q, range.high - range.low), least);
    if (is_symmetric(q) && range.low == -range.high) {
        width = fmaxf(range.high, least / 2);
        steps /= 2;
    }
    bool reciprocal = strcmp(qc_parameter(q->s->call, "scale_rule")->text, "reciprocal") == 0;
    float scale =
        reciprocal != (q->mistake == SWAPS_SCALE_RULE) ? width * (1 / steps) : width / steps;
    return has_floors ? fmaxf(scale, q->grid->least_scale) : scale;
}

/* Which values are used before they are rounded for storing. */
typedef enum unrounded_use {
    USES_BOTH_UNROUNDED,
    USES_ZERO_UNROUNDED,
    USES_SCALE_FOR_CODES,
    USES_SCALE_THROUGHOUT
} unrounded_use;

static void fit_fractional_zero(const quantizer *q, weight_range range, float scale, float stored,
                                group_memo *fit) {
    int32_t use = way_of(q, SWAPS_SCALE_ROUNDING);
    fit->divisor = use >= 0 && use != USES_ZERO_UNROUNDED ? scale : stored;
    float zero = (0 - range.low) / (use == USES_SCALE_FOR_CODES ? stored : fit->divisor);
    zero = q->mistake == ROUNDS_ZERO_WHOLE ? rintf(zero) : zero;
    bool stays_wide = use == USES_BOTH_UNROUNDED || use == USES_ZERO_UNROUNDED;
    fit->zero = stays_wide ? zero : round_float(q->grid->scale_dtype, zero);
}

/* What a kernel whose range omits 0 does with a zero point that is no code. */
typedef enum zero_clamp {
    CLAMPS_NEITHER_END,
    CLAMPS_BOTH_ENDS,
    CLAMPS_LOW_END
} zero_clamp;

static float whole_zero(const quantizer *q, float low, float scale) {
    float middle = q->lowest + (float)model_middle(q->s);
    bool multiplies = q->mistake == MULTIPLIES && q->tried->first;
    float zero =
        after_step(q, q->lowest - after_step(q, multiplies ? low * (1 / scale) : low / scale));
    if (is_symmetric(q) || isnan(zero)) {
        return middle;
    }
    bool rounds_like_codes = q->mistake == ROUNDS_OTHERWISE && q->tried->second;
    zero = rounded(q, rounds_like_codes || q->mistake == ROUNDS_ZERO_OTHERWISE, zero);
    int32_t clamp = way_of(q, LEAVES_ZERO_OUT);
    if (clamp == CLAMPS_BOTH_ENDS ||
        (q->grid->clamps_zero && q->mistake != LEAVES_ZERO_UNCLAMPED)) {
        return fminf(fmaxf(zero, q->lowest), q->highest);
    }
    return clamp == CLAMPS_LOW_END ? fmaxf(zero, q->lowest) : zero;
}

/* Of a zero point that is off by one: the step that the codes follow, or the one that they miss. */
static float zero_step(const quantizer *q, bool moves_codes) {
    bool applies = q->mistake == MOVES_ZERO && q->tried->second == moves_codes;
    return applies ? (float)step_in(q->tried->first) : 0;
}

static void fit_group(const quantizer *q, int64_t start, int64_t count, group_memo *fit) {
    const quantizer_grid *grid = q->grid;
    weight_range range = range_of_group(q, start, count);
    float scale = scale_of(q, range);
    bool truncates = q->mistake == TRUNCATES_SCALE && grid->scale_dtype != QC_F32;
    float stored = truncates ? (float)truncate_to(grid->scale_dtype, scale)
                             : round_float(grid->scale_dtype, scale);
    if (grid->fractional_zero) {
        fit_fractional_zero(q, range, scale, stored, fit);
        return;
    }
    bool stays_wide = q->mistake == SWAPS_SCALE_ROUNDING || way_of(q, WORKS_IN_F32) == true;
    fit->divisor = stays_wide ? scale : stored;
    fit->zero = whole_zero(q, range.low, fit->divisor) + zero_step(q, true);
    if (fit->divisor == 0 && q->mistake != LACKS_FLOOR) {
        fit->divisor = grid->empty_scale;
    }
}

static const group_memo *group_at(const quantizer *q, int64_t n, int64_t k) {
    call_model *s = q->s;
    bool is_flat = model_has(s, HAS_FLAT_GROUPS);
    int64_t index = n * s->k + k;
    int64_t start = index - (is_flat ? index : k) % s->group_size;
    int64_t count = is_flat ? s->group_size : min_i64(s->group_size, (n + 1) * s->k - start);
    if (s->group.serial != q->tried->serial || s->group.start != start) {
        s->group = (group_memo){q->tried->serial, start};
        fit_group(q, start, count, &s->group);
    }
    return &s->group;
}

static float unclamped_code(const quantizer *q, const group_memo *fit, float weight) {
    const quantizer_grid *grid = q->grid;
    float divisor = fit->divisor;
    if (q->mistake == SWAPS_SCALE_ROUNDING && grid->scale_dtype == QC_F32) {
        divisor = round_float(q->s->call->outputs[1].tensor.dtype, divisor);
    }
    if (q->mistake == DIVIDES_IN_F64) {
        double wide = (double)weight / divisor;
        return (float)(grid->adds_zero_first ? rint(wide + fit->zero) : rint(wide) + fit->zero);
    }
    float quotient =
        after_step(q, q->mistake == MULTIPLIES ? weight * (1 / divisor) : weight / divisor);
    if (q->mistake == DIVIDES_NARROWLY) {
        quotient = round_float(narrow_dtype(q->tried->first), quotient);
    }
    bool other_rule = q->mistake == ROUNDS_OTHERWISE;
    return grid->adds_zero_first != (q->mistake == ADDS_ZERO_FIRST)
               ? rounded(q, other_rule, after_step(q, quotient + fit->zero))
               : rounded(q, other_rule, quotient) + rintf(fit->zero);
}

/* What a kernel makes of 0 / 0. */
typedef enum nan_code {
    NAN_GIVES_0,
    NAN_GIVES_LOWEST,
    NAN_GIVES_HIGHEST
} nan_code;

/* Counted as the call's model counts codes. */
static int32_t code_at(const quantizer *q, int64_t n, int64_t k) {
    /* Far enough to show a missing clamp, and near enough to convert to an integer. */
    const float unclamped_reach = 1e6f;
    const call_model *s = q->s;
    if (n >= s->n || k < 0 || k >= s->k) {
        return q->mistake == PADS_WITH_0 ? 0 : s->plain_offset;
    }
    float low = q->lowest + (q->mistake == CLAMPS_LOW ? (float)q->tried->first : 0);
    float high = q->highest - (q->mistake == CLAMPS_HIGH ? 1.0f : 0.0f);
    float code = unclamped_code(q, group_at(q, n, k), weight_at(q, n * s->k + k));
    if (isnan(code)) {
        const float codes[] = {
            [NAN_GIVES_0] = 0, [NAN_GIVES_LOWEST] = low, [NAN_GIVES_HIGHEST] = high};
        code = codes[q->mistake == LACKS_FLOOR ? q->tried->first : NAN_GIVES_0];
    }
    float slack = q->mistake == WRAPS ? unclamped_reach : 0;
    code = fminf(fmaxf(code, low - slack), high + slack);
    return ((int32_t)code + s->plain_offset) ^ (q->mistake == FLIPS_TOP_BIT ? model_middle(s) : 0);
}

/* The group that an element of the scales or of the zero points belongs to. */
static const group_memo *group_of_element(const quantizer *q, bool by_group, int64_t row,
                                          int64_t column) {
    const call_model *s = q->s;
    if (model_has(s, HAS_FLAT_GROUPS)) {
        return group_at(q, 0, row * s->group_size);
    }
    return group_at(q, by_group ? column : row, (by_group ? row : column) * s->group_size);
}

enum {
    CODES_OUTPUT,
    SCALES_OUTPUT
};

static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    float lowest =
        (float)(-s->plain_offset - (model_has(s, HAS_SIGNED_CODES) ? model_middle(s) : 0));
    quantizer q = {s, &s->grid, tried, tried->hypothesis->mistake, lowest, lowest + (float)s->top};
    const view *v = &output->actual;
    if (output->output == CODES_OUTPUT) {
        plane_position at = {row, column};
        if (q.mistake == REORDERS && v->packed.bits) {
            int64_t run = tried->first;
            field_order order = tried->second;
            at = packed_reordered(&v->packed, order, run, at);
        }
        return as_integer_output(s, v, code_at(&q, at.row, at.column));
    }
    if (output->output == SCALES_OUTPUT) {
        float scale = group_of_element(&q, s->scales_by_group, row, column)->divisor;
        return q.mistake == TRUNCATES_SCALE ? truncate_to(v->tensor.dtype, scale)
                                            : round_float(v->tensor.dtype, scale);
    }
    float zero = group_of_element(&q, !s->zeros_by_output, row, column)->zero;
    if (s->grid.fractional_zero) {
        return round_float(v->tensor.dtype, zero);
    }
    /* An infinity is converted to the least integer on x86, and to the nearest on other processors.
     */
    if (isinf(zero)) {
        bool saturates = way_of(&q, LEAVES_ZERO_UNCLAMPED) == true;
        return saturates && zero > 0 ? INT32_MAX : INT32_MIN;
    }
    return zero + zero_step(&q, false);
}

static const hypothesis table[] = {
    {"tie-rule",
     "Ties are rounded $1, not to even.",
     0,
     {EACH, ROUND_TIES_AWAY, ROUND_TIES_UP, level_roundings},
     EITHER,
     .mistake = ROUNDS_OTHERWISE},
    {"tie-rule",
     "The zero point's ties are rounded $1, not to even.",
     0,
     {EACH, ROUND_TIES_AWAY, ROUND_TIES_UP, level_roundings},
     .mistake = ROUNDS_ZERO_OTHERWISE},
    {"truncation",
     "Codes are rounded $1, not to nearest.",
     0,
     {EACH, ROUND_TOWARD_ZERO, ROUND_HALF_ADDED, level_roundings},
     EITHER,
     .general = true,
     .mistake = ROUNDS_OTHERWISE},
    {"truncation",
     "The zero point is rounded $1, not to nearest.",
     0,
     {EACH, ROUND_TOWARD_ZERO, ROUND_UP, level_roundings},
     .mistake = ROUNDS_ZERO_OTHERWISE},
    {"reciprocal", "Weights are multiplied by the scale's reciprocal, not divided by the scale.", 0,
     EITHER, .mistake = MULTIPLIES},
    {"rounding-steps",
     "Weights are divided by the scale in f64, where the format rounds the quotient to f32.",
     .mistake = DIVIDES_IN_F64},
    {"rounding-steps", "The zero point is added on the wrong side of the rounding to an integer.",
     .mistake = ADDS_ZERO_FIRST},
    {"detour", "The quotient is rounded to $1 on the way.", 0, NAMED(narrow_types),
     .mistake = DIVIDES_NARROWLY},
    {"clamp-range",
     "Codes are clamped $1 above the lowest level.",
     0,
     {EACH, 1, 2},
     .mistake = CLAMPS_LOW},
    {"clamp-range", "Codes are clamped 1 below the highest level.", .mistake = CLAMPS_HIGH},
    {"clamp-range", "Codes are not clamped.", .mistake = WRAPS},
    {"scale-rule",
     "The scale is the range times the reciprocal of the steps where it should be their quotient, "
     "or the reverse.",
     .mistake = SWAPS_SCALE_RULE},
    {"scale-steps", "The range is divided into $1 than the format has.", 0, NAMED(miscounts),
     .mistake = MISCOUNTS_STEPS},
    {"scale-floor",
     "A group that is all zeros, or nearly, does not get the format's least scale.",
     0,
     {EACH, NAN_GIVES_0, NAN_GIVES_HIGHEST},
     .mistake = LACKS_FLOOR},
    {"group-range", "A group's range leaves out its $1.", 0, NAMED(skips), .mistake = SKIPS_VALUES},
    {"group-range", "A group's range comes from its largest value, not its largest magnitude.",
     .mistake = TAKES_SIGNED_MAX},
    {"group-range",
     "A group's range is not widened to include 0.",
     0,
     {EACH, CLAMPS_NEITHER_END, CLAMPS_LOW_END},
     .mistake = LEAVES_ZERO_OUT},
    {"group-range", "A group's range is widened to include 0, where the format leaves it as it is.",
     .mistake = TAKES_ZERO_IN},
    {"clamp-range", "The zero point is not clamped to the range of the codes.", 0, EITHER,
     .mistake = LEAVES_ZERO_UNCLAMPED},
    {"rounding-steps",
     "The quantizer works in f32, where the format rounds each step to the scales' type.", 0,
     EITHER, .mistake = WORKS_IN_F32},
    {"group-range", "A symmetric group with no negative weight gets a range below 0 too.",
     .mistake = MIRRORS_RANGE},
    {"group-range", "The parameter sym is ignored.", .mistake = SWAPS_SYMMETRY},
    {"stored-scale",
     "Codes come from the stored scale or zero point where they should come from the f32 one, or "
     "the reverse.",
     0,
     {EACH, USES_BOTH_UNROUNDED, USES_SCALE_THROUGHOUT},
     .mistake = SWAPS_SCALE_ROUNDING},
    {"output-truncated", "The scale is truncated to its type, not rounded to nearest.",
     .mistake = TRUNCATES_SCALE},
    {"zero-rounded", "Zero points are rounded to integers.", .mistake = ROUNDS_ZERO_WHOLE},
    {"zero-off-by-one", "Every zero point is one $1.", 0, NAMED(directions), EITHER,
     .mistake = MOVES_ZERO},
    {"flush-to-zero", "Subnormal weights are taken for 0.", .mistake = FLUSHES},
    {"code-order",
     "Codes are packed $1 at a time $2.",
     0,
     {EACH, 2, 32},
     NAMED(field_order_names),
     .mistake = REORDERS},
    {"code-sign",
     "The top bit of each code is inverted: two's complement is mistaken for an offset, or the "
     "reverse.",
     .mistake = FLIPS_TOP_BIT},
    {"padding-code", "A row's padding gets the code 0, not the code of the value 0.",
     .mistake = PADS_WITH_0},
    {0},
};

const hypothesis_table quantizer_hypotheses = {FITS_GROUPS, table, predict};
