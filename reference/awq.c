/* AutoAWQ's GEMM layout: docs/formats/awq.md. */
#include "reference/product.h"

enum {
    CODE_BITS = 4,
    TOP_CODE = 15,
    OUTPUTS_PER_WORD = 8
};

/* The nibble, counted from the lowest, that holds each of a word's eight outputs. */
static const int NIBBLE_OF_OUTPUT[OUTPUTS_PER_WORD] = {0, 4, 1, 5, 2, 6, 3, 7};

static const float LEAST_RANGE = 1e-5f;

/* Rows of qweight and qzeros both run along N. */
static int32_t get_field(const qc_call *call, const uint32_t *words, int64_t row, int64_t n) {
    uint32_t word = words[(row * call->n + n) / OUTPUTS_PER_WORD];
    return (int32_t)(word >> CODE_BITS * NIBBLE_OF_OUTPUT[n % OUTPUTS_PER_WORD] & TOP_CODE);
}

static void put_field(const qc_call *call, uint32_t *words, int64_t row, int64_t n,
                      uint32_t value) {
    words[(row * call->n + n) / OUTPUTS_PER_WORD] |=
        value << CODE_BITS * NIBBLE_OF_OUTPUT[n % OUTPUTS_PER_WORD];
}

static float f16(float value) {
    return round_float(QC_F16, value);
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    call->bits = CODE_BITS;
    TRY(plan_dense_weight(call, error));
    TRY(plan_even_groups(call, error));
    DECLARE(call, "q", QC_U8, call->n, call->k);
    DECLARE(call, "scales", QC_F16, call->k / call->group_size, call->n);
    DECLARE(call, "zeros", QC_I32, call->k / call->group_size, call->n);
    return QC_OK;
}

/* All of it is in f16. The range need not include 0, so a group of one sign is clipped. */
static qc_status quantize_group(const qc_call *call, int64_t n, int64_t group, qc_error *error) {
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *q = output_data(call, "q");
    int32_t *zeros = output_data(call, "zeros");
    int64_t start = n * call->k + group * call->group_size;
    int64_t end = start + call->group_size;
    float low = INFINITY;
    float high = -INFINITY;
    for (int64_t i = start; i < end; i++) {
        low = fminf(low, tensor_float(weight, i));
        high = fmaxf(high, tensor_float(weight, i));
    }
    float range = f16(f16(high) - f16(low));
    if (!isfinite(range)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "group %" PRId64 " of row %" PRId64 " spans %g to %g, which overflows f16",
                       group, n, low, high);
    }
    float scale = f16(fmaxf(range, f16(LEAST_RANGE)) / TOP_CODE);
    float zero = clamp(-rintf(f16(f16(low) / scale)), 0, TOP_CODE);
    tensor_set_float(qc_output(call, "scales"), group * call->n + n, scale);
    zeros[group * call->n + n] = (int32_t)zero;
    for (int64_t i = start; i < end; i++) {
        float steps = rintf(f16(f16(tensor_float(weight, i)) / scale));
        q[i] = (uint8_t)clamp(steps + zero, 0, TOP_CODE);
    }
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t group = 0; group < call->k / call->group_size; group++) {
            TRY(quantize_group(call, n, group, error));
        }
    }
    return QC_OK;
}

static qc_status plan_pack(qc_call *call, qc_error *error) {
    call->bits = CODE_BITS;
    TRY(EXPECT(call, error, "q", QC_BIT(QC_U8), SOME, SOME));
    call->n = input_length(call, "q", 0);
    call->k = input_length(call, "q", 1);
    if (call->n % OUTPUTS_PER_WORD != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "N = %" PRId64 " is not a multiple of %d", call->n,
                       OUTPUTS_PER_WORD);
    }
    TRY(EXPECT(call, error, "zeros", QC_BIT(QC_I32), SOME, call->n));
    DECLARE(call, "qweight", QC_I32, call->k, call->n / OUTPUTS_PER_WORD);
    DECLARE(call, "qzeros", QC_I32, input_length(call, "zeros", 0), call->n / OUTPUTS_PER_WORD);
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_codes_fit(call, "q", error));
    const uint8_t *q = input_data(call, "q");
    const int32_t *zeros = input_data(call, "zeros");
    uint32_t *qweight = output_data(call, "qweight");
    uint32_t *qzeros = output_data(call, "qzeros");
    int64_t groups = input_length(call, "zeros", 0);
    clear_output(call, "qweight");
    clear_output(call, "qzeros");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            put_field(call, qweight, k, n, q[n * call->k + k]);
        }
        for (int64_t group = 0; group < groups; group++) {
            int32_t zero = zeros[group * call->n + n];
            if (zero < 0 || zero > TOP_CODE) {
                return QC_FAIL(error, QC_ERROR_VALUE,
                               "zeros[%" PRId64 ", %" PRId64 "] is %d; expected 0 to %d", group, n,
                               zero, TOP_CODE);
            }
            put_field(call, qzeros, group, n, (uint32_t)zero);
        }
    }
    return QC_OK;
}

static qc_status plan_qweight(qc_call *call, qc_error *error) {
    call->bits = CODE_BITS;
    TRY(EXPECT(call, error, "qweight", QC_BIT(QC_I32), SOME, SOME));
    call->k = input_length(call, "qweight", 0);
    call->n = input_length(call, "qweight", 1) * OUTPUTS_PER_WORD;
    return QC_OK;
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(plan_qweight(call, error));
    TRY(EXPECT(call, error, "qzeros", QC_BIT(QC_I32), SOME, call->n / OUTPUTS_PER_WORD));
    DECLARE(call, "q", QC_U8, call->n, call->k);
    DECLARE(call, "zeros", QC_I32, input_length(call, "qzeros", 0), call->n);
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *qweight = input_data(call, "qweight");
    const uint32_t *qzeros = input_data(call, "qzeros");
    uint8_t *q = output_data(call, "q");
    int32_t *zeros = output_data(call, "zeros");
    int64_t groups = input_length(call, "qzeros", 0);
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            q[n * call->k + k] = (uint8_t)get_field(call, qweight, k, n);
        }
        for (int64_t group = 0; group < groups; group++) {
            zeros[group * call->n + n] = get_field(call, qzeros, group, n);
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_qweight(call, error));
    TRY(plan_even_groups(call, error));
    int64_t groups = call->k / call->group_size;
    TRY(EXPECT(call, error, "scales", FLOAT_TYPES, groups, call->n));
    return EXPECT(call, error, "qzeros", QC_BIT(QC_I32), groups, call->n / OUTPUTS_PER_WORD);
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint32_t *qweight = input_data(call, "qweight");
    const uint32_t *qzeros = input_data(call, "qzeros");
    const qc_tensor *scales = qc_input(call, "scales");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = k / call->group_size;
        int32_t steps = get_field(call, qweight, k, n) - get_field(call, qzeros, group, n);
        row[k] =
            round_float(scales->dtype, tensor_float(scales, group * call->n + n) * (float)steps);
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    call->dtype = qc_input(call, "scales")->dtype;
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
    return exact_product(call, dequantize_row, BIAS_AS_GIVEN, error);
}

#define GROUP_SIZE INT_PARAM("group_size", 128)

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {GROUP_SIZE},
             .inputs = {{"weight"}},
             .outputs = {{"q"}, {"scales"}, {"zeros"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation pack_operation = {
    .info = {.name = "pack",
             .kind = QC_OP_EXACT,
             .inputs = {{"q"}, {"zeros"}},
             .outputs = {{"qweight"}, {"qzeros"}}},
    .plan = plan_pack,
    .run = pack,
};

static const operation unpack_operation = {
    .info = {.name = "unpack",
             .kind = QC_OP_EXACT,
             .inputs = {{"qweight"}, {"qzeros"}},
             .outputs = {{"q"}, {"zeros"}}},
    .plan = plan_unpack,
    .run = unpack,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {GROUP_SIZE},
             .inputs = {{"qweight"}, {"qzeros"}, {"scales"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {GROUP_SIZE},
             .inputs = {{"x"},
                        WEIGHT("qweight"),
                        WEIGHT("qzeros"),
                        WEIGHT("scales"),
                        OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = scales_and_bias_have_usual_dtype,
    .run = gemm,
    .weight_row = dequantize_row,
};

const operation *const awq_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation,   &pack_operation, &unpack_operation,
    &dequantize_operation, &gemm_operation, NULL};
