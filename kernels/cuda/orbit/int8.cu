// The operations gemm_int8 and linear_int8.
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/int8.cuh"
#include "kernels/cuda/orbit/quantize.cuh"

namespace {

__global__ void tile_weights(const uint8_t *native, int64_t n, int64_t k,
                             const __grid_constant__ Quantizer quantizer, uint64_t renumbering,
                             uint32_t *tiles, int64_t words) {
    const int64_t steps = ceil_div(k, STEP_K);
    FOR_EACH(index, words) {
        const int64_t tile = index / (WEIGHT_TILE_BYTES / 4);
        const int word = index % 4, lane = index / 4 % WARP, half = index / (4 * WARP) % 2;
        const int group = index % (WEIGHT_TILE_BYTES / 4) / (GROUP_BYTES / 4);
        const int64_t output = tile / steps * TILE_OUTPUTS + group * GROUP_OUTPUTS + lane / 4;
        const int64_t input = tile % steps * STEP_K + 64 * half + 16 * word + 4 * (lane % 4);
        uint32_t codes = 0;
#pragma unroll 1
        for (int i = 0; i < 8; i++) {
            const int64_t source = quantizer.input_at(input + i % 4), column = output + i / 4 * 8;
            if (source < k && column < n) {
                const int code = native[source / 2 * n + column] >> source % 2 * 4 & 0xf;
                codes |= (renumbering >> 4 * code & 0xf) << 4 * i;
            }
        }
        tiles[index] = codes;
    }
}

// Adding -0 changes no value, not even a zero's sign, so it stands for an absent bias.
__global__ void pair_channels(const float *row_scale, const void *bias, qc_dtype bias_type,
                              int64_t n, float2 *channels) {
    FOR_EACH(i, round_up(n, TILE_OUTPUTS)) {
        channels[i] = {i < n ? row_scale[i] : 0.0f,
                       i < n && bias ? load_float(bias, bias_type, i) : -0.0f};
    }
}

__global__ void tile_activations(CodeStream codes, int64_t m, int64_t k, uint4 table,
                                 uint4 *tiles) {
    const int64_t pieces = round_up(k, STEP_K) / 16;
    let_next_kernel_start();
    FOR_EACH(index, m * pieces) {
        const int64_t token = index / pieces, piece = index % pieces;
        const auto eight_from = [&](int64_t input) {
            const RunWords run = codes.fetch(token * k + input);
            const uint2 entries =
                look_up(table, __funnelshift_r(run.first, run.second, run.offset));
            const int valid_bits = 8 * int(max(min(k - input, int64_t{8}), int64_t{0}));
            return uint2{entries.x & __funnelshift_lc(~0u, 0, valid_bits),
                         entries.y & __funnelshift_lc(~0u, 0, max(valid_bits - 32, 0))};
        };
        const uint2 low = eight_from(16 * piece), high = eight_from(16 * piece + 8);
        tiles[activation_piece(m, token, piece)] = {low.x, low.y, high.x, high.y};
    }
}

bool quantizes(const qc_call *call) {
    return qc_input(call, "perm")->dtype != QC_NONE;
}

struct Layer {
    DeviceArrays arrays;
    uint32_t *weights;
    float2 *channels;
    uint4 a_table;
    WeightTable w_table;
    float table_scale;
    Quantizer quantizer; // of linear_int8 only

    qc_status fill(const qc_call *call, qc_error *error) {
        const int64_t outputs = round_up(call->n, TILE_OUTPUTS);
        const int64_t words = outputs * round_up(call->k, STEP_K) / 8;
        const auto place = [&] {
            weights = arrays.take<uint32_t>(words);
            channels = arrays.take<float2>(outputs);
            if (quantizes(call)) {
                quantizer.place(call, arrays);
            }
        };
        TRY(arrays.allocate(call, place, error));
        if (quantizes(call)) {
            TRY(quantizer.fill(call, error));
        }
        int8_t levels[LEVELS];
        uint64_t renumbering = 0;
        TRY(copy_input(call, "w_table", levels, LEVELS, error));
        w_table = WeightTable::of(levels, &renumbering);
        TRY(launch(tile_weights, each_of(words), call->stream, error,
                   input_data<uint8_t>(call, "w_native"), call->n, call->k, quantizer, renumbering,
                   weights, words));
        TRY(launch(pair_channels, each_of(outputs), call->stream, error,
                   input_data<float>(call, "row_scale"), input_data(call, "bias"),
                   qc_input(call, "bias")->dtype, call->n, channels));
        return read_tables(call, error);
    }

    qc_status read_tables(const qc_call *call, qc_error *error) {
        double a_scale = 0, w_scale = 0;
        TRY(copy_input(call, "a_table", &a_table, LEVELS, error));
        TRY(copy_input(call, "a_scale", &a_scale, sizeof a_scale, error));
        TRY(copy_input(call, "w_scale", &w_scale, sizeof w_scale, error));
        table_scale = static_cast<float>(a_scale * w_scale);
        return QC_OK;
    }
};

// The workspace holds the activations' tiles; for linear_int8, their norms and scratch follow.
size_t tile_bytes(const qc_call *call) {
    return call->m * round_up(call->k, STEP_K);
}

size_t norm_bytes(const qc_call *call) {
    return round_up(call->m * sizeof(float), 16);
}

size_t workspace_bytes(const qc_call *call) {
    return tile_bytes(call) +
           (quantizes(call)
                ? norm_bytes(call) + quantizer_plan(call->m, call->k, call->dtype).workspace_bytes
                : 0);
}

qc_status multiply(const qc_call *call, const float *token_norms, qc_error *error) {
    const Layer &layer = *static_cast<const Layer *>(call->state);
    const Int8Product product = {reinterpret_cast<const uint8_t *>(layer.weights),
                                 layer.channels,
                                 layer.w_table,
                                 layer.table_scale,
                                 static_cast<int>(ceil_div(call->k, STEP_K)),
                                 call->m,
                                 call->n,
                                 static_cast<const uint8_t *>(call->workspace),
                                 token_norms,
                                 output_data(call, "y"),
                                 qc_output(call, "y")->dtype,
                                 output_data<int32_t>(call, "acc")};
    if (product.m == 0 || product.n == 0) {
        return QC_OK;
    }
    return (current_gpu().hopper ? int8_product_sm90 : int8_product_sm80)(product, call->stream,
                                                                          error);
}

qc_status gemm_int8(const qc_call *call, qc_error *error) {
    const Layer &layer = *static_cast<const Layer *>(call->state);
    TRY(launch(tile_activations, each_of(tile_bytes(call) / 16), call->stream, error,
               CodeStream(*qc_input(call, "a_packed"), 4), call->m, call->k, layer.a_table,
               static_cast<uint4 *>(call->workspace)));
    return multiply(call, input_data<float>(call, "token_norms"), error);
}

qc_status linear_int8(const qc_call *call, qc_error *error) {
    const Layer &layer = *static_cast<const Layer *>(call->state);
    char *norms = static_cast<char *>(call->workspace) + tile_bytes(call);
    QuantizerJob job(layer.quantizer, call, *qc_input(call, "x"));
    job.tiles = static_cast<uint4 *>(call->workspace);
    job.norms = norms;
    TRY(quantize_rows(job, norms + norm_bytes(call), call->stream, error));
    return multiply(call, reinterpret_cast<const float *>(norms), error);
}

template <decltype(qc_kernel::run) RUN> void add_product(KernelTable &table, const char *op) {
    qc_kernel &row = add_prepared<Layer, RUN>(table, "orbit", op, [](const qc_call *) {
        return current_gpu().hopper ? "int8-wgmma" : "int8-mma";
    });
    row.contract.owns_weights = true;
    row.workspace_bytes = workspace_bytes;
}

} // namespace

void add_orbit_int8_products(KernelTable &table) {
    add_product<gemm_int8>(table, "gemm_int8");
    add_product<linear_int8>(table, "linear_int8");
}
