// From a record to registers: the scales and zeros of a segment.
#ifndef KERNELS_CUDA_GROUPWISE_SEGMENT_CUH
#define KERNELS_CUDA_GROUPWISE_SEGMENT_CUH

#include "kernels/cuda/groupwise/decode.cuh"

template <typename T>
__device__ void load_floats(const uint8_t *from, float (&values)[LANE_COLUMNS]) {
    float4 all;
    if constexpr (sizeof(T) == sizeof(float)) {
        all = *reinterpret_cast<const float4 *>(from);
    } else {
        const uint2 pairs = *reinterpret_cast<const uint2 *>(from);
        const float2 low = Twin<T>::widen(pairs.x), high = Twin<T>::widen(pairs.y);
        all = {low.x, low.y, high.x, high.y};
    }
    values[0] = all.x, values[1] = all.y, values[2] = all.z, values[3] = all.w;
}

// Reads those of one lane's columns, for x of type T. It is made once, outside the loop over K,
// and its methods take a record moved on by Tiles::segment_offset. A twin has one value in both
// halves of a word.
template <typename T, int BITS> struct SegmentReader {
    int scale_offset, zero_offset;
    bool wide, has_floats, has_nibbles;
    float shared_zero;
    uint32_t shared_twin, low_choice, high_choice, nibble_choice;

    __device__ SegmentReader(const Tiles &tiles, int lane)
        : wide(tiles.scale_bytes == sizeof(float)), has_floats(tiles.zero_bits > NIBBLE),
          has_nibbles(BITS == NIBBLE && tiles.zero_bits == NIBBLE), shared_zero(tiles.zero) {
        const int column = lane / 4 * LANE_COLUMNS, start = code_bytes(BITS);
        scale_offset = kept(start + column * tiles.scale_bytes);
        // Without zeros, the load reads scales and the byte choices ignore it: no branch.
        zero_offset = kept(start + (tiles.zero_bits ? STRIP * tiles.scale_bytes : 0) +
                           column * tiles.zero_bits / 8);
        low_choice = kept_for_warp(has_floats ? LOW_TWICE : OTHER_WORD);
        high_choice = kept_for_warp(has_floats ? HIGH_TWICE : OTHER_WORD);
        nibble_choice = kept_for_warp(has_nibbles ? LOW_TWICE : OTHER_WORD);
        if constexpr (sizeof(T) == 2) {
            shared_twin = narrow_pair<T>(tiles.zero, tiles.zero);
        }
    }

    __device__ void scales(const uint8_t *segment, float (&values)[LANE_COLUMNS]) const {
        if (wide) {
            load_floats<float>(segment + scale_offset, values);
        } else {
            load_floats<T>(segment + scale_offset, values);
        }
    }

    __device__ void scales(const uint8_t *segment, uint32_t (&twins)[LANE_COLUMNS]) const {
        spread(segment + scale_offset, LOW_TWICE, HIGH_TWICE, twins);
    }

    __device__ void zeros(const uint8_t *segment, float (&values)[LANE_COLUMNS]) const {
        if (has_floats) {
            load_floats<T>(segment + zero_offset, values);
            return;
        }
        const uint32_t nibbles = BITS == NIBBLE ? nibbles_twice(segment) : 0;
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            values[i] = shared_zero + static_cast<float>(nibbles >> NIBBLE * i & 0xf);
        }
    }

    // FRACTIONAL serves any layer. Otherwise zeros of 4 bits have their codes' offset added.
    template <bool FRACTIONAL>
    __device__ void zeros(const uint8_t *segment, uint32_t (&twins)[LANE_COLUMNS]) const {
        if (BITS != NIBBLE || (FRACTIONAL && !has_nibbles)) {
            float_zeros(segment, twins);
            return;
        }
        const Codes<NIBBLE> fields(nibbles_twice(segment));
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            twins[i] =
                Twin<T>::add(FRACTIONAL ? fields.value<T>(i) : fields.biased<T>(i), shared_twin);
        }
    }

    // For a layer that is known to have no nibbles.
    __device__ void float_zeros(const uint8_t *segment, uint32_t (&twins)[LANE_COLUMNS]) const {
        spread(segment + zero_offset, low_choice, high_choice, twins);
    }

  private:
    static constexpr uint32_t LOW_TWICE = 0x1010, HIGH_TWICE = 0x3232, OTHER_WORD = 0x7654;

    __device__ uint32_t nibbles_twice(const uint8_t *segment) const {
        return pick_bytes(*reinterpret_cast<const uint16_t *>(segment + zero_offset), 0,
                          nibble_choice);
    }

    __device__ void spread(const uint8_t *from, uint32_t low, uint32_t high,
                           uint32_t (&twins)[LANE_COLUMNS]) const {
        const uint2 values = *reinterpret_cast<const uint2 *>(from);
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            twins[i] = pick_bytes(i < 2 ? values.x : values.y, shared_twin, i % 2 ? high : low);
        }
    }
};

#endif
