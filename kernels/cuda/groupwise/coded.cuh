// From a coded record to registers: its scales and minima, and its weights in f32.
#ifndef KERNELS_CUDA_GROUPWISE_CODED_CUH
#define KERNELS_CUDA_GROUPWISE_CODED_CUH

#include "kernels/cuda/groupwise/levels.cuh"
#include "kernels/cuda/groupwise/segment.cuh"

// A kernel takes one of these two. With the first, it branches on the coding once a quarter.
struct AnyCoding {
    __device__ static Coding coding(const Tiles &tiles) {
        return tiles.coding;
    }
};

template <int BITS, Levels LEVELS, ScaleStorage SCALES, bool MINIMA = false, bool HALVES = false>
struct FixedCoding {
    __host__ __device__ static constexpr Coding coding(const Tiles & = {}) {
        return {BITS, LEVELS, SCALES, MINIMA, HALVES};
    }
};

using Nf4Coding = FixedCoding<NIBBLE, Levels::TABLE, ScaleStorage::F32>;
using Q4kCoding = FixedCoding<NIBBLE, Levels::WHOLE, ScaleStorage::INTEGER, true>;
using Fp8Coding = FixedCoding<MOST_CODE_BITS, Levels::E4M3, ScaleStorage::F32>;

// Calls `body` with the first of these that is the layer's coding, or else with AnyCoding.
template <typename Known, typename... Others, typename Body>
auto with_coding(const Tiles &tiles, Body body) {
    if (tiles.coding == Known::coding()) {
        return body(Known{});
    }
    if constexpr (sizeof...(Others) > 0) {
        return with_coding<Others...>(tiles, body);
    } else {
        return body(AnyCoding{});
    }
}

// Reads those of one lane's columns, already multiplied by their super-scales.
class ScaleReader {
  public:
    float scales[LANE_COLUMNS] = {}, minima[LANE_COLUMNS] = {};

    __device__ explicit ScaleReader(int lane) : column(lane / 4 * LANE_COLUMNS) {}

    __device__ void enter(const Tiles &tiles, const Coding &coding, const uint8_t *record) {
        const uint8_t *start = record + tiles.super_offset;
        if (coding.scales == ScaleStorage::E5M3) {
            supers[0][0] = *reinterpret_cast<const float *>(start);
        } else if (coding.scales == ScaleStorage::INTEGER) {
            load_floats<f16>(start + column * sizeof(f16), supers[0]);
            if (coding.has_minima) {
                load_floats<f16>(start + (STRIP + column) * sizeof(f16), supers[1]);
            }
        }
    }

    // Those of one half of a quarter, in the record that was entered last.
    __device__ void load(const Tiles &tiles, const Coding &coding, const uint8_t *record,
                         int quarter, int half) {
        const int plane_bytes = STRIP * coding.scale_bytes();
        const uint8_t *from = record + code_bytes(coding.bits) + tiles.segment_offset(quarter) +
                              (coding.has_halves ? half * coding.planes() * plane_bytes : 0) +
                              column * coding.scale_bytes();
        load_plane(tiles, coding.scales, from, supers[0], scales);
        if (coding.has_minima) {
            load_plane(tiles, coding.scales, from + plane_bytes, supers[1], minima);
        }
    }

  private:
    static constexpr uint32_t LEAST_E8M0 = 1 << (F32_FRACTION - 1); // a subnormal f32
    // These selectors take byte 0 of the first word, and the rest from the second.
    static constexpr uint32_t BYTE_INTO_LOWEST = 0x7650;

    int column;
    float supers[2][LANE_COLUMNS] = {};

    __device__ static void load_plane(const Tiles &tiles, ScaleStorage storage, const uint8_t *from,
                                      const float (&supers)[LANE_COLUMNS],
                                      float (&values)[LANE_COLUMNS]) {
        if (storage == ScaleStorage::F32) {
            load_floats<float>(from, values);
        } else if (storage == ScaleStorage::F16) {
            load_floats<f16>(from, values);
        } else {
            widen_bytes(tiles, storage, *reinterpret_cast<const uint32_t *>(from), supers, values);
        }
    }

    __device__ static void widen_bytes(const Tiles &tiles, ScaleStorage storage, uint32_t bytes,
                                       const float (&supers)[LANE_COLUMNS],
                                       float (&values)[LANE_COLUMNS]) {
        if (storage == ScaleStorage::E8M0) {
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++) {
                const uint32_t exponent = pick_bytes(bytes, 0, BYTE_INTO_LOWEST + i);
                values[i] = __uint_as_float(max(exponent << F32_FRACTION, LEAST_E8M0));
            }
        } else if (storage == ScaleStorage::E5M3) {
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++) {
                const uint32_t byte = pick_bytes(bytes, 0, BYTE_INTO_LOWEST + i);
                values[i] = __uint_as_float(LEAST_E5M3 + (byte << E5M3_SHIFT)) * supers[0];
            }
        } else {
            // A byte becomes a float as a code does, by being put into a power of two.
            constexpr float offset = 1 << F32_FRACTION;
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++) {
                const float biased = __uint_as_float(
                    pick_bytes(bytes, __float_as_uint(offset), BYTE_INTO_LOWEST + i));
                values[i] = (biased - (offset - tiles.least_integer)) * supers[i];
            }
        }
    }
};

// A lane's weights in half a quarter: four positions by four columns.
struct HalfWeights {
    static constexpr int POSITIONS = 4;
    float values[POSITIONS][LANE_COLUMNS];

    // From the start of the half, for lane 0. Lane 4g + t adds 2t.
    __device__ static int position(int index) {
        return index / 2 * 8 + index % 2;
    }
};

// Gives the format's own f32 weights, for any coding. A whole warp must use it together.
class WeightDecoder {
  public:
    __device__ WeightDecoder(const Tiles &tiles, const Coding &coding, int lane)
        : levels(tiles, coding, lane), groups(lane), lane(lane) {}

    // Calls body(first position, weights) for each half of each quarter.
    template <typename Body>
    __device__ void for_each_half(const Tiles &tiles, const Coding &coding, const uint8_t *record,
                                  Body body) {
        groups.enter(tiles, coding, record);
#pragma unroll 1
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            uint32_t pairs[PAIRS];
            load_pairs(coding, record, quarter, pairs);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if (half == 0 || coding.has_halves) {
                    groups.load(tiles, coding, record, quarter, half);
                }
                body(quarter * QUARTER + half * HALF_QUARTER,
                     weigh(coding, pairs + half * HALF_PAIRS));
            }
        }
    }

  private:
    static constexpr int HALF_PAIRS = PAIRS / 2;

    LevelDecoder<f16> levels;
    ScaleReader groups;
    int lane;

    // Levels in f16. A table may not fit that type, so its pairs stay codes, in the lowest byte.
    __device__ void load_pairs(const Coding &coding, const uint8_t *record, int quarter,
                               uint32_t (&pairs)[PAIRS]) const {
        if (coding.levels != Levels::TABLE) {
            levels.compute(coding, record, quarter, lane, pairs);
            return;
        }
        const Codes<NIBBLE> codes(record, quarter, lane);
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            pairs[pair] = codes.words[pair / 4] >> pair % 4 * 2 * NIBBLE;
        }
    }

    __device__ HalfWeights weigh(const Coding &coding, const uint32_t *pairs) const {
        float2 wide[HALF_PAIRS];
        if (coding.levels == Levels::TABLE) {
#pragma unroll
            for (int pair = 0; pair < HALF_PAIRS; pair++) {
                wide[pair] = {levels.exact_level(pairs[pair]),
                              levels.exact_level(pairs[pair] >> NIBBLE)};
            }
        } else {
#pragma unroll
            for (int pair = 0; pair < HALF_PAIRS; pair++) {
                wide[pair] = Twin<f16>::widen(pairs[pair]);
            }
        }
        HalfWeights weights;
#pragma unroll
        for (int pair = 0; pair < HALF_PAIRS; pair++) {
            const int column = pair_column(pair), index = pair_position(pair) / 4;
            const float scale = groups.scales[column], minimum = groups.minima[column];
            weights.values[index][column] = fmaf(wide[pair].x, scale, -minimum);
            weights.values[index + 1][column] = fmaf(wide[pair].y, scale, -minimum);
        }
        return weights;
    }
};

#endif
