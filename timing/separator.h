/* The small ordinary kernel that comes before each timed call on a GPU. In a model a norm or an
 * attention kernel stands there, and keeps one product from overlapping the last. */
#ifndef TIMING_SEPARATOR_H
#define TIMING_SEPARATOR_H

#include <quantcheck/device.h>

/* The device must have `delay` and `capture`. */
qc_status separator_queue(const qc_device *device, void *stream, qc_error *error);
/* The time of one in a graph that holds nothing else. */
qc_status separator_measure(const qc_device *device, void *stream, double *seconds,
                            qc_error *error);

#endif
