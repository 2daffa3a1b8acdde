#ifndef VERIFY_MEMORY_LIMIT_H
#define VERIFY_MEMORY_LIMIT_H

#include <quantcheck/base.h>

/* QC_ERROR_MEMORY if the host cannot spare that much. Linux would grant it, and then kill the
 * process for using it. */
qc_status require_memory(double bytes, qc_error *error);

#endif
