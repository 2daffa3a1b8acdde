/* After TAG_TIME and its wire_request come the slicing, the call, and the probe with its data. Once
 * the runner is open, each further request is a remote_request. All are answered by TAG_OUTCOME and
 * a remote_reply. */
#include "timing/remote.h"

#include "base/status.h"
#include "verify/worker/serve.h"

#include <math.h>

/* Once a kernel has been seen to run, a round that takes this many times its slowest step has hung,
 * unless that is too short to tell from a busy machine. */
static const double HANG_FACTOR = 100;
static const double LEAST_HANG_SECONDS = 30;

typedef enum remote_step {
    STEP_ROUND,
    STEP_FETCH, /* the reply is followed by the plantings and the outputs */
    STEP_CLOSE
} remote_step;

typedef struct remote_request {
    remote_step step;
    round_request round;
} remote_request;

typedef struct remote_reply {
    qc_status status;
    qc_error error;
    char path[LABEL_SIZE];
    uint8_t graph, cached; /* a damaged worker could send a bool that is neither true nor false */
    int32_t least_rounds;
    round_result round; /* on opening, only `round_seconds` */
} remote_reply;

/* The worker's side */

static void send_reply(wire *w, const remote_reply *reply) {
    fflush(stdout);
    wire_send_tag(w, TAG_OUTCOME);
    wire_send(w, reply, sizeof *reply);
}

static size_t planting_bytes(const workload *work) {
    return (size_t)work->slicing.probe_slices * sizeof(planting);
}

/* Returns when it is told to close, or the parent is gone. */
static void serve_steps(wire *w, runner *r, const workload *work, answers *collected) {
    remote_request request;
    while (wire_receive(w, &request, sizeof request) && request.step != STEP_CLOSE) {
        remote_reply reply = {0};
        if (request.step == STEP_ROUND) {
            reply.status = runner_round(r, request.round, collected, &reply.round, &reply.error);
        }
        send_reply(w, &reply);
        if (request.step == STEP_FETCH) {
            wire_send(w, collected->plantings, planting_bytes(work));
            for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
                wire_send(w, collected->outputs[i].data, qc_tensor_bytes(&collected->outputs[i]));
            }
        }
    }
}

static void serve_workload(wire *w, run_context *where, const qc_kernel *kernel,
                           const workload *work) {
    remote_reply reply = {0};
    answers collected;
    runner *r = NULL;
    reply.status = answers_allocate(work, &collected, &reply.error);
    if (reply.status == QC_OK) {
        reply.status = run_context_open(where, &reply.error);
    }
    if (reply.status == QC_OK) {
        reply.status = runner_open(where, kernel, work, &r, &reply.error);
    }
    if (reply.status == QC_OK) {
        runner_facts facts = runner_describe(r);
        WIRE_COPY(reply.path, facts.path);
        reply.graph = facts.graph;
        reply.cached = facts.cached;
        reply.least_rounds = facts.least_rounds;
        reply.round.round_seconds = facts.round_seconds;
        send_reply(w, &reply);
        serve_steps(w, r, work, &collected);
    }
    runner_close(r);
    run_context_close(where);
    answers_free(&collected);
    send_reply(w, &reply);
}

static void serve_timing(wire *w, const qc_kernel *kernel, const qc_device *device,
                         int32_t threads) {
    workload work;
    wire_call call;
    wire_call probe;
    run_context where = {.device = device, .threads = threads, .returned = send_returned};
    wire_receive(w, &where.spacing, sizeof where.spacing);
    wire_receive(w, &work.slicing, sizeof work.slicing);
    wire_receive_call(w, &call, false);
    if (wire_receive_call(w, &probe, true)) {
        work.call = call.call;
        work.probe = probe.call;
        serve_workload(w, &where, kernel, &work);
    }
    wire_call_free(&probe);
}

qc_status qc_verify_serve_plugin(const char *path, qc_error *error) {
    return serve_plugin(path, serve_timing, error);
}

/* The parent's side */

static qc_status lost(qc_error *error) {
    return QC_FAIL(error, QC_ERROR_IO, "the worker is lost");
}

/* A kernel may have corrupted the worker's memory, so text is ended here. */
static qc_status receive_reply(worker *w, remote_reply *reply, qc_error *error) {
    worker_await(w);
    if (!wire_receive(&w->wire, reply, sizeof *reply)) {
        return lost(error);
    }
    reply->path[sizeof reply->path - 1] = '\0';
    return reply->status == QC_OK ? QC_OK
                                  : QC_FAIL(error, reply->status, "%.1000s", reply->error.message);
}

static qc_status ask(worker *w, remote_request request, remote_reply *reply, qc_error *error) {
    worker_suspend(w, false);
    worker_allow(w, fmin(w->timeout_seconds, fmax(LEAST_HANG_SECONDS, HANG_FACTOR * w->slowest)));
    wire_send(&w->wire, &request, sizeof request);
    return receive_reply(w, reply, error);
}

qc_status remote_open(worker *w, size_t row, const run_context *where, const workload *work,
                      runner_facts *facts, qc_error *error) {
    wire_request request = {.row = row, .threads = where->threads};
    worker_suspend(w, false);
    worker_allow(w, w->timeout_seconds);
    wire_send_tag(&w->wire, TAG_TIME);
    wire_send(&w->wire, &request, sizeof request);
    wire_send(&w->wire, &where->spacing, sizeof where->spacing);
    wire_send(&w->wire, &work->slicing, sizeof work->slicing);
    wire_send_call(&w->wire, &work->call, false);
    wire_send_call(&w->wire, &work->probe, true);
    remote_reply reply;
    TRY(receive_reply(w, &reply, error));
    worker_suspend(w, true);
    *facts = (runner_facts){.graph = reply.graph,
                            .cached = reply.cached,
                            .round_seconds = reply.round.round_seconds,
                            .least_rounds = reply.least_rounds};
    memcpy(facts->path, reply.path, sizeof facts->path);
    return QC_OK;
}

qc_status remote_round(worker *w, round_request request, round_result *result, qc_error *error) {
    remote_reply reply;
    TRY(ask(w, (remote_request){STEP_ROUND, request}, &reply, error));
    worker_suspend(w, true);
    *result = reply.round;
    return QC_OK;
}

qc_status remote_fetch(worker *w, const workload *work, answers *collected, qc_error *error) {
    remote_reply reply;
    TRY(ask(w, (remote_request){.step = STEP_FETCH}, &reply, error));
    wire_receive(&w->wire, collected->plantings, planting_bytes(work));
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        wire_receive(&w->wire, collected->outputs[i].data, qc_tensor_bytes(&collected->outputs[i]));
    }
    worker_suspend(w, true);
    return w->wire.failed ? lost(error) : QC_OK;
}

qc_status remote_close(worker *w, qc_error *error) {
    remote_reply reply;
    return ask(w, (remote_request){.step = STEP_CLOSE}, &reply, error);
}
