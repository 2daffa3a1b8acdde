// Readers of GPTQ's layout: unpack and dequantize. A block turns a tile in shared memory: its
// lanes run along n to read words, scales and zeros, and along k to write the rows.
#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/codec/gptq_zeros.cuh"
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/module.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, TILE_N = WARP;

struct Columns {
    const uint32_t *qweight;
    int64_t n, k;
    int bits;
    unsigned tiles_n;
};

template <typename T> struct Tile {
    static constexpr int K = WARP * PER_PIECE<T>, RUNS = K / WARPS / READ_RUN;
    using Rows = uint4[TILE_N][WARP + 1];

    const Columns &from;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t first_n = int64_t{blockIdx.x % from.tiles_n} * TILE_N;
    const int64_t first_k = int64_t{blockIdx.x / from.tiles_n} * K;
    const int width = int(min(from.k - first_k, int64_t{K}));
    const int64_t column = min(first_n + lane, from.n - 1);

    // Where in the tile the thread's run begins.
    __device__ int start_of(int run) const {
        return (warp * RUNS + run) * READ_RUN;
    }

    __device__ void fetch(RunWords (&runs)[RUNS]) const {
        const uint32_t *words = from.qweight + first_k * from.bits / 32 * from.n + column;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int position = start_of(run) * from.bits, index = position / 32;
            const int end = min(start_of(run) + READ_RUN, width) * from.bits;
            runs[run] = {32 * index < end ? words[index * from.n] : 0,
                         32 * (index + 1) < end ? words[(index + 1) * from.n] : 0, 0,
                         position % 32};
        }
    }

    __device__ void write(const Rows &rows, T *matrix) const {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILE_N / WARPS; i++) {
            const int row = i * WARPS + warp;
            T *to = matrix + (first_n + row) * from.k + first_k;
            const int count = first_n + row < from.n ? width : 0;
            if (from.k % PER_PIECE<T> != 0) {
#pragma unroll 1
                for (int j = lane; j < count; j += WARP) {
                    to[j] = reinterpret_cast<const T *>(rows[row])[j];
                }
            } else if (lane * PER_PIECE<T> < count) {
                reinterpret_cast<uint4 *>(to)[lane] = rows[row][lane];
            }
        }
    }
};

__global__ void __launch_bounds__(THREADS) unpack_tiles(Columns from, uint8_t *q) {
    using Bytes = Tile<uint8_t>;
    __shared__ Bytes::Rows rows;
    const Bytes tile{from};
    RunWords runs[Bytes::RUNS];
    tile.fetch(runs);
#pragma unroll
    for (int run = 0; run < Bytes::RUNS; run += 2) {
        const uint2 low = runs[run].codes(from.bits), high = runs[run + 1].codes(from.bits);
        rows[tile.lane][tile.start_of(run) / 16] = {low.x, low.y, high.x, high.y};
    }
    tile.write(rows, q);
}

__global__ void unpack_zeros(const uint32_t *qzeros, ZeroRule rule, int32_t *zeros, int64_t count) {
    FOR_EACH(i, count) {
        zeros[i] = rule.read(qzeros, i);
    }
}

struct Scaling {
    const void *scales;
    const uint32_t *qzeros;
    const int32_t *g_idx;
    IndexDivisor by_group;
    ZeroRule rule;
};

template <typename T>
__global__ void __launch_bounds__(THREADS)
    dequantize_tiles(Columns from, Scaling scaling, T *weight) {
    __shared__ typename Tile<T>::Rows rows;
    const Tile<T> tile{from};
    RunWords runs[Tile<T>::RUNS];
    tile.fetch(runs);

    // Lane i holds the group of the warp's input i.
    const int64_t input =
        min(tile.first_k + tile.start_of(0) + tile.lane % (Tile<T>::K / WARPS), from.k - 1);
    const int own_group = scaling.g_idx ? scaling.g_idx[input] : scaling.by_group.quotient(input);
    const bool one_group = __all_sync(ALL_LANES, own_group == __shfl_sync(ALL_LANES, own_group, 0));
    const T *scales = static_cast<const T *>(scaling.scales) + tile.column;
    const uint32_t *zeros = scaling.qzeros + (tile.column * from.bits >> 5);
    const uint32_t n = from.n, zero_words = from.n * from.bits >> 5;
    const auto scale_and_zero = [&](uint32_t group) {
        const int32_t zero = scaling.rule.read_at(zeros + uint64_t{group} * zero_words,
                                                  tile.column * from.bits & 31);
        return float2{widen(scales[uint64_t{group} * n]), static_cast<float>(zero)};
    };
    const auto decode = [&](auto scale_and_zero_at) {
#pragma unroll
        for (int run = 0; run < Tile<T>::RUNS; run++) {
            const uint2 codes = runs[run].codes(from.bits);
            float weights[READ_RUN];
#pragma unroll
            for (int i = 0; i < READ_RUN; i++) {
                const float2 group = scale_and_zero_at(run * READ_RUN + i);
                weights[i] = __fmul_rn(group.x, float_code_at(codes, i) - group.y);
            }
#pragma unroll
            for (int i = 0; i < READ_RUN; i += PER_PIECE<T>) {
                rows[tile.lane][(tile.start_of(run) + i) / PER_PIECE<T>] =
                    narrow_piece<T>(weights + i);
            }
        }
    };
    if (one_group) {
        const float2 shared = scale_and_zero(own_group);
        decode([&](int) { return shared; });
    } else {
        decode([&](int i) { return scale_and_zero(__shfl_sync(ALL_LANES, own_group, i)); });
    }
    tile.write(rows, weight);
}

Columns columns_of(const qc_call *call) {
    return {input_data<uint32_t>(call, "qweight"), call->n, call->k, call->bits,
            static_cast<unsigned>(ceil_div(call->n, TILE_N))};
}

template <typename T> Launch tiles_of(const Columns &columns) {
    return {columns.tiles_n * static_cast<unsigned>(ceil_div(columns.k, Tile<T>::K)), THREADS};
}

qc_status unpack(const qc_call *call, qc_error *error) {
    const qc_tensor *zeros = qc_output(call, "zeros");
    const int64_t count = zeros->shape[0] * zeros->shape[1];
    TRY(launch(unpack_zeros, each_of(count), call->stream, error,
               input_data<uint32_t>(call, "qzeros"), ZeroRule(call),
               static_cast<int32_t *>(zeros->data), count));
    const Columns columns = columns_of(call);
    return launch(unpack_tiles, tiles_of<uint8_t>(columns), call->stream, error, columns,
                  output_data<uint8_t>(call, "q"));
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    const Columns columns = columns_of(call);
    const Scaling scaling = {input_data(call, "scales"), input_data<uint32_t>(call, "qzeros"),
                             input_data<int32_t>(call, "g_idx"), IndexDivisor(call->group_size),
                             ZeroRule(call)};
    return with_float_type(qc_input(call, "scales")->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(dequantize_tiles<T>, tiles_of<T>(columns), call->stream, error, columns,
                      scaling, output_data<T>(call, "weight"));
    });
}

} // namespace

void add_gptq_readers(KernelTable &table) {
    table.add("gptq", "unpack", unpack, ONLY_PATH("tiles"));
    table.add("gptq", "dequantize", dequantize, ONLY_PATH("tiles")).supports =
        [](const qc_call *call) { return call->n <= UINT32_MAX; };
}
