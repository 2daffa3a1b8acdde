#include "timing/timed_kernel.h"

#include "base/float8.h"
#include "base/float_mode.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "timing/remote.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static bool has_passed(const timed_kernel *k) {
    return k->outcome.verdict == VERDICT_PASSED;
}

static verdict verdict_of(const timed_kernel *k, qc_status status) {
    if (status == QC_ERROR_UNSUPPORTED && !k->is_open) {
        return VERDICT_DECLINED;
    }
    return status == QC_ERROR_DEVICE ? VERDICT_DEVICE_FAULT : VERDICT_ERROR;
}

/* Turns the status of a runner, whose message is the outcome's, into a verdict. */
static qc_status account_for(timed_kernel *k, qc_status status, qc_error *error) {
    qc_error *message = &k->outcome.message;
    if (status == QC_OK) {
        *message = (qc_error){""};
        return QC_OK;
    }
    message->message[sizeof message->message - 1] = '\0';
    if (k->worker && k->worker->wire.failed) {
        TRY(worker_account_for_loss(k->worker, &k->outcome, error));
    } else if ((status == QC_ERROR_CANCELLED && !k->worker) ||
               (status == QC_ERROR_MEMORY && !k->is_open)) {
        return QC_FAIL(error, status, "%s", message->message);
    } else {
        k->outcome.verdict = verdict_of(k, status);
    }
    if (!*message->message) {
        qc_describe(message, "it returned the status %d (%s)", (int)status, qc_status_name(status));
    }
    if (verdict_is_failure(k->outcome.verdict)) {
        error_prefix(message, "after %" PRId64 " timed calls", k->timed_calls);
    }
    return QC_OK;
}

/* A kernel in this process may have left another floating-point mode. */
static qc_status build_probe(timed_kernel *k, const timed_case *timed, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    TRY(workload_build(timed, &k->work, &k->probe, error));
    return answers_allocate(&k->work, &k->collected, error);
}

qc_status timed_kernel_open(timed_kernel *k, const timed_case *timed, const run_context *where,
                            qc_error *error) {
    const target *t = &timed->target;
    *k = (timed_kernel){.worker = subject_worker(t->subject), .suite = t->suite};
    TRY(build_probe(k, timed, error));
    qc_status status = QC_OK;
    if (k->worker) {
        TRY(worker_open(k->worker, error));
        status = remote_open(k->worker, t->row, where, &k->work, &k->facts, &k->outcome.message);
    } else {
        const qc_kernel *kernel = &subject_backend(t->subject)->kernels[t->row];
        status = runner_open(where, kernel, &k->work, &k->runner, &k->outcome.message);
        k->facts = status == QC_OK ? runner_describe(k->runner) : k->facts;
    }
    k->is_open = status == QC_OK;
    return account_for(k, status, error);
}

/* Where two codes are right, the answer lies halfway between them. */
static void set_right_value(const problem *p, int output, const qc_tensor *actual, int64_t index) {
    double value = tensor_value(&p->expected[output], index);
    if (is_float_dtype(actual->dtype)) {
        tensor_set_float(actual, index, (float)value);
        return;
    }
    float lower = (float)(value - tensor_value(&p->bound[output], index));
    ((uint8_t *)actual->data)[index] =
        actual->dtype == QC_E4M3 ? f32_to_e4m3(lower) : (uint8_t)(int)lower;
}

/* The judge takes whole outputs, so the slices that were not planted get the right answer. */
static void complete_output(const timed_kernel *k, int output) {
    const qc_tensor *actual = &k->collected.outputs[output];
    const qc_tensor *expected = &k->probe.expected[output];
    const tensor_slicing *layout = &k->work.slicing.outputs[output];
    size_t width = qc_dtype_bytes(actual->dtype);
    int64_t part = qc_tensor_count(actual) / (int64_t)layout->runs;
    int64_t planted = k->planted * (int64_t)(layout->run_bytes / width);
    for (int64_t start = 0; start < qc_tensor_count(actual); start += part) {
        if (expected->dtype == actual->dtype) {
            size_t offset = (size_t)(start + planted) * width;
            memcpy((char *)actual->data + offset, (const char *)expected->data + offset,
                   (size_t)(part - planted) * width);
            continue;
        }
        for (int64_t i = start + planted; i < start + part; i++) {
            set_right_value(&k->probe, output, actual, i);
        }
    }
}

static bool holds_poison(const qc_tensor *tensor, int64_t index) {
    size_t width = qc_dtype_bytes(tensor->dtype);
    const uint8_t *bytes = (const uint8_t *)tensor->data + (size_t)index * width;
    for (size_t i = 0; i < width; i++) {
        if (bytes[i] != POISON_BYTE) {
            return false;
        }
    }
    return true;
}

static void describe_wrong(timed_kernel *k, const judgement *j) {
    qc_error *text = &k->outcome.message;
    const char *name = k->work.call.outputs[j->output].name;
    const qc_tensor *actual = &k->collected.outputs[j->output];
    k->outcome.verdict = VERDICT_WRONG;
    qc_describe(text, "it passed the checker, but not while it was timed: ");
    if (j->wrong == 0) {
        error_append(text, "the rms error of %s is %.3g times its bound", name,
                     j->share_of_rms_limit);
        return;
    }
    error_append(text, "%" PRId64 " of the checked elements of %s are wrong. The first", j->wrong,
                 name);
    int64_t slice = slice_at(&k->work.slicing.outputs[j->output], actual,
                             (size_t)j->first * qc_dtype_bytes(actual->dtype));
    if (slice >= 0 && slice < k->planted) {
        const planting *place = &k->collected.plantings[slice];
        error_append(text, ", in %s %" PRId64 " of call %" PRId64 " of round %" PRId64 ",",
                     k->work.call.m > 0 ? "row" : "slice", place->slice, place->call, place->round);
    }
    error_append(text, " should be %.9g", tensor_value(&k->probe.expected[j->output], j->first));
    if (holds_poison(actual, j->first)) {
        error_append(text, ", and had not been written when the clock stopped");
    } else {
        error_append(text, ", and is %.9g", tensor_value(actual, j->first));
    }
}

static qc_status judge_planted(timed_kernel *k, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    if (k->worker) {
        qc_status status = remote_fetch(k->worker, &k->work, &k->collected, &k->outcome.message);
        TRY(account_for(k, status, error));
    }
    if (!has_passed(k)) {
        return QC_OK;
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (k->collected.outputs[i].data && k->work.slicing.outputs[i].run_bytes > 0) {
            complete_output(k, i);
        }
    }
    judgement j = {0};
    qc_status status = (k->suite->judge ? k->suite->judge : judge_outputs)(
        &k->probe, k->collected.outputs, &j, error);
    if (status == QC_OK && judgement_failed(&j)) {
        describe_wrong(k, &j);
    }
    free(j.mask);
    k->planted = 0;
    return status;
}

/* A worker's memory may be damaged. */
static bool is_plausible(const round_result *result, round_request request) {
    return isfinite(result->call_seconds) && result->call_seconds >= 0 && result->planted >= 1 &&
           result->planted <= request.count && result->planted_calls >= 1 &&
           result->planted_calls <= result->calls && result->calls <= INT32_MAX;
}

qc_status timed_kernel_round(timed_kernel *k, int64_t rounds_left, double *seconds,
                             qc_error *error) {
    int64_t slices = k->work.slicing.probe_slices;
    /* Only a probe with fewer slices than there are rounds is used more than once. */
    if (k->planted == slices) {
        TRY(judge_planted(k, error));
    }
    if (!has_passed(k)) {
        return QC_OK;
    }
    round_request request = {k->planted, max_i64((slices - k->planted) / rounds_left, 1)};
    round_result result = {0};
    qc_error *message = &k->outcome.message;
    qc_status status = k->worker
                           ? remote_round(k->worker, request, &result, message)
                           : runner_round(k->runner, request, &k->collected, &result, message);
    if (status == QC_OK && !is_plausible(&result, request)) {
        status = QC_FAIL(message, QC_ERROR_STATE, "the record of a round was overwritten");
    }
    if (status == QC_OK) {
        k->planted += result.planted;
        k->timed_calls += result.calls;
        k->checked_calls += result.planted_calls;
        k->seconds_spent += result.round_seconds;
        *seconds = result.call_seconds;
    }
    return account_for(k, status, error);
}

qc_status timed_kernel_finish(timed_kernel *k, qc_error *error) {
    TRY(judge_planted(k, error));
    if (!has_passed(k) || !k->worker) {
        return QC_OK;
    }
    return account_for(k, remote_close(k->worker, &k->outcome.message), error);
}

/* A worker whose runner is still open ends with its subject. */
void timed_kernel_close(timed_kernel *k) {
    runner_close(k->runner);
    answers_free(&k->collected);
    problem_free(&k->probe);
}
