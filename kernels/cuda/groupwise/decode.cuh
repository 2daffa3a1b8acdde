// From a record to registers. A code becomes a float by being masked into the significand of a
// power of two, which an exact subtraction then removes.
#ifndef KERNELS_CUDA_GROUPWISE_DECODE_CUH
#define KERNELS_CUDA_GROUPWISE_DECODE_CUH

#include "kernels/cuda/async.cuh"
#include "kernels/cuda/groupwise/tiles.cuh"

// Arithmetic on two 16-bit floats in one word, each result rounded once.
template <typename T> struct Twin;

#define TWIN_OPERATION(name, instruction)                                                          \
    __device__ static uint32_t name(uint32_t a, uint32_t b) {                                      \
        uint32_t result;                                                                           \
        asm(instruction : "=r"(result) : "r"(a), "r"(b));                                          \
        return result;                                                                             \
    }

#define TWIN_FMA(type)                                                                             \
    __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {                           \
        uint32_t result;                                                                           \
        asm("fma.rn." type " %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));            \
        return result;                                                                             \
    }

template <> struct Twin<f16> {
    static constexpr int FRACTION = 10, BIAS = 15;
    TWIN_OPERATION(add, "add.rn.f16x2 %0, %1, %2;")
    TWIN_OPERATION(subtract, "sub.rn.f16x2 %0, %1, %2;")
    TWIN_OPERATION(multiply, "mul.rn.f16x2 %0, %1, %2;")
    TWIN_OPERATION(minimum, "min.f16x2 %0, %1, %2;")
    TWIN_FMA("f16x2")

    __device__ static float2 widen(uint32_t pair) {
        return __half22float2(reinterpret_cast<const __half2 &>(pair));
    }
};

template <> struct Twin<bf16> {
    static constexpr int FRACTION = 7, BIAS = 127;
    TWIN_OPERATION(minimum, "min.bf16x2 %0, %1, %2;")
    TWIN_FMA("bf16x2")
#if __CUDA_ARCH__ >= 900
    TWIN_OPERATION(add, "add.rn.bf16x2 %0, %1, %2;")
    TWIN_OPERATION(subtract, "sub.rn.bf16x2 %0, %1, %2;")
    TWIN_OPERATION(multiply, "mul.rn.bf16x2 %0, %1, %2;")
#else
    // Ampere has only the fused form: these are b * 1 + a, b * -1 + a and a * b - 0.
    TWIN_OPERATION(add, "{.reg .b32 c; mov.b32 c, 0x3f803f80; fma.rn.bf16x2 %0, %2, c, %1;}")
    TWIN_OPERATION(subtract, "{.reg .b32 c; mov.b32 c, 0xbf80bf80; fma.rn.bf16x2 %0, %2, c, %1;}")
    TWIN_OPERATION(multiply, "{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 %0, %1, %2, c;}")
#endif

    __device__ static float2 widen(uint32_t pair) {
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    }
};

constexpr uint32_t TWIN_SIGNS = 0x80008000;

__device__ constexpr uint32_t twice(uint32_t half) {
    return half * 0x10001u;
}

template <typename T> __device__ constexpr uint32_t twin_power_of_two(int exponent) {
    return twice((Twin<T>::BIAS + exponent) << Twin<T>::FRACTION);
}

// One half of a word in both. In this form the assembler folds it into the instruction that uses
// it.
__device__ inline uint32_t twin_of_half(uint32_t word, int half) {
    uint16_t halves[2];
    uint32_t twin;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("mov.b32 %0, {%1, %1};" : "=r"(twin) : "h"(halves[half]));
    return twin;
}

// Makes twins of two values of type T for each scale times `boost`, whose sum it nearly is.
template <typename T>
__device__ void split_scales(const float (&wide)[LANE_COLUMNS], float boost,
                             uint32_t (&scales)[LANE_COLUMNS], uint32_t (&rests)[LANE_COLUMNS]) {
#pragma unroll
    for (int column = 0; column < LANE_COLUMNS; column++) {
        const float scale = wide[column] * boost;
        scales[column] = narrow_pair<T>(scale, scale);
        const float rest = scale - Twin<T>::widen(scales[column]).x;
        rests[column] = narrow_pair<T>(rest, rest);
    }
}

// Both take a normal f32 that is a power of two, and whose inverse is normal too.
__device__ inline int exponent_of(float power) {
    return (__float_as_int(power) >> F32_FRACTION) - F32_BIAS;
}

__device__ inline float inverse_of_power_of_two(float power) {
    return __int_as_float((F32_BIAS - exponent_of(power)) << F32_FRACTION);
}

// (word & mask) | fill. The compiler would spend two instructions on two constants.
__device__ inline uint32_t mask_into(uint32_t word, uint32_t mask, uint32_t fill) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(fill));
    return result;
}

// One lane's codes of one quarter. `pair` must be a constant once loops are unrolled.
template <int BITS> struct Codes {
    uint32_t words[BITS];

    __device__ explicit Codes(uint32_t first_word) : words{first_word} {}

    __device__ Codes(const uint8_t *record, int quarter, int lane) {
        struct alignas(4 * run_words(BITS)) Run {
            uint32_t words[run_words(BITS)];
        };
#pragma unroll
        for (int first = 0; first < BITS; first += run_words(BITS)) {
            const Run run =
                *reinterpret_cast<const Run *>(record + word_offset(BITS, quarter, lane, first));
#pragma unroll
            for (int i = 0; i < run_words(BITS); i++) {
                words[first + i] = run.words[i];
            }
        }
    }

    // code - zero: exact for a whole zero, and otherwise rounded once. The zero is one of
    // SegmentReader::zeros<FRACTIONAL>.
    template <typename T, bool FRACTIONAL>
    __device__ uint32_t steps(int pair, uint32_t zero) const {
        if constexpr (FRACTIONAL || BITS > Twin<T>::FRACTION) {
            return Twin<T>::subtract(value<T>(pair), zero);
        } else if constexpr (BITS == NIBBLE) {
            return Twin<T>::subtract(biased<T>(pair), zero);
        } else {
            return Twin<T>::subtract(biased<T>(pair), Twin<T>::add(zero, offset<T>(pair)));
        }
    }

    template <typename T, bool FRACTIONAL>
    __device__ void subtract(const uint32_t (&zeros)[LANE_COLUMNS], uint32_t (&all)[PAIRS]) const {
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            all[pair] = steps<T, FRACTIONAL>(pair, zeros[pair_column(pair)]);
        }
    }

    template <typename T> __device__ uint32_t value(int pair) const {
        if constexpr (BITS > Twin<T>::FRACTION) {
            // The eighth bit lands in bf16's exponent, so alone it gives 128 or 256.
            const uint32_t field = words[pair / 2] >> (pair % 2 * 8);
            const uint32_t low = mask_into(field, twice(0x7f), twin_power_of_two<T>(7));
            const uint32_t high = mask_into(field, twice(0x80), twin_power_of_two<T>(7));
            return Twin<T>::add(low, Twin<T>::subtract(high, twin_power_of_two<T>(8)));
        } else {
            return Twin<T>::subtract(biased<T>(pair), offset<T>(pair));
        }
    }

    // code + offset(pair), exactly.
    template <typename T> __device__ uint32_t biased(int pair) const {
        const Place place = place_of(BITS, pair, 0);
        const int low = lowest_bit<T>(pair);
        const uint32_t field =
            pair < whole_pairs(BITS) ? words[place.word] >> (place.bit - low) : scattered(pair);
        return mask_into(field, twice(((1u << BITS) - 1) << low), offset<T>(pair));
    }

    template <typename T> __device__ static uint32_t offset(int pair) {
        return twin_power_of_two<T>(Twin<T>::FRACTION - lowest_bit<T>(pair));
    }

  private:
    // Codes that fit the significand where they lie share a shift, and get a smaller offset.
    template <typename T> __device__ static int lowest_bit(int pair) {
        constexpr int fitting = Twin<T>::FRACTION / BITS;
        // The number that share one is 1, 2 or 4, so that it divides a lane's columns.
        constexpr int sharing = fitting >= 2 ? 2 : 1;
        constexpr int window = BITS * (fitting >= LANE_COLUMNS ? LANE_COLUMNS : sharing);
        return pair < whole_pairs(BITS) ? place_of(BITS, pair, 0).bit % window : 0;
    }

    __device__ uint32_t scattered(int pair) const {
        uint32_t field = 0;
#pragma unroll
        for (int bit = 0; bit < BITS; bit++) {
            const Place place = place_of(BITS, pair, bit);
            field |= words[place.word] >> (place.bit - bit) & twice(1u << bit);
        }
        return field;
    }
};

// Writes the first `count` of four values. ALIGNED promises that `to` suits one store of all four,
// and that `count` is not 1, 2 or 3.
template <bool ALIGNED, typename T> __device__ void store_four(T *to, int count, float4 values) {
    if constexpr (!ALIGNED) {
        const float each[] = {values.x, values.y, values.z, values.w};
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            if (i < count) {
                to[i] = narrow<T>(each[i]);
            }
        }
    } else if (count > 0) {
        if constexpr (sizeof(T) == sizeof(float)) {
            __stwb(reinterpret_cast<float4 *>(to), values);
        } else {
            __stwb(reinterpret_cast<uint2 *>(to), make_uint2(narrow_pair<T>(values.x, values.y),
                                                             narrow_pair<T>(values.z, values.w)));
        }
    }
}

#endif
