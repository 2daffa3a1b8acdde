/* The codes and scales of a quantized x. The CUDA module links this file too, so it calls nothing
 * outside formats/. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"

enum {
    E2M1_SIGN = 8
};

/* The scheme's element must be a float that reaches `magnitude`. Ties go to the even code. */
static uint8_t nearest_magnitude_code(const activation_scheme *scheme, float magnitude) {
    if (scheme->element == ELEMENT_E4M3) {
        return f32_to_e4m3(magnitude);
    }
    /* Up to 2 the levels are half a unit apart, and each later binade has two. */
    int exponent = ilogbf(fmaxf(magnitude, 1));
    return (uint8_t)(2 * exponent + (int)rintf(ldexpf(magnitude, 1 - exponent)));
}

uint8_t activation_nearest_code(const activation_scheme *scheme, float value, tie_rule ties) {
    float largest = activation_largest_level(scheme);
    float held = fminf(fmaxf(value, activation_least_level(scheme)), largest);
    if (!activation_is_float(scheme)) {
        return (uint8_t)(int)(ties == TIES_AWAY ? roundf(held) : rintf(held));
    }
    float magnitude = fabsf(held);
    uint8_t code = nearest_magnitude_code(scheme, magnitude);
    if (ties == TIES_AWAY && magnitude < largest &&
        activation_level(scheme, code) + activation_level(scheme, code + 1) == 2 * magnitude) {
        code++;
    }
    uint8_t sign = scheme->element == ELEMENT_E4M3 ? E4M3_SIGN : E2M1_SIGN;
    return signbit(value) ? code | sign : code;
}

quantized_x quantized_x_lay_out(const activation_scheme *scheme, int64_t m, int64_t k) {
    static const qc_dtype code_dtypes[] = {[ELEMENT_INT8] = QC_I8,
                                           [ELEMENT_UINT8] = QC_U8,
                                           [ELEMENT_E4M3] = QC_E4M3,
                                           [ELEMENT_E2M1] = QC_U8};
    int64_t rows = scheme->extent == EXTENT_TENSOR ? 1 : m;
    int64_t blocks = activation_row_blocks(scheme, k);
    quantized_x x = {.scheme = *scheme, .m = m, .k = k};
    x.codes = matrix_view(NULL, code_dtypes[scheme->element], m,
                          scheme->element == ELEMENT_E2M1 ? k / 2 : k);
    x.scales = matrix_view(NULL, scheme->scale_dtype, rows, blocks);
    if (activation_has_zeros(scheme)) {
        x.zeros = matrix_view(NULL, QC_U8, rows, blocks);
    }
    if (scheme->has_tensor_scale) {
        x.tensor_scale = vector_view(NULL, QC_F32, 1);
    }
    return x;
}

qc_status quantized_x_of(const qc_call *call, quantized_x *x, qc_error *error) {
    *x = (quantized_x){.m = call->m,
                       .k = call->k,
                       .codes = *qc_input(call, "x"),
                       .scales = *qc_input(call, "x_scales"),
                       .zeros = *qc_input(call, "x_zeros"),
                       .tensor_scale = *qc_input(call, "x_tensor_scale")};
    TRY(activation_scheme_parse(qc_parameter(call, "activations")->text, &x->scheme, error));
    x->scheme.scale_dtype = x->scales.dtype;
    return QC_OK;
}

float quantized_x_scale(const quantized_x *x, int64_t m, int64_t column) {
    int64_t index = activation_scale_index(&x->scheme, x->k, m, column);
    float scale = 0;
    if (is_float8_dtype(x->scales.dtype)) {
        uint8_t byte = ((const uint8_t *)x->scales.data)[index];
        scale = x->scales.dtype == QC_E4M3 ? e4m3_to_f32(byte) : e8m0_to_f32(byte);
    } else {
        scale = tensor_float(&x->scales, index);
    }
    return tensor_present(&x->tensor_scale) ? scale * tensor_float(&x->tensor_scale, 0) : scale;
}

static uint8_t *code_row(const quantized_x *x, int64_t m) {
    return (uint8_t *)x->codes.data + m * tensor_row_stride(&x->codes);
}

void quantized_x_read_row(const quantized_x *x, int64_t m, float *row) {
    const activation_scheme *scheme = &x->scheme;
    const uint8_t *codes = code_row(x, m);
    const uint8_t *zeros = x->zeros.data;
    int64_t block = activation_block_length(scheme, x->k);
    for (int64_t start = 0; start < x->k; start += block) {
        float scale = quantized_x_scale(x, m, start);
        float zero = zeros ? (float)zeros[activation_scale_index(scheme, x->k, m, start)] : 0;
        for (int64_t k = start; k < min_i64(start + block, x->k); k++) {
            row[k] =
                (activation_level(scheme, activation_code_at(scheme, codes, k)) - zero) * scale;
        }
    }
}

void quantized_x_set_code(const quantized_x *x, int64_t m, int64_t column, uint8_t code) {
    uint8_t *row = code_row(x, m);
    if (x->scheme.element != ELEMENT_E2M1) {
        row[column] = code;
        return;
    }
    int shift = (int)(column % 2) * NIBBLE_BITS;
    row[column / 2] = (uint8_t)((row[column / 2] & ~((TABLE_LEVELS - 1) << shift)) | code << shift);
}

void quantized_x_set_scale(const quantized_x *x, int64_t index, float scale) {
    uint8_t *bytes = x->scales.data;
    if (x->scales.dtype == QC_E4M3) {
        bytes[index] = f32_to_e4m3(scale);
    } else if (x->scales.dtype == QC_E8M0) {
        bytes[index] = isnan(scale) ? E8M0_NAN : (uint8_t)(ilogbf(scale) + E8M0_BIAS);
    } else {
        tensor_set_float(&x->scales, index, scale);
    }
}
