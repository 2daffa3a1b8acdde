// The kernels for a layer that is not tiled. Their weights equal the reference's.
#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/reader.cuh"

namespace {

constexpr int ROWS = GENERAL_ROWS;
constexpr int LONGEST_RUN = 16; // larger groups are usually tiled

// Reading a group costs more than reading a code, so a thread takes a run of neighbouring
// positions. If the run divides the group size, all lanes of a warp change groups at once.
int run_length(const Source &source) {
    int run = LONGEST_RUN;
    while (source.group_size() % run != 0) {
        run--;
    }
    return run;
}

// Reads the weights of one column, and keeps the last one's group for the next.
template <typename Reader> struct ColumnReader {
    const Reader &reader;
    int64_t column;
    plane_position at = {-1, -1};
    Group group = {};

    __device__ float weight(int64_t input) {
        const plane_position next = reader.group_position(column, input);
        if (next.row != at.row || next.column != at.column) {
            at = next;
            group = reader.group(at);
        }
        return reader.weight(reader.code(column, input), group);
    }
};

template <typename Reader>
__device__ const Reader &reader_of(const Layer &layer, const Reader &only, int expert) {
    if constexpr (IS_ANY_READER<Reader>) {
        return layer.readers ? layer.readers[expert] : only;
    } else {
        return only;
    }
}

// A warp sums one column for up to ROWS rows of x.
template <typename T, typename Reader>
__global__ void general_product(Layer layer, const __grid_constant__ Reader reader, int run,
                                Batch batch) {
    const Rows &x = batch.x;
    const int lane = threadIdx.x % WARP;
    FOR_EACH(index, batch.count_tiles(ROWS) * layer.n * WARP) {
        const int64_t column = index / WARP % layer.n;
        const RowTile tile = batch.tile(index / WARP / layer.n, ROWS);
        const int rows = tile.count;
        if (rows == 0) {
            continue;
        }
        const T *inputs = static_cast<const T *>(x.data) + tile.first * x.pitch;
        ColumnReader<Reader> weights = {reader_of(layer, reader, tile.expert), column};
        float sums[ROWS] = {};
        for (int64_t start = lane * run; start < layer.length; start += WARP * run) {
            const int64_t end = min(start + run, layer.length);
#pragma unroll 1
            for (int64_t position = start; position < end; position++) {
                const float weight = weights.weight(layer.input_of(position));
#pragma unroll
                for (int row = 0; row < ROWS && row < rows; row++) {
                    sums[row] = fmaf(widen(inputs[row * x.pitch + position]), weight, sums[row]);
                }
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS && row < rows; row++) {
            for (int distance = WARP / 2; distance > 0; distance /= 2) {
                sums[row] += __shfl_xor_sync(ALL_LANES, sums[row], distance);
            }
            if (lane == 0) {
                batch.store<T>((tile.first + row) * layer.n + column, sums[row],
                               layer.bias[tile.expert * layer.padded_columns() + column]);
            }
        }
    }
}

// Neighbouring threads take the same run of neighbouring columns.
template <typename Reader>
__global__ void expand_runs(Layer layer, const __grid_constant__ Reader reader, int run,
                            int64_t runs, int64_t first, IndexDivisor by_pitch, void *to) {
    const int64_t pitch = by_pitch.value;
    FOR_EACH(index, runs * pitch) {
        const int64_t run_index = by_pitch.quotient(index), offset = index - run_index * pitch;
        const int64_t start = run_index * run, end = min(start + run, layer.length);
        ColumnReader<Reader> weights = {reader, first + offset};
#pragma unroll 1
        for (int64_t position = start; position < end; position++) {
            const float weight =
                weights.column < layer.n ? weights.weight(layer.input_of(position)) : 0.0f;
            store_float(to, layer.dtype, position * pitch + offset, weight * layer.boost);
        }
    }
}

} // namespace

qc_status multiply_general(const Layer &layer, const Source &source, const Batch &batch,
                           void *stream, qc_error *error) {
    const Launch shape = each_of(batch.count_tiles(ROWS) * layer.n * WARP);
    const auto launch_with = [&](auto reader) {
        return with_float_type(layer.dtype, [&](auto type) {
            return launch(general_product<decltype(type), decltype(reader)>, shape, stream, error,
                          layer, reader, run_length(source), batch);
        });
    };
    return layer.readers ? launch_with(AnyReader(source)) : with_reader(source, launch_with);
}

qc_status expand_source(const Layer &layer, const Source &source, int64_t first, int64_t pitch,
                        void *to, void *stream, qc_error *error) {
    const int run = run_length(source);
    const int64_t runs = ceil_div(layer.length, run);
    return with_reader(source, [&](auto reader) {
        return launch(expand_runs<decltype(reader)>, each_of(runs * pitch), stream, error, layer,
                      reader, run, runs, first, IndexDivisor(pitch), to);
    });
}
