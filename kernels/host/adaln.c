/* OrbitQuant's AdaLN INT4: symmetric groups, in rows padded to whole groups. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/quantize.h"
#include "kernels/host/rows.h"
#include "kernels/host/table.h"

enum {
    ZERO_POINT = NIBBLE_VALUES / 2,
    LEAST_CODE = -ZERO_POINT,
    GREATEST_CODE = ZERO_POINT - 1
};

/* The format raises a group's largest magnitude to this, so that no scale is 0. */
#define LEAST_MAGNITUDE 1e-12f

static int64_t padded_length(const qc_call *call) {
    return round_up(call->k, call->group_size);
}

static qc_status quantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *scales = qc_output(call, "scales");
    int64_t padded = padded_length(call);
    int64_t group = task->first * (padded / call->group_size);
    memset(task->bytes, ZERO_POINT, (size_t)(task->count * padded));
    for (int64_t row = 0; row < task->count; row++) {
        for (int64_t k = 0; k < call->k; k += call->group_size, group++) {
            int64_t first = (task->first + row) * call->k + k;
            int64_t count = min_i64(call->group_size, call->k - k);
            value_range range;
            TRY(weight_range(task, weight, first, count, &range));
            code_grid grid = {.scale = range_magnitude(range, LEAST_MAGNITUDE) / GREATEST_CODE,
                              .low = LEAST_CODE,
                              .high = GREATEST_CODE,
                              .offset = ZERO_POINT};
            tensor_set_float(scales, group, grid.scale);
            encode_weights(task, weight, first, count, grid, task->bytes + row * padded + k);
        }
    }
    uint8_t *stream = qc_output(call, "packed")->data;
    task->use->pack(NIBBLE_BITS, task->bytes, stream + task->first * padded / 2,
                    task->count * padded);
    return QC_OK;
}

/* Two rows always fill whole bytes. */
static host_loop quantize_loop(const qc_call *call) {
    int64_t grain = host_grain(call->n, padded_length(call), 2);
    return (host_loop){quantize_rows, call->n, grain, .bytes = grain * padded_length(call)};
}

static qc_status dequantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    const uint8_t *stream = qc_input(call, "packed")->data;
    const qc_tensor *scales = qc_input(call, "scales");
    const qc_tensor *weight = qc_output(call, "weight");
    int64_t padded = padded_length(call);
    int64_t group = task->first * (padded / call->group_size);
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        unpack_from(task->use, NIBBLE_BITS, stream, row * padded, task->bytes, call->k);
        for (int64_t k = 0; k < call->k; k += call->group_size, group++) {
            task->use->decode(QC_F32, task->bytes + k, ZERO_POINT, tensor_float(scales, group),
                              task->values + k, min_i64(call->group_size, call->k - k));
        }
        write_row(task->use, task->values, weight, row);
    }
    return QC_OK;
}

static host_loop dequantize_loop(const qc_call *call) {
    return host_row_loop(dequantize_rows, call->n, call->k);
}

const host_op adaln_host_ops[] = {
    {"orbit", "adaln_quantize", .loop = quantize_loop},
    {"orbit", "adaln_dequantize", .loop = dequantize_loop},
    {0},
};
