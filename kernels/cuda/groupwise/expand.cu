// Writes a tiled layer's weights out in x's type, one row for each position, for cuBLAS to
// multiply.
#include "kernels/cuda/groupwise/coded.cuh"
#include "kernels/cuda/groupwise/layer.cuh"

namespace {

// A block decodes one block of a panel, and each of its warps one record.
template <typename T, int BITS>
__global__ void __launch_bounds__(STRIPS_PER_PANEL *WARP)
    expand_records(Tiles tiles, float boost, int length, int64_t first, int64_t pitch, T *to) {
    const int lane = threadIdx.x % WARP, block = blockIdx.x % tiles.blocks;
    const int64_t strip = blockIdx.x / tiles.blocks * STRIPS_PER_PANEL + threadIdx.x / WARP;
    const uint8_t *record = tiles.record(first / STRIP + strip, block);
    const SegmentReader<T, BITS> reader(tiles, lane);
    const int64_t column = strip * STRIP + lane / 4 * LANE_COLUMNS;
#pragma unroll 1
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        const Codes<BITS> codes(record, quarter, lane);
        const uint8_t *segment = record + tiles.segment_offset(quarter);
        float scales[LANE_COLUMNS], zeros[LANE_COLUMNS];
        reader.scales(segment, scales);
        reader.zeros(segment, zeros);
#pragma unroll
        for (float &scale : scales) {
            scale *= boost;
        }
        float weights[PAIRS / 2][LANE_COLUMNS];
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            const float2 code = Twin<f16>::widen(codes.template value<f16>(pair));
            const int own = pair_column(pair), row = pair_position(pair) / 4;
            weights[row][own] = widen(narrow<T>(code.x - zeros[own])) * scales[own];
            weights[row + 1][own] = widen(narrow<T>(code.y - zeros[own])) * scales[own];
        }
#pragma unroll
        for (int row = 0; row < PAIRS / 2; row++) {
            const int position =
                block * BLOCK + quarter * QUARTER + row / 2 * 8 + lane % 4 * 2 + row % 2;
            const float(&four)[LANE_COLUMNS] = weights[row];
            store_four<true>(to + position * pitch + column, position < length && column < pitch,
                             {four[0], four[1], four[2], four[3]});
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(STRIPS_PER_PANEL *WARP)
    expand_coded_records(const __grid_constant__ Tiles tiles, float boost, int length,
                         int64_t first, int64_t pitch, T *to) {
    const int lane = threadIdx.x % WARP, block = blockIdx.x % tiles.blocks;
    const int64_t strip = blockIdx.x / tiles.blocks * STRIPS_PER_PANEL + threadIdx.x / WARP;
    const int64_t column = strip * STRIP + lane / 4 * LANE_COLUMNS;
    const auto store_half = [&](int start, const HalfWeights &weights) {
#pragma unroll
        for (int i = 0; i < weights.POSITIONS; i++) {
            const int position = block * BLOCK + start + weights.position(i) + lane % 4 * 2;
            const float(&four)[LANE_COLUMNS] = weights.values[i];
            store_four<true>(to + position * pitch + column, position < length && column < pitch,
                             {four[0] * boost, four[1] * boost, four[2] * boost, four[3] * boost});
        }
    };
    WeightDecoder(tiles, tiles.coding, lane)
        .for_each_half(tiles, tiles.coding, tiles.record(first / STRIP + strip, block), store_half);
}

} // namespace

qc_status expand_tiles(const Layer &layer, int64_t first, int64_t pitch, void *to, void *stream,
                       qc_error *error) {
    const Launch shape = {static_cast<unsigned>(ceil_div(pitch, PANEL) * layer.tiles.blocks),
                          STRIPS_PER_PANEL * WARP};
    return with_float_type(layer.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel =
            with_bits(layer.tiles.bits, [](auto bits) { return expand_records<T, bits.value>; });
        return launch(layer.tiles.coded ? expand_coded_records<T> : kernel, shape, stream, error,
                      layer.tiles, layer.boost, static_cast<int>(layer.length), first, pitch,
                      static_cast<T *>(to));
    });
}
