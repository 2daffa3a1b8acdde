/* The calls that each scenario makes of a kernel. */
#ifndef VERIFY_SCENARIOS_H
#define VERIFY_SCENARIOS_H

#include "verify/execute.h"
#include "verify/site.h"

/* A step that fails returns its status and says why in `result->message`. */
typedef struct execution {
    const executor *how;
    const qc_kernel *kernel;
    const trial *t;
    outcome *result;
    qc_error *error; /* the result's message */
    region_set memory;
    site main;
    const region *workspace, *refused;
    void *state, *graph;
    bool prepared;
    bool kernel_failed; /* the status is the kernel's, not ours */
    bool capturing;
} execution;

/* Runs the trial's scenario on the main site, and fetches its outputs. */
qc_status scenario_run(execution *s);

/* Gives the verdict VERDICT_INPUT_CHANGED if those of the main site's inputs differ from `source`.
 */
qc_status execution_check_inputs(execution *s, const qc_call *source, int which);
void execution_release_state(execution *s);

#endif
