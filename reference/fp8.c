/* FP8 with a scale for each tensor, row or block: docs/formats/fp8.md. */
#include "reference/minifloat.h"
#include "reference/product.h"

#define SCALE_OF_ZEROS 0x1p-23f

/* -1 stands for the whole dimension. */
static int64_t block_length(const qc_call *call, const char *name, int64_t whole) {
    int64_t length = int_param(call, name);
    return length > 0 ? length : max_i64(whole, 1);
}

static int64_t block_rows(const qc_call *call) {
    return block_length(call, "block_n", call->n);
}

static int64_t scale_rows(const qc_call *call) {
    return ceil_div(call->n, block_rows(call));
}

static int64_t scale_columns(const qc_call *call) {
    return ceil_div(call->k, call->group_size);
}

static qc_status check_block_length(const qc_call *call, const char *name, qc_error *error) {
    int64_t length = int_param(call, name);
    if ((length < 1 && length != -1) || length > TENSOR_MAX_COUNT) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%s is %" PRId64 "; expected 1 to 2^56, or -1 for the whole dimension", name,
                       length);
    }
    return QC_OK;
}

static qc_status plan_blocks(qc_call *call, qc_error *error) {
    TRY(check_block_length(call, "block_n", error));
    TRY(check_block_length(call, "block_k", error));
    call->bits = 8;
    call->group_size = block_length(call, "block_k", call->k);
    return QC_OK;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_dense_weight(call, error));
    TRY(plan_blocks(call, error));
    DECLARE(call, "codes", QC_E4M3, call->n, call->k);
    DECLARE(call, "scales", QC_F32, scale_rows(call), scale_columns(call));
    return QC_OK;
}

/* Writes the codes of the block that starts at W[first_n, first_k], and returns its scale. */
static float quantize_block(const qc_call *call, int64_t first_n, int64_t first_k) {
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *codes = output_data(call, "codes");
    int64_t end_n = min_i64(first_n + block_rows(call), call->n);
    int64_t columns = min_i64(call->group_size, call->k - first_k);
    float largest = 0;
    for (int64_t n = first_n; n < end_n; n++) {
        largest = fmaxf(largest, largest_magnitude(weight, n * call->k + first_k, columns));
    }
    float scale = largest / LARGEST_E4M3;
    if (scale == 0) {
        scale = SCALE_OF_ZEROS;
    }
    for (int64_t n = first_n; n < end_n; n++) {
        int64_t start = n * call->k + first_k;
        for (int64_t i = start; i < start + columns; i++) {
            codes[i] = encode_e4m3(tensor_float(weight, i) / scale);
        }
    }
    return scale;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    float *scales = output_data(call, "scales");
    for (int64_t n = 0; n < call->n; n += block_rows(call)) {
        for (int64_t k = 0; k < call->k; k += call->group_size) {
            *scales++ = quantize_block(call, n, k);
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "codes", QC_BIT(QC_E4M3), SOME, SOME));
    call->n = input_length(call, "codes", 0);
    call->k = input_length(call, "codes", 1);
    TRY(plan_blocks(call, error));
    return EXPECT(call, error, "scales", FLOAT_TYPES, scale_rows(call), scale_columns(call));
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint8_t *codes = input_data(call, "codes");
    const qc_tensor *scales = qc_input(call, "scales");
    int64_t first_scale = n / block_rows(call) * scale_columns(call);
    for (int64_t k = 0; k < call->k; k++) {
        row[k] = decode_e4m3(codes[n * call->k + k]) *
                 tensor_float(scales, first_scale + k / call->group_size);
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    return plan_weight_output(call, error);
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    return write_weight(call, dequantize_row, error);
}

static qc_status plan_gemm(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    return plan_product(call, FLOAT_TYPES, error);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    return exact_product(call, dequantize_row, BIAS_AS_GIVEN, error);
}

static bool has_usual_dtypes(const qc_call *call, qc_dtype scale_dtype) {
    return absent_or_of_dtype(call, "scales", scale_dtype ? scale_dtype : QC_F32) &&
           bias_is_like_x(call, scale_dtype);
}

#define BLOCK_PARAMS INT_PARAM("block_n", 128), INT_PARAM("block_k", 128)

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {BLOCK_PARAMS},
             .inputs = {{"weight"}},
             .outputs = {{"codes"}, {"scales"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {BLOCK_PARAMS, TEXT_PARAM("dtype", "f32")},
             .inputs = {{"codes"}, {"scales"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .has_usual_dtypes = has_usual_dtypes,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {BLOCK_PARAMS},
             .inputs = {{"x"}, WEIGHT("codes"), WEIGHT("scales"), OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = has_usual_dtypes,
    .run = gemm,
    .weight_row = dequantize_row,
};

const operation *const fp8_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation, &dequantize_operation, &gemm_operation, NULL};
