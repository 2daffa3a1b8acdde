/* The rules on significands. range.c has the rule on exponents. */
#include "verify/probes/scaled/range.h"

int operand_digits(const probe_operands *o) {
    return min_int(o->sum_digits, significand_bits(o->facts.third_dtype));
}

static int product_digits(int a, int b) {
    return a == 1 || b == 1 ? a * b : a + b;
}

static double digit_excess(int digits, int limit) {
    return ldexp(1, digits - limit);
}

static bool has_bias(const case_survey *s) {
    return s->bias.greatest > 0;
}

/* A level that is longer than x's type rounds alike in the table, in W and in the output, provided
 * that every other factor is a power of two and nothing is added to it. */
static bool long_levels_round_once(const probe_operands *o, const case_survey *s) {
    return o->traits.has_long_levels && s->term_count <= 1 && !has_bias(s) &&
           digits_in(s->live_x.bits) == 1 && digits_in(s->scales.bits) == 1 &&
           operand_digits(o) == significand_bits(o->model.dtype);
}

static int weight_digits(const probe_operands *o, const case_survey *s) {
    int digits = digits_in(s->weights.bits | s->part_bits);
    return long_levels_round_once(o, s) ? min_int(digits, operand_digits(o)) : digits;
}

static double operand_excess(const probe_operands *o, const case_survey *s,
                             const audit_request *request) {
    if (request->has_wide_scales) {
        return digit_excess(digits_in(s->levels.bits), operand_digits(o));
    }
    int x_scale_digits =
        product_digits(digits_in(s->x_scales.bits), digits_of(o->coded.tensor_scale));
    int scale_digits = product_digits(x_scale_digits, digits_in(s->scales.bits));
    /* An x that has been rounded to f32 would look as if it fitted. */
    int x_digits = product_digits(digits_in(s->x_levels.bits), x_scale_digits);
    x_digits = x_digits > F32_DIGITS ? x_digits : digits_in(s->x.bits);
    return fmax(
        fmax(digit_excess(x_digits, o->sum_digits), digit_excess(scale_digits, o->sum_digits)),
        digit_excess(weight_digits(o, s), operand_digits(o)));
}

static double f32_excess(const probe_operands *o, const case_survey *s) {
    double excess = (s->parts + s->carried + s->bias_units) / F32_INTEGERS;
    if (s->part_count > 1 || has_bias(s)) {
        return excess;
    }
    int digits = digits_in(s->weights.bits | s->part_bits);
    if (s->carried > 0) {
        int with_constant = bit_length((int64_t)scaled_carried_constant(o));
        int scale_digits = x_is_quantized(&o->facts) ? 1 : digits_in(s->scales.bits);
        digits = (int)max_i64(digits, product_digits(scale_digits, with_constant));
    }
    uint32_t x_bits = o->traits.has_offsets ? s->x.bits : s->live_x.bits;
    return fmin(excess, digit_excess(product_digits(digits_in(x_bits), digits), F32_DIGITS));
}

static double x_zero_excess(const case_survey *s) {
    return s->has_x_zeros ? (s->terms + s->x_zero_terms + s->bias_units) / F32_INTEGERS : 0;
}

/* With f32 sums and no bias, the output is the only thing that rounds. A bias may be added before
 * or after that rounding, so there has to be none. */
static double narrow_excess(const probe_operands *o, const case_survey *s,
                            const audit_request *request) {
    qc_dtype accumulate = o->model.accumulate;
    if (accumulate == QC_F32 && !has_bias(s) && !request->has_exact_output) {
        return 0;
    }
    double excess = (s->terms + s->bias_units) / ldexp(1, o->sum_digits);
    if (o->facts.slots > 1) {
        /* The slots share the type, and a routing weight of a half takes one more bit. */
        return excess * ldexp(2, bit_length(o->facts.slots - 1));
    }
    bool adds_bias_once = accumulate == QC_F32 || accumulate == o->model.dtype;
    if (s->term_count > 1 || (has_bias(s) && !adds_bias_once)) {
        return excess;
    }
    int digits = product_digits(digits_in(s->live_x.bits), weight_digits(o, s));
    return fmin(excess, digit_excess(digits, o->sum_digits));
}

/* A tensor core aligns its terms to the largest, and keeps P bits. If they add up to less than 2^P
 * units, the last bit that it keeps is at most one unit. Scales are applied outside it. */
static double running_excess(const probe_operands *o, const case_survey *s,
                             const audit_request *request) {
    int bits = o->facts.running_sum.bits;
    if (bits >= F32_DIGITS || request->exceeds_running_sum || request->has_wide_scales) {
        return 0;
    }
    double excess = (s->span_terms + 1) / ldexp(1, bits);
    if (s->term_count > 1) {
        return excess;
    }
    int x_digits = digits_in(s->live_x.bits);
    if (x_is_quantized(&o->facts)) {
        x_digits = min_int(x_digits, digits_in(s->x_levels.bits));
    }
    int level_digits = weight_digits(o, s);
    if (o->layer->layout.fields[ROLE_ZERO].kind != FIELD_FLOAT) {
        level_digits = min_int(level_digits, digits_in(s->levels.bits));
    }
    return fmin(excess, digit_excess(product_digits(x_digits, level_digits), bits));
}

audit_result audit_case(const probe_operands *o, const audit_request *request) {
    case_survey s = survey_case(o);
    const double excesses[RULE_RANGE] = {
        [RULE_OPERANDS] = operand_excess(o, &s, request),
        [RULE_F32_SUM] = f32_excess(o, &s),
        [RULE_X_ZERO_SUM] = x_zero_excess(&s),
        [RULE_NARROW_SUM] = narrow_excess(o, &s, request),
        [RULE_RUNNING_SUM] = running_excess(o, &s, request),
        [RULE_BLOCK_SUM] = digit_excess(digits_in(s.x_block_sums.bits), significand_bits(QC_F16)),
    };
    /* The rule that is missed by most comes first, since what meets it may meet the others. */
    audit_result result = {.broken = RULE_COUNT, .excess = 1};
    for (audit_rule rule = 0; rule < RULE_RANGE && result.broken != RULE_OPERANDS; rule++) {
        if (!(excesses[rule] <= result.excess)) {
            result = (audit_result){rule, excesses[rule]};
        }
    }
    if (result.broken == RULE_COUNT && !find_move_into_range(o, &s, request, &result.move)) {
        result.broken = RULE_RANGE;
    }
    return result;
}
