/* FP8, MX, NVFP4 and NF4. */
#include "base/sizes.h"
#include "tests/specimens/decoders.h"

const float E2M1[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
const float NF4[16] = {-1,
                       -0.696192801f,
                       -0.525073051f,
                       -0.394917488f,
                       -0.284441382f,
                       -0.18477343f,
                       -0.0910500363f,
                       0,
                       0.0795802996f,
                       0.160930201f,
                       0.246112302f,
                       0.337915242f,
                       0.440709829f,
                       0.562617004f,
                       0.722956836f,
                       1};
static const float FP4_TWELFTHS[16] = {0, 0.0625f,  8,  12,  4,  6,  2,  3,
                                       0, -0.0625f, -8, -12, -4, -6, -2, -3};

/* Its bits are moved into an f16, whose bias is 8 more. */
float from_e4m3(uint8_t byte, decoder_flaw its) {
    float value = 256 * f16_to_f32((uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7));
    switch (its) {
    case READ_AS_FNUZ:
        return byte == 0x80 ? NAN : value / 2;
    case READ_AS_E5M2:
        return f16_to_f32((uint16_t)(byte << 8));
    case TOP_EXPONENT_INFINITE:
        if (fabsf(value) >= 256) {
            return byte & 7 ? NAN : value * INFINITY;
        }
        return value;
    case CLIPPED_TO_240:
        return fmaxf(fminf(value, 240), -240);
    case SUBNORMAL_CODES_FLUSHED:
        return byte & 0x78 ? value : 0;
    default:
        return (byte & 0x7f) == 0x7f ? NAN : value;
    }
}

static float fp8_scale(const column *c, const qc_tensor *scales, decoder_flaw its, int64_t height,
                       int64_t k) {
    int64_t rows = scales->shape[0];
    int64_t width = scales->shape[1];
    int64_t row = c->n / (its == BLOCK_SIZE_INFERRED ? ceil_div(c->call->n, rows) : height);
    int64_t group = c->group[k];
    if (its == SLICES_SHARE_SCALES && c->k >= 512 && width % 2 == 0) {
        group %= width / 2;
    }
    width = its == GRID_WIDTH_FLOORED ? max_i64(c->k / c->call->group_size, 1) : width;
    float scale =
        tensor_float(scales, its == GRID_TRANSPOSED ? group * rows + row : row * width + group);
    scale = its == SCALE_IN_BF16 ? round_float(QC_BF16, scale) : scale;
    return its == SCALE_DIVIDES ? 1 / scale : scale;
}

static void read_fp8(const column *c, decoder_flaw its) {
    const uint8_t *codes = qc_input(c->call, "codes")->data;
    const qc_tensor *scales = qc_input(c->call, "scales");
    int64_t height = qc_parameter(c->call, "block_n")->integer;
    height = height > 0 ? height : c->call->n;
    EACH(k) {
        bool is_new = k == 0 || c->group[k] != c->group[k - 1];
        c->code[k] = from_e4m3(codes[c->n * c->k + k], its);
        c->scale[k] = is_new ? fp8_scale(c, scales, its, height, k) : c->scale[k - 1];
    }
}

static void read_e2m1_codes(const column *c, decoder_flaw its) {
    const uint8_t *bytes = (const uint8_t *)qc_input(c->call, "packed")->data + c->n * c->k / 2;
    EACH(k) {
        int code = bytes[k / 2] >> (k + (its == NIBBLES_IN_OTHER_ORDER)) % 2 * 4 & 15;
        c->code[k] = its == SUBNORMAL_CODES_FLUSHED && code % 8 == 1 ? 0 : E2M1[code];
        c->code[k] = its == ONE_WRONG_LEVEL && code == 7 ? 5 : c->code[k];
    }
}

/* A read past the last scale is masked, and gives the byte 0. */
static uint8_t scale_byte(const column *c, const qc_tensor *scales, decoder_flaw its,
                          int64_t group) {
    int64_t width = scales->shape[1];
    int64_t n = c->n;
    int64_t index = n * (its == SCALE_ROWS_PADDED ? round_up(width, 8) : width) +
                    (its == GROUPS_TWICE_AS_LONG ? group / 2 : group);
    if (its == SCALES_SWIZZLED) {
        index = 512 * (n / 128 * ceil_div(width, 4) + group / 4) + 16 * (n % 32) +
                4 * (n % 128 / 32) + group % 4;
    }
    return index < scales->shape[0] * width ? ((const uint8_t *)scales->data)[index] : 0;
}

static float from_e8m0(uint8_t byte, decoder_flaw its) {
    switch (its) {
    case BIAS_OF_128:
        return ldexpf(1, byte - 128);
    case EXPONENT_SHIFTED_IN:
        return byte == 255 ? NAN : f32_from_bits((uint32_t)byte << 23);
    case BYTE_255_INFINITE:
        return ldexpf(1, byte - 127);
    case EXPONENT_SIGNED:
        return ldexpf(1, (int8_t)byte - 127);
    case EXPONENT_IN_F16:
        return round_float(QC_F16, ldexpf(1, byte - 127));
    default:
        return byte == 255 ? NAN : ldexpf(1, byte - 127);
    }
}

static void fill_scales(const column *c, int64_t group, int64_t length, float scale) {
    for (int64_t k = group * length; k < (group + 1) * length; k++) {
        c->scale[k] = scale;
    }
}

static void read_mx(const column *c, decoder_flaw its) {
    const qc_tensor *scales = qc_input(c->call, "scales");
    const uint8_t *codes = qc_input(c->call, "codes")->data;
    int64_t groups = c->k / 32;
    if (codes) {
        EACH(k) {
            c->code[k] = from_e4m3(codes[c->n * c->k + k], its);
        }
    } else {
        read_e2m1_codes(c, its);
    }
    for (int64_t group = 0; group < groups; group++) {
        fill_scales(c, group, 32, from_e8m0(scale_byte(c, scales, its, group), its));
    }
    /* A tile of 128 inputs masks x and the codes past K, but loads the next scale all the same. */
    if (its == SCALE_TAIL_UNMASKED && groups % 4 != 0) {
        c->code[0] += 0 * from_e8m0(((const uint8_t *)scales->data)[(c->n + 1) * groups], its);
    }
}

static float nvfp4_scale(const column *c, decoder_flaw its, uint8_t byte) {
    if (its == NARROW_PATH_RAW_SCALES && c->call->m == 1 && c->call->n < 8 && c->k >= 512) {
        return byte;
    }
    byte &= its == SCALE_LOSES_LAST_BIT ? 0xfe : 0xff;
    return from_e4m3(byte, its == SUBNORMAL_SCALES_FLUSHED ? SUBNORMAL_CODES_FLUSHED : NO_FLAW);
}

static void read_nvfp4(const column *c, decoder_flaw its) {
    const qc_tensor *scales = qc_input(c->call, "scales");
    float whole = tensor_float(qc_input(c->call, "tensor_scale"), 0);
    whole = its == TENSOR_SCALE_LEFT_OUT ? 1 : whole;
    whole = its == TENSOR_SCALE_DIVIDES ? 1 / whole : whole;
    whole = its == TENSOR_SCALE_TWICE ? whole * whole : whole;
    read_e2m1_codes(c, its);
    for (int64_t group = 0; group < c->k / 16; group++) {
        fill_scales(c, group, 16, nvfp4_scale(c, its, scale_byte(c, scales, its, group)) * whole);
    }
}

static void read_nf4(const column *c, decoder_flaw its) {
    const uint8_t *bytes = qc_input(c->call, "packed")->data;
    const qc_tensor *absmax = qc_input(c->call, "absmax");
    int64_t size = its == BLOCKS_OF_64 ? 64 : c->call->group_size;
    bool is_fp4 = strcmp(qc_parameter(c->call, "quant_type")->text, "fp4") == 0;
    float table[16];
    for (int code = 0; code < 16; code++) {
        table[code] = is_fp4 != (its == OTHER_TABLE) ? FP4_TWELFTHS[code] / 12 : NF4[code];
        table[code] = its == TABLE_TO_FOUR_PLACES ? rintf(table[code] * 1e4f) / 1e4f : table[code];
    }
    table[12] = its == ONE_WRONG_LEVEL ? 0.4047f : table[12];
    EACH(k) {
        int64_t i = c->n * c->k + k;
        int64_t block = its == BLOCKS_RESTART_IN_EACH_ROW ? (i - k) / size + k / size : i / size;
        c->code[k] = table[bytes[i / 2] >> (i + (its != NIBBLES_IN_OTHER_ORDER)) % 2 * 4 & 15];
        c->scale[k] = tensor_float(absmax, min_i64(block, absmax->shape[0] - 1));
    }
}

void read_float_format(const column *c, int flaw) {
    memset(c->zero, 0, (size_t)c->k * sizeof *c->zero);
    if (strcmp(c->call->format, "fp8") == 0) {
        read_fp8(c, flaw);
    } else if (strcmp(c->call->format, "nvfp4") == 0) {
        read_nvfp4(c, flaw);
    } else if (strcmp(c->call->format, "nf4") == 0) {
        read_nf4(c, flaw);
    } else {
        read_mx(c, flaw);
    }
}

void read_any_column(const column *c, int flaw) {
    (tensor_present(qc_input(c->call, "blocks")) ? read_gguf : read_float_format)(c, flaw);
}

void scale_and_subtract(const column *c) {
    EACH(k) {
        c->weight[k] = c->code[k] * c->scale[k] - c->zero[k];
    }
}

qc_status run_decoder(const qc_call *call, qc_error *error) {
    const product_steps *steps = call->context;
    const qc_tensor *weight = qc_output(call, "weight");
    float *arrays = calloc(4 * (size_t)call->k, sizeof *arrays);
    int32_t *groups = calloc((size_t)call->k, sizeof *groups);
    bool allocated = arrays && groups;
    for (int64_t k = 0; allocated && k < call->k; k++) {
        groups[k] = (int32_t)(k / call->group_size);
    }
    for (int64_t n = 0; allocated && n < call->n; n++) {
        const column c = {call,
                          n,
                          call->k,
                          .group = groups,
                          .code = arrays,
                          .zero = arrays + call->k,
                          .scale = arrays + 2 * call->k,
                          .weight = arrays + 3 * call->k};
        steps->read_column(&c, steps->flaw);
        scale_and_subtract(&c);
        for (int64_t k = 0; k < call->k; k++) {
            tensor_set_float(weight, n * call->k + k, c.weight[k]);
        }
    }
    free(groups);
    free(arrays);
    return allocated ? QC_OK : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
}
