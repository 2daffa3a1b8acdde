// E2M1 codes with one-byte scales, decoded to scaled weights of a 16-bit type.
//
// A code's bits are moved to where they make a tiny value of that type. A scale's bits are moved to
// where they make a huge one, so that one multiplication both corrects the exponent and scales. The
// product is exact, and Tiles::fp4_boost is the power of two that keeps the huge value finite.
#ifndef KERNELS_CUDA_GROUPWISE_FP4_CUH
#define KERNELS_CUDA_GROUPWISE_FP4_CUH

#include "kernels/cuda/groupwise/levels.cuh"

// MXFP4 has E8M0 for each quarter, and NVFP4 has E5M3 for each half of one.
template <typename T, ScaleStorage SCALES> class Fp4Decoder {
  public:
    using Element = T;

    __device__ Fp4Decoder(const Tiles &tiles, float, int lane)
        : boost(tiles.fp4_boost), lane(lane),
          scale_offset(kept(code_bytes(NIBBLE) + lane / 4 * LANE_COLUMNS)) {
        const int exponent = least_exponent(SCALES) + 2 * Twin<T>::BIAS - 1 + exponent_of(boost);
        addend = twice(static_cast<uint32_t>(exponent) << Twin<T>::FRACTION);
    }

    __device__ void fetch(const uint8_t *record, int quarter) {
        codes = Codes<NIBBLE>(record, quarter, lane);
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            bytes[i] = *reinterpret_cast<const uint32_t *>(record + scale_offset +
                                                           (quarter * GROUPS + i) * STRIP);
        }
        if (SCALES == ScaleStorage::E5M3 && quarter == 0) {
            super_scale = *reinterpret_cast<const float *>(record + code_bytes(NIBBLE) +
                                                           QUARTERS * GROUPS * STRIP);
        }
    }

    __device__ void start(const uint8_t *, int) {}

    __device__ uint32_t weight(int pair) const {
        constexpr uint32_t into_halves[] = {0x4140, 0x4342};
        const int column = pair_column(pair);
        const uint32_t both = pick_bytes(bytes[pair * GROUPS / PAIRS], 0, into_halves[column / 2]);
        const uint32_t scales = (both << (Twin<T>::FRACTION - fraction_bits(SCALES))) + addend;
        return Twin<T>::multiply(tiny_e2m1<T>(codes, pair), twin_of_half(scales, column % 2));
    }

    __device__ float unit() const {
        return inverse_of_power_of_two(boost);
    }

    __device__ float tensor_scale() const {
        return super_scale;
    }

  private:
    static constexpr int GROUPS = SCALES == ScaleStorage::E5M3 ? 2 : 1;

    float boost, super_scale = 1;
    int lane, scale_offset;
    uint32_t addend, bytes[GROUPS];
    Codes<NIBBLE> codes{0};
};

// Calls `body` with a null pointer to the layer's decoder. The layer has an fp4_boost.
template <typename Body> auto with_fp4_decoder(qc_dtype dtype, const Tiles &tiles, Body body) {
    return with_half_type(dtype, [&](auto type) {
        using T = decltype(type);
        return tiles.coding.scales == ScaleStorage::E8M0
                   ? body(static_cast<Fp4Decoder<T, ScaleStorage::E8M0> *>(nullptr))
                   : body(static_cast<Fp4Decoder<T, ScaleStorage::E5M3> *>(nullptr));
    });
}

#endif
