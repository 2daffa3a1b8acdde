// The Hopper kernel's ring of stages, a block's share of the work, and the thread that fetches it.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_FEED_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_FEED_CUH

#include "kernels/cuda/groupwise/wgmma_job.cuh"

#if HOPPER_CODE

enum NamedBarrier {
    SET_UP_BARRIER = 1,
    WAYS_BARRIER
};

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

    __device__ void advance(int steps = 1) {
        stage += steps;
        if (stage >= stages) {
            stage -= stages;
            parity ^= 1;
        }
    }
};

struct Tile {
    int first_row, rows, first_panel, expert;
};

// This block's share of the work.
struct Share {
    const WgmmaJob &job;
    const uint32_t shared;
    const int height, x_row_bytes; // of a stage
    const int rank, first_block, blocks;

    __device__ Share(const WgmmaJob &job, uint32_t shared, int height, int x_bytes)
        : job(job), shared(shared), height(height), x_row_bytes(BLOCK * x_bytes),
          rank(cluster_rank()), first_block(rank * job.part + min(rank, job.longer_parts)),
          blocks(job.part + (rank < job.longer_parts)) {}

    // The threads that read one stage.
    __device__ int readers() const {
        return job.shape.panels * WARPGROUP;
    }

    // The rows of a block that serves one of several experts.
    __device__ RowTile *routed_rows() const {
        return shared_pointer<RowTile>(shared + job.tail_start);
    }

    __device__ bool has_rows() const {
        return !job.batch.is_routed() || routed_rows()->count > 0;
    }

    __device__ uint32_t joined() const {
        return shared + job.tail_start + sizeof(RowTile);
    }

    __device__ Ring ring() const {
        return {joined() + BARRIER_BYTES, job.shape.stages};
    }

    __device__ uint32_t x_stage(int stage) const {
        return shared + stage * height * x_row_bytes;
    }

    __device__ uint32_t record(int stage, int strip) const {
        return x_stage(job.shape.stages) +
               (stage * job.shape.panels * STRIPS_PER_PANEL + strip) * job.tiles.record_bytes;
    }

    // With experts, each block has only one tile.
    __device__ Tile tile(int index) const {
        const TileOrder &order = job.order;
        const int band = order.band_tiles.quotient(index);
        const int in_band = index - band * order.band_tiles.value;
        const SmallDivisor band_height =
            band < order.full_bands ? order.band_height : order.last_height;
        const int across = band_height.quotient(in_band),
                  down = in_band - across * band_height.value;
        const int first_panel = order.first_panel + across * job.shape.panels;
        if (job.batch.is_routed()) {
            const RowTile rows = *routed_rows();
            return {static_cast<int>(rows.first), rows.count, first_panel, rows.expert};
        }
        const int first_row = (band * order.band_height.value + down) * height;
        return {first_row, min(static_cast<int>(job.batch.x.count) - first_row, height),
                first_panel, 0};
    }

    template <typename Body> __device__ void for_each_tile(Body body) const {
        int index = cluster_index();
#pragma unroll 1
        do {
            body(tile(index));
            index += gridDim.x;
        } while (index < job.order.count);
    }
};

// A tile's records, block after block.
struct RecordStream {
    const Share &share;
    const uint8_t *next;
    uint64_t policy;
    int64_t to_second_panel;
    uint32_t panel_bytes;

    __device__ RecordStream(const Share &share, const Tile &tile)
        : share(share), policy(cache_policy(share.job.reads_weights_once)) {
        const Tiles &tiles = share.job.tiles;
        const uint32_t panel = tile.expert * tiles.panels + tile.first_panel;
        next = tiles.record(panel * STRIPS_PER_PANEL, share.first_block);
        panel_bytes = STRIPS_PER_PANEL * tiles.record_bytes;
        // A panel past the last repeats it, and its sums are dropped.
        to_second_panel =
            tile.first_panel + 1 < tiles.panels ? int64_t{tiles.blocks} * panel_bytes : 0;
    }

    __device__ void fetch(const Ring &ring) {
        const uint32_t to = share.record(ring.stage, 0);
        bulk_load(to, next, panel_bytes, ring.filled(), policy);
        if (share.job.shape.panels == 2) {
            bulk_load(to + panel_bytes, next + to_second_panel, panel_bytes, ring.filled(), policy);
        }
        next += panel_bytes;
    }
};

template <typename Stream> __device__ void produce(const Share &share) {
    const WgmmaJob &job = share.job;
    const int boxes = share.x_row_bytes / BOX_BYTES;
    Ring ring = share.ring();
    bool has_waited = false;
    share.for_each_tile([&](const Tile &tile) {
        const bool is_short = tile.rows <= job.short_rows;
        const CUtensorMap *x = is_short ? &job.short_x : &job.x;
        const uint32_t stage_bytes =
            (is_short ? job.short_rows : share.height) * share.x_row_bytes +
            (share.record(1, 0) - share.record(0, 0));
        Stream weights(share, tile);
#pragma unroll 1
        for (int i = 0; i < share.blocks; i++, ring.advance()) {
            const int block = share.first_block + i;
            if (has_waited) {
                barrier_wait(ring.emptied(), ring.parity ^ 1);
            }
            barrier_expect(ring.filled(), stage_bytes);
            weights.fetch(ring);
            // The first weights are on their way while the kernel that makes x still runs. Any more
            // would hold up the first x.
            if (!has_waited) {
                if (!job.x_is_ready) {
                    wait_for_previous_kernel();
                }
                let_next_kernel_start();
                has_waited = true;
            }
#pragma unroll
            for (int box = 0; box < boxes; box++) {
                tile_load(share.x_stage(ring.stage) + box * share.height * BOX_BYTES, x,
                          block * BLOCK + box * (BLOCK / boxes), tile.first_row, ring.filled());
            }
        }
    });
}

// A consumer warp's way through the ring. A stage is handed back when the wgmma that read it is
// known to have finished, which may be one block later. Every thread arrives, for its own reads.
struct Cursor {
    Ring ring;
    const int way, ways;
    const int strip, blocks; // this warp's, in each tile
    const uint64_t first_x;
    const uint32_t x_step, first_record, record_step;
    uint32_t record_address, finished = 0;
    uint64_t x;

    // A block with several ways has only one tile.
    __device__ Cursor(const Share &share, int warp)
        : ring(share.ring()), way(share.job.shape.ways > 1 ? warp / STRIPS_PER_PANEL : 0),
          ways(share.job.shape.ways), strip(warp - way * STRIPS_PER_PANEL),
          blocks(ways > 1 ? (share.blocks + 1 - way) / 2 : share.blocks),
          first_x(swizzled_descriptor(share.x_stage(0))),
          x_step(share.height * share.x_row_bytes / DESCRIPTOR_UNIT),
          first_record(kept_for_warp(share.record(0, strip))),
          record_step(kept_for_warp(share.record(1, 0) - share.record(0, 0))) {
        ring.stage = way;
    }

    __device__ const uint8_t *enter() {
        record_address = first_record + ring.stage * record_step;
        x = first_x + ring.stage * x_step;
        // A parity cannot tell this block's arrival from the one before the last, so the other
        // way's use of the stage must be known to be over.
        if (ways > 1) {
            barrier_wait(ring.emptied(), ring.parity ^ 1);
        }
        barrier_wait(ring.filled(), ring.parity);
        return shared_pointer<uint8_t>(record_address);
    }

    __device__ void leave() {
        finished = ring.emptied();
        ring.advance(ways);
    }

    __device__ void hand_back() {
        if (finished) {
            barrier_arrive(finished);
        }
        finished = 0;
    }
};

#endif
#endif
