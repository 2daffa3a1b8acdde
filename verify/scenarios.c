#include "verify/scenarios.h"

#include "base/clock.h"
#include "base/float_mode.h"
#include "base/random.h"
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/staging.h"
#include "verify/memory_limit.h"
#include "verify/strides.h"

enum {
    WORKSPACE_ALIGNMENT = 256,
    GRAPH_REPLAYS = 2
};

/* The slow work has to outlast the host's part of a call. */
static const double LEAST_DELAY = 0.003;
static const double MOST_DELAY = 0.05;

static qc_status synchronize(execution *s) {
    return s->how->device->synchronize(s->how->device, s->memory.stream, s->error);
}

static qc_status from_kernel(execution *s, qc_status status) {
    if (s->how->returned) {
        s->how->returned();
    }
    s->kernel_failed = status != QC_OK;
    return status;
}

void execution_note_mode(execution *s, const char *change, const char *changer) {
    if (!s->mode_change) {
        s->mode_change = change;
        s->mode_changer = changer;
    }
}

static void repair_mode(execution *s, const char *changer) {
    execution_note_mode(s, float_mode_repair(&s->float_mode), changer);
}

static qc_call placed(const execution *s, qc_call call) {
    call.device = s->how->device;
    call.stream = s->memory.stream;
    call.threads = s->how->threads;
    call.workspace = s->workspace ? s->workspace->data : NULL;
    call.refused = (int32_t *)s->refused->data;
    call.context = s->kernel->context;
    call.state = s->state;
    return call;
}

static void announce(const execution *s) {
    if (s->how->placed) {
        s->how->placed(&s->memory);
    }
}

void execution_release_state(execution *s) {
    if (s->prepared && s->kernel->release) {
        s->kernel->release(s->state);
        repair_mode(s, "`release`");
    }
    s->prepared = false;
    s->state = NULL;
}

qc_status execution_check_inputs(execution *s, const qc_call *source, int which) {
    bool changed = false;
    qc_error description;
    TRY(site_check(&s->main, source, which, &changed, &description, s->error));
    /* Calls that differ because the first changed an input were never equal calls. */
    verdict so_far = s->result->verdict;
    if (changed && (so_far == VERDICT_PASSED || so_far == VERDICT_UNREPEATABLE)) {
        s->result->verdict = VERDICT_INPUT_CHANGED;
        s->result->message = description;
    }
    return QC_OK;
}

/* Prepares the main site's weights, which came from `source`, for a call like that of `sized`. */
static qc_status prepare(execution *s, const site *sized, const qc_call *source) {
    execution_release_state(s);
    if (!s->kernel->prepare) {
        return QC_OK;
    }
    announce(s);
    qc_call call = placed(s, site_weights_only(sized));
    call.workspace = NULL;
    qc_status status = s->kernel->prepare(&call, &s->state, s->error);
    repair_mode(s, "`prepare`");
    TRY(from_kernel(s, status));
    s->prepared = true;
    if (!s->kernel->contract.owns_weights) {
        return QC_OK;
    }
    TRY(synchronize(s));
    TRY(execution_check_inputs(s, source, WEIGHTS));
    return site_poison(&s->main, WEIGHTS, s->error);
}

qc_call execution_call(const execution *s, const site *where) {
    return placed(s, where->call);
}

/* One workspace serves the main site and the others. */
static qc_status add_workspace(execution *s, const site *others, size_t other_count) {
    size_t bytes = 0;
    for (size_t i = 0; i <= other_count; i++) {
        qc_call call = execution_call(s, i == 0 ? &s->main : &others[i - 1]);
        size_t wanted = kernel_workspace_bytes(s->kernel, &call);
        bytes = wanted > bytes ? wanted : bytes;
    }
    repair_mode(s, "`workspace_bytes`");
    if (bytes > (size_t)TENSOR_MAX_COUNT) {
        return from_kernel(s, QC_FAIL(s->error, QC_ERROR_VALUE,
                                      "`workspace_bytes` asked for %zu bytes; look for a size that "
                                      "overflowed or went negative",
                                      bytes));
    }
    if (s->how->device->is_host && require_memory((double)bytes, s->error) != QC_OK) {
        error_prefix(s->error, "the workspace");
        return QC_ERROR_MEMORY;
    }
    TRY(region_add(&s->memory, "the workspace", bytes, WORKSPACE_ALIGNMENT, &s->workspace,
                   s->error));
    announce(s);
    return QC_OK;
}

static qc_status soil(execution *s, const site *where) {
    const qc_device *device = s->how->device;
    TRY(device->fill(device, s->workspace->data, s->t->workspace_fill, s->workspace->bytes,
                     s->memory.stream, s->error));
    return site_soil(where, s->error);
}

static qc_status launch(execution *s, const site *where) {
    qc_call call = placed(s, where->call);
    if (where == &s->main && s->kernel->path && !*s->result->path) {
        const char *path = s->kernel->path(&call);
        repair_mode(s, "`path`");
        snprintf(s->result->path, sizeof s->result->path, "%s", path ? path : "");
    }
    qc_status status = kernel_launch(s->kernel, &call, s->error);
    repair_mode(s, "`run`");
    s->took_call |= status == QC_OK && where == &s->main;
    return from_kernel(s, status);
}

qc_status execution_call_once(execution *s, const site *where) {
    TRY(soil(s, where));
    return launch(s, where);
}

qc_status execution_set_up(execution *s, const qc_call *weights, const qc_call *activations,
                           const site *others, size_t other_count) {
    TRY(site_load(&s->main, weights, WEIGHTS, s->error));
    TRY(site_load(&s->main, activations, ACTIVATIONS, s->error));
    TRY(prepare(s, &s->main, weights));
    return add_workspace(s, others, other_count);
}

static qc_status set_up(execution *s, const qc_call *weights, const qc_call *activations) {
    return execution_set_up(s, weights, activations, NULL, 0);
}

qc_status execution_fetch(execution *s, site *where, qc_tensor *outputs) {
    TRY(synchronize(s));
    return site_fetch(where, outputs, s->error);
}

static qc_status fetch(execution *s) {
    return execution_fetch(s, &s->main, s->result->outputs);
}

/* A kernel that need not repeat itself may also vary its zeros' signs and its NaNs. */
static bool outputs_agree(const execution *s, const qc_tensor *a, const qc_tensor *b) {
    USE_DEFAULT_FLOAT_MODE();
    if (!a->data || memcmp(a->data, b->data, qc_tensor_bytes(a)) == 0) {
        return true;
    }
    bool agree = s->kernel->contract.nondeterministic;
    for (int64_t i = 0, count = qc_tensor_count(a); agree && i < count; i++) {
        agree = tensor_elements_match(a, b, i) || tensor_value(a, i) == tensor_value(b, i);
    }
    return agree;
}

/* The name of the first output in which two calls differ, or NULL. */
static const char *differing_output(const execution *s, const qc_tensor *a, const qc_tensor *b) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (!outputs_agree(s, &a[i], &b[i])) {
            return s->main.call.outputs[i].name;
        }
    }
    return NULL;
}

static void free_outputs(qc_tensor *outputs) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&outputs[i]);
    }
}

/* Fetches the outputs of a call that had the inputs of call number `first`. */
static qc_status compare_with_first(execution *s, int call, int first) {
    TRY(fetch(s));
    const char *output = differing_output(s, s->result->outputs, s->result->first_outputs);
    if (output) {
        s->result->verdict = VERDICT_UNREPEATABLE;
        qc_describe(s->error, "call %d gave other bits in %s than call %d, on equal inputs", call,
                    output, first);
    }
    return QC_OK;
}

/* Calls `once` so many times, or until its outputs change. */
static qc_status repeat(execution *s, qc_status (*once)(execution *), int calls) {
    outcome *result = s->result;
    TRY(once(s));
    TRY(execution_fetch(s, &s->main, calls > 1 ? result->first_outputs : result->outputs));
    for (int call = 2; call <= calls && result->verdict != VERDICT_UNREPEATABLE; call++) {
        TRY(once(s));
        TRY(compare_with_first(s, call, 1));
    }
    if (result->verdict != VERDICT_UNREPEATABLE) {
        free_outputs(result->first_outputs);
    }
    return QC_OK;
}

static qc_status call_once(execution *s) {
    return execution_call_once(s, &s->main);
}

/* Scenarios */

static qc_status run_plain(execution *s) {
    TRY(set_up(s, s->t->call, s->t->call));
    bool repeats = s->t->scenario == SCENARIO_REPEAT || s->t->scenario == SCENARIO_SOAK;
    int calls = s->t->calls ? s->t->calls : scenario_calls(s->t->scenario);
    return repeat(s, call_once, repeats ? calls : 1);
}

static qc_status run_new_weights(execution *s) {
    TRY(set_up(s, s->t->earlier, s->t->earlier));
    TRY(call_once(s));
    TRY(synchronize(s));
    execution_release_state(s);
    return run_plain(s);
}

static bool same_counts(const qc_call *a, const qc_call *b) {
    for (int i = 0; i < QC_MAX_PARAMS && a->params[i].name; i++) {
        if (a->params[i].integer != qc_parameter(b, a->params[i].name)->integer) {
            return false;
        }
    }
    return true;
}

static qc_status run_after_large(execution *s) {
    site large;
    TRY(site_create(&large, &s->memory, s->t, s->t->earlier, &s->main, s->error));
    TRY(site_load(&large, s->t->earlier, ACTIVATIONS, s->error));
    TRY(site_load(&s->main, s->t->call, WEIGHTS | ACTIVATIONS, s->error));
    TRY(prepare(s, &large, s->t->call));
    TRY(add_workspace(s, &large, 1));
    TRY(execution_call_once(s, &large));
    /* A state serves only the parameters that it was prepared with, and one may count the rows. */
    if (!same_counts(s->t->call, s->t->earlier)) {
        TRY(synchronize(s));
        execution_release_state(s);
        TRY(site_load(&s->main, s->t->call, WEIGHTS, s->error));
        TRY(prepare(s, &s->main, s->t->call));
    }
    TRY(site_soil(&s->main, s->error));
    TRY(launch(s, &s->main));
    return fetch(s);
}

/* Gives one element of the first input, at a random place, its value in the earlier call. */
static qc_status change_one_element(execution *s) {
    const qc_tensor *own = &s->t->call->inputs[0].tensor;
    const qc_tensor *other = &s->t->earlier->inputs[0].tensor;
    const qc_tensor *placed_input = &s->main.call.inputs[0].tensor;
    int64_t count = qc_tensor_count(own);
    rng random = {s->t->seed};
    int64_t start = rng_below(&random, count);
    for (int64_t i = 0; i < count && !tensor_has_strides(placed_input); i++) {
        int64_t index = (start + i) % count;
        if (!tensor_elements_match(own, other, index)) {
            size_t bytes = qc_dtype_bytes(own->dtype);
            size_t offset = (size_t)index * bytes;
            return s->how->device->copy(s->how->device, (char *)placed_input->data + offset,
                                        (const char *)other->data + offset, bytes, s->memory.stream,
                                        s->error);
        }
    }
    return QC_OK;
}

static qc_status call_on(execution *s, const qc_call *activations) {
    TRY(site_load(&s->main, activations, ACTIVATIONS, s->error));
    return call_once(s);
}

/* Only the case's own x has an answer. On the earlier x the kernel is held to its first call. */
static qc_status check_call_on_earlier(execution *s, int call, const qc_tensor *first,
                                       qc_tensor *latest) {
    TRY(call_on(s, s->t->earlier));
    TRY(execution_fetch(s, &s->main, latest));
    const char *output = differing_output(s, latest, first);
    if (output && !differing_output(s, latest, s->result->first_outputs)) {
        s->result->verdict = VERDICT_STALE;
        qc_describe(s->error,
                    "call %d gave the %s of the call before it, though its input had been "
                    "rewritten in place",
                    call, output);
    } else if (output && !s->kernel->contract.nondeterministic) {
        s->result->verdict = VERDICT_UNREPEATABLE;
        qc_describe(s->error, "call %d gave other bits in %s than call 1, on equal inputs", call,
                    output);
    }
    return QC_OK;
}

/* The calls have the earlier x; the case's x with one element changed, which a cache that samples x
 * mistakes for the next; and then the case's x and the earlier one in turn. */
static qc_status alternate_inputs(execution *s, qc_tensor *on_earlier, qc_tensor *latest) {
    const int first_own_call = 3;
    outcome *result = s->result;
    TRY(set_up(s, s->t->call, s->t->earlier));
    TRY(call_once(s));
    TRY(execution_fetch(s, &s->main, on_earlier));
    TRY(site_load(&s->main, s->t->call, ACTIVATIONS, s->error));
    TRY(change_one_element(s));
    TRY(call_once(s));
    TRY(call_on(s, s->t->call));
    TRY(execution_fetch(s, &s->main, result->first_outputs));
    TRY(fetch(s));
    for (int call = first_own_call + 1; call < NEW_X_CALLS && result->verdict == VERDICT_PASSED;
         call += 2) {
        TRY(check_call_on_earlier(s, call, on_earlier, latest));
        TRY(call_on(s, s->t->call));
        TRY(result->verdict == VERDICT_PASSED ? compare_with_first(s, call + 1, first_own_call)
                                              : synchronize(s));
    }
    return QC_OK;
}

static qc_status run_new_x(execution *s) {
    qc_tensor on_earlier[QC_MAX_OUTPUTS] = {0};
    qc_tensor latest[QC_MAX_OUTPUTS] = {0};
    qc_status status = alternate_inputs(s, on_earlier, latest);
    free_outputs(on_earlier);
    free_outputs(latest);
    if (s->result->verdict != VERDICT_UNREPEATABLE) {
        free_outputs(s->result->first_outputs);
    }
    return status;
}

/* Work on another stream runs too soon: it reads the old inputs, and what it writes is soiled. */
static qc_status run_behind_slow_work(execution *s) {
    site staged;
    TRY(site_create(&staged, &s->memory, s->t, s->t->call, &s->main, s->error));
    TRY(site_load(&staged, s->t->call, ACTIVATIONS, s->error));
    TRY(set_up(s, s->t->call, s->t->earlier));
    TRY(call_once(s));
    double start = monotonic_seconds();
    TRY(call_once(s));
    double delay = fmin(LEAST_DELAY + 4 * (monotonic_seconds() - start), MOST_DELAY);
    TRY(synchronize(s));
    TRY(s->how->device->delay(s->how->device, s->memory.stream, delay, s->error));
    TRY(site_copy(&s->main, &staged, ACTIVATIONS, s->error));
    TRY(call_once(s));
    return fetch(s);
}

static qc_status captured_work(void *argument, qc_error *error) {
    (void)error; /* it is the execution's own */
    execution *s = argument;
    return launch(s, &s->main);
}

static qc_status replay_once(execution *s) {
    TRY(soil(s, &s->main));
    return s->how->device->replay(s->how->device, s->graph, s->memory.stream, s->error);
}

static qc_status run_graph(execution *s) {
    const qc_device *device = s->how->device;
    TRY(set_up(s, s->t->call, s->t->earlier));
    TRY(call_once(s));
    TRY(synchronize(s));
    s->capturing = true;
    TRY(from_kernel(
        s, device->capture(device, s->memory.stream, captured_work, s, &s->graph, s->error)));
    s->capturing = false;
    /* A launch that escaped the capture must not be taken for the replay's work. */
    TRY(device->synchronize(device, NULL, s->error));
    TRY(site_load(&s->main, s->t->call, ACTIVATIONS, s->error));
    return repeat(s, replay_once, GRAPH_REPLAYS);
}

qc_status scenario_run(execution *s) {
    static qc_status (*const scenarios[SCENARIO_COUNT])(execution *) = {
        [SCENARIO_PLAIN] = run_plain,
        [SCENARIO_REPEAT] = run_plain,
        [SCENARIO_SOAK] = run_plain,
        [SCENARIO_BATCH] = run_batches,
        [SCENARIO_NEW_X] = run_new_x,
        [SCENARIO_NEW_WEIGHTS] = run_new_weights,
        [SCENARIO_AFTER_LARGE] = run_after_large,
        [SCENARIO_STREAM] = run_behind_slow_work,
        [SCENARIO_GRAPH] = run_graph,
    };
    qc_call offered = placed(s, s->main.call);
    bool has_strides = s->t->strided || s->t->view != VIEW_NONE;
    if (has_strides && s->kernel->supports && !s->kernel->supports(&offered)) {
        return QC_FAIL(s->error, QC_ERROR_UNSUPPORTED, "`supports` declines %s",
                       s->t->strided ? "a strided x" : "a view");
    }
    return scenarios[s->t->scenario](s);
}
