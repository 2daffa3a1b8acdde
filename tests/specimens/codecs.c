/* Quantizers, packers and their inverses. Each takes one flaw, or none, as its context. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "reference/bit_stream.h"
#include "tests/specimens/specimen.h"

typedef enum flaw {
    NO_FLAW,
    TIES_AWAY,
    TRUNCATES,
    MULTIPLIES_BY_RECIPROCAL,
    NO_SCALE_FLOOR,
    ZERO_BEFORE_ROUNDING,
    CODES_FROM_STORED_SCALE,
    RANGE_WITHOUT_ZERO,
    ZERO_UNMASKED,
    TWO_PRODUCTS,
    ROUNDS_ONCE,
    FIRST_CODE_HIGHEST,
    CODES_SPAN_WORDS,
    PADDING_CODE_0
} flaw;

static bool has(const qc_call *call, flaw candidate) {
    return *(const flaw *)call->context == candidate;
}

static void *cleared_output(const qc_call *call, const char *name, size_t element_bytes) {
    const qc_tensor *output = qc_output(call, name);
    return memset(output->data, 0,
                  output->shape[0] * (output->rank > 1 ? output->shape[1] : 1) * element_bytes);
}

static float code_of(const qc_call *call, float weight, float scale, float zero, float low,
                     float high) {
    float steps = has(call, MULTIPLIES_BY_RECIPROCAL) ? weight * (1 / scale) : weight / scale;
    float code = rintf(steps) + zero;
    if (has(call, TIES_AWAY)) {
        code = roundf(steps) + zero;
    } else if (has(call, TRUNCATES)) {
        code = truncf(steps) + zero;
    } else if (has(call, ZERO_BEFORE_ROUNDING)) {
        code = rintf(steps + zero);
    }
    return fminf(fmaxf(code, low), high);
}

static float largest_magnitude(const qc_tensor *weight, int64_t start, int64_t count, float floor) {
    for (int64_t i = start; i < start + count; i++) {
        floor = fmaxf(floor, fabsf(tensor_float(weight, i)));
    }
    return floor;
}

static qc_status sym4_quantize(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *weight = qc_input(call, "weight");
    uint32_t *words = cleared_output(call, "q_weight", 4);
    for (int64_t start = 0; start < call->n * call->k; start += call->group_size) {
        float scale = largest_magnitude(weight, start, call->group_size,
                                        has(call, NO_SCALE_FLOOR) ? 0 : 1e-9f) /
                      7;
        tensor_set_float(qc_output(call, "scales"), start / call->group_size, scale);
        for (int64_t i = start; i < start + call->group_size; i++) {
            word_stream_put(words, 1, 4, i,
                            (int)code_of(call, tensor_float(weight, i), scale, 0, -8, 7) & 15);
        }
    }
    return QC_OK;
}

static void gptq_quantize_group(const qc_call *call, int64_t n, int64_t group) {
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *q = qc_output(call, "q")->data;
    int64_t start = n * call->k + group * call->group_size;
    int64_t end = min_i64(start + call->group_size, (n + 1) * call->k);
    bool symmetric = qc_parameter(call, "sym")->integer;
    float top = (float)((1 << call->bits) - 1);
    float low = has(call, RANGE_WITHOUT_ZERO) ? tensor_float(weight, start) : 0;
    float high = low;
    for (int64_t i = start; i < end; i++) {
        low = fminf(low, tensor_float(weight, i));
        high = fmaxf(high, tensor_float(weight, i));
    }
    if (symmetric) {
        high = fmaxf(high, -low);
        low = low < 0 ? -high : low;
    }
    if (low == high) {
        low = -1;
        high = 1;
    }
    float scale = (high - low) / top;
    float zero = symmetric ? (top + 1) / 2 : fmaxf(rintf(-low / scale), 0);
    tensor_set_float(qc_output(call, "scales"), group * call->n + n, scale);
    ((int32_t *)qc_output(call, "zeros")->data)[group * call->n + n] = (int32_t)fminf(zero, 1e6f);
    scale = has(call, CODES_FROM_STORED_SCALE) ? round_float(call->dtype, scale) : scale;
    for (int64_t i = start; i < end; i++) {
        q[i] = (uint8_t)code_of(call, tensor_float(weight, i), scale, zero, 0, top);
    }
}

static qc_status gptq_quantize(const qc_call *call, qc_error *error) {
    (void)error;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t group = 0; group * call->group_size < call->k; group++) {
            gptq_quantize_group(call, n, group);
        }
    }
    return QC_OK;
}

static qc_status gptq_pack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint8_t *q = qc_input(call, "q")->data;
    const int32_t *zeros = qc_input(call, "zeros")->data;
    uint32_t *qweight = cleared_output(call, "qweight", 4);
    uint32_t *qzeros = cleared_output(call, "qzeros", 4);
    for (int64_t i = 0; i < call->n * call->k; i++) {
        word_stream_put(qweight + i / call->k, call->n, 4, i % call->k, q[i]);
    }
    for (int64_t i = 0; i < qc_input(call, "zeros")->shape[0] * call->n; i++) {
        word_stream_put(qzeros, 1, 4, i, (zeros[i] - 1) & (has(call, ZERO_UNMASKED) ? -1 : 15));
    }
    return QC_OK;
}

static qc_status gptq_dequantize(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *qweight = qc_input(call, "qweight")->data;
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;
    const int32_t *g_idx = qc_input(call, "g_idx")->data;
    const qc_tensor *scales = qc_input(call, "scales");
    const qc_tensor *weight = qc_output(call, "weight");
    bool two_products = has(call, TWO_PRODUCTS);
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            int64_t index = (g_idx ? g_idx[k] : k / call->group_size) * call->n + n;
            float code = (float)word_stream_get(qweight + n, call->n, call->bits, k);
            float zero = (float)word_stream_get(qzeros, 1, call->bits, index);
            float scale = tensor_float(scales, index);
            tensor_set_float(weight, n * call->k + k,
                             two_products ? round_float(call->dtype, scale * code) -
                                                round_float(call->dtype, scale * zero)
                                          : scale * (code - zero));
        }
    }
    return QC_OK;
}

static uint32_t dashq_code(const qc_call *call, const uint32_t *words, int64_t i) {
    int per_word = 32 / call->bits;
    return has(call, CODES_SPAN_WORDS)
               ? word_stream_get(words, 1, call->bits, i)
               : word_stream_get(words + i / per_word, 1, call->bits, i % per_word);
}

static qc_status dashq_unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "W_q_packed")->data;
    const qc_tensor *codes = qc_output(call, "codes");
    for (int64_t i = 0; i < codes->shape[0]; i++) {
        ((uint8_t *)codes->data)[i] = (uint8_t)dashq_code(call, words, i);
    }
    return QC_OK;
}

static qc_status dashq_dequantize(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "W_q_packed")->data;
    const qc_tensor *zeros = qc_input(call, "zero");
    const qc_tensor *scales = qc_input(call, "scale");
    const qc_tensor *weight = qc_output(call, "weight");
    qc_dtype step = has(call, ROUNDS_ONCE) ? QC_F32 : call->dtype;
    for (int64_t i = 0; i < call->n * call->k; i++) {
        float zero = round_float(step, tensor_float(zeros, i / call->group_size));
        float scale = round_float(step, tensor_float(scales, i / call->group_size));
        tensor_set_float(weight, i,
                         round_float(step, (float)dashq_code(call, words, i) - zero) * scale);
    }
    return QC_OK;
}

static qc_status orbit_pack(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *codes = qc_input(call, "codes");
    uint8_t *packed = cleared_output(call, "packed", 1);
    for (int64_t i = 0; i < codes->shape[0]; i++) {
        byte_stream_put(packed, 4, i ^ has(call, FIRST_CODE_HIGHEST),
                        ((const uint8_t *)codes->data)[i]);
    }
    return QC_OK;
}

static qc_status adaln_quantize(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *packed = cleared_output(call, "packed", 1);
    int64_t position = 0;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k += call->group_size) {
            int64_t length = min_i64(call->group_size, call->k - k);
            float padding = has(call, PADDING_CODE_0) ? 0 : 8;
            float scale = largest_magnitude(weight, n * call->k + k, length, 1e-12f) / 7;
            tensor_set_float(qc_output(call, "scales"), position / call->group_size, scale);
            for (int64_t i = 0; i < call->group_size; i++) {
                float code = i < length ? code_of(call, tensor_float(weight, n * call->k + k + i),
                                                  scale, 8, 0, 15)
                                        : padding;
                byte_stream_put(packed, 4, position++, (uint32_t)code);
            }
        }
    }
    return QC_OK;
}

/* clang-format off */
#define CODEC(format_name, op_name, width, function, its_flaw) \
    {.format = (format_name), .op = (op_name), .contract = {.bits = QC_BIT(width)}, \
     .run = (function), .context = &(flaw){its_flaw}}
/* clang-format on */
#define SYM4_QUANTIZE(its_flaw) CODEC("sym4", "quantize", 4, sym4_quantize, its_flaw)
#define GPTQ_QUANTIZE(its_flaw) CODEC("gptq", "quantize", 4, gptq_quantize, its_flaw)
#define GPTQ_PACK(its_flaw) CODEC("gptq", "pack", 4, gptq_pack, its_flaw)
#define GPTQ_DEQUANTIZE(its_flaw) CODEC("gptq_v2", "dequantize", 4, gptq_dequantize, its_flaw)
#define DASHQ_UNPACK(its_flaw) CODEC("dashq", "unpack", 3, dashq_unpack, its_flaw)
#define DASHQ_DEQUANTIZE(its_flaw) CODEC("dashq", "dequantize", 4, dashq_dequantize, its_flaw)
#define ORBIT_PACK(its_flaw) CODEC("orbit", "pack", 4, orbit_pack, its_flaw)
#define ADALN_QUANTIZE(its_flaw) CODEC("orbit", "adaln_quantize", 4, adaln_quantize, its_flaw)

const specimen faulty_codecs[] = {
    {"sym4-ties-away", "tie-rule", "", SYM4_QUANTIZE(TIES_AWAY)},
    {"sym4-truncates", "truncation", "", SYM4_QUANTIZE(TRUNCATES)},
    {"sym4-reciprocal", "reciprocal", "", SYM4_QUANTIZE(MULTIPLIES_BY_RECIPROCAL)},
    {"sym4-no-scale-floor", "scale-floor", "", SYM4_QUANTIZE(NO_SCALE_FLOOR)},
    {"gptq-zero-before-rounding", "rounding-steps", "only-asymmetric",
     GPTQ_QUANTIZE(ZERO_BEFORE_ROUNDING)},
    {"gptq-codes-from-stored-scale", "stored-scale", "only-dtype",
     GPTQ_QUANTIZE(CODES_FROM_STORED_SCALE)},
    {"gptq-range-without-zero", "group-range", "", GPTQ_QUANTIZE(RANGE_WITHOUT_ZERO)},
    {"gptq-zero-unmasked", "zero-wraps", "only-asymmetric", GPTQ_PACK(ZERO_UNMASKED)},
    {"gptq-two-products", "rounding-steps", "", GPTQ_DEQUANTIZE(TWO_PRODUCTS)},
    {"dashq-codes-span-words", "code-layout", "", DASHQ_UNPACK(CODES_SPAN_WORDS)},
    {"dashq-rounds-once", "rounding-steps", "", DASHQ_DEQUANTIZE(ROUNDS_ONCE)},
    {"orbit-first-code-highest", "code-order", "", ORBIT_PACK(FIRST_CODE_HIGHEST)},
    {"adaln-padding-code-0", "padding-code", "k-not-multiple", ADALN_QUANTIZE(PADDING_CODE_0)},
    {NULL}};

const specimen sound_codecs[] = {{"sym4-quantize", .kernel = SYM4_QUANTIZE(NO_FLAW)},
                                 {"gptq-quantize", .kernel = GPTQ_QUANTIZE(NO_FLAW)},
                                 {"gptq-pack", .kernel = GPTQ_PACK(NO_FLAW)},
                                 {"gptq-dequantize", .kernel = GPTQ_DEQUANTIZE(NO_FLAW)},
                                 {"dashq-unpack", .kernel = DASHQ_UNPACK(NO_FLAW)},
                                 {"dashq-dequantize", .kernel = DASHQ_DEQUANTIZE(NO_FLAW)},
                                 {"orbit-pack", .kernel = ORBIT_PACK(NO_FLAW)},
                                 {"adaln-quantize", .kernel = ADALN_QUANTIZE(NO_FLAW)},
                                 {NULL}};
