/* Whether the kernel is right and its contract wrong. A declaration is named only after the kernel
 * has passed under it the small cases of a quick run, and the small ones that had failed. */
#include "base/status.h"
#include "dispatch/facts.h"
#include "verify/diagnosis/offer.h"
#include "verify/diagnosis/steps.h"

/* `smallest` may be NULL, for a contract that need not have that case. */
static bool declare(diagnosis_run *run, const qc_contract *contract, const check_case *smallest) {
    target other = target_declaring(run, contract);
    if (smallest && ask_as(run, &other, smallest) != ANSWER_PASSES) {
        return false;
    }
    confirmation evidence = confirm_contract(run, contract);
    if (!evidence.holds || evidence.unanswered > 0) {
        return false;
    }
    offer_contract(run, contract, &evidence);
    return true;
}

static bool try_rules(diagnosis_run *run, const check_case *smallest) {
    const qc_contract *declared = &run->target->contract;
    qc_call call;
    if (declared->complete || !run->target->format->groupwise ||
        case_plan(run->target, smallest, &call, NULL) != QC_OK) {
        return false;
    }
    FOR_EACH_FACT(fact) {
        qc_contract other = *declared;
        for (int i = 0; qc_parameter(&call, fact->name)->name && fact_choice(fact, call.format, i);
             i++) {
            fact_set_word(fact, &other, fact_choice(fact, call.format, i));
            if (!fact_is_equal(fact, &other, declared) && declare(run, &other, smallest)) {
                return true;
            }
        }
    }
    return false;
}

static bool try_alignments(diagnosis_run *run, const check_case *smallest) {
    qc_contract other = run->target->contract;
    other.alignment = 256;
    target aligned = target_declaring(run, &other);
    /* Beside a guard page, a larger alignment adds slack that would hide a read past the end. */
    if (run->erratic || smallest->placement != PLACEMENT_MARGINS ||
        ask_as(run, &aligned, smallest) != ANSWER_PASSES) {
        return false;
    }
    for (other.alignment = run->target->contract.alignment * 2; other.alignment <= 256;
         other.alignment *= 2) {
        if (declare(run, &other, smallest)) {
            add_pattern(run, "only-misaligned",
                        "It fails only when a tensor is not aligned to %u bytes.", other.alignment);
            return true;
        }
    }
    return false;
}

static bool try_accumulator(diagnosis_run *run, qc_dtype accumulate) {
    qc_contract other = run->target->contract;
    other.accumulate = accumulate;
    return accumulate != run->target->contract.accumulate && declare(run, &other, NULL);
}

/* A narrower accumulator drops probes and widens the bound, which would also hide other faults. So
 * it is offered only where a model of a narrow sum has given the kernel's very output. */
static bool try_accumulators(diagnosis_run *run) {
    const char *cause = run->diagnosis->cause.id;
    if (!cause || run->unwritten || run->placed) {
        return false;
    }
    if (strcmp(cause, "narrow-accumulator") == 0) {
        return try_accumulator(run, QC_F16) || try_accumulator(run, QC_BF16);
    }
    /* Under f16 the probes would shrink until the unscaled sum fits, but real data does not. bf16
     * has the range of f32, so it excuses only the lost bits. */
    return strcmp(cause, "early-overflow") == 0 && try_accumulator(run, QC_BF16);
}

void find_declaration(diagnosis_run *run, const check_case *smallest) {
    const qc_contract *declared = &run->target->contract;
    qc_contract erratic = *declared;
    qc_contract zeroed = *declared;
    erratic.nondeterministic = zeroed.zeroed_workspace = true;
    bool found =
        run->diagnosis->verdict == VERDICT_UNREPEATABLE && declare(run, &erratic, smallest);
    if (run->diagnosis->verdict == VERDICT_BATCH_VARIANT) {
        qc_contract variant = *declared;
        variant.batch_invariant = false;
        declare(run, &variant, smallest);
        return;
    }
    found =
        found || (!declared->zeroed_workspace && !run->erratic && declare(run, &zeroed, smallest));
    found = found || try_rules(run, smallest) || try_alignments(run, smallest);
    if (!found && !run->erratic && !find_other_facts(run, smallest)) {
        try_accumulators(run);
    }
}
