/* Mistakes of precision and range. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

const char *const detours[DETOUR_COUNT] = {
    [ROUNDED_TO_BF16] = "rounded to bf16",     [ROUNDED_TO_F16] = "rounded to f16",
    [ROUNDED_TO_TF32] = "rounded to TF32",     [TRUNCATED_TO_BF16] = "truncated to bf16",
    [TRUNCATED_TO_F16] = "truncated to f16",   [TRUNCATED_TO_TF32] = "truncated to TF32",
    [ROUNDED_AWAY_TO_TF32] = "rounded to TF32"};

double detoured(int detour, double value) {
    /* TF32 lacks the low 13 bits of an f32. */
    const uint32_t step = 1 << 13;
    uint32_t bits = f32_bits((float)value);
    if (isnan(value)) {
        return value;
    }
    switch (detour) {
    case ROUNDED_TO_BF16:
        return round_double(QC_BF16, value);
    case ROUNDED_TO_F16:
        return round_double(QC_F16, value);
    case TRUNCATED_TO_BF16:
        return truncate_to(QC_BF16, value);
    case TRUNCATED_TO_F16:
        return truncate_to(QC_F16, value);
    case ROUNDED_TO_TF32:
        bits += step / 2 - 1 + bits / step % 2;
        break;
    case ROUNDED_AWAY_TO_TF32:
        bits += step / 2;
        break;
    default:
        break;
    }
    return f32_from_bits(bits - bits % step);
}

/* The values that a hypothesis can pass through a function. */
typedef enum passed_value {
    PASSES_X,
    PASSES_SCALE,
    PASSES_WEIGHT,
    PASSES_OPERANDS,
    PASSES_X_AND_SCALE,
    PASSES_ZERO,
    PASSES_PARAMETERS,
    PASSES_TABLE,
    PASSES_NORM,
    PASSES_BIAS,
    PASSES_RESULT
} passed_value;

static const char *const passed_values[] = {[PASSES_X] = "Each x",
                                            [PASSES_SCALE] = "Each scale",
                                            [PASSES_WEIGHT] = "Each weight",
                                            [PASSES_OPERANDS] = "Each x and each weight",
                                            [PASSES_X_AND_SCALE] = "Each x and each scale",
                                            [PASSES_ZERO] = "Each zero point",
                                            [PASSES_PARAMETERS] = "Each scale and zero point",
                                            [PASSES_TABLE] = "Each table entry",
                                            [PASSES_NORM] = "Each token's norm",
                                            [PASSES_BIAS] = "The bias",
                                            [PASSES_RESULT] = "The result"};

typedef double conversion(int way, double value);

static void pass_term(const call_model *s, const candidate *tried, conversion *pass, term *t) {
    passed_value what = tried->first;
    int way = tried->second;
    if (what == PASSES_X || what == PASSES_OPERANDS || what == PASSES_X_AND_SCALE ||
        (what == PASSES_TABLE && model_has(s, HAS_TWO_TABLES))) {
        t->x = pass(way, t->x);
    }
    if (what == PASSES_SCALE || what == PASSES_X_AND_SCALE || what == PASSES_PARAMETERS) {
        t->scale = pass(way, t->scale);
    }
    if (what == PASSES_ZERO || what == PASSES_PARAMETERS) {
        t->zero = pass(way, t->zero);
    }
    if (what == PASSES_TABLE && model_has(s, HAS_TABLE)) {
        t->level = pass(way, term_level(s, t));
        t->has_level = true;
    }
    if ((what == PASSES_WEIGHT || what == PASSES_OPERANDS) && model_has(s, SUMS)) {
        t->weight = pass(way, term_weight(s, tried, t));
        t->has_weight = true;
    }
}

static void pass_epilogue(const call_model *s, const candidate *tried, conversion *pass,
                          epilogue *e) {
    passed_value what = tried->first;
    int way = tried->second;
    e->row_scale = what == PASSES_SCALE ? pass(way, e->row_scale) : e->row_scale;
    e->token_norm = what == PASSES_NORM ? pass(way, e->token_norm) : e->token_norm;
    e->bias = what == PASSES_BIAS ? pass(way, e->bias) : e->bias;
    if (what == PASSES_RESULT) {
        e->value = pass(way, epilogue_value(s, tried, e));
        e->has_value = true;
    }
}

/* The two functions of a hypothesis that passes one of the passed_values through `pass`. */
#define PASSING(name, pass)                                                                        \
    static void name##_term(const call_model *s, const candidate *tried, term *t) {                \
        pass_term(s, tried, pass, t);                                                              \
    }                                                                                              \
    static void name##_epilogue(const call_model *s, const candidate *tried, epilogue *e) {        \
        pass_epilogue(s, tried, pass, e);                                                          \
    }

PASSING(detour, detoured)

static const char *const flushed_types[] = {[false] = "f16", [true] = "f32"};

static double flushed(int in_f32, double value) {
    return fabs(value) < ldexp(1, min_exponent(in_f32 ? QC_F32 : QC_F16)) ? copysign(0, value)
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
    /* This is far less than a step of f32, so it moves nothing but ties. */
    e->value = value + ldexp(value, -40);
    e->has_value = true;
}

static void lose_zero_sign(const call_model *s, const candidate *tried, epilogue *e) {
    e->value = epilogue_value(s, tried, e) + 0.0;
    e->has_value = true;
}

static void fold_zero(const call_model *s, const candidate *tried, term *t) {
    bool in_f32 = tried->first;
    bool is_fused = tried->second;
    qc_dtype dtype = in_f32 ? QC_F32 : s->weight_dtype;
    double scaled = (term_level(s, t) - s->plain_offset) * t->scale;
    t->weight = (is_fused ? scaled : round_double(dtype, scaled)) -
                round_double(dtype, (t->zero - s->plain_offset) * t->scale);
    t->has_weight = true;
}

static void round_once(const call_model *s, const candidate *tried, term *t) {
    bool rounds_parameters = tried->first;
    qc_dtype dtype = rounds_parameters ? s->weight_dtype : QC_F32;
    t->weight = ((float)t->code - round_double(dtype, t->zero)) * round_double(dtype, t->scale);
    t->has_weight = true;
}

static void invert_scale_twice(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    (void)tried;
    t->scale = 1 / (1 / (float)t->scale);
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
    *how = (summing){(accumulation)tried->hypothesis->mistake, narrow_dtype(tried->first),
                     tried->second};
    if (how->block == 0 && how->way < SUM_UNSCALED) {
        how->block = s->group_size;
    }
}

static void split_narrowly(const call_model *s, const candidate *tried, summing *how) {
    int32_t splits = tried->second;
    sum_narrowly(s, tried, how);
    how->block = ceil_div(s->k, splits);
}

/* Which parts of a split K are rounded. */
typedef enum rounded_parts {
    FIRST_PART,
    LAST_PART,
    ALL_BUT_FIRST_PART,
    ALL_BUT_LAST_PART,
    ROUNDED_PARTS_COUNT
} rounded_parts;

/* A choice of type, of parts, and of whether the parts' length is rounded up or down. */
enum {
    PART_ROUNDINGS = NARROW_TYPE_COUNT * ROUNDED_PARTS_COUNT * 2
};

static void round_some_parts(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t count = tried->first;
    qc_dtype dtype = narrow_dtype(tried->second % NARROW_TYPE_COUNT);
    rounded_parts which = tried->second / NARROW_TYPE_COUNT % ROUNDED_PARTS_COUNT;
    bool rounds_length_down = tried->second / NARROW_TYPE_COUNT / ROUNDED_PARTS_COUNT;
    int64_t length = rounds_length_down ? s->k / count : ceil_div(s->k, count);
    e->sum = 0;
    for (int64_t part = 0; part < count; part++) {
        bool last = part == count - 1;
        const bool is_rounded[] = {[FIRST_PART] = part == 0,
                                   [LAST_PART] = last,
                                   [ALL_BUT_FIRST_PART] = part > 0,
                                   [ALL_BUT_LAST_PART] = !last};
        double sum = partial_sum(s, tried, e, part * length, last ? s->k : (part + 1) * length);
        e->sum += is_rounded[which] ? round_double(dtype, sum) : sum;
    }
}

static void sum_integers_in_f32(const call_model *s, const candidate *tried, summing *how) {
    int64_t block = tried->first;
    (void)s;
    *how = (summing){SUM_RUNNING, QC_F32, block};
}

#define NARROW(way, ...) NAMED(narrow_types), __VA_ARGS__, .summing = sum_narrowly, .mistake = way

static const hypothesis table[] = {
    {"output-truncated", "The result is truncated to the output's type, not rounded to nearest.",
     DECODES, .epilogue = truncate_output},
    {"output-tie-rule", "The result's ties are rounded away from zero, not to even.", DECODES,
     .epilogue = round_ties_away},
    {"detour", "$1 is $2 on the way.", DECODES, NAMED(passed_values), NAMED(detours),
     .general = true, .term = detour_term, .epilogue = detour_epilogue},
    {"flush-to-zero", "$1 is taken for 0 if it is subnormal in $2.", DECODES, NAMED(passed_values),
     NAMED(flushed_types), .term = flush_term, .epilogue = flush_epilogue},
    {"clipping", "A result that overflows becomes the largest finite value, not infinity.", DECODES,
     .epilogue = saturate_output},
    {"clipping",
     "$1 is clipped to $2 in magnitude.",
     DECODES,
     NAMED(passed_values),
     {DOUBLING, 1, 1 << 24},
     .general = true,
     .term = clip_term,
     .epilogue = clip_epilogue},
    {"clipping",
     "$1 is clipped to $2 in magnitude.",
     SUMS,
     {EACH, PASSES_X, PASSES_X, passed_values},
     {EACH, 3, 1023},
     .general = true,
     .term = clip_term},
    {"clipping",
     "$1 is clipped to $2, the largest f16.",
     DECODES,
     NAMED(passed_values),
     {EACH, 65504, 65504},
     .general = true,
     .term = clip_term,
     .epilogue = clip_epilogue},
    {"zero-sign", "A result of -0 comes out as +0.", OUTPUTS_WEIGHTS, .epilogue = lose_zero_sign},
    {"rounding-steps",
     "The weight is computed as code * scale - zero * scale, which rounds differently.",
     OUTPUTS_WEIGHTS | HAS_ZEROS, EITHER, EITHER, .general = true, .term = fold_zero},
    {"rounding-steps",
     "The weight is computed in f32, where the format rounds each step to its type.",
     OUTPUTS_WEIGHTS | HAS_FLOAT_ZEROS, EITHER, .term = round_once},
    {"rounding-steps",
     "The epilogue's factors are multiplied in another order, or fused with the bias.",
     HAS_INTEGER_SUM,
     {EACH, 0, 5},
     .epilogue = reorder_epilogue},
    {"rounding-steps", "The scale is kept as its reciprocal, and inverted again.",
     SUMS | HAS_GROUPS, .general = true, .term = invert_scale_twice},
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
     {EACH, 0, PART_ROUNDINGS - 1},
     .epilogue = round_some_parts},
    {"narrow-accumulator",
     "The integer sum is held in f32, which is inexact past 2^24.",
     HAS_INTEGER_SUM,
     {DOUBLING, 1, 1024},
     .summing = sum_integers_in_f32},
    {"early-overflow",
     "The sum is held in $1 before its scale is applied, where it overflows or loses bits.",
     SUMS | MOVES_CODES, NARROW(SUM_UNSCALED, EITHER), .general = true},
    {"early-overflow", "The sum overflows $1 before its scale brings it down.", SUMS | MOVES_CODES,
     NARROW(SUM_UNSCALED_RANGE, EITHER), .general = true},
    {"int8-saturation",
     "Pairs of products saturate at 16 bits, as in pmaddubsw with one operand moved up by 128.",
     HAS_INTEGER_SUM, .second = EITHER, .summing = sum_narrowly, .mistake = SUM_PAIRS_SATURATE},
    {"int8-saturation", "Sums of $2 products saturate at 16 bits.", HAS_INTEGER_SUM,
     .second = {DOUBLING, 4, 1 << 17}, .summing = sum_narrowly, .mistake = SUM_I16_SATURATES},
    {"int8-wraps", "Sums of up to $2 products wrap round at 16 bits.", HAS_INTEGER_SUM,
     .second = {DOUBLING, 4, 1 << 17}, .summing = sum_narrowly, .mistake = SUM_I16_WRAPS},
    {0},
};

const hypothesis_table precision_hypotheses = {DECODES, table, predict_from_codes};
