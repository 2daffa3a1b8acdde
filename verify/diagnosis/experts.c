#include "verify/diagnosis/experts.h"

#include "base/tensor.h"
#include "verify/diagnosis/steps.h"
#include "verify/experts/experts.h"
#include "verify/experts/stacking.h"

enum {
    SEEDS = 8,
    ENOUGH_CURES = 3
};

void describe_routing(diagnosis_run *run, const attempt *a) {
    if (a->c.experts && a->judgement.wrong > 0) {
        qc_error place = {""};
        append_place_in_routing(&place, &a->problem.call, a->judgement.first / a->c.n);
        add_pattern(run, "routing", "Where it is first wrong, %s.", place.message);
    }
}

/* Gives each expert that has no rows the layer of one that has. */
static void revive_empty_experts(const qc_call *call, const routing *r) {
    int32_t used = 0;
    while (used + 1 < r->experts && r->counts[used] == 0) {
        used++;
    }
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        const qc_tensor *stack = &call->inputs[i].tensor;
        for (int32_t expert = 0; expert < r->experts; expert++) {
            if (stack->data && input_is_stacked(call->inputs[i].name) && r->counts[expert] == 0 &&
                expert != used) {
                const qc_tensor layer = expert_part(stack, used);
                set_expert_part(stack, expert, &layer);
            }
        }
    }
}

static void fill_padding_rows(const qc_call *call, const routing *r) {
    const qc_tensor *x = qc_input(call, "x");
    size_t bytes = (size_t)call->k * qc_dtype_bytes(x->dtype);
    for (int64_t row = 0; row < r->rows; row++) {
        if (is_padding_row(r, row)) {
            memset((char *)x->data + (size_t)row * bytes, FINITE_FILL, bytes);
        }
    }
}

typedef void nan_cure(const qc_call *call, const routing *r);

/* ANSWER_PASSES if the case fails, and passes once those of its NaNs are numbers. */
static answer try_cure(diagnosis_run *run, const check_case *c, nan_cure *cure) {
    attempt a;
    routing r = {0};
    answer result = ANSWER_NONE;
    if (diagnosis_run_attempt(run, c, &a) == ANSWER_FAILS && a.judgement.wrong > 0) {
        run->status = routing_read(&a.problem.call, &r, run->error);
    }
    if (run->status == QC_OK && r.counts) {
        cure(&a.problem.call, &r);
        trial again = case_trial(run->target, c, &a.problem);
        result = diagnosis_run_rerun(run, &a, &again);
    }
    routing_free(&r);
    attempt_free(&a);
    return result;
}

static bool is_cured_by(diagnosis_run *run, const check_case *smallest, const check_case *large,
                        nan_cure *cure) {
    int cures = 0;
    for (int seed_step = 0; seed_step < SEEDS; seed_step++) {
        check_case c = reseeded(seed_step % 2 ? *large : *smallest, seed_step / 2);
        answer result = try_cure(run, &c, cure);
        if (result == ANSWER_FAILS) {
            return false;
        }
        cures += result == ANSWER_PASSES;
    }
    return cures >= ENOUGH_CURES;
}

/* A value that is read by mistake changes the output whatever it is. One whose NaN alone does so is
 * multiplied by zero. */
static bool find_unused_nan(diagnosis_run *run, const check_case *smallest,
                            const check_case *large) {
    static const struct {
        nan_cure *cure;
        const char *id, *what;
    } unused[] = {
        {revive_empty_experts, "empty-expert", "The layer of an expert that has no rows"},
        {fill_padding_rows, "padding-times-zero", "A padding row of x"},
    };
    for (size_t i = 0; i < LENGTH(unused); i++) {
        if (is_cured_by(run, smallest, large, unused[i].cure)) {
            set_message(&run->diagnosis->cause, unused[i].id,
                        "%s is read and multiplied by zero, not masked: a NaN there reaches the "
                        "output, and a finite value changes nothing.",
                        unused[i].what);
            return true;
        }
    }
    return false;
}

void find_cause_among_experts(diagnosis_run *run, const check_case *smallest,
                              const check_case *large) {
    if (run->erratic || find_ignored_strides(run, large)) {
        return;
    }
    bool found = large->view == VIEW_NONE &&
                 (find_routing_mistake(run, large) || find_unused_nan(run, smallest, large) ||
                  find_cause_of_nan(run, large) || find_cause_in_one_expert(run, large));
    if (!found && !run->unwritten) {
        set_message(
            &run->diagnosis->cause, "none",
            "No known mistake, in the routing or inside one expert, reproduces the output.");
    }
}
