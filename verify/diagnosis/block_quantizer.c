#include "verify/diagnosis/block_quantizer.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

/* From this significand up, rounding a maximum to two bits reaches the next power of two. */
#define CARRYING_SIGNIFICAND 1.75f
#define LEAST_E4M3 0x1p-9f
/* The largest value of the E4M3 types that have no code for 448. */
#define LARGEST_NARROW_E4M3 240.0f

const float other_divisors[OTHER_DIVISOR_COUNT] = {
    1, 4, 6, 7, 7.5f, 8, 12, 15, 16, 31, 32, 126, 127, 127.5f, 128, 240, 255, 256, 448};
const float small_numbers[SMALL_NUMBER_COUNT] = {
    0, 1, 1e-4f, 1e-5f, 1e-6f, 1e-7f, 1e-8f, 1e-10f, 1e-12f, 0x1p-6f, 0.125f, 0x1p-23f, 0x1p-9f};

const block_mistake no_block_mistake = {BLOCK_SOUND, .serial = UINT64_MAX};

typedef struct block_quantizer {
    const block_recipe *recipe;
    block_mistake mistake;
} block_quantizer;

static bool makes(const block_quantizer *q, block_mistake_kind kind) {
    return q->mistake.kind == kind;
}

/* The mistake's first parameter if it is of this kind, and otherwise -1. */
static int32_t way_of(const block_quantizer *q, block_mistake_kind kind) {
    return makes(q, kind) ? q->mistake.first : -1;
}

static float value_at(const block_quantizer *q, int64_t row, int64_t column) {
    float value = tensor_float(&q->recipe->values, row * q->recipe->columns + column);
    return makes(q, BLOCK_NARROWS_VALUES) ? (float)detoured(q->mistake.first, value) : value;
}

static int64_t blocks_in_row(const block_recipe *r) {
    return ceil_div(r->columns, r->block_columns);
}

int64_t block_index(const block_recipe *recipe, int64_t row, int64_t column) {
    return row / recipe->block_rows * blocks_in_row(recipe) + column / recipe->block_columns;
}

/* The extremes */

typedef struct block_area {
    int64_t row, column, rows, columns;
} block_area;

static block_area area_of(const block_quantizer *q, int64_t index) {
    const block_recipe *r = q->recipe;
    int64_t rows = r->block_rows;
    int64_t columns = r->block_columns;
    int64_t row = index / blocks_in_row(r) * rows;
    int64_t column = index % blocks_in_row(r) * columns;
    if (makes(q, BLOCK_SHARES_ALONG_ROW)) {
        columns *= q->mistake.first;
    } else if (makes(q, BLOCK_SHARES_ACROSS_ROWS)) {
        rows *= q->mistake.first;
        columns = q->mistake.second ? r->columns : columns;
    }
    if (makes(q, BLOCK_READS_OTHER_ROW)) {
        row = slipped(q->mistake.first, row / rows, ceil_div(r->rows, rows)) * rows;
    } else if (makes(q, BLOCK_READS_OTHER_BLOCK)) {
        column = slipped(q->mistake.first, column / columns, blocks_in_row(r)) * columns;
    }
    row -= row % rows;
    column -= column % columns;
    return (block_area){row, column, min_i64(rows, r->rows - row),
                        min_i64(columns, r->columns - column)};
}

static bool is_skipped(const block_quantizer *q, int64_t place, int64_t length) {
    int64_t count = q->mistake.second;
    switch (q->mistake.kind) {
    case BLOCK_SKIPS_ENDS: {
        /* A kernel that read nothing of any block would be making another mistake. */
        bool leaves_some = count == 1 || count < q->recipe->block_columns;
        const bool skipped[] = {[SKIPS_THE_LAST] = leaves_some && place >= length - count,
                                [SKIPS_THE_FIRST] = leaves_some && place < count,
                                [SKIPS_ALL_AFTER] = place >= count,
                                [SKIPS_THE_REMAINDER] = place >= length - length % count};
        return skipped[q->mistake.first];
    }
    case BLOCK_SKIPS_LANE:
        return place % q->mistake.first == q->mistake.second;
    case BLOCK_SKIPS_BY_BIT:
        return (place >> q->mistake.first & 1) == q->mistake.second;
    default:
        return false;
    }
}

typedef struct extremes {
    float low, high;
    float peak; /* the first value of the largest magnitude */
} extremes;

static extremes extremes_of(const block_quantizer *q, block_area area) {
    extremes e = {INFINITY, -INFINITY, 0};
    int64_t rows = makes(q, BLOCK_SKIPS_ROWS) ? min_i64(area.rows, q->mistake.first) : area.rows;
    for (int64_t row = area.row; row < area.row + rows; row++) {
        for (int64_t place = 0; place < area.columns; place++) {
            float value = value_at(q, row, area.column + place);
            if (!is_skipped(q, place, area.columns)) {
                e.low = value < e.low ? value : e.low;
                e.high = value > e.high ? value : e.high;
                e.peak = fabsf(value) > fabsf(e.peak) ? value : e.peak;
            }
        }
    }
    return e.low > e.high ? (extremes){0} : e;
}

static float magnitude_of(const block_quantizer *q, extremes e) {
    const float mistaken[] = {[TAKES_GREATEST_OR_0] = fmaxf(e.high, 0),
                              [TAKES_GREATEST] = e.high,
                              [TAKES_ABS_OF_GREATEST] = fabsf(e.high),
                              [TAKES_ABS_OF_LEAST] = fabsf(e.low)};
    return makes(q, BLOCK_LACKS_ABS) ? mistaken[q->mistake.first] : fabsf(e.peak);
}

/* What the block's levels have to span. Its low end goes to `low`, if that is not implied. */
static float width_of(const block_quantizer *q, extremes e, float *low) {
    block_span span = q->recipe->span;
    if (span == SPAN_MAGNITUDE) {
        return magnitude_of(q, e);
    }
    if (span == SPAN_SIGNED_PEAK) {
        if (makes(q, BLOCK_LOSES_PEAK_SIGN)) {
            return q->mistake.first ? fabsf(e.peak) : -fabsf(e.peak);
        }
        return makes(q, BLOCK_LACKS_ABS) ? -magnitude_of(q, e) : -e.peak;
    }
    bool takes_zero_in = (span == SPAN_WITH_ZERO_POINT) != makes(q, BLOCK_MISPLACES_ZERO);
    *low = takes_zero_in ? fminf(e.low, 0) : e.low;
    return (takes_zero_in ? fmaxf(e.high, 0) : e.high) - *low;
}

/* The scale */

static float divisor_of(const block_quantizer *q) {
    return makes(q, BLOCK_HAS_OTHER_DIVISOR) ? other_divisors[q->mistake.first]
                                             : q->recipe->divisor;
}

static float power_of_two(exponent_rule rule, float width, float divisor, int32_t least) {
    if (!(width > 0 && isfinite(width))) {
        return ldexpf(1, least);
    }
    float significand = ldexpf(width, -ilogbf(width));
    float top = ldexpf(divisor, -ilogbf(divisor));
    const int steps[EXPONENT_RULE_COUNT] = {[EXPONENT_UP] = significand > top,
                                            [EXPONENT_EVEN] = significand >= CARRYING_SIGNIFICAND,
                                            [EXPONENT_NEAREST] =
                                                (int)rint(log2((double)significand / top)),
                                            [EXPONENT_DOWN] = -(significand < top),
                                            [EXPONENT_CEILING] = significand > 1};
    return ldexpf(1, (int)max_i64(ilogbf(width) - ilogbf(divisor) + steps[rule], least));
}

static float tensor_scale_of(const block_quantizer *q, block_memo *memo) {
    const block_recipe *r = q->recipe;
    int32_t use = way_of(q, BLOCK_MISUSES_TENSOR_SCALE);
    if (!r->has_tensor_scale || use == TENSOR_SCALE_IS_ONE) {
        return 1;
    }
    if (r->given_scale != 0 && !makes(q, BLOCK_IGNORES_GIVEN_SCALE)) {
        return r->given_scale;
    }
    if (!memo->knows_largest) {
        block_quantizer sound = {r};
        memo->largest = fabsf(extremes_of(&sound, (block_area){0, 0, r->rows, r->columns}).peak);
        memo->knows_largest = true;
    }
    float levels = use == TENSOR_SCALE_LACKS_LEVELS ? 1 : divisor_of(q);
    return memo->largest == 0 ? 1 : memo->largest / (levels * E4M3_LARGEST);
}

/* Before it is rounded to its type. */
static float wide_scale(const block_quantizer *q, float width, float tensor_scale) {
    const block_recipe *r = q->recipe;
    float divisor = divisor_of(q);
    if (makes(q, BLOCK_FLOORS_MAXIMUM)) {
        float small = small_numbers[q->mistake.first];
        width = q->mistake.second ? width + small : fmaxf(width, small);
    }
    if (r->scale_dtype == QC_E8M0 || makes(q, BLOCK_TAKES_POWER_OF_TWO)) {
        bool has_other_rule =
            makes(q, BLOCK_HAS_OTHER_EXPONENT_RULE) || makes(q, BLOCK_TAKES_POWER_OF_TWO);
        exponent_rule rule = has_other_rule ? (exponent_rule)q->mistake.first : r->exponent_rule;
        int32_t least = r->least_exponent ? r->least_exponent : -E8M0_BIAS;
        return copysignf(power_of_two(rule, fabsf(width) / tensor_scale, divisor, least),
                         r->scale_dtype == QC_E8M0 ? 1 : width);
    }
    if (r->has_tensor_scale &&
        way_of(q, BLOCK_MISUSES_TENSOR_SCALE) != TENSOR_SCALE_NOT_IN_SCALES) {
        divisor *= tensor_scale;
    }
    if (makes(q, BLOCK_INVERTS_DIVISOR)) {
        return q->mistake.first ? 1 / (divisor / width) : width * (1 / divisor);
    }
    return width / divisor;
}

static float stored_scale(const block_quantizer *q, float scale) {
    qc_dtype dtype = q->recipe->scale_dtype;
    int32_t rounds_up = way_of(q, BLOCK_MISROUNDS_SCALE);
    if (makes(q, BLOCK_FLOORS_SCALE)) {
        scale = fmaxf(scale, small_numbers[q->mistake.first]);
    }
    if (dtype == QC_E4M3) {
        level_rounding mistaken = rounds_up ? ROUND_UP : ROUND_DOWN;
        float least = makes(q, BLOCK_FLOORS_SCALE) ? 0 : LEAST_E4M3;
        return round_e4m3(fminf(fmaxf(scale, least), E4M3_LARGEST),
                          rounds_up < 0 ? ROUND_TIES_EVEN : mistaken);
    }
    if (dtype == QC_E8M0) {
        return scale;
    }
    return rounds_up == false ? (float)truncate_to(dtype, scale) : round_float(dtype, scale);
}

static bool narrows(int detour, qc_dtype dtype) {
    return dtype != QC_F16 || detour == ROUNDED_TO_BF16 || detour == TRUNCATED_TO_BF16;
}

static bool takes_given_scale(const block_quantizer *q) {
    return q->recipe->given_scale != 0 && !q->recipe->has_tensor_scale &&
           !makes(q, BLOCK_IGNORES_GIVEN_SCALE);
}

static void choose_scale(const block_quantizer *q, float width, block_fit *fit) {
    const block_recipe *r = q->recipe;
    bool is_given = takes_given_scale(q);
    float wide = is_given ? r->given_scale : wide_scale(q, width, fit->tensor_scale);
    fit->scale = is_given ? wide : stored_scale(q, wide);
    bool stays_wide = r->rounds_scale_last != makes(q, BLOCK_SWAPS_SCALE_ROUNDING);
    fit->step = stays_wide ? wide : fit->scale;
    bool codes_follow = q->mistake.second;
    if (makes(q, BLOCK_NARROWS_SCALE) && narrows(q->mistake.first, r->scale_dtype)) {
        fit->scale = (float)detoured(q->mistake.first, fit->scale);
        fit->step = codes_follow ? fit->scale : fit->step;
    } else if (makes(q, BLOCK_MOVES_EXPONENT) && r->scale_dtype == QC_E8M0) {
        fit->scale = fmaxf(ldexpf(wide, q->mistake.first), ldexpf(1, r->least_exponent));
        fit->step = codes_follow ? fit->scale : fit->step;
    } else if (makes(q, BLOCK_MIXES_DIVISORS) && is_float_dtype(r->scale_dtype)) {
        fit->scale = stored_scale(q, width / other_divisors[q->mistake.first]);
    } else if (makes(q, BLOCK_INVERTS_SCALE) && !r->has_tensor_scale) {
        fit->scale = q->mistake.first ? divisor_of(q) / width : 1 / fit->scale;
    }
    if (way_of(q, BLOCK_MISUSES_TENSOR_SCALE) != TENSOR_SCALE_NOT_IN_CODES) {
        fit->step *= fit->tensor_scale;
    }
}

static void choose_zero_point(const block_quantizer *q, float low, block_fit *fit) {
    const block_recipe *r = q->recipe;
    bool rounds_otherwise = makes(q, BLOCK_MISROUNDS_ZERO_POINT) ||
                            (makes(q, BLOCK_ROUNDS_OTHERWISE) && q->mistake.second);
    level_rounding rule = rounds_otherwise ? (level_rounding)q->mistake.first : r->rounding;
    float zero = fit->step == 0 ? 0 : round_whole(-low / fit->step, rule, 0);
    fit->zero = takes_given_scale(q) ? r->given_zero : fminf(fmaxf(zero, r->lowest), r->highest);
    fit->zero += makes(q, BLOCK_MISCOUNTS_ZERO_POINT) ? (float)step_in(q->mistake.first) : 0;
}

static block_fit fit_anew(const block_quantizer *q, block_memo *memo, int64_t index) {
    const block_recipe *r = q->recipe;
    float low = 0;
    float width = takes_given_scale(q) ? r->given_scale * r->divisor
                                       : width_of(q, extremes_of(q, area_of(q, index)), &low);
    block_fit fit = {.tensor_scale = tensor_scale_of(q, memo), .is_empty = width == 0};
    choose_scale(q, width, &fit);
    if (fit.is_empty && makes(q, BLOCK_MISHANDLES_ZEROS)) {
        fit.scale = small_numbers[q->mistake.first];
    }
    if (r->span == SPAN_FROM_MINIMUM) {
        fit.min = round_float(r->scale_dtype, low);
        fit.origin = makes(q, BLOCK_SWAPS_SCALE_ROUNDING) && q->mistake.first ? fit.min : low;
    } else if (r->span == SPAN_WITH_ZERO_POINT) {
        choose_zero_point(q, low, &fit);
    }
    if (r->has_tensor_scale && way_of(q, BLOCK_MISUSES_TENSOR_SCALE) == TENSOR_SCALE_INVERTED) {
        bool inverts_result = q->mistake.second || r->given_scale != 0;
        fit.tensor_scale =
            inverts_result ? 1 / fit.tensor_scale : r->divisor * E4M3_LARGEST / memo->largest;
    }
    return fit;
}

block_fit fit_block(const block_recipe *recipe, block_memo *memo, const block_mistake *mistake,
                    int64_t index) {
    if (mistake->kind == BLOCK_SHARES_ALONG_ROW || mistake->kind == BLOCK_SHARES_ACROSS_ROWS) {
        block_area area = area_of(&(block_quantizer){recipe, *mistake}, index);
        index = block_index(recipe, area.row, area.column);
    }
    /* The sound fit and a mistaken one are asked for in turn, so they do not share a slot. */
    size_t slot = (size_t)(2 * index + (mistake->kind == BLOCK_SOUND)) % REMEMBERED_BLOCKS;
    if (memo->blocks[slot].serial != mistake->serial || memo->blocks[slot].index != index) {
        memo->blocks[slot].fit = fit_anew(&(block_quantizer){recipe, *mistake}, memo, index);
        memo->blocks[slot].serial = mistake->serial;
        memo->blocks[slot].index = index;
    }
    return memo->blocks[slot].fit;
}

/* The codes */

static float quotient_of(const block_quantizer *q, const block_fit *fit, float value) {
    const block_recipe *r = q->recipe;
    float moved = value - fit->origin;
    if (fit->step == 0 || (r->multiplies && isinf(1 / fit->step))) {
        return 0;
    }
    if (makes(q, BLOCK_FUSES) && r->levels == LEVELS_WHOLE && r->rounding == ROUND_TIES_UP) {
        float added = (float)r->code_offset + 0.5f;
        return floorf(fmaf(moved, 1 / fit->step, added)) - (float)r->code_offset;
    }
    bool multiplies = r->multiplies != makes(q, BLOCK_SWAPS_RECIPROCAL);
    float quotient = multiplies ? moved * (1 / fit->step) : moved / fit->step;
    quotient *= 1 + (float)q->mistake.nudge * F32_ROUNDINGS;
    return makes(q, BLOCK_NARROWS_QUOTIENT) ? (float)detoured(q->mistake.first, quotient)
                                            : quotient;
}

static float overflowed(const block_quantizer *q, float level) {
    const block_recipe *r = q->recipe;
    float period = r->highest - r->lowest + 1;
    if (makes(q, BLOCK_LACKS_CLAMP) && q->mistake.first != OVERFLOW_WRAPS) {
        return q->mistake.first == OVERFLOW_GIVES_0 ? 0 : r->lowest;
    }
    if (r->levels == LEVELS_E4M3) {
        return copysignf(NAN, level);
    }
    return level - period * floorf((level - r->lowest) / period);
}

static float clamped(const block_quantizer *q, float level) {
    const block_recipe *r = q->recipe;
    float low = r->lowest;
    float high = r->highest;
    if ((makes(q, BLOCK_LACKS_CLAMP) || q->mistake.wraps) && (level < low || level > high)) {
        return overflowed(q, level);
    }
    if (makes(q, BLOCK_CLAMPS_NARROWLY) && r->levels == LEVELS_E4M3) {
        high = LARGEST_NARROW_E4M3;
        low = -high;
    } else if (makes(q, BLOCK_CLAMPS_NARROWLY) && r->levels == LEVELS_WHOLE) {
        low += (float)q->mistake.first;
        high -= (float)q->mistake.second;
    }
    return fminf(fmaxf(level, low), high);
}

static float least_normal_level(const block_recipe *r) {
    return r->levels == LEVELS_E4M3 ? ldexpf(1, E4M3_MIN_EXPONENT) : r->table[2];
}

float block_level(const block_recipe *recipe, const block_mistake *mistake, const block_fit *fit,
                  int64_t row, int64_t column) {
    const block_quantizer q = {recipe, *mistake};
    if (fit->is_empty && makes(&q, BLOCK_MISHANDLES_ZEROS)) {
        const float levels[] = {[ZEROS_GET_LEVEL_0] = 0,
                                [ZEROS_GET_NAN] = NAN,
                                [ZEROS_GET_LOWEST] = recipe->lowest,
                                [ZEROS_GET_HIGHEST] = recipe->highest};
        return levels[mistake->second];
    }
    float quotient = quotient_of(&q, fit, value_at(&q, row, column));
    bool rounds_otherwise = makes(&q, BLOCK_ROUNDS_OTHERWISE) &&
                            (recipe->levels == LEVELS_WHOLE || mistake->first != ROUND_HALF_ADDED);
    level_rounding rule = rounds_otherwise ? (level_rounding)mistake->first : recipe->rounding;
    if (isnan(quotient)) {
        return quotient;
    }
    if (recipe->levels == LEVELS_WHOLE) {
        return clamped(&q, round_whole(quotient, rule, recipe->code_offset) + fit->zero) -
               fit->zero;
    }
    if (recipe->levels == LEVELS_E4M3 && makes(&q, BLOCK_TAKES_E5M2)) {
        return round_minifloat(quotient, min_exponent(QC_F16), E4M3_FRACTION_BITS - 1, rule);
    }
    float level = recipe->levels == LEVELS_E4M3 ? clamped(&q, round_e4m3(quotient, rule))
                                                : round_to_table(recipe->table, quotient, rule);
    float tested = mistake->first ? quotient : level;
    if (level == 0 ||
        (makes(&q, BLOCK_FLUSHES_CODES) && fabsf(tested) < least_normal_level(recipe))) {
        return copysignf(0, quotient);
    }
    return level;
}

int32_t block_code(const block_recipe *recipe, float level) {
    if (recipe->levels == LEVELS_E4M3) {
        return f32_to_e4m3(level);
    }
    if (recipe->levels == LEVELS_WHOLE) {
        int32_t code = isnan(level) ? 0 : (int32_t)level + recipe->code_offset;
        return code & ((1 << recipe->bits) - 1);
    }
    int32_t equal = 0;
    for (int32_t code = TABLE_LEVELS - 1; code >= 0; code--) {
        equal = recipe->table[code] == level ? code : equal;
    }
    int32_t negative_zero = TABLE_LEVELS / 2;
    bool keeps_sign = level == 0 && signbit(level) && signbit(recipe->table[negative_zero]);
    return keeps_sign ? negative_zero : equal;
}
