/* One kernel on one call, set up so that batches of calls can be timed. */
#ifndef TIMING_RUNNER_H
#define TIMING_RUNNER_H

#include "timing/workload.h"

/* Where calls run. */
typedef struct site {
    const qc_device *device;
    void *stream;
    int32_t threads;
} site;

typedef struct runner runner;

/* Places copies of the planned call's data on the device until they are well past its cache,
 * prepares each, and sizes a batch. QC_ERROR_UNSUPPORTED if the kernel declines. With
 * `own_outputs` the outputs' data stays NULL. */
qc_status runner_open(const site *where, const qc_kernel *kernel, const workload *w,
                      const qc_call *call, bool own_outputs, runner **opened, qc_error *error);
/* `r` may be NULL. */
void runner_close(runner *r);

/* Runs a batch, and gives the seconds for one call. */
qc_status runner_sample(runner *r, double *seconds, qc_error *error);

/* The device's time over all samples so far, lead-ins included. */
double runner_seconds_spent(const runner *r);
const char *runner_path(const runner *r);
bool runner_has_graph(const runner *r);
/* The copies together fit the cache. */
bool runner_is_cached(const runner *r);

/* `wanted`, or as much of it as one runner may fill on a host with little memory. */
int64_t affordable_bytes(const qc_device *device, int64_t wanted);

/* What a planned call must read and write. */
double call_bytes(const qc_call *call);

#endif
