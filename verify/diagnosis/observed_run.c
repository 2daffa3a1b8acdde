#include "verify/diagnosis/observed_run.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"

#include <stdlib.h>

enum {
    MAX_TERMS = 1 << 16,
    MIN_ELEMENTS = 128,
    MAX_ELEMENTS = 1 << 12
};

static bool may_be_poison(const qc_tensor *output, int64_t index) {
    uint64_t ones = UINT64_MAX >> (64 - 8 * qc_dtype_bytes(output->dtype));
    return isnan(tensor_value(output, index)) || tensor_element_bits(output, index) == ones;
}

/* Adds at most `room` elements that are wrong, or that are not, spread evenly. */
static void add_elements(observed_run *e, int32_t output, bool wrong, int64_t room) {
    const comparison *c = &e->outputs[output];
    int64_t columns = c->actual.columns;
    int64_t total = c->actual.rows * columns;
    int64_t count = 0;
    for (int64_t i = 0; wrong && comparison_next_wrong(c, &i); i++) {
        count++;
    }
    /* An odd step does not fall in with tiles. */
    int64_t step = ceil_div(max_i64(wrong ? count : total, 1), room) | 1;
    for (int64_t i = 0, seen = 0; wrong ? comparison_next_wrong(c, &i) : i < total;
         i += wrong ? 1 : step) {
        if (wrong ? seen++ % step == 0 : !comparison_is_wrong(c, i / columns, i % columns)) {
            e->elements[e->element_count++] =
                (checked_element){output, wrong, i / columns, i % columns};
        }
    }
}

static bool choose_elements(diagnosis_run *run, observed_run *e) {
    const judgement *j = &e->attempt.judgement;
    for (int32_t i = 0; i < QC_MAX_OUTPUTS; i++) {
        comparison *c = &e->outputs[e->output_count];
        /* The judge stops at the first wrong output, and only it knows what a bound allows. */
        bool judged = !e->fails || i <= j->output;
        if (!compare_output(&e->attempt, i, c) || (!judged && c->bound)) {
            continue;
        }
        e->output_count++;
        for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
            e->output_count += compare_role(&e->attempt, i, role, &e->outputs[e->output_count]);
        }
    }
    int64_t terms = model_has(&e->model, SUMS) ? e->model.k : 1;
    int64_t room = min_i64(max_i64(MAX_TERMS / terms, MIN_ELEMENTS), MAX_ELEMENTS) / 2;
    e->elements = malloc((size_t)(2 * room * max_i64(e->output_count, 1)) * sizeof *e->elements);
    if (!diagnosis_run_allocated(run, e->elements)) {
        return false;
    }
    for (int32_t i = 0; i < e->output_count; i++) {
        add_elements(e, i, true, room);
        e->inexact |= e->outputs[i].bound && is_float_dtype(e->outputs[i].actual.tensor.dtype);
    }
    size_t wrong = e->element_count;
    for (const checked_element *at = e->elements; at < e->elements + wrong; at++) {
        const view *v = &e->outputs[at->output].actual;
        bool is_poison = may_be_poison(&v->tensor, view_element(v, at->row, at->column));
        e->wrong_count += !is_poison;
        e->nan_count += is_poison && e->model.output_fill != POISON_BYTE;
    }
    for (int32_t i = 0; i < e->output_count; i++) {
        add_elements(e, i, false, room);
    }
    return e->fails == (wrong > 0);
}

static bool open_earlier(diagnosis_run *run, observed_run *e) {
    const check_case *c = &e->attempt.c;
    if (c->scenario < SCENARIO_NEW_WEIGHTS || c->scenario == SCENARIO_AFTER_LARGE) {
        return true;
    }
    check_case before = case_earlier(run->target, c);
    if (problem_build(run->target, &before, &e->earlier, run->error) != QC_OK ||
        !model_open_under(&run->target->contract, &e->earlier.call, &e->earlier_model)) {
        return false;
    }
    e->model.earlier = &e->earlier_model;
    e->model.traits |= HAS_EARLIER;
    return true;
}

static bool shows_fill(const attempt *a) {
    const judgement *j = &a->judgement;
    return j->mask && a->c.scenario < SCENARIO_NEW_WEIGHTS &&
           (a->c.strided || may_be_poison(&a->outcome.outputs[j->output], j->first));
}

static answer run_with_finite_fills(diagnosis_run *run, observed_run *e) {
    attempt *a = &e->attempt;
    trial usual = case_trial(run->target, &a->c, &a->problem);
    trial finite = usual;
    finite.output_fill = FINITE_FILL;
    finite.workspace_fill = usual.workspace_fill ? FINITE_WORKSPACE_FILL : 0;
    finite.margin_fill = 0;
    if (diagnosis_run_rerun(run, a, &finite) != ANSWER_FAILS) {
        return diagnosis_run_rerun(run, a, &usual);
    }
    e->model.output_fill = finite.output_fill;
    e->model.workspace_fill = finite.workspace_fill;
    e->model.margin_fill = finite.margin_fill;
    return ANSWER_FAILS;
}

/* A description says only so much of its quantizer. Where the model, with no mistake, misses the
 * reference's answer, a mistake that it seems to fit would mean nothing. */
static bool model_gives_answer(observed_run *e) {
    for (size_t i = 0; model_has(&e->model, FITS_GROUPS) && i < e->element_count; i++) {
        const checked_element *at = &e->elements[i];
        const comparison *c = &e->outputs[at->output];
        double predicted =
            quantizer_hypotheses.predict(&e->model, &sound_candidate, c, at->row, at->column);
        if (!comparison_admits(c, at->row, at->column, predicted)) {
            return false;
        }
    }
    return true;
}

static bool prepare(diagnosis_run *run, const check_case *c, observed_run *e) {
    answer result = diagnosis_run_attempt(run, c, &e->attempt);
    if (result == ANSWER_NONE || e->attempt.problem.refusal ||
        !model_open_under(&run->target->contract, &e->attempt.problem.call, &e->model) ||
        !open_earlier(run, e)) {
        return false;
    }
    result =
        result == ANSWER_FAILS && shows_fill(&e->attempt) ? run_with_finite_fills(run, e) : result;
    e->model.traits |= c->strided ? HAS_STRIDE : 0;
    e->fails = result == ANSWER_FAILS;
    return result != ANSWER_NONE && choose_elements(run, e) && model_gives_answer(e);
}

observed_run *observed_run_make(diagnosis_run *run, const check_case *c) {
    observed_run *e = calloc(1, sizeof *e);
    if (diagnosis_run_allocated(run, e) && prepare(run, c, e)) {
        return e;
    }
    observed_run_free(e);
    return NULL;
}

void observed_run_free(observed_run *e) {
    if (e) {
        model_free(&e->model);
        model_free(&e->earlier_model);
        problem_free(&e->earlier);
        attempt_free(&e->attempt);
        free(e->elements);
        free(e);
    }
}

static bool agrees(const observed_run *e, const checked_element *at, double predicted) {
    const comparison *c = &e->outputs[at->output];
    double actual = view_value(&c->actual, at->row, at->column);
    if (comparison_equal(c, predicted, actual)) {
        return true;
    }
    if (!at->wrong) {
        return comparison_admits(c, at->row, at->column, predicted);
    }
    return e->inexact && c->bound &&
           fabs(predicted - actual) <=
               comparison_bound(c, at->row, at->column) + fabs(actual) / 128;
}

bool observed_run_matches(observed_run *e, const candidate *tried, const wrong_area *where) {
    e->compared_count = e->vague_count = 0;
    if (!hypothesis_applies(tried->hypothesis, &e->model)) {
        return !e->fails;
    }
    for (size_t i = 0; i < e->element_count; i++) {
        const checked_element *at = &e->elements[i];
        if (where && (at->output != 0 || !where->rows[at->row] || !where->columns[at->column])) {
            if (at->wrong) {
                return false;
            }
            continue;
        }
        e->model.is_vague = false;
        e->model.weights_are_finite =
            !isnan(view_value(&e->outputs[at->output].actual, at->row, at->column));
        if (!agrees(e, at,
                    tried->table->predict(&e->model, tried, &e->outputs[at->output], at->row,
                                          at->column))) {
            return false;
        }
        e->compared_count += at->wrong;
        e->vague_count += at->wrong && e->model.is_vague;
    }
    return true;
}
