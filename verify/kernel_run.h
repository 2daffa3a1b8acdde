/* Running all of one kernel's cases. */
#ifndef VERIFY_KERNEL_RUN_H
#define VERIFY_KERNEL_RUN_H

#include "verify/attempt.h"

typedef struct kernel_run {
    /* Set by the caller. */
    target target;
    const qc_checkpoint *checkpoint; /* may be NULL */
    size_t position, kernel_count;   /* in its backend, for progress */

    case_result *results;
    size_t result_count, result_capacity;
    /* Failures of the kernel as a whole. The case is one that it declined, or has a K of 0. */
    case_result *breaches;
    size_t breach_count;
    case_list notes; /* only its notes */
    qc_loaded_layer layer;

    case_list scouted, scouted_declined;
    struct stand_in_search *stand_ins; /* for what it declines only when called; may be NULL */
    qc_status scout_status;
    qc_error scout_error;

    int64_t failures, hangs;
    double crash_seconds;
    bool just_crashed;
} kernel_run;

/* Fills in the target for kernel `row`. False if the options leave that kernel out. */
bool target_for(subject *s, size_t row, const qc_verify_options *options, target *t);

/* The cases that the operation has under a contract that excludes nothing. */
case_space target_whole_space(const target *t);

qc_status kernel_run_all(kernel_run *run, qc_error *error);
/* Runs the named case. QC_ERROR_UNSUPPORTED if it is another kernel's. */
qc_status kernel_run_named(kernel_run *run, const char *name, qc_error *error);
/* Makes checkpoint layer `number`, counted from 1, the target's; 0 unloads it. */
qc_status kernel_run_use_layer(kernel_run *run, int32_t number, qc_error *error);
/* `declined` may be NULL. */
qc_status kernel_run_add_breach(kernel_run *run, verdict kind, const check_case *declined,
                                const char *message, qc_error *error);
void kernel_run_free(kernel_run *run);

#endif
