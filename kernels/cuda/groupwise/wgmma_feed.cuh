// The Hopper kernel's ring of stages, a block's share of the work, and the thread that fetches it.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_FEED_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_FEED_CUH

#include "kernels/cuda/groupwise/wgmma_job.cuh"

#if HOPPER_CODE

struct Ring {
    uint32_t barriers;
    int stages, stage = 0;
    uint32_t parity = 0;

    __device__ uint32_t filled() const {
        return barriers + stage * BARRIER_BYTES;
    }

    __device__ uint32_t emptied() const {
        return barriers + (stages + stage) * BARRIER_BYTES;
    }

    __device__ void advance() {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// This block's share of the work.
template <int ROWS> struct Share {
    const WgmmaJob &job;
    uint32_t shared;
    int rank, first_block, end_block;

    __device__ Share(const WgmmaJob &job, uint32_t shared)
        : job(job), shared(shared), rank(cluster_rank()),
          first_block(rank * job.tiles.blocks / job.shape.split),
          end_block((rank + 1) * job.tiles.blocks / job.shape.split) {}

    __device__ int panels() const {
        return is_tall(ROWS) ? job.shape.panels : 1;
    }

    __device__ Ring ring() const {
        return {shared + job.barrier_start, job.shape.stages};
    }

    __device__ uint32_t x_stage(int stage) const {
        return shared + stage * x_stage_bytes(ROWS);
    }

    __device__ uint32_t record(int stage, int strip) const {
        return shared + job.shape.stages * x_stage_bytes(ROWS) +
               (stage * panels() * STRIPS_PER_PANEL + strip) * job.tiles.record_bytes;
    }

    // Calls body(first row, first panel). Tiles go down a band of rows and then across, so that
    // those in flight share both x and weights in L2.
    template <typename Body> __device__ void for_each_tile(Body body) const {
        constexpr int band = 8;
#pragma unroll 1
        for (int tile = cluster_index(); tile < job.row_tiles * job.column_tiles;
             tile += gridDim.x) {
            const int top = tile / (band * job.column_tiles) * band;
            const int height = min(band, job.row_tiles - top);
            const int in_band = tile - top * job.column_tiles;
            body((top + in_band % height) * ROWS, in_band / height * panels());
        }
    }
};

// A tile's records, block after block.
template <int ROWS> struct RecordStream {
    const Share<ROWS> &share;
    const uint8_t *next;
    uint64_t policy;
    int64_t to_second_panel;
    uint32_t panel_bytes, stage_bytes;

    __device__ RecordStream(const Share<ROWS> &share, int first_panel, int x_rows) : share(share) {
        const Tiles &tiles = share.job.tiles;
        next = tiles.record(first_panel * STRIPS_PER_PANEL, share.first_block);
        policy = cache_policy(share.job.row_tiles == 1);
        panel_bytes = STRIPS_PER_PANEL * tiles.record_bytes;
        stage_bytes = x_stage_bytes(x_rows) + share.panels() * panel_bytes;
        // A panel past the last repeats it, and its sums are dropped.
        to_second_panel = first_panel + 1 < tiles.panels ? int64_t{tiles.blocks} * panel_bytes : 0;
    }

    __device__ void fetch(const Ring &ring) {
        const uint32_t to = share.record(ring.stage, 0);
        barrier_expect(ring.filled(), stage_bytes);
        bulk_load(to, next, panel_bytes, ring.filled(), policy);
        if (share.panels() == 2) {
            bulk_load(to + panel_bytes, next + to_second_panel, panel_bytes, ring.filled(), policy);
        }
        next += panel_bytes;
    }

    __device__ void prefetch(int blocks) const {
#pragma unroll 1
        for (int i = 0; i < blocks; i++) {
            bulk_prefetch(next + i * panel_bytes, panel_bytes, policy);
        }
    }
};

template <int ROWS> __device__ void produce(const Share<ROWS> &share) {
    Ring ring = share.ring();
    bool first_tile = true;
    share.for_each_tile([&](int first_row, int first_panel) {
        const int x_rows = min(share.job.m - first_row, ROWS);
        const CUtensorMap *x = x_rows < ROWS ? &share.job.last_x : &share.job.x;
        RecordStream<ROWS> records(share, first_panel, x_rows);
        // The first weights are on their way while the kernel that makes x still runs.
        int fetched = share.first_block;
        if (first_tile) {
#pragma unroll 1
            for (Ring early = ring; early.parity == 0 && fetched < share.end_block;
                 early.advance(), fetched++) {
                records.fetch(early);
            }
            records.prefetch(min(share.job.shape.prefetched, share.end_block - fetched));
            prefetch_tensor_map(x);
            wait_for_previous_kernel();
            let_next_kernel_start();
            first_tile = false;
        }
#pragma unroll 1
        for (int block = share.first_block; block < share.end_block; block++, ring.advance()) {
            if (block >= fetched) {
                barrier_wait(ring.emptied(), ring.parity ^ 1);
                records.fetch(ring);
            }
#pragma unroll
            for (int box = 0; box < BLOCK / BOX; box++) {
                tile_load(share.x_stage(ring.stage) + box * ROWS * BOX * 2, x,
                          block * BLOCK + box * BOX, first_row, ring.filled());
            }
        }
    });
}

#endif
#endif
