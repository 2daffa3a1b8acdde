// The Hopper kernels of affine layers.
#include "kernels/cuda/groupwise/segment.cuh"
#include "kernels/cuda/groupwise/wgmma_decoded.cuh"

enum class Scaling {
    PLAIN,           // a whole zero, and a scale of x's type
    FRACTIONAL_ZERO, // a zero that need not be whole, and a scale of x's type
    WIDE_SCALE,      // a whole zero, and a scale that x's type cannot hold
    ANY              // any zero and any scale
};

// A wide scale is the sum of two values of type T, so that the weight is still rounded only once. A
// fractional zero is a whole one and a rest that is scaled apart.
template <typename T, int BITS, Scaling SCALING> class AffineDecoder {
  public:
    using Element = T;

    __device__ AffineDecoder(const Tiles &tiles, float boost, int lane)
        : tiles(tiles), reader(tiles, lane), boost(boost), lane(lane) {}

    __device__ void fetch(const uint8_t *record, int quarter) {
        codes = Codes<BITS>(record, quarter, lane);
    }

    __device__ void start(const uint8_t *record, int quarter) {
        if (quarter == 0 || !tiles.one_segment()) {
            load_segment(record + tiles.segment_offset(quarter));
        }
    }

    __device__ uint32_t weight(int pair) const {
        const int column = pair_column(pair);
        const uint32_t steps = codes.template steps<T, ANY>(pair, zeros[column]);
        if constexpr (WIDE) {
            return Twin<T>::fma(steps, scales[column], Twin<T>::multiply(steps, rests[column]));
        } else if constexpr (FRACTIONAL) {
            return Twin<T>::fma(steps, scales[column], rests[column]);
        } else {
            return Twin<T>::multiply(steps, scales[column]);
        }
    }

    __device__ float unit() const {
        return inverse_of_power_of_two(boost);
    }

    __device__ static float tensor_scale() {
        return 1;
    }

  private:
    static constexpr bool ANY = SCALING == Scaling::ANY;
    static constexpr bool WIDE = SCALING == Scaling::WIDE_SCALE || ANY;
    static constexpr bool FRACTIONAL = SCALING == Scaling::FRACTIONAL_ZERO;
    static_assert(ANY || BITS == NIBBLE, "all of a column's pairs must have one offset");

    const Tiles &tiles;
    SegmentReader<T, BITS> reader;
    float boost;
    int lane;
    Codes<BITS> codes{0};
    uint32_t zeros[LANE_COLUMNS], scales[LANE_COLUMNS], rests[LANE_COLUMNS];

    __device__ void load_segment(const uint8_t *segment) {
        if constexpr (FRACTIONAL) {
            reader.float_zeros(segment, zeros);
        } else {
            reader.template zeros<ANY>(segment, zeros);
        }
        if constexpr (WIDE) {
            load_wide_scales(segment);
        } else {
            reader.scales(segment, scales);
        }
        if constexpr (FRACTIONAL) {
            split_zeros();
        }
    }

    __device__ void load_wide_scales(const uint8_t *segment) {
        float wide[LANE_COLUMNS];
        if constexpr (ANY) {
            reader.scales(segment, wide);
        } else {
            load_floats<float>(segment + reader.scale_offset, wide);
        }
        split_scales<T>(wide, boost, scales, rests);
    }

    // Adding the offset rounds a zero to what the subtraction can remove exactly. The cap keeps
    // that sum finite.
    __device__ void split_zeros() {
#pragma unroll
        for (int column = 0; column < LANE_COLUMNS; column++) {
            const uint32_t zero = zeros[column], offset = Codes<BITS>::template offset<T>(column);
            zeros[column] = Twin<T>::add(Twin<T>::minimum(zero, twin_power_of_two<T>(15)), offset);
            const uint32_t rest = Twin<T>::subtract(Twin<T>::subtract(zeros[column], offset), zero);
            rests[column] = Twin<T>::multiply(rest, scales[column]);
        }
    }
};

// With few rows and one segment to a record, scaling a block's sums is less work than scaling its
// weights. That waits until the next block's first quarter is decoded, by when the sums are ready.
template <typename T, bool FRACTIONAL> struct ScaledSums {
    using Element = T;
    static constexpr int ROWS = 16, X_BYTES = sizeof(T);
#if HOPPER_CODE
    using Stream = RecordStream;

    __device__ static float multiply(const Share &share, const Tile &, Cursor &cursor, int lane,
                                     TileSums<ROWS> &sums) {
        const SegmentReader<T, NIBBLE> reader(share.job.tiles, lane);
        TileSums<ROWS> part;
        float scales[LANE_COLUMNS] = {};
        const auto add_part = [&] {
            part.finish();
            sums.for_each([&](int slot, int column) {
                float &sum = sums.at(slot, column);
                sum = fmaf(part.at(slot, column), scales[column], sum);
            });
        };
#pragma unroll 1
        for (int left = cursor.blocks; left > 0; left--, cursor.leave()) {
            const uint8_t *record = cursor.enter();
            Codes<NIBBLE> codes(record, 0, lane);
            uint32_t zeros[LANE_COLUMNS];
            if constexpr (FRACTIONAL) {
                reader.float_zeros(record, zeros);
            } else {
                reader.template zeros<false>(record, zeros);
            }
#pragma unroll
            for (int quarter = 0; quarter < QUARTERS; quarter++) {
                uint32_t weights[PAIRS];
                codes.template subtract<T, FRACTIONAL>(zeros, weights);
                if (quarter + 1 < QUARTERS) {
                    codes = Codes<NIBBLE>(record, quarter + 1, lane);
                }
                if (quarter == 0) {
                    pin_registers(weights);
                    add_part();
                    cursor.hand_back();
                    reader.scales(record, scales);
                    part.template start<T, false>(weights, cursor.x, 0);
                } else {
                    part.template start<T>(weights, cursor.x, quarter * PAIRS);
                    wgmma_wait<1>();
                }
            }
        }
        add_part();
        return 1;
    }
#endif
};

template <typename T, int BITS, Scaling SCALING>
using Affine = Decoded<AffineDecoder<T, BITS, SCALING>>;

namespace {

// Each kernel costs build time, so only the layers that most models use have every height. Those of
// 104 and 136 rows are for one row more than a multiple of 128.
template <typename T> WgmmaKernel four_bit_kernel(const Tiles &tiles, int rows) {
    if (rows == ScaledSums<T, false>::ROWS && tiles.one_segment()) {
        return tiles.fractional ? wgmma_product<ScaledSums<T, true>>
                                : wgmma_product<ScaledSums<T, false>>;
    }
    if (tiles.fractional) {
        return Affine<T, NIBBLE, Scaling::FRACTIONAL_ZERO>::template kernel<32, 64, 96, 128, 160>(
            rows);
    }
    if (tiles.scale_bytes == sizeof(float)) {
        return Affine<T, NIBBLE, Scaling::WIDE_SCALE>::template kernel<32, 64, 96, 128, 160>(rows);
    }
    return Affine<T, NIBBLE, Scaling::PLAIN>::template kernel<32, 48, 64, 96, 104, 112, 128, 136,
                                                              144, 160, 176, 192>(rows);
}

} // namespace

WgmmaKernel affine_wgmma_kernel(const Layer &layer, int rows) {
    return with_half_type(layer.dtype, [&](auto type) {
        using T = decltype(type);
        return with_bits(layer.tiles.bits, [&](auto bits) -> WgmmaKernel {
            constexpr int BITS = decltype(bits)::value;
            if constexpr (BITS == NIBBLE) {
                return four_bit_kernel<T>(layer.tiles, rows);
            } else if constexpr (is_common_width(BITS)) {
                return Affine<T, BITS, Scaling::ANY>::template kernel<64>(rows);
            } else {
                return nullptr;
            }
        });
    });
}
