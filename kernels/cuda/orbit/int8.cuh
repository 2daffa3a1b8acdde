// The int8 product of W4A4. It is computed transposed, so that weights are the tensor cores'
// register operand, looked up from their codes just before use. Sums are i32 and exact, so every
// tiling and every split of K gives the same bits.
//
// Weights: a tile of 128 outputs x 128 inputs is 8 KiB, and the tiles of 128 outputs follow each
// other along K. A tile is [8 groups of 16 outputs][2 halves of K][32 lanes][4 words]. A word has
// four inputs of output lane / 4, then the same four of output lane / 4 + 8. Those of word w begin
// at input 64 * half + 16 * w + 4 * (lane % 4).
//
// Activations: i8 [K / 128][M][128], swizzled as wgmma reads them and padded with zeros along K.
// A tile of any number of tokens is thus one contiguous copy.
#ifndef KERNELS_CUDA_ORBIT_INT8_CUH
#define KERNELS_CUDA_ORBIT_INT8_CUH

#include "kernels/cuda/async.cuh"
#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/orbit/weight_table.cuh"

constexpr int STEP_K = 128, TILE_OUTPUTS = 128, WEIGHT_TILE_BYTES = STEP_K * TILE_OUTPUTS / 2;
constexpr int GROUP_OUTPUTS = 16, GROUP_BYTES = STEP_K * GROUP_OUTPUTS / 2;

// Where inputs 16 * piece to 16 * piece + 15 of a token lie, in units of 16 bytes.
__device__ inline int64_t activation_piece(int64_t m, int64_t token, unsigned piece) {
    return (piece / 8 * m + token) * 8 + ((piece ^ token) & 7);
}

struct alignas(16) FourChannels {
    float2 channels[4];
};

struct Int8Product {
    const uint8_t *weights;
    const float2 *channels; // each output's scale and bias, padded to whole tiles
    WeightTable table;
    float table_scale;
    int steps; // of STEP_K
    int64_t m, n;
    const uint8_t *activations;
    const float *token_norms;
    void *y;
    qc_dtype dtype;
    int32_t *acc; // may be NULL

    __device__ const uint8_t *weights_at(int64_t output_tile, int step) const {
        return weights + (output_tile * steps + step) * WEIGHT_TILE_BYTES;
    }

    __device__ const uint8_t *activations_at(int64_t token, int step) const {
        return activations + (step * m + token) * STEP_K;
    }

    __device__ float finish(int32_t sum, float norm, float2 channel) const {
        const float scaled = __fmul_rn(__fmul_rn(__int2float_rn(sum), norm), channel.x);
        return __fadd_rn(__fmul_rn(scaled, table_scale), channel.y);
    }

    __device__ FourChannels channels_from(int64_t output) const {
        return *reinterpret_cast<const FourChannels *>(channels + output);
    }

    // Writes four neighbouring outputs, in any type and at any alignment.
    __device__ void store(int64_t token, int64_t output, uint4 sums, float norm,
                          const FourChannels &four) const {
        const int64_t index = token * n + output;
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = finish((&sums.x)[i], norm, four.channels[i]);
        }
        if (n % 4 == 0 && dtype != QC_F32 && !acc) {
            const auto pair = [&](int i) {
                return dtype == QC_F16 ? narrow_pair<f16>(values[i], values[i + 1])
                                       : narrow_pair<bf16>(values[i], values[i + 1]);
            };
            static_cast<uint2 *>(y)[index / 4] = {pair(0), pair(2)};
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (output + i < n) {
                store_float(y, dtype, index + i, values[i]);
            }
            if (output + i < n && acc) {
                acc[index + i] = (&sums.x)[i];
            }
        }
    }
};

// A tile of sums in shared memory is [tokens][SUM_PITCH]; the padding keeps banks apart.
constexpr int SUM_PITCH = TILE_OUTPUTS + 4;

// Stores a warp's accumulators for one group of outputs.
template <int COUNT>
__device__ inline void spill_sums(int32_t *tile, int group, const int32_t (&sums)[COUNT]) {
    const int lane = threadIdx.x % WARP;
    // Without `kept`, nvcc 13.0 can loop for ever on these addresses.
    int32_t *corner = shared_pointer<int32_t>(
        kept(shared_address(tile + lane % 4 * 2 * SUM_PITCH + group * GROUP_OUTPUTS + lane / 4)));
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        corner[(i / 4 * 8 + i % 2) * SUM_PITCH + i / 2 % 2 * 8] = sums[i];
    }
}

qc_status int8_product_sm80(const Int8Product &product, void *stream, qc_error *error);
qc_status int8_product_sm90(const Int8Product &product, void *stream, qc_error *error);

#endif
