#include "verify/diagnosis/diagnosis_run.h"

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

static void note_run(diagnosis_run *run, const check_case *c, verdict value, double seconds) {
    check_case shape = shape_of(c);
    if (case_list_add(&run->shapes, &shape, run->error) != QC_OK) {
        run->status = QC_ERROR_MEMORY;
    }
    if (c->scenario == SCENARIO_SOAK) {
        run->quiet_work += value == VERDICT_PASSED ? case_work(c) : 0;
    } else if (value != VERDICT_HANG && case_work(c) < SMALL_WORK) {
        run->compile_seconds = fmax(run->compile_seconds, seconds);
    }
}

void diagnosis_run_open(diagnosis_run *run, const failure *f, diagnosis *d, qc_error *error) {
    *run = (diagnosis_run){.failure = f,
                           .target = f->target,
                           .diagnosis = d,
                           .error = error,
                           .start = monotonic_seconds(),
                           .budget = f->budget_seconds > 0 ? f->budget_seconds : REPLAY_SECONDS};
    for (size_t i = 0; i < f->result_count; i++) {
        const case_result *result = &f->results[i];
        note_run(run, &result->c, result->verdict, result->seconds);
        run->given_seconds = case_equal(&result->c, &f->c) ? result->seconds : run->given_seconds;
    }
    diagnosis_run_allow(run, 1);
}

void diagnosis_run_close(diagnosis_run *run) {
    case_list_free(&run->shapes);
}

void diagnosis_run_allow(diagnosis_run *run, double share) {
    run->deadline = run->start + run->budget * share;
    run->quiet_work = 0;
}

bool diagnosis_run_goes_on(const diagnosis_run *run) {
    return run->status == QC_OK && run->hangs < MAX_HANGS &&
           subject_is_usable(run->target->subject) && monotonic_seconds() < run->deadline;
}

static bool is_miscalculation(verdict value) {
    return value == VERDICT_WRONG || value == VERDICT_UNREPEATABLE;
}

bool diagnosis_run_concerns(const diagnosis_run *run, verdict value) {
    return value == run->failure->verdict ||
           (is_miscalculation(value) && is_miscalculation(run->failure->verdict));
}

static double work_of_all_calls(const check_case *c) {
    return case_work(c) * scenario_calls(c->scenario);
}

static double running_seconds(const diagnosis_run *run, const check_case *c) {
    const check_case *given = &run->failure->c;
    if (run->failure->verdict == VERDICT_HANG) {
        return run->given_seconds;
    }
    return case_work(given) < SMALL_WORK
               ? 0
               : run->given_seconds * work_of_all_calls(c) / work_of_all_calls(given);
}

bool diagnosis_run_can_afford(const diagnosis_run *run, const check_case *c) {
    check_case shape = shape_of(c);
    double compiling = case_list_has(&run->shapes, &shape) ? 0 : run->compile_seconds;
    return diagnosis_run_goes_on(run) &&
           monotonic_seconds() + compiling + running_seconds(run, c) < run->deadline;
}

/* Only a cancellation ends the diagnosis: any other trouble leaves one case without an answer. */
static bool is_fatal(verdict value) {
    return value == VERDICT_CRASH || value == VERDICT_DEVICE_FAULT;
}

/* An experiment can find a second and worse fault, which no case of the run has shown. */
static void note_other_crash(diagnosis_run *run, const attempt *a) {
    if (is_fatal(a->outcome.verdict) && !is_fatal(run->failure->verdict) && !run->saw_other_crash) {
        char name[CASE_NAME_SIZE];
        run->saw_other_crash = true;
        add_pattern(run, "other-crash", "While this was looked into, the case %s %s.",
                    case_name(run->target, &a->c, name),
                    a->outcome.verdict == VERDICT_CRASH ? "crashed" : "caused a device fault");
    }
}

static answer conclude(diagnosis_run *run, qc_status status, const attempt *a) {
    if (status != QC_OK) {
        run->status = status == QC_ERROR_CANCELLED ? status : run->status;
        return ANSWER_NONE;
    }
    verdict value = a->outcome.verdict;
    run->hangs += value == VERDICT_HANG;
    note_other_crash(run, a);
    note_run(run, &a->c, value, a->outcome.seconds);
    if (value == VERDICT_PASSED) {
        return ANSWER_PASSES;
    }
    return verdict_is_failure(value) ? ANSWER_FAILS : ANSWER_NONE;
}

static answer narrowed(const diagnosis_run *run, answer any, const attempt *a) {
    return any == ANSWER_FAILS && !diagnosis_run_concerns(run, a->outcome.verdict) ? ANSWER_NONE
                                                                                   : any;
}

/* The run's least case with another N, which costs no compilation. A run that stopped at its first
 * failure may have none, and then one is made. */
static bool find_another_shape(const diagnosis_run *run, const check_case *c, check_case *found) {
    const failure *f = run->failure;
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
    return least || case_resize_up(run, found, DIMENSION_N, c->n + 1);
}

static void run_another_shape(diagnosis_run *run, const target *t, const check_case *c) {
    check_case other;
    if (find_another_shape(run, c, &other) && diagnosis_run_can_afford(run, &other)) {
        attempt a;
        conclude(run, attempt_run(t, &other, &a, run->error), &a);
        attempt_free(&a);
    }
}

answer diagnosis_run_attempt_as(diagnosis_run *run, const target *t, const check_case *c,
                                attempt *a) {
    *a = (attempt){0};
    if (run->remembers) {
        run_another_shape(run, t, c);
    }
    return diagnosis_run_can_afford(run, c) ? conclude(run, attempt_run(t, c, a, run->error), a)
                                            : ANSWER_NONE;
}

answer diagnosis_run_attempt(diagnosis_run *run, const check_case *c, attempt *a) {
    if (c->scenario == SCENARIO_SOAK &&
        run->quiet_work >= MAX_QUIET_SOAKS * case_work(&run->failure->c)) {
        *a = (attempt){0};
        return ANSWER_NONE;
    }
    return narrowed(run, diagnosis_run_attempt_as(run, run->target, c, a), a);
}

answer diagnosis_run_ask(diagnosis_run *run, const check_case *c) {
    attempt a;
    answer result = diagnosis_run_attempt(run, c, &a);
    attempt_free(&a);
    return result;
}

answer diagnosis_run_ask_often(diagnosis_run *run, const check_case *c, int seeds) {
    answer first = ANSWER_NONE;
    if (seeds > SEEDS_OF_LARGE_CASE && case_is_large(c) && !run->erratic &&
        c->scenario != SCENARIO_SOAK) {
        seeds = SEEDS_OF_LARGE_CASE;
    }
    for (int turn = 1; turn <= seeds; turn++) {
        check_case other = reseeded(*c, turn);
        answer next = diagnosis_run_ask(run, &other);
        if (next == ANSWER_NONE || (turn > 1 && next != first)) {
            return ANSWER_NONE;
        }
        first = next;
    }
    return first;
}

answer diagnosis_run_rerun(diagnosis_run *run, attempt *a, const trial *edited) {
    const target *t = run->target;
    if (a->c.scenario >= SCENARIO_NEW_WEIGHTS || a->problem.refusal ||
        !diagnosis_run_can_afford(run, &a->c)) {
        return ANSWER_NONE;
    }
    outcome_free(&a->outcome);
    free(a->judgement.mask);
    a->judgement = (judgement){0};
    qc_status status = subject_run(t->subject, t->row, edited, &a->outcome, run->error);
    if (status == QC_OK && a->outcome.verdict == VERDICT_PASSED) {
        status = (t->suite->judge ? t->suite->judge : judge_outputs)(
            &a->problem, a->outcome.outputs, &a->judgement, run->error);
        a->outcome.verdict = judgement_failed(&a->judgement) ? VERDICT_WRONG : VERDICT_PASSED;
    }
    return narrowed(run, conclude(run, status, a), a);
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
