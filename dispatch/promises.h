#ifndef DISPATCH_PROMISES_H
#define DISPATCH_PROMISES_H

#include <quantcheck/ops.h>

/* QC_ERROR_UNSUPPORTED if a planned call in host memory lacks what the kernel's contract relies on:
 * symmetric zero points, groups in order, a g_idx, or unpacked codes. An input whose data is NULL
 * is not looked into. */
qc_status kernel_check_promises(const qc_kernel *kernel, const qc_call *call, qc_error *error);

#endif
