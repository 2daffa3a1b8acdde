// The product on Hopper. It computes the transpose, so that weights, decoded to x's type in
// registers, are wgmma's A operand and x, in shared memory, is B. Sums are f32.
//
// One thread fetches with TMA into a ring of stages. Each warpgroup owns a panel, and each of its
// warps a strip. A block walks several tiles, or a cluster splits the K of one.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_KERNEL_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_KERNEL_CUH

#include "kernels/cuda/groupwise/wgmma_feed.cuh"
#include "kernels/cuda/groupwise/wgmma_math.cuh"

#if HOPPER_CODE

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
__device__ void sum_scaled_weights(const WgmmaJob &job, int blocks, Cursor<ROWS> &cursor, int lane,
                                   TileSums<ROWS> &sums) {
    const Tiles &tiles = job.tiles;
    Dequantizer<T, BITS, SCALING> dequantizer(job, lane);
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
    const SegmentReader<T, BITS> reader(tiles, lane);
    TileSums<ROWS> part;
    float scales[LANE_COLUMNS] = {};
#pragma unroll 1
    for (; blocks > 0; blocks--, cursor.leave()) {
        cursor.enter();
        Codes<BITS> codes(cursor.record, 0, lane);
        uint32_t zeros[LANE_COLUMNS];
        if constexpr (FRACTIONAL) {
            reader.float_zeros(cursor.record, zeros);
        } else {
            reader.template zeros<false>(cursor.record, zeros);
        }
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
            sum_scaled_weights<T, BITS, ROWS, SCALING>(job, blocks, cursor, lane, sums);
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
        if (warp == consumers && elect_one()) {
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
    if (tiles.fractional) {
        return wgmma_product<T, NIBBLE, ROWS, Scaling::FRACTIONAL_ZERO>;
    }
    return tiles.scale_bytes == sizeof(float) ? wgmma_product<T, NIBBLE, ROWS, Scaling::WIDE_SCALE>
                                              : wgmma_product<T, NIBBLE, ROWS, Scaling::PLAIN>;
}

template <typename T> WgmmaKernel four_bit_kernel(const Tiles &tiles, int rows) {
    switch (rows) {
    case 16:
        if (!tiles.one_segment()) {
            return nullptr;
        }
        return tiles.fractional ? wgmma_product<T, NIBBLE, 16, Scaling::FRACTIONAL_SUMS>
                                : wgmma_product<T, NIBBLE, 16, Scaling::SUMS>;
    case 32:
        return four_bit_kernel<T, 32>(tiles);
    case 64:
        return four_bit_kernel<T, 64>(tiles);
    case 96:
        return four_bit_kernel<T, 96>(tiles);
    case 128:
        return four_bit_kernel<T, 128>(tiles);
    case 160:
        return four_bit_kernel<T, 160>(tiles);
    default:
        return nullptr;
    }
}

// Four bits have every height. The other common widths have one, to keep the build short.
// NULL if there is no kernel of that height for the layer.
inline WgmmaKernel wgmma_kernel(const Layer &layer, int rows) {
    return with_half_type(layer.dtype, [&](auto type) {
        using T = decltype(type);
        return with_bits(layer.tiles.bits, [&](auto bits) -> WgmmaKernel {
            constexpr int BITS = decltype(bits)::value;
            if constexpr (BITS == NIBBLE) {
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
