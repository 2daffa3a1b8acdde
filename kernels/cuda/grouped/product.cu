// The kernel rows of this folder: which path a call takes, and what workspace it needs.
#include "kernels/cuda/grouped/dense.cuh"

namespace {

constexpr int64_t ROW_ALIGNMENT = 16, COLUMN_MULTIPLE = 8;
constexpr size_t PART_ALIGNMENT = 256;
constexpr int64_t MOST_EXPANDED_BYTES = 128 << 20;
constexpr int64_t MOST_WGMMA_ROWS = 1 << 30;
// Above these, decoding once for cuBLAS is faster than decoding for every few rows.
constexpr int64_t MOST_MMA_ROWS = 64, MOST_SCALAR_ROWS = 32, MOST_ODD_WIDTH_ROWS = 256;

enum class Path {
    GEMV,
    WGMMA,
    GENERAL,
    EXPAND
};

// The workspace holds cuBLAS's part, then gathered x, then expanded weights.
struct Plan {
    Path path;
    bool gathers;
    int64_t pitch;   // of gathered x
    int64_t columns; // expanded at a time
    size_t x_start, weight_start, workspace_bytes;
};

bool is_exllama(const qc_call *call) {
    return strcmp(call->op, "exllama") == 0;
}

struct State {
    Layer layer = {};
    DeviceArrays arrays;

    qc_status fill(const qc_call *call, qc_error *error) {
        TRY(prepare_dense(error));
        // exllama's scratch tensors have no room for gaps.
        return build_layer(call, !is_exllama(call), &arrays, &layer, error);
    }
};

const Layer &layer_of(const qc_call *call) {
    return static_cast<const State *>(call->state)->layer;
}

Path fused_path(const Layer &layer, int64_t m) {
    if (!layer.tiled) {
        return Path::GENERAL;
    }
    const Tiles &tiles = layer.tiles;
    const Gpu &gpu = current_gpu();
    if (!gpu.hopper || layer.dtype == QC_F32 || !is_common_width(tiles.bits) ||
        m > MOST_WGMMA_ROWS) {
        return Path::GEMV;
    }
    // Each strip of the GEMV fetches x for itself, which a wide layer pays for many times over.
    const bool has_short_tile = tiles.bits == 4 && tiles.one_segment();
    const int64_t load = has_short_tile ? ceil_div(layer.n, STRIP * gpu.multiprocessors) : 1;
    const int most_gemv_rows = load <= 2 ? 8 : load <= 4 ? 4 : 0;
    return m <= most_gemv_rows ? Path::GEMV : Path::WGMMA;
}

Path choose_path(const qc_call *call) {
    const Layer &layer = layer_of(call);
    const Path fused = fused_path(layer, call->m);
    if (layer.length == 0) {
        return fused;
    }
    if (is_exllama(call)) {
        const int64_t threshold = qc_parameter(call, "matmul_recons_thd")->integer;
        return threshold == 0 || call->m < threshold ? fused : Path::EXPAND;
    }
    if (fused == Path::WGMMA) {
        return layer.tiles.bits == 4 || call->m <= MOST_ODD_WIDTH_ROWS ? fused : Path::EXPAND;
    }
    const bool on_tensor_cores = layer.tiled && layer.dtype != QC_F32;
    return call->m <= (on_tensor_cores ? MOST_MMA_ROWS : MOST_SCALAR_ROWS) ? fused : Path::EXPAND;
}

bool uses_temp_state(const qc_call *call, Path path) {
    return is_exllama(call) && layer_of(call).input_at &&
           (path == Path::EXPAND || !qc_parameter(call, "matmul_fused_remap")->integer);
}

Plan plan_product(const qc_call *call) {
    const Layer &layer = layer_of(call);
    const int64_t size = element_bytes(layer.dtype);
    Plan plan = {choose_path(call)};
    const bool aligned = (rows_of_x(call).pitch | call->k) * size % ROW_ALIGNMENT == 0;
    plan.gathers = layer.input_at || (!aligned && plan.path != Path::GENERAL);
    plan.pitch = round_up(layer.length, ROW_ALIGNMENT / size);
    size_t weight_bytes = 0;
    if (plan.path == Path::EXPAND) {
        const int64_t panels = MOST_EXPANDED_BYTES / (layer.length * size * PANEL);
        plan.columns = is_exllama(call) ? layer.n : min(layer.n, max(panels, int64_t{1}) * PANEL);
        plan.x_start = round_up(dense_workspace_bytes(call->m, plan.columns), PART_ALIGNMENT);
        weight_bytes =
            is_exllama(call) ? 0 : layer.length * round_up(plan.columns, COLUMN_MULTIPLE) * size;
    }
    const bool own_x = plan.gathers && !uses_temp_state(call, plan.path);
    plan.weight_start =
        plan.x_start + (own_x ? round_up(call->m * plan.pitch * size, PART_ALIGNMENT) : 0);
    plan.workspace_bytes = plan.weight_start + weight_bytes;
    return plan;
}

// Replaces `*memory` with one of exllama's scratch tensors.
qc_status use_scratch(const qc_call *call, const char *name, int64_t needed, void **memory,
                      qc_error *error) {
    const qc_tensor *scratch = qc_input(call, name);
    const int64_t count = scratch->data ? element_count(scratch) : 0;
    if (count < needed) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "%s has %lld elements, but this call needs %lld; pass a larger one", name,
                       static_cast<long long>(count), static_cast<long long>(needed));
    }
    *memory = scratch->data;
    return QC_OK;
}

qc_status multiply_expanded(const qc_call *call, const Plan &plan, const Rows &x, void *weights,
                            qc_error *error) {
    const Layer &layer = layer_of(call);
    for (int64_t first = 0; first < layer.n; first += plan.columns) {
        const int64_t count = min(plan.columns, layer.n - first);
        const int64_t offset = first * element_bytes(layer.dtype);
        void *y = output_data<uint8_t>(call, "y") + offset;
        const void *bias = layer.narrow_bias ? layer.narrow_bias + offset : nullptr;
        const int64_t pitch = round_up(count, COLUMN_MULTIPLE);
        TRY(expand_weights(layer, first, pitch, weights, call->stream, error));
        TRY(multiply_dense(
            {layer.dtype, x, weights, pitch, true, count, 1.0f / layer.boost, bias, y, layer.n},
            call->workspace, call->stream, error));
    }
    return layer.has_bias && !layer.narrow_bias ? add_bias(layer.bias, QC_F32, false, call, error)
                                                : QC_OK;
}

qc_status multiply_fused(const qc_call *call, Path path, const Rows &x, qc_error *error) {
    const Layer &layer = layer_of(call);
    void *y = output_data(call, "y");
    if (path == Path::GEMV) {
        return multiply_gemv(layer, x, y, call->stream, error);
    }
    if (path == Path::WGMMA) {
        return multiply_wgmma(layer, x, y, call->stream, error);
    }
    return multiply_general(layer, x, y, call->stream, error);
}

qc_status run_product(const qc_call *call, qc_error *error) {
    const Layer &layer = layer_of(call);
    if (call->dtype != layer.dtype) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the layer was prepared for x of another type; prepare it again");
    }
    if (call->m == 0 || call->n == 0) {
        return QC_OK;
    }
    const Plan plan = plan_product(call);
    void *gathered = static_cast<uint8_t *>(call->workspace) + plan.x_start;
    void *weights = static_cast<uint8_t *>(call->workspace) + plan.weight_start;
    if (uses_temp_state(call, plan.path)) {
        TRY(use_scratch(call, "temp_state", call->m * call->k, &gathered, error));
    }
    if (is_exllama(call) && plan.path == Path::EXPAND) {
        TRY(use_scratch(call, "temp_dq", call->k * call->n, &weights, error));
    }
    Rows x = rows_of_x(call);
    if (plan.gathers) {
        TRY(gather_inputs(layer, x, gathered, plan.pitch, call->stream, error));
        x = {gathered, call->m, layer.length, plan.pitch};
    }
    return plan.path == Path::EXPAND ? multiply_expanded(call, plan, x, weights, error)
                                     : multiply_fused(call, plan.path, x, error);
}

const char *path_name(const qc_call *call) {
    switch (choose_path(call)) {
    case Path::GEMV:
        return call->dtype == QC_F32 ? "gemv-f32" : "gemv-mma";
    case Path::WGMMA:
        return "wgmma";
    case Path::GENERAL:
        return "general";
    default:
        return "expand-cublas";
    }
}

void add_product(KernelTable &table, const char *format, const char *op) {
    qc_kernel &row = add_prepared<State, run_product>(table, format, op, path_name);
    row.contract.owns_weights = true;
    row.contract.strided = true;
    row.workspace_bytes = [](const qc_call *call) { return plan_product(call).workspace_bytes; };
}

} // namespace

void add_grouped_kernels(KernelTable &table) {
    add_product(table, "sym4", "gemm");
    add_product(table, "sym4", "linear");
    add_product(table, "gptq", "gemm");
    add_product(table, "gptq", "exllama");
    add_product(table, "dashq", "gemm");
    add_dense_kernel(table);
}
