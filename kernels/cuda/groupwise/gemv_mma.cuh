// The GEMV's arithmetic for f16 and bf16: m16n8k16 with weights on the wide side and up to eight
// rows of x on the other. The tensor cores see code - zero, which is exact for a whole zero.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_MMA_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_MMA_CUH

#include "kernels/cuda/groupwise/gemv_kernel.cuh"
#include "kernels/cuda/mma.cuh"

// Takes each row's sum of 16 inputs from the sums of all columns.
template <typename T> __device__ void subtract_inputs(float (&sums)[4], const uint32_t *inputs) {
    const uint32_t minus_one = twin_power_of_two<T>(0) | TWIN_SIGNS;
    const uint32_t weights[] = {minus_one, minus_one, minus_one, minus_one};
    mma(T{}, sums, weights, inputs);
}

// A lane's totals for OCTETS sets of eight rows.
template <typename T, int OCTETS> struct MmaTotals : NoTable {
    using Element = T;
    static constexpr int ROWS = OCTET * OCTETS;
    static constexpr bool LEAN = OCTETS == 1;
    // [octet][tile][2 * column + row]: two of the lane's columns by two rows of x.
    using Fragments = float[OCTETS][2][4];

    Fragments totals = {};
    int rows, lane, x_offsets[OCTETS];

    __device__ MmaTotals(const Tiles &tiles, int rows, int lane) : rows(rows), lane(lane) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            // Rows that x lacks repeat its last one, and their sums are dropped.
            const int row = min(OCTET * octet + lane % OCTET, rows - 1);
            x_offsets[octet] = kept(tiles.record_bytes + row * staged_row_bytes(sizeof(T)) +
                                    lane / OCTET * COPY_BYTES);
        }
    }

    // The B operands of both halves of a quarter.
    __device__ void load_inputs(const uint8_t *record, int quarter, int octet,
                                uint32_t (&inputs)[4]) const {
        load_matrices(inputs, shared_address(record) + x_offsets[octet] + quarter * QUARTER * 2);
    }

    __device__ void multiply_quarter(const uint8_t *record, int quarter,
                                     const uint32_t (&weights)[PAIRS], Fragments &sums) const {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            uint32_t inputs[4];
            load_inputs(record, quarter, octet, inputs);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                mma(T{}, sums[octet][i % 2], weights + 4 * i, inputs + i / 2 * 2);
            }
        }
    }

    __device__ void add_scaled(const Fragments &sums, const float (&scales)[LANE_COLUMNS]) {
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++) {
            float &total = totals[i / 8][i / 4 % 2][i % 4];
            total = fmaf(sums[i / 8][i / 4 % 2][i % 4], scales[i / 2 % 4], total);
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

// For affine layers. SPAN quarters are summed before each scaling.
template <typename T, int BITS, int OCTETS, int SPAN, bool FRACTIONAL>
struct MmaSums : MmaTotals<T, OCTETS> {
    using Totals = MmaTotals<T, OCTETS>;
    using Fragments = typename Totals::Fragments;
    static constexpr int WIDTH = BITS, TAIL_SWEEPS = SPAN == QUARTERS ? 1 : 2;

    SegmentReader<T, BITS> reader;

    __device__ MmaSums(const Tiles &tiles, int rows, int lane)
        : Totals(tiles, rows, lane), reader(tiles, lane) {}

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
            this->add_scaled(sums, scales);
        }
    }

    __device__ void add_quarter(const uint8_t *record, int quarter,
                                const uint32_t (&zeros)[LANE_COLUMNS], Fragments &sums) const {
        uint32_t weights[PAIRS];
        Codes<BITS>(record, quarter, this->lane).template subtract<T, FRACTIONAL>(zeros, weights);
        this->multiply_quarter(record, quarter, weights, sums);
    }
};

#endif
