/* The 8-bit floats E4M3 and E8M0. Valid as C and as CUDA. The reference has its own definitions. */
#ifndef BASE_FLOAT8_H
#define BASE_FLOAT8_H

#include <math.h>
#include <quantcheck/kernel.h>

#ifdef __CUDACC__
#define FLOAT8_FUNCTION __host__ __device__ inline
#else
#define FLOAT8_FUNCTION static inline
#endif

enum {
    E4M3_SIGN = 0x80,
    E4M3_NAN = 0x7f,
    E4M3_LARGEST = 448,
    E4M3_FRACTION_BITS = 3,
    E4M3_MIN_EXPONENT = -6, /* of the smallest normal value */
    E8M0_BIAS = 127,
    E8M0_NAN = 0xff
};

FLOAT8_FUNCTION bool is_float8_dtype(qc_dtype dtype) {
    return dtype == QC_E4M3 || dtype == QC_E8M0;
}

FLOAT8_FUNCTION float e4m3_to_f32(uint8_t code) {
    int magnitude = code & ~E4M3_SIGN;
    int leading_one = 1 << E4M3_FRACTION_BITS;
    int steps = magnitude; /* of the smallest subnormal */
    if (magnitude >= leading_one) {
        steps = (leading_one + magnitude % leading_one) << (magnitude / leading_one - 1);
    }
    float value = magnitude == E4M3_NAN ? NAN : (float)steps * 0x1p-9f;
    return code & E4M3_SIGN ? -value : value;
}

/* Rounds to nearest, ties to even, and stops at the largest finite value. */
FLOAT8_FUNCTION uint8_t f32_to_e4m3(float value) {
    int sign = signbit(value) ? E4M3_SIGN : 0;
    if (isnan(value)) {
        return (uint8_t)(sign | E4M3_NAN);
    }
    float magnitude = fminf(fabsf(value), (float)E4M3_LARGEST);
    int exponent = ilogbf(fmaxf(magnitude, ldexpf(1, E4M3_MIN_EXPONENT)));
    /* The leading one of a normal value, and any carry of the rounding, add to the exponent. */
    int steps = (int)rintf(ldexpf(magnitude, E4M3_FRACTION_BITS - exponent));
    return (uint8_t)(sign | (((exponent - E4M3_MIN_EXPONENT) << E4M3_FRACTION_BITS) + steps));
}

FLOAT8_FUNCTION float e8m0_to_f32(uint8_t code) {
    return code == E8M0_NAN ? NAN : ldexpf(1, code - E8M0_BIAS);
}

#endif
