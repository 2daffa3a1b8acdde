/* What a kernel is measured against: the dense product or a copy, and the machine's limits. */
#ifndef TIMING_BASELINES_H
#define TIMING_BASELINES_H

#include "timing/runner.h"

/* The dense product in `dtype` on the backend's kernel for it. */
qc_status dense_open(const site *where, const qc_backend *backend, qc_dtype dtype, qc_shape shape,
                     runner **opened, qc_error *error);
/* A copy that reads and writes `bytes` in all. */
qc_status copy_open(const site *where, double bytes, runner **opened, qc_error *error);

/* The best rate of a copy or, on the host, of a read, well past the cache. */
qc_status measure_bandwidth(const site *where, double *bytes_per_second, qc_error *error);
/* The best rate of a large dense product. */
qc_status measure_arithmetic(const site *where, const qc_backend *backend, qc_dtype dtype,
                             double *operations_per_second, qc_error *error);

#endif
