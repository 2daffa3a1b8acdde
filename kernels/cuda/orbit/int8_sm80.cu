// The int8 product with mma. A block takes 128 outputs x 64 tokens, a warp 32 of the outputs.
#include "kernels/cuda/orbit/int8.cuh"

namespace {

constexpr int TOKENS = 64, STAGES = 3, WARP_GROUPS = 2;
constexpr int THREADS = TILE_OUTPUTS / GROUP_OUTPUTS / WARP_GROUPS * WARP;
constexpr int TOKEN_BYTES = TOKENS * STEP_K, STAGE_BYTES = TOKEN_BYTES + WEIGHT_TILE_BYTES;
static_assert(TOKENS * SUM_PITCH * sizeof(int32_t) <= STAGES * STAGE_BYTES);

__device__ void mma(int32_t *sums, const uint32_t *weights, const uint32_t *tokens) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens[0]),
          "r"(tokens[1]));
}

__device__ void copy_bytes(uint32_t to, const uint8_t *from, int bytes) {
#pragma unroll 4
    for (int i = 16 * threadIdx.x; i < bytes; i += 16 * THREADS) {
        copy_async(to + i, from + i);
    }
}

// Tokens past the last hold whatever was in shared memory; their sums are never stored.
__device__ void multiply_stage(uint32_t stage, const WeightTable &table, int tokens,
                               int32_t (&sums)[WARP_GROUPS][TOKENS / 2]) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t weights[WARP_GROUPS][8];
#pragma unroll
        for (int i = 0; i < WARP_GROUPS; i++) {
            const int offset = (warp * WARP_GROUPS + i) * GROUP_BYTES + (half * WARP + lane) * 16;
            const uint4 codes[] = {load_shared(stage + TOKEN_BYTES + offset)};
            table.decode(codes, weights[i]);
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token += 8) {
            if (token % 16 == 0 && token >= tokens) {
                break;
            }
            uint32_t x[4];
            load_matrices(x, stage + (token + lane % 8) * STEP_K +
                                 ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
            for (int i = 0; i < WARP_GROUPS; i++) {
                mma(sums[i] + token / 2, weights[i], x);
                mma(sums[i] + token / 2, weights[i] + 4, x + 2);
            }
        }
    }
}

__global__ void __launch_bounds__(THREADS) int8_mma(Int8Product product, unsigned output_tiles) {
    extern __shared__ uint4 shared[];
    const int64_t output_tile = blockIdx.x % output_tiles;
    const int64_t first_token = int64_t{blockIdx.x / output_tiles} * TOKENS;
    const int tokens = int(min(product.m - first_token, int64_t{TOKENS}));
    const auto stage_of = [&](int step) {
        return shared_address(shared) + step % STAGES * STAGE_BYTES;
    };
    int32_t sums[WARP_GROUPS][TOKENS / 2] = {};
#pragma unroll 1
    for (int step = 1 - STAGES; step < product.steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        const int ahead = step + STAGES - 1;
        if (ahead < product.steps) {
            copy_bytes(stage_of(ahead), product.activations_at(first_token, ahead),
                       tokens * STEP_K);
            copy_bytes(stage_of(ahead) + TOKEN_BYTES, product.weights_at(output_tile, ahead),
                       WEIGHT_TILE_BYTES);
        }
        commit_copies();
        if (step >= 0) {
            multiply_stage(stage_of(step), product.table, tokens, sums);
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARP_GROUPS; i++) {
        spill_sums(reinterpret_cast<int32_t *>(shared), threadIdx.x / WARP * WARP_GROUPS + i,
                   sums[i]);
    }
    __syncthreads();
    const int64_t output = output_tile * TILE_OUTPUTS + threadIdx.x % WARP * 4;
    const FourChannels channels = product.channels_from(output);
    for (int token = threadIdx.x / WARP; token < tokens && output < product.n;
         token += THREADS / WARP) {
        product.store(first_token + token, output,
                      shared[token * SUM_PITCH / 4 + threadIdx.x % WARP],
                      product.token_norms[first_token + token], channels);
    }
}

} // namespace

qc_status int8_product_sm80(const Int8Product &product, void *stream, qc_error *error) {
    const unsigned output_tiles = ceil_div(product.n, TILE_OUTPUTS);
    const unsigned tiles = output_tiles * ceil_div(product.m, TOKENS);
    return launch(int8_mma, {tiles, THREADS, STAGES * STAGE_BYTES}, stream, error, product,
                  output_tiles);
}
