// From a coded record to registers: the levels that its codes stand for.
#ifndef KERNELS_CUDA_GROUPWISE_LEVELS_CUH
#define KERNELS_CUDA_GROUPWISE_LEVELS_CUH

#include "kernels/cuda/groupwise/decode.cuh"

#include <climits>
#include <type_traits>

// Two E4M3 bytes, as two f16 values.
__device__ inline uint32_t widen_e4m3_pair(uint16_t bytes) {
#if __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
#else
    constexpr int bias = 7, last_place = 1 << (Twin<f16>::FRACTION - 3), top_exponent = 0x4000;
    constexpr uint32_t into_high_bytes = 0x1404;
    const uint32_t spread = pick_bytes(bytes, 0, into_high_bytes);
    const uint32_t magnitudes = (spread & ~TWIN_SIGNS) >> 1;
    // Only a NaN, which is all ones, carries into the bit that makes it a NaN in f16 too.
    const uint32_t nans = (magnitudes + twice(last_place)) & twice(top_exponent);
    return Twin<f16>::multiply(mask_into(spread, TWIN_SIGNS, magnitudes | nans),
                               twin_power_of_two<f16>(Twin<f16>::BIAS - bias));
#endif
}

// A pair of E2M1 codes as values of type T that are 2^(BIAS - 1) times too small. Their exponents
// start where T's does, so that E2M1's subnormals stay subnormal.
template <typename T> __device__ uint32_t tiny_e2m1(const Codes<NIBBLE> &codes, int pair) {
    const uint32_t word = codes.words[pair / 4];
    uint32_t tiny;
    if (pair % 4 == E2M1_ROTATED_PAIRS) {
        tiny = mask_into(word >> CHAR_BIT, TINY_LOWEST_BITS, word & (TINY_BITS ^ TINY_LOWEST_BITS));
    } else if (const int turn = e2m1_rotation(pair % 4); turn <= E2M1_LOWEST_BIT) {
        // No bit that is wanted wraps around, and a shift can run on a less busy unit.
        tiny = word << turn & TINY_BITS;
    } else {
        tiny = __funnelshift_l(word, word, turn) & TINY_BITS;
    }
    if constexpr (std::is_same_v<T, f16>) {
        constexpr int further = Twin<f16>::FRACTION - Twin<bf16>::FRACTION;
        tiny = (tiny + (tiny << further)) & (TWIN_SIGNS | (TINY_BITS ^ TWIN_SIGNS) << further);
    }
    return tiny;
}

// Gives a lane's pairs of one quarter in the 16-bit type T. All are exact but a table's.
template <typename T> class LevelDecoder {
  public:
    __device__ LevelDecoder(const Tiles &tiles, const Coding &coding, int lane)
        : zero(narrow_pair<T>(tiles.zero, tiles.zero)), table(tiles.table_bytes) {
        if (coding.levels == Levels::TABLE) {
            entry = tiles.table[lane % TABLE_ENTRIES];
            narrow_entry = narrow_pair<T>(entry, 0);
        }
    }

    // The table's f32 level for the lowest four bits. A whole warp calls it.
    __device__ float exact_level(uint32_t code) const {
        return __shfl_sync(ALL_LANES, entry, code);
    }

    __device__ void decode(const Coding &coding, const uint8_t *record, int quarter, int lane,
                           uint32_t (&levels)[PAIRS]) const {
        if (coding.levels == Levels::TABLE) {
            look_up(Codes<NIBBLE>(record, quarter, lane), levels);
        } else {
            compute(coding, record, quarter, lane, levels);
        }
    }

    // For any levels but a table's.
    __device__ void compute(const Coding &coding, const uint8_t *record, int quarter, int lane,
                            uint32_t (&levels)[PAIRS]) const {
        if (coding.levels == Levels::E2M1) {
            widen_e2m1(Codes<NIBBLE>(record, quarter, lane), levels);
        } else if (coding.levels == Levels::E4M3) {
            widen_e4m3(Codes<MOST_CODE_BITS>(record, quarter, lane), levels);
        } else {
            subtract_zero<1>(coding.bits, record, quarter, lane, levels);
        }
    }

  private:
    static constexpr uint32_t FIRST_INTERLEAVED = 0x5140, LAST_INTERLEAVED = 0x7362,
                              LOW_HALVES = 0x5410;

    uint32_t zero;
    // Each half of the warp holds the table, so the fifth bit of a lane's number has no effect.
    float entry = 0;
    uint32_t narrow_entry = 0;
    const uint32_t (&table)[2][TABLE_ENTRIES / 4];

    template <int BITS>
    __device__ void subtract_zero(int bits, const uint8_t *record, int quarter, int lane,
                                  uint32_t (&levels)[PAIRS]) const {
        if constexpr (BITS < MOST_CODE_BITS) {
            if (bits != BITS) {
                subtract_zero<BITS + 1>(bits, record, quarter, lane, levels);
                return;
            }
        }
        uint32_t zeros[LANE_COLUMNS];
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            zeros[i] =
                BITS == NIBBLE ? Twin<T>::add(zero, Codes<BITS>::template offset<T>(i)) : zero;
        }
        Codes<BITS>(record, quarter, lane).template subtract<T, false>(zeros, levels);
    }

    __device__ static void widen_e2m1(const Codes<NIBBLE> &codes, uint32_t (&levels)[PAIRS]) {
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            levels[pair] = Twin<T>::multiply(tiny_e2m1<T>(codes, pair),
                                             twin_power_of_two<T>(Twin<T>::BIAS - 1));
        }
    }

    __device__ static void widen_e4m3(const Codes<MOST_CODE_BITS> &codes,
                                      uint32_t (&levels)[PAIRS]) {
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            levels[pair] = widen_e4m3_pair(codes.words[pair / 2] >> pair % 2 * HALF_WORD_BITS);
            if constexpr (std::is_same_v<T, bf16>) {
                const float2 wide = Twin<f16>::widen(levels[pair]);
                levels[pair] = narrow_pair<T>(wide.x, wide.y);
            }
        }
    }

    // The two ways use different units of the GPU, so each takes half of the words.
    __device__ void look_up(const Codes<NIBBLE> &codes, uint32_t (&levels)[PAIRS]) const {
#pragma unroll
        for (int word = 0; word < NIBBLE; word += 2) {
            look_up_in_lanes(codes.words[word], levels + 4 * word);
            look_up_in_bytes(codes.words[word + 1], levels + 4 * (word + 1));
        }
    }

    __device__ void look_up_in_lanes(uint32_t word, uint32_t *levels) const {
#pragma unroll
        for (int pair = 0; pair < 4; pair++, word >>= 2 * NIBBLE) {
            levels[pair] =
                pick_bytes(__shfl_sync(ALL_LANES, narrow_entry, word),
                           __shfl_sync(ALL_LANES, narrow_entry, word >> NIBBLE), LOW_HALVES);
        }
    }

    // One `prmt` looks four codes up among eight bytes. The low three bits of each code choose from
    // both halves of the table, and its top bit then chooses between the two.
    __device__ void look_up_in_bytes(uint32_t word, uint32_t *levels) const {
        uint32_t entries = word & twice(0x7777);
        uint32_t halves = mask_into(word >> 1, twice(0x4444), twice(0x3210));
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
            uint32_t bytes[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                bytes[i] = pick_bytes(pick_bytes(table[i][0], table[i][1], entries),
                                      pick_bytes(table[i][2], table[i][3], entries), halves);
            }
            levels[pair] = pick_bytes(bytes[0], bytes[1], FIRST_INTERLEAVED);
            levels[pair + 1] = pick_bytes(bytes[0], bytes[1], LAST_INTERLEAVED);
            entries >>= HALF_WORD_BITS;
            halves >>= HALF_WORD_BITS;
        }
    }
};

#endif
