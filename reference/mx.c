/* OCP microscaling, MXFP4 and MXFP8: docs/formats/mx.md. */
#include "reference/mx.h"

#include "reference/fp4_packing.h"
#include "reference/minifloat.h"
#include "reference/product.h"

enum {
    BLOCK = 32,
    LEAST_EXPONENT = -127
};

static const char *const MXFP4_RULES[] = {"floor", "up", "even", NULL};
static const char *const MXFP8_RULES[] = {"floor", "up", NULL};

/* From this significand up, rounding to E2M1's two bits reaches the next power of two. */
#define E2M1_CARRY 1.75f

static bool is_fp4(const qc_call *call) {
    return strcmp(call->format, "mxfp4") == 0;
}

qc_status mx_find_rule(const qc_call *call, bool is_fp4, int *rule, qc_error *error) {
    return param_choice(call, "scale_rule", is_fp4 ? MXFP4_RULES : MXFP8_RULES, rule, error);
}

static qc_status plan_blocks(qc_call *call, qc_error *error) {
    return plan_fixed_groups(call, is_fp4(call) ? 4 : 8, BLOCK, error);
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    int rule;
    TRY(mx_find_rule(call, is_fp4(call), &rule, error));
    TRY(plan_dense_weight(call, error));
    TRY(plan_blocks(call, error));
    if (is_fp4(call)) {
        DECLARE(call, "packed", QC_U8, call->n, call->k / 2);
    } else {
        DECLARE(call, "codes", QC_E4M3, call->n, call->k);
    }
    DECLARE(call, "scales", QC_E8M0, call->n, call->k / BLOCK);
    return QC_OK;
}

static float significand_of(float value) {
    return ldexpf(value, -ilogbf(value));
}

int mx_scale_exponent(float largest, float largest_element, int rule) {
    if (largest == 0) {
        return LEAST_EXPONENT;
    }
    int exponent = ilogbf(largest) - ilogbf(largest_element);
    if ((rule == MX_RULE_UP && significand_of(largest) > significand_of(largest_element)) ||
        (rule == MX_RULE_EVEN && significand_of(largest) >= E2M1_CARRY)) {
        exponent++;
    }
    return exponent < LEAST_EXPONENT ? LEAST_EXPONENT : exponent;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    int rule;
    TRY(mx_find_rule(call, is_fp4(call), &rule, error));
    TRY(require_finite(call, "weight", error));
    bool fp4 = is_fp4(call);
    const char *codes_name = fp4 ? "packed" : "codes";
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *codes = output_data(call, codes_name);
    uint8_t *scales = output_data(call, "scales");
    clear_output(call, codes_name);
    for (int64_t start = 0; start < call->n * call->k; start += BLOCK) {
        int exponent = mx_scale_exponent(largest_magnitude(weight, start, BLOCK),
                                         fp4 ? LARGEST_E2M1 : LARGEST_E4M3, rule);
        scales[start / BLOCK] = encode_e8m0_exponent(exponent);
        for (int64_t i = start; i < start + BLOCK; i++) {
            float scaled = ldexpf(tensor_float(weight, i), -exponent);
            if (fp4) {
                fp4_put(codes, i, encode_e2m1(scaled));
            } else {
                codes[i] = encode_e4m3(scaled);
            }
        }
    }
    return QC_OK;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    if (is_fp4(call)) {
        TRY(plan_fp4_codes(call, error));
    } else {
        TRY(EXPECT(call, error, "codes", QC_BIT(QC_E4M3), SOME, SOME));
        call->n = input_length(call, "codes", 0);
        call->k = input_length(call, "codes", 1);
    }
    TRY(plan_blocks(call, error));
    return EXPECT(call, error, "scales", QC_BIT(QC_E8M0), call->n, call->k / BLOCK);
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    bool fp4 = is_fp4(call);
    const uint8_t *codes = input_data(call, fp4 ? "packed" : "codes");
    const uint8_t *scales = input_data(call, "scales");
    for (int64_t first = 0; first < call->k; first += BLOCK) {
        float scale = decode_e8m0(scales[(n * call->k + first) / BLOCK]);
        for (int64_t k = first; k < first + BLOCK; k++) {
            int64_t i = n * call->k + k;
            row[k] = (fp4 ? decode_e2m1(fp4_get(codes, i)) : decode_e4m3(codes[i])) * scale;
        }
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

/* The two formats' operations differ only in the name of the codes. */
#define MX_OPERATIONS(format, codes)                                                               \
    static const operation format##_quantize = {                                                   \
        .info = {.name = "quantize",                                                               \
                 .kind = QC_OP_EXACT,                                                              \
                 .params = {TEXT_PARAM("scale_rule", "floor")},                                    \
                 .inputs = {{"weight"}},                                                           \
                 .outputs = {{codes}, {"scales"}}},                                                \
        .plan = plan_quantize,                                                                     \
        .run = quantize,                                                                           \
    };                                                                                             \
    static const operation format##_dequantize = {                                                 \
        .info = {.name = "dequantize",                                                             \
                 .kind = QC_OP_EXACT,                                                              \
                 .params = {TEXT_PARAM("dtype", "f32")},                                           \
                 .inputs = {{codes}, {"scales"}},                                                  \
                 .outputs = {{"weight"}}},                                                         \
        .plan = plan_dequantize,                                                                   \
        .run = dequantize,                                                                         \
    };                                                                                             \
    static const operation format##_gemm = {                                                       \
        .info = {.name = "gemm",                                                                   \
                 .kind = QC_OP_SUM,                                                                \
                 .inputs = {{"x"}, WEIGHT(codes), WEIGHT("scales"), OPTIONAL_WEIGHT("bias")},      \
                 .outputs = {{"y"}}},                                                              \
        .is_product = true,                                                                        \
        .plan = plan_gemm,                                                                         \
        .has_usual_dtypes = bias_is_like_x,                                                        \
        .run = gemm,                                                                               \
        .weight_row = dequantize_row,                                                              \
    }

MX_OPERATIONS(mxfp4, "packed");
MX_OPERATIONS(mxfp8, "codes");

const operation *const mxfp4_operations[MAX_FORMAT_OPERATIONS] = {
    &mxfp4_quantize,   &fp4_pack_operation, &fp4_unpack_operation,
    &mxfp4_dequantize, &mxfp4_gemm,         NULL};
const operation *const mxfp8_operations[MAX_FORMAT_OPERATIONS] = {
    &mxfp8_quantize, &mxfp8_dequantize, &mxfp8_gemm, NULL};
