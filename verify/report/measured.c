/* What the probes saw of the choices that a contract leaves to a kernel. */
#include "base/half.h"
#include "base/json.h"
#include "base/sizes.h"
#include "verify/leeway.h"
#include "verify/report/report.h"

/* NULL if no tie told the rules apart. */
static const char *tie_rule_seen(uint32_t refuted) {
    static const char *const names[TIE_RULE_COUNT] = {[ANSWER_TIES_EVEN] = "even",
                                                      [ANSWER_TIES_AWAY] = "away",
                                                      [ANSWER_TIES_INWARD] = "toward-zero"};
    uint32_t possible = (QC_BIT(TIE_RULE_COUNT) - 1) & ~refuted;
    if (possible == 0) {
        return "mixed";
    }
    return is_power_of_two(possible) ? names[__builtin_ctz(possible)] : NULL;
}

/* Paths may differ, so this takes the narrowest sum of any case, and the longest span. */
static observation observed_in(const kernel_run *run) {
    observation all = {0};
    observation longest = {0};
    for (const case_result *r = run->results; r < run->results + run->result_count; r++) {
        observation_add(&all, &r->seen);
        bool shows_end = r->seen.nearest_kept > r->seen.farthest_lost;
        if (r->seen.farthest_lost > longest.farthest_lost ||
            (r->seen.farthest_lost == longest.farthest_lost && shows_end)) {
            longest = r->seen;
        }
    }
    all.nearest_kept = longest.nearest_kept > all.farthest_lost ? longest.nearest_kept : 0;
    return all;
}

void measured_add(cJSON *kernel, const kernel_run *run) {
    observation seen = observed_in(run);
    const char *ties = tie_rule_seen(seen.refuted_tie_rules);
    if (!ties && !seen.widest_kept_gap && !seen.least_lost_gap) {
        return;
    }
    cJSON *measured = cJSON_AddObjectToObject(kernel, "measured");
    if (ties) {
        cJSON_AddStringToObject(measured, "ties", ties);
    }
    if (seen.least_lost_gap == 0) {
        bool is_f32 = seen.widest_kept_gap + 1 == significand_bits(QC_F32);
        if (seen.widest_kept_gap) {
            json_add_integer(measured, is_f32 ? "sum_bits" : "sum_bits_at_least",
                             seen.widest_kept_gap + 1);
        }
        return;
    }
    json_add_integer(measured, "sum_bits", seen.least_lost_gap);
    if (seen.nearest_kept) {
        json_add_integer(measured, "sum_span", seen.nearest_kept);
    } else if (seen.farthest_lost) {
        json_add_integer(measured, "sum_span_above", seen.farthest_lost);
    }
}
