// The GEMV's arithmetic for coded layers. One kernel for each type and height takes any coding, and
// branches on it once a quarter. The commonest codings get kernels in which it is a constant, and
// FP4 has arithmetic of its own.
#include "kernels/cuda/groupwise/coded.cuh"
#include "kernels/cuda/groupwise/fp4.cuh"
#include "kernels/cuda/groupwise/gemv_f32.cuh"
#include "kernels/cuda/groupwise/gemv_spread.cuh"

namespace {

// The Fetcher copies the codes of WIDTH bits, and then as many of its TAIL_SWEEPS as the record
// has.
template <typename Known> struct RecordSize {
    static constexpr int WIDTH = Known::coding().bits, TAIL_SWEEPS = 1;
};

template <> struct RecordSize<AnyCoding> { static constexpr int WIDTH = 1, TAIL_SWEEPS = 12; };

// The tensor cores see scaled weights, and keep the totals themselves.
template <typename Decoder, int OCTETS>
struct Fp4Sums : MmaTotals<typename Decoder::Element, OCTETS> {
    using T = typename Decoder::Element;
    using Totals = MmaTotals<T, OCTETS>;
    static constexpr int WIDTH = NIBBLE, TAIL_SWEEPS = 1;

    Decoder decoder;

    __device__ Fp4Sums(const Tiles &tiles, int rows, int lane)
        : Totals(tiles, rows, lane), decoder(tiles, 1, lane) {}

    __device__ void add_record(const Tiles &, const uint8_t *record) {
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            decoder.fetch(record, quarter);
            uint32_t weights[PAIRS];
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                weights[pair] = decoder.weight(pair);
            }
            this->multiply_quarter(record, quarter, weights, this->totals);
        }
    }

    __device__ void store(float *to) {
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++) {
            float &total = this->totals[i / 8][i / 4 % 2][i % 4];
            total = total * decoder.tensor_scale() * decoder.unit();
        }
        Totals::store(to);
    }
};

// The tensor cores see levels. A group's minimum multiplies its sum of x, which they also find.
template <typename T, int OCTETS, typename Known>
struct CodedMmaSums : MmaTotals<T, OCTETS>, RecordSize<Known> {
    using Totals = MmaTotals<T, OCTETS>;
    using Fragments = typename Totals::Fragments;
    static constexpr int UNROLLED_QUARTERS = std::is_same_v<Known, AnyCoding> ? 1 : QUARTERS;

    LevelDecoder<T> decoder;
    ScaleReader groups;

    __device__ CodedMmaSums(const Tiles &tiles, int rows, int lane)
        : Totals(tiles, rows, lane), decoder(tiles, Known::coding(tiles), lane), groups(lane) {}

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
        const Coding coding = Known::coding(tiles);
        groups.enter(tiles, coding, record);
#pragma unroll UNROLLED_QUARTERS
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
        Fragments sums = {};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
            for (int half = FIRST; half < END; half++) {
                subtract_inputs<T>(sums[octet][0], inputs[octet] + 2 * half);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[octet][1][i] = sums[octet][0][i];
            }
        }
        this->add_scaled(sums, groups.minima);
    }
};

template <int ROWS, typename Known> struct CodedFloatSums : FloatTotals<ROWS>, RecordSize<Known> {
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

GemvKernel float_gemv(const Tiles &tiles, int64_t m) {
    if (m > 1) {
        return gemv_with<CodedFloatSums<F32_GEMV_ROWS, AnyCoding>>();
    }
    using Mxfp4Coding = FixedCoding<NIBBLE, Levels::E2M1, ScaleStorage::E8M0>;
    using Nvfp4Coding = FixedCoding<NIBBLE, Levels::E2M1, ScaleStorage::E5M3, false, true>;
    return with_coding<Mxfp4Coding, Nvfp4Coding, Nf4Coding, Q4kCoding, Fp8Coding>(
        tiles, [](auto known) { return gemv_with<CodedFloatSums<1, decltype(known)>>(); });
}

} // namespace

GemvKernel coded_gemv(const Layer &layer, int64_t m) {
    constexpr int most_octets = MMA_GEMV_ROWS / OCTET;
    if (layer.dtype == QC_F32) {
        return float_gemv(layer.tiles, m);
    }
    if (layer.tiles.fp4_boost) {
        return with_fp4_decoder(layer.dtype, layer.tiles, [&](auto *decoder) {
            using Decoder = std::remove_pointer_t<decltype(decoder)>;
            return m <= OCTET ? gemv_with<Fp4Sums<Decoder, 1>>()
                              : gemv_with<Fp4Sums<Decoder, most_octets>>();
        });
    }
    return with_half_type(layer.dtype, [&](auto type) {
        return with_coding<Nf4Coding, Q4kCoding, Fp8Coding>(layer.tiles, [&](auto known) {
            using T = decltype(type);
            if constexpr (!std::is_same_v<decltype(known), AnyCoding>) {
                if (m <= SPREAD_ROWS) {
                    return gemv_with<SpreadSums<T, decltype(known)>>();
                }
            }
            return m <= OCTET ? gemv_with<CodedMmaSums<T, 1, decltype(known)>>()
                              : gemv_with<CodedMmaSums<T, most_octets, decltype(known)>>();
        });
    });
}
