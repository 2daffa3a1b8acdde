// The GEMV's arithmetic for coded layers. One kernel for each type and height takes any coding, and
// branches on it once a quarter. The commonest codings get kernels in which it is a constant.
#include "kernels/cuda/groupwise/coded.cuh"
#include "kernels/cuda/groupwise/gemv_f32.cuh"
#include "kernels/cuda/groupwise/gemv_mma.cuh"

namespace {

// The Fetcher copies the codes of WIDTH bits, and then as many of its TAIL_SWEEPS as the record
// has.
struct AnyCoding {
    static constexpr int WIDTH = 1, TAIL_SWEEPS = 12, UNROLLED_QUARTERS = 1;

    __device__ static Coding coding(const Tiles &tiles) {
        return tiles.coding;
    }
};

template <int BITS, Levels LEVELS, ScaleStorage SCALES, bool MINIMA = false, bool HALVES = false>
struct FixedCoding {
    static constexpr int WIDTH = BITS, TAIL_SWEEPS = 1, UNROLLED_QUARTERS = QUARTERS;

    __host__ __device__ static Coding coding(const Tiles &) {
        return {BITS, LEVELS, SCALES, MINIMA, HALVES};
    }
};

// The tensor cores see levels. A group's minimum multiplies its sum of x, which they also find.
template <typename T, int OCTETS, typename Known> struct CodedMmaSums : MmaTotals<T, OCTETS> {
    using Totals = MmaTotals<T, OCTETS>;
    using Fragments = typename Totals::Fragments;
    static constexpr int WIDTH = Known::WIDTH, TAIL_SWEEPS = Known::TAIL_SWEEPS;

    LevelDecoder<T> decoder;
    ScaleReader groups;

    __device__ CodedMmaSums(const Tiles &tiles, int rows, int lane)
        : Totals(tiles, rows, lane), decoder(tiles, Known::coding(tiles), lane), groups(lane) {}

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
        const Coding coding = Known::coding(tiles);
        groups.enter(tiles, coding, record);
#pragma unroll Known::UNROLLED_QUARTERS
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            uint32_t levels[PAIRS], inputs[OCTETS][4];
            decoder.decode(coding, record, quarter, this->lane, levels);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                this->load_inputs(record, quarter, octet, inputs[octet]);
            }
            if (coding.has_halves) {
                add_group<0, 1>(tiles, coding, record, quarter, levels, inputs);
                add_group<1, 2>(tiles, coding, record, quarter, levels, inputs);
            } else {
                add_group<0, 2>(tiles, coding, record, quarter, levels, inputs);
            }
        }
    }

    // The group has the quarter's halves from FIRST up to END.
    template <int FIRST, int END>
    __device__ void add_group(const Tiles &tiles, const Coding &coding, const uint8_t *record,
                              int quarter, const uint32_t (&levels)[PAIRS],
                              const uint32_t (&inputs)[OCTETS][4]) {
        groups.load(tiles, coding, record, quarter, FIRST);
        Fragments sums = {};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
            for (int i = 2 * FIRST; i < 2 * END; i++) {
                mma(T{}, sums[octet][i % 2], levels + 4 * i, inputs[octet] + i / 2 * 2);
            }
        }
        this->add_scaled(sums, groups.scales);
        if (coding.has_minima) {
            subtract_minima<FIRST, END>(inputs);
        }
    }

    template <int FIRST, int END>
    __device__ void subtract_minima(const uint32_t (&inputs)[OCTETS][4]) {
        const uint32_t minus_one = twin_power_of_two<T>(0) | TWIN_SIGNS;
        const uint32_t weights[] = {minus_one, minus_one, minus_one, minus_one};
        Fragments sums = {};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
            for (int half = FIRST; half < END; half++) {
                mma(T{}, sums[octet][0], weights, inputs[octet] + 2 * half);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[octet][1][i] = sums[octet][0][i];
            }
        }
        this->add_scaled(sums, groups.minima);
    }
};

template <int ROWS, typename Known> struct CodedFloatSums : FloatTotals<ROWS> {
    static constexpr int WIDTH = Known::WIDTH, TAIL_SWEEPS = Known::TAIL_SWEEPS;

    WeightDecoder decoder;

    __device__ CodedFloatSums(const Tiles &tiles, int rows, int lane)
        : FloatTotals<ROWS>(rows, lane), decoder(tiles, Known::coding(tiles), lane) {}

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
        decoder.for_each_half(tiles, Known::coding(tiles), record,
                              [&](int first, const HalfWeights &weights) {
                                  add_half(record + tiles.record_bytes, first, weights);
                              });
    }

    __device__ void add_half(const uint8_t *x, int first, const HalfWeights &weights) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
#pragma unroll
            for (int i = 0; i < weights.POSITIONS; i += 2) {
                const float2 inputs = this->load_inputs(x, row, first + weights.position(i));
#pragma unroll
                for (int column = 0; column < LANE_COLUMNS; column++) {
                    float &total = this->totals[row][column];
                    total = fmaf(weights.values[i][column], inputs.x, total);
                    total = fmaf(weights.values[i + 1][column], inputs.y, total);
                }
            }
        }
    }
};

template <typename Known> GemvKernel gemv_for(const Layer &layer, int64_t m) {
    if (layer.dtype == QC_F32) {
        return m == 1 ? gemv_with<CodedFloatSums<1, Known>>()
                      : gemv_with<CodedFloatSums<F32_GEMV_ROWS, AnyCoding>>();
    }
    return with_half_type(layer.dtype, [&](auto type) {
        using T = decltype(type);
        return m <= OCTET ? gemv_with<CodedMmaSums<T, 1, Known>>()
                          : gemv_with<CodedMmaSums<T, MMA_GEMV_ROWS / OCTET, Known>>();
    });
}

// The kernel of the first of these that has the layer's coding, or else of the last.
template <typename Known, typename... Others> GemvKernel first_gemv(const Layer &layer, int64_t m) {
    if constexpr (sizeof...(Others) > 0) {
        if (!(layer.tiles.coding == Known::coding(layer.tiles))) {
            return first_gemv<Others...>(layer, m);
        }
    }
    return gemv_for<Known>(layer, m);
}

} // namespace

GemvKernel coded_gemv(const Layer &layer, int64_t m) {
    using Mxfp4 = FixedCoding<NIBBLE, Levels::E2M1, ScaleStorage::E8M0>;
    using Nvfp4 = FixedCoding<NIBBLE, Levels::E2M1, ScaleStorage::E4M3, false, true>;
    using Nf4 = FixedCoding<NIBBLE, Levels::TABLE, ScaleStorage::F32>;
    using Q4k = FixedCoding<NIBBLE, Levels::WHOLE, ScaleStorage::INTEGER, true>;
    using Fp8 = FixedCoding<MOST_CODE_BITS, Levels::E4M3, ScaleStorage::F32>;
    return first_gemv<Mxfp4, Nvfp4, Nf4, Q4k, Fp8, AnyCoding>(layer, m);
}
