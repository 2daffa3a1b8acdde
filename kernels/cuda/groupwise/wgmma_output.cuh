// From the Hopper kernel's sums to y, either straight from registers or joined across a cluster.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_OUTPUT_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_OUTPUT_CUH

#include "kernels/cuda/groupwise/decode.cuh"
#include "kernels/cuda/groupwise/wgmma_feed.cuh"
#include "kernels/cuda/groupwise/wgmma_sums.cuh"

#if HOPPER_CODE

// Writes one lane's four columns of y, in the rows that its slots stand for. With two ways, each
// writes half of the tile's rows.
struct Output {
    const WgmmaJob &job;
    int64_t first;     // in y
    int rows, columns; // of the tile, from `first` on; of columns, at most the lane's own
    float4 bias = {};

    __device__ Output(const Share &share, const Tile &tile, const Cursor &cursor, int lane)
        : job(share.job) {
        const int64_t strip = int64_t{tile.first_panel} * STRIPS_PER_PANEL + cursor.strip;
        const int64_t column = min(strip * STRIP + lane / 4 * LANE_COLUMNS, job.n);
        const int row = cursor.way * rows_of_a_way(share.height) + slot_row(0, lane);
        first = (tile.first_row + row) * job.n + column;
        rows = tile.rows - row;
        columns = static_cast<int>(min(job.n - column, int64_t{LANE_COLUMNS}));
        if (columns && !job.batch.wants_sums) {
            const int64_t before = tile.expert * job.tiles.panels * PANEL;
            bias = *reinterpret_cast<const float4 *>(job.bias + before + column);
        }
    }

    template <typename Y, bool ALIGNED>
    __device__ void store(int slot, float4 sum, float unit) const {
        const int row = slot_row(slot, 0);
        store_four<ALIGNED>(static_cast<Y *>(job.batch.y) + first + row * job.n,
                            row < rows ? columns : 0,
                            {fmaf(sum.x, unit, bias.x), fmaf(sum.y, unit, bias.y),
                             fmaf(sum.z, unit, bias.z), fmaf(sum.w, unit, bias.w)});
    }
};

// Each of two ways passes half of its rows to the other through the stages, and keeps the total of
// the other half.
template <int WAY, int ROWS>
__device__ void join_ways(const Share &share, const TileSums<ROWS> &sums,
                          TileSums<rows_of_a_way(ROWS)> &half) {
    constexpr int octets = rows_of_a_way(ROWS) / OCTET, fours = 2 * octets;
    float4 *parts = shared_pointer<float4>(share.shared) + threadIdx.x % WARPGROUP;
    sync_branches(WAYS_BARRIER, 2 * WARPGROUP);
#pragma unroll
    for (int i = 0; i < fours; i++) {
        parts[(WAY * fours + i) * WARPGROUP] = sums.four(i % 2, (1 - WAY) * octets + i / 2);
    }
    sync_branches(WAYS_BARRIER, 2 * WARPGROUP);
#pragma unroll
    for (int i = 0; i < fours; i++) {
        const float4 own = sums.four(i % 2, WAY * octets + i / 2);
        const float4 other = parts[((1 - WAY) * fours + i) * WARPGROUP];
        half.set_four(i % 2, i / 2,
                      {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w});
    }
    half.pin();
}

// The blocks of a cluster own the octets of rows in turn. Each sends its sums to their owners, who
// keep them as [sender][octet][tile][thread] and add them in rank order, so no atomics are needed.
class Join {
  public:
    __device__ explicit Join(const Share &share)
        : share(share), split(share.job.shape.split), most_octets(count_octets(0)),
          own_octets(count_octets(share.rank)),
          tile_bytes(share.job.shape.warpgroups() * WARPGROUP * sizeof(float4)),
          start(share.shared + threadIdx.x * sizeof(float4)) {}

    // One thread calls it, before the block's first synchronization.
    __device__ void expect() const {
        barrier_init(share.joined(), 1);
        barrier_expect(share.joined(), (split - 1) * own_octets * 2 * tile_bytes);
        publish_barriers();
    }

    template <int ROWS> __device__ void send(const TileSums<ROWS> &sums) const {
        // The sums overwrite the stages, so every block must have finished with them.
        meet_cluster();
        uint32_t to = start + share.rank * most_octets * 2 * tile_bytes;
        int owner = 0;
#pragma unroll
        for (int octet = 0; octet < ROWS / OCTET; octet++) {
#pragma unroll
            for (int tile = 0; tile < 2; tile++) {
                send_to_block(to + tile * tile_bytes, sums.four(tile, octet), share.joined(), owner,
                              owner == share.rank);
            }
            const bool wraps = ++owner == split;
            owner = wraps ? 0 : owner;
            to += wraps ? 2 * tile_bytes : 0;
        }
    }

    template <typename Y> __device__ void add_up(const Output &output, float unit) const {
        barrier_wait(share.joined(), 0);
        const bool is_aligned = share.job.n % LANE_COLUMNS == 0;
#pragma unroll 1
        for (int i = 0; i < own_octets; i++) {
            float4 sums[2] = {}; // of its two rows
            uint32_t from = start + i * 2 * tile_bytes;
#pragma unroll 2
            for (int sender = 0; sender < split; sender++, from += most_octets * 2 * tile_bytes) {
                const float4 left = *shared_pointer<float4>(from);
                const float4 right = *shared_pointer<float4>(from + tile_bytes);
                sums[0] = {sums[0].x + left.x, sums[0].y + left.z, sums[0].z + right.x,
                           sums[0].w + right.z};
                sums[1] = {sums[1].x + left.y, sums[1].y + left.w, sums[1].z + right.y,
                           sums[1].w + right.w};
            }
            const int slot = 2 * (i * split + share.rank);
            if (is_aligned) {
                output.store<Y, true>(slot, sums[0], unit);
                output.store<Y, true>(slot + 1, sums[1], unit);
            } else {
                output.store<Y, false>(slot, sums[0], unit);
                output.store<Y, false>(slot + 1, sums[1], unit);
            }
        }
    }

  private:
    const Share &share;
    const int split, most_octets, own_octets;
    const uint32_t tile_bytes, start;

    __device__ int count_octets(int rank) const {
        const WgmmaJob &job = share.job;
        const int all = (job.shape.ways > 1 ? rows_of_a_way(share.height) : share.height) / OCTET;
        return job.by_split.quotient(all + job.shape.split - 1 - rank);
    }
};

template <typename T, int ROWS>
__device__ void send_or_store(const Share &share, const Output &output, TileSums<ROWS> &sums,
                              float unit) {
    if (share.job.joins) {
        return Join(share).send(sums);
    }
#pragma unroll
    for (int slot = 0; slot < sums.SLOTS; slot++) {
        output.store<T, true>(slot, sums.slot(slot), unit);
    }
}

template <typename T, int ROWS>
__device__ void write_tile(const Share &share, int way, const Output &output, TileSums<ROWS> &sums,
                           float unit) {
    const WgmmaJob &job = share.job;
    if (job.shape.ways > 1) {
        TileSums<rows_of_a_way(ROWS)> half;
        way ? join_ways<1>(share, sums, half) : join_ways<0>(share, sums, half);
        send_or_store<T>(share, output, half, unit);
    } else {
        send_or_store<T>(share, output, sums, unit);
    }
    if (job.joins) {
        const Join join(share);
        job.batch.wants_sums ? join.add_up<float>(output, unit) : join.add_up<T>(output, unit);
    }
}

#endif
#endif
