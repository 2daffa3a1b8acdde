/* Vector types of LANES lanes, and what the compiler's own operators can do with them. avx2.h and
 * avx512.h include this, and add what needs an intrinsic. */
#ifndef KERNELS_X86_VECTOR_H
#define KERNELS_X86_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

/* UNROLLED is for a loop whose count is a constant once inlined, so that its arrays become
 * registers. Under a sanitizer, the hundreds of copies would take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) ||                               \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || !defined(__OPTIMIZE__)
#define INLINE static inline
#define UNROLLED
#define UNROLLED_PARTLY
#elif defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed" /* instrumented builds leave some loops rolled */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define UNROLLED_PARTLY /* it would leave the sums in memory */
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_PARTLY _Pragma("GCC unroll PARTIAL_UNROLL")
#endif

enum {
    VECTOR_BYTES = LANES * 4,
    PAIR_COLUMNS = 2 * LANES,
    PARTIAL_UNROLL = 32 / LANES
};

typedef float vec_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vec_f64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vec_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vec_u32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vec_i16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vec_u64 __attribute__((vector_size(VECTOR_BYTES)));

typedef vec_f32 unaligned_f32 __attribute__((aligned(1), may_alias));
typedef vec_i32 unaligned_i32 __attribute__((aligned(1), may_alias));

INLINE vec_f32 vec_load(const void *values) {
    return *(const unaligned_f32 *)values;
}

INLINE void vec_store(void *to, vec_f32 values) {
    *(unaligned_f32 *)to = values;
}

INLINE vec_i32 vec_load_int(const void *values) {
    return *(const unaligned_i32 *)values;
}

INLINE void vec_store_int(void *to, vec_i32 values) {
    *(unaligned_i32 *)to = values;
}

INLINE vec_i32 vec_splat_int(int32_t value) {
    return (vec_i32){0} + value;
}

INLINE vec_f32 vec_to_float(vec_i32 values) {
    return __builtin_convertvector(values, vec_f32);
}

INLINE vec_i32 vec_lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load_int(numbers);
}

/* The height of the next tile. The last two share their rows evenly, since a low one is slow. */
INLINE int next_tile_rows(int rows, int most) {
    if (rows > 2 * most) {
        return most;
    }
    return rows > most ? (rows + 1) / 2 : rows;
}

/* Calls function(..., rows) with `rows`, from 1 to `most` <= 12, as a constant. */
/* clang-format off */
#define ROWS_CASE(rows, most, function, ...)                                                       \
    case rows: if ((rows) <= (most)) { function(__VA_ARGS__, (rows) <= (most) ? (rows) : 1); } break;
#define WITH_CONSTANT_ROWS(rows, ...)                                                              \
    switch (rows) {                                                                                \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__)              \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__)              \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__)              \
        ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__)           \
    }
/* clang-format on */

#endif
