/* The kernel under test on one shape, in this process or in its worker: its rounds, and the verdict
 * on their outputs. */
#ifndef TIMING_TIMED_KERNEL_H
#define TIMING_TIMED_KERNEL_H

#include "timing/runner.h"

typedef struct timed_kernel {
    /* Its verdict stays VERDICT_PASSED until the kernel declines or fails; then only closing is
     * left to do. */
    outcome outcome;
    runner_facts facts;
    workload work;
    double seconds_spent;
    int64_t timed_calls, checked_calls;

    struct worker *worker; /* NULL if it runs in this process */
    runner *runner;
    bool is_open;
    const check_suite *suite;
    problem probe;
    answers collected;
    int64_t planted; /* the probe's slices that await judgement, from the first on */
} timed_kernel;

/* In each, what the kernel does wrong is in `outcome`. A status other than QC_OK is bench's own
 * trouble, or a cancellation. */

/* `k` is fit for timed_kernel_close even on failure. */
qc_status timed_kernel_open(timed_kernel *k, const timed_case *timed, const run_context *where,
                            qc_error *error);
/* Times a batch, and gives the seconds for one call. The probe is to last for `rounds_left`, this
 * one included. */
qc_status timed_kernel_round(timed_kernel *k, int64_t rounds_left, double *seconds,
                             qc_error *error);
/* Judges the outputs of the rounds so far, and lets the kernel release its state. */
qc_status timed_kernel_finish(timed_kernel *k, qc_error *error);
void timed_kernel_close(timed_kernel *k);

#endif
