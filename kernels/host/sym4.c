/* sym4's quantizer and adapter. A signed code is handled as code + 8, with a zero point of 8. */
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/grouped.h"
#include "kernels/host/table.h"

enum {
    ZERO_POINT = 8
};

/* Between two's complement and code + 8, in either direction. */
static void flip_signs(uint8_t *codes, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        codes[i] ^= ZERO_POINT;
    }
}

static void read_codes(const grouped_layer *layer, int64_t first, int64_t count, uint8_t *codes,
                       void *scratch) {
    (void)scratch;
    const qc_call *call = layer->call;
    const uint8_t *stream = qc_input(call, "q_weight")->data;
    host_primitives_of(call)->unpack(4, stream + first * call->k / 2, codes, count * call->k);
    flip_signs(codes, count * call->k);
}

static void read_groups(const grouped_layer *layer, int64_t first, int64_t count, float *scales,
                        float *zeros) {
    const qc_tensor *stored = qc_input(layer->call, "scales");
    for (int64_t i = 0; i < count * layer->groups; i++) {
        scales[i] = tensor_float(stored, first * layer->groups + i);
        zeros[i] = ZERO_POINT;
    }
}

grouped_layer sym4_host_layer(const qc_call *call) {
    return (grouped_layer){.call = call,
                           .group_size = call->group_size,
                           .groups = call->k / call->group_size,
                           .weight_dtype = QC_F32,
                           .read_codes = read_codes,
                           .read_groups = read_groups};
}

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
        float largest = range_magnitude(range, 1e-9f);
        *scale = reciprocal ? largest * (1.0f / 7) : largest / 7;
        code_grid grid = {.scale = *scale, .low = -8, .high = 7, .offset = ZERO_POINT};
        encode_weights(task, weight, first + done, call->group_size, grid, task->bytes + done);
    }
    flip_signs(task->bytes, count);
    task->use->pack(4, task->bytes, (uint8_t *)qc_output(call, "q_weight")->data + first / 2,
                    count);
    return QC_OK;
}

static host_loop quantize_loop(const qc_call *call) {
    int64_t grain = host_grain(call->n, call->k, 1);
    return (host_loop){quantize_rows, call->n, grain, .bytes = grain * call->k};
}

const host_op sym4_host_ops[] = {
    {"sym4", "quantize", .loop = quantize_loop},
    {"sym4", "dequantize", .loop = grouped_dequantize_loop},
    {0},
};
