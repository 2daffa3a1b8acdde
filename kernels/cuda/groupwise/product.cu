// The products of every groupwise format: which path a call takes, and what workspace it needs.
#include "kernels/cuda/groupwise/product.cuh"

#include "kernels/cuda/groupwise/dense.cuh"

namespace {

constexpr int64_t ROW_ALIGNMENT = 16, COLUMN_MULTIPLE = 8;
constexpr size_t PART_ALIGNMENT = 256;
constexpr int64_t MOST_EXPANDED_BYTES = 128 << 20;
constexpr int64_t MOST_WGMMA_ROWS = 1 << 30;
// Above these, decoding once for cuBLAS is faster than decoding for every few rows.
constexpr int64_t MOST_MMA_ROWS = 64, MOST_SCALAR_ROWS = 32, MOST_ODD_WIDTH_ROWS = 256;

// Each strip of the GEMV fetches x for itself, so the more strips a multiprocessor has, the sooner
// the wgmma kernel's 16-row tile is faster. Past the last of these limits it always is.
struct GemvLimit {
    int strips, rows;
};
constexpr GemvLimit GEMV_LIMITS[] = {{2, 8}, {4, 4}};

// The workspace holds cuBLAS's part, then gathered x, then expanded weights.
struct Plan {
    bool gathers;
    int64_t pitch;   // of gathered x
    int64_t columns; // expanded at a time
    size_t x_start, weight_start, workspace_bytes;
};

int most_gemv_rows(const Layer &layer, const Gpu &gpu) {
    const bool has_short_tile = layer.tiles.bits == NIBBLE && layer.tiles.one_segment();
    const int64_t strips = ceil_div(layer.n, STRIP * gpu.multiprocessors);
    for (const GemvLimit &limit : GEMV_LIMITS) {
        if (strips <= limit.strips || !has_short_tile) {
            return limit.rows;
        }
    }
    return 0;
}

bool is_faster_expanded(const Layer &layer, Path fused, int64_t m) {
    if (fused == Path::WGMMA) {
        return layer.tiles.bits != NIBBLE && m > MOST_ODD_WIDTH_ROWS;
    }
    const bool on_tensor_cores = layer.tiled && layer.dtype != QC_F32;
    return m > (on_tensor_cores ? MOST_MMA_ROWS : MOST_SCALAR_ROWS);
}

Route fastest_route(const qc_call *call) {
    const Layer &layer = prepared_of(call).layer;
    const Path fused = fused_path(layer, call->m);
    return {is_faster_expanded(layer, fused, call->m) ? Path::EXPAND : fused};
}

Plan plan_product(const qc_call *call, const Route &route) {
    const Layer &layer = prepared_of(call).layer;
    const int64_t size = element_bytes(layer.dtype);
    const bool aligned = (rows_of_x(call).pitch | call->k) * size % ROW_ALIGNMENT == 0;
    Plan plan = {};
    plan.gathers = layer.input_at || (!aligned && route.path != Path::GENERAL);
    plan.pitch = round_up(layer.length, ROW_ALIGNMENT / size);
    size_t weight_bytes = 0;
    if (route.path == Path::EXPAND) {
        plan.columns = layer.n;
        if (!route.given_weights) {
            const int64_t panels = MOST_EXPANDED_BYTES / (layer.length * size * PANEL);
            plan.columns = min(layer.n, max(panels, int64_t{1}) * PANEL);
            weight_bytes = layer.length * round_up(plan.columns, COLUMN_MULTIPLE) * size;
        }
        plan.x_start = round_up(dense_workspace_bytes(call->m, plan.columns), PART_ALIGNMENT);
    }
    const size_t x_bytes = plan.gathers && !route.given_x ? call->m * plan.pitch * size : 0;
    plan.weight_start = plan.x_start + round_up(x_bytes, PART_ALIGNMENT);
    plan.workspace_bytes = plan.weight_start + weight_bytes;
    return plan;
}

qc_status multiply_expanded(const qc_call *call, const Plan &plan, const Rows &x, void *weights,
                            qc_error *error) {
    const PreparedLayer &prepared = prepared_of(call);
    const Layer &layer = prepared.layer;
    for (int64_t first = 0; first < layer.n; first += plan.columns) {
        const int64_t count = min(plan.columns, layer.n - first);
        const int64_t offset = first * element_bytes(layer.dtype);
        void *y = output_data<uint8_t>(call, "y") + offset;
        const void *bias = layer.narrow_bias ? layer.narrow_bias + offset : nullptr;
        const int64_t pitch = round_up(count, COLUMN_MULTIPLE);
        if (layer.tiled) {
            TRY(expand_tiles(layer, first, pitch, weights, call->stream, error));
        } else {
            TRY(expand_source(layer, prepared.source, first, pitch, weights, call->stream, error));
        }
        TRY(multiply_dense(
            {layer.dtype, x, weights, pitch, true, count, 1.0f / layer.boost, bias, y, layer.n},
            call->workspace, call->stream, error));
    }
    return layer.has_bias && !layer.narrow_bias ? add_bias(layer.bias, QC_F32, false, call, error)
                                                : QC_OK;
}

qc_status multiply_fused(const qc_call *call, Path path, const Rows &x, qc_error *error) {
    const PreparedLayer &prepared = prepared_of(call);
    void *y = output_data(call, "y");
    if (path == Path::GEMV) {
        return multiply_gemv(prepared.layer, x, y, call->stream, error);
    }
    if (path == Path::WGMMA) {
        return multiply_wgmma(prepared.layer, x, y, call->stream, error);
    }
    return multiply_general(prepared.layer, prepared.source, x, y, call->stream, error);
}

qc_status run_product(const qc_call *call, qc_error *error) {
    return multiply(call, fastest_route(call), {}, error);
}

} // namespace

Path fused_path(const Layer &layer, int64_t m) {
    if (!layer.tiled) {
        return Path::GENERAL;
    }
    const Gpu gpu = current_gpu();
    const bool has_wgmma = gpu.hopper && layer.dtype != QC_F32 &&
                           is_common_width(layer.tiles.bits) && m <= MOST_WGMMA_ROWS;
    return has_wgmma && m > most_gemv_rows(layer, gpu) ? Path::WGMMA : Path::GEMV;
}

const char *path_name(const qc_call *call, Path path) {
    switch (path) {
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

size_t workspace_bytes(const qc_call *call, const Route &route) {
    return plan_product(call, route).workspace_bytes;
}

qc_status multiply(const qc_call *call, const Route &route, const Scratch &scratch,
                   qc_error *error) {
    const Layer &layer = prepared_of(call).layer;
    if (call->dtype != layer.dtype) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the layer was prepared for x of another type; prepare it again");
    }
    if (call->m == 0) {
        return QC_OK;
    }
    const Plan plan = plan_product(call, route);
    uint8_t *workspace = static_cast<uint8_t *>(call->workspace);
    Rows x = rows_of_x(call);
    if (plan.gathers) {
        void *gathered = route.given_x ? scratch.x : workspace + plan.x_start;
        TRY(gather_inputs(layer, x, gathered, plan.pitch, call->stream, error));
        x = {gathered, call->m, layer.length, plan.pitch};
    }
    if (route.path != Path::EXPAND) {
        return multiply_fused(call, route.path, x, error);
    }
    void *weights = route.given_weights ? scratch.weights : workspace + plan.weight_start;
    return multiply_expanded(call, plan, x, weights, error);
}

void add_groupwise_products(KernelTable &table) {
    for (size_t i = 0; const weight_format *format = format_at(i); i++) {
        for (const format_product &product : format->products) {
            // A product with scratch inputs has rules of its own, and so needs a row of its own.
            if (product.op && !product.declare_scratch) {
                add_product<Gaps::ALLOWED, fastest_route, run_product>(table, format->name,
                                                                       product.op);
            }
        }
    }
}
