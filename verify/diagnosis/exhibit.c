#include "verify/diagnosis/exhibit.h"

#include "base/sizes.h"
#include "base/tensor.h"

#include <stdlib.h>

enum {
    MAX_TERMS = 1 << 16,
    MIN_PLACES = 128,
    MAX_PLACES = 1 << 12
};

static bool may_be_poison(const qc_tensor *output, int64_t index) {
    uint64_t ones = UINT64_MAX >> (64 - 8 * qc_dtype_bytes(output->dtype));
    return isnan(tensor_value(output, index)) || tensor_element_bits(output, index) == ones;
}

/* Adds at most `room` elements that are wrong, or that are not, spread evenly. */
static void add_places(exhibit *e, int32_t output, bool wrong, int64_t room) {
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
            e->places[e->place_count++] = (place){output, wrong, i / columns, i % columns};
        }
    }
}

static bool choose_places(inquiry *q, exhibit *e) {
    const judgement *j = &e->attempt.judgement;
    for (int32_t i = 0; i < QC_MAX_OUTPUTS; i++) {
        comparison *c = &e->outputs[e->output_count];
        /* The judge stops at the first wrong output, and only it knows what a bound allows. */
        bool judged = !e->fails || i <= j->output;
        e->output_count += compare_output(&e->attempt, i, c) && (judged || !c->bound);
    }
    int64_t terms = scene_has(&e->scene, SUMS) ? e->scene.k : 1;
    int64_t room = min_i64(max_i64(MAX_TERMS / terms, MIN_PLACES), MAX_PLACES) / 2;
    e->places = malloc((size_t)(2 * room * max_i64(e->output_count, 1)) * sizeof *e->places);
    if (!inquiry_allocated(q, e->places)) {
        return false;
    }
    for (int32_t i = 0; i < e->output_count; i++) {
        add_places(e, i, true, room);
        e->inexact |= e->outputs[i].bound && is_float_dtype(e->outputs[i].actual.tensor.dtype);
    }
    size_t wrong = e->place_count;
    for (const place *at = e->places; at < e->places + wrong; at++) {
        const view *v = &e->outputs[at->output].actual;
        e->wrong_count += !may_be_poison(&v->tensor, view_element(v, at->row, at->column));
    }
    for (int32_t i = 0; i < e->output_count; i++) {
        add_places(e, i, false, room);
    }
    return e->fails == (wrong > 0);
}

static bool open_earlier(inquiry *q, exhibit *e) {
    const check_case *c = &e->attempt.c;
    if (c->scenario < SCENARIO_NEW_WEIGHTS || c->scenario == SCENARIO_AFTER_LARGE) {
        return true;
    }
    check_case before = case_earlier(q->target, c);
    if (problem_build(q->target, &before, &e->earlier, q->error) != QC_OK ||
        !scene_open(&e->earlier.call, &e->earlier_scene)) {
        return false;
    }
    e->scene.earlier = &e->earlier_scene;
    e->scene.traits |= HAS_EARLIER;
    return true;
}

static bool shows_fill(const attempt *a) {
    const judgement *j = &a->judgement;
    return j->mask && a->c.scenario < SCENARIO_NEW_WEIGHTS &&
           (a->c.strided || may_be_poison(&a->outcome.outputs[j->output], j->first));
}

static answer run_tidily(inquiry *q, exhibit *e) {
    attempt *a = &e->attempt;
    trial usual = case_trial(q->target, &a->c, &a->problem);
    trial tidy = usual;
    tidy.output_fill = FINITE_FILL;
    tidy.workspace_fill = usual.workspace_fill ? FINITE_WORKSPACE_FILL : 0;
    tidy.margin_fill = 0;
    if (inquiry_rerun(q, a, &tidy) != ANSWER_FAILS) {
        return inquiry_rerun(q, a, &usual);
    }
    e->scene.output_fill = tidy.output_fill;
    e->scene.workspace_fill = tidy.workspace_fill;
    e->scene.margin_fill = tidy.margin_fill;
    return ANSWER_FAILS;
}

static bool prepare(inquiry *q, const check_case *c, exhibit *e) {
    answer result = inquiry_run(q, c, &e->attempt);
    if (result == ANSWER_NONE || e->attempt.problem.refusal ||
        !scene_open(&e->attempt.problem.call, &e->scene) || !open_earlier(q, e)) {
        return false;
    }
    result = result == ANSWER_FAILS && shows_fill(&e->attempt) ? run_tidily(q, e) : result;
    e->scene.traits |= c->strided ? HAS_STRIDE : 0;
    e->fails = result == ANSWER_FAILS;
    return result != ANSWER_NONE && choose_places(q, e);
}

exhibit *exhibit_make(inquiry *q, const check_case *c) {
    exhibit *e = calloc(1, sizeof *e);
    if (inquiry_allocated(q, e) && prepare(q, c, e)) {
        return e;
    }
    exhibit_free(e);
    return NULL;
}

void exhibit_free(exhibit *e) {
    if (e) {
        scene_free(&e->scene);
        scene_free(&e->earlier_scene);
        problem_free(&e->earlier);
        attempt_free(&e->attempt);
        free(e->places);
        free(e);
    }
}

static bool agrees(const exhibit *e, const place *at, double predicted) {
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

bool exhibit_bears_out(exhibit *e, const guess *g, const region *where) {
    if (!scene_has(&e->scene, g->hypothesis->needs)) {
        return !e->fails;
    }
    for (size_t i = 0; i < e->place_count; i++) {
        const place *at = &e->places[i];
        if (where && (at->output != 0 || !where->rows[at->row] || !where->columns[at->column])) {
            if (at->wrong) {
                return false;
            }
            continue;
        }
        e->scene.weights_are_finite =
            !isnan(view_value(&e->outputs[at->output].actual, at->row, at->column));
        if (!agrees(
                e, at,
                g->theory->predict(&e->scene, g, &e->outputs[at->output], at->row, at->column))) {
            return false;
        }
    }
    return true;
}
