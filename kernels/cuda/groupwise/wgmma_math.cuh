// The registers of the Hopper kernel: weights decoded to x's type, and a tile's sums.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_MATH_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_MATH_CUH

#include "kernels/cuda/groupwise/segment.cuh"
#include "kernels/cuda/groupwise/wgmma_job.cuh"

// How a kernel applies scales.
enum class Scaling {
    PLAIN,           // to weights: a whole zero, and a scale of x's type
    FRACTIONAL_ZERO, // to weights: a zero that need not be whole, and a scale of x's type
    WIDE_SCALE,      // to weights: a whole zero, and a scale that x's type cannot hold
    ANY,             // to weights: any zero and any scale
    SUMS,            // to each block's f32 sums: one segment, with a whole zero
    FRACTIONAL_SUMS  // the same, with a zero that need not be whole
};

#if HOPPER_CODE

// Makes weights of type T. A wide scale is the sum of two values of that type, so that the weight
// is still rounded only once. A fractional zero is a whole one and a rest that is scaled apart.
template <typename T, int BITS, Scaling SCALING> struct Dequantizer {
    static constexpr bool ANY = SCALING == Scaling::ANY;
    static constexpr bool WIDE = SCALING == Scaling::WIDE_SCALE || ANY;
    static constexpr bool FRACTIONAL = SCALING == Scaling::FRACTIONAL_ZERO;
    static_assert(ANY || BITS == NIBBLE, "all of a column's pairs must have one offset");

    SegmentReader<T, BITS> reader;
    float boost;
    uint32_t zeros[LANE_COLUMNS], scales[LANE_COLUMNS], rests[LANE_COLUMNS];

    __device__ Dequantizer(const WgmmaJob &job, int lane)
        : reader(job.tiles, lane), boost(job.boost) {}

    __device__ void load(const uint8_t *segment) {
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

    __device__ void decode(const Codes<BITS> &codes, uint32_t (&weights)[PAIRS]) const {
        codes.template subtract<T, ANY>(zeros, weights);
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            const uint32_t steps = weights[pair], scale = scales[pair_column(pair)];
            const uint32_t rest = rests[pair_column(pair)];
            if constexpr (WIDE) {
                weights[pair] = Twin<T>::fma(steps, scale, Twin<T>::multiply(steps, rest));
            } else if constexpr (FRACTIONAL) {
                weights[pair] = Twin<T>::fma(steps, scale, rest);
            } else {
                weights[pair] = Twin<T>::multiply(steps, scale);
            }
        }
    }

  private:
    __device__ void load_wide_scales(const uint8_t *segment) {
        float wide[LANE_COLUMNS];
        if constexpr (ANY) {
            reader.scales(segment, wide);
        } else {
            load_floats<float>(segment + reader.scale_offset, wide);
        }
#pragma unroll
        for (int column = 0; column < LANE_COLUMNS; column++) {
            const float scale = wide[column] * boost;
            scales[column] = narrow_pair<T>(scale, scale);
            const float rest = scale - Twin<T>::widen(scales[column]).x;
            rests[column] = narrow_pair<T>(rest, rest);
        }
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

#define DEFINE_WGMMA(T, type, rows, count, a_names, b_and_adds)                                    \
    template <bool ADDS>                                                                           \
    __device__ void wgmma(T, float(&d)[count], const uint32_t *a, uint64_t b) {                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type            \
                     " {" WGMMA_NAMES_##count "}, {" a_names "}, " b_and_adds ", 1, 1, 0;"         \
                     : WGMMA_OPERANDS_##count("+f", d, 0)                                          \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADDS}));        \
    }

#define DEFINE_WGMMAS(...)                                                                         \
    DEFINE_WGMMA(f16, "f16", __VA_ARGS__)                                                          \
    DEFINE_WGMMA(bf16, "bf16", __VA_ARGS__)

DEFINE_WGMMAS(16, 8, "%8, %9, %10, %11", "%12, %13")
DEFINE_WGMMAS(32, 16, "%16, %17, %18, %19", "%20, %21")
DEFINE_WGMMAS(64, 32, "%32, %33, %34, %35", "%36, %37")
DEFINE_WGMMAS(96, 48, "%48, %49, %50, %51", "%52, %53")
DEFINE_WGMMAS(128, 64, "%64, %65, %66, %67", "%68, %69")
DEFINE_WGMMAS(160, 80, "%80, %81, %82, %83", "%84, %85")

// A slot is the lane's four columns in one row of x: row 8 * (slot / 2) + 2t + slot % 2.
template <int ROWS> struct TileSums {
    static constexpr int SLOTS = ROWS / 4;
    float tiles[2][ROWS / 2] = {};

    // `x` describes the stage. Descriptors count in units of 16 bytes, which is 8 positions.
    // Unless it ADDS, the quarter replaces the sums.
    template <typename T, bool ADDS = true>
    __device__ void start_quarter(uint32_t (&weights)[PAIRS], uint64_t x, int quarter) {
        pin_registers(weights);
        pin_registers(tiles[0]);
        pin_registers(tiles[1]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int position = quarter * QUARTER + i / 2 * 16;
            const uint64_t inputs = x + (position / BOX * ROWS * BOX + position % BOX) / 8;
            if (ADDS || i >= 2) {
                wgmma<true>(T{}, tiles[i % 2], weights + 4 * i, inputs);
            } else {
                wgmma<false>(T{}, tiles[i % 2], weights + 4 * i, inputs);
            }
        }
        wgmma_commit();
    }

    __device__ void finish() {
        wgmma_wait<0>();
        pin_registers(tiles[0]);
        pin_registers(tiles[1]);
    }

    __device__ void add_scaled(const TileSums &part, const float (&scales)[LANE_COLUMNS]) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const int tile = i % 2, at = i / 2;
            tiles[tile][at] =
                fmaf(part.tiles[tile][at], scales[2 * tile + at / 2 % 2], tiles[tile][at]);
        }
    }

    __device__ float4 slot(int index) const {
        const int at = index / 2 * 4 + index % 2;
        return {tiles[0][at], tiles[0][at + 2], tiles[1][at], tiles[1][at + 2]};
    }
};

#endif
#endif
