#include "verify/diagnosis/inquiry.h"

#include "base/clock.h"
#include "base/status.h"
#include "base/tensor.h"

#include <math.h>
#include <stdlib.h>

enum {
    REPLAY_SECONDS = 20,
    MAX_HANGS = 4,
    SEEDS_OF_LARGE_CASE = 2,
    /* A soak that fails stops there, but one that passes makes every call. So a step's soaks that
     * pass may add up to this many of the given case's size. */
    MAX_QUIET_SOAKS = 16,
    /* A case of fewer terms that takes long was compiled for. */
    SMALL_WORK = 1 << 24
};

static check_case shape_of(const check_case *c) {
    return (check_case){
        .n = c->n, .k = c->k, .group_size = c->group_size, .bits = c->bits, .dtype = c->dtype};
}

static void note_run(inquiry *q, const check_case *c, verdict value, double seconds) {
    check_case shape = shape_of(c);
    if (case_list_add(&q->shapes, &shape, q->error) != QC_OK) {
        q->status = QC_ERROR_MEMORY;
    }
    if (c->scenario == SCENARIO_SOAK) {
        q->quiet_work += value == VERDICT_PASSED ? case_work(c) : 0;
    } else if (value != VERDICT_HANG && case_work(c) < SMALL_WORK) {
        q->compile_seconds = fmax(q->compile_seconds, seconds);
    }
}

void inquiry_open(inquiry *q, const failure *f, diagnosis *d, qc_error *error) {
    *q = (inquiry){.failure = f,
                   .target = f->target,
                   .diagnosis = d,
                   .error = error,
                   .start = monotonic_seconds(),
                   .budget = f->budget_seconds > 0 ? f->budget_seconds : REPLAY_SECONDS};
    for (size_t i = 0; i < f->result_count; i++) {
        const case_result *result = &f->results[i];
        note_run(q, &result->c, result->verdict, result->seconds);
        q->given_seconds = case_equal(&result->c, &f->c) ? result->seconds : q->given_seconds;
    }
    inquiry_allow(q, 1);
}

void inquiry_close(inquiry *q) {
    case_list_free(&q->shapes);
}

void inquiry_allow(inquiry *q, double share) {
    q->deadline = q->start + q->budget * share;
    q->quiet_work = 0;
}

bool inquiry_goes_on(const inquiry *q) {
    return q->status == QC_OK && q->hangs < MAX_HANGS && subject_is_usable(q->target->subject) &&
           monotonic_seconds() < q->deadline;
}

static bool is_miscalculation(verdict value) {
    return value == VERDICT_WRONG || value == VERDICT_UNREPEATABLE;
}

bool inquiry_concerns(const inquiry *q, verdict value) {
    return value == q->failure->verdict ||
           (is_miscalculation(value) && is_miscalculation(q->failure->verdict));
}

static double work_of_all_calls(const check_case *c) {
    return case_work(c) * scenario_calls(c->scenario);
}

static double running_seconds(const inquiry *q, const check_case *c) {
    const check_case *given = &q->failure->c;
    if (q->failure->verdict == VERDICT_HANG) {
        return q->given_seconds;
    }
    return case_work(given) < SMALL_WORK
               ? 0
               : q->given_seconds * work_of_all_calls(c) / work_of_all_calls(given);
}

bool inquiry_can_afford(const inquiry *q, const check_case *c) {
    check_case shape = shape_of(c);
    double compiling = case_list_has(&q->shapes, &shape) ? 0 : q->compile_seconds;
    return inquiry_goes_on(q) &&
           monotonic_seconds() + compiling + running_seconds(q, c) < q->deadline;
}

/* Only a cancellation ends the inquiry: any other trouble leaves one question open. */
static answer conclude(inquiry *q, qc_status status, const attempt *a) {
    if (status != QC_OK) {
        q->status = status == QC_ERROR_CANCELLED ? status : q->status;
        return ANSWER_NONE;
    }
    verdict value = a->outcome.verdict;
    q->hangs += value == VERDICT_HANG;
    note_run(q, &a->c, value, a->outcome.seconds);
    return value == VERDICT_PASSED     ? ANSWER_PASSES
           : verdict_is_failure(value) ? ANSWER_FAILS
                                       : ANSWER_NONE;
}

static answer narrowed(const inquiry *q, answer any, const attempt *a) {
    return any == ANSWER_FAILS && !inquiry_concerns(q, a->outcome.verdict) ? ANSWER_NONE : any;
}

/* The run's least case with another N, which costs no compilation. A run that stopped at its first
 * failure may have none, and then one is made. */
static bool find_another_shape(const inquiry *q, const check_case *c, check_case *found) {
    const failure *f = q->failure;
    const check_case *least = NULL;
    for (size_t i = 0; i < f->result_count; i++) {
        const check_case *other = &f->results[i].c;
        bool ran =
            f->results[i].verdict == VERDICT_PASSED || f->results[i].verdict == VERDICT_WRONG;
        if (ran && other->n != c->n && other->layer == c->layer &&
            other->scenario == SCENARIO_PLAIN && (!least || case_work(other) < case_work(least))) {
            least = other;
        }
    }
    *found = least ? *least : *c;
    found->scenario = SCENARIO_PLAIN;
    return least || case_resize_up(q, found, DIMENSION_N, c->n + 1);
}

static void run_another_shape(inquiry *q, const target *t, const check_case *c) {
    check_case other;
    if (find_another_shape(q, c, &other) && inquiry_can_afford(q, &other)) {
        attempt a;
        conclude(q, attempt_run(t, &other, &a, q->error), &a);
        attempt_free(&a);
    }
}

answer inquiry_run_as(inquiry *q, const target *t, const check_case *c, attempt *a) {
    *a = (attempt){0};
    if (q->remembers) {
        run_another_shape(q, t, c);
    }
    return inquiry_can_afford(q, c) ? conclude(q, attempt_run(t, c, a, q->error), a) : ANSWER_NONE;
}

answer inquiry_run(inquiry *q, const check_case *c, attempt *a) {
    if (c->scenario == SCENARIO_SOAK &&
        q->quiet_work >= MAX_QUIET_SOAKS * case_work(&q->failure->c)) {
        *a = (attempt){0};
        return ANSWER_NONE;
    }
    return narrowed(q, inquiry_run_as(q, q->target, c, a), a);
}

answer inquiry_ask(inquiry *q, const check_case *c) {
    attempt a;
    answer result = inquiry_run(q, c, &a);
    attempt_free(&a);
    return result;
}

answer inquiry_ask_often(inquiry *q, const check_case *c, int seeds) {
    answer first = ANSWER_NONE;
    if (seeds > SEEDS_OF_LARGE_CASE && case_is_large(c) && !q->erratic &&
        c->scenario != SCENARIO_SOAK) {
        seeds = SEEDS_OF_LARGE_CASE;
    }
    for (int turn = 1; turn <= seeds; turn++) {
        check_case other = reseeded(*c, turn);
        answer next = inquiry_ask(q, &other);
        if (next == ANSWER_NONE || (turn > 1 && next != first)) {
            return ANSWER_NONE;
        }
        first = next;
    }
    return first;
}

answer inquiry_rerun(inquiry *q, attempt *a, const trial *edited) {
    const target *t = q->target;
    if (a->c.scenario >= SCENARIO_NEW_WEIGHTS || a->problem.refusal ||
        !inquiry_can_afford(q, &a->c)) {
        return ANSWER_NONE;
    }
    outcome_free(&a->outcome);
    free(a->judgement.mask);
    a->judgement = (judgement){0};
    qc_status status = subject_run(t->subject, t->row, edited, &a->outcome, q->error);
    if (status == QC_OK && a->outcome.verdict == VERDICT_PASSED) {
        status = (t->suite->judge ? t->suite->judge : judge_outputs)(
            &a->problem, a->outcome.outputs, &a->judgement, q->error);
        a->outcome.verdict = judgement_failed(&a->judgement) ? VERDICT_WRONG : VERDICT_PASSED;
    }
    return narrowed(q, conclude(q, status, a), a);
}

bool outcomes_match(const outcome *a, const outcome *b) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *first = &a->outputs[i];
        for (int64_t j = 0; first->data && b->outputs[i].data && j < qc_tensor_count(first); j++) {
            if (!tensor_elements_match(first, &b->outputs[i], j)) {
                return false;
            }
        }
    }
    return true;
}
