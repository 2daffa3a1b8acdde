// `gemm_experts`: one fused product works through tiles of rows, each with its expert's weights.
// The host never sees the routing, so a captured call can be replayed with another.
#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/groupwise/dense.cuh"
#include "kernels/cuda/groupwise/product.cuh"
#include "kernels/cuda/groupwise/routing.cuh"

#include <algorithm>

namespace {

constexpr int GATHER_THREADS = 256;

// Copies the rows that the tiles name into the order of their experts' positions, with zeros up to
// `pitch`. Sizes count Elements.
template <typename Element>
__global__ void gather_tiles(const __grid_constant__ Routing routing, const int32_t *input_at,
                             int64_t order_step, Rows x, Element *to, int64_t pitch) {
    follow_previous_kernel();
    const int height = routing.tile_rows;
    for (int64_t index = blockIdx.x; index < routing.tile_count * height; index += gridDim.x) {
        const RowTile tile = routing.tiles[index / height];
        if (index % height >= tile.count) {
            continue;
        }
        const int64_t row = tile.first + index % height;
        const int64_t token = routing.slots.ids ? routing.slots.token_of_row[row] : row;
        const Element *from = static_cast<const Element *>(x.data) + token * x.pitch;
        for (int64_t position = threadIdx.x; position < pitch; position += blockDim.x) {
            const int64_t input =
                input_at ? input_at[tile.expert * order_step + position] : position;
            to[row * pitch + position] = input >= 0 && input < x.width ? from[input] : Element{};
        }
    }
}

// Adds up each token's slots, in their own order.
__global__ void combine_slots(Slots slots, const float *weights, const float *sums,
                              const float *bias, int64_t bias_pitch, int64_t m, IndexDivisor by_n,
                              void *y, qc_dtype dtype) {
    follow_previous_kernel();
    const int64_t n = by_n.value;
    FOR_EACH(index, m * n) {
        const int64_t token = by_n.quotient(index), column = index - token * n;
        float total = 0;
        for (int64_t i = 0; i < slots.per_token; i++) {
            const int64_t slot = token * slots.per_token + i, row = slots.row_of_slot[slot];
            if (row != NO_ROW) {
                const float output =
                    sums[row * n + column] + bias[slots.ids[slot] * bias_pitch + column];
                total = fmaf(weights[slot], output, total);
            }
        }
        store_float(y, dtype, index, total);
    }
}

struct ExpertsPlan {
    Path path;
    Routing routing;
    Batch batch;
    bool gathers; // into the batch's x
    size_t workspace_bytes;
};

// Real routings are uneven. This is a number of rows that few experts exceed, if the tokens choose
// at random: the mean and two standard deviations. A masked call may be full or nearly empty, so it
// gets a height that is fair for both.
int64_t likely_most_rows(const qc_call *call, int64_t rows) {
    constexpr int64_t most_masked_rows = 64;
    if (const int64_t capacity = row_layout_of(call).capacity) {
        return min(capacity, most_masked_rows);
    }
    const double mean = static_cast<double>(rows) / call->experts;
    return std::clamp(static_cast<int64_t>(ceil(mean + 2 * sqrt(mean))), int64_t{1},
                      max(call->m, int64_t{1}));
}

Path path_of(const qc_call *call) {
    const Layer &layer = prepared_of(call).layer;
    if (!layer.tiled) {
        return Path::GENERAL;
    }
    const int64_t rows = call->m * slots_per_row(call);
    // The wgmma kernel is faster once its shortest tile is more than a quarter full.
    const int most_gemv_rows = wgmma_height(layer, 1) / 4;
    return has_wgmma(layer, rows) && likely_most_rows(call, rows) > most_gemv_rows ? Path::WGMMA
                                                                                   : Path::GEMV;
}

// The GEMV's kernels for half their most rows are faster, if few experts have more than that.
int choose_tile_rows(const qc_call *call, Path path, int64_t rows) {
    const Layer &layer = prepared_of(call).layer;
    if (path == Path::WGMMA) {
        return wgmma_height(layer, likely_most_rows(call, rows));
    }
    int height = GENERAL_ROWS;
    if (layer.tiled && layer.dtype == QC_F32) {
        height = F32_GEMV_ROWS;
    } else if (layer.tiled) {
        const int half = MMA_GEMV_ROWS / 2;
        height = rows > call->experts * half ? MMA_GEMV_ROWS : half;
    }
    return static_cast<int>(std::clamp(call->m, int64_t{1}, int64_t{height}));
}

Routing plan_routing(const qc_call *call, Path path, Workspace *workspace) {
    Routing routing = {call->experts, call->m, row_layout_of(call),
                       input_data<int32_t>(call, "expert_counts")};
    if (routing_of(call) == ROUTING_TOP_K) {
        Slots &slots = routing.slots;
        slots.ids = input_data<int32_t>(call, "expert_ids");
        slots.per_token = qc_input(call, "expert_ids")->shape[1];
        slots.least_id = qc_parameter(call, "unrouted_slots")->integer ? NO_EXPERT : 0;
        routing.rows *= slots.per_token;
        slots.row_of_slot = workspace->take<int64_t>(routing.rows);
        slots.token_of_row = workspace->take<int64_t>(routing.rows);
        slots.tallies = workspace->take<unsigned long long>(call->experts);
    }
    const int height = routing.tile_rows = choose_tile_rows(call, path, routing.rows);
    // Each expert leaves at most one tile part empty.
    routing.tile_count = min(routing.rows, (routing.rows + call->experts * (height - 1)) / height);
    routing.tiles = workspace->take<RowTile>(routing.tile_count);
    routing.refused = call->refused;
    return routing;
}

// Whether the product's blocks can find their tiles without a list.
bool suits_row_counts(const Routing &routing) {
    const int64_t alignment = routing.layout.alignment;
    return routing.experts <= RowCounts::MOST_EXPERTS && routing.rows > 0 &&
           max(routing.rows, alignment) <= RowCounts::MOST_ROWS &&
           (alignment & (alignment - 1)) == 0;
}

ExpertsPlan plan_experts(const qc_call *call) {
    const Layer &layer = prepared_of(call).layer;
    const bool is_top_k = routing_of(call) == ROUTING_TOP_K;
    Workspace workspace(call->workspace);
    const Path path = path_of(call);
    const Routing routing = plan_routing(call, path, &workspace);
    Rows x = rows_of_x(call);
    const bool gathers = is_top_k || layer.input_at || !has_aligned_rows(layer, x);
    if (gathers) {
        const int64_t pitch = gathered_pitch(layer);
        x = {workspace.take<uint8_t>(routing.rows * pitch * element_bytes(layer.dtype)),
             routing.rows, layer.length, pitch};
    }
    void *y = is_top_k ? workspace.take<float>(routing.rows * layer.n) : output_data(call, "y");
    Batch batch = {x, y, is_top_k, routing.tile_rows, routing.tile_count, routing.tiles};
    if (layer.tiled && !gathers && suits_row_counts(routing)) {
        batch.row_tiles = nullptr;
        batch.counts = {routing.counts, static_cast<int>(routing.experts),
                        static_cast<int>(routing.layout.alignment),
                        static_cast<int>(routing.layout.capacity), routing.refused};
    }
    const int64_t mean_rows = ceil_div(routing.rows, call->experts);
    batch.usual_rows = static_cast<int>(min(mean_rows, int64_t{routing.tile_rows}));
    batch.usual_tiles = min(routing.rows, call->experts) * ceil_div(mean_rows, routing.tile_rows);
    return {path, routing, batch, gathers, workspace.used};
}

template <typename Element>
qc_status gather_tiles_as(const qc_call *call, const ExpertsPlan &plan, qc_error *error) {
    const Layer &layer = prepared_of(call).layer;
    const int64_t values = sizeof(Element) / element_bytes(layer.dtype);
    const Rows x = rows_of_x(call), &to = plan.batch.x;
    const int64_t blocks = plan.routing.tile_count * plan.routing.tile_rows;
    const Launch shape = {static_cast<unsigned>(min(blocks, int64_t{INT32_MAX})), GATHER_THREADS};
    return launch(gather_tiles<Element>, shape.overlapping(), call->stream, error, plan.routing,
                  layer.input_at, layer.order_step,
                  {x.data, x.count, x.width / values, x.pitch / values},
                  static_cast<Element *>(const_cast<void *>(to.data)), to.pitch / values);
}

qc_status gather(const qc_call *call, const ExpertsPlan &plan, qc_error *error) {
    const Layer &layer = prepared_of(call).layer;
    if (!layer.input_at && has_aligned_rows(layer, rows_of_x(call))) {
        return gather_tiles_as<uint4>(call, plan, error);
    }
    return layer.dtype == QC_F32 ? gather_tiles_as<uint32_t>(call, plan, error)
                                 : gather_tiles_as<uint16_t>(call, plan, error);
}

qc_status run_experts(const qc_call *call, qc_error *error) {
    TRY(check_prepared_dtype(call, error));
    const PreparedLayer &prepared = prepared_of(call);
    const Layer &layer = prepared.layer;
    const ExpertsPlan plan = plan_experts(call);
    const Slots &slots = plan.routing.slots;
    if (call->m == 0 && !plan.routing.counts) {
        return QC_OK;
    }
    const unsigned threads = slots.ids ? ROUTING_THREADS : WARP;
    if (!plan.batch.counts.of_expert) {
        TRY(launch(route_rows, Launch{1, threads}.overlapping(), call->stream, error,
                   plan.routing));
    }
    if (call->m == 0) {
        return QC_OK;
    }
    if (plan.gathers) {
        TRY(gather(call, plan, error));
    }
    TRY(multiply_fused(prepared, plan.path, plan.batch, call->stream, error));
    if (!slots.ids) {
        return QC_OK;
    }
    return launch(combine_slots, each_of(call->m * call->n).overlapping(), call->stream, error,
                  slots, input_data<float>(call, "expert_weights"),
                  static_cast<const float *>(plan.batch.y), layer.bias, layer.padded_columns(),
                  call->m, IndexDivisor(call->n), output_data(call, "y"), call->dtype);
}

} // namespace

void add_expert_products(KernelTable &table) {
    const auto path = [](const qc_call *call) {
        return path_name(prepared_of(call).layer, path_of(call));
    };
    add_derived_product<ProductState<Gaps::ALLOWED>, run_experts>(
        table, EXPERTS_OP, path,
        [](const qc_call *call) { return plan_experts(call).workspace_bytes; });
}
