/* The W4A4 products: exact over the centroids, or in integers over their surrogates. */
#include "reference/bit_stream.h"
#include "reference/exact_sum.h"
#include "reference/orbit.h"
#include "reference/product.h"

#include <stdlib.h>

enum {
    LEVELS = 16
};

static int weight_code(const uint8_t *native, int64_t n_count, int64_t n, int64_t k) {
    return native[k / 2 * n_count + n] >> (k % 2 * 4) & 0xf;
}

static qc_status plan_native(qc_call *call, int64_t rows, qc_error *error) {
    call->bits = 4;
    TRY(EXPECT(call, error, "w_native", QC_BIT(QC_U8), rows, SOME));
    call->k = 2 * input_length(call, "w_native", 0);
    call->n = input_length(call, "w_native", 1);
    TRY(EXPECT(call, error, "row_scale", QC_BIT(QC_F32), call->n));
    return EXPECT(call, error, "bias", FLOAT_TYPES, call->n);
}

static qc_status plan_packed_operands(qc_call *call, qc_error *error) {
    TRY(plan_dtype(call, error));
    TRY(EXPECT(call, error, "a_packed", QC_BIT(QC_U8), ANY, SOME));
    call->m = input_length(call, "a_packed", 0);
    TRY(EXPECT(call, error, "token_norms", QC_BIT(QC_F32), call->m));
    TRY(plan_native(call, input_length(call, "a_packed", 1), error));
    DECLARE(call, "y", call->dtype, call->m, call->n);
    return QC_OK;
}

static qc_status plan_gemm_lut(qc_call *call, qc_error *error) {
    TRY(plan_packed_operands(call, error));
    TRY(EXPECT(call, error, "a_centroids", QC_BIT(QC_F32), LEVELS));
    return EXPECT(call, error, "w_centroids", QC_BIT(QC_F32), LEVELS);
}

static qc_status gemm_lut(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *a_packed = input_data(call, "a_packed");
    const uint8_t *native = input_data(call, "w_native");
    const float *a_centroids = input_data(call, "a_centroids");
    const float *w_centroids = input_data(call, "w_centroids");
    const float *token_norms = input_data(call, "token_norms");
    const float *row_scale = input_data(call, "row_scale");
    const qc_tensor *bias = qc_input(call, "bias");
    const qc_tensor *y = qc_output(call, "y");

    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t n = 0; n < call->n; n++) {
            exact_sum sum = {0};
            for (int64_t k = 0; k < call->k; k++) {
                double a = a_centroids[byte_stream_get(a_packed, 4, m * call->k + k)];
                exact_sum_add(&sum, a * w_centroids[weight_code(native, call->n, n, k)]);
            }
            exact_sum_multiply(&sum, token_norms[m]);
            exact_sum_multiply(&sum, row_scale[n]);
            if (tensor_present(bias)) {
                exact_sum_add(&sum, tensor_float(bias, n));
            }
            tensor_set_float(y, m * call->n + n, round_double(y->dtype, exact_sum_value(&sum)));
        }
    }
    return QC_OK;
}

static qc_status plan_tables(const qc_call *call, qc_error *error) {
    const int64_t longest = INT32_MAX / (127 * 127);
    if (call->k > longest) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " could overflow the i32 sum; the limit is %" PRId64, call->k,
                       longest);
    }
    TRY(EXPECT(call, error, "a_table", QC_BIT(QC_I8), LEVELS));
    TRY(EXPECT(call, error, "w_table", QC_BIT(QC_I8), LEVELS));
    TRY(EXPECT(call, error, "a_scale", QC_BIT(QC_F64), 1));
    TRY(EXPECT(call, error, "w_scale", QC_BIT(QC_F64), 1));
    return EXPECT(call, error, "w_int8", QC_BIT(QC_I8), call->n, call->k);
}

/* Fills row m of the outputs from that token's codes. */
static void multiply_token(const qc_call *call, int64_t m, const uint8_t *codes, float norm) {
    const int8_t *a_table = input_data(call, "a_table");
    const int8_t *w_table = input_data(call, "w_table");
    const int8_t *w_int8 = input_data(call, "w_int8");
    const uint8_t *native = input_data(call, "w_native");
    const float *row_scale = input_data(call, "row_scale");
    const qc_tensor *bias = qc_input(call, "bias");
    const qc_tensor *y = qc_output(call, "y");
    int32_t *sums = output_data(call, "acc");
    float table_scale = (float)(*(const double *)input_data(call, "a_scale") *
                                *(const double *)input_data(call, "w_scale"));

    for (int64_t n = 0; n < call->n; n++) {
        int64_t wide_sum = 0;
        for (int64_t k = 0; k < call->k; k++) {
            wide_sum += a_table[codes[k]] * (w_int8 ? w_int8[n * call->k + k]
                                                    : w_table[weight_code(native, call->n, n, k)]);
        }
        /* Only tables that hold -128, which no surrogate does, can make this wrap. */
        int32_t sum = (int32_t)wide_sum;
        if (sums) {
            sums[m * call->n + n] = sum;
        }
        float value = (float)sum * norm * row_scale[n] * table_scale;
        if (tensor_present(bias)) {
            value += tensor_float(bias, n);
        }
        tensor_set_float(y, m * call->n + n, value);
    }
}

static qc_status plan_gemm_int8(qc_call *call, qc_error *error) {
    TRY(plan_packed_operands(call, error));
    DECLARE(call, "acc", QC_I32, call->m, call->n);
    return plan_tables(call, error);
}

static qc_status gemm_int8(const qc_call *call, qc_error *error) {
    const uint8_t *a_packed = input_data(call, "a_packed");
    const float *token_norms = input_data(call, "token_norms");
    uint8_t *codes = calloc(call->k, 1);
    if (!codes) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t k = 0; k < call->k; k++) {
            codes[k] = (uint8_t)byte_stream_get(a_packed, 4, m * call->k + k);
        }
        multiply_token(call, m, codes, token_norms[m]);
    }
    free(codes);
    return QC_OK;
}

static qc_status plan_linear_int8(qc_call *call, qc_error *error) {
    TRY(plan_native(call, SOME, error));
    TRY(plan_product(call, FLOAT_TYPES, error));
    TRY(orbit_plan_quantizer(call, error));
    return plan_tables(call, error);
}

static qc_status linear_int8(const qc_call *call, qc_error *error) {
    return orbit_quantize_tokens(call, multiply_token, error);
}

static qc_status plan_expand_int8(qc_call *call, qc_error *error) {
    TRY(plan_native(call, SOME, error));
    TRY(EXPECT(call, error, "w_table", QC_BIT(QC_I8), LEVELS));
    DECLARE(call, "w_int8", QC_I8, call->n, call->k);
    return QC_OK;
}

static qc_status expand_int8(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *native = input_data(call, "w_native");
    const int8_t *w_table = input_data(call, "w_table");
    int8_t *w_int8 = output_data(call, "w_int8");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            w_int8[n * call->k + k] = w_table[weight_code(native, call->n, n, k)];
        }
    }
    return QC_OK;
}

#define NATIVE_WEIGHTS WEIGHT("w_native"), WEIGHT("row_scale"), OPTIONAL_WEIGHT("bias")
#define INT8_TABLES                                                                                \
    WEIGHT("a_table"), WEIGHT("w_table"), WEIGHT("a_scale"), WEIGHT("w_scale"), OPTIONAL("w_int8")

const operation orbit_gemm_lut_operation = {
    .info = {.name = "gemm_lut",
             .kind = QC_OP_SUM,
             .params = {ORBIT_DTYPE},
             .inputs = {{"a_packed"},
                        {"token_norms"},
                        NATIVE_WEIGHTS,
                        WEIGHT("a_centroids"),
                        WEIGHT("w_centroids")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm_lut,
    .has_usual_dtypes = bias_has_usual_dtype,
    .run = gemm_lut,
};

const operation orbit_gemm_int8_operation = {
    .info = {.name = "gemm_int8",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_DTYPE},
             .inputs = {{"a_packed"}, {"token_norms"}, NATIVE_WEIGHTS, INT8_TABLES},
             .outputs = {OPTIONAL("acc"), {"y"}}},
    .is_product = true,
    .plan = plan_gemm_int8,
    .has_usual_dtypes = bias_has_usual_dtype,
    .run = gemm_int8,
};

const operation orbit_linear_int8_operation = {
    .info = {.name = "linear_int8",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BLOCK, ORBIT_EPS},
             .inputs = {{"x"}, ORBIT_ROTATION, WEIGHT("boundaries"), NATIVE_WEIGHTS, INT8_TABLES},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_linear_int8,
    .check_tables = orbit_check_quantizer,
    .has_usual_dtypes = bias_has_usual_dtype,
    .run = linear_int8,
};

const operation orbit_expand_int8_operation = {
    .info = {.name = "expand_int8",
             .kind = QC_OP_EXACT,
             .inputs = {{"w_native"}, {"w_table"}},
             .outputs = {{"w_int8"}}},
    .plan = plan_expand_int8,
    .run = expand_int8,
};
