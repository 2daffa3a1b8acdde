/* Whether the kernel is right and its contract wrong. A declaration is named only after the kernel
 * has passed under it every case of a quick run, and the small ones that had failed. */
#include "base/status.h"
#include "verify/diagnosis/steps.h"
#include "verify/plan/plan.h"

/* There is no time to repeat a failed case that costs more. */
static const double MOST_REPEATED_COST = 0x1p22;

static bool passes(inquiry *q, const target *t, const check_case *c) {
    attempt a;
    bool passed = inquiry_run_as(q, t, c, &a) == ANSWER_PASSES;
    attempt_free(&a);
    return passed;
}

static bool is_like(const check_case *a, const check_case *b) {
    return a->probe == b->probe && a->scenario == b->scenario && a->strided == b->strided;
}

/* Cases like the one that failed come first, being the likeliest to fail again. */
static bool passes_list(inquiry *q, const target *t, const case_list *list) {
    size_t passed = 0;
    for (size_t i = 0; i < 2 * list->count; i++) {
        check_case c = list->cases[i < list->count ? i : i - list->count];
        c.placement = (placement)(i % PLACEMENT_COUNT);
        if (is_like(&c, &q->failure->c) != (i < list->count) || !case_is_taken(t, &c) ||
            (c.scenario >= SCENARIO_STREAM && !subject_has_streams(t->subject))) {
            continue;
        }
        attempt a;
        answer result = inquiry_run_as(q, t, &c, &a);
        bool declined = a.outcome.verdict == VERDICT_DECLINED;
        attempt_free(&a);
        if (result != ANSWER_PASSES && !declined) {
            return false;
        }
        passed += !declined;
    }
    return passed > 0;
}

static bool passes_as(inquiry *q, const qc_contract *contract, const check_case *smallest) {
    target other = *q->target;
    other.contract = *contract;
    other.run = NULL;
    if (smallest && !passes(q, &other, smallest)) {
        return false;
    }
    qc_verify_options quick = *other.options;
    quick.quick = true;
    quick.thorough = false;
    quick.part = quick.part_count = 0;
    other.options = &quick;
    case_list list = {0};
    bool listed = plan_cases(&other, &list, NULL) == QC_OK;
    for (size_t i = 0; listed && i < q->failure->result_count; i++) {
        const case_result *result = &q->failure->results[i];
        if (verdict_is_failure(result->verdict) && result->c.layer == q->failure->c.layer &&
            case_cost(&result->c) <= MOST_REPEATED_COST) {
            listed = case_list_add(&list, &result->c, NULL) == QC_OK;
        }
    }
    bool passed = listed && passes_list(q, &other, &list);
    case_list_free(&list);
    return passed;
}

static bool declare(inquiry *q, const qc_contract *contract, const check_case *smallest,
                    const char *field, const char *value) {
    if (!passes_as(q, contract, smallest)) {
        return false;
    }
    state(&q->diagnosis->declaration, field, "It passes every case if declared with %s = %s.",
          field, value);
    return true;
}

static bool try_rules(inquiry *q, const check_case *smallest) {
    static const char *const zero_rules[] = {"v2", "v1_wrap", "v1_add", "v1_word"};
    const qc_contract *declared = &q->target->contract;
    qc_call call;
    if (declared->complete || case_plan(q->target, smallest, &call, NULL) != QC_OK) {
        return false;
    }
    qc_contract other = *declared;
    for (size_t i = 0; i < LENGTH(zero_rules) && qc_parameter(&call, "zero_rule")->name; i++) {
        other.zero_rule = zero_rules[i];
        if (strcmp(other.zero_rule, declared->zero_rule) != 0 &&
            declare(q, &other, smallest, "zero_rule", other.zero_rule)) {
            return true;
        }
    }
    other = *declared;
    other.scale_rule = strcmp(declared->scale_rule, "divide") == 0 ? "reciprocal" : "divide";
    return qc_parameter(&call, "scale_rule")->name &&
           declare(q, &other, smallest, "scale_rule", other.scale_rule);
}

static bool try_alignments(inquiry *q, const check_case *smallest) {
    qc_contract other = q->target->contract;
    other.alignment = 256;
    target aligned = *q->target;
    aligned.contract = other;
    /* Beside a guard page, a larger alignment adds slack that would hide a read past the end. */
    if (q->erratic || smallest->placement != PLACEMENT_MARGINS || !passes(q, &aligned, smallest)) {
        return false;
    }
    for (other.alignment = q->target->contract.alignment * 2; other.alignment <= 256;
         other.alignment *= 2) {
        statement value = {0};
        state_more(&value, "%u", other.alignment);
        if (declare(q, &other, smallest, "alignment", value.text)) {
            state_pattern(q, "only-misaligned",
                          "It fails only when a tensor is not aligned to %u bytes.",
                          other.alignment);
            return true;
        }
    }
    return false;
}

/* A narrower accumulator drops probes and widens the bound, which would also hide other faults. So
 * it is offered only where the sum's precision may be the cause. */
static bool try_accumulators(inquiry *q) {
    static const qc_dtype narrower[] = {QC_F16, QC_BF16};
    const char *cause = q->diagnosis->cause.id;
    qc_contract other = q->target->contract;
    if (!cause ||
        (strcmp(cause, "none") != 0 && strcmp(cause, "narrow-accumulator") != 0 &&
         strcmp(cause, "early-overflow") != 0) ||
        q->unwritten || q->placed) {
        return false;
    }
    for (size_t i = 0; i < LENGTH(narrower); i++) {
        other.accumulate = narrower[i];
        if (other.accumulate != q->target->contract.accumulate &&
            declare(q, &other, NULL, "accumulate", qc_dtype_name(other.accumulate))) {
            return true;
        }
    }
    return false;
}

void find_declaration(inquiry *q, const check_case *smallest) {
    const qc_contract *declared = &q->target->contract;
    qc_contract erratic = *declared;
    qc_contract zeroed = *declared;
    erratic.nondeterministic = zeroed.zeroed_workspace = true;
    bool found = q->diagnosis->verdict == VERDICT_UNREPEATABLE &&
                 declare(q, &erratic, smallest, "deterministic", "false");
    found = found || (!declared->zeroed_workspace && !q->erratic &&
                      declare(q, &zeroed, smallest, "zeroed_workspace", "true"));
    found = found || try_rules(q, smallest) || try_alignments(q, smallest);
    if (!found && !q->erratic) {
        try_accumulators(q);
    }
}
