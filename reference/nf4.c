/* The 4-bit types of bitsandbytes: docs/formats/nf4.md. */
#include "reference/product.h"

enum {
    LEVELS = 16,
    NESTED_LEVELS = 256,
    LEAST_BLOCK = 32,
    GREATEST_BLOCK = 4096
};

enum {
    TYPE_NF4,
    TYPE_FP4
};
static const char *const QUANT_TYPES[] = {"nf4", "fp4", NULL};

#define LEAST_DIVISOR 1e-38f

static const uint32_t NF4_BITS[LEVELS] = {
    0xbf800000, 0xbf3239b1, 0xbf066b30, 0xbeca32a0, 0xbe91a24d, 0xbe3d353f, 0xbdba7871, 0x00000000,
    0x3da2faff, 0x3e24cae3, 0x3e7c04dd, 0x3ead033a, 0x3ee1a4b8, 0x3f1007ab, 0x3f3913b3, 0x3f800000};
static const float FP4_TWELFTHS[LEVELS] = {0, 0.0625f,  8,  12,  4,  6,  2,  3,
                                           0, -0.0625f, -8, -12, -4, -6, -2, -3};

/* Each type's codes, in the order of their values. */
static const uint8_t ASCENDING[][LEVELS] = {
    [TYPE_NF4] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
    [TYPE_FP4] = {11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3},
};

static float level(int type, int code) {
    return type == TYPE_NF4 ? f32_from_bits(NF4_BITS[code]) : FP4_TWELFTHS[code] / 12;
}

/* A tie goes to the lower value. */
static uint8_t nearest_code(int type, float value) {
    const uint8_t *codes = ASCENDING[type];
    int place = 0;
    while (place + 1 < LEVELS &&
           (level(type, codes[place]) + level(type, codes[place + 1])) / 2 < value) {
        place++;
    }
    return codes[place];
}

/* The first code of a byte is its high nibble. */
static int nibble_shift(int64_t index) {
    return index % 2 == 0 ? 4 : 0;
}

static int type_of(const qc_call *call) {
    int type = TYPE_NF4;
    param_choice(call, "quant_type", QUANT_TYPES, &type, NULL);
    return type;
}

static qc_status plan_blocks(qc_call *call, qc_error *error) {
    int type;
    TRY(param_choice(call, "quant_type", QUANT_TYPES, &type, error));
    int64_t size = int_param(call, "block_size");
    if (size < LEAST_BLOCK || size > GREATEST_BLOCK || (size & (size - 1)) != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "block_size is %" PRId64 "; expected a power of two from %d to %d", size,
                       LEAST_BLOCK, GREATEST_BLOCK);
    }
    call->bits = 4;
    call->group_size = size;
    return QC_OK;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_blocks(call, error));
    TRY(plan_dense_weight(call, error));
    DECLARE(call, "packed", QC_U8, ceil_div(call->n * call->k, 2));
    DECLARE(call, "absmax", QC_F32, ceil_div(call->n * call->k, call->group_size));
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    int type = type_of(call);
    int64_t count = call->n * call->k;
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *packed = output_data(call, "packed");
    float *absmax = output_data(call, "absmax");
    clear_output(call, "packed");
    for (int64_t start = 0; start < count; start += call->group_size) {
        int64_t length = min_i64(call->group_size, count - start);
        /* The original treats a short last block apart, with arithmetic of its own. */
        bool is_short = length < call->group_size;
        float largest = largest_magnitude(weight, start, length);
        float divisor = fmaxf(largest, LEAST_DIVISOR);
        absmax[start / call->group_size] = is_short ? divisor : largest;
        for (int64_t i = start; i < start + length; i++) {
            float value = tensor_float(weight, i);
            float scaled = is_short ? value / divisor : value * (1 / divisor);
            packed[i / 2] |= (uint8_t)(nearest_code(type, scaled) << nibble_shift(i));
        }
    }
    if (count % 2 != 0) {
        packed[count / 2] |= nearest_code(type, 0);
    }
    return QC_OK;
}

static qc_status plan_expand_absmax(qc_call *call, qc_error *error) {
    call->group_size = int_param(call, "nested_block_size");
    if (call->group_size < 1 || call->group_size > TENSOR_MAX_COUNT) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "nested_block_size is %" PRId64 "; expected 1 to 2^56", call->group_size);
    }
    TRY(EXPECT(call, error, "absmax_codes", QC_BIT(QC_U8), SOME));
    call->k = input_length(call, "absmax_codes", 0);
    TRY(EXPECT(call, error, "nested_absmax", QC_BIT(QC_F32), ceil_div(call->k, call->group_size)));
    TRY(EXPECT(call, error, "nested_table", QC_BIT(QC_F32), NESTED_LEVELS));
    TRY(EXPECT(call, error, "offset", QC_BIT(QC_F32), 1));
    DECLARE(call, "absmax", QC_F32, call->k);
    return QC_OK;
}

static qc_status expand_absmax(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *codes = input_data(call, "absmax_codes");
    const float *nested_absmax = input_data(call, "nested_absmax");
    const float *table = input_data(call, "nested_table");
    float offset = tensor_float(qc_input(call, "offset"), 0);
    float *absmax = output_data(call, "absmax");
    for (int64_t j = 0; j < call->k; j++) {
        absmax[j] = table[codes[j]] * nested_absmax[j / call->group_size] + offset;
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_blocks(call, error));
    TRY(plan_stated_shape(call, "n", "k", error));
    int64_t count = call->n * call->k;
    TRY(EXPECT(call, error, "packed", QC_BIT(QC_U8), ceil_div(count, 2)));
    return EXPECT(call, error, "absmax", QC_BIT(QC_F32), ceil_div(count, call->group_size));
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    int type = type_of(call);
    const uint8_t *packed = input_data(call, "packed");
    const float *absmax = input_data(call, "absmax");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t i = n * call->k + k;
        row[k] = level(type, packed[i / 2] >> nibble_shift(i) & 0xf) * absmax[i / call->group_size];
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

#define BLOCK_PARAMS TEXT_PARAM("quant_type", "nf4"), INT_PARAM("block_size", 64)
#define LAYER_PARAMS BLOCK_PARAMS, REQUIRED_INT("n"), REQUIRED_INT("k")

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {BLOCK_PARAMS},
             .inputs = {{"weight"}},
             .outputs = {{"packed"}, {"absmax"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation expand_absmax_operation = {
    .info = {.name = "expand_absmax",
             .kind = QC_OP_EXACT,
             .params = {INT_PARAM("nested_block_size", 256)},
             .inputs = {{"absmax_codes"}, {"nested_absmax"}, {"nested_table"}, {"offset"}},
             .outputs = {{"absmax"}}},
    .plan = plan_expand_absmax,
    .run = expand_absmax,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {LAYER_PARAMS, TEXT_PARAM("dtype", "f32")},
             .inputs = {{"packed"}, {"absmax"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {LAYER_PARAMS},
             .inputs = {{"x"}, WEIGHT("packed"), WEIGHT("absmax"), OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = bias_is_like_x,
    .run = gemm,
    .weight_row = dequantize_row,
};

const operation *const nf4_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation, &expand_absmax_operation, &dequantize_operation, &gemm_operation, NULL};
