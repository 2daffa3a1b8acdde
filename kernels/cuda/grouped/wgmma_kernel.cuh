// The product on Hopper. It computes the transpose, so that weights, decoded to x's type in
// registers, are wgmma's A operand and x, in shared memory, is B. Sums are f32.
//
// One thread fetches with TMA into a ring of stages. Each warpgroup owns a panel, and each of its
// warps a strip. A block walks several tiles, or a cluster splits the K of one.
#ifndef KERNELS_CUDA_GROUPED_WGMMA_KERNEL_CUH
#define KERNELS_CUDA_GROUPED_WGMMA_KERNEL_CUH

#include "kernels/cuda/grouped/wgmma_math.cuh"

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

template <int ROWS>
__device__ void fetch_records(const Share<ROWS> &share, const Ring &ring, int first_panel,
                              int block) {
    const Tiles &tiles = share.job.tiles;
    const int panels = share.panels(), bytes = STRIPS_PER_PANEL * tiles.record_bytes;
    barrier_expect(ring.filled(), x_stage_bytes(ROWS) + panels * bytes);
#pragma unroll 1
    for (int i = 0; i < panels; i++) {
        // A panel past the last repeats it, and its sums are dropped.
        const int64_t panel = min(int64_t{first_panel + i}, tiles.panels - 1);
        bulk_load(share.record(ring.stage, i * STRIPS_PER_PANEL),
                  tiles.record(panel * STRIPS_PER_PANEL, block), bytes, ring.filled());
    }
}

template <int ROWS> __device__ void produce(const Share<ROWS> &share) {
    Ring ring = share.ring();
    bool first_tile = true;
    share.for_each_tile([&](int first_row, int first_panel) {
        // The ring's first weights are on their way while the kernel that makes x still runs.
        int fetched = share.first_block;
        if (first_tile) {
#pragma unroll 1
            for (Ring early = ring; early.parity == 0 && fetched < share.end_block;
                 early.advance()) {
                fetch_records(share, early, first_panel, fetched++);
            }
            prefetch_tensor_map(&share.job.x);
            wait_for_previous_kernel();
            let_next_kernel_start();
            first_tile = false;
        }
#pragma unroll 1
        for (int block = share.first_block; block < share.end_block; block++, ring.advance()) {
            if (block >= fetched) {
                barrier_wait(ring.emptied(), ring.parity ^ 1);
                fetch_records(share, ring, first_panel, block);
            }
#pragma unroll
            for (int box = 0; box < BLOCK / BOX; box++) {
                tile_load(share.x_stage(ring.stage) + box * ROWS * BOX * 2, &share.job.x,
                          block * BLOCK + box * BOX, first_row, ring.filled());
            }
        }
    });
}

// A consumer warp's way through the ring. A stage is handed back one block late, when the wgmma
// that read its x is known to have finished. Every thread arrives, each for its own reads.
template <int ROWS> struct Cursor {
    Ring ring;
    uint32_t first_x, first_record, record_step, finished = 0;
    const uint8_t *record;
    uint64_t x;

    __device__ Cursor(const Share<ROWS> &share, int warp)
        : ring(share.ring()), first_x(share.x_stage(0)),
          first_record(kept_for_warp(share.record(0, warp))),
          record_step(kept_for_warp(share.record(1, 0) - share.record(0, 0))) {}

    __device__ void enter() {
        record = shared_pointer<uint8_t>(first_record + ring.stage * record_step);
        x = swizzled_descriptor(first_x) + ring.stage * (x_stage_bytes(ROWS) >> 4);
        barrier_wait(ring.filled(), ring.parity);
    }

    __device__ void leave() {
        finished = ring.emptied();
        ring.advance();
    }

    __device__ void hand_back() {
        if (finished) {
            barrier_arrive(finished);
        }
        finished = 0;
    }
};

// A quarter is decoded while the one before it is multiplied, so they alternate register sets.
template <typename T, int BITS, int ROWS, Scaling SCALING>
__device__ void sum_scaled_weights(const Tiles &tiles, int blocks, Cursor<ROWS> &cursor, int lane,
                                   TileSums<ROWS> &sums) {
    Dequantizer<T, BITS, SCALING> dequantizer(tiles, lane);
#pragma unroll 1
    for (; blocks > 0; blocks--, cursor.leave()) {
        cursor.enter();
        Codes<BITS> codes(cursor.record, 0, lane);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            if (quarter == 0 || !tiles.one_segment()) {
                dequantizer.load(cursor.record + tiles.segment_offset(quarter));
            }
            uint32_t weights[PAIRS];
            dequantizer.decode(codes, weights);
            if (quarter + 1 < QUARTERS) {
                codes = Codes<BITS>(cursor.record, quarter + 1, lane);
            }
            sums.template start_quarter<T>(weights, cursor.x, quarter);
            wgmma_wait<1>();
            if (quarter == 0) {
                cursor.hand_back();
            }
        }
    }
    sums.finish();
}

// With few rows, scaling a block's sums is less work than scaling its weights. That waits until
// the next block's first quarter is decoded, by when the sums are ready.
template <typename T, int BITS, int ROWS, bool FRACTIONAL>
__device__ void scale_block_sums(const Tiles &tiles, int blocks, Cursor<ROWS> &cursor, int lane,
                                 TileSums<ROWS> &sums) {
    const SegmentReader<T> reader(tiles, lane);
    TileSums<ROWS> part;
    float scales[LANE_COLUMNS] = {};
#pragma unroll 1
    for (; blocks > 0; blocks--, cursor.leave()) {
        cursor.enter();
        Codes<BITS> codes(cursor.record, 0, lane);
        uint32_t zeros[LANE_COLUMNS];
        reader.zeros(cursor.record, zeros);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            uint32_t weights[PAIRS];
            codes.template subtract<T, FRACTIONAL>(zeros, weights);
            if (quarter + 1 < QUARTERS) {
                codes = Codes<BITS>(cursor.record, quarter + 1, lane);
            }
            if (quarter == 0) {
                pin_registers(weights);
                part.finish();
                sums.add_scaled(part, scales);
                cursor.hand_back();
                reader.scales(cursor.record, scales);
                part.template start_quarter<T, false>(weights, cursor.x, quarter);
            } else {
                part.template start_quarter<T>(weights, cursor.x, quarter);
                wgmma_wait<1>();
            }
        }
    }
    part.finish();
    sums.add_scaled(part, scales);
}

// Writes one lane's four columns of y, in the rows that its slots stand for.
template <typename T> struct Output {
    T *first;
    int64_t pitch;
    int rows, columns; // of y, from `first` on; of columns, at most the lane's own
    float4 bias;
    float unit;

    __device__ Output(const WgmmaJob &job, int tile_row, int64_t strip, int lane, float unit)
        : pitch(job.n), unit(unit) {
        const int row = tile_row + lane % 4 * 2;
        const int64_t column = min(strip * STRIP + lane / 4 * LANE_COLUMNS, job.n);
        first = static_cast<T *>(job.y) + row * pitch + column;
        rows = job.m - row;
        columns = static_cast<int>(min(job.n - column, int64_t{LANE_COLUMNS}));
        bias = *reinterpret_cast<const float4 *>(job.bias + (columns ? column : 0));
    }

    template <bool ALIGNED> __device__ void store(int slot, float4 sum) const {
        const int row = slot / 2 * 8 + slot % 2;
        store_four<ALIGNED>(first + row * pitch, row < rows ? columns : 0,
                            {fmaf(sum.x, unit, bias.x), fmaf(sum.y, unit, bias.y),
                             fmaf(sum.z, unit, bias.z), fmaf(sum.w, unit, bias.w)});
    }
};

// Each block of the cluster adds up every block's sums, in rank order, for some of the slots.
template <typename T, int ROWS>
__device__ void join_parts(const Share<ROWS> &share, const TileSums<ROWS> &sums,
                           const Output<T> &output) {
    const int threads = share.panels() * WARPGROUP, split = share.job.shape.split;
    float4 *parts = shared_pointer<float4>(share.shared) + threadIdx.x;
    sync_threads(1, threads);
#pragma unroll
    for (int slot = 0; slot < sums.SLOTS; slot++) {
        parts[slot * threads] = sums.slot(slot);
    }
    sync_cluster();
#pragma unroll 1
    for (int slot = share.rank; slot < sums.SLOTS; slot += split) {
        uint4 loaded[LARGEST_CLUSTER] = {};
#pragma unroll
        for (int rank = 0; rank < LARGEST_CLUSTER; rank++) {
            if (rank < split) {
                loaded[rank] = load_from_block(shared_address(parts + slot * threads), rank);
            }
        }
        float4 sum = {};
#pragma unroll
        for (const uint4 &part : loaded) {
            sum = {sum.x + __uint_as_float(part.x), sum.y + __uint_as_float(part.y),
                   sum.z + __uint_as_float(part.z), sum.w + __uint_as_float(part.w)};
        }
        if (output.pitch % LANE_COLUMNS == 0) {
            output.template store<true>(slot, sum);
        } else {
            output.template store<false>(slot, sum);
        }
    }
    leave_cluster();
}

template <typename T, int BITS, int ROWS, Scaling SCALING>
__device__ void consume(const Share<ROWS> &share, int warp, int lane) {
    constexpr bool scales_sums = SCALING == Scaling::SUMS || SCALING == Scaling::FRACTIONAL_SUMS;
    const WgmmaJob &job = share.job;
    const int blocks = share.end_block - share.first_block;
    Cursor<ROWS> cursor(share, warp);
    share.for_each_tile([&](int first_row, int first_panel) {
        const Output<T> output(job, first_row, int64_t{first_panel} * STRIPS_PER_PANEL + warp, lane,
                               scales_sums ? 1.0f : job.unit);
        TileSums<ROWS> sums;
        if constexpr (scales_sums) {
            scale_block_sums<T, BITS, ROWS, SCALING == Scaling::FRACTIONAL_SUMS>(
                job.tiles, blocks, cursor, lane, sums);
        } else {
            sum_scaled_weights<T, BITS, ROWS, SCALING>(job.tiles, blocks, cursor, lane, sums);
        }
        cursor.hand_back();
        wait_for_previous_kernel();
        if (job.joins) {
            join_parts(share, sums, output);
            return;
        }
#pragma unroll
        for (int slot = 0; slot < sums.SLOTS; slot++) {
            output.template store<true>(slot, sums.slot(slot));
        }
    });
}

#endif

template <typename T, int BITS, int ROWS, Scaling SCALING>
__global__ void __launch_bounds__(block_threads(ROWS, is_tall(ROWS) ? 2 : 1), most_resident(ROWS))
    wgmma_product(const __grid_constant__ WgmmaJob job) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t stages[];
    const Share<ROWS> share(job, kept_for_warp(shared_address(stages)));
    const int consumers = share.panels() * STRIPS_PER_PANEL;
    const int warp = kept_for_warp(threadIdx.x / WARP), lane = kept(threadIdx.x % WARP);
    if (threadIdx.x < job.shape.stages) {
        Ring ring = share.ring();
        ring.stage = threadIdx.x;
        barrier_init(ring.filled(), 1);
        barrier_init(ring.emptied(), consumers * WARP);
        publish_barriers();
    }
    __syncthreads();
    if (warp >= consumers) {
        if constexpr (is_tall(ROWS)) {
            give_up_registers<40>();
        }
        if (threadIdx.x == consumers * WARP) {
            produce(share);
        }
        if (job.joins) {
            __syncwarp();
            sync_cluster();
            leave_cluster();
        }
    } else {
        if constexpr (is_tall(ROWS)) {
            claim_registers<232>();
        }
        consume<T, BITS, ROWS, SCALING>(share, warp, lane);
    }
#endif
}

template <typename T, int ROWS> WgmmaKernel four_bit_kernel(const Tiles &tiles) {
    return tiles.fractional ? wgmma_product<T, 4, ROWS, Scaling::FRACTIONAL_ZERO>
           : tiles.scale_bytes == sizeof(float) ? wgmma_product<T, 4, ROWS, Scaling::WIDE_SCALE>
                                                : wgmma_product<T, 4, ROWS, Scaling::PLAIN>;
}

template <typename T> WgmmaKernel four_bit_kernel(const Tiles &tiles, int rows) {
    if (rows == 16) {
        return !tiles.one_segment() ? nullptr
               : tiles.fractional   ? wgmma_product<T, 4, 16, Scaling::FRACTIONAL_SUMS>
                                    : wgmma_product<T, 4, 16, Scaling::SUMS>;
    }
    return rows == 32   ? four_bit_kernel<T, 32>(tiles)
           : rows == 64 ? four_bit_kernel<T, 64>(tiles)
           : rows == 96 ? four_bit_kernel<T, 96>(tiles)
                        : four_bit_kernel<T, 128>(tiles);
}

// Four bits have every height. The other common widths have one, to keep the build short.
// NULL if there is no kernel of that height for the layer.
inline WgmmaKernel wgmma_kernel(const Layer &layer, int rows) {
    return with_half_type(layer.dtype, [&](auto type) {
        using T = decltype(type);
        return with_bits(layer.tiles.bits, [&](auto bits) -> WgmmaKernel {
            constexpr int BITS = decltype(bits)::value;
            if constexpr (BITS == 4) {
                return four_bit_kernel<T>(layer.tiles, rows);
            } else if constexpr (is_common_width(BITS)) {
                return rows == 64 ? wgmma_product<T, BITS, 64, Scaling::ANY> : nullptr;
            } else {
                return nullptr;
            }
        });
    });
}

#endif
