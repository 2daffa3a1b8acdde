// What the host and the Hopper kernel agree on: its arguments and its shared memory.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_JOB_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_JOB_CUH

#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int BARRIER_BYTES = 8;

struct WgmmaShape {
    int rows;   // of x in a tile
    int panels; // in a tile, each with a warpgroup of its own
    int split;  // blocks of a cluster that share a tile, each with a part of K
    int stages;
    int prefetched; // blocks of K past the ring that go to L2 before x is ready
};

// Shared memory has x for all stages, then records for all stages, then two barriers a stage.
// When a block joins its sums, partial sums replace x and the records.
struct WgmmaJob {
    // The last row of tiles has boxes of only the rows that x has, since TMA is slower to make up
    // zeros than to copy. Its other rows hold whatever was there, and their sums are dropped.
    CUtensorMap x, last_x;
    Tiles tiles;
    const float *bias;
    void *y;
    int64_t n;
    int m, row_tiles, column_tiles;
    WgmmaShape shape;
    bool joins; // a block has one tile, whose sums leave through shared memory
    int barrier_start;
    float boost, unit; // Layer::boost and its inverse
};

__host__ __device__ constexpr int x_stage_bytes(int rows) {
    return rows * BLOCK * 2;
}

// Short tiles fill a multiprocessor with several blocks. A tall one has it alone, and needs more
// registers than an even share, which only a whole warpgroup can give up.
__host__ __device__ constexpr bool is_tall(int rows) {
    return rows > 64;
}

__host__ __device__ constexpr int most_resident(int rows) {
    if (is_tall(rows)) {
        return 1;
    }
    return rows <= 32 ? MOST_RESIDENT : 2;
}

__host__ __device__ constexpr int block_threads(int rows, int panels) {
    return panels * WARPGROUP + (is_tall(rows) ? WARPGROUP : WARP);
}

using WgmmaKernel = void (*)(WgmmaJob);

#endif
