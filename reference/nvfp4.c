/* NVFP4, and the tiles in which cuBLAS takes block scales: docs/formats/nvfp4.md. */
#include "reference/fp4_packing.h"
#include "reference/minifloat.h"
#include "reference/product.h"

enum {
    BLOCK = 16,
    TILE_ROWS = 128,
    TILE_COLUMNS = 4,
    TILE_BYTES = TILE_ROWS * TILE_COLUMNS,
    INTERLEAVED_ROWS = 32
};

#define LEAST_BLOCK_SCALE 0x1p-9f
/* Its product with the least block scale is still a normal f32. */
#define LEAST_TENSOR_SCALE 0x1p-117f
#define BLOCK_SCALE_TYPES (QC_BIT(QC_E4M3) | QC_BIT(QC_E8M0))

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_dense_weight(call, error));
    TRY(plan_fixed_groups(call, 4, BLOCK, error));
    TRY(EXPECT(call, error, "given_scale", QC_BIT(QC_F32), 1));
    DECLARE(call, "packed", QC_U8, call->n, call->k / 2);
    DECLARE(call, "scales", QC_E4M3, call->n, call->k / BLOCK);
    DECLARE(call, "tensor_scale", QC_F32, 1);
    return QC_OK;
}

static qc_status choose_tensor_scale(const qc_call *call, float *scale, qc_error *error) {
    const qc_tensor *given = qc_input(call, "given_scale");
    if (tensor_present(given)) {
        *scale = tensor_float(given, 0);
    } else {
        float largest = largest_magnitude(qc_input(call, "weight"), 0, call->n * call->k);
        *scale = largest == 0 ? 1 : largest / (LARGEST_E2M1 * LARGEST_E4M3);
    }
    if (!isfinite(*scale) || *scale < LEAST_TENSOR_SCALE) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s %g; expected a finite one of at least 2^-117",
                       tensor_present(given) ? "given_scale is"
                                             : "the weights call for a tensor scale of",
                       (double)*scale);
    }
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    float tensor_scale = 0;
    TRY(choose_tensor_scale(call, &tensor_scale, error));
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *packed = output_data(call, "packed");
    uint8_t *scales = output_data(call, "scales");
    tensor_set_float(qc_output(call, "tensor_scale"), 0, tensor_scale);
    clear_output(call, "packed");
    for (int64_t start = 0; start < call->n * call->k; start += BLOCK) {
        float ratio = largest_magnitude(weight, start, BLOCK) / (LARGEST_E2M1 * tensor_scale);
        uint8_t scale = encode_e4m3(ratio == 0 ? 1 : clamp(ratio, LEAST_BLOCK_SCALE, LARGEST_E4M3));
        scales[start / BLOCK] = scale;
        float step = decode_e4m3(scale) * tensor_scale;
        for (int64_t i = start; i < start + BLOCK; i++) {
            float scaled = tensor_float(weight, i) / step;
            fp4_put(packed, i, scaled == 0 ? 0 : encode_e2m1(scaled));
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_fp4_codes(call, error));
    TRY(plan_fixed_groups(call, 4, BLOCK, error));
    TRY(EXPECT(call, error, "scales", QC_BIT(QC_E4M3), call->n, call->k / BLOCK));
    return EXPECT(call, error, "tensor_scale", QC_BIT(QC_F32), 1);
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint8_t *packed = input_data(call, "packed");
    const uint8_t *scales = input_data(call, "scales");
    float tensor_scale = tensor_float(qc_input(call, "tensor_scale"), 0);
    for (int64_t k = 0; k < call->k; k++) {
        int64_t i = n * call->k + k;
        row[k] = decode_e2m1(fp4_get(packed, i)) * (decode_e4m3(scales[i / BLOCK]) * tensor_scale);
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

/* In both directions, the call's `n` and `k` are the rows and columns of the scales. */

/* A length that no tensor can have is cut to one that is still too large, and so refused. */
static int64_t swizzled_length(const qc_call *call) {
    int64_t tiles = ceil_div(call->n, TILE_ROWS) * ceil_div(call->k, TILE_COLUMNS);
    return TILE_BYTES * min_i64(tiles, TENSOR_MAX_COUNT / TILE_BYTES + 1);
}

static int64_t swizzled_index(const qc_call *call, int64_t row, int64_t column) {
    int64_t tile = row / TILE_ROWS * ceil_div(call->k, TILE_COLUMNS) + column / TILE_COLUMNS;
    int64_t line = row % INTERLEAVED_ROWS * (TILE_ROWS / INTERLEAVED_ROWS) +
                   row % TILE_ROWS / INTERLEAVED_ROWS;
    return tile * TILE_BYTES + line * TILE_COLUMNS + column % TILE_COLUMNS;
}

static qc_status plan_swizzle(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "scales", BLOCK_SCALE_TYPES, SOME, SOME));
    call->n = input_length(call, "scales", 0);
    call->k = input_length(call, "scales", 1);
    DECLARE(call, "swizzled", qc_input(call, "scales")->dtype, swizzled_length(call));
    return QC_OK;
}

static qc_status swizzle(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *scales = input_data(call, "scales");
    uint8_t *swizzled = output_data(call, "swizzled");
    clear_output(call, "swizzled");
    for (int64_t i = 0; i < call->n * call->k; i++) {
        swizzled[swizzled_index(call, i / call->k, i % call->k)] = scales[i];
    }
    return QC_OK;
}

static qc_status plan_unswizzle(qc_call *call, qc_error *error) {
    TRY(plan_stated_shape(call, "rows", "columns", error));
    TRY(EXPECT(call, error, "swizzled", BLOCK_SCALE_TYPES, swizzled_length(call)));
    DECLARE(call, "scales", qc_input(call, "swizzled")->dtype, call->n, call->k);
    return QC_OK;
}

static qc_status unswizzle(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *swizzled = input_data(call, "swizzled");
    uint8_t *scales = output_data(call, "scales");
    for (int64_t i = 0; i < call->n * call->k; i++) {
        scales[i] = swizzled[swizzled_index(call, i / call->k, i % call->k)];
    }
    return QC_OK;
}

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .inputs = {{"weight"}, OPTIONAL("given_scale")},
             .outputs = {{"packed"}, {"scales"}, {"tensor_scale"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {TEXT_PARAM("dtype", "f32")},
             .inputs = {{"packed"}, {"scales"}, {"tensor_scale"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .inputs = {{"x"},
                        WEIGHT("packed"),
                        WEIGHT("scales"),
                        WEIGHT("tensor_scale"),
                        OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = bias_is_like_x,
    .run = gemm,
    .weight_row = dequantize_row,
};

static const operation swizzle_operation = {
    .info = {.name = "swizzle",
             .kind = QC_OP_EXACT,
             .inputs = {{"scales"}},
             .outputs = {{"swizzled"}}},
    .plan = plan_swizzle,
    .run = swizzle,
};

static const operation unswizzle_operation = {
    .info = {.name = "unswizzle",
             .kind = QC_OP_EXACT,
             .params = {REQUIRED_INT("rows"), REQUIRED_INT("columns")},
             .inputs = {{"swizzled"}},
             .outputs = {{"scales"}}},
    .plan = plan_unswizzle,
    .run = unswizzle,
};

const operation *const nvfp4_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation, &fp4_pack_operation, &fp4_unpack_operation, &dequantize_operation,
    &gemm_operation,     &swizzle_operation,  &unswizzle_operation,  NULL};
