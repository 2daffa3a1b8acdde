/* Conversions between the floating-point types. All round to nearest, ties to even, keep
 * subnormals, overflow to infinity and keep a NaN a NaN. */
#ifndef BASE_HALF_H
#define BASE_HALF_H

#include <assert.h>
#include <math.h>
#include <quantcheck/kernel.h>

static inline uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_f32(uint16_t bits) {
    return f32_from_bits((uint32_t)bits << 16);
}

static inline uint16_t f32_to_bf16(float value) {
    uint32_t bits = f32_bits(value);
    if (isnan(value)) {
        return (uint16_t)(bits >> 16 | 0x40);
    }
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_f32(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) {
        return f32_from_bits(sign | 0x7f800000 | magnitude << 13);
    }
    if (magnitude < 0x0400) {
        return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-24f));
    }
    return f32_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    uint32_t sign = f32_bits(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (!(magnitude < 65520.0f)) {
        return (uint16_t)(sign | (isnan(value) ? 0x7e00 : 0x7c00));
    }
    if (magnitude < 0x1p-14f) {
        /* The spacing of f32 at 0.5 is f16's subnormal step, so the addition does the rounding. */
        return (uint16_t)(sign | (f32_bits(magnitude + 0.5f) - f32_bits(0.5f)));
    }
    uint32_t bits = f32_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

/* Rounds to odd, after which a rounding to f16 or bf16 equals a single rounding of `value`. */
static inline float f64_to_odd_f32(double value) {
    float nearest = (float)value;
    if ((double)nearest == value || isnan(value)) {
        return nearest;
    }
    uint32_t toward_zero = f32_bits(nearest) - (fabs((double)nearest) > fabs(value));
    return f32_from_bits(toward_zero | 1);
}

/* The types that activations and dense weights may have. */
static inline bool is_float_dtype(qc_dtype dtype) {
    return dtype == QC_F32 || dtype == QC_F16 || dtype == QC_BF16;
}

/* In the rest, `dtype` is f32, f16 or bf16, and callers check a user's with is_float_dtype. Any
 * other is our own mistake, which must not pass for a number: the result is NaN or, where the
 * result is not a float, an assertion fails. */

static inline float load_float(const void *data, qc_dtype dtype, int64_t index) {
    if (dtype == QC_F32) {
        return ((const float *)data)[index];
    }
    if (dtype == QC_F16) {
        return f16_to_f32(((const uint16_t *)data)[index]);
    }
    return dtype == QC_BF16 ? bf16_to_f32(((const uint16_t *)data)[index]) : NAN;
}

static inline void store_float(void *data, qc_dtype dtype, int64_t index, float value) {
    if (dtype == QC_F32) {
        ((float *)data)[index] = value;
    } else if (dtype == QC_F16) {
        ((uint16_t *)data)[index] = f32_to_f16(value);
    } else {
        assert(dtype == QC_BF16);
        ((uint16_t *)data)[index] = f32_to_bf16(value);
    }
}

/* The value of `dtype` nearest to `value`. */
static inline float round_float(qc_dtype dtype, float value) {
    if (dtype == QC_F32) {
        return value;
    }
    if (dtype == QC_F16) {
        return f16_to_f32(f32_to_f16(value));
    }
    return dtype == QC_BF16 ? bf16_to_f32(f32_to_bf16(value)) : NAN;
}

static inline float round_double(qc_dtype dtype, double value) {
    return dtype == QC_F32 ? (float)value : round_float(dtype, f64_to_odd_f32(value));
}

typedef struct float_limits {
    int significand_bits; /* the leading bit included */
    int min_exponent;     /* of the smallest normal value */
    float largest;
} float_limits;

static inline float_limits limits_of_float(qc_dtype dtype) {
    if (dtype == QC_F32) {
        return (float_limits){24, -126, 0x1.fffffep127f};
    }
    if (dtype == QC_F16) {
        return (float_limits){11, -14, 65504.0f};
    }
    assert(dtype == QC_BF16);
    return (float_limits){8, -126, 0x1.fep127f};
}

static inline int significand_bits(qc_dtype dtype) {
    return limits_of_float(dtype).significand_bits;
}

static inline int min_exponent(qc_dtype dtype) {
    return limits_of_float(dtype).min_exponent;
}

static inline float largest_float(qc_dtype dtype) {
    return is_float_dtype(dtype) ? limits_of_float(dtype).largest : NAN;
}

#endif
