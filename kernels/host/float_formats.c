/* The quantizers of the formats whose codes are small floats: FP8, MXFP4, MXFP8 and NVFP4. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/minifloat.h"
#include "kernels/host/quantize.h"
#include "kernels/host/table.h"

#define FP8_SCALE_OF_ZEROS 0x1p-23f
#define NVFP4_LEAST_TENSOR_SCALE 0x1p-117f

/* The task's values are the scaled weights from the flat index `first` on. */
static void store_codes(const host_task *task, minifloat_type type, int64_t first, int64_t count) {
    if (type.bits == BYTE_BITS) {
        uint8_t *codes = qc_output(task->call, "codes")->data;
        encode_minifloats(type, task->values, codes + first, count);
        return;
    }
    uint8_t *packed = qc_output(task->call, "packed")->data;
    encode_minifloats(type, task->values, task->bytes, count);
    task->use->pack(type.bits, task->bytes, packed + first / 2, count);
}

static int64_t fp8_block_rows(const qc_call *call) {
    int64_t rows = qc_parameter(call, "block_n")->integer;
    return max_i64(rows == -1 ? call->n : rows, 1);
}

static qc_status find_fp8_scales(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *scales = qc_output(call, "scales");
    int64_t rows = fp8_block_rows(call);
    for (int64_t i = task->first; i < task->first + task->count; i++) {
        int64_t top = i / scales->shape[1] * rows;
        int64_t left = i % scales->shape[1] * call->group_size;
        float largest = 0;
        for (int64_t row = top; row < min_i64(top + rows, call->n); row++) {
            value_range range;
            TRY(weight_range(task, weight, row * call->k + left,
                             min_i64(call->group_size, call->k - left), &range));
            largest = range_magnitude(range, largest);
        }
        float scale = largest / MINIFLOAT_E4M3.largest;
        ((float *)scales->data)[i] = scale == 0 ? FP8_SCALE_OF_ZEROS : scale;
    }
    return QC_OK;
}

static qc_status encode_fp8_rows(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *scales = qc_output(call, "scales");
    int64_t rows = fp8_block_rows(call);
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        const float *scale = (const float *)scales->data + row / rows * scales->shape[1];
        widen_weights(task, row * call->k, call->k);
        for (int64_t k = 0; k < call->k; k += call->group_size) {
            task->use->divide(task->values + k, *scale++, min_i64(call->group_size, call->k - k));
        }
        store_codes(task, MINIFLOAT_E4M3, row * call->k, call->k);
    }
    return QC_OK;
}

static host_loop fp8_row_loop(const qc_call *call) {
    return (host_loop){encode_fp8_rows, call->n, host_grain(call->n, call->k, 1), call->k};
}

static size_t fp8_bytes(const qc_call *call) {
    return host_loop_bytes(fp8_row_loop(call));
}

static qc_status quantize_fp8(const qc_call *call, qc_error *error) {
    int64_t blocks = qc_tensor_count(qc_output(call, "scales"));
    host_loop loop = {find_fp8_scales, blocks, host_grain(blocks, call->n * call->k / blocks, 1)};
    TRY(host_loop_run(loop, call, NULL, NULL, error));
    return host_loop_run(fp8_row_loop(call), call, NULL, call->workspace, error);
}

static qc_status quantize_mx_groups(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *scales = qc_output(call, "scales")->data;
    minifloat_type type = call->bits == BYTE_BITS ? MINIFLOAT_E4M3 : MINIFLOAT_E2M1;
    float carry = mx_carry(call, type);
    int64_t size = call->group_size;
    widen_weights(task, task->first * size, task->count * size);
    for (int64_t i = 0, group = task->first; i < task->count; i++, group++) {
        value_range range;
        TRY(weight_range(task, weight, group * size, size, &range));
        scales[group] = mx_scale_code(type, carry, range_magnitude(range, 0));
        task->use->divide(task->values + i * size, e8m0_to_f32(scales[group]), size);
    }
    store_codes(task, type, task->first * size, task->count * size);
    return QC_OK;
}

static host_loop mx_loop(const qc_call *call) {
    return flat_group_loop(quantize_mx_groups, call);
}

static qc_status find_tensor_scale(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *given = qc_input(call, "given_scale");
    float *scale = qc_output(call, "tensor_scale")->data;
    if (tensor_present(given)) {
        *scale = tensor_float(given, 0);
    } else {
        value_range range;
        TRY(weight_range(task, qc_input(call, "weight"), 0, call->n * call->k, &range));
        float largest = range_magnitude(range, 0);
        *scale = largest == 0 ? 1 : largest / (MINIFLOAT_E2M1.largest * MINIFLOAT_E4M3.largest);
    }
    if (!isfinite(*scale) || *scale < NVFP4_LEAST_TENSOR_SCALE) {
        return QC_FAIL(task->error, QC_ERROR_VALUE,
                       "the tensor scale is %g; expected a finite one of at least 2^-117",
                       (double)*scale);
    }
    return QC_OK;
}

static qc_status quantize_nvfp4_groups(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *scales = qc_output(call, "scales")->data;
    float tensor_scale = tensor_float(qc_output(call, "tensor_scale"), 0);
    int64_t size = call->group_size;
    widen_weights(task, task->first * size, task->count * size);
    for (int64_t i = 0, group = task->first; i < task->count; i++, group++) {
        value_range range;
        TRY(weight_range(task, weight, group * size, size, &range));
        float ratio = range_magnitude(range, 0) / (MINIFLOAT_E2M1.largest * tensor_scale);
        scales[group] = nvfp4_scale_code(ratio == 0 ? 1 : ratio);
        float step = e4m3_to_f32(scales[group]) * tensor_scale;
        float *values = task->values + i * size;
        /* The format has no negative zero here, and adding 0 removes it. */
#pragma omp simd
        for (int64_t j = 0; j < size; j++) {
            values[j] = values[j] / step + 0.0f;
        }
    }
    store_codes(task, MINIFLOAT_E2M1, task->first * size, task->count * size);
    return QC_OK;
}

static size_t nvfp4_bytes(const qc_call *call) {
    return host_loop_bytes(flat_group_loop(quantize_nvfp4_groups, call));
}

static qc_status quantize_nvfp4(const qc_call *call, qc_error *error) {
    TRY(host_loop_run((host_loop){find_tensor_scale, 1, 1}, call, NULL, NULL, error));
    return host_loop_run(flat_group_loop(quantize_nvfp4_groups, call), call, NULL, call->workspace,
                         error);
}

const host_op float_format_host_ops[] = {
    {"fp8", "quantize", .workspace_bytes = fp8_bytes, .run = quantize_fp8},
    {"mxfp4", "quantize", .loop = mx_loop},
    {"mxfp8", "quantize", .loop = mx_loop},
    {"nvfp4", "quantize", .workspace_bytes = nvfp4_bytes, .run = quantize_nvfp4},
    {0},
};
