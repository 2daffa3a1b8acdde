/* DASH-Q: docs/formats/dashq.md. Codes and groups run over the flattened matrix. */
#include "reference/product.h"

enum {
    DASHQ_WIDTHS = QC_BIT(9) - QC_BIT(1) /* 1 to 8 */
};

static int64_t word_count(int bits, int64_t code_count) {
    return ceil_div(code_count, 32 / bits);
}

static uint32_t get_code(const uint32_t *words, int bits, int64_t index) {
    int per_word = 32 / bits;
    return words[index / per_word] >> (index % per_word * bits) & ((1u << bits) - 1);
}

static void put_code(uint32_t *words, int bits, int64_t index, uint32_t code) {
    int per_word = 32 / bits;
    words[index / per_word] |= code << (index % per_word * bits);
}

static qc_status plan_pack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "nbits", DASHQ_WIDTHS, error));
    TRY(EXPECT(call, error, "codes", QC_BIT(QC_U8), ANY));
    DECLARE(call, "W_q_packed", QC_I32, word_count(call->bits, input_length(call, "codes", 0)));
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_codes_fit(call, "codes", error));
    const uint8_t *codes = input_data(call, "codes");
    uint32_t *words = output_data(call, "W_q_packed");
    int64_t count = input_length(call, "codes", 0);
    clear_output(call, "W_q_packed");
    for (int64_t i = 0; i < count; i++) {
        put_code(words, call->bits, i, codes[i]);
    }
    return QC_OK;
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "nbits", DASHQ_WIDTHS, error));
    int64_t count = int_param(call, "numel");
    if (count < 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "numel is %" PRId64 "; expected 0 or more", count);
    }
    TRY(EXPECT(call, error, "W_q_packed", QC_BIT(QC_I32), word_count(call->bits, count)));
    DECLARE(call, "codes", QC_U8, count);
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = input_data(call, "W_q_packed");
    uint8_t *codes = output_data(call, "codes");
    int64_t count = int_param(call, "numel");
    for (int64_t i = 0; i < count; i++) {
        codes[i] = (uint8_t)get_code(words, call->bits, i);
    }
    return QC_OK;
}

static qc_status plan_groups(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "nbits", DASHQ_WIDTHS, error));
    TRY(plan_group_size(call, error));
    if (call->n * call->k % call->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "N * K = %" PRId64 " is not a multiple of the group size %" PRId64,
                       call->n * call->k, call->group_size);
    }
    return QC_OK;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_dense_weight(call, error));
    TRY(plan_groups(call, error));
    int64_t count = call->n * call->k;
    DECLARE(call, "W_q_packed", QC_I32, word_count(call->bits, count));
    DECLARE(call, "scale", QC_F16, count / call->group_size, 1);
    DECLARE(call, "zero", QC_F16, count / call->group_size, 1);
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    const qc_tensor *weight = qc_input(call, "weight");
    uint32_t *words = output_data(call, "W_q_packed");
    float top = (float)((1 << call->bits) - 1);
    clear_output(call, "W_q_packed");

    for (int64_t group = 0; group < call->n * call->k / call->group_size; group++) {
        int64_t start = group * call->group_size;
        int64_t end = start + call->group_size;
        float low = 0;
        float high = 0;
        for (int64_t i = start; i < end; i++) {
            low = fminf(low, tensor_float(weight, i));
            high = fmaxf(high, tensor_float(weight, i));
        }
        float scale = round_float(QC_F16, fmaxf((high - low) / top, 0x1p-24f));
        if (isinf(scale)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "group %" PRId64 " spans %g to %g, so its scale overflows f16", group,
                           low, high);
        }
        float zero = round_float(QC_F16, fabsf(low) / scale);
        tensor_set_float(qc_output(call, "scale"), group, scale);
        tensor_set_float(qc_output(call, "zero"), group, zero);
        for (int64_t i = start; i < end; i++) {
            float code = clamp(rintf(tensor_float(weight, i) / scale + zero), 0, top);
            put_code(words, call->bits, i, (uint32_t)code);
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_stated_shape(call, "out_features", "quant_in_features", error));
    TRY(plan_groups(call, error));
    int64_t count = call->n * call->k;
    TRY(EXPECT(call, error, "W_q_packed", QC_BIT(QC_I32), word_count(call->bits, count)));
    TRY(EXPECT(call, error, "scale", FLOAT_TYPES, count / call->group_size, 1));
    return EXPECT(call, error, "zero", FLOAT_TYPES, count / call->group_size, 1);
}

static bool has_usual_dtypes(const qc_call *call, qc_dtype scale_dtype) {
    (void)scale_dtype;
    return absent_or_of_dtype(call, "scale", QC_F16) && absent_or_of_dtype(call, "zero", QC_F16) &&
           absent_or_of_dtype(call, "bias", call->dtype);
}

/* Each step runs in f32 and is then narrowed, as PyTorch does it. */
static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint32_t *words = input_data(call, "W_q_packed");
    const qc_tensor *scales = qc_input(call, "scale");
    const qc_tensor *zeros = qc_input(call, "zero");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t i = n * call->k + k;
        float zero = round_float(call->dtype, tensor_float(zeros, i / call->group_size));
        float scale = round_float(call->dtype, tensor_float(scales, i / call->group_size));
        float steps = round_float(call->dtype, (float)get_code(words, call->bits, i) - zero);
        row[k] = round_float(call->dtype, steps * scale);
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    TRY(plan_dtype(call, error));
    DECLARE(call, "weight", call->dtype, call->n, call->k);
    return QC_OK;
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    return write_weight(call, dequantize_row, error);
}

static qc_status plan_gemm(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    return plan_product(call, FLOAT_TYPES, error);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    return exact_product(call, dequantize_row, BIAS_IN_X_DTYPE, error);
}

#define NBITS INT_PARAM("nbits", 4)
#define GROUPS NBITS, INT_PARAM("group_size", 128)
#define LAYER_PARAMS GROUPS, REQUIRED_INT("out_features"), REQUIRED_INT("quant_in_features")

static const operation pack_operation = {
    .info = {.name = "pack",
             .kind = QC_OP_EXACT,
             .params = {NBITS},
             .inputs = {{"codes"}},
             .outputs = {{"W_q_packed"}}},
    .plan = plan_pack,
    .run = pack,
};

static const operation unpack_operation = {
    .info = {.name = "unpack",
             .kind = QC_OP_EXACT,
             .params = {NBITS, REQUIRED_INT("numel")},
             .inputs = {{"W_q_packed"}},
             .outputs = {{"codes"}}},
    .plan = plan_unpack,
    .run = unpack,
};

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {GROUPS},
             .inputs = {{"weight"}},
             .outputs = {{"W_q_packed"}, {"scale"}, {"zero"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {LAYER_PARAMS, TEXT_PARAM("dtype", "f32")},
             .inputs = {{"W_q_packed"}, {"scale"}, {"zero"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .has_usual_dtypes = has_usual_dtypes,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {LAYER_PARAMS},
             .inputs = {{"x"},
                        WEIGHT("W_q_packed"),
                        WEIGHT("scale"),
                        WEIGHT("zero"),
                        OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = has_usual_dtypes,
    .run = gemm,
    .weight_row = dequantize_row,
};

const operation *const dashq_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation,   &pack_operation, &unpack_operation,
    &dequantize_operation, &gemm_operation, NULL};
