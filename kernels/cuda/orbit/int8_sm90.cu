// The int8 product with wgmma. A block takes 128 outputs x TOKENS tokens. One thread feeds a ring
// of stages by TMA, and two warpgroups of 64 outputs each consume them.
//
// Streaming: blocks stay for many tiles and store them by TMA, while the next one is multiplied.
// Split: a cluster takes one tile and splits K, and its blocks add their sums through shared
// memory. That fills the GPU when tiles are few, and serves every output type and width.
#include "kernels/cuda/orbit/int8_schedule.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace {

constexpr int CONSUMERS = 2 * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;
static_assert(TILE_OUTPUTS == 2 * BOX, "each warpgroup stores boxes of its own");

// In one store by TMA.
__host__ __device__ constexpr int box_tokens(int tokens) {
    return tokens % 64 == 0 ? 64 : tokens;
}

template <int TOKENS> struct Shared {
    static constexpr bool CAN_STREAM = TOKENS >= FEWEST_STREAMING_TOKENS;
    static constexpr int STAGE_BYTES = TOKENS * STEP_K + WEIGHT_TILE_BYTES;
    // Up to 128 tokens there is room for the quantizer beside a block, but not for another block.
    static constexpr int STAGES = CAN_STREAM ? 4 : (150 << 10) / STAGE_BYTES;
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

// What each thread starts with. In wide tiles the producers then give most of theirs to consumers.
__host__ __device__ constexpr int launch_registers(int tokens) {
    return tokens > 128 ? 168 : 96;
}

// The launch bound that holds the compiler to launch_registers.
constexpr int thread_bound(int tokens) {
    return (1 << 16) / launch_registers(tokens) / WARPGROUP * WARPGROUP;
}

#if HOPPER_CODE

constexpr int SWIZZLE_ALIGNMENT = 1024;

__device__ constexpr int producer_registers(int tokens) {
    return tokens > 128 ? 40 : 32;
}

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

// A step of a narrow tile is short enough for this one thread to set the pace, so its loop only
// moves pointers on.
template <int TOKENS>
__device__ void produce(const Int8Product &product, const Schedule &schedule,
                        Shared<TOKENS> shared) {
    constexpr int STAGES = Shared<TOKENS>::STAGES;
    Work work(product, schedule);
    const auto load_weights = [&](const uint8_t *weights, int stage) {
        barrier_expect(shared.full(stage), work.tokens * STEP_K + WEIGHT_TILE_BYTES);
        bulk_load(shared.weights(stage), weights, WEIGHT_TILE_BYTES, shared.full(stage));
    };
    // Weights do not depend on the quantizer, so they fill the ring while it still runs.
    int ahead = min(STAGES, work.last_step - work.first_step);
#pragma unroll 1
    for (int stage = 0; stage < ahead; stage++) {
        load_weights(product.weights_at(work.output_tile, work.first_step + stage), stage);
    }
    wait_for_previous_kernel();

    Ring<STAGES> ring;
    do {
        const uint8_t *weights = product.weights_at(work.output_tile, work.first_step);
        const uint8_t *tokens = product.activations_at(work.first_token, work.first_step);
#pragma unroll 1
        for (int step = work.first_step; step < work.last_step; step++, ring.advance()) {
            if (ahead > 0) {
                ahead--;
            } else {
                barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
                load_weights(weights, ring.stage);
            }
            bulk_load(shared.tokens(ring.stage), tokens, work.tokens * STEP_K,
                      shared.full(ring.stage));
            weights += WEIGHT_TILE_BYTES;
            tokens += product.m * STEP_K;
        }
    } while (work.advance(product, schedule));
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
DEFINE_WGMMA(112, 56, "%56, %57, %58, %59", "%60", "%61")
DEFINE_WGMMA(128, 64, "%64, %65, %66, %67", "%68", "%69")
DEFINE_WGMMA(192, 96, "%96, %97, %98, %99", "%100", "%101")
DEFINE_WGMMA(256, 128, "%128, %129, %130, %131", "%132", "%133")

// The assembler sees through `kept` of a parameter, and would load it again in every step.
__device__ uint4 in_registers(const uint4 &table) {
    const int lane = threadIdx.x % WARP;
    const uint32_t own = (&table.x)[lane % 4];
    const auto word = [&](int i) { return __shfl_sync(ALL_LANES, own, i, 4); };
    return {word(0), word(1), word(2), word(3)};
}

template <int TOKENS> struct Consumer {
    const Int8Product &product;
    const Schedule &schedule;
    Shared<TOKENS> shared;
    const int lane = threadIdx.x % WARP, warp = kept_for_warp(threadIdx.x / WARP);
    const WeightTable table = {in_registers(product.table.entries), product.table.paired};
    const uint64_t first_tokens = swizzled_descriptor(shared.tokens(0));
    const uint32_t own_codes = kept(shared.weights(0) + warp * GROUP_BYTES + lane * 16);
    Ring<Shared<TOKENS>::STAGES> ring;
    int32_t sums[TOKENS / 2];

    __device__ void fetch_codes(uint4 (&codes)[2]) const {
        const uint32_t address = own_codes + ring.stage * shared.STAGE_BYTES;
        barrier_wait(shared.full(ring.stage), ring.parity);
        codes[0] = load_shared(address);
        codes[1] = load_shared(address + GROUP_BYTES / 2);
    }

    // Tokens past the last hold whatever was in shared memory; their sums are never stored.
    __device__ void start_products(const uint4 (&codes)[2], bool adds) {
        uint32_t fragments[16];
        table.decode(codes, fragments);
        pin_registers(fragments);
        wgmma_fence();
        const uint64_t tokens = first_tokens + ring.stage * (shared.STAGE_BYTES >> 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            wgmma(sums, fragments + 4 * i, tokens + 2 * i, adds || i > 0);
        }
        wgmma_commit();
    }

    // One warpgroup decodes while the other's products run. Few other instructions can issue beside
    // those, so each one in this loop costs time.
    __device__ void multiply(const Work &work) {
        uint4 codes[2];
        uint32_t finished;
        fetch_codes(codes);
#pragma unroll 1
        for (int step = work.first_step;;) {
            start_products(codes, step > work.first_step);
            finished = shared.empty(ring.stage);
            ring.advance();
            if (++step == work.last_step) {
                break;
            }
            fetch_codes(codes);
            wgmma_wait<0>();
            barrier_arrive(finished);
        }
        wgmma_wait<0>();
        barrier_arrive(finished);
        pin_registers(sums);
    }

    // Multiplies, and leaves the tile's norms in the warpgroup's own part of shared memory.
    __device__ const float *multiply_with_norms(const Work &work) {
        wait_for_previous_kernel();
        float own[ceil_div(TOKENS, WARPGROUP)];
#pragma unroll
        for (int i = 0; i < TOKENS; i += WARPGROUP) {
            const int token = min(i + int(threadIdx.x % WARPGROUP), work.tokens - 1);
            own[i / WARPGROUP] = product.token_norms[work.first_token + token];
        }
        multiply(work);
        float *norms = shared_pointer<float>(shared.norms(warp / 4));
#pragma unroll
        for (int i = 0; i < TOKENS; i += WARPGROUP) {
            if (i + threadIdx.x % WARPGROUP < TOKENS) {
                norms[i + threadIdx.x % WARPGROUP] = own[i / WARPGROUP];
            }
        }
        return norms;
    }

    // Writes the outputs of 16 tokens as rows of the swizzled box that TMA stores.
    template <typename T>
    __device__ void stage_outputs(int token, float2 upper, float2 lower) const {
        const float2 *norms = shared_pointer<const float2>(shared.norms(warp / 4));
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 norm = norms[token / 2 + i / 2 * 4 + lane % 4];
            const float2 channel = i % 2 ? lower : upper;
            pairs[i] = narrow_pair<T>(product.finish(sums[token / 2 + 2 * i], norm.x, channel),
                                      product.finish(sums[token / 2 + 2 * i + 1], norm.y, channel));
        }
        const int row = lane / 16 * 8 + lane % 8, piece = warp % 4 * 2 + lane / 8 % 2;
        store_matrices_transposed(
            shared.output(warp / 4) + (token + row) * BOX * 2 + (piece ^ lane % 8) * 16, pairs);
    }

    template <typename T>
    __device__ void store_by_tma(const Work &work, const CUtensorMap *y, float2 upper,
                                 float2 lower) {
        constexpr int BOX_TOKENS = box_tokens(TOKENS);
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
                tile_store(y, work.output_tile * TILE_OUTPUTS + warpgroup * BOX,
                           int(work.first_token) + box * BOX_TOKENS,
                           shared.output(warpgroup) + box * BOX_TOKENS * BOX * 2);
                commit_stores();
            }
        }
    }

    __device__ void stream(const CUtensorMap *y) {
        prefetch_tensor_map(y);
        Work work(product, schedule);
        do {
            const float2 *channel = product.channels + int64_t{work.output_tile} * TILE_OUTPUTS +
                                    warp * GROUP_OUTPUTS + lane / 4;
            const float2 upper = channel[0], lower = channel[8];
            multiply_with_norms(work);
            wait_for_store_reads<0>();
            sync_threads(1 + warp / 4, WARPGROUP);
            if (product.dtype == QC_F16) {
                store_by_tma<f16>(work, y, upper, lower);
            } else {
                store_by_tma<bf16>(work, y, upper, lower);
            }
        } while (work.advance(product, schedule));
        wait_for_store_reads<0>();
    }

    // Each block of the cluster finishes every `splits`-th token.
    __device__ void split() {
        const Work work(product, schedule);
        const int64_t output = int64_t{work.output_tile} * TILE_OUTPUTS + 4 * lane;
        const FourChannels channels = product.channels_from(output);
        const float *norms = multiply_with_norms(work);
        // With more tokens, the next quantizer's blocks would crowd onto the idle multiprocessors.
        if (product.m <= 32) {
            let_next_kernel_start();
        }
        sync_threads(3, CONSUMERS);
        spill_sums(shared_pointer<int32_t>(shared.base), warp, sums);
        if (schedule.splits > 1) {
            sync_cluster();
        } else {
            sync_threads(3, CONSUMERS);
        }
        const int stride = CONSUMERS / WARP * schedule.splits;
#pragma unroll 1
        for (int token = warp * schedule.splits + blockIdx.x % schedule.splits;
             token < work.tokens && output < product.n; token += 2 * stride) {
            const int other = min(token + stride, work.tokens - 1);
            const uint4 first = total(token), second = total(other);
            product.store(work.first_token + token, output, first, norms[token], channels);
            if (token + stride < work.tokens) {
                product.store(work.first_token + other, output, second, norms[other], channels);
            }
        }
        if (schedule.splits > 1) {
            meet_cluster();
        }
    }

    __device__ uint4 total(int token) const {
        const uint32_t address = shared.base + (token * SUM_PITCH + 4 * lane) * sizeof(int32_t);
        uint4 parts[LARGEST_CLUSTER] = {}, sum = {};
#pragma unroll
        for (int rank = 0; rank < LARGEST_CLUSTER; rank++) {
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
__global__ void __launch_bounds__(thread_bound(TOKENS), 1)
    int8_wgmma(const __grid_constant__ Int8Product product,
               const __grid_constant__ Schedule schedule, const __grid_constant__ CUtensorMap y) {
#if HOPPER_CODE
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) uint8_t memory[];
    const Shared<TOKENS> shared = {kept_for_warp(shared_address(memory))};
    if (threadIdx.x < shared.STAGES) {
        barrier_init(shared.full(threadIdx.x), 1);
        barrier_init(shared.empty(threadIdx.x), CONSUMERS);
        publish_barriers();
    }
    __syncthreads();
    // The shuffle shows the assembler that a warp takes one branch.
    const uint32_t warp = kept_for_warp(threadIdx.x / WARP);
    if (warp >= CONSUMERS / WARP) {
        if constexpr (Shared<TOKENS>::CAN_STREAM) {
            give_up_registers<producer_registers(TOKENS)>();
        }
        if (warp == CONSUMERS / WARP && elect_one()) {
            produce(product, schedule, shared);
        }
    } else {
        if constexpr (Shared<TOKENS>::CAN_STREAM) {
            claim_registers<(3 * launch_registers(TOKENS) - producer_registers(TOKENS)) / 2>();
        }
        Consumer<TOKENS> consumer = {product, schedule, shared};
        if (!schedule.streams) {
            consumer.split();
        } else if constexpr (Shared<TOKENS>::CAN_STREAM) {
            consumer.stream(&y);
        }
    }
#endif
}

template <int TOKENS>
qc_status launch_product(const Int8Product &product, const Schedule &schedule, const CUtensorMap &y,
                         void *stream, qc_error *error) {
    if constexpr (TOKENS > FEWEST_TOKENS) {
        if (schedule.tokens < TOKENS) {
            return launch_product<narrower(TOKENS)>(product, schedule, y, stream, error);
        }
    }
    const Launch shape = {schedule.blocks(current_gpu()), THREADS, Shared<TOKENS>::BYTES,
                          schedule.splits, true};
    return launch(int8_wgmma<TOKENS>, shape, stream, error, product, schedule, y);
}

} // namespace

qc_status int8_product_sm90(const Int8Product &product, void *stream, qc_error *error) {
    const Schedule schedule = fastest_schedule(product, current_gpu());
    CUtensorMap y = {};
    if (schedule.streams) {
        TRY(make_tensor_map(
            {product.y, product.m, product.n, product.n, box_tokens(schedule.tokens)}, &y, error));
    }
    return launch_product<MOST_TOKENS>(product, schedule, y, stream, error);
}
