/* The quantizers of x: docs/activations.md. Every step is rounded to f32 on its own. */
#include "reference/activations.h"
#include "reference/fp4_packing.h"
#include "reference/minifloat.h"
#include "reference/mx.h"

#define LEAST_E4M3 0x1p-9f
#define LEAST_E8M0 0x1p-127f

static const char *const TIE_RULES[] = {"even", "away", NULL};

typedef struct x_quantizer {
    const qc_call *call;
    x_format format; /* its `scale_dtype` is the call's */
    float divisor;
    bool ties_away;
    int scale_rule;     /* of MX */
    float tensor_scale; /* of NVFP4 */
} x_quantizer;

static float usual_divisor(const x_format *format) {
    static const float largest[] = {[X_INT8] = INT8_MAX,
                                    [X_UINT8] = UINT8_MAX,
                                    [X_E4M3] = LARGEST_E4M3,
                                    [X_E2M1] = LARGEST_E2M1};
    return largest[format->codes];
}

static bool is_blank(const qc_call *call, const char *name) {
    return qc_parameter(call, name)->text[0] == '\0';
}

/* The word chooses each parameter that the caller left blank, and kernels see the choice. */
static void fill_defaults(qc_call *call, const x_format *format) {
    if (qc_parameter(call, "divisor")->real == 0) {
        qc_set_real(call, "divisor", usual_divisor(format));
    }
    if (is_blank(call, "ties")) {
        qc_set_text(call, "ties", format->family == X_GGML_BLOCK ? "away" : "even");
    }
    if (is_blank(call, "x_scale_dtype")) {
        qc_set_text(call, "x_scale_dtype", qc_dtype_name(format->scale_dtype));
    }
}

static qc_status read_params(const qc_call *call, x_quantizer *q, qc_error *error) {
    *q = (x_quantizer){.call = call, .divisor = (float)qc_parameter(call, "divisor")->real};
    TRY(x_format_of(call, &q->format, error));
    const char *word = qc_parameter(call, "activations")->text;
    bool is_plain = q->format.family == X_PLAIN;
    int ties = 0;
    TRY(param_choice(call, "ties", TIE_RULES, &ties, error));
    q->ties_away = ties == 1;
    TRY(mx_find_rule(call, q->format.codes == X_E2M1, &q->scale_rule, error));
    if (q->scale_rule != MX_RULE_FLOOR && q->format.family != X_MX) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no scale_rule; only mxfp8 and mxfp4 do",
                       word);
    }
    float usual = usual_divisor(&q->format);
    if (is_plain ? !(q->divisor >= 1 && q->divisor <= usual + 1) : q->divisor != usual) {
        return QC_FAIL(error, QC_ERROR_VALUE, "divisor is %g; with %s, expected %s%g",
                       (double)q->divisor, word, is_plain ? "1 to " : "",
                       (double)(is_plain ? usual + 1 : usual));
    }
    qc_dtype dtype = qc_dtype_from_name(qc_parameter(call, "x_scale_dtype")->text);
    if (is_plain ? !(X_PLAIN_SCALE_TYPES & QC_BIT(dtype)) : dtype != q->format.scale_dtype) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "with %s, x_scale_dtype must be %s", word,
                       is_plain ? "f32, f16, bf16 or e8m0" : qc_dtype_name(q->format.scale_dtype));
    }
    q->format.scale_dtype = dtype;
    return QC_OK;
}

static bool is_given(const qc_call *call, const char *name) {
    return tensor_present(qc_input(call, name));
}

static qc_status expect_given_scales(const qc_call *call, const x_format *format, qc_error *error) {
    bool has_scale = is_given(call, "x_scales");
    if ((has_scale && format->block != X_WHOLE_TENSOR) ||
        (is_given(call, "x_tensor_scale") && format->family != X_NVFP4) ||
        is_given(call, "x_zeros") != (has_scale && format->codes == X_UINT8)) {
        return QC_FAIL(
            error, QC_ERROR_VALUE,
            "a static quantizer takes x_scales for int8/tensor and e4m3/tensor, x_scales "
            "and x_zeros for uint8/tensor, or x_tensor_scale for nvfp4");
    }
    TRY(EXPECT(call, error, "x_scales", QC_BIT(QC_F32), 1, 1));
    TRY(EXPECT(call, error, "x_zeros", QC_BIT(QC_U8), 1, 1));
    return EXPECT(call, error, "x_tensor_scale", QC_BIT(QC_F32), 1);
}

static qc_status plan(qc_call *call, qc_error *error) {
    x_quantizer q;
    TRY(x_format_of(call, &q.format, error));
    fill_defaults(call, &q.format);
    TRY(read_params(call, &q, error));
    const x_format *format = &q.format;
    TRY(EXPECT(call, error, "x", FLOAT_TYPES, ANY, SOME));
    call->m = input_length(call, "x", 0);
    call->k = input_length(call, "x", 1);
    call->dtype = qc_input(call, "x")->dtype;
    TRY(x_check_row_length(call, format, error));
    TRY(expect_given_scales(call, format, error));

    DECLARE(call, "x_codes", x_code_dtype(format), call->m, x_code_columns(call, format));
    if (is_given(call, "x_scales")) {
        return QC_OK;
    }
    int64_t rows = x_scale_rows(call, format);
    DECLARE(call, "x_scales", format->scale_dtype, rows, x_scale_columns(call, format));
    if (format->codes == X_UINT8) {
        DECLARE(call, "x_zeros", QC_U8, rows, x_scale_columns(call, format));
    }
    if (format->family == X_NVFP4 && !is_given(call, "x_tensor_scale")) {
        DECLARE(call, "x_tensor_scale", QC_F32, 1);
    }
    return QC_OK;
}

static float round_whole(const x_quantizer *q, float value) {
    return q->ties_away ? roundf(value) : rintf(value);
}

static uint8_t encode_float(const x_quantizer *q, float value) {
    uint8_t (*encode)(float) = q->format.codes == X_E4M3 ? encode_e4m3 : encode_e2m1;
    float (*decode)(uint8_t) = q->format.codes == X_E4M3 ? decode_e4m3 : decode_e2m1;
    uint8_t nearest = encode(value);
    uint8_t farther = encode(nextafterf(value, copysignf(INFINITY, value)));
    bool is_tie = decode(nearest) + decode(farther) == 2 * value;
    return q->ties_away && is_tie ? farther : nearest;
}

/* `steps` is x over its scale. */
static void put_code(const x_quantizer *q, uint8_t *codes, int64_t index, float steps, float zero) {
    switch (q->format.codes) {
    case X_INT8:
        codes[index] = (uint8_t)(int)clamp(round_whole(q, steps), INT8_MIN, INT8_MAX);
        break;
    case X_UINT8:
        codes[index] = (uint8_t)clamp(round_whole(q, steps) + zero, 0, UINT8_MAX);
        break;
    case X_E4M3:
        codes[index] = encode_float(q, steps);
        break;
    case X_E2M1:
        fp4_put(codes, index, encode_float(q, steps));
        break;
    }
}

typedef struct block_range {
    float low, high; /* widened to include 0 */
    float peak;      /* the first value of the largest magnitude */
} block_range;

static block_range range_of(const qc_tensor *x, int64_t start, int64_t count) {
    block_range range = {0};
    for (int64_t i = start; i < start + count; i++) {
        float value = tensor_float(x, i);
        range.low = value < range.low ? value : range.low;
        range.high = value > range.high ? value : range.high;
        range.peak = fabsf(value) > fabsf(range.peak) ? value : range.peak;
    }
    return range;
}

/* A value is multiplied by `factor`, and then divided by `step`. Where that cannot be done, because
 * the block is too small for its scale, it counts as +0. */
typedef struct x_scaling {
    float stored, factor, step, zero;
} x_scaling;

static float power_of_two_above(float value) {
    if (value <= LEAST_E8M0) {
        return LEAST_E8M0;
    }
    float below = ldexpf(1, ilogbf(value));
    return below == value ? value : 2 * below;
}

static x_scaling plain_scale(const x_quantizer *q, block_range range) {
    bool has_zero = q->format.codes == X_UINT8;
    float scale = (has_zero ? range.high - range.low : fabsf(range.peak)) / q->divisor;
    qc_dtype dtype = q->format.scale_dtype;
    scale = dtype == QC_E8M0 ? power_of_two_above(scale) : round_float(dtype, scale);
    float zero = has_zero && scale != 0 ? round_whole(q, -range.low / scale) : 0;
    return (x_scaling){scale, 1, scale, fminf(zero, UINT8_MAX)};
}

static x_scaling find_scale(const x_quantizer *q, block_range range) {
    float largest = fabsf(range.peak);
    switch (q->format.family) {
    case X_MX: {
        float scale = ldexpf(1, mx_scale_exponent(largest, q->divisor, q->scale_rule));
        return (x_scaling){scale, 1, scale};
    }
    case X_NVFP4: {
        float ratio = largest / (q->divisor * q->tensor_scale);
        float scale = largest == 0 ? 1 : decode_e4m3(encode_e4m3(fmaxf(ratio, LEAST_E4M3)));
        return (x_scaling){scale, 1, scale * q->tensor_scale};
    }
    case X_GGML_BLOCK: {
        float scale = largest / q->divisor;
        return (x_scaling){round_float(QC_F16, scale), 1 / scale, 1};
    }
    case X_GGML_SUPER_BLOCK: {
        float factor = -q->divisor / range.peak;
        return (x_scaling){largest == 0 ? 0 : 1 / factor, factor, 1};
    }
    case X_PLAIN:
        break;
    }
    return plain_scale(q, range);
}

static void store_scale(const qc_call *call, int64_t index, x_scaling scale) {
    const qc_tensor *scales = qc_output(call, "x_scales");
    uint8_t *bytes = scales->data;
    if (scales->dtype == QC_E8M0) {
        bytes[index] = encode_e8m0_exponent(ilogbf(scale.stored));
    } else if (scales->dtype == QC_E4M3) {
        bytes[index] = encode_e4m3(scale.stored);
    } else {
        tensor_set_float(scales, index, scale.stored);
    }
    uint8_t *zeros = output_data(call, "x_zeros");
    if (zeros) {
        zeros[index] = (uint8_t)scale.zero;
    }
}

static qc_status read_given_scale(const qc_call *call, const char *name, float *scale,
                                  qc_error *error) {
    *scale = tensor_float(qc_input(call, name), 0);
    if (!(*scale > 0 && isfinite(*scale))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s is %g; expected a positive, finite scale", name,
                       (double)*scale);
    }
    return QC_OK;
}

static qc_status quantize_block(const x_quantizer *q, int64_t index, int64_t start, int64_t count,
                                qc_error *error) {
    const qc_call *call = q->call;
    const qc_tensor *x = qc_input(call, "x");
    x_scaling scale = {.factor = 1};
    if (is_given(call, "x_scales")) {
        const uint8_t *zero = input_data(call, "x_zeros");
        TRY(read_given_scale(call, "x_scales", &scale.step, error));
        scale.zero = zero ? (float)*zero : 0;
    } else {
        scale = find_scale(q, range_of(x, start, count));
        if (!isfinite(scale.stored)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "the block at x[%" PRId64 ", %" PRId64
                           "] needs a scale beyond %s's range",
                           start / call->k, start % call->k, qc_dtype_name(q->format.scale_dtype));
        }
        store_scale(call, index, scale);
    }
    uint8_t *codes = output_data(call, "x_codes");
    bool vanishes = scale.step == 0 || !isfinite(scale.factor);
    for (int64_t i = start; i < start + count; i++) {
        float steps = vanishes ? 0 : tensor_float(x, i) * scale.factor / scale.step;
        put_code(q, codes, i, steps, scale.zero);
    }
    return QC_OK;
}

static qc_status find_tensor_scale(x_quantizer *q, qc_error *error) {
    const qc_call *call = q->call;
    if (is_given(call, "x_tensor_scale")) {
        return read_given_scale(call, "x_tensor_scale", &q->tensor_scale, error);
    }
    float largest = largest_magnitude(qc_input(call, "x"), 0, call->m * call->k);
    float scale = largest / (LARGEST_E2M1 * LARGEST_E4M3);
    q->tensor_scale = scale == 0 ? 1 : scale;
    tensor_set_float(qc_output(call, "x_tensor_scale"), 0, q->tensor_scale);
    return QC_OK;
}

static qc_status run(const qc_call *call, qc_error *error) {
    x_quantizer q;
    TRY(read_params(call, &q, error));
    TRY(require_finite(call, "x", error));
    clear_output(call, "x_codes");
    if (q.format.family == X_NVFP4) {
        TRY(find_tensor_scale(&q, error));
    }
    if (q.format.block == X_WHOLE_TENSOR) {
        return quantize_block(&q, 0, 0, call->m * call->k, error);
    }
    int64_t block = q.format.block == X_WHOLE_ROW ? call->k : q.format.block;
    int64_t index = 0;
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t k = 0; k < call->k; k += block) {
            TRY(quantize_block(&q, index++, m * call->k + k, min_i64(block, call->k - k), error));
        }
    }
    return QC_OK;
}

const operation quantize_activations_operation = {
    .info =
        {.name = "quantize_activations",
         .kind = QC_OP_EXACT,
         .params = {REQUIRED_TEXT("activations"), REAL_PARAM("divisor", 0), TEXT_PARAM("ties", ""),
                    TEXT_PARAM("x_scale_dtype", ""), TEXT_PARAM("scale_rule", "floor")},
         .inputs = {{"x"}, OPTIONAL("x_scales"), OPTIONAL("x_zeros"), OPTIONAL("x_tensor_scale")},
         .outputs = {{"x_codes"}, {"x_scales"}, {"x_zeros"}, {"x_tensor_scale"}}},
    .plan = plan,
    .run = run,
};
