#include "verify/worker/client.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_KERNELS = 4096,
    SOCKET_BYTES = 1 << 22,
    NULL_REACH = 1 << 16 /* Linux usually maps nothing below this */
};

static const double LEAST_START_SECONDS = 60; /* a short timeout is meant for the kernel */
static const double EXIT_SECONDS = 2;

static bool has_exited(const worker *w) {
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)w->process, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
           info.si_pid != 0;
}

static bool out_of_patience(const worker *w) {
    return monotonic_seconds() - w->started > w->patience;
}

/* A child of the worker's may hold the connection open after the worker has died. */
static bool keep_waiting(void *context) {
    worker *w = context;
    w->cancelled = !w->continues(w->context);
    return !w->cancelled && !out_of_patience(w) && !has_exited(w);
}

/* Gives the worker that long to end by itself, then kills what is left of it and its children.
 * Returns its wait status. */
static int stop(worker *w, double grace_seconds) {
    int status = 0;
    if (w->process) {
        close(w->wire.descriptor);
        worker_suspend(w, false);
        double deadline = monotonic_seconds() + grace_seconds;
        while (!has_exited(w) && monotonic_seconds() < deadline) {
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        }
        kill(-w->process, SIGKILL);
        while (waitpid(w->process, &status, 0) < 0 && errno == EINTR) {
        }
        w->process = 0;
    }
    return status;
}

/* Ends a worker that stopped answering, and says what became of it. Returns its wait status. */
static int account_for_loss(worker *w, outcome *result) {
    outcome_free(result);
    bool hung = !has_exited(w) && (w->cancelled || out_of_patience(w));
    int status = stop(w, hung ? 0 : EXIT_SECONDS);
    result->verdict = hung ? VERDICT_HANG : VERDICT_CRASH;
    w->has_hung |= hung;
    if (hung) {
        qc_describe(&result->message, "it gave no answer in %.3g s", w->patience);
    } else if (WIFSIGNALED(status)) {
        qc_describe(&result->message, "it died of signal %d (%s)", WTERMSIG(status),
                    strsignal(WTERMSIG(status)));
    } else {
        qc_describe(&result->message, "it ended the process, with status %d", WEXITSTATUS(status));
    }
    return status;
}

/* In a process group of its own, the worker is deaf to Ctrl-C, and can be killed with its
 * children. */
static int spawn(worker *w, int connection) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, connection, WORKER_DESCRIPTOR);
    if (!is_standard_output(STDERR_FILENO)) {
        posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    }
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    int failure = posix_spawnp(&w->process, w->command[0], &files, &attributes,
                               (char *const *)w->command, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

static qc_status connect_new_process(worker *w, qc_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        return QC_FAIL(error, QC_ERROR_IO, "cannot connect to a worker: %s", strerror(errno));
    }
    for (int i = 0; i < 2; i++) {
        ends[i] = above_standard_streams(ends[i]);
        setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int));
    }
    int failure = ends[0] < 0 || ends[1] < 0 ? EMFILE : spawn(w, ends[1]);
    close(ends[1]);
    if (failure) {
        close(ends[0]);
        w->process = 0;
        return QC_FAIL(error, QC_ERROR_IO,
                       "cannot start the worker %s: %s; check that quantcheck is fully installed",
                       escaped(w->command[0]).text, strerror(failure));
    }
    w->wire = (wire){.descriptor = ends[0], .keep_waiting = keep_waiting, .context = w};
    return QC_OK;
}

static qc_status receive_table(worker *w, const wire_greeting *greeting, qc_error *error) {
    size_t count = greeting->kernel_count;
    wire_kernel *rows = calloc(count, sizeof *rows);
    if (!rows) {
        return OUT_OF_MEMORY(error);
    }
    wire_receive(&w->wire, rows, count * sizeof *rows);
    if (w->rows) {
        free(rows);
        return QC_OK;
    }
    w->rows = rows;
    w->greeting = *greeting;
    w->kernels = calloc(count, sizeof *w->kernels);
    if (!w->kernels) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        w->kernels[i] = wire_kernel_read(&rows[i]);
    }
    w->backend =
        (qc_backend){QC_ABI_VERSION, w->greeting.name, w->greeting.device, w->kernels, count};
    return QC_OK;
}

static qc_status hear_greeting(worker *w, qc_error *error) {
    wire_greeting greeting = {0};
    bool greeted = wire_receive_tag(&w->wire) == TAG_GREETING &&
                   wire_receive(&w->wire, &greeting, sizeof greeting);
    if (greeted) {
        if (greeting.version != WIRE_VERSION || greeting.request_bytes != WIRE_REQUEST_BYTES) {
            return QC_FAIL(error, QC_ERROR_STATE,
                           "the worker is from another version of quantcheck; install it again");
        }
        if (greeting.status != QC_OK) {
            return QC_FAIL(error, greeting.status, "%s", greeting.error.message);
        }
        if (greeting.kernel_count > MOST_KERNELS) {
            return QC_FAIL(error, QC_ERROR_VALUE, "kernel_count is %u; the limit is %d",
                           greeting.kernel_count, MOST_KERNELS);
        }
        TRY(receive_table(w, &greeting, error));
    }
    if (greeted && !w->wire.failed) {
        return QC_OK;
    }
    outcome loss = {0};
    account_for_loss(w, &loss);
    return QC_FAIL(error, w->cancelled ? QC_ERROR_CANCELLED : QC_ERROR_STATE,
                   "the worker failed while it loaded the kernels: %s; check the code that runs "
                   "on loading, and the table's kernel_count",
                   loss.message.message);
}

qc_status worker_open(worker *w, qc_error *error) {
    if (w->process) {
        return QC_OK;
    }
    TRY(connect_new_process(w, error));
    w->started = monotonic_seconds();
    w->patience = fmax(w->timeout_seconds, LEAST_START_SECONDS);
    qc_status status = hear_greeting(w, error);
    if (status != QC_OK) {
        stop(w, EXIT_SECONDS);
    }
    return status;
}

void worker_close(worker *w) {
    stop(w, EXIT_SECONDS);
    free(w->rows);
    free(w->kernels);
}

/* Once a kernel has hung it has failed, and each further hang may cost less. */
static void send_request(worker *w, wire_tag tag, size_t row, const trial *t) {
    double full = w->timeout_seconds;
    worker_allow(w, w->has_hung ? fmin(full, fmax(fmax(full / 30, 2), 4 * w->slowest)) : full);
    wire_request request = {row, w->threads, *t};
    wire_send_tag(&w->wire, tag);
    wire_send(&w->wire, &request, sizeof request);
    wire_send_call(&w->wire, t->call, tag == TAG_RUN);
    if (t->earlier) {
        wire_send_call(&w->wire, t->earlier, true);
    }
}

bool worker_takes(worker *w, size_t row, const qc_call *call, outcome *result) {
    if (worker_open(w, NULL) != QC_OK) {
        return true;
    }
    send_request(w, TAG_TAKES, row, &(trial){.call = call});
    uint8_t taken = 1;
    if (wire_receive_tag(&w->wire) != TAG_ANSWER || !wire_receive(&w->wire, &taken, sizeof taken)) {
        account_for_loss(w, result);
        error_append(&result->message, ", in `supports`");
    }
    return taken;
}

/* A kernel may have corrupted the worker's memory, so sizes are our own, and text is ended. */
static qc_status receive_outcome(worker *w, const qc_call *call, outcome *result, qc_error *error) {
    wire_outcome answer;
    if (!wire_receive(&w->wire, &answer, sizeof answer) ||
        (unsigned)answer.outcome.verdict >= VERDICT_COUNT) {
        w->wire.failed = true;
        return QC_OK;
    }
    result->verdict = answer.outcome.verdict;
    result->status = answer.outcome.status;
    result->batches = answer.outcome.batches;
    result->differing_batch = answer.outcome.differing_batch;
    memcpy(result->message.message, answer.outcome.message.message, sizeof(qc_error) - 1);
    memcpy(result->path, answer.outcome.path, sizeof result->path - 1);
    for (int i = 0; i < 2 * QC_MAX_OUTPUTS; i++) {
        if ((i % 2 ? answer.outcome.first_outputs : answer.outcome.outputs)[i / 2].data) {
            qc_tensor *tensor = &(i % 2 ? result->first_outputs : result->outputs)[i / 2];
            *tensor = call->outputs[i / 2].tensor;
            tensor->data = NULL;
            TRY(qc_tensor_allocate(tensor, error));
            wire_receive(&w->wire, tensor->data, qc_tensor_bytes(tensor));
        }
    }
    return answer.status == QC_OK ? QC_OK
                                  : QC_FAIL(error, answer.status, "%.1000s", answer.error.message);
}

/* What a worker says on the way to its outcome, to explain a crash. */
typedef struct last_words {
    region regions[MAX_REGIONS];
    int32_t region_count;
    bool faulted;
    uintptr_t address;
} last_words;

/* The timeout is for one call, and a case may make hundreds. */
static void restart_clock(worker *w) {
    double now = monotonic_seconds();
    w->slowest = fmax(w->slowest, now - w->started);
    w->started = now;
}

/* False if the worker is lost before its outcome. */
static bool await_outcome(worker *awaited, last_words *words) {
    wire *w = &awaited->wire;
    for (;;) {
        uint32_t tag = wire_receive_tag(w);
        int32_t count = 0;
        if (tag == TAG_RETURNED) {
            restart_clock(awaited);
            awaited->cancelled = !awaited->continues(awaited->context);
            w->failed = awaited->cancelled;
        } else if (tag == TAG_FAULT) {
            words->faulted = wire_receive(w, &words->address, sizeof words->address);
        } else if (tag == TAG_REGIONS && wire_receive(w, &count, sizeof count) &&
                   (uint32_t)count <= MAX_REGIONS) {
            bool whole = wire_receive(w, words->regions, (size_t)count * sizeof *words->regions);
            words->region_count = whole ? count : 0;
        } else {
            w->failed |= tag != TAG_OUTCOME;
            return !w->failed;
        }
    }
}

static void explain_fault(last_words *words, qc_error *message) {
    for (int32_t i = 0; i < words->region_count; i++) {
        words->regions[i].name[sizeof words->regions[i].name - 1] = '\0';
    }
    error_append(message, " on reading or writing ");
    if (words->address < NULL_REACH) {
        error_append(message,
                     "the address 0x%" PRIxPTR ", through a NULL pointer; a tensor that is "
                     "absent or misnamed has NULL data",
                     words->address);
    } else if (!region_locate(words->regions, words->region_count, words->address, message)) {
        error_append(message, "the address 0x%" PRIxPTR ", which is near none of its tensors",
                     words->address);
    }
}

qc_status worker_run(worker *w, size_t row, const trial *t, outcome *result, qc_error *error) {
    TRY(worker_open(w, error));
    send_request(w, TAG_RUN, row, t);
    last_words words = {0};
    qc_status status =
        await_outcome(w, &words) ? receive_outcome(w, t->call, result, error) : QC_OK;
    if (w->wire.failed) {
        int end = account_for_loss(w, result);
        if (words.faulted) {
            explain_fault(&words, &result->message);
        } else if (WIFSIGNALED(end) && WTERMSIG(end) == SIGSEGV) {
            error_append(&result->message, " with no address, as from a stack overflow, a "
                                           "misaligned vector access or a wild pointer");
        }
        return w->cancelled ? QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled") : QC_OK;
    }
    restart_clock(w);
    if (status != QC_OK || result->verdict == VERDICT_DEVICE_FAULT) {
        stop(w, 0);
    }
    return status;
}

void worker_allow(worker *w, double seconds) {
    w->patience = seconds;
    w->started = monotonic_seconds();
}

void worker_await(worker *w) {
    if (await_outcome(w, &(last_words){0})) {
        restart_clock(w);
    }
}

qc_status worker_account_for_loss(worker *w, outcome *result, qc_error *error) {
    account_for_loss(w, result);
    return w->cancelled ? QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled") : QC_OK;
}

void worker_suspend(const worker *w, bool suspended) {
    if (w->process) {
        kill(-w->process, suspended ? SIGSTOP : SIGCONT);
    }
}
