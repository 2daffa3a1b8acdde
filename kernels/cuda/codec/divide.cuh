// Division by a value that is known in advance, with the result of a true division.
#ifndef KERNELS_CUDA_CODEC_DIVIDE_CUH
#define KERNELS_CUDA_CODEC_DIVIDE_CUH

#include <stdint.h>

// For indices. The product with the inverse is the quotient or one less.
struct IndexDivisor {
    uint64_t value, inverse;

    explicit IndexDivisor(int64_t divisor)
        : value(divisor > 0 ? divisor : 1), inverse(UINT64_MAX / value) {}

    __device__ int64_t quotient(int64_t index) const {
        const uint64_t estimate = __umul64hi(index, inverse);
        return estimate + (index - estimate * value >= value);
    }
};

// The same in 32 bits, where each instruction counts.
struct SmallDivisor {
    uint32_t value = 1, inverse = UINT32_MAX;

    SmallDivisor() = default;
    explicit SmallDivisor(uint32_t divisor) : value(divisor), inverse(UINT32_MAX / divisor) {}

    // The index is below 2^31.
    __device__ int quotient(uint32_t index) const {
        const uint32_t estimate = __umulhi(index, inverse);
        return estimate + (index - estimate * value >= value);
    }
};

// Divides by `divisor` in place. One correction of the product with the rounded reciprocal gives
// the rounded quotient (Markstein's method), unless a step leaves the normal range. None does if
// the divisor is `moderate` and each value is at least DIVIDEND_FLOOR in size, or zero. A smaller
// one, below 2^-30 times the divisor, gives a quotient that is tiny but may be inexact.
constexpr float DIVIDEND_FLOOR = 0x1p-75f;

__device__ inline bool is_moderate(float divisor) {
    return divisor >= 0x1p-45f && divisor <= 0x1p45f;
}

// Moves every value down by STEP places, the first to the end. It lets a rare path visit an array
// in a loop: indexing would move the array out of registers, and unrolling would bloat the kernel.
template <int STEP, int COUNT> __device__ inline void cycle(float (&values)[COUNT]) {
    float moved[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        moved[i] = values[(i + STEP) % COUNT];
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        values[i] = moved[i];
    }
}

template <int COUNT>
__device__ inline void divide_all(float (&values)[COUNT], float divisor, bool in_range) {
    if (in_range) {
        const float reciprocal = __frcp_rn(divisor);
#pragma unroll
        for (float &value : values) {
            const float estimate = __fmul_rn(value, reciprocal);
            value = __fmaf_rn(__fmaf_rn(-estimate, divisor, value), reciprocal, estimate);
        }
    } else {
#pragma unroll 1
        for (int i = 0; i < COUNT; i++) {
            values[0] = __fdiv_rn(values[0], divisor);
            cycle<1>(values);
        }
    }
}

#endif
