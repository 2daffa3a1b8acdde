// The norm of a row, rounded once. A block sums the squares in f64, which settles the rounding
// unless the root lies next to a midpoint between two floats. Only then is the sum made exactly.
#ifndef KERNELS_CUDA_ORBIT_NORM_CUH
#define KERNELS_CUDA_ORBIT_NORM_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/gpu.cuh"

// A sum of squares of floats, in units of 2^-300, as signed digits of base 2^32.
struct ExactSum {
    static constexpr int DIGITS = 18;
    unsigned long long digits[DIGITS];

    // Adds sign * (significand * 2^(exponent - 150))^2.
    __device__ void add_square(uint64_t significand, int exponent, int64_t sign) {
        const unsigned __int128 square = static_cast<unsigned __int128>(significand * significand)
                                         << 2 * exponent % 32;
#pragma unroll 1
        for (int i = 0; i < 3; i++) {
            atomicAdd(&digits[2 * exponent / 32 + i],
                      sign * static_cast<uint32_t>(square >> 32 * i));
        }
    }

    __device__ int sign() const {
        int64_t carry = 0;
        uint32_t any = 0;
#pragma unroll 1
        for (unsigned long long digit : digits) {
            carry += static_cast<int64_t>(digit);
            any |= static_cast<uint32_t>(carry);
            carry >>= 32;
        }
        return carry < 0 ? -1 : carry > 0 || any;
    }
};

struct FloatParts {
    int exponent;
    uint32_t significand;

    __device__ explicit FloatParts(float value) {
        const uint32_t magnitude = __float_as_uint(value) & 0x7fffffff;
        exponent = max(static_cast<int>(magnitude >> 23), 1);
        significand = magnitude - ((exponent - 1) << 23);
    }
};

// The norm is `below` or the next float.
__device__ inline float settle_norm(const void *data, qc_dtype dtype, int64_t first, int64_t count,
                                    float below) {
    __shared__ ExactSum excess;
    if (threadIdx.x < ExactSum::DIGITS) {
        excess.digits[threadIdx.x] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
        const FloatParts value(load_float(data, dtype, first + i));
        excess.add_square(value.significand, value.exponent, 1);
    }
    if (threadIdx.x == 0) {
        const FloatParts value(below);
        excess.add_square(2 * value.significand + 1, value.exponent - 1, -1);
    }
    __syncthreads();
    const int sign = excess.sign();
    const uint32_t bits = __float_as_uint(below);
    return __uint_as_float(bits + (sign > 0 || (sign == 0 && bits % 2 == 1)));
}

template <int COUNT> __device__ inline double sum_of_squares(const float (&values)[COUNT]) {
    double sums[2] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        sums[i % 2] = fma(double{values[i]}, double{values[i]}, sums[i % 2]);
    }
    return sums[0] + sums[1];
}

// Two matrix products with ones replace ten shuffles.
__device__ inline double warp_total(double value) {
    const auto multiply = [](double a, double b) {
        double2 sums;
        asm volatile(
            "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%4, %4};"
            : "=d"(sums.x), "=d"(sums.y)
            : "d"(a), "d"(b), "d"(0.0));
        return sums;
    };
    const double2 fours = multiply(1, value);
    return multiply(fours.x + fours.y, 1).x;
}

// It synchronizes the block. Calls with no other barrier between them must alternate `parity`.
__device__ inline double block_sum(double share, uint32_t parity = 0) {
    __shared__ double both[2][WARP];
    double *warp_sums = both[parity];
    const unsigned lane = threadIdx.x % WARP;
    share = warp_total(share);
    if (lane == 0) {
        warp_sums[threadIdx.x / WARP] = share;
    }
    __syncthreads();
    return warp_total(lane < blockDim.x / WARP ? warp_sums[lane] : 0.0);
}

// From the block_sum of squares that each thread summed in at most `additions` steps. The format
// refuses a row whose result is not finite.
__device__ inline float norm_from_sum(double sum, int64_t additions, const FloatRows &x,
                                      int64_t row) {
    const double root = sqrt(sum);
    const double slack = static_cast<double>(additions + 16) * 0x1p-52;
    const float below = static_cast<float>(root * (1 - slack));
    const float above = static_cast<float>(root * (1 + slack));
    return below < above ? settle_norm(x.data, x.dtype, row * x.columns, x.columns, below) : below;
}

__device__ inline float norm_of_row(const FloatRows &x, int64_t row) {
    double share = 0;
    int64_t additions = 8 + x.columns / (8 * blockDim.x);
    for (int64_t first = 8 * threadIdx.x; first < x.columns; first += 8 * blockDim.x) {
        float values[8] = {};
        x.load(row, first, values);
        share += sum_of_squares(values);
    }
    return norm_from_sum(block_sum(share), additions, x, row);
}

#endif
