/* OrbitQuant's stored weight: its bit stream, its GEMM layout, and decoding it. */
#include "reference/orbit.h"

#include "reference/bit_stream.h"
#include "reference/product.h"

#include <stdlib.h>

static qc_status plan_pack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    TRY(EXPECT(call, error, "codes", QC_BIT(QC_U8), ANY));
    DECLARE(call, "packed", QC_U8, orbit_stream_bytes(call->bits, input_length(call, "codes", 0)));
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_codes_fit(call, "codes", error));
    const uint8_t *codes = input_data(call, "codes");
    uint8_t *packed = output_data(call, "packed");
    int64_t count = input_length(call, "codes", 0);
    clear_output(call, "packed");
    for (int64_t i = 0; i < count; i++) {
        byte_stream_put(packed, call->bits, i, codes[i]);
    }
    return QC_OK;
}

static qc_status expect_stream(const qc_call *call, int64_t count, qc_error *error) {
    return EXPECT(call, error, "packed", QC_BIT(QC_U8), orbit_stream_bytes(call->bits, count));
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    int64_t count = int_param(call, "count");
    if (count < 0 || count > TENSOR_MAX_COUNT) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "count is %" PRId64 "; expected 0 to 2^56", count);
    }
    TRY(expect_stream(call, count, error));
    DECLARE(call, "codes", QC_U8, count);
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *packed = input_data(call, "packed");
    uint8_t *codes = output_data(call, "codes");
    int64_t count = int_param(call, "count");
    for (int64_t i = 0; i < count; i++) {
        codes[i] = (uint8_t)byte_stream_get(packed, call->bits, i);
    }
    return QC_OK;
}

static qc_status plan_to_gemm_layout(qc_call *call, qc_error *error) {
    call->bits = 4;
    TRY(plan_stated_shape(call, "n", "k", error));
    if (call->k % 2 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "k is %" PRId64 "; the GEMM layout needs an even k",
                       call->k);
    }
    TRY(expect_stream(call, call->n * call->k, error));
    DECLARE(call, "native", QC_U8, call->k / 2, call->n);
    return QC_OK;
}

static qc_status to_gemm_layout(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *packed = input_data(call, "packed");
    uint8_t *native = output_data(call, "native");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t j = 0; j < call->k / 2; j++) {
            native[j * call->n + n] = packed[n * (call->k / 2) + j];
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    TRY(expect_stream(call, call->n * call->k, error));
    TRY(EXPECT(call, error, "row_norms", QC_BIT(QC_BF16), call->n));
    return EXPECT(call, error, "centroids", QC_BIT(QC_F32), 1 << call->bits);
}

static void rotated_row(const qc_call *call, int64_t n, float *row) {
    const uint8_t *packed = input_data(call, "packed");
    const float *centroids = input_data(call, "centroids");
    float norm = tensor_float(qc_input(call, "row_norms"), n);
    for (int64_t k = 0; k < call->k; k++) {
        row[k] = norm * centroids[byte_stream_get(packed, call->bits, n * call->k + k)];
    }
}

enum {
    BASIS_ROTATED,
    BASIS_ORIGINAL
};
static const char *const bases[] = {"rotated", "original", NULL};

static bool in_original_basis(const qc_call *call) {
    return strcmp(qc_parameter(call, "basis")->text, bases[BASIS_ORIGINAL]) == 0;
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    int basis;
    TRY(param_choice(call, "basis", bases, &basis, error));
    TRY(plan_stated_shape(call, "n", "k", error));
    TRY(plan_layer(call, error));
    TRY(plan_dtype(call, error));
    if (basis == BASIS_ORIGINAL) {
        if (!tensor_present(qc_input(call, "perm")) || !tensor_present(qc_input(call, "signs"))) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the original basis needs perm and signs");
        }
        TRY(orbit_plan_rotation(call, error));
    }
    DECLARE(call, "weight", call->dtype, call->n, call->k);
    return QC_OK;
}

static qc_status check_dequantize(const qc_call *call, qc_error *error) {
    return in_original_basis(call) ? orbit_check_rotation(call, error) : QC_OK;
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    if (!in_original_basis(call)) {
        return write_weight(call, rotated_row, error);
    }
    const qc_tensor *weight = qc_output(call, "weight");
    float *rotated = allocate_rows(call, 2);
    if (!rotated) {
        return OUT_OF_MEMORY(error);
    }
    float *original = rotated + call->k;
    for (int64_t n = 0; n < call->n; n++) {
        rotated_row(call, n, rotated);
        orbit_unrotate(call, rotated, original);
        store_row(weight, n, original);
    }
    free(rotated);
    return QC_OK;
}

static qc_status plan_gemm_packed(qc_call *call, qc_error *error) {
    TRY(orbit_plan_tokens(call, FLOAT_TYPES, error));
    TRY(EXPECT(call, error, "row_norms", QC_BIT(QC_BF16), SOME));
    call->n = input_length(call, "row_norms", 0);
    TRY(tensor_check_size(&(qc_tensor){.dtype = QC_U8, .rank = 2, .shape = {call->n, call->k}},
                          error));
    TRY(plan_layer(call, error));
    return plan_product(call, FLOAT_TYPES, error);
}

static void rotated_row_in_x_dtype(const qc_call *call, int64_t n, float *row) {
    rotated_row(call, n, row);
    for (int64_t k = 0; k < call->k; k++) {
        row[k] = round_float(call->dtype, row[k]);
    }
}

static qc_status gemm_packed(const qc_call *call, qc_error *error) {
    return exact_product(call, rotated_row_in_x_dtype, BIAS_IN_X_DTYPE, error);
}

static const operation pack_operation = {
    .info = {.name = "pack",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BITS},
             .inputs = {{"codes"}},
             .outputs = {{"packed"}}},
    .plan = plan_pack,
    .run = pack,
};

static const operation unpack_operation = {
    .info = {.name = "unpack",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BITS, REQUIRED_INT("count")},
             .inputs = {{"packed"}},
             .outputs = {{"codes"}}},
    .plan = plan_unpack,
    .run = unpack,
};

static const operation to_gemm_layout_operation = {
    .info = {.name = "to_gemm_layout",
             .kind = QC_OP_EXACT,
             .params = {REQUIRED_INT("n"), REQUIRED_INT("k")},
             .inputs = {{"packed"}},
             .outputs = {{"native"}}},
    .plan = plan_to_gemm_layout,
    .run = to_gemm_layout,
};

static const operation dequantize_operation = {
    .info =
        {.name = "dequantize",
         .kind = QC_OP_EXACT,
         .params = {ORBIT_BITS, REQUIRED_INT("n"), REQUIRED_INT("k"), ORBIT_DTYPE,
                    TEXT_PARAM("basis", "rotated"), ORBIT_BLOCK},
         .inputs = {{"packed"}, {"row_norms"}, {"centroids"}, OPTIONAL("perm"), OPTIONAL("signs")},
         .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .check_tables = check_dequantize,
    .run = dequantize,
};

static const operation gemm_packed_operation = {
    .info = {.name = "gemm_packed",
             .kind = QC_OP_SUM,
             .params = {ORBIT_BITS},
             .inputs = {{"x"},
                        WEIGHT("packed"),
                        WEIGHT("row_norms"),
                        WEIGHT("centroids"),
                        OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm_packed,
    .has_usual_dtypes = bias_has_usual_dtype,
    .run = gemm_packed,
};

const operation *const orbit_operations[MAX_FORMAT_OPERATIONS] = {
    &orbit_rotation_from_seed_operation,
    &orbit_codebook_operation,
    &orbit_int8_surrogate_operation,
    &orbit_rotate_operation,
    &orbit_norm_operation,
    &pack_operation,
    &unpack_operation,
    &to_gemm_layout_operation,
    &orbit_quantize_weight_operation,
    &orbit_quantize_activation_operation,
    &dequantize_operation,
    &orbit_expand_int8_operation,
    &orbit_gemm_lut_operation,
    &orbit_gemm_int8_operation,
    &orbit_linear_int8_operation,
    &gemm_packed_operation,
    &orbit_adaln_quantize_operation,
    &orbit_adaln_dequantize_operation,
    NULL};
