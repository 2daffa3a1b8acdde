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

#endif
