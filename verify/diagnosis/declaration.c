/* Whether the kernel is right and its contract wrong. A declaration is named only after the kernel
 * has passed under it the small cases of a quick run, and the small ones that had failed. */
#include "base/status.h"
#include "verify/diagnosis/steps.h"
#include "verify/plan/plan.h"

/* There is no time for cases whose calls have more terms in all. */
static const double MOST_FAILED_TERMS = 0x1p26;
static const double MOST_PLANNED_TERMS = 0x1p20;

static bool passes(inquiry *q, const target *t, const check_case *c) {
    attempt a;
    bool passed = inquiry_run_as(q, t, c, &a) == ANSWER_PASSES;
    attempt_free(&a);
    return passed;
}

static bool passes_list(inquiry *q, const target *t, const case_list *list, double most_terms,
                        size_t *passed) {
    for (size_t i = 0; i < list->count; i++) {
        check_case c = list->cases[i];
        if (case_work(&c) * scenario_calls(c.scenario) > most_terms || !case_is_taken(t, &c) ||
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
        *passed += !declined;
    }
    return true;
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
    case_list failed = {0};
    case_list planned = {0};
    bool listed = true;
    for (size_t i = 0; listed && i < q->failure->result_count; i++) {
        const case_result *result = &q->failure->results[i];
        if (verdict_is_failure(result->verdict) && result->c.layer == q->failure->c.layer) {
            listed = case_list_add(&failed, &result->c, NULL) == QC_OK;
        }
    }
    /* The failed cases come first, being the likeliest to fail again. */
    size_t count = 0;
    bool passed = listed && passes_list(q, &other, &failed, MOST_FAILED_TERMS, &count) &&
                  plan_cases(&other, &planned, NULL) == QC_OK &&
                  passes_list(q, &other, &planned, MOST_PLANNED_TERMS, &count) && count > 0;
    case_list_free(&failed);
    case_list_free(&planned);
    return passed;
}

static bool declare(inquiry *q, const qc_contract *contract, const check_case *smallest,
                    const char *field, const char *value) {
    if (!passes_as(q, contract, smallest)) {
        return false;
    }
    state(
        &q->diagnosis->declaration, field,
        "If declared with %s = %s, it passes the small cases that failed and those of a quick run.",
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
 * it is offered only where a model of a narrow sum has given the kernel's very output. */
static bool try_accumulators(inquiry *q) {
    static const qc_dtype narrower[] = {QC_F16, QC_BF16};
    const char *cause = q->diagnosis->cause.id;
    qc_contract other = q->target->contract;
    if (!cause ||
        (strcmp(cause, "narrow-accumulator") != 0 && strcmp(cause, "early-overflow") != 0) ||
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
    if (q->diagnosis->verdict == VERDICT_BATCH_VARIANT) {
        qc_contract variant = *declared;
        variant.batch_invariant = false;
        declare(q, &variant, smallest, "batch_invariant", "false");
        return;
    }
    found = found || (!declared->zeroed_workspace && !q->erratic &&
                      declare(q, &zeroed, smallest, "zeroed_workspace", "true"));
    found = found || try_rules(q, smallest) || try_alignments(q, smallest);
    if (!found && !q->erratic) {
        try_accumulators(q);
    }
}
