/* 256-bit vectors, under the names that the templates use. */
#ifndef KERNELS_X86_AVX2_H
#define KERNELS_X86_AVX2_H

#include <immintrin.h>

enum {
    LANES = 8,
    REGISTERS = 16,
    PAIRS_PER_LOAD = 2 /* of nibble vectors: a mask is cheaper than another unaligned load */
};

#include "kernels/x86/vector.h"

INLINE vec_f32 vec_splat(float value) {
    return _mm256_set1_ps(value);
}

/* a * b + c, and c - a * b, each rounded once. */
INLINE vec_f32 vec_fma(vec_f32 a, vec_f32 b, vec_f32 c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec_f32 vec_fnma(vec_f32 a, vec_f32 b, vec_f32 c) {
    return _mm256_fnmadd_ps(a, b, c);
}

INLINE vec_i32 vec_max_int(vec_i32 a, vec_i32 b) {
    return (vec_i32)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE vec_i32 vec_rint_within(vec_f32 values, vec_f32 low, vec_f32 high) {
    return (vec_i32)_mm256_cvtps_epi32(_mm256_min_ps(_mm256_max_ps(values, low), high));
}

INLINE vec_f32 vec_permute(vec_f32 values, vec_i32 lanes) {
    return _mm256_permutevar8x32_ps(values, (__m256i)lanes);
}

/* Lane i takes lane i ^ distance, for a constant power of two. */
INLINE vec_f32 vec_swap_lanes(vec_f32 values, int distance) {
    if (distance == 1) {
        return _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1));
    }
    if (distance == 2) {
        return _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2));
    }
    return _mm256_permute2f128_ps(values, values, 1);
}

/* table[index], for an index below 16. */
INLINE vec_f32 vec_look_up(const float *table, vec_i32 index) {
    return _mm256_blendv_ps(vec_permute(vec_load(table), index),
                            vec_permute(vec_load(table + 8), index),
                            (__m256)((vec_u32)index << 28));
}

INLINE vec_f32 vec_gather(const float *table, vec_i32 index) {
    return _mm256_i32gather_ps(table, (__m256i)index, sizeof *table);
}

INLINE vec_i32 vec_load_i8(const void *bytes) {
    return (vec_i32)_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes));
}

INLINE vec_i32 vec_load_bytes(const uint8_t *bytes) {
    return (vec_i32)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
}

INLINE vec_i32 vec_load_halves(const void *halves) {
    return (vec_i32)_mm256_cvtepu16_epi32(_mm_loadu_si128(halves));
}

/* Each value fits. */
INLINE __m128i to_halves(vec_i32 values) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                            _mm256_extracti128_si256((__m256i)values, 1));
}

INLINE void vec_store_halves(void *halves, vec_i32 values) {
    _mm_storeu_si128(halves, to_halves(values));
}

INLINE void vec_store_bytes(uint8_t *bytes, vec_i32 values) {
    _mm_storeu_si64(bytes, _mm_packus_epi16(to_halves(values), _mm_setzero_si128()));
}

INLINE vec_f32 vec_load_f16(const void *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

INLINE void vec_store_f16(void *halves, vec_f32 values) {
    _mm_storeu_si128(halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vec_f64 vec_load_as_f64(const float *values) {
    return _mm256_cvtps_pd(_mm_loadu_ps(values));
}

/* Picks from each run of 16 bytes; an index with its top bit set gives 0. */
INLINE vec_i32 vec_shuffle_bytes(vec_i32 bytes, vec_i32 indices) {
    return (vec_i32)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}

/* Both take the lower or the upper half of each run of 16 bytes, from `a` and `b` in turn. */
INLINE vec_i32 vec_interleave_bytes(vec_i32 a, vec_i32 b, bool upper) {
    return (vec_i32)(upper ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)
                           : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}

INLINE vec_i32 vec_interleave_halves(vec_i32 a, vec_i32 b, bool upper) {
    return (vec_i32)(upper ? _mm256_unpackhi_epi16((__m256i)a, (__m256i)b)
                           : _mm256_unpacklo_epi16((__m256i)a, (__m256i)b));
}

INLINE vec_i32 vec_repeat_16_bytes(const void *bytes) {
    return (vec_i32)_mm256_broadcastsi128_si256(_mm_loadu_si128(bytes));
}

/* Half a vector of i8, as i16. */
INLINE vec_i32 vec_load_signed_bytes(const void *bytes) {
    return (vec_i32)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes));
}

/* In each lane, the sum of two products of i16. */
INLINE vec_i32 vec_dot_halves(vec_i32 a, vec_i32 b) {
    return (vec_i32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#endif
