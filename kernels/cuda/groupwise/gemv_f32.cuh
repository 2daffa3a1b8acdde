// The GEMV's arithmetic for f32: plain fused multiply-adds, since tensor cores would drop bits.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_F32_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_F32_CUH

#include "kernels/cuda/groupwise/gemv_kernel.cuh"

template <int ROW_COUNT> struct FloatTotals : NoTable {
    using Element = float;
    static constexpr int ROWS = ROW_COUNT;
    static constexpr bool LEAN = ROWS == 1;

    float totals[ROWS][LANE_COLUMNS] = {};
    int rows, lane;

    __device__ FloatTotals(int rows, int lane) : rows(rows), lane(lane) {}

    // The pair that this lane has where lane 0 has `position`. Rows that x lacks repeat its last.
    __device__ float2 load_inputs(const uint8_t *x, int row, int position) const {
        return *reinterpret_cast<const float2 *>(
            x + min(row, rows - 1) * staged_row_bytes(sizeof(float)) +
            (position + lane % 4 * 2) * sizeof(float));
    }

    // As [row][column], after adding up the four lanes that share columns.
    __device__ void store(float *to) const {
#pragma unroll
        for (int i = 0; i < ROWS * LANE_COLUMNS; i++) {
            const int row = i / LANE_COLUMNS, column = i % LANE_COLUMNS;
            float total = totals[row][column];
            total += __shfl_xor_sync(ALL_LANES, total, 1);
            total += __shfl_xor_sync(ALL_LANES, total, 2);
            if (row < rows && lane % 4 == column) {
                to[row * STRIP + lane] = total;
            }
        }
    }
};

// For affine layers.
template <int BITS, int ROWS> struct FloatSums : FloatTotals<ROWS> {
    static constexpr int WIDTH = BITS, TAIL_SWEEPS = 2;

    SegmentReader<float, BITS> reader;

    __device__ FloatSums(const Tiles &tiles, int rows, int lane)
        : FloatTotals<ROWS>(rows, lane), reader(tiles, lane) {}

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
#pragma unroll 1
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            const Codes<BITS> codes(record, quarter, this->lane);
            const uint8_t *segment = record + tiles.segment_offset(quarter);
            float scales[LANE_COLUMNS], zeros[LANE_COLUMNS], sums[ROWS][LANE_COLUMNS] = {};
            reader.scales(segment, scales);
            reader.zeros(segment, zeros);
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                const int column = pair_column(pair);
                const float2 code = Twin<f16>::widen(codes.template value<f16>(pair));
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    const float2 inputs = this->load_inputs(
                        record + tiles.record_bytes, row, quarter * QUARTER + pair_position(pair));
                    float &sum = sums[row][column];
                    sum = fmaf(code.x - zeros[column], inputs.x, sum);
                    sum = fmaf(code.y - zeros[column], inputs.y, sum);
                }
            }
#pragma unroll
            for (int i = 0; i < ROWS * LANE_COLUMNS; i++) {
                const int row = i / LANE_COLUMNS, column = i % LANE_COLUMNS;
                float &total = this->totals[row][column];
                total = fmaf(sums[row][column], scales[column], total);
            }
        }
    }
};

#endif
