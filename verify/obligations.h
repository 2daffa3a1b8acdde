/* What a kernel may not decline, and what it may not declare: without these rules, a kernel could
 * pass by taking only what it gets right. */
#ifndef VERIFY_OBLIGATIONS_H
#define VERIFY_OBLIGATIONS_H

#include "verify/kernel_run.h"
#include "verify/requirements.h"

/* The finished runs of a table's kernels for one operation. A call goes to the first that takes it,
 * so what one of them takes, the others may decline. */
typedef struct sibling_runs {
    kernel_run *runs;
    size_t count;
} sibling_runs;

/* Adds to each run's `breaches`, and marks the requirements that apply to the operation. */
qc_status check_obligations(sibling_runs siblings, requirement_list *requirements, qc_error *error);

#endif
