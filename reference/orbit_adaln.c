/* The INT4 of OrbitQuant's modulation layers: no rotation, and rows padded to whole groups. */
#include "reference/bit_stream.h"
#include "reference/orbit.h"
#include "reference/product.h"

enum {
    CODE_OFFSET = 8
};

static int64_t groups_per_row(const qc_call *call) {
    return ceil_div(call->k, call->group_size);
}

static qc_status plan_stream(qc_call *call, int64_t *bytes, qc_error *error) {
    call->bits = 4;
    TRY(plan_group_size(call, error));
    qc_tensor padded = {
        .dtype = QC_U8, .rank = 3, .shape = {call->n, groups_per_row(call), call->group_size}};
    TRY(tensor_check_size(&padded, error));
    *bytes = orbit_stream_bytes(4, qc_tensor_count(&padded));
    return QC_OK;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    int64_t bytes;
    TRY(plan_dense_weight(call, error));
    TRY(plan_stream(call, &bytes, error));
    DECLARE(call, "packed", QC_U8, bytes);
    DECLARE(call, "scales", QC_BF16, call->n, groups_per_row(call));
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *packed = output_data(call, "packed");
    int64_t groups = groups_per_row(call);
    clear_output(call, "packed");

    for (int64_t group = 0; group < call->n * groups; group++) {
        int64_t first_k = group % groups * call->group_size;
        int64_t start = group / groups * call->k + first_k;
        int64_t length = min_i64(call->group_size, call->k - first_k);
        float largest = 1e-12f;
        for (int64_t i = 0; i < length; i++) {
            largest = fmaxf(largest, fabsf(tensor_float(weight, start + i)));
        }
        float scale = largest / 7.0f;
        tensor_set_float(qc_output(call, "scales"), group, scale);
        /* Codes come from the f32 scale, not from the stored one. */
        for (int64_t i = 0; i < call->group_size; i++) {
            float value = i < length ? tensor_float(weight, start + i) : 0;
            int code = (int)clamp(rintf(value / scale), -8, 7) + CODE_OFFSET;
            byte_stream_put(packed, 4, group * call->group_size + i, code);
        }
    }
    return QC_OK;
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    int64_t bytes;
    TRY(plan_stated_shape(call, "n", "k", error));
    TRY(plan_stream(call, &bytes, error));
    TRY(plan_dtype(call, error));
    TRY(EXPECT(call, error, "packed", QC_BIT(QC_U8), bytes));
    TRY(EXPECT(call, error, "scales", QC_BIT(QC_BF16), call->n, groups_per_row(call)));
    DECLARE(call, "weight", call->dtype, call->n, call->k);
    return QC_OK;
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint8_t *packed = input_data(call, "packed");
    const qc_tensor *scales = qc_input(call, "scales");
    int64_t start = n * groups_per_row(call) * call->group_size;
    for (int64_t k = 0; k < call->k; k++) {
        int code = (int)byte_stream_get(packed, 4, start + k) - CODE_OFFSET;
        row[k] = (float)code * tensor_float(scales, (start + k) / call->group_size);
    }
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    return write_weight(call, dequantize_row, error);
}

const operation orbit_adaln_quantize_operation = {
    .info = {.name = "adaln_quantize",
             .kind = QC_OP_EXACT,
             .params = {INT_PARAM("group_size", 64)},
             .inputs = {{"weight"}},
             .outputs = {{"packed"}, {"scales"}}},
    .plan = plan_quantize,
    .run = quantize,
};

const operation orbit_adaln_dequantize_operation = {
    .info = {.name = "adaln_dequantize",
             .kind = QC_OP_EXACT,
             .params = {REQUIRED_INT("n"), REQUIRED_INT("k"), INT_PARAM("group_size", 64),
                        ORBIT_DTYPE},
             .inputs = {{"packed"}, {"scales"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .run = dequantize,
};
