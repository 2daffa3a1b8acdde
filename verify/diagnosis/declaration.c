/* Whether the kernel is right and its contract wrong. A declaration is named only after the kernel
 * has passed under it the small cases of a quick run, and the small ones that had failed. */
#include "base/status.h"
#include "dispatch/facts.h"
#include "verify/diagnosis/steps.h"
#include "verify/plan/plan.h"

/* There is no time for cases whose calls have more terms in all. */
static const double MOST_FAILED_TERMS = 0x1p26;
static const double MOST_PLANNED_TERMS = 0x1p20;

static bool passes(diagnosis_run *run, const target *t, const check_case *c) {
    attempt a;
    bool passed = diagnosis_run_attempt_as(run, t, c, &a) == ANSWER_PASSES;
    attempt_free(&a);
    return passed;
}

static bool passes_list(diagnosis_run *run, const target *t, const case_list *list,
                        double most_terms, size_t *passed) {
    for (size_t i = 0; i < list->count; i++) {
        check_case c = list->cases[i];
        if (case_work(&c) * scenario_calls(c.scenario) > most_terms || !case_is_taken(t, &c) ||
            (c.scenario >= SCENARIO_STREAM && !subject_has_streams(t->subject))) {
            continue;
        }
        attempt a;
        answer result = diagnosis_run_attempt_as(run, t, &c, &a);
        bool declined = a.outcome.verdict == VERDICT_DECLINED;
        attempt_free(&a);
        if (result != ANSWER_PASSES && !declined) {
            return false;
        }
        *passed += !declined;
    }
    return true;
}

static bool passes_as(diagnosis_run *run, const qc_contract *contract, const check_case *smallest) {
    target other = *run->target;
    other.contract = *contract;
    other.run = NULL;
    if (smallest && !passes(run, &other, smallest)) {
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
    for (size_t i = 0; listed && i < run->failure->result_count; i++) {
        const case_result *result = &run->failure->results[i];
        if (verdict_is_failure(result->verdict) && result->c.layer == run->failure->c.layer) {
            listed = case_list_add(&failed, &result->c, NULL) == QC_OK;
        }
    }
    /* The failed cases come first, being the likeliest to fail again. */
    size_t count = 0;
    bool passed = listed && passes_list(run, &other, &failed, MOST_FAILED_TERMS, &count) &&
                  plan_cases(&other, &planned, NULL) == QC_OK &&
                  passes_list(run, &other, &planned, MOST_PLANNED_TERMS, &count) && count > 0;
    case_list_free(&failed);
    case_list_free(&planned);
    return passed;
}

static bool declare(diagnosis_run *run, const qc_contract *contract, const check_case *smallest,
                    const char *field, const char *value) {
    if (!passes_as(run, contract, smallest)) {
        return false;
    }
    set_message(
        &run->diagnosis->declaration, field,
        "If declared with %s = %s, it passes the small cases that failed and those of a quick run.",
        field, value);
    return true;
}

static bool try_rules(diagnosis_run *run, const check_case *smallest) {
    const qc_contract *declared = &run->target->contract;
    qc_call call;
    if (declared->complete || case_plan(run->target, smallest, &call, NULL) != QC_OK) {
        return false;
    }
    FOR_EACH_FACT(fact) {
        qc_contract other = *declared;
        for (int i = 0; qc_parameter(&call, fact->name)->name && fact_choice(fact, call.format, i);
             i++) {
            const char *word = fact_choice(fact, call.format, i);
            fact_set_word(fact, &other, word);
            if (!fact_is_equal(fact, &other, declared) &&
                declare(run, &other, smallest, fact->name, word)) {
                return true;
            }
        }
    }
    return false;
}

static bool try_alignments(diagnosis_run *run, const check_case *smallest) {
    qc_contract other = run->target->contract;
    other.alignment = 256;
    target aligned = *run->target;
    aligned.contract = other;
    /* Beside a guard page, a larger alignment adds slack that would hide a read past the end. */
    if (run->erratic || smallest->placement != PLACEMENT_MARGINS ||
        !passes(run, &aligned, smallest)) {
        return false;
    }
    for (other.alignment = run->target->contract.alignment * 2; other.alignment <= 256;
         other.alignment *= 2) {
        message value = {0};
        append_message(&value, "%u", other.alignment);
        if (declare(run, &other, smallest, "alignment", value.text)) {
            add_pattern(run, "only-misaligned",
                        "It fails only when a tensor is not aligned to %u bytes.", other.alignment);
            return true;
        }
    }
    return false;
}

/* A narrower accumulator drops probes and widens the bound, which would also hide other faults. So
 * it is offered only where a model of a narrow sum has given the kernel's very output. */
static bool try_accumulators(diagnosis_run *run) {
    static const qc_dtype narrower[] = {QC_F16, QC_BF16};
    const char *cause = run->diagnosis->cause.id;
    qc_contract other = run->target->contract;
    if (!cause ||
        (strcmp(cause, "narrow-accumulator") != 0 && strcmp(cause, "early-overflow") != 0) ||
        run->unwritten || run->placed) {
        return false;
    }
    for (size_t i = 0; i < LENGTH(narrower); i++) {
        other.accumulate = narrower[i];
        if (other.accumulate != run->target->contract.accumulate &&
            declare(run, &other, NULL, "accumulate", qc_dtype_name(other.accumulate))) {
            return true;
        }
    }
    return false;
}

void find_declaration(diagnosis_run *run, const check_case *smallest) {
    const qc_contract *declared = &run->target->contract;
    qc_contract erratic = *declared;
    qc_contract zeroed = *declared;
    erratic.nondeterministic = zeroed.zeroed_workspace = true;
    bool found = run->diagnosis->verdict == VERDICT_UNREPEATABLE &&
                 declare(run, &erratic, smallest, "deterministic", "false");
    if (run->diagnosis->verdict == VERDICT_BATCH_VARIANT) {
        qc_contract variant = *declared;
        variant.batch_invariant = false;
        declare(run, &variant, smallest, "batch_invariant", "false");
        return;
    }
    found = found || (!declared->zeroed_workspace && !run->erratic &&
                      declare(run, &zeroed, smallest, "zeroed_workspace", "true"));
    found = found || try_rules(run, smallest) || try_alignments(run, smallest);
    if (!found && !run->erratic) {
        try_accumulators(run);
    }
}
