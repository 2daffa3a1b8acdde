#include "verify/worker/serve.h"

#include "base/float_mode.h"
#include "base/status.h"
#include "dispatch/modules.h"
#include "verify/execute.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

static void report_fault(int number, siginfo_t *info, void *unused) {
    (void)unused;
    if (info->si_code > 0 && info->si_code != SI_KERNEL) {
        uint32_t tag = TAG_FAULT;
        uintptr_t address = (uintptr_t)info->si_addr;
        send(WORKER_DESCRIPTOR, &tag, sizeof tag, MSG_NOSIGNAL);
        send(WORKER_DESCRIPTOR, &address, sizeof address, MSG_NOSIGNAL);
    }
    raise(number);
}

static qc_status become_worker(qc_error *error) {
    struct stat connection;
    if (fstat(WORKER_DESCRIPTOR, &connection) != 0 || !S_ISSOCK(connection.st_mode)) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "only the checker can start a worker; run 'quantcheck verify' instead");
    }
    fcntl(WORKER_DESCRIPTOR, F_SETFD, FD_CLOEXEC);
    /* A kernel that hangs must not outlive a checker that was killed. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    /* What a kernel prints just before it crashes is what its author most wants to see. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* It is not the kernel's fault if nobody reads what it prints. */
    signal(SIGPIPE, SIG_IGN);
    struct sigaction action = {.sa_sigaction = report_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGBUS, &action, NULL);
    return QC_OK;
}

/* Sends `status`, or else the table. */
static void greet(wire *w, qc_status status, const qc_error *problem, const qc_backend *backend,
                  const qc_device *device) {
    wire_greeting greeting = {WIRE_VERSION, WIRE_REQUEST_BYTES, status, *problem};
    if (status == QC_OK) {
        WIRE_COPY(greeting.name, backend->name);
        WIRE_COPY(greeting.device, backend->device);
        WIRE_COPY(greeting.model, device->model);
        greeting.has_streams = device_has_streams(device);
        greeting.kernel_count = (uint32_t)backend->kernel_count;
    }
    wire_send_tag(w, TAG_GREETING);
    wire_send(w, &greeting, sizeof greeting);
    for (uint32_t i = 0; i < greeting.kernel_count; i++) {
        wire_kernel row = wire_kernel_of(&backend->kernels[i]);
        wire_send(w, &row, sizeof row);
    }
}

static void send_regions(const region_set *memory) {
    wire w = {.descriptor = WORKER_DESCRIPTOR};
    wire_send_tag(&w, TAG_REGIONS);
    wire_send(&w, &memory->count, sizeof memory->count);
    wire_send(&w, memory->regions, (size_t)memory->count * sizeof *memory->regions);
}

void send_returned(void) {
    wire_send_tag(&(wire){.descriptor = WORKER_DESCRIPTOR}, TAG_RETURNED);
}

static void send_outcome(wire *w, const wire_outcome *answer) {
    wire_send_tag(w, TAG_OUTCOME);
    wire_send(w, answer, sizeof *answer);
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *both[] = {&answer->outcome.outputs[i], &answer->outcome.first_outputs[i]};
        for (size_t j = 0; j < LENGTH(both); j++) {
            wire_send(w, both[j]->data, both[j]->data ? qc_tensor_bytes(both[j]) : 0);
        }
    }
}

static void serve_run(wire *w, const qc_kernel *kernel, executor *how, wire_request *request) {
    wire_call call;
    wire_call earlier = {0};
    wire_receive_call(w, &call, true);
    request->trial.call = &call.call;
    if (request->trial.earlier) {
        wire_receive_call(w, &earlier, true);
        request->trial.earlier = &earlier.call;
    }
    if (!w->failed) {
        how->threads = request->threads;
        wire_outcome answer = {0};
        answer.status = execute(how, kernel, &request->trial, &answer.outcome, &answer.error);
        fflush(stdout);
        send_outcome(w, &answer);
        outcome_free(&answer.outcome);
    }
    request->trial = (trial){0};
    wire_call_free(&call);
    wire_call_free(&earlier);
}

static void serve_takes(wire *w, const qc_kernel *kernel) {
    wire_call call;
    if (wire_receive_call(w, &call, false)) {
        uint8_t taken = qc_kernel_takes(kernel, &call.call);
        wire_send_tag(w, TAG_ANSWER);
        wire_send(w, &taken, sizeof taken);
    }
}

/* `status` and `problem` say how loading the backend went. The checker is told either way. */
static qc_status serve(qc_status status, qc_error *problem, const qc_backend *backend,
                       const qc_device *device, bool may_use_openmp, timing_server *serve_timing) {
    wire w = {.descriptor = WORKER_DESCRIPTOR};
    if (status == QC_OK && !device) {
        status = qc_device_open(backend->device, &device, problem);
    }
    greet(&w, status, problem, backend, device);
    executor how = {.device = device,
                    .guards = GUARD_BOTH,
                    .inspects_team = may_use_openmp,
                    .placed = send_regions,
                    .returned = send_returned};
    while (status == QC_OK) {
        uint32_t tag = wire_receive_tag(&w);
        wire_request request;
        if (!wire_receive(&w, &request, sizeof request) || request.row >= backend->kernel_count) {
            break;
        }
        if (tag == TAG_RUN) {
            serve_run(&w, &backend->kernels[request.row], &how, &request);
        } else if (tag == TAG_TIME && serve_timing) {
            serve_timing(&w, &backend->kernels[request.row], device, request.threads);
        } else {
            serve_takes(&w, &backend->kernels[request.row]);
        }
    }
    executor_close(&how);
    return QC_OK;
}

qc_status qc_verify_serve(const qc_backend *backend, const qc_device *device, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    TRY(become_worker(error));
    qc_error problem = {""};
    return serve(backend_validate(backend, &problem), &problem, backend, device, true, NULL);
}

qc_status serve_plugin(const char *path, timing_server *serve_timing, qc_error *error) {
    TRY(become_worker(error));
    qc_error problem = {""};
    const qc_backend *backend = NULL;
    bool links_openmp = false;
    /* The kernels run in the floating-point mode that their own loading sets, as they will for
     * their users. The checker's answers are made in the other process. */
    qc_status status = plugin_load(path, &backend, &links_openmp, &problem);
    if (links_openmp) {
        femode_t mode = float_mode_current();
        float_mode_repair_team(&mode);
    }
    return serve(status, &problem, backend, NULL, links_openmp, serve_timing);
}
