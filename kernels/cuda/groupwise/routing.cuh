// Turns the routing of `gemm_experts` into a list of tiles of rows, on the GPU. Whatever the counts
// and ids are, every tile lies within x.
#ifndef KERNELS_CUDA_GROUPWISE_ROUTING_CUH
#define KERNELS_CUDA_GROUPWISE_ROUTING_CUH

#include "formats/experts.h"
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/groupwise/layer.cuh"

constexpr int ROUTING_THREADS = 1024;
constexpr int64_t NO_ROW = -1;

// With top-k, each slot gets a row of its own, and an expert's rows lie together. Their order
// differs from run to run, but a row's sums do not depend on its place.
struct Slots {
    const int32_t *ids; // NULL for the other routings
    int64_t per_token;
    int32_t least_id;
    int64_t *row_of_slot, *token_of_row;
    unsigned long long *tallies; // of each expert: first its number of rows, and then its first row
};

struct Routing {
    int64_t experts, rows;
    row_layout layout;
    const int32_t *counts;
    Slots slots;
    RowTile *tiles;
    int64_t tile_count;
    int tile_rows;
    int32_t *refused;
};

// The sum of the earlier lanes' values, plus `total`, to which all of them are then added.
__device__ inline int64_t take_next(int64_t value, int64_t *total) {
    const int64_t start = *total + sum_of_earlier_lanes(value);
    *total = __shfl_sync(ALL_LANES, start + value, WARP - 1);
    return start;
}

__device__ inline int64_t wanted_rows(const Routing &routing, int64_t expert) {
    if (expert >= routing.experts) {
        return 0;
    }
    return routing.counts ? routing.counts[expert]
                          : static_cast<int64_t>(routing.slots.tallies[expert]);
}

// One warp calls it.
__device__ inline void list_tiles(const Routing &routing) {
    const int height = routing.tile_rows;
    int64_t rows = 0, tiles = 0;
    for (int64_t expert = threadIdx.x; expert - threadIdx.x < routing.experts; expert += WARP) {
        const int64_t wanted = wanted_rows(routing, expert), most = max(wanted, int64_t{0});
        const int64_t first = take_next(next_first_row(routing.layout, 0, most), &rows);
        const int64_t room = routing.layout.capacity ? routing.layout.capacity
                                                     : max(routing.rows - first, int64_t{0});
        const int64_t count = min(most, room);
        if (count != wanted) {
            refuse(routing.refused);
        }
        RowTile *tile = routing.tiles + take_next(ceil_div(count, height), &tiles);
        for (int64_t row = 0; row < count; row += height) {
            *tile++ = {first + row, static_cast<int32_t>(expert),
                       static_cast<int32_t>(min(count - row, int64_t{height}))};
        }
        if (routing.slots.ids && expert < routing.experts) {
            routing.slots.tallies[expert] = first;
        }
    }
    for (int64_t unused = tiles + threadIdx.x; unused < routing.tile_count; unused += WARP) {
        routing.tiles[unused] = {};
    }
}

// Gives each slot its rank among those of its expert.
__device__ inline void tally_slots(const Routing &routing) {
    const Slots &slots = routing.slots;
    FOR_EACH(expert, routing.experts) {
        slots.tallies[expert] = 0;
    }
    __syncthreads();
    FOR_EACH(slot, routing.rows) {
        const int32_t id = slots.ids[slot];
        bool is_valid = id >= slots.least_id && id < routing.experts;
        for (int64_t earlier = slot - slot % slots.per_token; earlier < slot; earlier++) {
            is_valid = is_valid && (id == NO_EXPERT || slots.ids[earlier] != id);
        }
        if (!is_valid) {
            refuse(routing.refused);
        }
        slots.row_of_slot[slot] = NO_ROW;
        if (is_valid && id != NO_EXPERT) {
            slots.row_of_slot[slot] = atomicAdd(slots.tallies + id, 1);
        }
    }
}

__device__ inline void place_slots(const Routing &routing) {
    const Slots &slots = routing.slots;
    FOR_EACH(slot, routing.rows) {
        int64_t &row = slots.row_of_slot[slot];
        if (row != NO_ROW) {
            row += slots.tallies[slots.ids[slot]];
            slots.token_of_row[row] = slot / slots.per_token;
        }
    }
}

// One block runs it, which needs only one warp without top-k.
static __global__ void __launch_bounds__(ROUTING_THREADS)
    route_rows(const __grid_constant__ Routing routing) {
    follow_previous_kernel();
    if (routing.slots.ids) {
        tally_slots(routing);
    }
    __syncthreads();
    if (threadIdx.x < WARP) {
        list_tiles(routing);
    }
    __syncthreads();
    if (routing.slots.ids) {
        place_slots(routing);
    }
}

#endif
