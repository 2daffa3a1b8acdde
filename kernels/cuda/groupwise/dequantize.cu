// `dequantize` for any groupwise format that has no tuned codec.
#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/groupwise/reader.cuh"
#include "kernels/cuda/module.cuh"

namespace {

// A thread decodes a run of weights along K, and a block a tile of runs. Eight neighbouring lanes
// write at least 128 bytes in a row. The tile is tall too, so that the block uses the rest of what
// it fetches from a format that packs its codes along N.
constexpr int RUN = 8, TILE_RUNS = 8, TILE_ROWS = 32;

// Each run lies within one group.
template <typename Reader>
__global__ void __launch_bounds__(TILE_RUNS *TILE_ROWS)
    dequantize_runs(const __grid_constant__ Reader reader, unsigned tiles_across, void *to,
                    qc_dtype dtype) {
    const int64_t row = int64_t{blockIdx.x / tiles_across} * TILE_ROWS + threadIdx.y;
    const int64_t first = (int64_t{blockIdx.x % tiles_across} * TILE_RUNS + threadIdx.x) * RUN;
    const layer_dims &dims = reader.layout.dims;
    if (row >= dims.n || first >= dims.k) {
        return;
    }
    const Group group = reader.group_of(row, first);
    float weights[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        weights[i] = reader.weight(reader.code(row, first + i), group);
    }
    store_floats(to, dtype, row * dims.k + first, weights);
}

template <typename Reader>
__global__ void dequantize_elements(const __grid_constant__ Reader reader, IndexDivisor by_k,
                                    void *to, qc_dtype dtype) {
    const layer_dims &dims = reader.layout.dims;
    FOR_EACH(index, dims.n * dims.k) {
        const int64_t row = by_k.quotient(index);
        store_float(to, dtype, index, reader.weight(row, index - row * dims.k));
    }
}

// An AnyReader takes longer to read a group, so a thread decodes two runs. The formats that need
// one keep their codes along K, and so do the threads.
constexpr int LONG_RUN = 2 * AnyReader::RUN;

__global__ void dequantize_long_runs(const __grid_constant__ AnyReader reader, IndexDivisor by_k,
                                     void *to, qc_dtype dtype) {
    __shared__ float levels[1 << BYTE_BITS];
    const layer_dims &dims = reader.layout.dims;
    for (int code = threadIdx.x; code < 1 << dims.bits; code += blockDim.x) {
        levels[code] = level_of_code(&reader.layout, code);
    }
    __syncthreads();
    FOR_EACH(run, dims.n * dims.k / LONG_RUN) {
        const int64_t row = by_k.quotient(run * LONG_RUN), start = run * LONG_RUN - row * dims.k;
        const Group group = reader.factors(reader.group_position(row, start)).group();
#pragma unroll 1
        for (int64_t first = start; first < start + LONG_RUN; first += AnyReader::RUN) {
            uint32_t codes[AnyReader::RUN];
            float weights[AnyReader::RUN];
            reader.read_run(row, first, codes);
#pragma unroll
            for (int i = 0; i < AnyReader::RUN; i++) {
                weights[i] = reader.weight_of_level(levels[codes[i]], group);
            }
            store_floats(to, dtype, row * dims.k + first, weights);
        }
    }
}

template <typename Reader> bool has_whole_runs(const Reader &reader) {
    const int run = IS_ANY_READER<Reader> ? LONG_RUN : RUN;
    return !reader.layout.dims.has_group_index && reader.layout.dims.k % run == 0 &&
           reader.group_size() % run == 0;
}

template <typename Reader>
qc_status launch_runs(const Reader &reader, const qc_tensor &weight, void *stream,
                      qc_error *error) {
    const unsigned across = ceil_div(reader.layout.dims.k, TILE_RUNS * RUN);
    const unsigned down = ceil_div(reader.layout.dims.n, TILE_ROWS);
    return launch(dequantize_runs<Reader>, {across * down, dim3(TILE_RUNS, TILE_ROWS)}, stream,
                  error, reader, across, weight.data, weight.dtype);
}

qc_status launch_runs(const AnyReader &reader, const qc_tensor &weight, void *stream,
                      qc_error *error) {
    const layer_dims &dims = reader.layout.dims;
    return launch(dequantize_long_runs, each_of(dims.n * dims.k / LONG_RUN), stream, error, reader,
                  IndexDivisor(dims.k), weight.data, weight.dtype);
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    packed_layer layer;
    TRY(find_layer(call, &layer, error));
    const qc_tensor *weight = qc_output(call, "weight");
    return with_reader(source_of(layer), [&](auto reader) {
        if (has_whole_runs(reader)) {
            return launch_runs(reader, *weight, call->stream, error);
        }
        return launch(dequantize_elements<decltype(reader)>, each_of(call->n * call->k),
                      call->stream, error, reader, IndexDivisor(call->k), weight->data,
                      weight->dtype);
    });
}

const char *path_name(const qc_call *call) {
    packed_layer layer;
    const bool has_runs =
        find_layer(call, &layer, nullptr) == QC_OK &&
        with_reader(source_of(layer), [](auto reader) { return has_whole_runs(reader); });
    return has_runs ? "runs" : "elements";
}

} // namespace

void add_groupwise_dequantizers(KernelTable &table) {
    for (size_t i = 0; const weight_format *format = format_at(i); i++) {
        if (format_is_groupwise(format) && !table.has(format->name, "dequantize")) {
            table.add(format->name, "dequantize", dequantize, path_name).supports = supports_layer;
        }
    }
}
