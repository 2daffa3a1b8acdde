/* The primitives for any vector width. What is left after the last whole vector goes to the
 * portable version, which rounds in the same way. */
#ifndef KERNELS_X86_PRIMITIVES_TEMPLATE_H
#define KERNELS_X86_PRIMITIVES_TEMPLATE_H

#include "base/half.h"
#include "kernels/host/portable.h"
#include "kernels/x86/level.h"

INLINE int64_t whole_vectors(int64_t count) {
    return count & -(int64_t)LANES;
}

/* In the upper halves of the lanes. */
INLINE vec_u32 vec_to_bf16(vec_f32 values) {
    vec_u32 bits = (vec_u32)values;
    vec_u32 is_nan = (vec_u32)((vec_i32)(bits & 0x7fffffff) > 0x7f800000);
    vec_u32 rounded = bits + 0x7fff + (bits >> 16 & 1);
    return ((rounded & ~is_nan) | ((bits | 0x400000) & is_nan)) & 0xffff0000;
}

INLINE vec_f32 vec_load_as(qc_dtype dtype, const void *data, int64_t index) {
    if (dtype == QC_F32) {
        return vec_load((const float *)data + index);
    }
    const uint16_t *halves = (const uint16_t *)data + index;
    return dtype == QC_F16 ? vec_load_f16(halves)
                           : (vec_f32)((vec_u32)vec_load_halves(halves) << 16);
}

INLINE vec_f32 vec_round(qc_dtype dtype, vec_f32 values) {
    if (dtype == QC_F16) {
        uint16_t halves[LANES];
        vec_store_f16(halves, values);
        return vec_load_f16(halves);
    }
    return dtype == QC_BF16 ? (vec_f32)vec_to_bf16(values) : values;
}

static void widen(qc_dtype dtype, const void *from, float *to, int64_t count) {
    assert(is_float_dtype(dtype));
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store(to + i, vec_load_as(dtype, from, i));
    }
    if (whole < count) {
        portable_primitives.widen(dtype, float_address(from, dtype, whole), to + whole,
                                  count - whole);
    }
}

static void narrow(qc_dtype dtype, const float *from, void *to, int64_t count) {
    assert(is_float_dtype(dtype));
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_f32 values = vec_load(from + i);
        if (dtype == QC_F32) {
            vec_store((float *)to + i, values);
        } else if (dtype == QC_F16) {
            vec_store_f16((uint16_t *)to + i, values);
        } else {
            vec_store_halves((uint16_t *)to + i, (vec_i32)(vec_to_bf16(values) >> 16));
        }
    }
    if (whole < count) {
        portable_primitives.narrow(dtype, from + whole, float_address(to, dtype, whole),
                                   count - whole);
    }
}

static void round_values(qc_dtype dtype, float *values, int64_t count) {
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; dtype != QC_F32 && i < whole; i += LANES) {
        vec_store(values + i, vec_round(dtype, vec_load(values + i)));
    }
    portable_primitives.round(dtype, values + whole, count - whole);
}

INLINE float largest_lane(vec_i32 magnitudes) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        vec_f32 partners = vec_swap_lanes((vec_f32)magnitudes, distance);
        magnitudes = vec_max_int(magnitudes, (vec_i32)partners);
    }
    return ((vec_f32)magnitudes)[0];
}

/* As integers, magnitudes keep their order and NaN is on top. The last vector may overlap. */
static value_range range(qc_dtype dtype, const void *values, int64_t count) {
    if (count < LANES) {
        return portable_primitives.range(dtype, values, count);
    }
    vec_i32 last = (vec_i32)vec_load_as(dtype, values, count - LANES);
    vec_i32 above = vec_max_int(last, (vec_i32){0});
    vec_i32 below = vec_max_int(last ^ INT32_MIN, (vec_i32){0});
    for (int64_t i = 0; i < count - LANES; i += LANES) {
        vec_i32 bits = (vec_i32)vec_load_as(dtype, values, i);
        above = vec_max_int(above, bits);
        below = vec_max_int(below, bits ^ INT32_MIN);
    }
    float low = -largest_lane(below);
    float high = largest_lane(above);
    return (value_range){low, high, isfinite(low) && isfinite(high)};
}

static void encode(qc_dtype dtype, const void *values, const code_grid *grid, uint8_t *codes,
                   int64_t count) {
    const code_grid g = *grid;
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_f32 levels = vec_load_as(dtype, values, i) / g.scale + g.shift;
        vec_i32 nearest =
            vec_rint_within(levels, vec_splat((float)g.low), vec_splat((float)g.high));
        vec_store_bytes(codes + i, nearest + g.offset);
    }
    if (whole < count) {
        portable_primitives.encode(dtype, float_address(values, dtype, whole), grid, codes + whole,
                                   count - whole);
    }
}

static void decode(qc_dtype dtype, const uint8_t *codes, float zero, float scale, float *values,
                   int64_t count) {
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_f32 steps = vec_round(dtype, vec_to_float(vec_load_bytes(codes + i)) - zero);
        vec_store(values + i, vec_round(dtype, steps * scale));
    }
    if (whole < count) {
        portable_primitives.decode(dtype, codes + whole, zero, scale, values + whole,
                                   count - whole);
    }
}

static double square_sum(const float *values, int64_t count) {
    vec_f64 sums[2] = {{0}};
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        UNROLLED for (int half = 0; half < 2; half++) {
            vec_f64 wide = vec_load_as_f64(values + i + half * LANES / 2);
            sums[half] += wide * wide;
        }
    }
    double sum = portable_primitives.square_sum(values + whole, count - whole);
    for (int lane = 0; lane < LANES / 2; lane++) {
        sum += sums[0][lane] + sums[1][lane];
    }
    return sum;
}

static void divide(float *values, float divisor, int64_t count) {
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store(values + i, vec_load(values + i) / divisor);
    }
    portable_primitives.divide(values + whole, divisor, count - whole);
}

/* The stages whose partners share a vector. a - b is a + (-b), exactly. */
INLINE vec_f32 mix_lanes(vec_f32 values, int64_t block) {
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        if (half < block) {
            vec_i32 signs = ((vec_lane_numbers() & half) != 0) & INT32_MIN;
            values = vec_swap_lanes(values, half) + (vec_f32)((vec_i32)values ^ signs);
        }
    }
    return values;
}

/* `stages` stages, from the one whose partners are `half` apart, in one pass over the values. */
INLINE void mix_vectors(float *values, int64_t half, int stages, int64_t count) {
    const int ways = 1 << stages;
    for (float *run = values; run < values + count; run += ways * half) {
        for (int64_t i = 0; i < half; i += LANES) {
            vec_f32 parts[8];
            UNROLLED for (int way = 0; way < ways; way++) {
                parts[way] = vec_load(run + i + way * half);
            }
            UNROLLED for (int distance = 1; distance < ways; distance *= 2) {
                UNROLLED for (int way = 0; way < ways; way++) {
                    if (!(way & distance)) {
                        vec_f32 first = parts[way];
                        parts[way] = first + parts[way + distance];
                        parts[way + distance] = first - parts[way + distance];
                    }
                }
            }
            UNROLLED for (int way = 0; way < ways; way++) {
                vec_store(run + i + way * half, parts[way]);
            }
        }
    }
}

static void hadamard(float *values, int64_t block, float scale, int64_t count) {
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store(values + i, mix_lanes(vec_load(values + i), block));
    }
    int64_t half = LANES;
    for (; half * 8 <= block; half *= 8) {
        mix_vectors(values, half, 3, count);
    }
    for (; half < block; half *= 2) {
        mix_vectors(values, half, 1, count);
    }
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store(values + i, vec_load(values + i) * scale);
    }
    if (whole < count) {
        portable_primitives.hadamard(values + whole, block, scale, count - whole);
    }
}

enum {
    NEAR_LEVELS = 4 /* of a search, whose boundaries fit a register each */
};

/* A binary search, a bit at a time. A true comparison is -1. */
INLINE vec_i32 classify_vector(vec_f32 values, const vec_f32 *near, const float *boundaries,
                               int bits) {
    vec_i32 codes = -(near[0] < values);
    UNROLLED for (int level = 1; level < NEAR_LEVELS; level++) {
        if (level < bits) {
            codes = codes + codes - (vec_permute(near[level], codes) < values);
        }
    }
    for (int left = bits - NEAR_LEVELS; left > 0; left--) {
        vec_f32 middles = vec_gather(boundaries + (1 << (left - 1)) - 1, codes << left);
        codes = codes + codes - (middles < values);
    }
    return codes;
}

static void classify(const float *values, const float *boundaries, int bits, uint8_t *codes,
                     int64_t count) {
    vec_f32 near[NEAR_LEVELS] = {{0}};
    for (int level = 0; level < NEAR_LEVELS && level < bits; level++) {
        for (int lane = 0; lane < LANES; lane++) {
            near[level][lane] =
                boundaries[((lane % (1 << level) * 2 + 1) << (bits - level - 1)) - 1];
        }
    }
    int64_t whole = whole_vectors(count);
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store_bytes(codes + i, classify_vector(vec_load(values + i), near, boundaries, bits));
    }
    portable_primitives.classify(values + whole, boundaries, bits, codes + whole, count - whole);
}

static void look_up(const uint8_t *codes, const float *table, int bits, float *values,
                    int64_t count) {
    int64_t whole = bits <= 4 ? whole_vectors(count) : 0;
    for (int64_t i = 0; i < whole; i += LANES) {
        vec_store(values + i, vec_look_up(table, vec_load_bytes(codes + i)));
    }
    if (whole < count) {
        portable_primitives.look_up(codes + whole, table, bits, values + whole, count - whole);
    }
}

#define VECTOR_PRIMITIVES                                                                          \
    {                                                                                              \
        .widen = widen, .narrow = narrow, .round = round_values, .range = range, .encode = encode, \
        .decode = decode, .square_sum = square_sum, .divide = divide, .hadamard = hadamard,        \
        .classify = classify, .look_up = look_up, .pack = avx2_pack, .unpack = avx2_unpack,        \
        .transpose_bytes = avx2_transpose_bytes, .transpose_words = avx2_transpose_words           \
    }

#endif
