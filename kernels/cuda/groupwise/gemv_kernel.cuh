// The product for few rows. A block owns one strip and a few rows of x, so that a layer of 4096
// columns already fills the GPU and no sum crosses blocks. Its warps take turns along
// K, each fetching records and x into a ring of its own, so they meet only to add up their sums.
// A `Sums` type does the arithmetic, in f32 sums.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_KERNEL_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_KERNEL_CUH

#include "kernels/cuda/async.cuh"
#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/segment.cuh"

constexpr int MOST_GEMV_WARPS = 8;
constexpr int COPY_BYTES = 16;

// A stage is a record and then rows of x, padded so that they start in different banks.
__host__ __device__ constexpr int staged_row_bytes(int element_bytes) {
    return BLOCK * element_bytes + COPY_BYTES;
}

// One lane's part in fetching its warp's blocks, in order. A record has at most TAIL_SWEEPS * 512
// bytes of scales and zeros.
template <typename T, int BITS, int TAIL_SWEEPS> struct Fetcher {
    static constexpr int SWEEP = WARP * COPY_BYTES, ROW_BYTES = staged_row_bytes(sizeof(T));
    static constexpr int PER_COPY = COPY_BYTES / sizeof(T), ROW_LANES = BLOCK / PER_COPY;
    static constexpr int ROWS_AT_ONCE = WARP / ROW_LANES;
    const uint8_t *record;
    const T *x;
    int64_t x_step;
    uint32_t record_to, x_to, record_step;
    int tail_bytes, position, position_step, width, rows;

    __device__ Fetcher(const Tiles &tiles, uint32_t strip, const Rows &inputs, int warp, int warps,
                       int lane) {
        const int row = lane / ROW_LANES, chunk = lane % ROW_LANES;
        record = tiles.record(strip, warp) + lane * COPY_BYTES;
        record_to = lane * COPY_BYTES;
        record_step = kept_for_warp(warps * STRIPS_PER_PANEL * tiles.record_bytes);
        tail_bytes = kept(tiles.record_bytes - code_bytes(BITS) - lane * COPY_BYTES);
        x = reinterpret_cast<const T *>(kept(
            reinterpret_cast<uintptr_t>(static_cast<const T *>(inputs.data) + row * inputs.pitch)));
        x_to = kept(tiles.record_bytes + row * ROW_BYTES + chunk * COPY_BYTES);
        x_step = ROWS_AT_ONCE * inputs.pitch;
        position = warp * BLOCK + chunk * PER_COPY;
        position_step = warps * BLOCK;
        width = static_cast<int>(inputs.width);
        rows = static_cast<int>(inputs.count) - row;
    }

    __device__ void next_record(uint32_t stage) {
#pragma unroll
        for (int offset = 0; offset < code_bytes(BITS) + TAIL_SWEEPS * SWEEP; offset += SWEEP) {
            if (offset < code_bytes(BITS) || offset - code_bytes(BITS) < tail_bytes) {
                copy_async_streaming(stage + record_to + offset, record + offset);
            }
        }
        record += record_step;
    }

    // The first copy stands alone, so that one row of x pays for no loop.
    __device__ void next_inputs(uint32_t stage) {
        const bool inside = position < width;
        const int valid_bytes = inside ? COPY_BYTES : 0;
        const T *from = x + static_cast<uint32_t>(inside ? position : 0);
        if (rows > 0) {
            copy_async_cached(stage + x_to, from, valid_bytes);
        }
#pragma unroll 1
        for (int row = ROWS_AT_ONCE; row < rows; row += ROWS_AT_ONCE) {
            from += x_step;
            copy_async_cached(stage + x_to + row * ROW_BYTES, from, valid_bytes);
        }
        position += position_step;
    }
};

// A `Sums` type may keep a table in shared memory, after the rings. This is for those that do not.
struct NoTable {
    static constexpr int TABLE_BYTES = 0;

    __device__ static void fill_table(const Tiles &, uint32_t) {}
};

// Every block waits for its arguments, so those that all kernels read lie together at the front.
struct GemvJob {
    const float *bias;
    int64_t n;
    uint32_t strips;
    int last_rows;           // of the last block along x, unless the batch is routed
    int turns, longer_warps; // blocks of K for each warp; that many warps have one more
    int stage_bytes, stages; // 2 or 3
    Batch batch;
    Tiles tiles;

    // The whole block calls it, while its shared memory is still free.
    __device__ RowTile own_rows(int height, RowTile *shared) const {
        if (!batch.is_routed()) {
            return {int64_t{blockIdx.x} * height, 0,
                    blockIdx.x + 1 < gridDim.x ? height : last_rows};
        }
        if (threadIdx.x < WARP) {
            batch.find_routed_tile(blockIdx.x, shared);
        }
        __syncthreads();
        const RowTile tile = *shared;
        __syncthreads();
        return tile;
    }
};

// Adds up the warps' sums, which lie as [row][column] at the start of each ring, in warp order.
template <typename T>
__device__ void write_outputs(const uint8_t *rings, int ring_bytes, float bias, const GemvJob &job,
                              const RowTile &tile, int64_t column) {
    const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
#pragma unroll 1
    for (int row = threadIdx.x / WARP; row < tile.count; row += warps) {
        float sum = 0.0f;
#pragma unroll 4
        for (int warp = 0; warp < warps; warp++) {
            sum += reinterpret_cast<const float *>(rings + warp * ring_bytes)[row * STRIP + lane];
        }
        job.batch.store<T>((tile.first + row) * job.n + column, sum, bias);
    }
}

template <typename Sums>
__global__ void __launch_bounds__(MOST_GEMV_WARPS *WARP, Sums::LEAN ? 4 : 2)
    gemv(const __grid_constant__ GemvJob job) {
    using T = typename Sums::Element;
    extern __shared__ __align__(COPY_BYTES) uint8_t rings[];
    const Tiles &tiles = job.tiles;
    const int lane = kept(threadIdx.x % WARP), warp = kept_for_warp(threadIdx.x / WARP);
    const int warps = blockDim.x / WARP, ring_bytes = job.stages * job.stage_bytes;
    const uint32_t strip = blockIdx.z * gridDim.y + blockIdx.y;
    const RowTile tile = job.own_rows(Sums::ROWS, reinterpret_cast<RowTile *>(rings));
    if (strip >= job.strips || tile.count == 0) {
        return;
    }
    const Rows &all = job.batch.x;
    const Rows x = {static_cast<const T *>(all.data) + tile.first * all.pitch, tile.count,
                    all.width, all.pitch};
    const uint32_t stacked_strip =
        tile.expert * static_cast<uint32_t>(tiles.panels) * STRIPS_PER_PANEL + strip;
    const uint32_t ring = kept_for_warp(shared_address(rings) + warp * ring_bytes);
    const int turns = job.turns + (warp < job.longer_warps);
    Fetcher<T, Sums::WIDTH, Sums::TAIL_SWEEPS> fetcher(tiles, stacked_strip, x, warp, warps, lane);
    Sums sums(tiles, tile.count, lane);

    // The first weights are on their way while the kernel that makes x still runs. Any more
    // would hold up the first x.
    fetcher.next_record(ring);
    const float bias = job.bias[uint64_t{stacked_strip} * STRIP + lane];
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int i = 0; i < job.stages; i++) {
        if (i < turns) {
            if (i > 0) {
                fetcher.next_record(ring + i * job.stage_bytes);
            }
            fetcher.next_inputs(ring + i * job.stage_bytes);
        }
        commit_copies();
    }
    sums.fill_table(tiles, shared_address(rings) + warps * ring_bytes);

    uint32_t stage = ring;
#pragma unroll 1
    for (int left = turns; left > 0; left--) {
        wait_for_copies<2>();
        if (job.stages == 2) {
            wait_for_copies<1>();
        }
        __syncwarp();
        sums.add_record(tiles, shared_pointer<uint8_t>(stage));
        __syncwarp();
        if (left > job.stages) {
            fetcher.next_record(stage);
            fetcher.next_inputs(stage);
        }
        commit_copies();
        stage = stage + job.stage_bytes == ring + ring_bytes ? ring : stage + job.stage_bytes;
    }

    sums.store(shared_pointer<float>(ring));
    __syncthreads();
    const int64_t column = int64_t{strip} * STRIP + lane;
    if (column < job.n) {
        write_outputs<T>(rings, ring_bytes, bias, job, tile, column);
    }
}

struct GemvKernel {
    void (*function)(GemvJob);
    int rows, table_bytes;
};

template <typename Sums> GemvKernel gemv_with() {
    return {gemv<Sums>, Sums::ROWS, Sums::TABLE_BYTES};
}

GemvKernel coded_gemv(const Layer &layer, int64_t m);

#endif
