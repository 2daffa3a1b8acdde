/* The two ends of a W4A4 product. In between, each backend sums in its own way. */
#ifndef KERNELS_HOST_W4A4_H
#define KERNELS_HOST_W4A4_H

#include "kernels/host/rows.h"

/* Puts a row's activation codes in the task's bytes: unpacked from `a_packed`, or quantized from
 * `x`. The task has the scratch of host_row_loop. */
qc_status w4a4_read_codes(const host_task *task, int64_t row, float *token_norm);

typedef struct int8_epilogue {
    output_columns columns;
    const float *row_scale; /* from the first column */
    float gain;
    int32_t *acc; /* that output, or NULL */
} int8_epilogue;

void int8_epilogue_init(int8_epilogue *epilogue, const qc_call *call, int64_t first, int64_t count);

/* Stores one row of `acc` and `y`, rounding as the format does. */
void int8_epilogue_store(const int8_epilogue *epilogue, int64_t row, float token_norm,
                         const int32_t *sums);

#endif
