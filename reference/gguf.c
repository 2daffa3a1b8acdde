/* ggml's block formats, decoded: docs/formats/gguf.md. Each decoder takes its block's fields in
 * their order, under ggml's names. Every product is exact, so only a last + or - rounds. */
#include "reference/gguf.h"

#include "reference/product.h"

static const int8_t IQ4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
const int8_t GGML_FP4[GGML_FP4_LEVELS] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static const uint8_t *take_bytes(const uint8_t **block, int count) {
    const uint8_t *field = *block;
    *block += count;
    return field;
}

static float take_half(const uint8_t **block) {
    uint16_t bits;
    memcpy(&bits, take_bytes(block, sizeof bits), sizeof bits);
    return f16_to_f32(bits);
}

static int item(const uint8_t *list, int width, int run, int index) {
    return list[ggml_list_byte(width, run, index)] >> ggml_list_shift(width, run, index) &
           ((1 << width) - 1);
}

static void decode_q4_0(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)(item(qs, 4, 16, i) - 8);
    }
}

static void decode_q4_1(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    float m = take_half(&block);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)item(qs, 4, 16, i) + m;
    }
}

static void decode_q5_0(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    const uint8_t *qh = take_bytes(&block, 4);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)(item(qs, 4, 16, i) + 16 * item(qh, 1, 1, i) - 16);
    }
}

static void decode_q5_1(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    float m = take_half(&block);
    const uint8_t *qh = take_bytes(&block, 4);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)(item(qs, 4, 16, i) + 16 * item(qh, 1, 1, i)) + m;
    }
}

static void decode_q8_0(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    const int8_t *qs = (const int8_t *)take_bytes(&block, 32);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)qs[i];
    }
}

static void decode_iq4_nl(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)IQ4[item(qs, 4, 16, i)];
    }
}

static void decode_mxfp4(const uint8_t *block, float *weights) {
    float d = ldexpf(1, *take_bytes(&block, 1) - GGML_FP4_BIAS);
    const uint8_t *qs = take_bytes(&block, 16);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        weights[i] = d * (float)GGML_FP4[item(qs, 4, 16, i)];
    }
}

static void decode_q2_k(const uint8_t *block, float *weights) {
    const uint8_t *sc = take_bytes(&block, 16);
    const uint8_t *qs = take_bytes(&block, 64);
    float d = take_half(&block);
    float m = take_half(&block);
    for (int i = 0; i < LARGE_BLOCK; i++) {
        int s = sc[i / 16] % 16;
        int t = sc[i / 16] / 16;
        weights[i] = (d * (float)s) * (float)item(qs, 2, 32, i) - m * (float)t;
    }
}

static void decode_q3_k(const uint8_t *block, float *weights) {
    const uint8_t *qh = take_bytes(&block, 32);
    const uint8_t *qs = take_bytes(&block, 64);
    const uint8_t *low = take_bytes(&block, 8);
    const uint8_t *high = take_bytes(&block, 4);
    float d = take_half(&block);
    for (int i = 0; i < LARGE_BLOCK; i++) {
        int s = item(low, 4, 8, i / 16) + 16 * item(high, 2, 4, i / 16) - 32;
        weights[i] = (d * (float)s) * (float)(item(qs, 2, 32, i) + 4 * item(qh, 1, 32, i) - 4);
    }
}

/* Item j of eight. The first four are the low six bits of `own`. The others have the top two bits
 * of `own` above one nibble of `shared`. */
static int six_bits(const uint8_t *own, const uint8_t *shared, int nibble_shift, int j) {
    return j < 4 ? own[j] % 64 : (shared[j - 4] >> nibble_shift) % 16 + 16 * (own[j - 4] / 64);
}

static void decode_q4_k_or_q5_k(const uint8_t *block, bool has_high_bits, float *weights) {
    float d = take_half(&block);
    float m = take_half(&block);
    const uint8_t *scales = take_bytes(&block, 4);
    const uint8_t *mins = take_bytes(&block, 4);
    const uint8_t *shared = take_bytes(&block, 4);
    const uint8_t *qh = take_bytes(&block, has_high_bits ? 32 : 0);
    const uint8_t *qs = take_bytes(&block, 128);
    for (int i = 0; i < LARGE_BLOCK; i++) {
        int s = six_bits(scales, shared, 0, i / 32);
        int t = six_bits(mins, shared, 4, i / 32);
        int v = item(qs, 4, 32, i) + (has_high_bits ? 16 * item(qh, 1, 32, i) : 0);
        weights[i] = (d * (float)s) * (float)v - m * (float)t;
    }
}

static void decode_q4_k(const uint8_t *block, float *weights) {
    decode_q4_k_or_q5_k(block, false, weights);
}

static void decode_q5_k(const uint8_t *block, float *weights) {
    decode_q4_k_or_q5_k(block, true, weights);
}

static void decode_q6_k(const uint8_t *block, float *weights) {
    const uint8_t *qs = take_bytes(&block, 128);
    const uint8_t *qh = take_bytes(&block, 64);
    const int8_t *sc = (const int8_t *)take_bytes(&block, 16);
    float d = take_half(&block);
    for (int i = 0; i < LARGE_BLOCK; i++) {
        int v = item(qs, 4, 64, i) + 16 * item(qh, 2, 32, i) - 32;
        int group = i / 16;
        weights[i] = (d * (float)sc[group]) * (float)v;
    }
}

static void decode_iq4_xs(const uint8_t *block, float *weights) {
    float d = take_half(&block);
    const uint8_t *high = take_bytes(&block, 2);
    const uint8_t *low = take_bytes(&block, 4);
    const uint8_t *qs = take_bytes(&block, 128);
    for (int i = 0; i < LARGE_BLOCK; i++) {
        int s = item(low, 4, 1, i / 32) + 16 * item(high, 2, 1, i / 32) - 32;
        weights[i] = (d * (float)s) * (float)IQ4[item(qs, 4, 16, i)];
    }
}

static const ggml_type TYPES[] = {
    /* name, weights, bytes, bits, group size */
    {"q4_0", SMALL_BLOCK, 18, 4, 32, decode_q4_0},
    {"q4_1", SMALL_BLOCK, 20, 4, 32, decode_q4_1},
    {"q5_0", SMALL_BLOCK, 22, 5, 32, decode_q5_0},
    {"q5_1", SMALL_BLOCK, 24, 5, 32, decode_q5_1},
    {"q8_0", SMALL_BLOCK, 34, 8, 32, decode_q8_0},
    {"iq4_nl", SMALL_BLOCK, 18, 4, 32, decode_iq4_nl},
    {"gguf_mxfp4", SMALL_BLOCK, 17, 4, 32, decode_mxfp4},
    {"q2_k", LARGE_BLOCK, 84, 2, 16, decode_q2_k},
    {"q3_k", LARGE_BLOCK, 110, 3, 16, decode_q3_k},
    {"q4_k", LARGE_BLOCK, 144, 4, 32, decode_q4_k},
    {"q5_k", LARGE_BLOCK, 176, 5, 32, decode_q5_k},
    {"q6_k", LARGE_BLOCK, 210, 6, 16, decode_q6_k},
    {"iq4_xs", LARGE_BLOCK, 136, 4, 32, decode_iq4_xs},
};

const ggml_type *ggml_type_of(const qc_call *call) {
    const ggml_type *type = TYPES;
    while (strcmp(type->name, call->format) != 0) {
        type++;
        assert(type < TYPES + LENGTH(TYPES));
    }
    return type;
}

static qc_status plan_layer(qc_call *call, qc_error *error) {
    const ggml_type *type = ggml_type_of(call);
    TRY(EXPECT(call, error, "blocks", QC_BIT(QC_U8), SOME, SOME));
    int64_t row_bytes = input_length(call, "blocks", 1);
    if (row_bytes % type->bytes != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "blocks has rows of %" PRId64 " bytes; expected a multiple of %s's %d",
                       row_bytes, type->name, type->bytes);
    }
    call->n = input_length(call, "blocks", 0);
    call->k = row_bytes / type->bytes * type->weights;
    return plan_fixed_groups(call, type->bits, type->group_size, error);
}

static void dequantize_row(const qc_call *call, int64_t n, float *row) {
    const ggml_type *type = ggml_type_of(call);
    const uint8_t *blocks = input_data(call, "blocks");
    for (int64_t k = 0; k < call->k; k += type->weights) {
        type->decode(blocks + (n * call->k + k) / type->weights * type->bytes, row + k);
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(plan_layer(call, error));
    call->dtype = QC_F32;
    DECLARE(call, "weight", QC_F32, call->n, call->k);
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

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .inputs = {{"blocks"}},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .inputs = {{"x"}, WEIGHT("blocks"), OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = bias_is_like_x,
    .run = gemm,
    .weight_row = dequantize_row,
};

#define WITH_QUANTIZER(format)                                                                     \
    const operation *const format##_operations[MAX_FORMAT_OPERATIONS] = {                          \
        &gguf_quantize_operation, &dequantize_operation, &gemm_operation, NULL}
/* llama.cpp searches for these formats' scales, so their quantizers have no one right answer. */
#define WITHOUT_QUANTIZER(format)                                                                  \
    const operation *const format##_operations[MAX_FORMAT_OPERATIONS] = {&dequantize_operation,    \
                                                                         &gemm_operation, NULL}

WITH_QUANTIZER(q4_0);
WITH_QUANTIZER(q4_1);
WITH_QUANTIZER(q5_0);
WITH_QUANTIZER(q5_1);
WITH_QUANTIZER(q8_0);
WITH_QUANTIZER(gguf_mxfp4);
WITHOUT_QUANTIZER(q2_k);
WITHOUT_QUANTIZER(q3_k);
WITHOUT_QUANTIZER(q4_k);
WITHOUT_QUANTIZER(q5_k);
WITHOUT_QUANTIZER(q6_k);
WITHOUT_QUANTIZER(iq4_nl);
WITHOUT_QUANTIZER(iq4_xs);
