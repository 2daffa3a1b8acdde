/* The calls that each scenario makes of a kernel. */
#ifndef VERIFY_SCENARIOS_H
#define VERIFY_SCENARIOS_H

#include "base/float_mode.h"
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
    bool took_call;           /* `run` has returned QC_OK on the main site */
    femode_t float_mode;      /* in which the kernel is called */
    const char *mode_change;  /* NULL, or the first change to it that the kernel left behind */
    const char *mode_changer; /* and the function that left it */
} execution;

/* Runs the trial's scenario on the main site, and fetches its outputs. */
qc_status scenario_run(execution *s);

/* For the scenarios' own files. */

/* Loads a call into the main site, and prepares it with a workspace that also serves `others`. */
qc_status execution_set_up(execution *s, const qc_call *weights, const qc_call *activations,
                           const site *others, size_t other_count);
/* The site's call as the kernel gets it. */
qc_call execution_call(const execution *s, const site *where);
/* Poisons the outputs and the workspace, and calls the kernel. */
qc_status execution_call_once(execution *s, const site *where);
/* Waits, and copies the site's outputs to host memory. */
qc_status execution_fetch(execution *s, site *where, qc_tensor *outputs);

qc_status run_batches(execution *s);

/* Gives the verdict VERDICT_INPUT_CHANGED if those of the main site's inputs differ from `source`.
 */
qc_status execution_check_inputs(execution *s, const qc_call *source, int which);
void execution_release_state(execution *s);
/* Takes what float_mode_repair found after `changer` had run. */
void execution_note_mode(execution *s, const char *change, const char *changer);

#endif
