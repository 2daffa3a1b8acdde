// What the host and the Hopper kernel agree on: its arguments and its shared memory.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_JOB_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_JOB_CUH

#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int BARRIER_BYTES = 8;
constexpr int HEIGHT_STEP = OCTET, TALLEST_TILE = 192;

struct WgmmaShape {
    int rows;   // of x in a tile
    int panels; // in a tile, each with a warpgroup of its own
    int ways;   // warpgroups that take turns along K in a tile of one panel
    int split;  // blocks of a cluster that share a tile, each with a part of K
    int stages;

    __host__ __device__ int warpgroups() const {
        return panels * ways;
    }
};

// Tiles go down a band of rows and then across, so that those in flight share both x and weights in
// L2. The last band may be shorter than the others.
struct TileOrder {
    int count, full_bands, first_panel;
    SmallDivisor band_tiles, band_height, last_height;
};

// The f32 scales of one operand of an FP8 product.
struct BlockScales {
    const float *values;
    int64_t row_step, block_step; // from one scale to the next, across rows and along K
    int rows, blocks;             // that share a scale

    __device__ const float *of_row(int64_t row) const {
        return values + static_cast<uint32_t>(row) / rows * row_step;
    }
};

// Shared memory has x for all stages, then weights for all stages. When a block joins its sums,
// partial sums replace both. From `tail_start` on come a RowTile, the barrier of the join, and two
// barriers for each stage.
//
// Every block waits for its arguments, so those that it needs first lie together at the front.
struct WgmmaJob {
    WgmmaShape shape;
    int tail_start;
    int part, longer_parts; // blocks of K for each of a cluster; that many have one more
    TileOrder order;
    SmallDivisor by_split;
    bool joins;      // a block has one tile, whose sums leave through shared memory
    bool x_is_ready; // the kernel ahead is another part of this product, and has waited for x
    bool reads_weights_once;
    // A tile of at most this many rows takes the smaller box of `short_x`, which saves bandwidth,
    // and TMA is slower to make up zeros than to copy. Its other rows hold whatever was there, and
    // their sums are dropped.
    int short_rows;
    float boost;
    const float *bias;
    int64_t n;
    Batch batch;
    Tiles tiles;
    CUtensorMap x, short_x;

    // Only for FP8 x, where `tiles` gives nothing but sizes.
    BlockScales x_scales, weight_scales;
    CUtensorMap weights;
};

__host__ __device__ constexpr int tail_bytes(int stages) {
    return sizeof(RowTile) + (1 + 2 * stages) * BARRIER_BYTES;
}

// A lane has sums in two of each eight rows, and in four columns.
constexpr int OCTET_SUMS = 2 * LANE_COLUMNS;

// Of two ways, each ends with the sums of this many rows.
__host__ __device__ constexpr int rows_of_a_way(int rows) {
    return ceil_div(rows, 2 * OCTET) * OCTET;
}

// Short tiles fill a multiprocessor with several blocks. A tall one has it alone, and needs more
// registers than an even share, which only a whole warpgroup can give up.
__host__ __device__ constexpr bool is_tall(int rows) {
    return rows > 64;
}

// The very tallest leave few registers for anything but their sums.
__host__ __device__ constexpr bool is_short_of_registers(int rows) {
    return rows > 160;
}

// On one multiprocessor, which limits the registers of each.
__host__ __device__ constexpr int most_threads(int rows) {
    return (rows <= 48 ? 4 : 3) * WARPGROUP;
}

__host__ __device__ inline int block_threads(const WgmmaShape &shape) {
    return shape.warpgroups() * WARPGROUP + (is_tall(shape.rows) ? WARPGROUP : WARP);
}

using WgmmaKernel = void (*)(WgmmaJob);

// Each gives NULL if it has no kernel of that height for the layer.
WgmmaKernel affine_wgmma_kernel(const Layer &layer, int rows);
WgmmaKernel fp4_wgmma_kernel(const Layer &layer, int rows);
WgmmaKernel coded_wgmma_kernel(const Layer &layer, int rows);
WgmmaKernel fp8_wgmma_kernel(const Layer &layer, int rows);

// A product as the host sees it.
struct WgmmaProduct {
    const Layer &layer;
    const Batch &batch;
    WgmmaKernel (*kernel)(const Layer &, int rows);
    int x_bytes; // of each value
    int most_ways;
    float decoding_cost; // where that of an affine layer of 4 bits is 1
};

// `job` is empty but for what only an FP8 product has.
qc_status launch_wgmma(const WgmmaProduct &product, WgmmaJob job, void *stream, qc_error *error);

#endif
