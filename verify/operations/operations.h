/* The suites of every operation but the groupwise products. */
#ifndef VERIFY_OPERATIONS_OPERATIONS_H
#define VERIFY_OPERATIONS_OPERATIONS_H

#include "verify/suite.h"

/* Enumeration ends with NULL. */
const check_suite *operation_suite_at(size_t index);

/* Whether outputs that differ from the reference's are still right for a kernel that is not
 * complete. `call` is planned, with inputs in host memory; an output with no data is not judged.
 * False for an operation that has only one right answer. */
qc_status operation_within_allowance(const qc_call *call, const qc_tensor *actual_outputs,
                                     bool *within, qc_error *error);

#endif
