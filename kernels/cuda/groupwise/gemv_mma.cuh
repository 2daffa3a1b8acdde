// The GEMV's arithmetic for f16 and bf16: m16n8k16 with weights on the wide side and up to eight
// rows of x on the other. The tensor cores see code - zero, which is exact for a whole zero.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_MMA_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_MMA_CUH

#include "kernels/cuda/groupwise/gemv_kernel.cuh"
#include "kernels/cuda/mma.cuh"

// OCTETS sets of eight rows. SPAN quarters are summed before each scaling.
template <typename T, int BITS, int OCTETS, int SPAN, bool FRACTIONAL> struct MmaSums {
    using Element = T;
    static constexpr int WIDTH = BITS, ROWS = 8 * OCTETS, TAIL_SWEEPS = SPAN == QUARTERS ? 1 : 2;
    static constexpr bool LEAN = OCTETS == 1;
    // [octet][tile][2 * column + row]: two of the lane's columns by two rows of x.
    using Fragments = float[OCTETS][2][4];

    Fragments totals = {};
    SegmentReader<T, BITS> reader;
    int rows, lane, x_offsets[OCTETS];

    __device__ MmaSums(const Tiles &tiles, int rows, int lane)
        : reader(tiles, lane), rows(rows), lane(lane) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            // Rows that x lacks repeat its last one, and their sums are dropped.
            const int row = min(8 * octet + lane % 8, rows - 1);
            x_offsets[octet] = kept(tiles.record_bytes + row * staged_row_bytes(sizeof(T)) +
                                    lane / 8 * COPY_BYTES);
        }
    }

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
#pragma unroll 1
        for (int first = 0; first < QUARTERS; first += SPAN) {
            const uint8_t *segment = record + tiles.segment_offset(first);
            uint32_t zeros[LANE_COLUMNS];
            float scales[LANE_COLUMNS];
            reader.template zeros<FRACTIONAL>(segment, zeros);
            reader.scales(segment, scales);
            Fragments sums = {};
#pragma unroll
            for (int i = 0; i < SPAN; i++) {
                add_quarter(record, first + i, zeros, sums);
            }
#pragma unroll
            for (int i = 0; i < 8 * OCTETS; i++) {
                float &total = totals[i / 8][i / 4 % 2][i % 4];
                total = fmaf(sums[i / 8][i / 4 % 2][i % 4], scales[i / 2 % 4], total);
            }
        }
    }

    __device__ void add_quarter(const uint8_t *record, int quarter,
                                const uint32_t (&zeros)[LANE_COLUMNS], Fragments &sums) const {
        uint32_t weights[PAIRS];
        Codes<BITS>(record, quarter, lane).template subtract<T, FRACTIONAL>(zeros, weights);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            uint32_t inputs[4];
            load_matrices(inputs,
                          shared_address(record) + x_offsets[octet] + quarter * QUARTER * 2);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                mma(T{}, sums[octet][i % 2], weights + 4 * i, inputs + i / 2 * 2);
            }
        }
    }

    // As [row][column].
    __device__ void store(float *to) const {
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) {
            const int odd = i % 2, row = i / 2 * 8 + lane % 4 * 2 + odd;
            const float(&tiles)[2][4] = totals[i / 2];
            if (row < rows) {
                *reinterpret_cast<float4 *>(to + row * STRIP + lane / 4 * LANE_COLUMNS) = {
                    tiles[0][odd], tiles[0][2 + odd], tiles[1][odd], tiles[1][2 + odd]};
            }
        }
    }
};

// One kernel for each width takes anything. Common layers get one that does less work.
template <typename T> GemvKernel mma_gemv_of(const Tiles &tiles, int64_t m) {
    return with_bits(tiles.bits, [&](auto width) {
        constexpr int BITS = width.value;
        if constexpr (is_common_width(BITS)) {
            if (m <= 8 && !tiles.one_segment()) {
                return tiles.fractional ? gemv_with<MmaSums<T, BITS, 1, 1, true>>()
                                        : gemv_with<MmaSums<T, BITS, 1, 1, BITS != NIBBLE>>();
            }
            if (m <= 8) {
                return tiles.fractional ? gemv_with<MmaSums<T, BITS, 1, QUARTERS, true>>()
                                        : gemv_with<MmaSums<T, BITS, 1, QUARTERS, false>>();
            }
        }
        return gemv_with<MmaSums<T, BITS, 2, 1, true>>();
    });
}

inline GemvKernel mma_gemv(const Layer &layer, int64_t m) {
    return with_half_type(layer.dtype,
                          [&](auto type) { return mma_gemv_of<decltype(type)>(layer.tiles, m); });
}

#endif
