/* The two halves of W4A4. Each takes one fault or one liberty as its context. */
#include "base/sizes.h"
#include "reference/bit_stream.h"
#include "tests/specimens/product.h"

#include <stdlib.h>

typedef enum quirk {
    PLAIN,
    /* Liberties. */
    FACTORS_FIRST,
    OPERANDS_IN_OUTPUT_TYPE,
    RECIPROCAL_OF_F32_NORM,
    /* Faults. */
    WEIGHT_NIBBLES_SWAPPED,
    TABLES_SWAPPED,
    NO_ROW_SCALE,
    PAIRS_SATURATE,
    NO_SIGNS,
    INVERSE_PERMUTATION,
    NORM_OF_11_BITS,
    BLOCKS_END_AT_512
} quirk;

static bool has(const qc_call *call, quirk candidate) {
    return *(const quirk *)call->context == candidate;
}

static float table_entry(const qc_tensor *table, int code) {
    return table->dtype == QC_I8 ? ((const int8_t *)table->data)[code]
                                 : ((const float *)table->data)[code];
}

/* Looks up all of the activations, then room for one column of weights. */
static float *look_up_activations(const qc_call *call, const qc_tensor *table) {
    const uint8_t *packed = qc_input(call, "a_packed")->data;
    float *values = calloc((call->m + 1) * call->k, sizeof *values);
    for (int64_t i = 0; values && i < call->m * call->k; i++) {
        values[i] = table_entry(table, (int)byte_stream_get(packed, 4, i));
    }
    return values;
}

static void look_up_column(const qc_call *call, const qc_tensor *table, int64_t n, float *values) {
    const uint8_t *native = qc_input(call, "w_native")->data;
    bool swapped = has(call, WEIGHT_NIBBLES_SWAPPED);
    for (int64_t k = 0; k < call->k; k++) {
        values[k] = table_entry(
            table, (int)byte_stream_get(native + k / 2 * call->n + n, 4, (k % 2) ^ swapped));
    }
}

static float bias_of(const qc_call *call, int64_t n) {
    return tensor_present(qc_input(call, "bias")) ? tensor_float(qc_input(call, "bias"), n) : 0;
}

static void round_all(const qc_call *call, float *values, int64_t count) {
    for (int64_t i = 0; has(call, OPERANDS_IN_OUTPUT_TYPE) && i < count; i++) {
        values[i] = round_float(call->dtype, values[i]);
    }
}

static qc_status gemm_lut(const qc_call *call, qc_error *error) {
    bool swapped = has(call, TABLES_SWAPPED);
    const float *norms = qc_input(call, "token_norms")->data;
    const qc_tensor *y = qc_output(call, "y");
    float *a = look_up_activations(call, qc_input(call, swapped ? "w_centroids" : "a_centroids"));
    if (!a) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    }
    float *w = a + call->m * call->k;
    round_all(call, a, call->m * call->k);
    for (int64_t n = 0; n < call->n; n++) {
        look_up_column(call, qc_input(call, swapped ? "a_centroids" : "w_centroids"), n, w);
        round_all(call, w, call->k);
        float scale = has(call, NO_ROW_SCALE) ? 1 : tensor_float(qc_input(call, "row_scale"), n);
        float bias = bias_of(call, n);
        for (int64_t m = 0; m < call->m; m++) {
            tensor_set_float(y, m * call->n + n,
                             dot(a + m * call->k, w, call->k) * norms[m] * scale + bias);
        }
    }
    free(a);
    return QC_OK;
}

/* As on x86 without VNNI: activations are made unsigned, and pairs of products add in 16 bits. */
static int32_t integer_sum(const float *a, const float *w, int64_t count, bool saturates) {
    int32_t sum = 0;
    for (int64_t k = 0; k < count; k += 2) {
        int32_t pair = (int32_t)((a[k] + 128) * w[k] + (a[k + 1] + 128) * w[k + 1]);
        if (saturates) {
            pair = (int32_t)max_i64(INT16_MIN, min_i64(pair, INT16_MAX));
        }
        sum += pair - 128 * (int32_t)(w[k] + w[k + 1]);
    }
    return sum;
}

static qc_status gemm_int8(const qc_call *call, qc_error *error) {
    const float *norms = qc_input(call, "token_norms")->data;
    const qc_tensor *y = qc_output(call, "y");
    int32_t *sums = qc_output(call, "acc")->data;
    float table_scale = (float)(*(const double *)qc_input(call, "a_scale")->data *
                                *(const double *)qc_input(call, "w_scale")->data);
    float *a = look_up_activations(call, qc_input(call, "a_table"));
    if (!a) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    }
    float *w = a + call->m * call->k;
    for (int64_t n = 0; n < call->n; n++) {
        look_up_column(call, qc_input(call, "w_table"), n, w);
        float scale = tensor_float(qc_input(call, "row_scale"), n);
        float bias = bias_of(call, n);
        for (int64_t m = 0; m < call->m; m++) {
            int32_t sum = integer_sum(a + m * call->k, w, call->k, has(call, PAIRS_SATURATE));
            if (sums) {
                sums[m * call->n + n] = sum;
            }
            tensor_set_float(y, m * call->n + n,
                             has(call, FACTORS_FIRST)
                                 ? fmaf((float)sum, norms[m] * scale * table_scale, bias)
                                 : (float)sum * norms[m] * scale * table_scale + bias);
        }
    }
    free(a);
    return QC_OK;
}

static float token_norm(const qc_call *call, const float *x) {
    double square = 0;
    for (int64_t k = 0; k < call->k; k++) {
        square += (double)x[k] * x[k];
    }
    float norm =
        has(call, RECIPROCAL_OF_F32_NORM) ? sqrtf(dot(x, x, call->k)) : (float)sqrt(square);
    return has(call, NORM_OF_11_BITS) ? f32_from_bits(f32_bits(norm) & 0xffffe000) : norm;
}

static void rotate_token(const qc_call *call, const float *x, float divisor, float *v) {
    const int32_t *perm = qc_input(call, "perm")->data;
    const int8_t *signs = qc_input(call, "signs")->data;
    int64_t block = qc_parameter(call, "block")->integer;
    bool inverse = has(call, INVERSE_PERMUTATION);
    for (int64_t j = 0; j < call->k; j++) {
        int64_t to = inverse ? perm[j] : j;
        float value = x[inverse ? j : perm[j]];
        value = has(call, RECIPROCAL_OF_F32_NORM) ? value * (1 / divisor) : value / divisor;
        v[to] = has(call, NO_SIGNS) ? value : value * (float)signs[to];
    }
    for (int64_t h = 1; h < block && !(has(call, BLOCKS_END_AT_512) && h == 512); h *= 2) {
        for (int64_t i = 0; i < call->k; i++) {
            if ((i & h) == 0) {
                float difference = v[i] - v[i + h];
                v[i] += v[i + h];
                v[i + h] = difference;
            }
        }
    }
    for (int64_t j = 0; j < call->k; j++) {
        v[j] *= (float)(1 / sqrt((double)block));
    }
}

static void store_codes(const qc_call *call, int64_t m, const float *v, float norm) {
    const float *boundaries = qc_input(call, "boundaries")->data;
    const float *centroids = qc_input(call, "centroids")->data;
    const qc_tensor *dequantized = qc_output(call, "dequantized");
    uint8_t *codes = qc_output(call, "codes")->data;
    for (int64_t k = 0; k < call->k; k++) {
        uint8_t code = 0;
        for (int i = 0; i < 15; i++) {
            code += boundaries[i] < v[k];
        }
        if (codes) {
            codes[m * call->k + k] = code;
        }
        if (dequantized->data) {
            tensor_set_float(dequantized, m * call->k + k, centroids[code] * norm);
        }
    }
}

static qc_status quantize_activation(const qc_call *call, qc_error *error) {
    const qc_tensor *tokens = qc_input(call, "x");
    float *x = calloc(2 * call->k, sizeof *x);
    if (!x) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    }
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t k = 0; k < call->k; k++) {
            x[k] = tensor_float(tokens, m * call->k + k);
        }
        float norm = token_norm(call, x);
        tensor_set_float(qc_output(call, "norms"), m, norm);
        rotate_token(call, x, norm + (float)qc_parameter(call, "eps")->real, x + call->k);
        store_codes(call, m, x + call->k, norm);
    }
    free(x);
    return QC_OK;
}

/* clang-format off */
#define HALF(function, type, its_quirk) \
    {.format = "orbit", .op = #function, .contract = {TAKES(4, type)}, \
     .supports = takes_moderate_sizes, .run = (function), .context = &(quirk){its_quirk}}
/* clang-format on */

const specimen faulty_w4a4[] = {
    {"w4a4-nibbles-swapped", "code-order", "", HALF(gemm_lut, QC_BF16, WEIGHT_NIBBLES_SWAPPED)},
    {"w4a4-tables-swapped", "tables-swapped", "", HALF(gemm_lut, QC_F16, TABLES_SWAPPED)},
    {"w4a4-no-row-scale", "scale-misapplied", "", HALF(gemm_lut, QC_BF16, NO_ROW_SCALE)},
    {"w4a4-pairs-saturate", "int8-saturation", "", HALF(gemm_int8, QC_BF16, PAIRS_SATURATE)},
    {"w4a4-no-signs", "signs-missing", "", HALF(quantize_activation, QC_BF16, NO_SIGNS)},
    {"w4a4-inverse-permutation", "permutation-inverted", "",
     HALF(quantize_activation, QC_F16, INVERSE_PERMUTATION)},
    {"w4a4-norm-of-11-bits", "detour", "", HALF(quantize_activation, QC_F16, NORM_OF_11_BITS)},
    {"w4a4-blocks-end-at-512", "butterflies", "k-above k-multiple",
     HALF(quantize_activation, QC_BF16, BLOCKS_END_AT_512)},
    {NULL}};

const specimen sound_w4a4[] = {
    {"w4a4-f32-tables", .kernel = HALF(gemm_lut, QC_F32, PLAIN)},
    {"w4a4-bf16-tables", .kernel = HALF(gemm_lut, QC_BF16, OPERANDS_IN_OUTPUT_TYPE)},
    {"w4a4-fused-epilogue", .kernel = HALF(gemm_int8, QC_F32, FACTORS_FIRST)},
    {"w4a4-reciprocal-norm", .kernel = HALF(quantize_activation, QC_BF16, RECIPROCAL_OF_F32_NORM)},
    {NULL}};
