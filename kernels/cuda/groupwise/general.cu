// The kernels for a layer that is not tiled. Their weights equal the reference's.
#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/reader.cuh"

namespace {

constexpr int ROWS = 8;

// A warp sums one column for up to ROWS rows of x.
template <typename T, typename Reader>
__global__ void general_product(Layer layer, const __grid_constant__ Reader reader, Rows x, T *y) {
    const int lane = threadIdx.x % WARP;
    FOR_EACH(index, ceil_div(x.count, ROWS) * layer.n * WARP) {
        const int64_t column = index / WARP % layer.n, first_row = index / WARP / layer.n * ROWS;
        const int rows = min(x.count - first_row, int64_t{ROWS});
        const T *inputs = static_cast<const T *>(x.data) + first_row * x.pitch;
        float sums[ROWS] = {};
        for (int64_t position = lane; position < layer.length; position += WARP) {
            const float weight = reader.weight(column, layer.input_of(position));
#pragma unroll
            for (int row = 0; row < ROWS && row < rows; row++) {
                sums[row] = fmaf(widen(inputs[row * x.pitch + position]), weight, sums[row]);
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS && row < rows; row++) {
            for (int distance = WARP / 2; distance > 0; distance /= 2) {
                sums[row] += __shfl_xor_sync(ALL_LANES, sums[row], distance);
            }
            if (lane == 0) {
                y[(first_row + row) * layer.n + column] = narrow<T>(sums[row] + layer.bias[column]);
            }
        }
    }
}

template <typename Reader>
__global__ void expand_elements(Layer layer, const __grid_constant__ Reader reader, int64_t first,
                                IndexDivisor by_pitch, void *to) {
    const int64_t pitch = by_pitch.value;
    FOR_EACH(index, layer.length * pitch) {
        const int64_t position = by_pitch.quotient(index);
        const int64_t column = first + index - position * pitch;
        const float weight =
            column < layer.n ? reader.weight(column, layer.input_of(position)) : 0.0f;
        store_float(to, layer.dtype, index, weight * layer.boost);
    }
}

} // namespace

qc_status multiply_general(const Layer &layer, const Source &source, const Rows &x, void *y,
                           void *stream, qc_error *error) {
    const Launch shape = each_of(ceil_div(x.count, ROWS) * layer.n * WARP);
    return with_reader(source, error, [&](auto reader) {
        return with_float_type(layer.dtype, [&](auto type) {
            using T = decltype(type);
            return launch(general_product<T, decltype(reader)>, shape, stream, error, layer, reader,
                          x, static_cast<T *>(y));
        });
    });
}

qc_status expand_source(const Layer &layer, const Source &source, int64_t first, int64_t pitch,
                        void *to, void *stream, qc_error *error) {
    return with_reader(source, error, [&](auto reader) {
        return launch(expand_elements<decltype(reader)>, each_of(layer.length * pitch), stream,
                      error, layer, reader, first, IndexDivisor(pitch), to);
    });
}
