// Writers of GPTQ's layout: pack and make_sequential.
#include "kernels/cuda/codec/gptq_zeros.cuh"
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/module.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TILE_N = WARP, TILE_K = WARP * WRITE_RUN;

// Lanes run along k to read the codes, and along n to write the words.
__global__ void __launch_bounds__(THREADS)
    pack_tiles(const uint8_t *q, int64_t n, int64_t k, int bits, unsigned tiles_n,
               uint32_t *qweight, int32_t *refused) {
    __shared__ uint32_t words[TILE_N][TILE_K / 4 + 1];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t first_n = int64_t{blockIdx.x % tiles_n} * TILE_N;
    const int64_t first_k = int64_t{blockIdx.x / tiles_n} * TILE_K;
    uint4 runs[TILE_N / WARPS];
#pragma unroll
    for (int i = 0; i < TILE_N / WARPS; i++) {
        const int64_t row = min(first_n + i * WARPS + warp, n - 1);
        runs[i] = load_bytes(q + row * k, first_k + lane * WRITE_RUN, k);
    }
#pragma unroll
    for (int i = 0; i < TILE_N / WARPS; i++) {
        if (!codes_fit(runs[i], bits)) {
            refuse(refused);
        }
        store_halves(reinterpret_cast<uint16_t *>(words[i * WARPS + warp]) + lane * bits, runs[i],
                     bits);
    }
    __syncthreads();
    const int count = first_n + lane < n ? int(min(k - first_k, int64_t{TILE_K})) * bits / 32 : 0;
    uint32_t *column = qweight + first_k * bits / 32 * n + first_n + lane;
    for (int i = warp; i < count; i += WARPS) {
        column[i * n] = words[lane][i];
    }
}

// Word number `word` of the stream whose fields `field_at` gives.
template <typename FieldAt>
__device__ uint32_t stream_word(int64_t word, int bits, FieldAt field_at) {
    const int64_t first = word * 32 / bits;
    uint32_t fields = 0;
    for (int i = 0, shift = int(first * bits - word * 32); shift < 32; i++, shift += bits) {
        const uint32_t field = field_at(first + i);
        fields |= shift < 0 ? field >> -shift : field << shift;
    }
    return fields;
}

// Rows end on words, so all of qzeros is one stream.
__global__ void pack_zeros(const int32_t *zeros, ZeroRule rule, uint32_t *qzeros, int64_t words,
                           int32_t *refused) {
    FOR_EACH(word, words) {
        const auto field_at = [&](int64_t i) {
            if (!rule.can_write(zeros[i])) {
                refuse(refused);
            }
            return rule.field_of(zeros[i]);
        };
        qzeros[word] = stream_word(word, rule.bits, field_at) - rule.word_step;
    }
}

// Each warp reads all of g_idx, so their number is bounded as far as their counters allow.
constexpr int64_t USUAL_LISTERS = 512, MOST_COUNTERS = 8192;

// A warp lists the inputs of `span` neighbouring groups. One of the wrong size is refused, and
// still leaves only valid indices for the kernels that follow.
__global__ void list_inputs(const int32_t *g_idx, int64_t k, int64_t group_size, int span,
                            int32_t *x_map, int32_t *refused) {
    extern __shared__ uint32_t found[];
    const int64_t first_group = int64_t{blockIdx.x} * span, start = first_group * group_size;
    const int64_t end = min(start + span * group_size, k);
    const int lane = threadIdx.x;
    for (int i = lane; i < span; i += WARP) {
        found[i] = 0;
    }
    for (int64_t place = start + lane; place < end; place += WARP) {
        x_map[place] = 0;
    }
    __syncwarp();
    int64_t listed = 0;
    for (int64_t input = lane; input - lane < k; input += WARP) {
        const int64_t own = input < k ? g_idx[input] - first_group : -1;
        const bool member = own >= 0 && own < span;
        const unsigned members = __ballot_sync(ALL_LANES, member);
        if (member) {
            const unsigned alike = __match_any_sync(members, int(own));
            const int64_t rank = int64_t{found[own]} + __popc(alike & ((1u << lane) - 1));
            const int64_t place = start + own * group_size + rank;
            __syncwarp(members);
            if (alike >> lane == 1) {
                found[own] += __popc(alike);
            }
            if (rank < group_size && place < end) {
                x_map[place] = static_cast<int32_t>(input);
            } else {
                refuse(refused);
            }
        }
        listed += __popc(members);
        __syncwarp();
    }
    if (listed != end - start) {
        refuse(refused);
    }
}

__global__ void gather_codes(const uint32_t *from, const int32_t *x_map, int64_t n, int bits,
                             uint32_t *to, int64_t words) {
    FOR_EACH(index, words) {
        const uint32_t *column = from + index % n;
        to[index] = stream_word(index / n, bits, [&](int64_t i) {
            const int64_t position = int64_t{x_map[i]} * bits;
            const uint32_t *word = column + (position >> 5) * n;
            const int offset = position & 31;
            return __funnelshift_r(word[0], offset + bits > 32 ? word[n] : 0, offset) &
                   ((1u << bits) - 1);
        });
    }
}

__global__ void gather_columns(const uint16_t *from, const int32_t *x_map, int64_t k, uint16_t *to,
                               int64_t count) {
    FOR_EACH(index, count) {
        to[index] = from[index - index % k + x_map[index % k]];
    }
}

qc_status pack(const qc_call *call, qc_error *error) {
    const qc_tensor *qzeros = qc_output(call, "qzeros");
    const int64_t zero_words = qzeros->shape[0] * qzeros->shape[1];
    TRY(launch(pack_zeros, each_of(zero_words), call->stream, error,
               input_data<int32_t>(call, "zeros"), ZeroRule(call),
               static_cast<uint32_t *>(qzeros->data), zero_words, call->refused));
    const unsigned tiles_n = ceil_div(call->n, TILE_N), tiles_k = ceil_div(call->k, TILE_K);
    return launch(pack_tiles, {tiles_n * tiles_k, THREADS}, call->stream, error,
                  input_data<uint8_t>(call, "q"), call->n, call->k, call->bits, tiles_n,
                  output_data<uint32_t>(call, "qweight"), call->refused);
}

qc_status make_sequential(const qc_call *call, qc_error *error) {
    int32_t *x_map = output_data<int32_t>(call, "x_map");
    const int64_t words = call->k * call->bits / 32 * call->n, count = call->m * call->k;
    const int64_t group_size = call->group_size < call->k ? call->group_size : call->k;
    const int64_t groups = call->k ? ceil_div(call->k, group_size) : 0;
    const int span = int(min(groups / USUAL_LISTERS + 1, MOST_COUNTERS));
    TRY(launch(list_inputs, {unsigned(ceil_div(groups, span)), WARP, span * sizeof(uint32_t)},
               call->stream, error, input_data<int32_t>(call, "g_idx"), call->k, group_size, span,
               x_map, call->refused));
    TRY(launch(gather_codes, each_of(words), call->stream, error,
               input_data<uint32_t>(call, "qweight"), x_map, call->n, call->bits,
               output_data<uint32_t>(call, "qweight"), words));
    return launch(gather_columns, each_of(count), call->stream, error,
                  input_data<uint16_t>(call, "x"), x_map, call->k, output_data<uint16_t>(call, "x"),
                  count);
}

} // namespace

void add_gptq_writers(KernelTable &table) {
    table.add("gptq", "pack", pack, ONLY_PATH("tiles"));
    table.add("gptq", "make_sequential", make_sequential, ONLY_PATH("gather"));
}
