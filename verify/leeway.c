/* Judging an exact output where the contract leaves a kernel a choice, and noting what it chose. */
#include "verify/leeway.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

bool problem_has_leeway(const problem *p) {
    for (int kind = 0; kind < LEEWAY_COUNT; kind++) {
        if (tensor_present(&p->leeway[kind])) {
            return true;
        }
    }
    return false;
}

static float leeway_at(const problem *p, int kind, int64_t i) {
    return tensor_present(&p->leeway[kind]) ? tensor_float(&p->leeway[kind], i) : 0;
}

/* Whether `actual` lies between the roundings of the answer less the slack, and plus it. */
static bool is_near(qc_dtype dtype, float actual, float answer, float slack) {
    return actual >= round_double(dtype, (double)answer - slack) &&
           actual <= round_double(dtype, (double)answer + slack);
}

bool leeway_admits(const problem *p, qc_dtype dtype, float actual, int64_t i) {
    float expected = tensor_float(&p->expected[0], i);
    float slack = leeway_at(p, LEEWAY_SLACK, i);
    if (actual == expected || isinf(slack) || (isnan(actual) && isnan(expected))) {
        return true;
    }
    bool has_answers = false;
    for (answer_kind kind = 0; kind < ANSWER_COUNT; kind++) {
        if (tensor_present(&p->leeway[kind])) {
            has_answers = true;
            if (is_near(dtype, actual, leeway_at(p, kind, i), slack)) {
                return true;
            }
        }
    }
    return !has_answers && is_near(dtype, actual, expected, slack);
}

bool is_within_leeway(const problem *p, const qc_tensor *output, int64_t i) {
    return leeway_admits(p, output->dtype, tensor_float(output, i), i);
}

/* A tie shows where the rules' answers differ, unless the kernel left x as it is. */
static void observe_tie(const problem *p, const qc_tensor *output, int64_t i, observation *seen) {
    float actual = tensor_float(output, i);
    float slack = leeway_at(p, LEEWAY_SLACK, i);
    uint32_t matched = 0;
    for (answer_kind rule = 0; rule < TIE_RULE_COUNT; rule++) {
        matched |= is_near(output->dtype, actual, leeway_at(p, rule, i), slack) ? QC_BIT(rule) : 0;
    }
    seen->refuted_tie_rules |= matched ? (QC_BIT(TIE_RULE_COUNT) - 1) & ~matched : 0;
}

static void observe_sum(const problem *p, const qc_tensor *output, int64_t i, observation *seen) {
    int32_t label = (int32_t)leeway_at(p, LEEWAY_SUM_TEST, i);
    float one = tensor_float(&p->expected[0], i);
    /* An approximate scale moves the 1 a little, and losing it moves it by all of itself. */
    bool is_kept = fabsf(tensor_float(output, i) - one) < fabsf(one) / 2;
    observation own = {0};
    if (label > 0) {
        *(is_kept ? &own.widest_kept_gap : &own.least_lost_gap) = label;
    } else if (label < 0) {
        *(is_kept ? &own.nearest_kept : &own.farthest_lost) = -label;
    }
    observation_add(seen, &own);
}

observation observe_choices(const problem *p, const qc_tensor *output) {
    observation seen = {0};
    bool has_ties = tensor_present(&p->leeway[ANSWER_TIES_INWARD]);
    bool has_sums = tensor_present(&p->leeway[LEEWAY_SUM_TEST]);
    for (int64_t i = 0, count = qc_tensor_count(output); (has_ties || has_sums) && i < count; i++) {
        (has_ties ? observe_tie : observe_sum)(p, output, i, &seen);
    }
    return seen;
}

/* 0 stands for none. */
static int32_t least_of(int32_t a, int32_t b) {
    return (int32_t)(a && b ? min_i64(a, b) : a + b);
}

void observation_add(observation *total, const observation *more) {
    total->refuted_tie_rules |= more->refuted_tie_rules;
    total->least_lost_gap = least_of(total->least_lost_gap, more->least_lost_gap);
    total->widest_kept_gap = (int32_t)max_i64(total->widest_kept_gap, more->widest_kept_gap);
    total->farthest_lost = (int32_t)max_i64(total->farthest_lost, more->farthest_lost);
    total->nearest_kept = least_of(total->nearest_kept, more->nearest_kept);
}
