#include "verify/kernel_run.h"

#include "base/clock.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/experts/routing.h"
#include "verify/family.h"
#include "verify/plan/stand_in.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MOST_HANGS = 5,
    MOST_CRASH_SECONDS = 30,
    PROGRESS_STEPS = 1000
};

/* Why no more of the kernel's cases run; NULL if they do. */
static const char *reason_to_stop(const kernel_run *run) {
    if (!subject_is_usable(run->target.subject)) {
        return "the device cannot be used after a fault in this process; isolate the kernel to go "
               "on";
    }
    if (run->failures > 0 && run->target.options->fail_fast) {
        return "the run was told to stop at the first failure";
    }
    if (run->hangs >= MOST_HANGS) {
        return "the kernel hung too often";
    }
    return run->crash_seconds > MOST_CRASH_SECONDS ? "the kernel crashed too often" : NULL;
}

static void describe_wrong(const attempt *a, qc_error *text) {
    const judgement *j = &a->judgement;
    const char *output = a->problem.call.outputs[j->output].name;
    if (j->wrong == 0) {
        error_append(
            text,
            "the rms error of %s is %.3g times the most that the contract's roundings can cause",
            output, j->share_of_rms_limit);
        return;
    }
    error_append(
        text, "%" PRId64 " of %" PRId64 " elements of %s are wrong; the first is element %" PRId64,
        j->wrong, j->total, output, j->first);
    const qc_tensor *expected = &a->problem.expected[j->output];
    const qc_tensor *actual = &a->outcome.outputs[j->output];
    if (tensor_present(expected) && qc_tensor_count(expected) == j->total) {
        error_append(text, ": expected %.9g, got %.9g", tensor_value(expected, j->first),
                     tensor_value(actual, j->first));
    }
    if (a->c.experts) {
        error_append(text, "; ");
        append_place_in_routing(text, &a->problem.call, j->first / a->c.n);
    }
}

static qc_status record(kernel_run *run, const attempt *a, qc_error *error) {
    if (run->result_count == run->result_capacity) {
        size_t capacity = 2 * run->result_capacity + 64;
        case_result *results = realloc(run->results, capacity * sizeof *results);
        if (!results) {
            return OUT_OF_MEMORY(error);
        }
        run->results = results;
        run->result_capacity = capacity;
    }
    const outcome *seen = &a->outcome;
    case_result *result = &run->results[run->result_count++];
    *result = (case_result){a->c,
                            seen->verdict,
                            seen->seconds,
                            .batches = seen->batches,
                            .differing_batch = seen->differing_batch,
                            .declined_when_called = a->declined_when_called,
                            .seen = a->judgement.seen};
    memcpy(result->path, seen->path, sizeof result->path);
    if (tensor_present(&a->problem.unit) && seen->verdict == VERDICT_PASSED) {
        result->accuracy = a->judgement.accuracy;
    }
    result->accuracy.share_of_rms_limit = a->judgement.share_of_rms_limit;
    run->failures += verdict_is_failure(seen->verdict);
    run->hangs += seen->verdict == VERDICT_HANG;
    if (seen->verdict == VERDICT_PASSED) {
        return QC_OK;
    }
    qc_error text = seen->message;
    if (judgement_failed(&a->judgement)) {
        error_append(&text, "%s", *text.message ? "; " : "");
        describe_wrong(a, &text);
    }
    result->message = strdup(text.message);
    return result->message ? QC_OK : OUT_OF_MEMORY(error);
}

static bool says_no_such_case(qc_status status) {
    return status == QC_ERROR_SHAPE || status == QC_ERROR_DTYPE || status == QC_ERROR_VALUE;
}

/* `a` is fit for attempt_free either way. */
static qc_status try_case(kernel_run *run, const check_case *c, attempt *a, qc_error *error) {
    const char *stop = reason_to_stop(run);
    qc_error reason = {""};
    *a = (attempt){.c = *c};
    double start = monotonic_seconds();
    qc_status status = stop ? QC_FAIL(&reason, QC_ERROR_VALUE, "%s", stop)
                            : attempt_run(&run->target, c, a, &reason);
    /* The case after a crash pays for a new worker. */
    bool crashed =
        a->outcome.verdict == VERDICT_CRASH || a->outcome.verdict == VERDICT_DEVICE_FAULT;
    run->crash_seconds += crashed || run->just_crashed ? monotonic_seconds() - start : 0;
    run->just_crashed = crashed;
    if (says_no_such_case(status)) {
        attempt_free(a);
        a->outcome = (outcome){.verdict = VERDICT_NOT_TRIED, .message = reason};
        return QC_OK;
    }
    return status == QC_OK ? QC_OK : QC_FAIL(error, status, "%s", reason.message);
}

static qc_status run_case(kernel_run *run, const check_case *c, qc_error *error) {
    attempt a;
    qc_status status = try_case(run, c, &a, error);
    if (status == QC_OK) {
        status = record(run, &a, error);
    }
    attempt_free(&a);
    return status;
}

static qc_status scout(kernel_run *run, const check_case *c, bool *taken, qc_error *error) {
    attempt a;
    qc_status status = try_case(run, c, &a, error);
    *taken = a.outcome.verdict != VERDICT_DECLINED;
    if (status == QC_OK && *taken) {
        status = record(run, &a, error);
    }
    attempt_free(&a);
    TRY(status);
    return case_list_add(*taken ? &run->scouted : &run->scouted_declined, c, error);
}

static bool device_lacks_scenario(const target *t, const check_case *c) {
    return (c->scenario == SCENARIO_STREAM || c->scenario == SCENARIO_GRAPH) &&
           !subject_has_streams(t->subject);
}

bool case_scout(const target *t, const check_case *c) {
    kernel_run *run = device_lacks_scenario(t, c) ? NULL : t->run;
    if (run && case_list_has(&run->scouted, c)) {
        return true;
    }
    if ((run && case_list_has(&run->scouted_declined, c)) || !case_is_taken(t, c)) {
        return false;
    }
    bool taken = true;
    if (run && run->scout_status == QC_OK && !reason_to_stop(run)) {
        run->scout_status = scout(run, c, &taken, &run->scout_error);
    }
    return taken;
}

static void show_progress(const kernel_run *run, double share, const char *what) {
    qc_error label;
    qc_describe(&label, "%s %s", subject_backend(run->target.subject)->name, what);
    subject_set_progress(run->target.subject,
                         (int64_t)(((double)run->position + share) * PROGRESS_STEPS),
                         (int64_t)run->kernel_count * PROGRESS_STEPS, label.message);
}

static bool is_wanted(const kernel_run *run, const check_case *c) {
    const qc_verify_options *options = run->target.options;
    return !case_list_has(&run->scouted, c) &&
           (!options->bits || !c->bits || c->bits == options->bits) &&
           (!options->dtype || !c->dtype || c->dtype == options->dtype);
}

/* The planner finds stand-ins for what `supports` declines. For a case that the kernel declines
 * only when called, the search has to run its candidates, and the run keeps those that it takes. */
static qc_status run_stand_in(kernel_run *run, const check_case *declined, qc_error *error) {
    /* A kernel that declines a graph or a view has not thereby declined the sizes. */
    bool is_plain =
        declined->scenario == SCENARIO_PLAIN && !declined->strided && declined->view == VIEW_NONE;
    if (declined->layer || (!is_plain && !run->stand_ins)) {
        return QC_OK;
    }
    if (!run->stand_ins) {
        run->stand_ins = stand_in_search_create(&run->target, case_scout);
    }
    if (!run->stand_ins) {
        return OUT_OF_MEMORY(error);
    }
    check_case stand_in;
    TRY(case_list_add(&run->scouted_declined, declined, error));
    stand_in_find(run->stand_ins, declined, &stand_in);
    return QC_OK;
}

static qc_status scouting_status(const kernel_run *run, qc_error *error) {
    return run->scout_status == QC_OK
               ? QC_OK
               : QC_FAIL(error, run->scout_status, "%s", run->scout_error.message);
}

/* Progress goes from the share `from` of the kernel's work, by `span`. */
static qc_status run_list(kernel_run *run, const case_list *list, double from, double span,
                          qc_error *error) {
    const target *t = &run->target;
    double whole_cost = 0;
    for (size_t i = 0; i < list->count; i++) {
        whole_cost += case_cost(&list->cases[i]);
    }
    double cost_done = 0;
    for (const check_case *c = list->cases; c < list->cases + list->count; c++) {
        if (device_lacks_scenario(t, c)) {
            case_list_note(&run->notes, "streams and graph capture: the device has none");
        } else if (is_wanted(run, c)) {
            char name[CASE_NAME_SIZE];
            show_progress(run, from + span * cost_done / whole_cost,
                          t->layer ? t->layer->info.name : case_name(t, c, name));
            TRY(run_case(run, c, error));
            if (run->results[run->result_count - 1].declined_when_called) {
                TRY(run_stand_in(run, c, error));
                TRY(scouting_status(run, error));
            }
        }
        cost_done += case_cost(c);
    }
    return QC_OK;
}

static qc_status run_suite(kernel_run *run, double from, double span, qc_error *error) {
    target *t = &run->target;
    case_list list = {0};
    show_progress(run, from, t->suite->op);
    t->run = run;
    qc_status status = plan_cases(t, &list, error);
    status = run->scout_status != QC_OK ? scouting_status(run, error) : status;
    for (int i = 0; i < MAX_NOTES && list.notes[i]; i++) {
        case_list_note(&run->notes, list.notes[i]);
    }
    if (status == QC_OK) {
        status = run_list(run, &list, from, span, error);
    }
    t->run = NULL;
    case_list_free(&list);
    return status;
}

qc_status kernel_run_use_layer(kernel_run *run, int32_t number, qc_error *error) {
    target *t = &run->target;
    if (t->layer) {
        qc_loaded_layer_free(&run->layer);
    }
    t->layer = NULL;
    t->layer_number = 0;
    if (number == 0) {
        return QC_OK;
    }
    const qc_stored_layer *stored =
        run->checkpoint ? qc_checkpoint_layer_at(run->checkpoint, (size_t)number - 1) : NULL;
    if (!stored || !same_family(stored->format, t->format->name)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "the case uses layer %d of a %s checkpoint; give the checkpoint too", number,
                       t->format->family);
    }
    TRY(qc_checkpoint_load_layer(run->checkpoint, (size_t)number - 1, &run->layer, error));
    t->layer = &run->layer;
    t->layer_number = number;
    return QC_OK;
}

static bool has_earlier_twin(const qc_checkpoint *checkpoint, size_t index) {
    const qc_stored_layer *layer = qc_checkpoint_layer_at(checkpoint, index);
    for (size_t i = 0; i < index; i++) {
        const qc_stored_layer *other = qc_checkpoint_layer_at(checkpoint, i);
        if (other->in_features == layer->in_features &&
            other->out_features == layer->out_features && other->bits == layer->bits &&
            strcmp(other->format, layer->format) == 0 &&
            strcmp(other->variant, layer->variant) == 0) {
            return true;
        }
    }
    return false;
}

qc_status kernel_run_all(kernel_run *run, qc_error *error) {
    const qc_verify_options *options = run->target.options;
    bool slow = run->target.slow;
    if (slow && run->checkpoint) {
        case_list_note(&run->notes,
                       "all but one layer of each shape: the scalar reference is slow");
    } else if (slow) {
        case_list_note(&run->notes, "large cases and many calls: the scalar reference is slow");
    }
    if (!run->checkpoint) {
        return run_suite(run, 0, 1, error);
    }
    size_t count = qc_checkpoint_summarize(run->checkpoint).layers;
    size_t layers_seen = 0;
    for (size_t i = 0; i < count; i++) {
        if (same_family(qc_checkpoint_layer_at(run->checkpoint, i)->format,
                        run->target.format->name) &&
            !(slow && has_earlier_twin(run->checkpoint, i)) &&
            checkpoint_layer_is_in_part(options, layers_seen++)) {
            TRY(kernel_run_use_layer(run, (int32_t)i + 1, error));
            TRY(run_suite(run, (double)i / (double)count, 1 / (double)count, error));
        }
    }
    return kernel_run_use_layer(run, 0, error);
}

qc_status kernel_run_named(kernel_run *run, const char *name, qc_error *error) {
    check_case c;
    qc_call call;
    TRY(case_parse(&run->target, name, &c, error));
    TRY(kernel_run_use_layer(run, c.layer, error));
    if (case_plan(&run->target, &c, &call, error) != QC_OK) {
        error_prefix(error, "there is no such case");
        return QC_ERROR_VALUE;
    }
    show_progress(run, 0, name);
    return run_case(run, &c, error);
}

qc_status kernel_run_add_breach(kernel_run *run, verdict kind, const check_case *declined,
                                const char *message, qc_error *error) {
    case_result *breaches = realloc(run->breaches, (run->breach_count + 1) * sizeof *breaches);
    if (!breaches) {
        return OUT_OF_MEMORY(error);
    }
    run->breaches = breaches;
    case_result *breach = &breaches[run->breach_count++];
    *breach = (case_result){.verdict = kind, .message = strdup(message)};
    breach->c = declined ? *declined : breach->c;
    return breach->message ? QC_OK : OUT_OF_MEMORY(error);
}

void kernel_run_free(kernel_run *run) {
    for (size_t i = 0; i < run->breach_count; i++) {
        free(run->breaches[i].message);
    }
    free(run->breaches);
    free(run->stand_ins);
    kernel_run_use_layer(run, 0, NULL);
    for (size_t i = 0; i < run->result_count; i++) {
        free(run->results[i].message);
    }
    free(run->results);
    case_list_free(&run->scouted);
    case_list_free(&run->scouted_declined);
}
