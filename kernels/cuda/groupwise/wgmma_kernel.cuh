// The product on Hopper. It computes the transpose, so that weights are wgmma's A operand, which
// may be in registers, and x, in shared memory, is B. Few rows of x then waste little.
//
// One thread fetches with TMA into a ring of stages. Each warpgroup owns a panel, and each of its
// warps a strip. A block walks several tiles, or a cluster splits the K of one.
//
// A `Math` type does the arithmetic. It has the type of y as `Element`, the `ROWS` of a tile, the
// `X_BYTES` of an input, the `Stream` that fetches its weights, and `multiply`, which finds a
// tile's sums and returns the power of two that they still have to be multiplied by.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_KERNEL_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_KERNEL_CUH

#include "kernels/cuda/groupwise/wgmma_output.cuh"

#if HOPPER_CODE

template <typename Math> __device__ void consume(const Share &share, int warp, int lane) {
    const WgmmaJob &job = share.job;
    if (warp == 0 && elect_one()) {
        prefetch_tensor_map(&job.x);
        prefetch_tensor_map(&job.short_x);
    } else if (warp == 1 && job.joins && elect_one()) {
        Join(share).expect();
    }
    Cursor cursor(share, warp);
    sync_threads(SET_UP_BARRIER, job.shape.warpgroups() * WARPGROUP + WARP);
    if (!share.has_rows()) {
        return;
    }
    share.for_each_tile([&](const Tile &tile) {
        const Output output(share, tile, cursor, lane);
        TileSums<Math::ROWS> sums;
        const float unit = Math::multiply(share, tile, cursor, lane, sums);
        cursor.hand_back();
        wait_for_previous_kernel();
        write_tile<typename Math::Element>(share, cursor.way, output, sums, unit);
    });
}

// The warp that fetches sets up the ring by itself, so that it waits for no other.
template <typename Math> __device__ void set_up_and_produce(const Share &share, int lane) {
    const WgmmaJob &job = share.job;
    if (lane < job.shape.stages) {
        Ring ring = share.ring();
        ring.stage = lane;
        barrier_init(ring.filled(), 1);
        barrier_init(ring.emptied(), share.readers());
        publish_barriers();
    }
    if (job.batch.is_routed()) {
        job.batch.find_routed_tile(job.order.band_tiles.quotient(cluster_index()),
                                   share.routed_rows());
    }
    __syncwarp();
    release_threads(SET_UP_BARRIER, job.shape.warpgroups() * WARPGROUP + WARP);
    if (share.has_rows() && elect_one()) {
        produce<typename Math::Stream>(share);
    }
}

#endif

template <typename Math>
__global__ void __launch_bounds__(most_threads(Math::ROWS), 1)
    wgmma_product(const __grid_constant__ WgmmaJob job) {
#if HOPPER_CODE
    constexpr int producer_registers = is_short_of_registers(Math::ROWS) ? 24 : 40,
                  consumer_registers = is_short_of_registers(Math::ROWS) ? 240 : 232;
    extern __shared__ __align__(1024) uint8_t stages[];
    const Share share(job, kept_for_warp(shared_address(stages)), Math::ROWS, Math::X_BYTES);
    const int warp = kept_for_warp(threadIdx.x / WARP), lane = kept(threadIdx.x % WARP);
    const int consumers = job.shape.warpgroups() * STRIPS_PER_PANEL;
    if (warp >= consumers) {
        if constexpr (is_tall(Math::ROWS)) {
            give_up_registers<producer_registers>();
        }
        if (warp == consumers) {
            set_up_and_produce<Math>(share, lane);
        }
    } else {
        if constexpr (is_tall(Math::ROWS)) {
            claim_registers<consumer_registers>();
        }
        consume<Math>(share, warp, lane);
    }
#endif
}

// The kernel of Math<rows>, if that is one of the HEIGHTS.
template <template <int> typename Math, int... HEIGHTS> WgmmaKernel kernel_of_height(int rows) {
    WgmmaKernel found = nullptr;
    ((found = rows == HEIGHTS ? wgmma_product<Math<HEIGHTS>> : found), ...);
    return found;
}

#endif
