/* Causes that no model of the arithmetic shows. Each is found by changing what surrounds the data,
 * and watching the kernel's output. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/observed_run.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/steps.h"
#include "verify/strides.h"

#include <stdlib.h>

enum {
    SEEDS = 3
};

static bool gives_only_nan(const attempt *a) {
    comparison c;
    if (a->outcome.verdict != VERDICT_WRONG || !compare_first_wrong(a, &c)) {
        return false;
    }
    for (int64_t i = 0; comparison_next_wrong(&c, &i); i++) {
        if (!isnan(view_value(&c.actual, i / c.actual.columns, i % c.actual.columns))) {
            return false;
        }
    }
    return true;
}

/* Memory whose NaNs reach the output, but whose finite values do not, is multiplied by zero. */
static bool find_memory_times_zero(diagnosis_run *run, attempt *a) {
    const trial usual = case_trial(run->target, &a->c, &a->problem);
    struct {
        trial t;
        const char *id, *what;
    } finite[] = {
        {usual, "padding-times-zero", "Memory outside a tensor"},
        {usual, "padding-times-zero", "A part of the workspace that was not written"},
        {usual, "output-accumulated", "What the output held"},
    };
    finite[0].t.margin_fill = finite[1].t.workspace_fill = finite[2].t.output_fill = FINITE_FILL;
    for (size_t i = 0; i < LENGTH(finite); i++) {
        if (diagnosis_run_rerun(run, a, &finite[i].t) != ANSWER_PASSES) {
            continue;
        }
        diagnosis_run_rerun(run, a, &usual);
        if (gives_only_nan(a)) {
            set_message(
                &run->diagnosis->cause, finite[i].id,
                "%s is read and multiplied by zero, not masked: a NaN there reaches the output, "
                "and a finite value changes nothing.",
                finite[i].what);
            return true;
        }
    }
    return false;
}

static bool find_row_leak(diagnosis_run *run, const check_case *c) {
    static const char *const finite_probes[] = {"sparse-x", "sparse-w", "realistic", "neighbours"};
    if (c->probe != probe_named(run, "isolation") || c->m < 2) {
        return false;
    }
    int passed = 0;
    for (size_t i = 0; i < LENGTH(finite_probes); i++) {
        check_case finite = *c;
        finite.probe = probe_named(run, finite_probes[i]);
        if (finite.probe < 0 || !case_is_taken(run->target, &finite)) {
            continue;
        }
        if (diagnosis_run_ask_often(run, &finite, SEEDS) != ANSWER_PASSES) {
            return false;
        }
        passed++;
    }
    if (passed > 0) {
        set_message(
            &run->diagnosis->cause, "row-leak",
            "A row's result takes in another row's x, as when a tail or a neighbour is multiplied "
            "by zero, not masked: a NaN there spoils it, and finite values change nothing.");
    }
    return passed > 0;
}

bool find_cause_of_nan(diagnosis_run *run, const check_case *failing) {
    /* Between margins, a read that crashed at a guard page finds NaN. */
    check_case c = *failing;
    c.placement = run->diagnosis->verdict == VERDICT_CRASH ? PLACEMENT_MARGINS : c.placement;
    attempt a;
    bool found = diagnosis_run_attempt_as(run, run->target, &c, &a) == ANSWER_FAILS &&
                 gives_only_nan(&a) && (find_memory_times_zero(run, &a) || find_row_leak(run, &c));
    attempt_free(&a);
    return found;
}

/* Views */

typedef enum assumed_layout {
    ASSUMED_CONTIGUOUS,
    ASSUMED_UNIT_STEP, /* the last axis has a stride of 1, and the others their own */
    ASSUMED_COUNT
} assumed_layout;

static const char *const assumptions[ASSUMED_COUNT] = {
    [ASSUMED_CONTIGUOUS] = "it were contiguous",
    [ASSUMED_UNIT_STEP] = "its last axis had a stride of 1",
};

/* Writes the tensor's elements in one layout, among the trial's fill, and reads them in another. */
static bool mislay(diagnosis_run *run, const trial *t, const qc_tensor *tensor,
                   assumed_layout assumption, bool is_output) {
    qc_tensor real = *tensor;
    qc_tensor assumed = *tensor;
    size_t element = qc_dtype_bytes(tensor->dtype);
    size_t alignment = t->alignment > element ? t->alignment : element;
    if (t->strided) {
        strides_spread_rows(&real, alignment);
    } else {
        strides_make_view(&real, t->view, alignment);
    }
    if (assumption == ASSUMED_UNIT_STEP) {
        assumed = real;
        assumed.strides[assumed.rank - 1] = 1;
    }
    void *span = malloc(strides_span_bytes(&real) + 1);
    if (!diagnosis_run_allocated(run, span)) {
        return false;
    }
    memset(span, is_output ? t->output_fill : t->margin_fill, strides_span_bytes(&real));
    strides_scatter(is_output ? &assumed : &real, tensor->data, span);
    strides_gather(is_output ? &real : &assumed, span, tensor->data);
    free(span);
    return true;
}

static bool run_to_end(diagnosis_run *run, const trial *t, outcome *result) {
    qc_status status = subject_run(run->target->subject, run->target->row, t, result, run->error);
    run->status = status == QC_ERROR_CANCELLED ? status : run->status;
    return status == QC_OK && result->outputs[0].data;
}

static const char *name_of_view(const check_case *c) {
    return c->strided ? "x" : c->viewed;
}

/* Whether the kernel gives on the view what it gives, with no view, on the misread tensor. */
static bool acts_as_if(diagnosis_run *run, const check_case *c, assumed_layout assumption) {
    problem p = {0};
    outcome on_view = {0};
    outcome on_copy = {0};
    bool same =
        diagnosis_run_can_afford(run, c) && problem_build(run->target, c, &p, run->error) == QC_OK;
    if (!same) {
        problem_free(&p);
        return false;
    }
    trial viewed = case_trial(run->target, c, &p);
    viewed.margin_fill = 0;
    trial plain = viewed;
    plain.view = VIEW_NONE;
    plain.strided = false;
    const qc_tensor *input = qc_input(&p.call, name_of_view(c));
    same = run_to_end(run, &viewed, &on_view) &&
           (!input->data || mislay(run, &viewed, input, assumption, false)) &&
           run_to_end(run, &plain, &on_copy);
    for (int i = 0; same && i < QC_MAX_OUTPUTS && on_copy.outputs[i].data; i++) {
        bool is_viewed = strcmp(p.call.outputs[i].name, c->viewed) == 0;
        same = !is_viewed || mislay(run, &viewed, &on_copy.outputs[i], assumption, true);
    }
    same = same && outcomes_match(&on_view, &on_copy);
    outcome_free(&on_view);
    outcome_free(&on_copy);
    problem_free(&p);
    return same;
}

bool find_ignored_strides(diagnosis_run *run, const check_case *large) {
    check_case c = *large;
    c.scenario = SCENARIO_PLAIN;
    if (c.strided ? c.m < 2 : c.view == VIEW_NONE || !*c.viewed) {
        return false;
    }
    assumed_layout count = c.strided ? ASSUMED_UNIT_STEP : ASSUMED_COUNT;
    for (assumed_layout assumption = 0; assumption < count; assumption++) {
        int seed_step = 0;
        check_case other = c;
        while (seed_step < SEEDS && acts_as_if(run, &other, assumption)) {
            other = reseeded(c, ++seed_step);
        }
        if (seed_step == SEEDS) {
            set_message(
                &run->diagnosis->cause, "stride-ignored",
                "The strides of %s are ignored: it is used as if %s. That reproduces the output "
                "exactly.",
                name_of_view(&c), assumptions[assumption]);
            return true;
        }
    }
    return false;
}

/* Caches of x */

static void keep_one_earlier_x(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t stale_row = tried->first;
    int64_t stale_input = tried->second;
    if (e->m == stale_row) {
        term t = term_at(s, e->m, e->n, stale_input);
        e->sum +=
            (term_at(s->earlier, e->m, e->n, stale_input).x - t.x) * term_weight(s, tried, &t);
    }
}

/* The scenario's call before the one that is judged differs from it in one element of x. */
static bool misses_one_change(observed_run *e) {
    static const hypothesis one_stale = {.needs = HAS_DENSE_X | HAS_EARLIER,
                                         .epilogue = keep_one_earlier_x};
    candidate tried = {&sum_hypotheses, &one_stale, (int32_t)e->elements[0].row, .serial = 1};
    for (; tried.second < e->model.k; tried.second++) {
        if (observed_run_matches(e, &tried, NULL)) {
            return true;
        }
    }
    return false;
}

bool find_stale_x(diagnosis_run *run, const check_case *large) {
    if (run->diagnosis->verdict == VERDICT_STALE) {
        set_message(&run->diagnosis->cause, "stale-input",
                    "An earlier call's result comes back after x was rewritten in place.");
        return true;
    }
    int explained = 0;
    bool refuted = large->scenario != SCENARIO_NEW_X;
    for (int seed_step = 0; !refuted && explained < SEEDS && seed_step < 4 * SEEDS; seed_step++) {
        check_case other = reseeded(*large, seed_step);
        observed_run *e = observed_run_make(run, &other);
        if (e && e->fails) {
            refuted = !misses_one_change(e);
            explained += !refuted;
        }
        observed_run_free(e);
    }
    if (explained == SEEDS) {
        set_message(
            &run->diagnosis->cause, "stale-input",
            "The x of the call before is used when one element has changed, as by a cache that "
            "compares a sample. That reproduces the output exactly.");
    }
    return explained == SEEDS;
}
