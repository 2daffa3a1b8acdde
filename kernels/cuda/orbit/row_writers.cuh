// From a block's rotated values to the quantizer's outputs.
#ifndef KERNELS_CUDA_ORBIT_ROW_WRITERS_CUH
#define KERNELS_CUDA_ORBIT_ROW_WRITERS_CUH

#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/orbit/int8.cuh"
#include "kernels/cuda/orbit/quantize.cuh"

// The levels of COUNT values, by binary search.
template <int COUNT>
__device__ void search(const Quantizer &quantizer, const float *values, int (&found)[COUNT]) {
    int codes[COUNT] = {};
#pragma unroll 1
    for (int step = 1 << (quantizer.bits - 1); step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            codes[i] += quantizer.boundaries[codes[i] + step - 1] < values[i] ? step : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        found[i] = quantizer.writes_levels ? look_up(quantizer.levels, codes[i]).x : codes[i];
    }
}

__device__ inline void write_codes(const QuantizerJob &job, int64_t row, const uint8_t *codes,
                                   float norm) {
    const int64_t k = job.from.columns;
    if (job.tiles) {
#pragma unroll 1
        for (unsigned piece = threadIdx.x; piece < round_up(k, STEP_K) / 16; piece += blockDim.x) {
            job.tiles[activation_piece(job.rows, row, piece)] = load_bytes(codes, 16 * piece, k);
        }
        return;
    }
    if (job.codes && k % WRITE_RUN == 0) {
#pragma unroll 1
        for (int64_t run = threadIdx.x; run < k / WRITE_RUN; run += blockDim.x) {
            store_run(job.codes, row * (k / WRITE_RUN) + run,
                      reinterpret_cast<const uint4 *>(codes)[run], job.code_bits);
        }
    } else if (job.codes) {
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            job.codes[row * k + i] = codes[i];
        }
    }
    if (job.dequantized) {
        FloatRows to = job.from;
        to.data = job.dequantized;
        to.store(row, [&](int64_t i) { return __fmul_rn(job.centroids[codes[i]], norm); });
    }
}

// Straight from the registers; see Quantizer::input_at.
__device__ inline void write_in_thread_order(const QuantizerJob &job, const CellCoder &coder,
                                             int64_t row, const float (&values)[HELD]) {
    const uint32_t own_level = look_up(job.quantizer.levels, threadIdx.x).x;
    const auto four_from = [&](int i) {
        const auto level = [&](int j) {
            return __shfl_sync(ALL_LANES, own_level, coder.code_of(values[i + j]));
        };
        return low_bytes(level(0), level(1), level(2), level(3));
    };
#pragma unroll
    for (int i = 0; i < HELD; i += 16) {
        const unsigned piece = (threadIdx.x / WARP * 2 + i / 16) * WARP + threadIdx.x % WARP;
        job.tiles[activation_piece(job.rows, row, piece)] = {four_from(i), four_from(i + 4),
                                                             four_from(i + 8), four_from(i + 12)};
    }
}

// A thread's codes at its turned places. Quads 2i and 2i + 1 have the low and the high nibbles of
// word i.
struct TurnedCodes {
    const Hadamard &hadamard;
    uint32_t words[HELD / 8];

    __device__ TurnedCodes(const Hadamard &hadamard, const CellCoder &coder,
                           const float (&values)[HELD])
        : hadamard(hadamard) {
#pragma unroll
        for (int i = 0; i < HELD / 8; i++) {
            uint32_t word = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                word += coder.code_of(values[8 * i + j]) << (j % 4 * 8 + j / 4 * 4);
            }
            words[i] = Hadamard::turn(word);
        }
    }

    // `split` makes a word into what its two quads store. Places from `count` on are left out.
    template <typename Four, typename Split>
    __device__ void store(Four *row, int count, Split split) const {
        const unsigned place = hadamard.turned_place();
        const int room = count - int(place);
        char *first = reinterpret_cast<char *>(row + place / 4);
#pragma unroll
        for (int quad = 0; quad < HELD / 4; quad++) {
            const uint2 both = split(words[quad / 2]);
            const unsigned offset = hadamard.quad_places[quad];
            if (int(offset) < room) {
                *reinterpret_cast<Four *>(first + offset / unsigned{4 / sizeof(Four)}) =
                    static_cast<Four>(quad % 2 ? both.y : both.x);
            }
        }
    }

    __device__ void store_bytes(void *row, int count) const {
        store(static_cast<uint32_t *>(row), count, [](uint32_t word) {
            return uint2{word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f};
        });
    }

    __device__ void store_nibbles(void *row, int count) const {
        store(static_cast<uint16_t *>(row), count, [](uint32_t word) {
            const uint32_t sorted = word ^ ((word ^ word >> 4) & 0x00f000f0) * 0x11;
            return uint2{__byte_perm(sorted, 0, 0x20), __byte_perm(sorted, 0, 0x31)};
        });
    }

    __device__ void store_levels(void *row, int count, uint4 levels) const {
        store(static_cast<uint32_t *>(row), count, [&](uint32_t word) {
            const uint2 mixed = look_up(levels, word);
            return uint2{__byte_perm(mixed.x, mixed.y, 0x6420),
                         __byte_perm(mixed.x, mixed.y, 0x7531)};
        });
    }
};

// The usual outputs go straight to global memory, and the rest by way of `codes`.
__device__ inline void write_turned(const QuantizerJob &job, int64_t row, const TurnedCodes &turned,
                                    uint8_t *codes, float norm) {
    const int k = int(job.from.columns);
    const bool only_codes = job.codes && !job.dequantized && k % 4 == 0;
    if (only_codes && job.code_bits == 8) {
        return turned.store_bytes(job.codes + row * k, k);
    }
    if (only_codes && job.code_bits == 4) {
        return turned.store_nibbles(job.codes + row * k / 2, k);
    }
    __syncthreads();
    if (job.quantizer.writes_levels) {
        turned.store_levels(codes, k, job.quantizer.levels);
    } else {
        turned.store_bytes(codes, k);
    }
    __syncthreads();
    write_codes(job, row, codes, norm);
}

__device__ inline void search_and_write(const QuantizerJob &job, int64_t row, float (&values)[HELD],
                                        uint8_t *codes, float norm) {
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < HELD; i += 4, cycle<4>(values)) {
        int found[4];
        search(job.quantizer, values, found);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            codes[job.quantizer.hadamard.place_of(i, threadIdx.x) + j * WARP] = found[j];
        }
    }
    __syncthreads();
    write_codes(job, row, codes, norm);
}

#endif
