#include "verify/execute.h"

#include "base/status.h"
#include "verify/scenarios.h"
#include "verify/unpacked.h"

#include <ctype.h>

static qc_status read_refusal(execution *s) {
    const qc_device *device = s->how->device;
    int32_t refused = 0;
    TRY(device->copy(device, &refused, s->refused->data, sizeof refused, s->memory.stream,
                     s->error));
    s->kernel_failed = refused != 0;
    return refused ? QC_FAIL(s->error, QC_ERROR_VALUE, "it set the flag `refused`") : QC_OK;
}

static qc_status inspect_memory(execution *s) {
    bool written = false;
    qc_error description;
    TRY(region_set_snapshot(&s->memory, s->error));
    TRY(region_check_margins(&s->memory, &written, &description, s->error));
    if (written) {
        s->result->verdict = VERDICT_MARGIN_WRITTEN;
        s->result->message = description;
    }
    if (s->main.gap_written) {
        s->result->verdict = VERDICT_MARGIN_WRITTEN;
        qc_describe(&s->result->message, "it wrote between the elements of %s, which is a view",
                    s->main.gap_written);
    }
    bool weights_gone = s->kernel->contract.owns_weights && s->kernel->prepare;
    return execution_check_inputs(s, s->t->call,
                                  weights_gone ? ACTIVATIONS : WEIGHTS | ACTIVATIONS);
}

static qc_status run_session(execution *s) {
    const qc_device *device = s->how->device;
    if (s->t->scenario == SCENARIO_STREAM || s->t->scenario == SCENARIO_GRAPH) {
        TRY(device->create_stream(device, &s->memory.stream, s->error));
    }
    TRY(region_add(&s->memory, "the flag `refused`", sizeof(int32_t), sizeof(int32_t), &s->refused,
                   s->error));
    TRY(device->fill(device, s->refused->data, 0, sizeof(int32_t), s->memory.stream, s->error));
    TRY(site_create(&s->main, &s->memory, s->t, s->t->call, NULL, s->error));
    TRY(scenario_run(s));
    if (s->memory.stream) {
        TRY(device->synchronize(device, NULL, s->error));
    }
    TRY(read_refusal(s));
    return inspect_memory(s);
}

static void trim(qc_error *text) {
    size_t end = strnlen(text->message, sizeof text->message - 1);
    while (end > 0 && isspace((unsigned char)text->message[end - 1])) {
        end--;
    }
    text->message[end] = '\0';
    size_t start = strspn(text->message, " \t\r\n");
    memmove(text->message, text->message + start, end - start + 1);
}

/* Declining or refusing a call is no licence to damage the caller's memory. Only in the plain
 * scenarios is it certain what the inputs should hold. */
static void inspect_after_failure(execution *s) {
    outcome *result = s->result;
    if (!s->kernel_failed || result->status == QC_ERROR_CANCELLED ||
        s->t->scenario > SCENARIO_SOAK ||
        (result->verdict != VERDICT_DECLINED && result->verdict != VERDICT_ERROR)) {
        return;
    }
    outcome failure = *result;
    result->verdict = VERDICT_PASSED;
    if (inspect_memory(s) != QC_OK || result->verdict == VERDICT_PASSED) {
        *result = failure;
        return;
    }
    error_append(&result->message, ", in a call that it %s%s%s",
                 failure.verdict == VERDICT_DECLINED ? "declined" : "refused",
                 *failure.message.message ? ": " : "", failure.message.message);
}

static verdict verdict_of_failure(execution *s, qc_status status) {
    /* A failed capture looks like a device fault, but leaves the device in working order. */
    const qc_device *device = s->how->device;
    qc_error fault = {""};
    if (status == QC_ERROR_DEVICE && !s->capturing) {
        return VERDICT_DEVICE_FAULT;
    }
    if (device->synchronize(device, s->memory.stream, &fault) == QC_ERROR_DEVICE) {
        s->result->message = fault;
        return VERDICT_DEVICE_FAULT;
    }
    if (status == QC_ERROR_UNSUPPORTED && s->took_call && s->kernel_failed && !s->capturing) {
        error_prefix(&s->result->message, "it declined a call, but had just taken one of the same "
                                          "shapes, types and options at the same addresses");
        return VERDICT_DECLINED_DATA;
    }
    if (status == QC_ERROR_UNSUPPORTED) {
        return VERDICT_DECLINED;
    }
    size_t bytes = 0;
    for (int32_t i = 0; i < s->memory.count; i++) {
        bytes += s->memory.regions[i].bytes;
    }
    /* A kernel may lack the room for a huge case, as we may, but not for an ordinary one. */
    bool no_room = status == QC_ERROR_MEMORY && (!s->kernel_failed || bytes > (size_t)1 << 30);
    return no_room ? VERDICT_NOT_TRIED : VERDICT_ERROR;
}

static void account_for_failure(execution *s, qc_status status) {
    outcome *result = s->result;
    outcome_free(result);
    result->status = status;
    result->verdict = verdict_of_failure(s, status);
    trim(&result->message);
    if (verdict_is_failure(result->verdict) && !*result->message.message) {
        qc_describe(&result->message,
                    "it returned the status %d (%s) and no message; success is QC_OK, which is 0",
                    (int)status, qc_status_name(status));
    }
    inspect_after_failure(s);
}

static void end_session(execution *s, qc_status status) {
    const qc_device *device = s->how->device;
    if (status != QC_OK) {
        /* Nothing of this case may still be writing when the next one has the arena. */
        device->synchronize(device, NULL, &(qc_error){""});
    }
    if (s->graph) {
        device->destroy_graph(device, s->graph);
    }
    execution_release_state(s);
    region_set_release(&s->memory);
    if (s->memory.stream) {
        device->destroy_stream(device, s->memory.stream);
    }
}

/* Whatever else became of the call, its caller would now compute other results. */
static void inspect_float_mode(execution *s) {
    if (s->how->inspects_team) {
        execution_note_mode(s, float_mode_repair_team(&s->float_mode),
                            "one of the OpenMP threads that it used");
    }
    outcome *result = s->result;
    if (s->mode_change && result->verdict != VERDICT_DEVICE_FAULT &&
        result->verdict != VERDICT_MARGIN_WRITTEN) {
        result->verdict = VERDICT_FLOAT_MODE_CHANGED;
        qc_describe(&result->message,
                    "%s changed %s and left it so, which alters its caller's arithmetic; save the "
                    "floating-point mode with fegetenv, and restore it with fesetenv",
                    s->mode_changer, s->mode_change);
    }
}

static qc_status execute_as_given(executor *how, const qc_kernel *kernel, const trial *t,
                                  outcome *result, qc_error *error) {
    execution s = {.how = how,
                   .kernel = kernel,
                   .t = t,
                   .result = result,
                   .error = &result->message,
                   .float_mode = float_mode_current()};
    s.memory = (region_set){.device = how->device,
                            .guards = how->guards,
                            .arena = &how->arena,
                            .placement = t->placement,
                            .margin_fill = t->margin_fill};
    qc_status status = run_session(&s);
    if (status != QC_OK) {
        account_for_failure(&s, status);
    }
    end_session(&s, status);
    inspect_float_mode(&s);
    result->message.message[sizeof result->message.message - 1] = '\0';
    return status == QC_ERROR_CANCELLED
               ? QC_FAIL(error, status,
                         "cancelled: the kernel returned QC_ERROR_CANCELLED, which is %d",
                         (int)status)
               : QC_OK;
}

qc_status execute(executor *how, const qc_kernel *kernel, const trial *t, outcome *result,
                  qc_error *error) {
    *result = (outcome){0};
    bool needs_streams = t->scenario == SCENARIO_STREAM || t->scenario == SCENARIO_GRAPH;
    if (needs_streams && !device_has_streams(how->device)) {
        result->verdict = VERDICT_NOT_TRIED;
        qc_describe(&result->message, "the device has no streams");
        return QC_OK;
    }
    if (!kernel->contract.unpacked_codes) {
        return execute_as_given(how, kernel, t, result, error);
    }
    unpacked_call call;
    unpacked_call earlier = {0};
    qc_status status = unpacked_call_make(t->call, &call, error);
    if (status == QC_OK && t->earlier) {
        status = unpacked_call_make(t->earlier, &earlier, error);
    }
    if (status == QC_OK) {
        trial extended = *t;
        extended.call = &call.call;
        extended.earlier = t->earlier ? &earlier.call : NULL;
        status = execute_as_given(how, kernel, &extended, result, error);
    }
    unpacked_call_free(&call);
    unpacked_call_free(&earlier);
    return status;
}

void executor_close(executor *how) {
    if (how->arena) {
        how->device->release(how->device, how->arena);
    }
    how->arena = NULL;
}
