#include "verify/scenarios.h"

#include "base/clock.h"
#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/staging.h"
#include "verify/memory_limit.h"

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

/* One workspace serves the main site and `other`, which may be the same. */
static qc_status add_workspace(execution *s, const site *other) {
    qc_call calls[] = {placed(s, s->main.call), placed(s, other->call)};
    size_t first = kernel_workspace_bytes(s->kernel, &calls[0]);
    size_t second = kernel_workspace_bytes(s->kernel, &calls[1]);
    repair_mode(s, "`workspace_bytes`");
    size_t bytes = first > second ? first : second;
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
    return from_kernel(s, status);
}

static qc_status soil_and_launch(execution *s, const site *where) {
    TRY(soil(s, where));
    return launch(s, where);
}

/* Loads a call into the main site, and gets ready to launch it. */
static qc_status set_up(execution *s, const qc_call *weights, const qc_call *activations) {
    TRY(site_load(&s->main, weights, WEIGHTS, s->error));
    TRY(site_load(&s->main, activations, ACTIVATIONS, s->error));
    TRY(prepare(s, &s->main, weights));
    return add_workspace(s, &s->main);
}

static qc_status fetch(execution *s) {
    TRY(synchronize(s));
    return site_fetch(&s->main, s->result->outputs, s->error);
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

/* Calls `once` so many times, or until its outputs change. */
static qc_status repeat(execution *s, qc_status (*once)(execution *), int calls) {
    outcome *result = s->result;
    TRY(once(s));
    TRY(synchronize(s));
    TRY(site_fetch(&s->main, calls > 1 ? result->first_outputs : result->outputs, s->error));
    for (int call = 2; call <= calls; call++) {
        TRY(once(s));
        TRY(fetch(s));
        for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
            if (!outputs_agree(s, &result->outputs[i], &result->first_outputs[i])) {
                result->verdict = VERDICT_UNREPEATABLE;
                qc_describe(s->error, "call %d gave other bits in %s than call 1, on equal inputs",
                            call, s->main.call.outputs[i].name);
                return QC_OK;
            }
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&result->first_outputs[i]);
    }
    return QC_OK;
}

static qc_status call_once(execution *s) {
    return soil_and_launch(s, &s->main);
}

/* Scenarios */

static qc_status run_plain(execution *s) {
    scenario which = s->t->scenario;
    TRY(set_up(s, s->t->call, s->t->call));
    return repeat(s, call_once,
                  which == SCENARIO_SOAK     ? SOAK_CALLS
                  : which == SCENARIO_REPEAT ? REPEAT_CALLS
                                             : 1);
}

static qc_status run_new_weights(execution *s) {
    TRY(set_up(s, s->t->earlier, s->t->earlier));
    TRY(call_once(s));
    TRY(synchronize(s));
    execution_release_state(s);
    return run_plain(s);
}

static qc_status run_after_large(execution *s) {
    site large;
    TRY(site_create(&large, &s->memory, s->t, s->t->earlier, &s->main, s->error));
    TRY(site_load(&large, s->t->earlier, ACTIVATIONS, s->error));
    TRY(site_load(&s->main, s->t->call, WEIGHTS | ACTIVATIONS, s->error));
    TRY(prepare(s, &large, s->t->call));
    TRY(add_workspace(s, &large));
    TRY(soil_and_launch(s, &large));
    TRY(site_soil(&s->main, s->error));
    TRY(launch(s, &s->main));
    return fetch(s);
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
        [SCENARIO_NEW_WEIGHTS] = run_new_weights,
        [SCENARIO_AFTER_LARGE] = run_after_large,
        [SCENARIO_STREAM] = run_behind_slow_work,
        [SCENARIO_GRAPH] = run_graph,
    };
    qc_call offered = placed(s, s->main.call);
    if (s->t->strided && s->kernel->supports && !s->kernel->supports(&offered)) {
        return QC_FAIL(s->error, QC_ERROR_UNSUPPORTED, "`supports` declines a strided x");
    }
    return scenarios[s->t->scenario](s);
}
