// The GEMV's arithmetic for f32: plain fused multiply-adds, since tensor cores would drop bits.
#ifndef KERNELS_CUDA_GROUPWISE_GEMV_F32_CUH
#define KERNELS_CUDA_GROUPWISE_GEMV_F32_CUH

#include "kernels/cuda/groupwise/gemv_kernel.cuh"

template <int BITS, int ROW_COUNT> struct FloatSums {
    using Element = float;
    static constexpr int WIDTH = BITS, ROWS = ROW_COUNT, TAIL_SWEEPS = 2;
    static constexpr bool LEAN = ROWS == 1;

    float totals[ROWS][LANE_COLUMNS] = {};
    SegmentReader<float, BITS> reader;
    int rows, lane;

    __device__ FloatSums(const Tiles &tiles, int rows, int lane)
        : reader(tiles, lane), rows(rows), lane(lane) {}

    __device__ void add_record(const Tiles &tiles, const uint8_t *record) {
#pragma unroll 1
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            const Codes<BITS> codes(record, quarter, lane);
            const uint8_t *segment = record + tiles.segment_offset(quarter);
            const uint8_t *x =
                record + tiles.record_bytes + (quarter * QUARTER + lane % 4 * 2) * sizeof(float);
            float scales[LANE_COLUMNS], zeros[LANE_COLUMNS], sums[ROWS][LANE_COLUMNS] = {};
            reader.scales(segment, scales);
            reader.zeros(segment, zeros);
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                const int column = pair_column(pair);
                const float2 code = Twin<f16>::widen(codes.template value<f16>(pair));
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    const float2 inputs = *reinterpret_cast<const float2 *>(
                        x + min(row, rows - 1) * staged_row_bytes(sizeof(float)) +
                        pair_position(pair) * sizeof(float));
                    float &sum = sums[row][column];
                    sum = fmaf(code.x - zeros[column], inputs.x, sum);
                    sum = fmaf(code.y - zeros[column], inputs.y, sum);
                }
            }
#pragma unroll
            for (int i = 0; i < ROWS * LANE_COLUMNS; i++) {
                const int row = i / LANE_COLUMNS, column = i % LANE_COLUMNS;
                totals[row][column] = fmaf(sums[row][column], scales[column], totals[row][column]);
            }
        }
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

inline GemvKernel f32_gemv(const Layer &layer, int64_t m) {
    const Tiles &tiles = layer.tiles;
    if (tiles.bits == 4 && m == 1) {
        return gemv_with<FloatSums<4, 1>>();
    }
    return with_bits(tiles.bits, [](auto bits) { return gemv_with<FloatSums<bits.value, 4>>(); });
}

#endif
