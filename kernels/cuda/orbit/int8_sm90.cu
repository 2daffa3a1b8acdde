// The int8 product with wgmma. A block takes 128 outputs x TOKENS tokens. One thread feeds a ring
// of stages by TMA, and two warpgroups of 64 outputs each consume them.
//
// Streaming: blocks stay for many tiles and store them by TMA, while the next one is multiplied.
// Two blocks may form a cluster and fetch half of their common tokens each.
// Otherwise a cluster takes one tile and splits K, and its blocks add their sums through shared
// memory. That fills the GPU when tiles are few, and serves every output type and width.
#include "kernels/cuda/orbit/int8_sm90.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace {

constexpr int CONSUMERS = 2 * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;
constexpr int BOX_OUTPUTS = TILE_OUTPUTS / 2, BOX_TOKENS = 64,
              BOX_BYTES = BOX_OUTPUTS * BOX_TOKENS * 2;
constexpr int SWIZZLE_ALIGNMENT = 1024;

template <int TOKENS> struct Shared {
    static constexpr bool CAN_STREAM = TOKENS >= FEWEST_STREAMING_TOKENS;
    static constexpr int STAGE_BYTES = TOKENS * STEP_K + WEIGHT_TILE_BYTES;
    static constexpr int STAGES = TOKENS == 256 ? 4 : TOKENS == 128 ? 7 : (100 << 10) / STAGE_BYTES;
    static constexpr int OUTPUT_BYTES = CAN_STREAM ? TOKENS * TILE_OUTPUTS * 2 : 0;
    static constexpr int BYTES = STAGES * STAGE_BYTES + OUTPUT_BYTES + TOKENS * 2 * sizeof(float) +
                                 STAGES * 2 * sizeof(uint64_t);
    static_assert(TOKENS * SUM_PITCH * sizeof(int32_t) <= STAGES * STAGE_BYTES);

    uint32_t base;

    __device__ uint32_t tokens(int stage) const {
        return base + stage * STAGE_BYTES;
    }
    __device__ uint32_t weights(int stage) const {
        return tokens(stage) + TOKENS * STEP_K;
    }
    __device__ uint32_t output(int warpgroup) const {
        return tokens(STAGES) + warpgroup * (OUTPUT_BYTES / 2);
    }
    __device__ uint32_t norms(int warpgroup) const {
        return output(2) + warpgroup * TOKENS * sizeof(float);
    }
    __device__ uint32_t full(int stage) const {
        return norms(2) + stage * sizeof(uint64_t);
    }
    __device__ uint32_t empty(int stage) const {
        return full(STAGES + stage);
    }
};

#if HOPPER_CODE

template <int STAGES> struct Ring {
    int stage = 0;
    uint32_t parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// A block's part of a tile.
struct Work {
    int64_t first_token;
    int output_tile, tokens, first_step, last_step;

    // Tiles run down bands of a few token tiles, so that those in flight share much of their data.
    __device__ Work(const Int8Product &product, const Int8Schedule &schedule, unsigned tile) {
        constexpr unsigned band = 8;
        const unsigned rank = blockIdx.x % schedule.cluster(), across = schedule.output_tiles;
        const unsigned top = tile / (band * across) * band, inside = tile - top * across;
        const unsigned height = min(band, schedule.token_tiles - top);
        first_token = int64_t{top + inside % height} * schedule.tokens;
        tokens = int(min(product.m - first_token, int64_t{schedule.tokens}));
        output_tile = inside / height * schedule.sharers + rank % schedule.sharers;
        const unsigned split = rank / schedule.sharers;
        first_step = product.steps * split / schedule.splits;
        last_step = product.steps * (split + 1) / schedule.splits;
    }
};

#define FOR_EACH_TILE(tile, schedule)                                                              \
    for (unsigned tile = blockIdx.x / (schedule).cluster(); tile < (schedule).tiles();             \
         tile += gridDim.x / (schedule).cluster())

template <int TOKENS>
__device__ void produce(const Int8Product &product, const Int8Schedule &schedule,
                        Shared<TOKENS> shared) {
    constexpr int STAGES = Shared<TOKENS>::STAGES;
    const auto load_weights = [&](const Work &work, int step, int stage) {
        barrier_expect(shared.full(stage), work.tokens * STEP_K + WEIGHT_TILE_BYTES);
        bulk_load(shared.weights(stage), product.weights_at(work.output_tile, step),
                  WEIGHT_TILE_BYTES, shared.full(stage));
    };
    // Weights do not depend on the quantizer, so they fill the ring while it still runs.
    const Work first(product, schedule, blockIdx.x / schedule.cluster());
    int ahead = min(STAGES, first.last_step - first.first_step);
#pragma unroll 1
    for (int stage = 0; stage < ahead; stage++) {
        load_weights(first, first.first_step + stage, stage);
    }
    if (schedule.tune & 2) {
#pragma unroll 1
        for (int step = first.first_step + ahead; step < first.last_step; step++) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                             product.weights_at(first.output_tile, step)),
                         "r"(WEIGHT_TILE_BYTES));
        }
    }
    wait_for_previous_kernel();

    Ring<STAGES> ring;
    FOR_EACH_TILE(tile, schedule) {
        const Work work(product, schedule, tile);
        const int share = ceil_div(work.tokens, schedule.sharers);
        const int start = blockIdx.x % schedule.sharers * share;
        const int bytes = min(share, work.tokens - start) * STEP_K;
#pragma unroll 1
        for (int step = work.first_step; step < work.last_step; step++, ring.advance()) {
            if (ahead > 0) {
                ahead--;
            } else {
                barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
                load_weights(work, step, ring.stage);
            }
            const uint32_t to = shared.tokens(ring.stage) + start * STEP_K;
            const uint8_t *from = product.activations_at(work.first_token + start, step);
            if (schedule.sharers == 1) {
                bulk_load(to, from, bytes, shared.full(ring.stage));
            } else if (bytes > 0) {
                bulk_multicast(to, from, bytes, shared.full(ring.stage), 0b11);
            }
        }
    }
}

#define DEFINE_WGMMA(TOKENS, SUMS, WEIGHTS, DESCRIPTOR, ADDS)                                      \
    __device__ inline void wgmma(int32_t(&sums)[SUMS], const uint32_t *weights, uint64_t tokens,   \
                                 int adds) {                                                       \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " ADDS ", 0;\n"                       \
                     "wgmma.mma_async.sync.aligned.m64n" #TOKENS "k32.s32.s8.s8 "                  \
                     "{" WGMMA_NAMES_##SUMS "}, {" WEIGHTS "}, " DESCRIPTOR ", adds;\n}"           \
                     : WGMMA_OPERANDS_##SUMS("+r", sums, 0)                                        \
                     : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),         \
                       "l"(tokens), "r"(adds));                                                    \
    }
DEFINE_WGMMA(16, 8, "%8, %9, %10, %11", "%12", "%13")
DEFINE_WGMMA(32, 16, "%16, %17, %18, %19", "%20", "%21")
DEFINE_WGMMA(64, 32, "%32, %33, %34, %35", "%36", "%37")
DEFINE_WGMMA(128, 64, "%64, %65, %66, %67", "%68", "%69")
DEFINE_WGMMA(256, 128, "%128, %129, %130, %131", "%132", "%133")

template <int TOKENS> struct Consumer {
    const Int8Product &product;
    const Int8Schedule &schedule;
    Shared<TOKENS> shared;
    const int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    Ring<Shared<TOKENS>::STAGES> ring;
    int32_t sums[TOKENS / 2];

    __device__ void release(int stage) const {
        if (lane < schedule.sharers) {
            barrier_arrive_in_block(shared.empty(stage), cluster_rank() ^ lane);
        }
    }

    // Returns once the half before is done, so that the next can be decoded during this one.
    __device__ void multiply_half(uint4 codes, uint64_t tokens, bool adds) {
        uint32_t fragments[8];
        decode_fragments(product.table, codes, fragments);
        pin_registers(fragments);
        wgmma_fence();
        wgmma(sums, fragments, tokens, adds);
        wgmma(sums, fragments + 4, tokens + 2, true);
        wgmma_commit();
        wgmma_wait<1>();
    }

    // Tokens past the last hold whatever was in shared memory; their sums are never stored.
    __device__ void multiply(const Work &work, bool leads) {
        int previous = -1;
#pragma unroll 1
        for (int step = work.first_step; step < work.last_step; step++, ring.advance()) {
            barrier_wait(shared.full(ring.stage), ring.parity);
            const uint32_t codes = shared.weights(ring.stage) + warp * GROUP_BYTES + lane * 16;
            const uint4 first = load_shared(codes), second = load_shared(codes + GROUP_BYTES / 2);
            const uint64_t tokens = swizzled_descriptor(shared.tokens(ring.stage));
            multiply_half(first, tokens, previous >= 0);
            if (previous >= 0) {
                release(previous);
            }
            multiply_half(second, tokens + 4, true);
            previous = ring.stage;
            if (leads && step + 1 == (schedule.tune >> 4 & 3)) {
                asm volatile("bar.arrive 4, 256;");
            }
        }
        wgmma_wait<0>();
        pin_registers(sums);
        release(previous);
    }

    // Writes the outputs of 16 tokens as rows of the swizzled box that TMA stores.
    template <typename T>
    __device__ void stage_outputs(int token, float2 upper, float2 lower) const {
        const float2 *norms =
            static_cast<const float2 *>(__cvta_shared_to_generic(shared.norms(warp / 4)));
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 norm = norms[token / 2 + i / 2 * 4 + lane % 4];
            const float2 channel = i % 2 ? lower : upper;
            pairs[i] = narrow_pair<T>(product.finish(sums[token / 2 + 2 * i], norm.x, channel),
                                      product.finish(sums[token / 2 + 2 * i + 1], norm.y, channel));
        }
        const int row = lane / 16 * 8 + lane % 8, piece = warp % 4 * 2 + lane / 8 % 2;
        store_matrices_transposed(shared.output(warp / 4) + (token + row) * BOX_OUTPUTS * 2 +
                                      (piece ^ lane % 8) * 16,
                                  pairs);
    }

    template <typename T>
    __device__ void store_by_tma(const Work &work, const CUtensorMap *y, float2 upper,
                                 float2 lower) {
        const int warpgroup = warp / 4;
#pragma unroll
        for (int box = 0; box < TOKENS / BOX_TOKENS; box++) {
#pragma unroll
            for (int token = 0; token < BOX_TOKENS; token += 16) {
                stage_outputs<T>(box * BOX_TOKENS + token, upper, lower);
            }
            fence_async_proxy();
            sync_threads(1 + warpgroup, WARPGROUP);
            if (threadIdx.x % WARPGROUP == 0) {
                tile_store(y, work.output_tile * TILE_OUTPUTS + warpgroup * BOX_OUTPUTS,
                           int(work.first_token) + box * BOX_TOKENS,
                           shared.output(warpgroup) + box * BOX_BYTES);
                commit_stores();
            }
        }
    }

    __device__ void stream(const CUtensorMap *y) {
        float *norms = static_cast<float *>(__cvta_shared_to_generic(shared.norms(warp / 4)));
        bool leads = (schedule.tune >> 4 & 3) && warp < 4;
        if ((schedule.tune >> 4 & 3) && warp >= 4) {
            sync_threads(4, 256);
        }
        FOR_EACH_TILE(tile, schedule) {
            const Work work(product, schedule, tile);
            const float2 *channel = product.channels + int64_t{work.output_tile} * TILE_OUTPUTS +
                                    warp * GROUP_OUTPUTS + lane / 4;
            const float2 upper = channel[0], lower = channel[8];
            float own_norms[TOKENS / WARPGROUP];
#pragma unroll
            for (int i = 0; i < TOKENS / WARPGROUP; i++) {
                const int token = i * WARPGROUP + threadIdx.x % WARPGROUP;
                own_norms[i] = product.token_norms[work.first_token + min(token, work.tokens - 1)];
            }
            multiply(work, leads);
            leads = false;
#pragma unroll
            for (int i = 0; i < TOKENS / WARPGROUP; i++) {
                norms[i * WARPGROUP + threadIdx.x % WARPGROUP] = own_norms[i];
            }
            wait_for_store_reads<0>();
            sync_threads(1 + warp / 4, WARPGROUP);
            if (product.dtype == QC_F16) {
                store_by_tma<f16>(work, y, upper, lower);
            } else {
                store_by_tma<bf16>(work, y, upper, lower);
            }
        }
        if (schedule.tune & 4) {
            let_next_kernel_start();
        }
        wait_for_store_reads<0>();
    }

    // Each block of the cluster finishes every `splits`-th token.
    __device__ void split() {
        const Work work(product, schedule, blockIdx.x / schedule.splits);
        multiply(work, false);
        if (schedule.tune & 4) {
            let_next_kernel_start();
        }
        sync_threads(3, CONSUMERS);
        spill_sums(static_cast<int32_t *>(__cvta_shared_to_generic(shared.base)), warp, sums);
        sync_cluster();
        const int64_t output = int64_t{work.output_tile} * TILE_OUTPUTS + 4 * lane;
#pragma unroll 1
        for (int token = warp * schedule.splits + blockIdx.x % schedule.splits;
             token < work.tokens && output < product.n;
             token += CONSUMERS / WARP * schedule.splits) {
            product.store(work.first_token + token, output,
                          total(shared.base + (token * SUM_PITCH + 4 * lane) * sizeof(int32_t)));
        }
    }

    __device__ uint4 total(uint32_t address) const {
        uint4 parts[MOST_SPLITS] = {}, sum = {};
#pragma unroll
        for (int rank = 0; rank < MOST_SPLITS; rank++) {
            if (rank < schedule.splits) {
                parts[rank] = load_from_block(address, rank);
            }
        }
#pragma unroll
        for (const uint4 &part : parts) {
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        return sum;
    }
};

#endif

template <int TOKENS>
__global__ void __launch_bounds__(THREADS, Shared<TOKENS>::CAN_STREAM ? 1 : 2)
    int8_wgmma(const __grid_constant__ Int8Product product,
               const __grid_constant__ Int8Schedule schedule,
               const __grid_constant__ CUtensorMap y) {
#if HOPPER_CODE
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) uint8_t memory[];
    const Shared<TOKENS> shared = {shared_address(memory)};
    if (threadIdx.x < shared.STAGES) {
        barrier_init(shared.full(threadIdx.x), 1);
        barrier_init(shared.empty(threadIdx.x), CONSUMERS / WARP * schedule.sharers);
        publish_barriers();
    }
    if (schedule.sharers > 1) {
        sync_cluster();
    } else {
        __syncthreads();
    }
    if (schedule.tune & 1) {
        let_next_kernel_start();
    }
    if (threadIdx.x >= CONSUMERS) {
        if constexpr (TOKENS == 256) {
            give_up_registers<40>();
        }
        if (threadIdx.x == CONSUMERS) {
            produce(product, schedule, shared);
        }
    } else {
        if constexpr (TOKENS == 256) {
            claim_registers<232>();
        }
        wait_for_previous_kernel();
        Consumer<TOKENS> consumer = {product, schedule, shared};
        if (!schedule.streams) {
            consumer.split();
        } else if constexpr (Shared<TOKENS>::CAN_STREAM) {
            consumer.stream(&y);
        }
        // No block may leave while another can still reach into its shared memory.
        if (schedule.cluster() > 1) {
            sync_cluster();
        }
    }
#endif
}

template <int TOKENS>
qc_status launch_product(const Int8Product &product, const Int8Schedule &schedule,
                         const CUtensorMap &y, void *stream, qc_error *error) {
    if constexpr (TOKENS > FEWEST_TOKENS) {
        if (schedule.tokens < TOKENS) {
            return launch_product<TOKENS / 2>(product, schedule, y, stream, error);
        }
    }
    const Launch shape = {schedule.blocks, THREADS, Shared<TOKENS>::BYTES, schedule.cluster(),
                          !(schedule.tune & 8)};
    return launch(int8_wgmma<TOKENS>, shape, stream, error, product, schedule, y);
}

} // namespace

qc_status int8_product_sm90(const Int8Product &product, void *stream, qc_error *error) {
    const bool storable =
        product.dtype != QC_F32 && !product.acc && product.n % 8 == 0 && product.m <= INT32_MAX;
    const Int8Schedule schedule =
        schedule_int8(product.m, product.n, product.steps, storable, current_gpu().multiprocessors);
    CUtensorMap y = {};
    if (schedule.streams) {
        TRY(make_tensor_map({product.y, 2, product.m, product.n, 2 * product.n, BOX_TOKENS,
                             BOX_OUTPUTS, CU_TENSOR_MAP_SWIZZLE_128B},
                            &y, error));
    }
    return launch_product<MOST_TOKENS>(product, schedule, y, stream, error);
}
