/* Whether the kernel is right and its contract wrong. A declaration is named only after the kernel
 * has passed under it the small cases of a quick run, and the small ones that had failed. */
#include "base/status.h"
#include "dispatch/contract.h"
#include "dispatch/facts.h"
#include "verify/diagnosis/offer.h"
#include "verify/diagnosis/steps.h"

enum {
    LARGEST_TILE = 256 /* of rows, to which a kernel may pad each expert's */
};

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

static bool has_cause(const diagnosis_run *run, const char *id) {
    return run->diagnosis->cause.id && strcmp(run->diagnosis->cause.id, id) == 0;
}

static bool try_accumulator(diagnosis_run *run, qc_dtype accumulate) {
    qc_contract other = run->target->contract;
    other.accumulate = accumulate;
    return accumulate != run->target->contract.accumulate && declare(run, &other, NULL);
}

/* A narrower accumulator drops probes and widens the bound, which would also hide other faults. So
 * it is offered only where a model of a narrow sum has given the kernel's very output. */
static bool try_accumulators(diagnosis_run *run) {
    if (run->unwritten || run->placed) {
        return false;
    }
    if (has_cause(run, "narrow-accumulator")) {
        return try_accumulator(run, QC_F16) || try_accumulator(run, QC_BF16);
    }
    /* Under f16 the probes would shrink until the unscaled sum fits, but real data does not. bf16
     * has the range of f32, so it excuses only the lost bits. */
    return has_cause(run, "early-overflow") && try_accumulator(run, QC_BF16);
}

/* Whether a case passed that the kernel could not pass by ignoring what `narrower` leaves out. */
static bool ever_serves_more(const diagnosis_run *run, const qc_contract *narrower) {
    const failure *f = run->failure;
    const uint32_t left_out = options_left_out(run, narrower);
    case_space space;
    run->target->suite->describe_space(run->target, &space);
    for (const case_result *r = f->results; r < f->results + f->result_count; r++) {
        const check_case *c = &r->c;
        bool has_groups = c->group_size > 0 && c->k > c->group_size;
        bool is_telling = left_out & space.bias_option
                              ? c->probe == space.bias_probe || c->probe == space.plain_probe
                              : c->probe == space.every_term_probe && has_groups;
        if (r->verdict == VERDICT_PASSED && c->options & left_out && is_telling) {
            return true;
        }
    }
    return false;
}

/* Leaving out the bias would hide any fault in it. So that is offered only for a kernel that
 * ignores it wherever it was tried, and likewise with g_idx and the zero points. */
static bool try_without_ignored_tensor(diagnosis_run *run) {
    const qc_contract *declared = &run->target->contract;
    qc_contract other = *declared;
    if (has_cause(run, "bias-missing") && declared->bias == QC_EITHER) {
        other.bias = QC_NEVER;
    } else if (has_cause(run, "g-idx-ignored") && declared->act_order == QC_EITHER) {
        other.act_order = QC_NEVER;
    } else if (has_cause(run, "zero-ignored") && declared->symmetric == QC_EITHER) {
        other.symmetric = QC_ALWAYS;
    } else {
        return false;
    }
    return !declared->complete && !ever_serves_more(run, &other) && declare(run, &other, NULL);
}

static bool try_expert_alignments(diagnosis_run *run) {
    const target *t = run->target;
    qc_contract other = t->contract;
    if (!has_cause(run, "expert-offset") || other.complete) {
        return false;
    }
    for (other.expert_alignment = 1; other.expert_alignment <= LARGEST_TILE;
         other.expert_alignment *= 2) {
        if (contract_validate(&other, t->format, t->suite->op, NULL) == QC_OK &&
            declare(run, &other, NULL)) {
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
    found = found || try_rules(run, smallest) || try_alignments(run, smallest) ||
            try_without_ignored_tensor(run) || try_expert_alignments(run);
    if (!found && !run->erratic && !find_other_facts(run, smallest)) {
        try_accumulators(run);
    }
}
