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
    E8M0,   // never a NaN
    E4M3,   // times one f32 for the record
    INTEGER // a byte, times an f16 for each column of the record
};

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

    // The instructions that decode these take a pair's codes side by side, so a lane's pairs are
    // simply packed in order.
    __host__ __device__ constexpr bool packs_pairs_in_order() const {
        return levels == Levels::TABLE || levels == Levels::E4M3;
    }

    constexpr bool operator==(const Coding &other) const {
        return bits == other.bits && levels == other.levels && scales == other.scales &&
               has_minima == other.has_minima && has_halves == other.has_halves;
    }
};

#endif
