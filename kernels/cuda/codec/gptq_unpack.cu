// Readers of GPTQ's layout: unpack and dequantize. A block turns a tile in shared memory: its
// lanes run along n to read words, scales and zeros, and along k to write the rows.
#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/codec/gptq_zeros.cuh"
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/module.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, TILE_N = WARP;
// More groups in shared memory would leave room for too few blocks.
constexpr int MOST_STAGED_GROUPS = 128, GROUPS_PER_TILE = 8;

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
    const int64_t first_k = int64_t{blockIdx.x / from.tiles_n} * K;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t first_n = int64_t{blockIdx.x % from.tiles_n} * TILE_N;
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

    // Lane i gets the group of the warp's input i.
    template <typename T> __device__ int group_in(const Tile<T> &tile) const {
        const int64_t input =
            min(tile.first_k + tile.start_of(0) + tile.lane % (tile.K / WARPS), tile.from.k - 1);
        return g_idx ? g_idx[input] : by_group.quotient(input);
    }

    template <typename T>
    __device__ float2 scale_and_zero(const Tile<T> &tile, uint32_t group) const {
        const uint32_t n = tile.from.n, zero_words = tile.from.n * rule.bits >> 5;
        const int32_t zero = rule.read(qzeros + uint64_t{group} * zero_words, tile.column);
        return {widen(static_cast<const T *>(scales)[uint64_t{group} * n + tile.column]),
                static_cast<float>(zero)};
    }
};

// `of_group` gives the scale and the zero of the lane's column.
template <typename T, typename OfGroup>
__device__ void decode_tile(const Tile<T> &tile, const RunWords (&runs)[Tile<T>::RUNS],
                            int own_group, OfGroup of_group, typename Tile<T>::Rows &rows) {
    const auto decode = [&](auto of_input) {
#pragma unroll
        for (int run = 0; run < Tile<T>::RUNS; run++) {
            const uint2 codes = runs[run].codes(tile.from.bits);
            float weights[READ_RUN];
#pragma unroll
            for (int i = 0; i < READ_RUN; i++) {
                const float2 group = of_input(run * READ_RUN + i);
                weights[i] = __fmul_rn(group.x, float_code_at(codes, i) - group.y);
            }
#pragma unroll
            for (int i = 0; i < READ_RUN; i += PER_PIECE<T>) {
                rows[tile.lane][(tile.start_of(run) + i) / PER_PIECE<T>] =
                    narrow_piece<T>(weights + i);
            }
        }
    };
    if (__all_sync(ALL_LANES, own_group == __shfl_sync(ALL_LANES, own_group, 0))) {
        const float2 shared = of_group(own_group);
        decode([&](int) { return shared; });
    } else {
        decode([&](int i) { return of_group(__shfl_sync(ALL_LANES, own_group, i)); });
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    dequantize_tiles(Columns from, Scaling scaling, T *weight) {
    __shared__ typename Tile<T>::Rows rows;
    const Tile<T> tile{from};
    RunWords runs[Tile<T>::RUNS];
    tile.fetch(runs);
    decode_tile(
        tile, runs, scaling.group_in(tile),
        [&](int group) { return scaling.scale_and_zero(tile, group); }, rows);
    tile.write(rows, weight);
}

// Under act-order neighbouring inputs differ in their groups. So a block decodes the scales and
// zeros of all groups once, and then takes `span` tiles along k.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    dequantize_strips(Columns from, Scaling scaling, int groups, int span, T *weight) {
    __shared__ typename Tile<T>::Rows rows;
    extern __shared__ float2 staged[][TILE_N];
    const Tile<T> first{from, int64_t{blockIdx.x / from.tiles_n} * span * Tile<T>::K};
    RunWords runs[Tile<T>::RUNS];
    first.fetch(runs);
    int own_group = scaling.group_in(first);
#pragma unroll 8
    for (int group = first.warp; group < groups; group += WARPS) {
        staged[group][first.lane] = scaling.scale_and_zero(first, group);
    }
    const int64_t end = min(first.first_k + span * Tile<T>::K, from.k);
#pragma unroll 1
    for (int64_t first_k = first.first_k; first_k < end; first_k += Tile<T>::K) {
        const Tile<T> tile{from, first_k}, next{from, first_k + Tile<T>::K};
        __syncthreads();
        decode_tile(
            tile, runs, own_group, [&](int group) { return staged[group][tile.lane]; }, rows);
        if (next.first_k < end) {
            next.fetch(runs);
            own_group = scaling.group_in(next);
        }
        tile.write(rows, weight);
    }
}

Columns columns_of(const qc_call *call) {
    return {input_data<uint32_t>(call, "qweight"), call->n, call->k, call->bits,
            static_cast<unsigned>(ceil_div(call->n, TILE_N))};
}

template <typename T> Launch tiles_of(const Columns &columns, int span = 1) {
    return {columns.tiles_n * static_cast<unsigned>(ceil_div(columns.k, span * Tile<T>::K)),
            THREADS};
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
    const int64_t groups = qc_input(call, "scales")->shape[0];
    return with_float_type(qc_input(call, "scales")->dtype, [&](auto type) {
        using T = decltype(type);
        T *weight = output_data<T>(call, "weight");
        if (!scaling.g_idx || groups == 0 || groups > MOST_STAGED_GROUPS) {
            return launch(dequantize_tiles<T>, tiles_of<T>(columns), call->stream, error, columns,
                          scaling, weight);
        }
        const int span = ceil_div(int(groups), GROUPS_PER_TILE);
        Launch shape = tiles_of<T>(columns, span);
        shape.shared_bytes = groups * TILE_N * sizeof(float2);
        return launch(dequantize_strips<T>, shape, call->stream, error, columns, scaling,
                      int(groups), span, weight);
    });
}

} // namespace

void add_gptq_readers(KernelTable &table) {
    table.add("gptq", "unpack", unpack, ONLY_PATH("tiles"));
    table.add("gptq", "dequantize", dequantize, ONLY_PATH("tiles")).supports =
        [](const qc_call *call) { return call->n <= UINT32_MAX; };
}
