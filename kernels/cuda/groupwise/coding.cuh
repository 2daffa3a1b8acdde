// How the records of a layer that is not plainly affine hold its numbers. Its weights are
// level * scale - minimum.
//
// After the codes come the groups in order, each as 32 scales and then any 32 minima. The record
// ends with the super-scales that multiply them, if there are any.
#ifndef KERNELS_CUDA_GROUPWISE_CODING_CUH
#define KERNELS_CUDA_GROUPWISE_CODING_CUH

#include <cuda_runtime.h>

enum class Levels {
    WHOLE, // the code less a constant
    TABLE, // any 16 values
    E2M1,
    E4M3
};

// Minima are stored as the scales are.
enum class ScaleStorage {
    F32,
    F16,
    E8M0, // never a NaN
    // The magnitude of an E4M3 scale, with a wider exponent in place of its sign and subnormals,
    // times one f32 for the record. The codes have taken its sign, and are 0 where it was 0.
    E5M3,
    INTEGER // a byte, times an f16 for each column of the record
};

constexpr int F32_FRACTION = 23, F32_BIAS = 127;

// These two describe E8M0 and E5M3. The least exponent is that of the byte 0.
__host__ __device__ constexpr int fraction_bits(ScaleStorage storage) {
    return storage == ScaleStorage::E5M3 ? 3 : 0;
}

__host__ __device__ constexpr int least_exponent(ScaleStorage storage) {
    return storage == ScaleStorage::E5M3 ? -9 : -F32_BIAS;
}

// The bits of an f32 are LEAST_E5M3 plus those of the byte, moved up by E5M3_SHIFT.
constexpr uint32_t LEAST_E5M3 = (F32_BIAS + least_exponent(ScaleStorage::E5M3)) << F32_FRACTION;
constexpr int E5M3_SHIFT = F32_FRACTION - fraction_bits(ScaleStorage::E5M3);

// A pair of E2M1 codes is *tiny* when each has its sign and its other three bits where they make a
// bf16 of 2^-126 times its value. A word holds four such pairs, the first three rotated right by
// these amounts. The bits that are then free take the fourth as it is, but for its lowest bit,
// which lies one byte higher.
constexpr int E2M1_MAGNITUDE_BITS = 3, E2M1_LOWEST_BIT = 6, E2M1_ROTATED_PAIRS = 3;
constexpr uint32_t TINY_BITS = 0x81c081c0, TINY_LOWEST_BITS = 0x00400040;

__host__ __device__ constexpr int e2m1_rotation(int pair) {
    constexpr int rotations[E2M1_ROTATED_PAIRS] = {6, 2, 12};
    return rotations[pair];
}

struct Coding {
    int bits;
    Levels levels;
    ScaleStorage scales;
    bool has_minima;
    bool has_halves; // a quarter has two groups of 16 positions

    __host__ __device__ constexpr int scale_bytes() const {
        if (scales == ScaleStorage::F32) {
            return sizeof(float);
        }
        return scales == ScaleStorage::F16 ? 2 : 1;
    }

    // Of scales and minima.
    __host__ __device__ constexpr int planes() const {
        return has_minima ? 2 : 1;
    }

    constexpr bool operator==(const Coding &other) const {
        return bits == other.bits && levels == other.levels && scales == other.scales &&
               has_minima == other.has_minima && has_halves == other.has_halves;
    }
};

#endif
