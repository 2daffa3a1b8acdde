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

// Where the sign of an E2M1 code lies in its half of a word, and the lowest of its other three
// bits. A word has four pairs. The first two lie as they will in a bf16, so one shift moves all
// their bits.
struct E2m1Place {
    int sign, magnitude;
};

constexpr int E2M1_MAGNITUDE_BITS = 3;

__host__ __device__ constexpr E2m1Place e2m1_place(int pair) {
    constexpr E2m1Place places[] = {{15, 6}, {12, 3}, {14, 9}, {13, 0}};
    return places[pair % 4];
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
