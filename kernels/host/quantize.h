/* The steps that the groupwise quantizers share. They take `count` weights from the flat index
 * `first`. */
#ifndef KERNELS_HOST_QUANTIZE_H
#define KERNELS_HOST_QUANTIZE_H

#include "kernels/host/loop.h"

/* Refuses a weight that is not finite. */
qc_status weight_range(const host_task *task, const qc_tensor *weight, int64_t first, int64_t count,
                       value_range *range);

static inline void encode_weights(const host_task *task, const qc_tensor *weight, int64_t first,
                                  int64_t count, code_grid grid, uint8_t *codes) {
    task->use->encode(weight->dtype, float_address(weight->data, weight->dtype, first), &grid,
                      codes, count);
}

/* Puts the call's weights in the task's values. */
void widen_weights(const host_task *task, int64_t first, int64_t count);

/* A loop over the groups of the flat matrix, with a value and a byte of scratch for each weight. */
host_loop flat_group_loop(qc_status (*run)(const host_task *), const qc_call *call);

#endif
