#include "tests/specimens/x_kernels.h"

#include "base/sizes.h"

x_operand quantized;

typedef struct job {
    const qc_call *call;
    x_steps steps;
    const float *x;
    int64_t m, k, length; /* the last is a block's */
    float tensor_scale;
} job;

static job job_for(const qc_call *call, const float *x) {
    const x_steps *steps = call->context;
    return (job){call, *steps, x, call->m, call->k, steps->block < 0 ? call->k : steps->block, 1};
}

static bool has(const job *j, x_habit habit) {
    return j->steps.habit == habit;
}

typedef struct range {
    float low, high, peak;
} range;

static range range_of(const job *j, int64_t m, int64_t start) {
    bool is_tensor = j->steps.block == TENSOR || has(j, SHARES_IN_TENSOR);
    int64_t length = has(j, SHARES_IN_ROW) ? j->k : j->length << has(j, SHARES_IN_PAIRS);
    start -= start % length;
    int64_t count = min_i64(length, j->k - start);
    count -= has(j, SKIPS_TAIL) ? count % 16 : 0;
    range r = {0};
    for (int64_t row = is_tensor ? 0 : m; row < (is_tensor ? j->m : m + 1); row++) {
        for (int64_t i = 0; i < count; i++) {
            float value = j->x[row * j->k + start + i];
            if ((has(j, SKIPS_LAST_LANE) && i % 32 == 31) ||
                (has(j, SKIPS_UPPER_LANES) && i % 32 >= 16) ||
                (has(j, SKIPS_LANES_5_AND_22) && (i % 32 == 5 || i % 32 == 22))) {
                continue;
            }
            r.low = value < r.low ? value : r.low;
            r.high = value > r.high ? value : r.high;
            r.peak = (has(j, LACKS_ABS) ? value : fabsf(value)) > fabsf(r.peak) ? value : r.peak;
        }
    }
    return r;
}

static float largest_level(const job *j) {
    static const float levels[] = {[INT8] = 127, [UINT8] = 255, [E4M3] = 448, [MXFP8] = 448,
                                   [MXFP4] = 6,  [NVFP4] = 6,   [Q8_0] = 127, [Q8_K] = 127};
    if (has(j, DIVIDES_BY_128) || has(j, DIVIDES_BY_127_AND_A_HALF)) {
        return has(j, DIVIDES_BY_128) ? 128 : 127.5f;
    }
    return levels[j->steps.element];
}

static float power_of_two_above(float value) {
    return value > 0 ? exp2f((float)ceil(log2((double)value))) : 0;
}

/* The codes come from `step`, and `stored` is kept. */
typedef struct block_scale {
    float stored, step, zero;
} block_scale;

static block_scale plain_scale(const job *j, range r) {
    float width = j->steps.element == UINT8 ? r.high - r.low : fabsf(r.peak);
    width = has(j, FLOORS_MAXIMUM) ? fmaxf(width, 1e-4f) : width;
    width += has(j, ADDS_EPSILON) ? 1e-6f : 0;
    float scale = has(j, MULTIPLIES) ? width * (1 / largest_level(j)) : width / largest_level(j);
    scale = has(j, KEEPS_SCALE_IN_BF16) ? round_float(QC_BF16, scale) : scale;
    scale = has(j, KEEPS_POWER_OF_TWO) ? power_of_two_above(scale) : scale;
    float zero = j->steps.element == UINT8 && scale != 0 ? -r.low / scale : 0;
    return (block_scale){scale, scale,
                         fminf(has(j, TRUNCATES_ZERO_POINT) ? truncf(zero) : rintf(zero), 255)};
}

static block_scale find_scale(const job *j, int64_t m, int64_t start) {
    const float *given = qc_input(j->call, "x_scales")->data;
    const uint8_t *given_zero = qc_input(j->call, "x_zeros")->data;
    if (given) {
        return (block_scale){*given, *given, given_zero ? (float)*given_zero : 0};
    }
    range r = range_of(j, m, start);
    float largest = fabsf(r.peak);
    float top = largest_level(j);
    float scale = 0x1p-127f;
    switch (j->steps.element) {
    case MXFP8:
    case MXFP4:
        if (largest > 0 && isfinite(largest)) {
            scale = has(j, ROUNDS_EXPONENT_UP) ? power_of_two_above(largest / top)
                                               : ldexpf(1, ilogbf(largest) - ilogbf(top));
        }
        return (block_scale){fmaxf(scale, 0x1p-127f), fmaxf(scale, 0x1p-127f)};
    case NVFP4:
        scale = largest == 0 ? 1 : fmaxf(largest / (top * j->tensor_scale), 0x1p-9f);
        scale = from_e4m3(to_e4m3(scale, QUANTIZES_RIGHTLY), NO_FLAW);
        return (block_scale){scale, scale * j->tensor_scale};
    case Q8_0:
        return (block_scale){round_float(QC_F16, largest / top), largest / top};
    case Q8_K:
        return (block_scale){-r.peak / top, -r.peak / top};
    default:
        return plain_scale(j, r);
    }
}

static float find_level(const job *j, block_scale scale, float value) {
    x_element element = j->steps.element;
    float steps =
        has(j, MULTIPLIES) || element == Q8_0 ? value * (1 / scale.step) : value / scale.step;
    steps = has(j, DIVIDES_ROUGHLY) ? steps * (1 - 0x1p-23f) : steps;
    steps = scale.step == 0 && !has(j, DIVIDES_BY_ZERO) ? 0 * value : steps;
    quantizer_flaw rounding = has(j, TRUNCATES) ? CODES_TRUNCATED : QUANTIZES_RIGHTLY;
    rounding = has(j, TIES_GO_AWAY) || element == Q8_0 ? OTHER_TIES : rounding;
    rounding = has(j, LACKS_CLAMP) ? NO_SATURATION : rounding;
    if (isnan(steps)) {
        return steps;
    }
    if (element == MXFP4 || element == NVFP4) {
        return E2M1[to_e2m1(steps, rounding)];
    }
    if (element == E4M3 || element == MXFP8) {
        decoder_flaw its = has(j, FLUSHES_CODES) ? SUBNORMAL_CODES_FLUSHED : NO_FLAW;
        return from_e4m3(to_e4m3(steps, rounding), has(j, CLAMPS_TO_240) ? CLIPPED_TO_240 : its);
    }
    float level = rounding == OTHER_TIES ? roundf(steps) : rintf(steps);
    level = (has(j, TRUNCATES) ? truncf(steps) : level) + scale.zero;
    if (has(j, LACKS_CLAMP)) {
        return (float)(int8_t)(int32_t)fmaxf(fminf(level, 1e9f), -1e9f);
    }
    return element == UINT8 ? fmaxf(fminf(level, 255), 0) : fmaxf(fminf(level, 127), -128);
}

static void find_tensor_scale(job *j) {
    const float *given = qc_input(j->call, "x_tensor_scale")->data;
    float largest = 0;
    for (int64_t i = 0; j->steps.element == NVFP4 && i < j->m * j->k; i++) {
        largest = fmaxf(largest, fabsf(j->x[i]));
    }
    j->tensor_scale = largest / 2688 == 0 ? 1 : largest / 2688;
    j->tensor_scale = given ? *given : j->tensor_scale;
}

static void quantize_x(job *j) {
    find_tensor_scale(j);
    block_scale scale = {0};
    for (int64_t i = 0; i < j->m * j->k; i++) {
        bool starts_block = j->steps.block == TENSOR ? i == 0 : i % j->k % j->length == 0;
        scale = starts_block ? find_scale(j, i / j->k, i % j->k) : scale;
        quantized.level[i] = find_level(j, scale, j->x[i]);
        quantized.zero[i] = scale.zero;
        quantized.scale[i] = scale.stored;
    }
}

static float given_level(const job *j, const uint8_t *codes, int64_t i) {
    switch (j->steps.element) {
    case MXFP4:
    case NVFP4:
        return E2M1[codes[i / 2] >> (i + has(j, SWAPS_NIBBLES)) % 2 * 4 & 15];
    case E4M3:
    case MXFP8:
        return from_e4m3(codes[i], has(j, READS_FNUZ) ? READ_AS_FNUZ : NO_FLAW);
    default:
        return j->steps.element == UINT8 || has(j, READS_UNSIGNED) ? (float)codes[i]
                                                                   : (float)(int8_t)codes[i];
    }
}

static float given_scale(const qc_tensor *scales, int64_t index) {
    if (is_float_dtype(scales->dtype)) {
        return tensor_float(scales, index);
    }
    uint8_t byte = ((const uint8_t *)scales->data)[index];
    return scales->dtype == QC_E4M3 ? from_e4m3(byte, NO_FLAW) : ldexpf(1, byte - 127);
}

static void read_given_x(job *j) {
    const uint8_t *codes = qc_input(j->call, "x")->data;
    const qc_tensor *scales = qc_input(j->call, "x_scales");
    const uint8_t *zeros = qc_input(j->call, "x_zeros")->data;
    const float *tensor_scale = qc_input(j->call, "x_tensor_scale")->data;
    if (has(j, ASSERTS_ALIGNMENT) && j->m == 1 && (uintptr_t)codes % 4 != 0) {
        abort();
    }
    j->tensor_scale = tensor_scale ? *tensor_scale : 1;
    for (int64_t i = 0; i < j->m * j->k; i++) {
        int64_t row = j->steps.block == TENSOR ? 0 : i / j->k;
        int64_t index = row * scales->shape[1] + i % j->k / j->length;
        quantized.level[i] = given_level(j, codes, i);
        quantized.zero[i] = zeros ? (float)zeros[index] : 0;
        quantized.scale[i] = given_scale(scales, index);
    }
}

/* The scale of the block with this index, counting row by row. */
static float scale_of_block(const job *j, const float *scales, int64_t index) {
    int64_t blocks = ceil_div(j->k, j->length);
    return scales[index / blocks * j->k + index % blocks * j->length];
}

static float scale_to_apply(const job *j, const float *scales, int64_t m, int64_t k) {
    int64_t block = k / j->length;
    float own = scales[m * j->k + k];
    switch (j->steps.habit) {
    case TAKES_EARLIER_SCALE:
        return scales[m * j->k + max_i64(k - j->length, 0)];
    case TRANSPOSES_SCALES:
        return scale_of_block(j, scales, block * j->m + m);
    case INDEXES_FOR_TALLER_TILE:
        return j->m <= 64 ? scales[(m / 32 * 32 + m % 16) * j->k + k] : own;
    case SPILLS_SIGNIFICAND: {
        /* Four exponents are shifted into one word unmasked, so each is ORed with the top of the
         * next scale's significand. */
        bool has_next = block % 4 != 3 && (block + 1) * j->length < j->k;
        uint32_t next = has_next ? f32_bits(scales[m * j->k + (block + 1) * j->length]) : 0;
        return f32_from_bits(f32_bits(own) | (next >> 15 & 0xff) << 23);
    }
    case DROPS_SCALE:
        return 1;
    default:
        return own;
    }
}

void take_quantized_x(const column *c) {
    job j = job_for(c->call, c->x);
    (is_float_dtype(qc_input(c->call, "x")->dtype) ? quantize_x : read_given_x)(&j);
    if (has(&j, SKIPS_ONE_ROW) && j.m == 1) {
        return;
    }
    float whole = has(&j, DROPS_TENSOR_SCALE) ? 1 : j.tensor_scale;
    for (int64_t i = 0; i < j.m * j.k; i++) {
        float zero = quantized.zero[has(&j, TAKES_FIRST_ZERO_POINT) ? i % j.k : i];
        zero = has(&j, ADDS_ZERO_POINT) ? -zero : zero;
        zero = has(&j, DROPS_ZERO_POINT) ? 0 : zero;
        float scale = scale_to_apply(&j, quantized.scale, i / j.k, i % j.k) * whole;
        c->x[i] = (quantized.level[i] - zero) * scale;
        c->x[i] = has(&j, DECODES_TO_16_BITS) ? narrow(c, c->x[i]) : c->x[i];
    }
}

/* Returns room for x itself, too. */
static float *allocate(const qc_call *call) {
    size_t count = (size_t)(call->m * call->k);
    float *memory = calloc(4 * count + 1, sizeof *memory);
    if (memory) {
        quantized = (x_operand){memory + count, memory + 2 * count, memory + 3 * count};
    }
    return memory;
}

qc_status run_x_product(const qc_call *call, qc_error *error) {
    float *memory = allocate(call);
    qc_status status =
        memory ? run_product(call, error) : QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    free(memory);
    return status;
}

/* For the plain words, whose scales are f32. */
static void store_quantized(const job *j) {
    uint8_t *codes = j->call->outputs[0].tensor.data;
    float *scales = qc_output(j->call, "x_scales")->data;
    uint8_t *zeros = qc_output(j->call, "x_zeros")->data;
    int64_t blocks = ceil_div(j->k, j->length);
    for (int64_t i = 0; i < j->m * j->k; i++) {
        int64_t row = j->steps.block == TENSOR ? 0 : i / j->k;
        int64_t block = i % j->k / j->length;
        float level = quantized.level[i];
        codes[i] =
            j->steps.element == E4M3 ? to_e4m3(level, QUANTIZES_RIGHTLY) : (uint8_t)(int32_t)level;
        if (scales) {
            scales[has(j, TRANSPOSES_SCALES) ? block * j->m + row : row * blocks + block] =
                quantized.scale[i];
        }
        if (zeros) {
            zeros[row * blocks + block] = (uint8_t)quantized.zero[i];
        }
    }
}

qc_status run_x_quantizer(const qc_call *call, qc_error *error) {
    float *x = allocate(call);
    if (!x) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory");
    }
    bool is_finite = true;
    for (int64_t i = 0; i < call->m * call->k; i++) {
        x[i] = tensor_float(qc_input(call, "x"), i);
        is_finite = is_finite && isfinite(x[i]);
    }
    job j = job_for(call, x);
    if (is_finite) {
        quantize_x(&j);
        store_quantized(&j);
    }
    free(x);
    return is_finite ? QC_OK : QC_FAIL(error, QC_ERROR_VALUE, "x is not finite");
}
