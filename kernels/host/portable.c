/* Loops are free of branches, so that the compiler can vectorize them for the processor's baseline
 * instruction set. */
#include "kernels/host/portable.h"

#include "base/half.h"
#include "base/sizes.h"
#include "kernels/host/bits.h"

enum {
    STAGE = 256 /* values widened on the stack at a time */
};

static inline uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float widen_f16(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t moved = (uint32_t)magnitude << 13;
    uint32_t normal = choose(magnitude >= 0x7c00, moved | 0x7f800000, moved + ((127 - 15) << 23));
    uint32_t bits = choose(magnitude < 0x0400, f32_bits((float)magnitude * 0x1p-24f), normal);
    return f32_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

/* Adding 2^13 times the value's binade pushes out the bits that f16 lacks. */
static inline float round_to_f16(float value) {
    float magnitude = fabsf(value);
    uint32_t binade =
        choose(magnitude < 0x1p-14f, f32_bits(0x1p-14f), f32_bits(value) & 0x7f800000);
    float anchor = f32_from_bits(binade) * 0x1p13f;
    float rounded = (magnitude + anchor) - anchor;
    uint32_t bits = choose(magnitude >= 65520.0f, 0x7f800000, f32_bits(rounded));
    return f32_from_bits(bits | (f32_bits(value) & 0x80000000));
}

static inline float round_to_bf16(float value) {
    uint32_t bits = f32_bits(value);
    bits = choose(isnan(value), bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1));
    return f32_from_bits(bits & 0xffff0000);
}

static void widen(qc_dtype dtype, const void *from, float *to, int64_t count) {
    assert(is_float_dtype(dtype));
    const uint16_t *halves = from;
    if (dtype == QC_F32) {
        memcpy(to, from, (size_t)count * sizeof *to);
        return;
    }
    if (dtype == QC_F16) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            to[i] = widen_f16(halves[i]);
        }
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        to[i] = bf16_to_f32(halves[i]);
    }
}

static void narrow(qc_dtype dtype, const float *from, void *to, int64_t count) {
    assert(is_float_dtype(dtype));
    uint16_t *halves = to;
    if (dtype == QC_F32) {
        memcpy(to, from, (size_t)count * sizeof *from);
    } else if (dtype == QC_F16) {
        for (int64_t i = 0; i < count; i++) {
            halves[i] = f32_to_f16(from[i]);
        }
    } else {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            halves[i] = (uint16_t)(f32_bits(round_to_bf16(from[i])) >> 16);
        }
    }
}

static void round_values(qc_dtype dtype, float *values, int64_t count) {
    if (dtype == QC_F16) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            values[i] = round_to_f16(values[i]);
        }
    }
    if (dtype == QC_BF16) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            values[i] = round_to_bf16(values[i]);
        }
    }
}

/* Among floats of one sign, magnitudes are ordered as their bits are, with NaN on top. */
static value_range range(qc_dtype dtype, const void *values, int64_t count) {
    int32_t above = 0;
    int32_t below = 0;
    for (int64_t first = 0; first < count; first += STAGE) {
        float staged[STAGE];
        int64_t length = min_i64(count - first, STAGE);
        widen(dtype, float_address(values, dtype, first), staged, length);
#pragma omp simd reduction(max : above, below)
        for (int64_t i = 0; i < length; i++) {
            int32_t bits = (int32_t)f32_bits(staged[i]);
            int32_t negated = bits ^ INT32_MIN;
            above = bits > above ? bits : above;
            below = negated > below ? negated : below;
        }
    }
    float low = -f32_from_bits((uint32_t)below);
    float high = f32_from_bits((uint32_t)above);
    return (value_range){low, high, isfinite(low) && isfinite(high)};
}

static void encode(qc_dtype dtype, const void *values, const code_grid *grid, uint8_t *codes,
                   int64_t count) {
    const float whole_steps = 0x1.8p23f; /* where f32 has a step of 1, so that a sum is a rint */
    const code_grid g = *grid;
    const float low = (float)g.low;
    const float high = (float)g.high;
    for (int64_t first = 0; first < count; first += STAGE) {
        float staged[STAGE];
        int64_t length = min_i64(count - first, STAGE);
        widen(dtype, float_address(values, dtype, first), staged, length);
#pragma omp simd
        for (int64_t i = 0; i < length; i++) {
            float level = staged[i] / g.scale + g.shift;
            uint32_t clamped = choose(level < low, f32_bits(low),
                                      choose(level > high, f32_bits(high), f32_bits(level)));
            codes[first + i] =
                (uint8_t)(f32_bits(f32_from_bits(clamped) + whole_steps) + (uint32_t)g.offset);
        }
    }
}

static void multiply(float *values, float factor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] *= factor;
    }
}

static void decode(qc_dtype dtype, const uint8_t *codes, float zero, float scale, float *values,
                   int64_t count) {
    bool exact = dtype == QC_F32 || differences_are_exact(zero);
    float factor = exact ? scale : 1.0f;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] = ((float)codes[i] - zero) * factor;
    }
    if (!exact) {
        round_values(dtype, values, count);
        multiply(values, scale, count);
    }
    round_values(dtype, values, count);
}

static double square_sum(const float *values, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) {
        sum += (double)values[i] * (double)values[i];
    }
    return sum;
}

static void divide(float *values, float divisor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] /= divisor;
    }
}

/* The first two stages together, since their runs are too short for a loop. */
static void mix_fours(float *values, int64_t count) {
    for (float *run = values; run < values + count; run += 4) {
        const float first[4] = {run[0] + run[1], run[0] - run[1], run[2] + run[3], run[2] - run[3]};
        run[0] = first[0] + first[2];
        run[1] = first[1] + first[3];
        run[2] = first[0] - first[2];
        run[3] = first[1] - first[3];
    }
}

static void hadamard(float *values, int64_t block, float scale, int64_t count) {
    if (block >= 4) {
        mix_fours(values, count);
    }
    for (int64_t half = block >= 4 ? 4 : 1; half < block; half *= 2) {
        for (float *run = values; run < values + count; run += 2 * half) {
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                float a = run[i];
                float b = run[i + half];
                run[i] = a + b;
                run[i + half] = a - b;
            }
        }
    }
    multiply(values, scale, count);
}

/* All the binary searches advance together, so that none waits for its own last step. */
static void classify(const float *values, const float *boundaries, int bits, uint8_t *codes,
                     int64_t count) {
    memset(codes, 0, (size_t)count);
    for (int step = 1 << (bits - 1); step; step /= 2) {
        const float *middles = boundaries + step - 1;
        for (int64_t i = 0; i < count; i++) {
            codes[i] += (uint8_t)choose(middles[codes[i]] < values[i], (uint32_t)step, 0);
        }
    }
}

static void look_up(const uint8_t *codes, const float *table, int bits, float *values,
                    int64_t count) {
    (void)bits;
    for (int64_t i = 0; i < count; i++) {
        values[i] = table[codes[i]];
    }
}

const host_primitives portable_primitives = {
    .name = "portable",
    .name_with_blas = "panels",
    .widen = widen,
    .narrow = narrow,
    .round = round_values,
    .range = range,
    .encode = encode,
    .decode = decode,
    .square_sum = square_sum,
    .divide = divide,
    .hadamard = hadamard,
    .classify = classify,
    .look_up = look_up,
    .pack = portable_pack,
    .unpack = portable_unpack,
    .transpose_bytes = portable_transpose_bytes,
    .transpose_words = portable_transpose_words,
};
