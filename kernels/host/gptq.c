/* GPTQ's round-to-nearest quantizer. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/quantize.h"
#include "kernels/host/table.h"

#include <float.h>
#include <inttypes.h>

/* False if the scale is out of range. */
static bool fit_grid(value_range range, bool symmetric, int bits, code_grid *grid) {
    if (symmetric) {
        range.high = range_magnitude(range, 0);
        range.low = range.low < 0 ? -range.high : 0;
    }
    if (range.low == 0 && range.high == 0) {
        range = (value_range){-1, 1, true};
    }
    int32_t top = (1 << bits) - 1;
    float scale = (range.high - range.low) / (float)top;
    if (isinf(scale) || scale < FLT_MIN) {
        return false;
    }
    int32_t zero = symmetric ? 1 << (bits - 1) : (int32_t)rintf(-range.low / scale);
    *grid = (code_grid){.scale = scale, .low = -zero, .high = top - zero, .offset = zero};
    return true;
}

static qc_status quantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *scales = qc_output(call, "scales");
    int32_t *zeros = qc_output(call, "zeros")->data;
    uint8_t *codes = qc_output(call, "q")->data;
    bool symmetric = qc_parameter(call, "sym")->integer;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        for (int64_t k = 0, group = 0; k < call->k; group++) {
            int64_t first = row * call->k + k;
            int64_t count = min_i64(call->group_size, call->k - k);
            value_range range;
            code_grid grid;
            TRY(weight_range(task, weight, first, count, &range));
            if (!fit_grid(range, symmetric, call->bits, &grid)) {
                return QC_FAIL(task->error, QC_ERROR_VALUE,
                               "group %" PRId64 " of row %" PRId64
                               " spans %g to %g, so its scale is not a normal f32",
                               group, row, (double)range.low, (double)range.high);
            }
            encode_weights(task, weight, first, count, grid, codes + first);
            tensor_set_float(scales, group * call->n + row, grid.scale);
            zeros[group * call->n + row] = grid.offset;
            k += count;
        }
    }
    return QC_OK;
}

/* Neighbouring rows' scales share cache lines, so they go to one thread. */
static host_loop quantize_loop(const qc_call *call) {
    int64_t rows_in_line = CACHE_LINE / sizeof(uint16_t);
    return (host_loop){quantize_rows, call->n, .grain = host_grain(call->n, call->k, rows_in_line)};
}

const host_op gptq_host_ops[] = {
    {"gptq", "quantize", .loop = quantize_loop},
    {0},
};
