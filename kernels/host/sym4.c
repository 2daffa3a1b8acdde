/* sym4's quantizer. A signed code is held as code + 8 until it is packed. */
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/quantize.h"
#include "kernels/host/table.h"

enum {
    ZERO_POINT = NIBBLE_VALUES / 2,
    LEAST_CODE = -ZERO_POINT,
    GREATEST_CODE = ZERO_POINT - 1
};

/* The format raises a group's largest magnitude to this, so that no scale is 0. */
#define LEAST_MAGNITUDE 1e-9f

static qc_status quantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    bool reciprocal = strcmp(qc_parameter(call, "scale_rule")->text, "reciprocal") == 0;
    int64_t first = task->first * call->k;
    int64_t count = task->count * call->k;
    float *scale = (float *)qc_output(call, "scales")->data + first / call->group_size;
    for (int64_t done = 0; done < count; done += call->group_size, scale++) {
        value_range range;
        TRY(weight_range(task, weight, first + done, call->group_size, &range));
        float largest = range_magnitude(range, LEAST_MAGNITUDE);
        *scale = reciprocal ? largest * (1.0f / GREATEST_CODE) : largest / GREATEST_CODE;
        code_grid grid = {
            .scale = *scale, .low = LEAST_CODE, .high = GREATEST_CODE, .offset = ZERO_POINT};
        encode_weights(task, weight, first + done, call->group_size, grid, task->bytes + done);
    }
    offset_codes(NIBBLE_BITS, -ZERO_POINT, task->bytes, count);
    task->use->pack(NIBBLE_BITS, task->bytes,
                    (uint8_t *)qc_output(call, "q_weight")->data + first / 2, count);
    return QC_OK;
}

static host_loop quantize_loop(const qc_call *call) {
    int64_t grain = host_grain(call->n, call->k, 1);
    return (host_loop){quantize_rows, call->n, grain, .bytes = grain * call->k};
}

const host_op sym4_host_ops[] = {
    {"sym4", "quantize", .loop = quantize_loop},
    {0},
};
