#include "verify/subject.h"

#include "base/clock.h"
#include "base/status.h"
#include "dispatch/modules.h"
#include "verify/execute.h"
#include "verify/worker/client.h"

#include <stdlib.h>

enum {
    USUAL_ALIGNMENT = 16,
    USUAL_TIMEOUT_SECONDS = 300
};

struct subject {
    const qc_backend *backend;
    executor local;
    bool faulted;

    bool isolated;
    worker worker;
    char *worker_path;
    const char *plugin_command[3];
    const qc_backend *predicates; /* NULL, or a table in this process that has the `supports` */
    /* Once it has crashed or hung, it is asked only on running a case, where that is a finding. */
    bool supports_is_broken;

    qc_progress progress;
    int64_t done, total;
    char what[200];
};

bool subject_continues(const subject *s) {
    return !s->worker.cancelled && progress_continues(&s->progress, s->done, s->total, s->what);
}

static bool continues(void *context) {
    return subject_continues(context);
}

static qc_status open_worker(subject *s, const qc_verify_options *options, qc_error *error) {
    s->isolated = true;
    s->worker = (worker){
        .command = options->worker_command,
        .timeout_seconds =
            options->timeout_seconds > 0 ? options->timeout_seconds : USUAL_TIMEOUT_SECONDS,
        .threads = options->threads,
        .continues = continues,
        .context = s,
    };
    if (!options->worker_command) {
        s->worker_path = installed_path("worker");
        if (!s->worker_path) {
            return OUT_OF_MEMORY(error);
        }
        s->plugin_command[0] = s->worker_path;
        s->plugin_command[1] = options->plugin;
        s->worker.command = s->plugin_command;
    }
    s->predicates = options->backend;
    s->backend = &s->worker.backend;
    return worker_open(&s->worker, error);
}

static qc_status open_here(subject *s, const qc_verify_options *options, qc_error *error) {
    /* A stranger's stray read must not end the caller's process; ours may. */
    s->local = (executor){.device = options->device,
                          .threads = options->threads,
                          .inspects_team = options->backend != NULL,
                          .guards = options->backend ? GUARD_NONE : GUARD_PLACED_SIDE};
    s->backend = options->backend;
    if (s->backend) {
        TRY(backend_validate(s->backend, error));
    } else {
        TRY(qc_backend_open(options->backend_name ? options->backend_name : "reference",
                            &s->backend, error));
    }
    return options->device ? QC_OK : qc_device_open(s->backend->device, &s->local.device, error);
}

qc_status subject_open(const qc_verify_options *options, subject **opened, qc_error *error) {
    *opened = NULL;
    subject *s = calloc(1, sizeof *s);
    if (!s) {
        return OUT_OF_MEMORY(error);
    }
    s->progress = options->progress;
    bool isolated = options->worker_command || (options->plugin && !options->backend);
    qc_status status = (isolated ? open_worker : open_here)(s, options, error);
    if (status != QC_OK) {
        subject_close(s);
        return status;
    }
    *opened = s;
    return QC_OK;
}

void subject_close(subject *s) {
    if (s) {
        executor_close(&s->local);
        worker_close(&s->worker);
        free(s->worker_path);
        free(s);
    }
}

const qc_backend *subject_backend(const subject *s) {
    return s->backend;
}

const char *subject_device_model(const subject *s) {
    const char *model = s->isolated ? s->worker.greeting.model : s->local.device->model;
    return model ? model : "";
}

bool subject_has_streams(const subject *s) {
    return s->isolated ? s->worker.greeting.has_streams : device_has_streams(s->local.device);
}

bool subject_is_isolated(const subject *s) {
    return s->isolated;
}

worker *subject_worker(subject *s) {
    return s->isolated ? &s->worker : NULL;
}

bool subject_is_usable(const subject *s) {
    return !s->faulted;
}

void subject_set_progress(subject *s, int64_t done, int64_t total, const char *what) {
    s->done = done;
    s->total = total;
    snprintf(s->what, sizeof s->what, "%s", what);
}

bool subject_takes(subject *s, size_t row, const qc_call *call) {
    qc_kernel kernel = s->backend->kernels[row];
    if (s->predicates && row < s->predicates->kernel_count) {
        kernel.supports = s->predicates->kernels[row].supports;
        kernel.context = s->predicates->kernels[row].context;
    }
    if (!qc_kernel_takes(&kernel, call)) {
        return false;
    }
    if (!s->isolated || kernel.supports || !s->worker.rows[row].has_supports ||
        s->worker.cancelled || s->supports_is_broken) {
        return true;
    }
    outcome loss = {0};
    bool taken = worker_takes(&s->worker, row, call, &loss);
    s->supports_is_broken = loss.verdict != VERDICT_PASSED;
    return taken;
}

trial trial_for(const qc_call *call, const qc_contract *contract) {
    return (trial){.call = call,
                   .output_fill = POISON_BYTE,
                   .margin_fill = POISON_BYTE,
                   .workspace_fill = contract->zeroed_workspace ? 0 : POISON_BYTE,
                   .alignment = contract->alignment ? contract->alignment : USUAL_ALIGNMENT};
}

qc_status subject_run(subject *s, size_t row, const trial *t, outcome *result, qc_error *error) {
    *result = (outcome){0};
    double start = monotonic_seconds();
    if (!subject_continues(s)) {
        return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
    }
    if (s->faulted) {
        result->verdict = VERDICT_NOT_TRIED;
        qc_describe(&result->message, "the device cannot be used after a fault in this process");
    } else if (s->supports_is_broken && !worker_takes(&s->worker, row, t->call, result)) {
        result->verdict = VERDICT_DECLINED;
    }
    qc_status status = QC_OK;
    if (result->verdict == VERDICT_PASSED) {
        status = s->isolated ? worker_run(&s->worker, row, t, result, error)
                             : execute(&s->local, &s->backend->kernels[row], t, result, error);
    }
    result->seconds = monotonic_seconds() - start;
    s->faulted |= !s->isolated && result->verdict == VERDICT_DEVICE_FAULT;
    return status;
}

void outcome_free(outcome *result) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&result->outputs[i]);
        qc_tensor_free(&result->first_outputs[i]);
    }
}

const char *verdict_name(verdict value) {
    static const char *const names[VERDICT_COUNT] = {
        [VERDICT_PASSED] = "passed",
        [VERDICT_DECLINED] = "declined",
        [VERDICT_NOT_TRIED] = "not-tried",
        [VERDICT_WRONG] = "wrong",
        [VERDICT_UNREPEATABLE] = "unrepeatable",
        [VERDICT_INPUT_CHANGED] = "input-changed",
        [VERDICT_MARGIN_WRITTEN] = "out-of-bounds",
        [VERDICT_FLOAT_MODE_CHANGED] = "float-mode-changed",
        [VERDICT_ERROR] = "error",
        [VERDICT_NOT_REFUSED] = "not-refused",
        [VERDICT_STALE] = "stale",
        [VERDICT_BATCH_VARIANT] = "batch-variant",
        [VERDICT_DECLINED_DATA] = "declined-data",
        [VERDICT_UNTESTED] = "untested",
        [VERDICT_UNMET] = "unmet",
        [VERDICT_DEVICE_FAULT] = "device-fault",
        [VERDICT_CRASH] = "crash",
        [VERDICT_HANG] = "hang",
    };
    return names[value];
}
