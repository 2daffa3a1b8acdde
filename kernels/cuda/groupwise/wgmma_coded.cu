// The Hopper kernels of coded layers other than FP4.
#include "kernels/cuda/groupwise/coded.cuh"
#include "kernels/cuda/groupwise/wgmma_decoded.cuh"

namespace {

// A scale is the sum of two values of type T, so that its rounding adds little to the weight's. A
// minimum is rounded to that type, since splitting it too would cost half as much again.
template <typename T, typename Known> class CodedDecoder {
  public:
    using Element = T;

    __device__ CodedDecoder(const Tiles &tiles, float boost, int lane)
        : tiles(tiles), decoder(tiles, Known::coding(tiles), lane), groups(lane), boost(boost),
          lane(lane) {}

    __device__ void fetch(const uint8_t *, int) {}

    __device__ void start(const uint8_t *record, int quarter) {
        const Coding coding = Known::coding(tiles);
        if (quarter == 0) {
            groups.enter(tiles, coding, record);
        }
        decoder.decode(coding, record, quarter, lane, weights);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half == 0 ? tiles.starts_segment(quarter) : coding.has_halves) {
                load_group(coding, record, quarter, half);
            }
#pragma unroll
            for (int i = 0; i < PAIRS / 2; i++) {
                const int pair = half * PAIRS / 2 + i, column = pair_column(pair);
                const uint32_t level = weights[pair];
                weights[pair] = Twin<T>::fma(level, scales[column],
                                             Twin<T>::fma(level, rests[column], addends[column]));
            }
        }
    }

    __device__ uint32_t weight(int pair) const {
        return weights[pair];
    }

    __device__ float unit() const {
        return inverse_of_power_of_two(boost);
    }

    __device__ static float tensor_scale() {
        return 1;
    }

  private:
    const Tiles &tiles;
    LevelDecoder<T> decoder;
    ScaleReader groups;
    float boost;
    int lane;
    uint32_t weights[PAIRS], scales[LANE_COLUMNS], rests[LANE_COLUMNS], addends[LANE_COLUMNS] = {};

    __device__ void load_group(const Coding &coding, const uint8_t *record, int quarter, int half) {
        groups.load(tiles, coding, record, quarter, half);
        split_scales<T>(groups.scales, boost, scales, rests);
#pragma unroll
        for (int column = 0; coding.has_minima && column < LANE_COLUMNS; column++) {
            const float addend = -groups.minima[column] * boost;
            addends[column] = narrow_pair<T>(addend, addend);
        }
    }
};

} // namespace

// Each kernel costs build time, and cuBLAS takes over from a few hundred rows.
WgmmaKernel coded_wgmma_kernel(const Layer &layer, int rows) {
    return with_half_type(layer.dtype, [&](auto type) {
        return with_coding<Nf4Coding, Q4kCoding, Fp8Coding>(
            layer.tiles, [&](auto known) -> WgmmaKernel {
                using Kernels = Decoded<CodedDecoder<decltype(type), decltype(known)>>;
                if constexpr (std::is_same_v<decltype(known), AnyCoding>) {
                    return Kernels::template kernel<64>(rows);
                } else {
                    return Kernels::template kernel<64, 128>(rows);
                }
            });
    });
}
