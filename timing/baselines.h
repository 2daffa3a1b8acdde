/* What a kernel is measured against: the dense product or a copy, and the machine's limits. */
#ifndef TIMING_BASELINES_H
#define TIMING_BASELINES_H

#include "timing/runner.h"

/* A runner whose inputs are rewritten as the kernel's are. Its outputs are not judged. */
typedef struct baseline_runner {
    runner *runner;
    qc_tensor noise; /* from which its inputs are made */
} baseline_runner;

/* In these two, `opened` is fit for baseline_close even on failure. */

/* The dense product in `dtype` on the backend's kernel for it. */
qc_status dense_open(const run_context *where, const qc_backend *backend, qc_dtype dtype,
                     qc_shape shape, baseline_runner *opened, qc_error *error);
/* A copy that reads and writes `bytes` in all. */
qc_status copy_open(const run_context *where, double bytes, baseline_runner *opened,
                    qc_error *error);
void baseline_close(baseline_runner *b);

/* The best rate of a copy or, on the host, of a read, well past the cache. */
qc_status measure_bandwidth(const run_context *where, double *bytes_per_second, qc_error *error);
/* The best rate of a large dense product. */
qc_status measure_arithmetic(const run_context *where, const qc_backend *backend, qc_dtype dtype,
                             double *operations_per_second, qc_error *error);

#endif
