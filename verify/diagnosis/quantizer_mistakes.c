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

/* How one format quantizes. */
typedef struct recipe {
    const char *format;
    bool absolute;      /* the range is the largest magnitude, over 7 */
    bool f16_fractions; /* the scale and a fractional zero point are rounded to f16 first */
    float floor;        /* of that magnitude, or of that scale */
    int32_t offset;     /* added to a signed code */
} recipe;

static const recipe recipes[] = {
    {"sym4", .absolute = true, .floor = 1e-9f},
    {"orbit", .absolute = true, .floor = 1e-12f, .offset = 8},
    {"dashq", .f16_fractions = true, .floor = 0x1p-24f},
    {"gptq"},
};

typedef struct model {
    call_model *s;
    const candidate *tried;
    const recipe *recipe;
    int mistake;
} model;

static float rounded(const model *m, bool applies, float value) {
    const float ways[] = {
        roundf(value),       floorf(value + 0.5f), copysignf(ceilf(fabsf(value) - 0.5f), value),
        truncf(value),       floorf(value),        ceilf(value),
        truncf(value + 0.5f)};
    return applies ? ways[m->tried->first] : rintf(value);
}

static const char *const tie_rules[] = {"away from zero", "up", "toward zero"};
static const char *const cuts[] = {
    [3] = "toward zero", "down", "up", "by adding 0.5 and truncating"};

static float weight_at(const model *m, int64_t index) {
    const qc_tensor *weight = &m->s->weights.tensor;
    float value = tensor_float(weight, index);
    return m->mistake == FLUSHES && fabsf(value) < ldexpf(1, min_exponent(weight->dtype)) ? 0
                                                                                          : value;
}

static const char *const skips[] = {"last value", "first value", "second half",
                                    "values after the 32nd", "values after the 64th"};

static void find_range(const model *m, int64_t start, int64_t count, float *low, float *high) {
    const int64_t ends[] = {count - 1, count, count / 2, min_i64(count, 32), min_i64(count, 64)};
    bool skips_some = m->mistake == SKIPS_VALUES;
    *low = *high = m->mistake == LEAVES_ZERO_OUT ? weight_at(m, start) : 0;
    for (int64_t i = skips_some && m->tried->first == 1;
         i < (skips_some ? ends[m->tried->first] : count); i++) {
        *low = fminf(*low, weight_at(m, start + i));
        *high = fmaxf(*high, weight_at(m, start + i));
    }
}

static const char *const miscounts[] = {"one step fewer", "one step more", "half a step more"};

static float scale_over(const model *m, float range, float steps) {
    const float extra[] = {-1, 1, 0.5f};
    bool reciprocal = strcmp(qc_parameter(m->s->call, "scale_rule")->text, "reciprocal") == 0;
    steps += m->mistake == MISCOUNTS_STEPS ? extra[m->tried->first] : 0;
    return reciprocal != (m->mistake == SWAPS_SCALE_RULE) ? range * (1 / steps) : range / steps;
}

static void fit_absolute(const model *m, float low, float high, group_memo *fit) {
    float peak = m->mistake == TAKES_SIGNED_MAX ? high : fmaxf(fabsf(low), fabsf(high));
    fit->divisor =
        scale_over(m, m->mistake == LACKS_FLOOR ? peak : fmaxf(peak, m->recipe->floor), 7);
}

static void fit_fractional(const model *m, float low, float high, group_memo *fit) {
    float scale = scale_over(m, high - low, (float)m->s->top);
    scale = m->mistake == LACKS_FLOOR ? scale : fmaxf(scale, m->recipe->floor);
    bool unrounded = m->mistake == SWAPS_SCALE_ROUNDING;
    float stored = m->mistake == TRUNCATES_SCALE ? (float)truncate_to(QC_F16, scale)
                                                 : round_float(QC_F16, scale);
    fit->divisor = unrounded && m->tried->first != 1 ? scale : stored;
    float zero = (0 - low) / (unrounded && m->tried->first == 2 ? stored : fit->divisor);
    zero = m->mistake == ROUNDS_ZERO_WHOLE ? rintf(zero) : zero;
    fit->zero = unrounded && m->tried->first < 2 ? zero : round_float(QC_F16, zero);
}

static void fit_whole(const model *m, float low, float high, group_memo *fit) {
    bool symmetric = qc_parameter(m->s->call, "sym")->integer != (m->mistake == SWAPS_SYMMETRY);
    if (symmetric) {
        high = m->mistake == TAKES_SIGNED_MAX ? high : fmaxf(-low, high);
        low = low < 0 || m->mistake == MIRRORS_RANGE ? -high : low;
    }
    if (low == high && m->mistake != LACKS_FLOOR) {
        low = -1;
        high = 1;
    }
    fit->divisor = scale_over(m, high - low, (float)m->s->top);
    bool other_rule =
        m->mistake == ROUNDS_ZERO_OTHERWISE || (m->mistake == ROUNDS_OTHERWISE && m->tried->second);
    float zero = m->mistake == MULTIPLIES && m->tried->first ? -low * (1 / fit->divisor)
                                                             : -low / fit->divisor;
    fit->zero = symmetric ? (float)(m->s->top + 1) / 2 : rounded(m, other_rule, zero);
    if (m->mistake == LEAVES_ZERO_OUT && m->tried->first) {
        fit->zero = fminf(fmaxf(fit->zero, 0), m->tried->first == 1 ? (float)m->s->top : INFINITY);
    }
    fit->zero +=
        m->mistake == MOVES_ZERO && m->tried->second ? (float)(2 * m->tried->first - 1) : 0;
}

static const group_memo *fit_group(const model *m, int64_t start, int64_t count) {
    group_memo *fit = &m->s->group;
    if (fit->serial != m->tried->serial || fit->start != start) {
        float low = 0;
        float high = 0;
        *fit = (group_memo){m->tried->serial, start};
        find_range(m, start, count, &low, &high);
        (m->recipe->absolute        ? fit_absolute
         : m->recipe->f16_fractions ? fit_fractional
                                    : fit_whole)(m, low, high, fit);
    }
    return fit;
}

static const group_memo *group_at(const model *m, int64_t n, int64_t k) {
    const call_model *s = m->s;
    int64_t index = n * s->k + k;
    if (m->recipe->f16_fractions) {
        return fit_group(m, index - index % s->group_size, s->group_size);
    }
    int64_t start = k - k % s->group_size;
    return fit_group(m, n * s->k + start, min_i64(s->group_size, s->k - start));
}

static qc_dtype scale_dtype(const model *m) {
    return m->s->call->outputs[1].tensor.dtype;
}

static float unclamped_code(const model *m, const group_memo *fit, float weight) {
    bool fractional = m->recipe->f16_fractions;
    float divisor = m->mistake == SWAPS_SCALE_ROUNDING && !fractional
                        ? round_float(scale_dtype(m), fit->divisor)
                        : fit->divisor;
    float quotient = m->mistake == MULTIPLIES ? weight * (1 / divisor) : weight / divisor;
    if (m->mistake == DIVIDES_IN_F64) {
        double wide = (double)weight / divisor;
        return (float)(fractional ? rint(wide + fit->zero) : rint(wide) + fit->zero);
    }
    if (m->mistake == DIVIDES_NARROWLY) {
        quotient = round_float(m->tried->first ? QC_BF16 : QC_F16, quotient);
    }
    bool other_rule = m->mistake == ROUNDS_OTHERWISE;
    if (m->mistake == ADDS_ZERO_FIRST && fractional) {
        return rintf(quotient) + rintf(fit->zero);
    }
    return fractional || m->mistake == ADDS_ZERO_FIRST
               ? rounded(m, other_rule, quotient + fit->zero)
               : rounded(m, other_rule, quotient) + fit->zero;
}

static int32_t code_at(const model *m, int64_t n, int64_t k) {
    const call_model *s = m->s;
    if (n >= s->n || k < 0 || k >= s->k) {
        return m->mistake == PADS_WITH_0 ? 0 : m->recipe->offset;
    }
    float low = m->recipe->absolute ? -8 : 0;
    float high = low + (float)s->top - (m->mistake == CLAMPS_HIGH ? 1.0f : 0.0f);
    low += m->mistake == CLAMPS_LOW ? (float)m->tried->first : 0;
    float code = unclamped_code(m, group_at(m, n, k), weight_at(m, n * s->k + k));
    float limit = m->mistake == WRAPS ? 1e6f : 0;
    const float from_nan[] = {0, low, high};
    code = isnan(code) ? from_nan[m->mistake == LACKS_FLOOR ? m->tried->first : 0]
                       : fminf(fmaxf(code, low - limit), high + limit);
    return ((int32_t)code + m->recipe->offset) ^
           (m->mistake == FLIPS_TOP_BIT ? (s->top + 1) / 2 : 0);
}

static double predict(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column) {
    model m = {s, tried, recipes, tried->hypothesis->mistake};
    while (m.recipe < &recipes[LENGTH(recipes) - 1] &&
           strcmp(m.recipe->format, s->call->format) != 0) {
        m.recipe++;
    }
    const view *v = &output->actual;
    if (output->output == 0) {
        if (m.mistake == REORDERS && v->codes.bits) {
            reorder_place(&v->codes, tried->second, tried->first, &row, &column);
        }
        return code_at(&m, row, column) & (v->codes.bits ? s->top : 0xff);
    }
    const group_memo *fit = m.recipe->f16_fractions ? group_at(&m, 0, row * s->group_size)
                            : m.recipe->absolute    ? group_at(&m, row, column * s->group_size)
                                                    : group_at(&m, column, row * s->group_size);
    if (output->output == 1) {
        return m.mistake == TRUNCATES_SCALE ? truncate_to(v->tensor.dtype, fit->divisor)
                                            : round_float(v->tensor.dtype, fit->divisor);
    }
    float moved = m.mistake == MOVES_ZERO && !tried->second ? (float)(2 * tried->first - 1) : 0;
    return m.recipe->f16_fractions ? round_float(QC_F16, fit->zero) : fit->zero + moved;
}

static const hypothesis table[] = {
    {"tie-rule",
     "Ties are rounded $1, not to even.",
     0,
     NAMED(tie_rules),
     {EACH, 0, 1},
     .mistake = ROUNDS_OTHERWISE},
    {"tie-rule", "The zero point's ties are rounded $1, not to even.", 0, NAMED(tie_rules),
     .mistake = ROUNDS_ZERO_OTHERWISE},
    {"truncation",
     "Codes are rounded $1, not to nearest.",
     0,
     {EACH, 3, 6, cuts},
     {EACH, 0, 1},
     .general = true,
     .mistake = ROUNDS_OTHERWISE},
    {"truncation",
     "The zero point is rounded $1, not to nearest.",
     0,
     {EACH, 3, 5, cuts},
     .mistake = ROUNDS_ZERO_OTHERWISE},
    {"reciprocal",
     "Weights are multiplied by the scale's reciprocal, not divided by the scale.",
     0,
     {EACH, 0, 1},
     .mistake = MULTIPLIES},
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
     {EACH, 0, 2},
     .mistake = LACKS_FLOOR},
    {"group-range", "A group's range leaves out its $1.", 0, NAMED(skips), .mistake = SKIPS_VALUES},
    {"group-range", "A group's range comes from its largest value, not its largest magnitude.",
     .mistake = TAKES_SIGNED_MAX},
    {"group-range",
     "A group's range is not widened to include 0.",
     0,
     {EACH, 0, 2},
     .mistake = LEAVES_ZERO_OUT},
    {"group-range", "A symmetric group with no negative weight gets a range below 0 too.",
     .mistake = MIRRORS_RANGE},
    {"group-range", "The parameter sym is ignored.", .mistake = SWAPS_SYMMETRY},
    {"stored-scale",
     "Codes come from the stored scale or zero point where they should come from the f32 one, or "
     "the reverse.",
     0,
     {EACH, 0, 3},
     .mistake = SWAPS_SCALE_ROUNDING},
    {"output-truncated", "The scale is truncated to its type, not rounded to nearest.",
     .mistake = TRUNCATES_SCALE},
    {"zero-rounded", "Zero points are rounded to integers.", .mistake = ROUNDS_ZERO_WHOLE},
    {"zero-off-by-one",
     "Every zero point is one $1.",
     0,
     NAMED(directions),
     {EACH, 0, 1},
     .mistake = MOVES_ZERO},
    {"flush-to-zero", "Subnormal weights are taken for 0.", .mistake = FLUSHES},
    {"code-order",
     "Codes are packed $1 at a time $2.",
     0,
     {EACH, 2, 32},
     NAMED(code_order_names),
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
