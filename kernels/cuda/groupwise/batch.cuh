// The rows of x and y that a fused product works on, and how they are shared among experts.
#ifndef KERNELS_CUDA_GROUPWISE_BATCH_CUH
#define KERNELS_CUDA_GROUPWISE_BATCH_CUH

#include "kernels/cuda/async.cuh"
#include "kernels/cuda/dtype.cuh"

// Rows of values, `pitch` elements apart.
struct Rows {
    const void *data;
    int64_t count, width, pitch;
};

// Neighbouring rows of x and y that belong to one expert.
struct RowTile {
    int64_t first;
    int32_t expert, count;
};

// The sum of the values of the lanes before this one.
template <typename T> __device__ T sum_of_earlier_lanes(T value) {
    T sum = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += threadIdx.x % WARP >= distance ? earlier : 0;
    }
    return sum - value;
}

// Each expert's number of rows. With few experts, it is faster for every block to find its own
// tile in them than to wait for a kernel that lists the tiles.
struct RowCounts {
    static constexpr int LANE_EXPERTS = 8, MOST_EXPERTS = LANE_EXPERTS * WARP;
    static constexpr int MOST_ROWS = 1 << 20; // no sum then overflows

    const int32_t *of_expert;
    int experts;
    int alignment; // a power of two, at most MOST_ROWS
    int capacity;  // the rows of each expert if the routing is masked; otherwise 0
    int32_t *refused;

    // A whole warp calls it, and one lane writes the tile. Whatever the counts are, that lies
    // within the first `rows`.
    __device__ void find_tile(int index, int height, int rows, RowTile *found) const {
        const int first_expert = threadIdx.x % WARP * LANE_EXPERTS;
        int counts[LANE_EXPERTS], starts[LANE_EXPERTS + 1] = {}, tiles[LANE_EXPERTS + 1] = {};
        bool is_valid = true;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            const int wanted = first_expert + i < experts ? of_expert[first_expert + i] : 0;
            counts[i] = min(max(wanted, 0), capacity ? capacity : rows);
            is_valid &= counts[i] == wanted;
            starts[i + 1] =
                starts[i] + (capacity ? capacity : (counts[i] + alignment - 1) & -alignment);
            tiles[i + 1] = tiles[i] + ceil_div(unsigned(counts[i]), unsigned(height));
        }
        const int first_row = sum_of_earlier_lanes(starts[LANE_EXPERTS]);
        const int own_index = index - sum_of_earlier_lanes(tiles[LANE_EXPERTS]);
        RowTile tile = {};
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            const int start = first_row + starts[i], before = (own_index - tiles[i]) * height;
            is_valid &= counts[i] == 0 || start + counts[i] <= rows;
            if (own_index >= tiles[i] && own_index < tiles[i + 1]) {
                tile = {start + before, first_expert + i, min(counts[i] - before, height)};
            }
        }
        if (!__all_sync(ALL_LANES, is_valid)) {
            refuse(refused);
            tile = {};
        }
        const bool any_has_it = __any_sync(ALL_LANES, tile.count > 0);
        if (any_has_it ? tile.count > 0 : first_expert == 0) {
            *found = tile;
        }
    }
};

struct Batch {
    Rows x;
    void *y;
    bool wants_sums; // y is f32, and gets no bias
    // For a stack of experts, there are `tile_count` tiles, each with from 0 to `tile_rows` rows.
    // They are listed in device memory, or else follow from `counts`.
    int tile_rows;
    int64_t tile_count;
    const RowTile *row_tiles;
    RowCounts counts;
    // What to expect if the rows are shared evenly: the tiles that have any, and their rows.
    int64_t usual_tiles;
    int usual_rows;

    __host__ __device__ bool is_routed() const {
        return tile_rows > 0;
    }

    // Without experts, x is cut into tiles of `height` rows.
    __host__ __device__ int64_t count_tiles(int height) const {
        return is_routed() ? tile_count : ceil_div(x.count, height);
    }

    // For a batch without `counts`.
    __device__ RowTile tile(int64_t index, int height) const {
        if (row_tiles) {
            return row_tiles[index];
        }
        const int64_t first = index * height;
        return {first, 0, static_cast<int32_t>(min(x.count - first, int64_t{height}))};
    }

    // One whole warp of a block calls it, and `found` is in shared memory.
    __device__ void find_routed_tile(int index, RowTile *found) const {
        wait_for_previous_kernel();
        if (!row_tiles) {
            counts.find_tile(index, tile_rows, static_cast<int>(x.count), found);
        } else if (threadIdx.x % WARP == 0) {
            *found = row_tiles[index];
        }
    }

    template <typename T> __device__ void store(int64_t index, float sum, float bias) const {
        if (wants_sums) {
            static_cast<float *>(y)[index] = sum;
        } else {
            static_cast<T *>(y)[index] = narrow<T>(sum + bias);
        }
    }
};

#endif
