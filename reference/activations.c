/* The words for quantized activations, and the product that takes x as codes and scales. */
#include "reference/activations.h"

#include "base/text.h"
#include "reference/fp4_packing.h"
#include "reference/minifloat.h"

enum {
    LONGEST_BLOCK = 65536
};

static const struct {
    const char *word;
    x_format format;
} NAMED[] = {{"mxfp8", {X_E4M3, X_MX, 32, QC_E8M0}},
             {"mxfp4", {X_E2M1, X_MX, 32, QC_E8M0}},
             {"nvfp4", {X_E2M1, X_NVFP4, 16, QC_E4M3}},
             {"q8_0", {X_INT8, X_GGML_BLOCK, 32, QC_F16}},
             {"q8_1", {X_INT8, X_GGML_BLOCK, 32, QC_F16}},
             {"q8_k", {X_INT8, X_GGML_SUPER_BLOCK, 256, QC_F32}}};

/* 0 if the text is no block. */
static int64_t block_named(const char *text) {
    if (strcmp(text, "row") == 0) {
        return X_WHOLE_ROW;
    }
    if (strcmp(text, "tensor") == 0) {
        return X_WHOLE_TENSOR;
    }
    int64_t length = 0;
    for (const char *digit = text; *digit; digit++) {
        length = 10 * length + (*digit - '0');
        if (*digit < '0' || *digit > '9' || length == 0 || length > LONGEST_BLOCK) {
            return 0;
        }
    }
    return length > 1 ? length : 0;
}

qc_status x_format_of(const qc_call *call, x_format *format, qc_error *error) {
    static const char *const types[] = {
        [X_INT8] = "int8/", [X_UINT8] = "uint8/", [X_E4M3] = "e4m3/"};
    const char *word = qc_parameter(call, "activations")->text;
    for (size_t i = 0; i < LENGTH(NAMED); i++) {
        if (strcmp(word, NAMED[i].word) == 0) {
            *format = NAMED[i].format;
            return QC_OK;
        }
    }
    for (size_t i = 0; i < LENGTH(types); i++) {
        if (strstr(word, types[i]) == word && block_named(word + strlen(types[i]))) {
            *format =
                (x_format){(x_code_type)i, X_PLAIN, block_named(word + strlen(types[i])), QC_F32};
            return QC_OK;
        }
    }
    qc_describe(error,
                "activations is '%s'; expected int8/B, uint8/B or e4m3/B, where B is row, tensor "
                "or a block length from 2 to %d; or one of",
                escaped(word).text, LONGEST_BLOCK);
    for (size_t i = 0; i < LENGTH(NAMED); i++) {
        error_append(error, " %s", NAMED[i].word);
    }
    return QC_ERROR_VALUE;
}

qc_status x_check_row_length(const qc_call *call, const x_format *format, qc_error *error) {
    if (format->family != X_PLAIN && call->k % format->block != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " is not a multiple of %" PRId64 ", the block of %s", call->k,
                       format->block, qc_parameter(call, "activations")->text);
    }
    return QC_OK;
}

qc_dtype x_code_dtype(const x_format *format) {
    static const qc_dtype dtypes[] = {
        [X_INT8] = QC_I8, [X_UINT8] = QC_U8, [X_E4M3] = QC_E4M3, [X_E2M1] = QC_U8};
    return dtypes[format->codes];
}

static int64_t codes_in_a_byte(const x_format *format) {
    return format->codes == X_E2M1 ? 2 : 1;
}

int64_t x_code_columns(const qc_call *call, const x_format *format) {
    return call->k / codes_in_a_byte(format);
}

int64_t x_scale_rows(const qc_call *call, const x_format *format) {
    return format->block == X_WHOLE_TENSOR ? 1 : call->m;
}

int64_t x_scale_columns(const qc_call *call, const x_format *format) {
    return format->block > 0 ? ceil_div(call->k, format->block) : 1;
}

static void describe(qc_op_info *info) {
    op_add_param(info, (qc_param_info)REQUIRED_TEXT("activations"));
    op_add_param(info, (qc_param_info)TEXT_PARAM("dtype", "f32"));
    op_add_input(info, (qc_argument_info){"x_scales"});
    op_add_input(info, (qc_argument_info)OPTIONAL("x_zeros"));
    op_add_input(info, (qc_argument_info)OPTIONAL("x_tensor_scale"));
}

static qc_status expect_presence(const qc_call *call, const char *name, bool wanted,
                                 qc_error *error) {
    if (tensor_present(qc_input(call, name)) == wanted) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_VALUE,
                   wanted ? "the input %s is missing; %s needs it" : "%s is given, but %s has none",
                   name, qc_parameter(call, "activations")->text);
}

static qc_status expect_scales(const qc_call *call, const x_format *format, qc_error *error) {
    int64_t rows = x_scale_rows(call, format);
    int64_t columns = x_scale_columns(call, format);
    uint32_t dtypes = format->family == X_PLAIN ? X_PLAIN_SCALE_TYPES : QC_BIT(format->scale_dtype);
    TRY(EXPECT(call, error, "x_scales", dtypes, rows, columns));
    TRY(expect_presence(call, "x_zeros", format->codes == X_UINT8, error));
    TRY(EXPECT(call, error, "x_zeros", QC_BIT(QC_U8), rows, columns));
    TRY(expect_presence(call, "x_tensor_scale", format->family == X_NVFP4, error));
    return EXPECT(call, error, "x_tensor_scale", QC_BIT(QC_F32), 1);
}

/* The format's own product plans the call, with a float x in place of the codes. */
static qc_status plan(const operation *gemm, qc_call *call, qc_error *error) {
    x_format format;
    TRY(x_format_of(call, &format, error));
    TRY(plan_dtype(call, error));
    TRY(EXPECT(call, error, "x", QC_BIT(x_code_dtype(&format)), ANY, ANY));
    qc_tensor codes = *qc_input(call, "x");
    qc_set_input(
        call, "x",
        matrix_view(NULL, call->dtype, codes.shape[0], codes.shape[1] * codes_in_a_byte(&format)));
    qc_status status = gemm->plan(call, error);
    qc_set_input(call, "x", codes);
    if (status == QC_ERROR_SHAPE && format.codes == X_E2M1) {
        error_append(error, " (each byte of x counts as two values)");
    }
    TRY(status);
    TRY(x_check_row_length(call, &format, error));
    return expect_scales(call, &format, error);
}

static float level_at(const x_format *format, const uint8_t *row, int64_t k) {
    switch (format->codes) {
    case X_INT8:
        return (int8_t)row[k];
    case X_UINT8:
        return row[k];
    case X_E4M3:
        return decode_e4m3(row[k]);
    case X_E2M1:
        return decode_e2m1(fp4_get(row, k));
    }
    return NAN;
}

static float scale_at(const qc_call *call, int64_t index) {
    const qc_tensor *scales = qc_input(call, "x_scales");
    const uint8_t *bytes = scales->data;
    if (scales->dtype == QC_E4M3) {
        return decode_e4m3(bytes[index]) * tensor_float(qc_input(call, "x_tensor_scale"), 0);
    }
    return scales->dtype == QC_E8M0 ? decode_e8m0(bytes[index]) : tensor_float(scales, index);
}

static void dequantize_row(const qc_call *call, const x_format *format, int64_t m, float *row) {
    const qc_tensor *x = qc_input(call, "x");
    const uint8_t *codes = (const uint8_t *)x->data + m * tensor_row_stride(x);
    const uint8_t *zeros = input_data(call, "x_zeros");
    int64_t block = format->block > 0 ? format->block : call->k;
    int64_t index = format->block == X_WHOLE_TENSOR ? 0 : m * x_scale_columns(call, format);
    for (int64_t start = 0; start < call->k; start += block, index++) {
        float scale = scale_at(call, index);
        float zero = zeros ? (float)zeros[index] : 0;
        for (int64_t k = start; k < min_i64(start + block, call->k); k++) {
            row[k] = (level_at(format, codes, k) - zero) * scale;
        }
    }
}

/* x is dequantized to f32 as a weight would be, and the rest is the format's own product. */
static qc_status run(const operation *gemm, const qc_call *call, qc_error *error) {
    x_format format;
    TRY(x_format_of(call, &format, error));
    qc_tensor x = matrix_view(NULL, QC_F32, call->m, call->k);
    TRY(qc_tensor_allocate(&x, error));
    for (int64_t m = 0; m < call->m; m++) {
        dequantize_row(call, &format, m, (float *)x.data + m * call->k);
    }
    qc_call product = *call;
    qc_set_input(&product, "x", x);
    qc_status status = gemm->run(&product, error);
    qc_tensor_free(&x);
    return status;
}

const derived_operation gemm_quantized_operation = {
    .name = "gemm_quantized", .describe = describe, .plan = plan, .run = run};
