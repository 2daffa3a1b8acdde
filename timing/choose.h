/* Settling what the caller left open, by asking the kernels what they take. */
#ifndef TIMING_CHOOSE_H
#define TIMING_CHOOSE_H

#include "timing/timed_case.h"

#include <quantcheck/bench.h>

/* Chooses settings with which a kernel takes one of the options' shapes. Failing that, for shapes
 * that the caller named, it chooses some that a kernel's contract promises. With no shapes it also
 * points `options` at the default ones. `*row` is that kernel. */
qc_status choose_settings(subject *tested, const qc_device *device, qc_bench_options *options,
                          bench_settings *chosen, size_t *row, qc_error *error);

#endif
