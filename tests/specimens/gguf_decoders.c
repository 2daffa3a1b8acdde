/* ggml's block formats. */
#include "tests/specimens/decoders.h"

static const int8_t IQ4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t FP4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

typedef struct block {
    const uint8_t *bytes, *first_of_row;
    decoder_flaw its;
} block;

/* W = level * scale - min. */
typedef struct weight_parts {
    float level, scale, min;
} weight_parts;

/* Number i of a list of `bits` each, whose bytes come in runs of `run`. */
static int item(const uint8_t *list, int bits, int run, int i) {
    int per_run = 8 * run / bits;
    return list[i / per_run * run + i % run] >> i % per_run / run * bits & ((1 << bits) - 1);
}

static int nibble(const block *b, int offset, int run, int i) {
    return item(b->bytes + offset, 4, b->its == NIBBLES_IN_OTHER_ORDER ? 1 : run, i);
}

static float half_at(const block *b, int offset) {
    const uint8_t *bytes = (b->its == FIRST_SUPER_SCALE ? b->first_of_row : b->bytes) + offset;
    uint16_t bits = (uint16_t)(bytes[0] | bytes[1] << 8);
    if (b->its == SUBNORMAL_SCALES_FLUSHED && !(bits & 0x7c00)) {
        return 0;
    }
    return b->its == SCALE_AS_BF16 ? bf16_to_f32(bits) : f16_to_f32(bits);
}

static int less_offset(const block *b, int code, int offset) {
    return b->its == OFFSET_LEFT_ON ? code : code - offset;
}

static float added_min(const block *b) {
    return b->its == MIN_SIGN ? half_at(b, 2) : -half_at(b, 2);
}

static int fifth_bit(const block *b, int offset, int i) {
    /* ggml shifts the second half's bits by j + 12 and masks bit 4. This one takes bit j + 12. */
    return item(b->bytes + offset, 1, 1, b->its == HIGH_BITS_OFF_BY_FOUR && i >= 16 ? i - 4 : i);
}

static float iq4_level(const block *b, int code) {
    switch (b->its) {
    case TABLE_LEFT_OUT:
        return (float)(code - 8);
    case BYTES_UNSIGNED:
        return (uint8_t)IQ4[code];
    case ONE_WRONG_LEVEL:
        return code == 11 ? 39 : IQ4[code];
    default:
        return IQ4[code];
    }
}

static weight_parts q4_0(const block *b, int i) {
    return (weight_parts){(float)less_offset(b, nibble(b, 2, 16, i), 8), half_at(b, 0)};
}

static weight_parts q4_1(const block *b, int i) {
    return (weight_parts){(float)nibble(b, 4, 16, i), half_at(b, 0), added_min(b)};
}

static weight_parts q5_0(const block *b, int i) {
    int code = nibble(b, 6, 16, i) + 16 * fifth_bit(b, 2, i);
    return (weight_parts){(float)less_offset(b, code, 16), half_at(b, 0)};
}

static weight_parts q5_1(const block *b, int i) {
    int code = nibble(b, 8, 16, i) + 16 * fifth_bit(b, 4, i);
    return (weight_parts){(float)code, half_at(b, 0), added_min(b)};
}

static float signed_byte(const block *b, int offset) {
    return b->its == BYTES_UNSIGNED ? (float)b->bytes[offset] : (float)(int8_t)b->bytes[offset];
}

static weight_parts q8_0(const block *b, int i) {
    return (weight_parts){signed_byte(b, 2 + i), half_at(b, 0)};
}

static weight_parts iq4_nl(const block *b, int i) {
    return (weight_parts){iq4_level(b, nibble(b, 2, 16, i)), half_at(b, 0)};
}

static weight_parts gguf_mxfp4(const block *b, int i) {
    int bias = b->its == EXPONENT_NOT_HALVED ? 127 : 128;
    return (weight_parts){FP4[nibble(b, 1, 16, i)], ldexpf(1, b->bytes[0] - bias)};
}

static float times_super(const block *b, int offset, float factor) {
    float product = half_at(b, offset) * factor;
    return b->its == SCALES_MULTIPLIED_IN_F16 ? round_float(QC_F16, product) : product;
}

/* The super-block's scale is at `offset`, and its minimum follows. */
static weight_parts with_min(const block *b, int code, int scale, int min, int offset) {
    bool swaps = b->its == SCALE_AND_MIN_SWAPPED;
    float least = times_super(b, b->its == SUPER_SCALE_FOR_MIN ? offset : offset + 2,
                              (float)(swaps ? scale : min));
    return (weight_parts){(float)code, times_super(b, offset, (float)(swaps ? min : scale)),
                          b->its == MIN_SIGN ? -least : least};
}

static int high_bits(const block *b, int offset, int bits, int i) {
    i %= b->its == HIGH_BITS_NOT_ADVANCED ? 64 : 256;
    int high = item(b->bytes + offset, bits, b->its == HIGH_PLANE_TRANSPOSED ? 1 : 32, i);
    return b->its == HIGH_BITS_INVERTED ? high ^ ((1 << bits) - 1) : high;
}

static float centred_scale(const block *b, int low, int high) {
    int scale = low + (b->its == SCALE_HIGH_BITS_LOST ? 0 : 16 * high);
    return (float)(b->its == SCALE_OFFSET_LEFT_ON ? scale : scale - 32);
}

static weight_parts q2_k(const block *b, int i) {
    uint8_t both = b->bytes[i / 16];
    return with_min(b, item(b->bytes + 16, 2, 32, i), both & 15, both >> 4, 80);
}

static weight_parts q3_k(const block *b, int i) {
    int code = item(b->bytes + 32, 2, 32, i) + 4 * high_bits(b, 0, 1, i);
    float scale =
        centred_scale(b, item(b->bytes + 96, 4, 8, i / 16), item(b->bytes + 104, 2, 4, i / 16));
    return (weight_parts){(float)less_offset(b, code, 4), times_super(b, 108, scale)};
}

static weight_parts with_six_bit_fields(const block *b, int code, int j) {
    const uint8_t *q = b->bytes + 4;
    int mask = b->its == SIX_BITS_UNMASKED ? 255 : 63;
    int scale = q[j] & mask;
    int min = q[j + 4] & mask;
    if (j >= 4) {
        scale = (q[j + 4] & 15) | q[b->its == SCALE_HIGH_BITS_OF_MIN ? j : j - 4] >> 6 << 4;
        min = q[j + 4] >> 4 | q[j] >> 6 << 4;
    }
    if (b->its == SCALES_AS_ONE_STREAM) {
        scale = (q[6 * j / 8] | q[6 * j / 8 + 1] << 8) >> 6 * j % 8 & 63;
    }
    return with_min(b, code, scale, min, 0);
}

static weight_parts q4_k(const block *b, int i) {
    return with_six_bit_fields(b, nibble(b, 16, 32, i), i / 32);
}

static weight_parts q5_k(const block *b, int i) {
    return with_six_bit_fields(b, nibble(b, 48, 32, i) + 16 * high_bits(b, 16, 1, i), i / 32);
}

static weight_parts q6_k(const block *b, int i) {
    int code = nibble(b, 0, 64, i) + 16 * high_bits(b, 128, 2, i);
    return (weight_parts){(float)less_offset(b, code, 32),
                          times_super(b, 208, signed_byte(b, 192 + i / 16))};
}

static weight_parts iq4_xs(const block *b, int i) {
    float scale =
        centred_scale(b, item(b->bytes + 4, 4, 1, i / 32), item(b->bytes + 2, 2, 1, i / 32));
    return (weight_parts){iq4_level(b, nibble(b, 8, 16, i)), times_super(b, 0, scale)};
}

#define FORMAT(name, weights, bytes)                                                               \
    { #name, weights, bytes, name }

static const struct {
    const char *name;
    int weights, bytes;
    weight_parts (*decode)(const block *b, int i);
} formats[] = {FORMAT(q4_0, 32, 18),       FORMAT(q4_1, 32, 20),   FORMAT(q5_0, 32, 22),
               FORMAT(q5_1, 32, 24),       FORMAT(q8_0, 32, 34),   FORMAT(iq4_nl, 32, 18),
               FORMAT(gguf_mxfp4, 32, 17), FORMAT(q2_k, 256, 84),  FORMAT(q3_k, 256, 110),
               FORMAT(q4_k, 256, 144),     FORMAT(q5_k, 256, 176), FORMAT(q6_k, 256, 210),
               FORMAT(iq4_xs, 256, 136)};

void read_gguf(const column *c, int flaw) {
    size_t index = 0;
    while (strcmp(formats[index].name, c->call->format) != 0) {
        index++;
    }
    const qc_tensor *blocks = qc_input(c->call, "blocks");
    const uint8_t *row = (const uint8_t *)blocks->data + c->n * blocks->shape[1];
    block b = {row, row, flaw};
    for (int64_t k = 0; k < c->k; b.bytes += formats[index].bytes) {
        for (int i = 0; i < formats[index].weights; i++, k++) {
            weight_parts parts = formats[index].decode(&b, i);
            c->code[k] = parts.level;
            c->scale[k] = parts.scale;
            c->zero[k] = parts.min;
        }
    }
}
