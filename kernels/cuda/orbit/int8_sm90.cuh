// How the wgmma kernel's work is cut up; int8_sm90.cu describes its two modes.
#ifndef KERNELS_CUDA_ORBIT_INT8_SM90_CUH
#define KERNELS_CUDA_ORBIT_INT8_SM90_CUH

#include "kernels/cuda/orbit/int8.cuh"

constexpr int FEWEST_TOKENS = 16, FEWEST_STREAMING_TOKENS = 128, MOST_TOKENS = 256;
constexpr int MOST_SPLITS = 8;

struct Int8Schedule {
    int tokens; // in a tile: a power of two
    bool streams;
    unsigned sharers; // blocks that share their tokens: 1, or 2 when streaming
    unsigned splits;  // of K: 1 when streaming
    unsigned token_tiles;
    unsigned output_tiles; // for each of the sharers
    unsigned blocks;
    int tune;

    __host__ __device__ unsigned cluster() const {
        return sharers * splits;
    }

    __host__ __device__ unsigned tiles() const {
        return token_tiles * output_tiles;
    }
};

// The schedule that a model of the kernel expects to be fastest. Only outputs that TMA can store
// are streamed.
Int8Schedule schedule_int8(int64_t m, int64_t n, int steps, bool storable, int multiprocessors);

#endif
