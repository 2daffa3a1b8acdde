/* Mistakes of precision and range. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

const char *const detours[7] = {"rounded to bf16",   "rounded to f16",   "rounded to TF32",
                                "truncated to bf16", "truncated to f16", "truncated to TF32",
                                "rounded to TF32"};

double detoured(int detour, double value) {
    uint32_t bits = f32_bits((float)value);
    switch (isnan(value) ? -1 : detour) {
    case 0:
    case 1:
        return round_double(detour ? QC_F16 : QC_BF16, value);
    case 2:
        return f32_from_bits((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
    case 3:
    case 4:
        return truncate_to(detour == 4 ? QC_F16 : QC_BF16, value);
    case 5:
        return f32_from_bits(bits & ~0x1fffu);
    case 6:
        /* CUDA's conversion breaks ties away from zero. */
        return f32_from_bits((bits + 0x1000) & ~0x1fffu);
    default:
        return value;
    }
}

/* The values that a hypothesis can pass through a function, in the order of `carriers`. */
typedef enum carrier {
    CARRIES_X,
    CARRIES_SCALE,
    CARRIES_WEIGHT,
    CARRIES_OPERANDS,
    CARRIES_X_AND_SCALE,
    CARRIES_ZERO,
    CARRIES_PARAMETERS,
    CARRIES_TABLE,
    CARRIES_NORM,
    CARRIES_BIAS,
    CARRIES_RESULT
} carrier;

static const char *const carriers[] = {"Each x",
                                       "Each scale",
                                       "Each weight",
                                       "Each x and each weight",
                                       "Each x and each scale",
                                       "Each zero point",
                                       "Each scale and zero point",
                                       "Each table entry",
                                       "Each token's norm",
                                       "The bias",
                                       "The result"};

typedef double passage(int way, double value);

static void pass_term(const call_model *s, const candidate *tried, passage *pass, term *t) {
    carrier what = (carrier)tried->first;
    if (what == CARRIES_X || what == CARRIES_OPERANDS || what == CARRIES_X_AND_SCALE ||
        (what == CARRIES_TABLE && model_has(s, HAS_TWO_TABLES))) {
        t->x = pass(tried->second, t->x);
    }
    if (what == CARRIES_SCALE || what == CARRIES_X_AND_SCALE || what == CARRIES_PARAMETERS) {
        t->scale = pass(tried->second, t->scale);
    }
    if (what == CARRIES_ZERO || what == CARRIES_PARAMETERS) {
        t->zero = pass(tried->second, t->zero);
    }
    if (what == CARRIES_TABLE && model_has(s, HAS_TABLE)) {
        t->level = pass(tried->second, term_level(s, t));
        t->has_level = true;
    }
    if ((what == CARRIES_WEIGHT || what == CARRIES_OPERANDS) && model_has(s, SUMS)) {
        t->weight = pass(tried->second, term_weight(s, tried, t));
        t->has_weight = true;
    }
}

static void pass_epilogue(const call_model *s, const candidate *tried, passage *pass, epilogue *e) {
    carrier what = (carrier)tried->first;
    e->row_scale = what == CARRIES_SCALE ? pass(tried->second, e->row_scale) : e->row_scale;
    e->token_norm = what == CARRIES_NORM ? pass(tried->second, e->token_norm) : e->token_norm;
    e->bias = what == CARRIES_BIAS ? pass(tried->second, e->bias) : e->bias;
    if (what == CARRIES_RESULT) {
        e->value = pass(tried->second, epilogue_value(s, tried, e));
        e->has_value = true;
    }
}

/* The two functions of a hypothesis that passes one of the carriers through `pass`. */
#define PASSING(name, pass)                                                                        \
    static void name##_term(const call_model *s, const candidate *tried, term *t) {                \
        pass_term(s, tried, pass, t);                                                              \
    }                                                                                              \
    static void name##_epilogue(const call_model *s, const candidate *tried, epilogue *e) {        \
        pass_epilogue(s, tried, pass, e);                                                          \
    }

PASSING(detour, detoured)

static const char *const flushed_types[] = {"f16", "f32"};

static double flushed(int type, double value) {
    return fabs(value) < ldexp(1, min_exponent(type ? QC_F32 : QC_F16)) ? copysign(0, value)
                                                                        : value;
}
PASSING(flush, flushed)

static double clipped(int limit, double value) {
    return fabs(value) > limit ? copysign(limit, value) : value;
}
PASSING(clip, clipped)

static void saturate_output(const call_model *s, const candidate *tried, epilogue *e) {
    double value = epilogue_value(s, tried, e);
    double limit = largest_float(e->dtype);
    e->value = fabs(value) > limit ? copysign(limit, value) : value;
    e->has_value = true;
}

static void truncate_output(const call_model *s, const candidate *tried, epilogue *e) {
    e->value = truncate_to(e->dtype, epilogue_value(s, tried, e));
    e->has_value = true;
}

static void round_ties_away(const call_model *s, const candidate *tried, epilogue *e) {
    double value = epilogue_value(s, tried, e);
    e->value = value + ldexp(value, -40);
    e->has_value = true;
}

static void lose_zero_sign(const call_model *s, const candidate *tried, epilogue *e) {
    e->value = epilogue_value(s, tried, e) + 0.0;
    e->has_value = true;
}

static void fold_zero(const call_model *s, const candidate *tried, term *t) {
    qc_dtype dtype = tried->first < 2 ? s->weight_dtype : QC_F32;
    double scaled = term_level(s, t) * t->scale;
    t->weight = (tried->first % 2 ? round_double(dtype, scaled) : scaled) -
                round_double(dtype, t->zero * t->scale);
    t->has_weight = true;
}

static void round_once(const call_model *s, const candidate *tried, term *t) {
    qc_dtype dtype = tried->first ? s->weight_dtype : QC_F32;
    t->weight = ((float)t->code - round_double(dtype, t->zero)) * round_double(dtype, t->scale);
    t->has_weight = true;
}

static void reorder_epilogue(const call_model *s, const candidate *tried, epilogue *e) {
    (void)s;
    float sum = (float)e->sum;
    float norm = (float)e->token_norm;
    float row = (float)e->row_scale;
    float tables = (float)e->table_scale;
    float bias = (float)e->bias;
    const float values[] = {
        fmaf(sum * norm * row, tables, bias), sum * (norm * row * tables) + bias,
        fmaf(sum, norm * row * tables, bias), sum * (norm * (row * tables)) + bias,
        sum * norm * (row * tables) + bias,   sum * tables * norm * row + bias};
    e->value = values[tried->first];
    e->has_value = true;
}

/* The hypothesis's `mistake` is the way. */
static void sum_narrowly(const call_model *s, const candidate *tried, summing *how) {
    *how = (summing){(accumulation)tried->hypothesis->mistake, tried->first ? QC_BF16 : QC_F16,
                     tried->second};
    if (how->block == 0 && how->way < SUM_UNSCALED) {
        how->block = s->group_size;
    }
}

static void split_narrowly(const call_model *s, const candidate *tried, summing *how) {
    sum_narrowly(s, tried, how);
    how->block = ceil_div(s->k, tried->second);
}

/* The first parameter is the number of parts. The second picks the type, the parts that are rounded
 * to it, and whether the parts' length is rounded up or down. */
static void round_some_parts(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t length = tried->second / 8 ? s->k / tried->first : ceil_div(s->k, tried->first);
    e->sum = 0;
    for (int64_t part = 0; part < tried->first; part++) {
        bool last = part == tried->first - 1;
        const bool rounded[] = {part == 0, last, part > 0, !last};
        double sum = partial_sum(s, tried, e, part * length, last ? s->k : (part + 1) * length);
        e->sum += rounded[tried->second / 2 % 4]
                      ? round_double(tried->second % 2 ? QC_BF16 : QC_F16, sum)
                      : sum;
    }
}

static void sum_integers_in_f32(const call_model *s, const candidate *tried, summing *how) {
    (void)s;
    *how = (summing){SUM_RUNNING, QC_F32, tried->first};
}

#define NARROW(way, ...) NAMED(narrow_types), __VA_ARGS__, .summing = sum_narrowly, .mistake = way

static const hypothesis table[] = {
    {"output-truncated", "The result is truncated to the output's type, not rounded to nearest.",
     DECODES, .epilogue = truncate_output},
    {"output-tie-rule", "The result's ties are rounded away from zero, not to even.", DECODES,
     .epilogue = round_ties_away},
    {"detour", "$1 is $2 on the way.", DECODES, NAMED(carriers), NAMED(detours), .general = true,
     .term = detour_term, .epilogue = detour_epilogue},
    {"flush-to-zero", "$1 is taken for 0 if it is subnormal in $2.", DECODES, NAMED(carriers),
     NAMED(flushed_types), .term = flush_term, .epilogue = flush_epilogue},
    {"clipping", "A result that overflows becomes the largest finite value, not infinity.", DECODES,
     .epilogue = saturate_output},
    {"clipping",
     "$1 is clipped to $2 in magnitude.",
     DECODES,
     NAMED(carriers),
     {DOUBLING, 1, 1 << 24},
     .general = true,
     .term = clip_term,
     .epilogue = clip_epilogue},
    {"clipping",
     "$1 is clipped to $2 in magnitude.",
     SUMS,
     {EACH, CARRIES_X, CARRIES_X, carriers},
     {EACH, 3, 1023},
     .general = true,
     .term = clip_term},
    {"clipping",
     "$1 is clipped to $2, the largest f16.",
     DECODES,
     NAMED(carriers),
     {EACH, 65504, 65504},
     .general = true,
     .term = clip_term,
     .epilogue = clip_epilogue},
    {"zero-sign", "A result of -0 comes out as +0.", OUTPUTS_WEIGHTS, .epilogue = lose_zero_sign},
    {"rounding-steps",
     "The weight is computed as code * scale - zero * scale, which rounds differently.",
     OUTPUTS_WEIGHTS | HAS_ZEROS,
     {EACH, 0, 3},
     .general = true,
     .term = fold_zero},
    {"rounding-steps",
     "The weight is computed in f32, where the format rounds each step to its type.",
     OUTPUTS_WEIGHTS | HAS_FLAT_GROUPS,
     {EACH, 0, 1},
     .term = round_once},
    {"rounding-steps",
     "The epilogue's factors are multiplied in another order, or fused with the bias.",
     HAS_INTEGER_SUM,
     {EACH, 0, 5},
     .epilogue = reorder_epilogue},
    {"narrow-accumulator", "The running sum is held in $1.", SUMS,
     NARROW(SUM_RUNNING, {EACH, 1, 1})},
    {"narrow-accumulator", "The running sum is rounded to $1 after each $2 terms.", SUMS,
     NARROW(SUM_RUNNING, {DOUBLING, 2, 128})},
    {"narrow-accumulator", "The running sum is rounded to $1 after each group.", SUMS | HAS_GROUPS,
     NARROW(SUM_RUNNING, {EACH})},
    {"narrow-accumulator", "The products and the running sum are held in $1.", SUMS,
     NARROW(SUM_ROUNDED_BLOCKS, {EACH, 1, 1})},
    {"narrow-accumulator", "Sums of $2 terms are rounded to $1, and added in it.", SUMS,
     NARROW(SUM_ROUNDED_BLOCKS, {DOUBLING, 2, 1024})},
    {"narrow-accumulator", "Each group's sum is rounded to $1, and added in it.", SUMS | HAS_GROUPS,
     NARROW(SUM_ROUNDED_BLOCKS, {EACH})},
    {"narrow-accumulator", "Each product is rounded to $1.", SUMS,
     NARROW(SUM_BLOCKS_ONLY, {EACH, 1, 1})},
    {"narrow-accumulator", "Sums of $2 terms are rounded to $1.", SUMS,
     NARROW(SUM_BLOCKS_ONLY, {DOUBLING, 2, 1024})},
    {"narrow-accumulator", "Each group's sum is rounded to $1.", SUMS | HAS_GROUPS,
     NARROW(SUM_BLOCKS_ONLY, {EACH})},
    {"narrow-accumulator", "Each $2 terms are summed in $1.", SUMS,
     NARROW(SUM_WITHIN_BLOCKS, {DOUBLING, 2, 1024})},
    {"narrow-accumulator", "Each group is summed in $1.", SUMS | HAS_GROUPS,
     NARROW(SUM_WITHIN_BLOCKS, {EACH})},
    {"narrow-accumulator", "The terms go in turn to $2 sums, each held in $1.", SUMS,
     NARROW(SUM_IN_LANES, {DOUBLING, 2, 128})},
    {"narrow-accumulator",
     "K is split $2 ways, and the parts are added in $1.",
     SUMS,
     NAMED(narrow_types),
     {EACH, 2, 16},
     .summing = split_narrowly,
     .mistake = SUM_ROUNDED_BLOCKS},
    {"narrow-accumulator",
     "K is split $2 ways, and each part is rounded to $1.",
     SUMS,
     NAMED(narrow_types),
     {EACH, 2, 16},
     .summing = split_narrowly,
     .mistake = SUM_BLOCKS_ONLY},
    {"narrow-accumulator",
     "K is split $1 ways, and some parts are rounded to 16 bits.",
     SUMS,
     {EACH, 2, 8},
     {EACH, 0, 15},
     .epilogue = round_some_parts},
    {"narrow-accumulator",
     "The integer sum is held in f32, which is inexact past 2^24.",
     HAS_INTEGER_SUM,
     {DOUBLING, 1, 1024},
     .summing = sum_integers_in_f32},
    {"early-overflow",
     "The sum is held in $1 before its scale is applied, where it overflows or loses bits.",
     SUMS | MOVES_CODES, NARROW(SUM_UNSCALED, {EACH, 0, 1}), .general = true},
    {"early-overflow", "The sum overflows $1 before its scale brings it down.", SUMS | MOVES_CODES,
     NARROW(SUM_UNSCALED_RANGE, {EACH, 0, 1}), .general = true},
    {"int8-saturation",
     "Pairs of products saturate at 16 bits, as in pmaddubsw with one operand moved up by 128.",
     HAS_INTEGER_SUM, .second = {EACH, 0, 1}, .summing = sum_narrowly,
     .mistake = SUM_PAIRS_SATURATE},
    {"int8-saturation", "Sums of $2 products saturate at 16 bits.", HAS_INTEGER_SUM,
     .second = {DOUBLING, 4, 1 << 17}, .summing = sum_narrowly, .mistake = SUM_I16_SATURATES},
    {"int8-wraps", "Sums of up to $2 products wrap round at 16 bits.", HAS_INTEGER_SUM,
     .second = {DOUBLING, 4, 1 << 17}, .summing = sum_narrowly, .mistake = SUM_I16_WRAPS},
    {0},
};

const hypothesis_table precision_hypotheses = {DECODES, table, predict_from_codes};
