/* A runner in a plug-in's worker. The worker gets the probe's inputs, and never its answers. */
#ifndef TIMING_REMOTE_H
#define TIMING_REMOTE_H

#include "timing/runner.h"
#include "verify/worker/client.h"

/* Each acts as its namesake in runner.h, and returns the runner's status. If the worker is lost,
 * its wire has failed and the status is QC_ERROR_IO. Between requests the worker is suspended, so
 * that no thread of a kernel's can work then, or hinder the baseline. */

qc_status remote_open(worker *w, size_t row, const run_context *where, const workload *work,
                      runner_facts *facts, qc_error *error);
qc_status remote_round(worker *w, round_request request, round_result *result, qc_error *error);
/* Fetches all that the rounds have collected. */
qc_status remote_fetch(worker *w, const workload *work, answers *collected, qc_error *error);
qc_status remote_close(worker *w, qc_error *error);

#endif
