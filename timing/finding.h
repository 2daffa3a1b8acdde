/* What bench adds to the checker's report, and reads from it. */
#ifndef TIMING_FINDING_H
#define TIMING_FINDING_H

#include "timing/timed_case.h"

/* Adds a failure of the timed case to a finished report, which then no longer passes. */
qc_status finding_add(qc_report *report, const timed_case *timed, const outcome *seen,
                      qc_error *error);

/* NULL if the kernel declined none of the report's cases; else its reason, which may be empty. */
const char *reason_for_declining(const qc_report *report);

#endif
