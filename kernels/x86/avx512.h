/* 512-bit vectors, with AVX-512 F and BW. avx2.h describes the operations. */
#ifndef KERNELS_X86_AVX512_H
#define KERNELS_X86_AVX512_H

#include <immintrin.h>

enum {
    LANES = 16,
    REGISTERS = 32,
    PAIRS_PER_LOAD = 1 /* so that the low nibble of every pair needs no shift */
};

#include "kernels/x86/vector.h"

INLINE vec_f32 vec_splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE vec_f32 vec_fma(vec_f32 a, vec_f32 b, vec_f32 c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vec_f32 vec_fnma(vec_f32 a, vec_f32 b, vec_f32 c) {
    return _mm512_fnmadd_ps(a, b, c);
}

INLINE vec_i32 vec_max_int(vec_i32 a, vec_i32 b) {
    return (vec_i32)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE vec_i32 vec_rint_within(vec_f32 values, vec_f32 low, vec_f32 high) {
    return (vec_i32)_mm512_cvtps_epi32(_mm512_min_ps(_mm512_max_ps(values, low), high));
}

INLINE vec_f32 vec_permute(vec_f32 values, vec_i32 lanes) {
    return _mm512_permutexvar_ps((__m512i)lanes, values);
}

INLINE vec_f32 vec_swap_lanes(vec_f32 values, int distance) {
    return vec_permute(values, vec_lane_numbers() ^ distance);
}

INLINE vec_f32 vec_look_up(const float *table, vec_i32 index) {
    return vec_permute(vec_load(table), index);
}

INLINE vec_f32 vec_gather(const float *table, vec_i32 index) {
    return _mm512_i32gather_ps((__m512i)index, table, sizeof *table);
}

INLINE vec_i32 vec_load_i8(const void *bytes) {
    return (vec_i32)_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes));
}

INLINE vec_i32 vec_load_bytes(const uint8_t *bytes) {
    return (vec_i32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes));
}

INLINE vec_i32 vec_load_halves(const void *halves) {
    return (vec_i32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
}

INLINE void vec_store_halves(void *halves, vec_i32 values) {
    _mm256_storeu_si256(halves, _mm512_cvtepi32_epi16((__m512i)values));
}

INLINE void vec_store_bytes(uint8_t *bytes, vec_i32 values) {
    _mm_storeu_si128((void *)bytes, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE vec_f32 vec_load_f16(const void *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

INLINE void vec_store_f16(void *halves, vec_f32 values) {
    _mm256_storeu_si256(halves, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vec_f64 vec_load_as_f64(const float *values) {
    return _mm512_cvtps_pd(_mm256_loadu_ps(values));
}

INLINE vec_i32 vec_shuffle_bytes(vec_i32 bytes, vec_i32 indices) {
    return (vec_i32)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)indices);
}

INLINE vec_i32 vec_interleave_bytes(vec_i32 a, vec_i32 b, bool upper) {
    return (vec_i32)(upper ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b)
                           : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}

INLINE vec_i32 vec_interleave_halves(vec_i32 a, vec_i32 b, bool upper) {
    return (vec_i32)(upper ? _mm512_unpackhi_epi16((__m512i)a, (__m512i)b)
                           : _mm512_unpacklo_epi16((__m512i)a, (__m512i)b));
}

INLINE vec_i32 vec_repeat_16_bytes(const void *bytes) {
    return (vec_i32)_mm512_broadcast_i32x4(_mm_loadu_si128(bytes));
}

INLINE vec_i32 vec_load_signed_bytes(const void *bytes) {
    return (vec_i32)_mm512_cvtepi8_epi16(_mm256_loadu_si256(bytes));
}

INLINE vec_i32 vec_dot_halves(vec_i32 a, vec_i32 b) {
    return (vec_i32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#endif
