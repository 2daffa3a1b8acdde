/* Symmetric group INT4: docs/formats/sym4.md. */
#include "reference/bit_stream.h"
#include "reference/product.h"

enum {
    SCALE_DIVIDE,
    SCALE_RECIPROCAL
};
static const char *const sym4_scale_rules[] = {"divide", "reciprocal", NULL};

static qc_status plan_groups(qc_call *call, qc_error *error) {
    call->bits = 4;
    TRY(plan_group_size(call, error));
    if (call->k % 8 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "K = %" PRId64 " is not a multiple of 8", call->k);
    }
    if (call->k % call->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " is not a multiple of the group size %" PRId64, call->k,
                       call->group_size);
    }
    return QC_OK;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    int rule;
    TRY(param_choice(call, "scale_rule", sym4_scale_rules, &rule, error));
    TRY(plan_dense_weight(call, error));
    TRY(plan_groups(call, error));
    DECLARE(call, "q_weight", QC_I32, call->n, call->k / 8);
    DECLARE(call, "scales", QC_F32, call->n, call->k / call->group_size);
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    int rule;
    TRY(param_choice(call, "scale_rule", sym4_scale_rules, &rule, error));
    TRY(require_finite(call, "weight", error));
    const qc_tensor *weight = qc_input(call, "weight");
    uint32_t *words = output_data(call, "q_weight");
    float *scales = output_data(call, "scales");
    clear_output(call, "q_weight");

    for (int64_t start = 0; start < call->n * call->k; start += call->group_size) {
        int64_t end = start + call->group_size;
        float largest = 1e-9f;
        for (int64_t i = start; i < end; i++) {
            largest = fmaxf(largest, fabsf(tensor_float(weight, i)));
        }
        float scale = rule == SCALE_DIVIDE ? largest / 7.0f : largest * (1.0f / 7.0f);
        scales[start / call->group_size] = scale;
        for (int64_t i = start; i < end; i++) {
            int code = (int)clamp(rintf(tensor_float(weight, i) / scale), -8, 7);
            word_stream_put(words, 1, 4, i, code & 0xf);
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, uint32_t scale_dtypes, qc_error *error) {
    TRY(EXPECT(call, error, "q_weight", QC_BIT(QC_I32), SOME, SOME));
    call->n = input_length(call, "q_weight", 0);
    call->k = input_length(call, "q_weight", 1) * 8;
    TRY(plan_groups(call, error));
    return EXPECT(call, error, "scales", scale_dtypes, call->n, call->k / call->group_size);
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint32_t *words = input_data(call, "q_weight");
    const qc_tensor *scales = qc_input(call, "scales");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t i = n * call->k + k;
        int field = (int)word_stream_get(words, 1, 4, i);
        int code = field < 8 ? field : field - 16;
        row[k] = (float)code * tensor_float(scales, i / call->group_size);
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, FLOAT_TYPES, error));
    call->dtype = QC_F32;
    DECLARE(call, "weight", QC_F32, call->n, call->k);
    return QC_OK;
}

static bool has_usual_dtypes(const qc_call *call, qc_dtype scale_dtype) {
    (void)scale_dtype;
    return absent_or_of_dtype(call, "scales", QC_F32);
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    return write_weight(call, dequantize_row, error);
}

static qc_status plan_gemm(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, QC_BIT(QC_F32), error));
    return plan_product(call, QC_BIT(QC_F32), error);
}

static qc_status plan_linear(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, QC_BIT(QC_F32), error));
    TRY(expect_dtype(call, "x", FLOAT_TYPES, error));
    TRY(EXPECT(call, error, "bias", QC_BIT(QC_F32), call->n));
    qc_tensor x = *qc_input(call, "x");
    if (x.rank < 1 || x.shape[x.rank - 1] != call->k) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "x has shape %s; expected [..., %" PRId64 "]",
                       tensor_shape_text(&x).text, call->k);
    }
    call->m = qc_tensor_count(&x) / call->k;
    call->dtype = x.dtype;
    x.shape[x.rank - 1] = call->n;
    declare_output(call, "y", x.dtype, x.rank, x.shape);
    return QC_OK;
}

static qc_status multiply(const qc_call *call, qc_error *error) {
    return exact_product(call, dequantize_row, BIAS_AFTER_F32_SUM, error);
}

#define GROUP_SIZE INT_PARAM("group_size", 128)

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {GROUP_SIZE, TEXT_PARAM("scale_rule", "divide")},
             .inputs = {{"weight"}},
             .outputs = {{"q_weight"}, {"scales"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {GROUP_SIZE},
             .inputs = {{"q_weight"}, {"scales"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .has_usual_dtypes = has_usual_dtypes,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {GROUP_SIZE},
             .inputs = {{"x"}, WEIGHT("q_weight"), WEIGHT("scales")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .run = multiply,
    .weight_row = dequantize_row,
};

static const operation linear_operation = {
    .info = {.name = "linear",
             .kind = QC_OP_SUM,
             .params = {GROUP_SIZE},
             .inputs = {{"x"}, WEIGHT("q_weight"), WEIGHT("scales"), OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_linear,
    .run = multiply,
    .weight_row = dequantize_row,
};

const operation *const sym4_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation, &dequantize_operation, &gemm_operation, &linear_operation, NULL};
