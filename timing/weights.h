/* The copies of the inputs that do not change from call to call. There are enough that calls which
 * rotate through them read from memory, and not from the cache. */
#ifndef TIMING_WEIGHTS_H
#define TIMING_WEIGHTS_H

#include "dispatch/staging.h"
#include "timing/workload.h"

/* What a call reads and writes of the memory that rotates. */
size_t rotating_bytes(const qc_call *call);
size_t copies_needed(const qc_device *device, size_t bytes);

/* `wanted`, or as much of it as one runner may fill on a host with little memory. */
int64_t affordable_bytes(const qc_device *device, int64_t wanted);

/* Gives data to every input of the copies that is not sliced. They start as equal calls, placed on
 * the device. A kernel that `owns_weights` needs only one set of those. */
qc_status weights_place(const workload *w, bool owns_weights, qc_call *copies, size_t count,
                        staging *memory, qc_error *error);

#endif
