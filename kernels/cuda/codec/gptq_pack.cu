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

// A warp lists the inputs of one group. One of the wrong size is refused, and still leaves only
// valid indices for the kernels that follow.
__global__ void list_inputs(const int32_t *g_idx, int64_t k, int64_t group_size, int32_t *x_map,
                            int32_t *refused) {
    FOR_EACH(thread, ceil_div(k, group_size) * WARP) {
        const int64_t group = thread / WARP, start = group * group_size;
        const int64_t size = min(group_size, k - start);
        const int lane = thread % WARP;
        int64_t found = 0;
        for (int64_t input = lane; input - lane < k; input += WARP) {
            const bool member = input < k && g_idx[input] == group;
            const unsigned members = __ballot_sync(ALL_LANES, member);
            const int64_t place = found + __popc(members & ((1u << lane) - 1));
            if (member && place < size) {
                x_map[start + place] = static_cast<int32_t>(input);
            }
            found += __popc(members);
        }
        for (int64_t place = found + lane; place < size; place += WARP) {
            x_map[start + place] = 0;
        }
        if (found != size) {
            refuse(refused);
        }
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
    TRY(launch(list_inputs, each_of(call->k ? ceil_div(call->k, group_size) * WARP : 0),
               call->stream, error, input_data<int32_t>(call, "g_idx"), call->k, group_size, x_map,
               call->refused));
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
