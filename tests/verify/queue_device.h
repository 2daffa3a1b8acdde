/* A stand-in for a GPU. Work on the default stream runs at once; work on the one other stream waits
 * until that is synchronized, and can be captured. Its clock counts 50 us for each launch that has
 * run, and 1 ms for each copy or fill. */
#ifndef TESTS_VERIFY_QUEUE_DEVICE_H
#define TESTS_VERIFY_QUEUE_DEVICE_H

#include <quantcheck/device.h>

const qc_device *queue_device(void);

/* Queues `work` on a copy of the call. */
void queue_launch(void *stream, void (*work)(const qc_call *), const qc_call *call);

bool queue_device_is_capturing(void);

/* The delays that have run. Each counts as a launch. */
int64_t queue_device_delays(void);

/* Blocks that have been allocated and not released. */
int queue_device_blocks(void);

#endif
