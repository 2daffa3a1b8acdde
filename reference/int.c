/* The integer layouts of compressed-tensors: docs/formats/int.md. Codes and zero points are signed,
 * and a field holds one of them plus 2^(bits-1). */
#include "reference/bit_stream.h"
#include "reference/product.h"

#include <stdlib.h>

enum {
    INT_WIDTHS = QC_BIT(4) | QC_BIT(8)
};

static int32_t half_range(const qc_call *call) {
    return 1 << (call->bits - 1);
}

static int64_t word_count(const qc_call *call, int64_t fields) {
    return ceil_div(fields, 32 / call->bits);
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", INT_WIDTHS, error));
    TRY(plan_dense_weight(call, error));
    TRY(plan_even_groups(call, error));
    DECLARE(call, "q", QC_I8, call->n, call->k);
    DECLARE(call, "scales", call->dtype, call->n, call->k / call->group_size);
    DECLARE(call, "zeros", QC_I8, call->n, call->k / call->group_size);
    return QC_OK;
}

typedef struct scale_and_zero {
    float scale, zero;
} scale_and_zero;

/* Every step is rounded to the weight's type, as PyTorch does on a CPU. */
static scale_and_zero fit_range(const qc_call *call, float low, float high) {
    qc_dtype type = call->dtype;
    float half = (float)half_range(call);
    scale_and_zero fit = {0, 0};
    if (int_param(call, "sym")) {
        fit.scale = round_float(type, fmaxf(-low, high) / (half - 0.5f));
    } else {
        fit.scale = round_float(type, round_float(type, high - low) / (2 * half - 1));
        float zero = round_float(type, -half - round_float(type, low / fit.scale));
        fit.zero = isnan(zero) ? 0 : rintf(clamp(zero, -half, half - 1));
    }
    if (fit.scale == 0) {
        fit.scale = ldexpf(1, 1 - significand_bits(type));
    }
    return fit;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    const qc_tensor *weight = qc_input(call, "weight");
    int8_t *q = output_data(call, "q");
    int8_t *zeros = output_data(call, "zeros");
    float half = (float)half_range(call);

    for (int64_t group = 0; group < call->n * call->k / call->group_size; group++) {
        int64_t start = group * call->group_size;
        int64_t end = start + call->group_size;
        float low = 0;
        float high = 0;
        for (int64_t i = start; i < end; i++) {
            low = fminf(low, tensor_float(weight, i));
            high = fmaxf(high, tensor_float(weight, i));
        }
        scale_and_zero fit = fit_range(call, low, high);
        if (isinf(fit.scale)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "group %" PRId64 " of row %" PRId64
                           " spans %g to %g, which overflows %s",
                           start % call->k / call->group_size, start / call->k, low, high,
                           qc_dtype_name(call->dtype));
        }
        tensor_set_float(qc_output(call, "scales"), group, fit.scale);
        zeros[group] = (int8_t)fit.zero;
        for (int64_t i = start; i < end; i++) {
            float steps = round_float(call->dtype, tensor_float(weight, i) / fit.scale);
            q[i] =
                (int8_t)rintf(clamp(round_float(call->dtype, steps + fit.zero), -half, half - 1));
        }
    }
    return QC_OK;
}

static qc_status plan_pack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", INT_WIDTHS, error));
    TRY(EXPECT(call, error, "q", QC_BIT(QC_I8), SOME, SOME));
    call->n = input_length(call, "q", 0);
    call->k = input_length(call, "q", 1);
    TRY(EXPECT(call, error, "zeros", QC_BIT(QC_I8), call->n, SOME));
    DECLARE(call, "packed", QC_I32, call->n, word_count(call, call->k));
    if (tensor_present(qc_input(call, "zeros"))) {
        DECLARE(call, "packed_zeros", QC_I32, word_count(call, call->n),
                input_length(call, "zeros", 1));
    }
    return QC_OK;
}

static qc_status require_signed_range(const qc_call *call, const char *name, qc_error *error) {
    const qc_tensor *tensor = qc_input(call, name);
    const int8_t *values = tensor->data;
    int32_t half = half_range(call);
    for (int64_t i = 0, count = values ? qc_tensor_count(tensor) : 0; i < count; i++) {
        if (values[i] < -half || values[i] >= half) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s[%" PRId64 ", %" PRId64 "] is %d; %d bits store %d to %d", name,
                           i / tensor->shape[1], i % tensor->shape[1], values[i], call->bits, -half,
                           half - 1);
        }
    }
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_signed_range(call, "q", error));
    TRY(require_signed_range(call, "zeros", error));
    const int8_t *q = input_data(call, "q");
    uint32_t *packed = output_data(call, "packed");
    clear_output(call, "packed");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            word_stream_put(packed + n * word_count(call, call->k), 1, call->bits, k,
                            q[n * call->k + k] + half_range(call));
        }
    }
    const int8_t *zeros = input_data(call, "zeros");
    if (!zeros) {
        return QC_OK;
    }
    uint32_t *packed_zeros = output_data(call, "packed_zeros");
    int64_t groups = input_length(call, "zeros", 1);
    clear_output(call, "packed_zeros");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t group = 0; group < groups; group++) {
            word_stream_put(packed_zeros + group, groups, call->bits, n,
                            zeros[n * groups + group] + half_range(call));
        }
    }
    return QC_OK;
}

static qc_status plan_packed(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", INT_WIDTHS, error));
    call->k = int_param(call, "k");
    if (call->k < 1) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "k is %" PRId64 "; expected 1 or more", call->k);
    }
    TRY(EXPECT(call, error, "packed", QC_BIT(QC_I32), SOME, word_count(call, call->k)));
    call->n = input_length(call, "packed", 0);
    return QC_OK;
}

static int32_t code_at(const qc_call *call, const uint32_t *packed, int64_t n, int64_t k) {
    const uint32_t *row = packed + n * word_count(call, call->k);
    return (int32_t)word_stream_get(row, 1, call->bits, k) - half_range(call);
}

static int32_t zero_at(const qc_call *call, const qc_tensor *packed_zeros, int64_t n,
                       int64_t group) {
    if (!tensor_present(packed_zeros)) {
        return 0;
    }
    const uint32_t *column = (const uint32_t *)packed_zeros->data + group;
    return (int32_t)word_stream_get(column, packed_zeros->shape[1], call->bits, n) -
           half_range(call);
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(plan_packed(call, error));
    TRY(EXPECT(call, error, "packed_zeros", QC_BIT(QC_I32), word_count(call, call->n), SOME));
    DECLARE(call, "q", QC_I8, call->n, call->k);
    if (tensor_present(qc_input(call, "packed_zeros"))) {
        DECLARE(call, "zeros", QC_I8, call->n, input_length(call, "packed_zeros", 1));
    }
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *packed = input_data(call, "packed");
    const qc_tensor *packed_zeros = qc_input(call, "packed_zeros");
    int8_t *q = output_data(call, "q");
    int8_t *zeros = output_data(call, "zeros");
    int64_t groups = tensor_present(packed_zeros) ? packed_zeros->shape[1] : 0;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            q[n * call->k + k] = (int8_t)code_at(call, packed, n, k);
        }
        for (int64_t group = 0; group < groups; group++) {
            zeros[n * groups + group] = (int8_t)zero_at(call, packed_zeros, n, group);
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    TRY(plan_packed(call, error));
    TRY(plan_even_groups(call, error));
    int64_t groups = call->k / call->group_size;
    TRY(EXPECT(call, error, "scales", FLOAT_TYPES, call->n, groups));
    TRY(EXPECT(call, error, "packed_zeros", QC_BIT(QC_I32), word_count(call, call->n), groups));
    return EXPECT(call, error, "g_idx", QC_BIT(QC_I32), call->k);
}

static qc_status count_group_members(const qc_call *call, int64_t *members, qc_error *error) {
    const int32_t *g_idx = input_data(call, "g_idx");
    int64_t groups = call->k / call->group_size;
    for (int64_t k = 0; k < call->k; k++) {
        if (g_idx[k] < 0 || g_idx[k] >= groups) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx[%" PRId64 "] is %d; expected a group from 0 to %" PRId64, k,
                           g_idx[k], groups - 1);
        }
        if (++members[g_idx[k]] > call->group_size) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx puts more than %" PRId64 " inputs in group %d; every group must "
                           "have exactly that many",
                           call->group_size, g_idx[k]);
        }
    }
    return QC_OK;
}

static qc_status check_g_idx(const qc_call *call, qc_error *error) {
    if (!input_data(call, "g_idx")) {
        return QC_OK;
    }
    int64_t *members = calloc((size_t)(call->k / call->group_size), sizeof *members);
    qc_status status = members ? count_group_members(call, members, error) : OUT_OF_MEMORY(error);
    free(members);
    return status;
}

/* W is f32, whatever the type of the scales. */
static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const uint32_t *packed = input_data(call, "packed");
    const qc_tensor *packed_zeros = qc_input(call, "packed_zeros");
    const qc_tensor *scales = qc_input(call, "scales");
    const int32_t *g_idx = input_data(call, "g_idx");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = g_idx ? g_idx[k] : k / call->group_size;
        int32_t steps = code_at(call, packed, n, k) - zero_at(call, packed_zeros, n, group);
        row[k] = tensor_float(scales, n * scales->shape[1] + group) * (float)steps;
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
    return exact_product(call, dequantize_row, BIAS_AS_GIVEN, error);
}

#define BITS INT_PARAM("bits", 4)
#define GROUPS BITS, INT_PARAM("group_size", 128)

static const operation quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .params = {GROUPS, BOOL_PARAM("sym", true)},
             .inputs = {{"weight"}},
             .outputs = {{"q"}, {"scales"}, {"zeros"}}},
    .plan = plan_quantize,
    .run = quantize,
};

static const operation pack_operation = {
    .info = {.name = "pack",
             .kind = QC_OP_EXACT,
             .params = {BITS},
             .inputs = {{"q"}, OPTIONAL("zeros")},
             .outputs = {{"packed"}, {"packed_zeros"}}},
    .plan = plan_pack,
    .run = pack,
};

static const operation unpack_operation = {
    .info = {.name = "unpack",
             .kind = QC_OP_EXACT,
             .params = {BITS, REQUIRED_INT("k")},
             .inputs = {{"packed"}, OPTIONAL("packed_zeros")},
             .outputs = {{"q"}, {"zeros"}}},
    .plan = plan_unpack,
    .run = unpack,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {GROUPS, REQUIRED_INT("k"), TEXT_PARAM("dtype", "f32")},
             .inputs = {{"packed"}, {"scales"}, OPTIONAL("packed_zeros"), OPTIONAL("g_idx")},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .check_tables = check_g_idx,
    .has_usual_dtypes = scales_and_bias_have_usual_dtype,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {GROUPS, REQUIRED_INT("k")},
             .inputs = {{"x"},
                        WEIGHT("packed"),
                        WEIGHT("scales"),
                        OPTIONAL_WEIGHT("packed_zeros"),
                        OPTIONAL_WEIGHT("g_idx"),
                        OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .check_tables = check_g_idx,
    .has_usual_dtypes = scales_and_bias_have_usual_dtype,
    .run = gemm,
    .weight_row = dequantize_row,
};

const operation *const int_operations[MAX_FORMAT_OPERATIONS] = {
    &quantize_operation,   &pack_operation, &unpack_operation,
    &dequantize_operation, &gemm_operation, NULL};
