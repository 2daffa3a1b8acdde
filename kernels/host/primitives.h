/* The inner loops of the CPU backends. Each operation is written once on top of this table: `blas`
 * uses the portable entries, and each x86 level replaces them with its own.
 *
 * Every entry but square_sum has one right answer. `dtype` is f32, f16 or bf16, pointers need only
 * their element's alignment, and nothing is touched beyond `count` elements. */
#ifndef KERNELS_HOST_PRIMITIVES_H
#define KERNELS_HOST_PRIMITIVES_H

#include "formats/layout.h"

#include <quantcheck/kernel.h>

/* It always includes 0. `low` and `high` mean nothing unless every value is finite. */
typedef struct value_range {
    float low, high;
    bool finite;
} value_range;

/* The largest magnitude in the range, or `least` if that is more. */
static inline float range_magnitude(value_range range, float least) {
    float largest = -range.low > range.high ? -range.low : range.high;
    return largest > least ? largest : least;
}

/* code = clamp(rint(value / scale + shift), low, high) + offset */
typedef struct code_grid {
    float scale, shift;
    int32_t low, high, offset;
} code_grid;

/* to[column][row] = from[row][column]. Strides count elements. */
typedef struct transposition {
    const void *from;
    void *to;
    int64_t rows, columns;
    int64_t from_stride, to_stride;
} transposition;

enum {
    NIBBLE_VALUES = 1 << NIBBLE_BITS
};

typedef struct host_primitives {
    const char *name;
    const char *name_with_blas; /* the path of a product that leaves the sums to OpenBLAS */

    void (*widen)(qc_dtype dtype, const void *from, float *to, int64_t count);
    void (*narrow)(qc_dtype dtype, const float *from, void *to, int64_t count);
    void (*round)(qc_dtype dtype, float *values, int64_t count);

    value_range (*range)(qc_dtype dtype, const void *values, int64_t count);
    void (*encode)(qc_dtype dtype, const void *values, const code_grid *grid, uint8_t *codes,
                   int64_t count);
    /* dtype(dtype(code - zero) * scale) */
    void (*decode)(qc_dtype dtype, const uint8_t *codes, float zero, float scale, float *values,
                   int64_t count);

    /* In any order; each square is exact in f64. */
    double (*square_sum)(const float *values, int64_t count);
    void (*divide)(float *values, float divisor, int64_t count);
    /* The Walsh-Hadamard butterflies in each run of `block` values, then a product with `scale`. */
    void (*hadamard)(float *values, int64_t block, float scale, int64_t count);
    /* How many of the 2^bits - 1 ascending boundaries lie strictly below each value. */
    void (*classify)(const float *values, const float *boundaries, int bits, uint8_t *codes,
                     int64_t count);
    /* `table` has 2^bits entries, and room for at least NIBBLE_VALUES. */
    void (*look_up)(const uint8_t *codes, const float *table, int bits, float *values,
                    int64_t count);

    /* A stream holds code i at bit i * bits, lowest first. Spare bits are written as 0. */
    void (*pack)(int bits, const uint8_t *codes, uint8_t *stream, int64_t count);
    void (*unpack)(int bits, const uint8_t *stream, uint8_t *codes, int64_t count);
    void (*transpose_bytes)(const transposition *job);
    void (*transpose_words)(const transposition *job); /* of 32 bits */
} host_primitives;

/* Whether every code's difference from the zero point is exact in all three types. bf16, the
 * narrowest, holds the whole numbers up to 256. */
static inline bool differences_are_exact(float zero) {
    return zero >= 0 && zero <= UINT8_MAX + 1 && zero == (float)(int)zero;
}

/* Element `index` of an array of f32, f16 or bf16. */
static inline void *float_address(const void *data, qc_dtype dtype, int64_t index) {
    return (char *)data + index * (int64_t)(dtype == QC_F32 ? sizeof(float) : sizeof(uint16_t));
}

#endif
