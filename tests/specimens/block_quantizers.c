#include "tests/specimens/block_quantizers.h"

#include "base/sizes.h"

/* `magnitudes` rise with their codes. */
static int nearest_magnitude(const float *magnitudes, int count, float value, quantizer_flaw its) {
    int low = 0;
    for (int step = 64; step > 0; step /= 2) {
        low += low + step < count && magnitudes[low + step] <= value ? step : 0;
    }
    if (low + 1 == count || its == CODES_TRUNCATED) {
        return low;
    }
    float middle = (magnitudes[low] + magnitudes[low + 1]) / 2;
    return low + (value > middle || (value == middle && (its == OTHER_TIES || low % 2)));
}

uint8_t to_e4m3(float value, quantizer_flaw its) {
    static float magnitudes[127];
    for (int code = magnitudes[126] == 0 ? 0 : 127; code < 127; code++) {
        magnitudes[code] = from_e4m3((uint8_t)code, NO_FLAW);
    }
    bool is_nan = isnan(value) || (its == NO_SATURATION && fabsf(value) > 464);
    int code = is_nan ? 127 : nearest_magnitude(magnitudes, 127, fabsf(value), its);
    return (uint8_t)(code | (signbit(value) && !isnan(value) ? 0x80 : 0));
}

uint8_t to_e2m1(float value, quantizer_flaw its) {
    return (uint8_t)(nearest_magnitude(E2M1, 8, fabsf(value), its) | (signbit(value) ? 8 : 0));
}

typedef struct job {
    const qc_call *call;
    const qc_tensor *weight;
    quantizer_flaw its;
    uint8_t *codes;
    void *scales;
} job;

/* The first value of the largest magnitude. */
static float peak_of(const job *j, int64_t start, int64_t count) {
    float peak = 0;
    for (int64_t i = start; i < start + count - (j->its == MAXIMUM_SKIPS_LAST); i++) {
        float value = tensor_float(j->weight, i);
        peak = (j->its == MAXIMUM_LACKS_ABS ? value : fabsf(value)) > fabsf(peak) ? value : peak;
    }
    return peak;
}

static void quantize_fp8_block(const job *j, int64_t first_row, int64_t end_row, int64_t first_k,
                               float *stored) {
    int64_t k = j->call->k;
    int64_t width = min_i64(j->call->group_size, k - first_k);
    float largest = 0;
    for (int64_t n = first_row; n < end_row; n++) {
        largest = fmaxf(largest, fabsf(peak_of(j, n * k + first_k, width)));
    }
    float scale = largest / (j->its == DIVISOR_OF_240 ? 240.0f : 448.0f);
    *stored = scale = scale == 0 && j->its != ZEROS_GIVE_NAN ? 0x1p-23f : scale;
    for (int64_t n = first_row; n < end_row; n++) {
        for (int64_t i = n * k + first_k; i < n * k + first_k + width; i++) {
            float value = tensor_float(j->weight, i);
            j->codes[i] =
                to_e4m3(j->its == TIMES_RECIPROCAL ? value * (1 / scale) : value / scale, j->its);
        }
    }
}

static bool quantize_fp8(const job *j) {
    const qc_call *call = j->call;
    int64_t height = qc_parameter(call, "block_n")->integer;
    float *stored = j->scales;
    height = height < 0 ? call->n : height;
    for (int64_t n = 0; n < call->n; n += height) {
        for (int64_t k = 0; k < call->k; k += call->group_size) {
            quantize_fp8_block(j, n, min_i64(n + height, call->n), k, stored++);
        }
    }
    return true;
}

static void put_e2m1(const job *j, int64_t i, float value) {
    j->codes[i / 2] |= (uint8_t)(to_e2m1(value, j->its) << i % 2 * 4);
}

static bool quantize_mx(const job *j) {
    bool is_fp4 = j->call->bits == 4;
    for (int64_t start = 0; start < j->call->n * j->call->k; start += 32) {
        float largest = fabsf(peak_of(j, start, 32));
        int exponent = -127;
        if (largest > 0) {
            bool steps_up = j->its == EXPONENT_ROUNDED_UP &&
                            ldexpf(largest, -ilogbf(largest)) > (is_fp4 ? 1.5f : 1.75f);
            exponent = (int)max_i64(ilogbf(largest) - (is_fp4 ? 2 : 8) + steps_up, -127);
        }
        ((uint8_t *)j->scales)[start / 32] = (uint8_t)(exponent + 127);
        for (int64_t i = start; i < start + 32; i++) {
            float value = ldexpf(tensor_float(j->weight, i), -exponent);
            if (is_fp4) {
                put_e2m1(j, i, value);
            } else {
                j->codes[i] = to_e4m3(value, j->its);
            }
        }
    }
    return true;
}

static bool quantize_nvfp4(const job *j) {
    const float *given = qc_input(j->call, "given_scale")->data;
    int64_t count = j->call->n * j->call->k;
    float largest = fabsf(peak_of(&(job){j->call, j->weight}, 0, count));
    float whole = largest == 0 ? 1 : largest / 2688;
    whole = given ? *given : whole;
    tensor_set_float(qc_output(j->call, "tensor_scale"), 0,
                     j->its == STORES_INVERSE_TENSOR_SCALE ? 1 / whole : whole);
    for (int64_t start = 0; start < count; start += 16) {
        float ratio = fabsf(peak_of(j, start, 16)) / (6 * whole);
        float least = j->its == LEAST_SCALE_IS_NORMAL ? 0x1p-6f : 0x1p-9f;
        uint8_t byte = to_e4m3(ratio == 0 ? 1 : fmaxf(ratio, least), QUANTIZES_RIGHTLY);
        ((uint8_t *)j->scales)[start / 16] = byte;
        for (int64_t i = start; i < start + 16; i++) {
            put_e2m1(j, i, tensor_float(j->weight, i) / (from_e4m3(byte, NO_FLAW) * whole) + 0.0f);
        }
    }
    return whole >= 0x1p-117f && isfinite(whole);
}

static bool quantize_nf4(const job *j) {
    int64_t count = j->call->n * j->call->k;
    int64_t size = j->call->group_size;
    for (int64_t start = 0; start < count; start += size) {
        int64_t length = min_i64(size, count - start);
        float largest = fabsf(peak_of(j, start, length));
        float divisor = fmaxf(largest, 1e-38f);
        ((float *)j->scales)[start / size] = length < size ? divisor : largest;
        for (int64_t i = start; i < start + length + length % 2; i++) {
            float value = i < count ? tensor_float(j->weight, i) : 0;
            value = length < size ? value / divisor : value * (1 / divisor);
            int code = 0;
            for (int bound = 0; bound < 15; bound++) {
                float middle = (NF4[bound] + NF4[bound + 1]) / 2;
                code += value > middle || (value == middle && j->its == OTHER_TIES);
            }
            j->codes[i / 2] |= (uint8_t)(code << (i + 1) % 2 * 4);
        }
    }
    return true;
}

/* q4_0 and q8_0. */
static bool quantize_gguf(const job *j) {
    bool is_q4 = j->call->bits == 4;
    uint8_t *block = j->codes;
    for (int64_t start = 0; start < j->call->n * j->call->k; start += 32) {
        float peak = peak_of(j, start, 32);
        peak = !is_q4 || j->its == PEAK_LOSES_SIGN ? fabsf(peak) : peak;
        float scale = peak / (is_q4 ? -8.0f : 127.0f);
        uint16_t half = f32_to_f16(scale);
        if (isinf(f16_to_f32(half))) {
            return false;
        }
        memcpy(block, &half, sizeof half);
        scale = j->its == CODES_FROM_ROUNDED_SCALE ? f16_to_f32(half) : scale;
        float factor = scale == 0 ? 0 : 1 / scale;
        for (int i = 0; isfinite(factor) && i < 32; i++) {
            float value = tensor_float(j->weight, start + i);
            if (is_q4) {
                float moved = j->its == FUSES_MULTIPLY_ADD ? fmaf(value, factor, 8.5f)
                                                           : value * factor + 8.5f;
                block[2 + i % 16] |= (uint8_t)((int)fmaxf(fminf(moved, 15), 0) << i / 16 * 4);
            } else {
                float code = (j->its == OTHER_TIES ? rintf : roundf)(value * factor);
                block[2 + i] = (uint8_t)(int)fmaxf(fminf(code, 127), -128);
            }
        }
        block += is_q4 ? 18 : 34;
    }
    return true;
}

qc_status run_block_quantizer(const qc_call *call, qc_error *error) {
    static const struct {
        const char *prefix;
        bool (*quantize)(const job *j);
    } families[] = {{"fp8", quantize_fp8},
                    {"mx", quantize_mx},
                    {"nvfp4", quantize_nvfp4},
                    {"nf4", quantize_nf4},
                    {"q", quantize_gguf}};
    const qc_tensor *codes = &call->outputs[0].tensor;
    const job j = {call, qc_input(call, "weight"), *(const quantizer_flaw *)call->context,
                   codes->data, call->outputs[1].tensor.data};
    for (int64_t i = 0; i < call->n * call->k; i++) {
        if (!isfinite(tensor_float(j.weight, i))) {
            return QC_FAIL(error, QC_ERROR_VALUE, "a weight is not finite");
        }
    }
    memset(codes->data, 0, (size_t)(codes->shape[0] * (codes->rank > 1 ? codes->shape[1] : 1)));
    size_t family = 0;
    while (strncmp(call->format, families[family].prefix, strlen(families[family].prefix)) != 0) {
        family++;
    }
    return families[family].quantize(&j)
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE, "a scale is out of range");
}
