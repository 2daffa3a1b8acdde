/* The policy vectors, run through the public runtime API. */
#ifndef RUNTIME_VECTORS_POLICY_VECTORS_H
#define RUNTIME_VECTORS_POLICY_VECTORS_H

#include <cJSON.h>
#include <quantcheck/kernel.h>

/* Runs one case on a model whose layers use `backend`. If it does not pass, `why` says how. A
 * status other than QC_OK means an unknown operation or a malformed case. */
qc_status policy_case_run(const char *op, const cJSON *test_case, const qc_backend *backend,
                          bool *passed, qc_error *why);

#endif
