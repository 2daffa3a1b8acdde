// The arithmetic of the activation quantizers. Each step is rounded on its own, as in the
// reference.
#ifndef KERNELS_CUDA_CODEC_ACTIVATION_SCALES_CUH
#define KERNELS_CUDA_CODEC_ACTIVATION_SCALES_CUH

#include "formats/activations.h"
#include "kernels/cuda/dtype.cuh"

// Of some values and 0. Joining ranges in any order gives the same one.
struct Range {
    float below, above; // magnitudes
    // The first value of the largest magnitude has the greatest key, whose lowest bit is its sign.
    unsigned long long peak_key;

    __device__ void add(const Range &other) {
        below = other.below > below ? other.below : below;
        above = other.above > above ? other.above : above;
        peak_key = max(peak_key, other.peak_key);
    }

    __device__ void add(float value, uint32_t index) {
        const unsigned long long magnitude = __float_as_uint(fabsf(value));
        add({-value, value, magnitude << WORD_BITS | ~index << 1 | (value < 0)});
    }

    __device__ float largest() const {
        return fmaxf(below, above);
    }

    __device__ float peak() const {
        return peak_key & 1 ? -largest() : largest();
    }
};

// A value is multiplied by `factor` and divided by `step`; `stored` is the output.
struct BlockScale {
    float stored, factor, step, zero;
};

struct Quantizer {
    activation_scheme scheme; // with the call's divisor, ties and type of scales
    // MX's rules `up` and `even`.
    bool rounds_exponent_up, rounds_peak_first;

    __device__ BlockScale tensor_scale(const Range &range) const {
        if (!scheme.has_tensor_scale) {
            return plain_scale(range);
        }
        const float found = __fdiv_rn(range.largest(), scheme.divisor * E4M3_LARGEST);
        const float scale = found == 0 ? 1 : found;
        return {scale, 1, scale};
    }

    __device__ BlockScale block_scale(const Range &range, float tensor_scale) const {
        const float largest = range.largest();
        if (scheme.has_tensor_scale) {
            const float ratio = __fdiv_rn(largest, __fmul_rn(scheme.divisor, tensor_scale));
            const float scale =
                largest == 0 ? 1 : e4m3_to_f32(f32_to_e4m3(fmaxf(ratio, e4m3_to_f32(1))));
            return {scale, 1, __fmul_rn(scale, tensor_scale)};
        }
        if (scheme.rounds_scale_last) {
            const float scale = __fdiv_rn(largest, scheme.divisor);
            return {round_to(scheme.scale_dtype, scale), __frcp_rn(scale), 1};
        }
        if (scheme.has_signed_scales) {
            const float factor = __fdiv_rn(-scheme.divisor, range.peak());
            return {largest == 0 ? 0 : __frcp_rn(factor), factor, 1};
        }
        return scheme.is_fixed ? mx_scale(largest) : plain_scale(range);
    }

    // A value whose block is too small for its scale counts as +0.
    __device__ uint8_t code(float value, const BlockScale &scale) const {
        const bool vanishes = scale.step == 0 || !isfinite(scale.factor);
        const float steps = vanishes ? 0 : __fdiv_rn(__fmul_rn(value, scale.factor), scale.step);
        if (activation_is_float(&scheme)) {
            return float_code(steps);
        }
        const float least = activation_has_zeros(&scheme) ? 0 : INT8_MIN;
        return static_cast<int>(
            fminf(fmaxf(round_whole(steps) + scale.zero, least), least + UINT8_MAX));
    }

  private:
    struct Minifloat {
        int fraction_bits, least_exponent;
        float largest;
        uint8_t sign;
    };

    __device__ float round_whole(float value) const {
        return scheme.ties == TIES_AWAY ? roundf(value) : rintf(value);
    }

    // The leading one of a normal value, and any carry of the rounding, add to the exponent.
    __device__ uint8_t float_code(float value) const {
        constexpr int fraction_bits = 23, bias = 127;
        constexpr Minifloat e4m3 = {E4M3_FRACTION_BITS, E4M3_MIN_EXPONENT, E4M3_LARGEST, E4M3_SIGN};
        constexpr Minifloat e2m1 = {1, 0, 6, TABLE_LEVELS / 2};
        const Minifloat type = scheme.element == ELEMENT_E4M3 ? e4m3 : e2m1;
        const float magnitude = fminf(fabsf(value), type.largest);
        const int exponent =
            max((__float_as_int(magnitude) >> fraction_bits) - bias, type.least_exponent);
        const float per_unit =
            __int_as_float((bias + type.fraction_bits - exponent) << fraction_bits);
        const int code = ((exponent - type.least_exponent) << type.fraction_bits) +
                         static_cast<int>(round_whole(magnitude * per_unit));
        return signbit(value) ? code | type.sign : code;
    }

    __device__ static float power_of_two_above(float value) {
        int exponent;
        const float significand = frexpf(fmaxf(value, e8m0_to_f32(0)), &exponent);
        const bool is_power = significand == 0.5f;
        return isfinite(value) ? ldexpf(1, exponent - is_power) : value;
    }

    __device__ BlockScale plain_scale(const Range &range) const {
        const bool has_zero = activation_has_zeros(&scheme);
        const float exact =
            __fdiv_rn(has_zero ? range.above + range.below : range.largest(), scheme.divisor);
        const float scale = scheme.scale_dtype == QC_E8M0 ? power_of_two_above(exact)
                                                          : round_to(scheme.scale_dtype, exact);
        const float zero = has_zero && scale != 0 ? round_whole(__fdiv_rn(range.below, scale)) : 0;
        return {scale, 1, scale, fminf(zero, UINT8_MAX)};
    }

    __device__ BlockScale mx_scale(float largest) const {
        // From this significand on, rounding to E2M1's one bit of fraction carries.
        constexpr float e2m1_carry = 0.875f;
        int exponent, top_exponent;
        const float significand = frexpf(largest, &exponent);
        const float top_significand = frexpf(scheme.divisor, &top_exponent);
        const bool goes_up = (rounds_exponent_up && significand > top_significand) ||
                             (rounds_peak_first && significand >= e2m1_carry);
        const int shift = largest == 0 ? -E8M0_BIAS : exponent - top_exponent + goes_up;
        const float scale = ldexpf(1, max(shift, -E8M0_BIAS));
        return {scale, 1, scale};
    }
};

#endif
