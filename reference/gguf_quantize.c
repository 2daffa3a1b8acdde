/* The quantizers of ggml's simple block formats: docs/formats/gguf.md. Every step is rounded to f32
 * on its own, and the codes come from the scale before it is rounded to f16. */
#include "reference/gguf.h"

enum {
    NIBBLE_BYTES = SMALL_BLOCK / 2,
    FIFTH_BIT_BYTES = SMALL_BLOCK / 8,
    /* The table's largest entry, 12, has the exponent 3. */
    FP4_TOP_EXPONENT = 3
};

/* Each fills a block of zeros. False if its scale or its minimum is infinite as an f16. */
typedef bool block_quantizer(const float *weights, int bits, uint8_t *block);

static bool put_half(uint8_t **block, float value) {
    uint16_t bits = f32_to_f16(value);
    memcpy(*block, &bits, sizeof bits);
    *block += sizeof bits;
    return isfinite(f16_to_f32(bits));
}

static void put_item(uint8_t *list, int width, int run, int index, int value) {
    list[ggml_list_byte(width, run, index)] |=
        (uint8_t)(value << ggml_list_shift(width, run, index));
}

/* Five-bit codes have their top bits first, and then their nibbles. */
static void put_code(uint8_t *codes, int bits, int index, int code) {
    if (bits == 5) {
        put_item(codes, 1, 1, index, code / 16);
        codes += FIFTH_BIT_BYTES;
    }
    put_item(codes, 4, NIBBLE_BYTES, index, code % 16);
}

/* The first weight of the largest magnitude, or +0. */
static float peak_of(const float *weights) {
    float peak = 0;
    for (int i = 0; i < SMALL_BLOCK; i++) {
        if (fabsf(weights[i]) > fabsf(peak)) {
            peak = weights[i];
        }
    }
    return peak;
}

/* Where this overflows, C leaves the originals' codes undefined, and on x86 they are all 0. */
static float reciprocal(float scale) {
    return scale == 0 ? 0 : 1 / scale;
}

static bool quantize_centred(const float *weights, int bits, uint8_t *block) {
    float half = (float)(1 << (bits - 1));
    float d = peak_of(weights) / -half;
    float r = reciprocal(d);
    bool is_finite = put_half(&block, d);
    for (int i = 0; is_finite && isfinite(r) && i < SMALL_BLOCK; i++) {
        put_code(block, bits, i, (int)fminf(weights[i] * r + (half + 0.5f), 2 * half - 1));
    }
    return is_finite;
}

static bool quantize_from_min(const float *weights, int bits, uint8_t *block) {
    float low = weights[0];
    float high = weights[0];
    for (int i = 1; i < SMALL_BLOCK; i++) {
        low = weights[i] < low ? weights[i] : low;
        high = weights[i] > high ? weights[i] : high;
    }
    float steps = (float)((1 << bits) - 1);
    float d = (high - low) / steps;
    float r = reciprocal(d);
    bool is_finite = put_half(&block, d) && put_half(&block, low);
    for (int i = 0; is_finite && isfinite(r) && i < SMALL_BLOCK; i++) {
        put_code(block, bits, i, (int)fminf((weights[i] - low) * r + 0.5f, steps));
    }
    return is_finite;
}

static bool quantize_bytes(const float *weights, int bits, uint8_t *block) {
    float d = fabsf(peak_of(weights)) / (float)((1 << (bits - 1)) - 1);
    float r = reciprocal(d);
    bool is_finite = put_half(&block, d);
    for (int i = 0; is_finite && isfinite(r) && i < SMALL_BLOCK; i++) {
        block[i] = (uint8_t)(int)roundf(weights[i] * r);
    }
    return is_finite;
}

/* A tie goes to the earlier code, which is the smaller in magnitude. */
static int nearest_fp4(float weight, float scale) {
    int best = 0;
    for (int code = 1; code < GGML_FP4_LEVELS; code++) {
        if (fabsf((float)GGML_FP4[code] * scale - weight) <
            fabsf((float)GGML_FP4[best] * scale - weight)) {
            best = code;
        }
    }
    return best;
}

static bool quantize_fp4(const float *weights, int bits, uint8_t *block) {
    float largest = fabsf(peak_of(weights));
    int byte = 0;
    if (largest > 0) {
        /* The logarithm is rounded to f32 first, so just below a power of two it reaches it. */
        int exponent = (int)floorf((float)log2((double)largest));
        byte = (int)max_i64(exponent - FP4_TOP_EXPONENT + GGML_FP4_BIAS, 0);
    }
    *block++ = (uint8_t)byte;
    for (int i = 0; i < SMALL_BLOCK; i++) {
        put_code(block, bits, i, nearest_fp4(weights[i], ldexpf(1, byte - GGML_FP4_BIAS)));
    }
    return true;
}

static block_quantizer *quantizer_of(const ggml_type *type) {
    static const struct {
        const char *name;
        block_quantizer *quantize;
    } QUANTIZERS[] = {{"q4_0", quantize_centred},  {"q5_0", quantize_centred},
                      {"q4_1", quantize_from_min}, {"q5_1", quantize_from_min},
                      {"q8_0", quantize_bytes},    {"gguf_mxfp4", quantize_fp4}};
    size_t i = 0;
    while (strcmp(QUANTIZERS[i].name, type->name) != 0) {
        i++;
        assert(i < LENGTH(QUANTIZERS));
    }
    return QUANTIZERS[i].quantize;
}

static qc_status plan_quantize(qc_call *call, qc_error *error) {
    const ggml_type *type = ggml_type_of(call);
    TRY(plan_dense_weight(call, error));
    TRY(plan_fixed_groups(call, type->bits, SMALL_BLOCK, error));
    DECLARE(call, "blocks", QC_U8, call->n, call->k / SMALL_BLOCK * type->bytes);
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "weight", error));
    const ggml_type *type = ggml_type_of(call);
    block_quantizer *quantize_block = quantizer_of(type);
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *blocks = output_data(call, "blocks");
    clear_output(call, "blocks");
    for (int64_t start = 0; start < call->n * call->k; start += SMALL_BLOCK) {
        float weights[SMALL_BLOCK];
        for (int i = 0; i < SMALL_BLOCK; i++) {
            weights[i] = tensor_float(weight, start + i);
        }
        if (!quantize_block(weights, type->bits, blocks + start / SMALL_BLOCK * type->bytes)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "the block at weight[%" PRId64 ", %" PRId64
                           "] needs a scale or a minimum beyond f16's range",
                           start / call->k, start % call->k);
        }
    }
    return QC_OK;
}

const operation gguf_quantize_operation = {
    .info = {.name = "quantize",
             .kind = QC_OP_EXACT,
             .inputs = {{"weight"}},
             .outputs = {{"blocks"}}},
    .plan = plan_quantize,
    .run = quantize,
};
