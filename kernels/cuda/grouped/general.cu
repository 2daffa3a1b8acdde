// The product of a layer that is not tiled. A warp sums one column for a few rows, from weights
// that equal the reference's.
#include "kernels/cuda/grouped/layer.cuh"

namespace {

constexpr int ROWS = 8;

__global__ void general_product(Layer layer, Rows x, void *y) {
    const int lane = threadIdx.x % WARP;
    FOR_EACH(index, ceil_div(x.count, ROWS) * layer.n * WARP) {
        const int64_t column = index / WARP % layer.n, first_row = index / WARP / layer.n * ROWS;
        const int64_t rows = x.count - first_row;
        float sums[ROWS] = {};
        for (int64_t position = lane; position < layer.length; position += WARP) {
            const int64_t input = layer.input_at ? layer.input_at[position] : position;
            const float weight = layer.source.weight(column, input);
#pragma unroll
            for (int row = 0; row < ROWS && row < rows; row++) {
                const int64_t at = (first_row + row) * x.pitch + position;
                sums[row] = fmaf(load_float(x.data, layer.dtype, at), weight, sums[row]);
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS && row < rows; row++) {
            for (int distance = WARP / 2; distance > 0; distance /= 2) {
                sums[row] += __shfl_xor_sync(ALL_LANES, sums[row], distance);
            }
            if (lane == 0) {
                store_float(y, layer.dtype, (first_row + row) * layer.n + column,
                            sums[row] + layer.bias[column]);
            }
        }
    }
}

} // namespace

qc_status multiply_general(const Layer &layer, const Rows &x, void *y, void *stream,
                           qc_error *error) {
    return launch(general_product, each_of(ceil_div(x.count, ROWS) * layer.n * WARP), stream, error,
                  layer, x, y);
}
