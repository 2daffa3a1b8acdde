/* The checker's side of a worker: one long-lived process, started again after it is lost. */
#ifndef VERIFY_WORKER_CLIENT_H
#define VERIFY_WORKER_CLIENT_H

#include "verify/worker/wire.h"

#include <sys/types.h>

typedef struct worker {
    /* Set by the caller. */
    const char *const *command;
    double timeout_seconds;
    int32_t threads;
    bool (*continues)(void *context); /* false cancels */
    void *context;

    /* From its first greeting. The kernels have no functions. */
    wire_greeting greeting;
    wire_kernel *rows;
    qc_kernel *kernels;
    qc_backend backend;

    pid_t process; /* 0 if none is running */
    wire wire;
    double started, patience; /* of the call in hand, in seconds */
    double slowest;           /* call so far */
    bool has_hung;
    bool cancelled;
} worker;

/* `w` is fit for worker_close even on failure. */
qc_status worker_open(worker *w, qc_error *error);
void worker_close(worker *w);

/* If the worker is lost over it, `result` says how, and the answer is true. */
bool worker_takes(worker *w, size_t row, const qc_call *call, outcome *result);
qc_status worker_run(worker *w, size_t row, const trial *t, outcome *result, qc_error *error);

/* For a request whose messages are the caller's own. The worker must be open. */

/* Gives the worker that long, and as long again after each of its TAG_RETURNED. */
void worker_allow(worker *w, double seconds);
/* Waits for TAG_OUTCOME. On a failure the wire has failed. */
void worker_await(worker *w);
/* Once the wire has failed: ends the worker, and says in `result` what became of it. The status is
 * QC_OK unless the run was cancelled. */
qc_status worker_account_for_loss(worker *w, outcome *result, qc_error *error);
/* Stops every thread and child of the worker, or lets them go on. */
void worker_suspend(const worker *w, bool suspended);

#endif
