// The products of every groupwise format: which path a call takes, and what workspace it needs.
#include "kernels/cuda/groupwise/product.cuh"

#include "kernels/cuda/groupwise/dense.cuh"

namespace {

constexpr int64_t ROW_ALIGNMENT = 16, COLUMN_MULTIPLE = 8;
constexpr size_t PART_ALIGNMENT = 256;
constexpr int64_t MOST_EXPANDED_BYTES = 128 << 20;
// Above these, decoding once for cuBLAS is faster than decoding for every few rows.
constexpr int64_t MOST_MMA_ROWS = 64, MOST_SCALAR_ROWS = 32, MOST_SLOWLY_DECODED_TILES = 4;

// The workspace holds cuBLAS's part, then gathered x, then expanded weights.
struct Plan {
    bool gathers;
    int64_t pitch;   // of gathered x
    int64_t columns; // expanded at a time
    size_t x_start, weight_start, workspace_bytes;
};

// Each strip of the GEMV fetches x for itself, so above eight rows it is faster only on a small
// layer, or if the wgmma kernel has no short tile for a coded layer.
int most_gemv_rows(const Layer &layer, const Gpu &gpu) {
    constexpr int most_blocks = 32;
    const bool is_small =
        ceil_div(layer.n, STRIP) <= gpu.multiprocessors && layer.tiles.blocks <= most_blocks;
    const bool has_short_tile = wgmma_height(layer, 1) <= MMA_GEMV_ROWS;
    const bool is_faster = has_short_tile ? is_small : layer.tiles.coded;
    return is_faster ? MMA_GEMV_ROWS : OCTET;
}

bool is_faster_expanded(const Layer &layer, Path fused, int64_t m) {
    if (!layer.may_round_weights) {
        return false;
    }
    if (fused == Path::WGMMA) {
        const Tiles &tiles = layer.tiles;
        const bool decodes_quickly = tiles.coded ? tiles.fp4_boost != 0 : tiles.bits == NIBBLE;
        return !decodes_quickly && m > MOST_SLOWLY_DECODED_TILES * wgmma_height(layer, m);
    }
    const bool on_tensor_cores = layer.tiled && layer.dtype != QC_F32;
    return m > (on_tensor_cores ? MOST_MMA_ROWS : MOST_SCALAR_ROWS);
}

Plan plan_product(const Product &product) {
    const Layer &layer = product.prepared.layer;
    const Rows &x = product.batch.x;
    const Route &route = product.route;
    const int64_t size = element_bytes(layer.dtype);
    Plan plan = {};
    plan.gathers = layer.input_at || (!has_aligned_rows(layer, x) && route.path != Path::GENERAL);
    plan.pitch = gathered_pitch(layer);
    size_t weight_bytes = 0;
    if (route.path == Path::EXPAND) {
        plan.columns = layer.n;
        if (!route.given_weights) {
            const int64_t panels = MOST_EXPANDED_BYTES / (layer.length * size * PANEL);
            plan.columns = min(layer.n, max(panels, int64_t{1}) * PANEL);
            weight_bytes = layer.length * round_up(plan.columns, COLUMN_MULTIPLE) * size;
        }
        plan.x_start = round_up(dense_workspace_bytes(x.count, plan.columns), PART_ALIGNMENT);
    }
    const size_t x_bytes = plan.gathers && !route.given_x ? x.count * plan.pitch * size : 0;
    plan.weight_start = plan.x_start + round_up(x_bytes, PART_ALIGNMENT);
    plan.workspace_bytes = plan.weight_start + weight_bytes;
    return plan;
}

qc_status multiply_expanded(const Product &product, const Plan &plan, const Rows &x, void *weights,
                            void *stream, qc_error *error) {
    const Layer &layer = product.prepared.layer;
    const Batch &batch = product.batch;
    const int size = element_bytes(layer.dtype), y_size = batch.wants_sums ? sizeof(float) : size;
    const bool has_bias = layer.has_bias && !batch.wants_sums;
    for (int64_t first = 0; first < layer.n; first += plan.columns) {
        const int64_t count = min(plan.columns, layer.n - first);
        void *y = static_cast<uint8_t *>(batch.y) + first * y_size;
        const void *bias =
            has_bias && layer.narrow_bias ? layer.narrow_bias + first * size : nullptr;
        const int64_t pitch = round_up(count, COLUMN_MULTIPLE);
        if (layer.tiled) {
            TRY(expand_tiles(layer, first, pitch, weights, stream, error));
        } else {
            TRY(expand_source(layer, product.prepared.source, first, pitch, weights, stream,
                              error));
        }
        TRY(multiply_dense({layer.dtype, x, weights, pitch, true, count, 1.0f / layer.boost, bias,
                            y, layer.n, batch.wants_sums},
                           product.workspace, stream, error));
    }
    const Outputs y = {batch.y, layer.dtype, x.count, layer.n};
    return has_bias && !layer.narrow_bias ? add_bias(layer.bias, QC_F32, false, y, stream, error)
                                          : QC_OK;
}

Product product_of(const qc_call *call) {
    const PreparedLayer &prepared = prepared_of(call);
    const Batch batch = batch_of(call);
    return {prepared, batch, fastest_route(prepared.layer, batch), call->workspace};
}

qc_status run_product(const qc_call *call, qc_error *error) {
    TRY(check_prepared_dtype(call, error));
    return multiply(product_of(call), {}, call->stream, error);
}

} // namespace

Batch batch_of(const qc_call *call) {
    return {rows_of_x(call), output_data(call, "y")};
}

bool has_wgmma(const Layer &layer, int64_t m) {
    const bool is_in_range = layer.may_round_weights || layer.tiles.fp4_boost;
    return layer.tiled && layer.dtype != QC_F32 && is_in_range && m <= MOST_WGMMA_ROWS &&
           current_gpu().hopper && wgmma_height(layer, 1) > 0;
}

Path fused_path(const Layer &layer, const Batch &batch) {
    if (!layer.tiled) {
        return Path::GENERAL;
    }
    const int64_t m = batch.x.count;
    return has_wgmma(layer, m) && m > most_gemv_rows(layer, current_gpu()) ? Path::WGMMA
                                                                           : Path::GEMV;
}

Route fastest_route(const Layer &layer, const Batch &batch) {
    const Path fused = fused_path(layer, batch);
    return {is_faster_expanded(layer, fused, batch.x.count) ? Path::EXPAND : fused};
}

const char *path_name(const Layer &layer, Path path) {
    switch (path) {
    case Path::GEMV:
        return layer.dtype == QC_F32 ? "gemv-f32" : "gemv-mma";
    case Path::WGMMA:
        return "wgmma";
    case Path::GENERAL:
        return "general";
    default:
        return "expand-cublas";
    }
}

bool has_aligned_rows(const Layer &layer, const Rows &x) {
    return (x.pitch | x.width) * element_bytes(layer.dtype) % ROW_ALIGNMENT == 0;
}

int64_t gathered_pitch(const Layer &layer) {
    return round_up(layer.length, ROW_ALIGNMENT / element_bytes(layer.dtype));
}

qc_status check_prepared_dtype(const qc_call *call, qc_error *error) {
    if (call->dtype != prepared_of(call).layer.dtype) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the layer was prepared for x of another type; prepare it again");
    }
    return QC_OK;
}

size_t workspace_bytes(const Product &product) {
    return plan_product(product).workspace_bytes;
}

qc_status multiply_fused(const PreparedLayer &prepared, Path path, const Batch &batch, void *stream,
                         qc_error *error) {
    if (path == Path::GEMV) {
        return multiply_gemv(prepared.layer, batch, stream, error);
    }
    if (path == Path::WGMMA) {
        return multiply_wgmma(prepared.layer, batch, stream, error);
    }
    return multiply_general(prepared.layer, prepared.source, batch, stream, error);
}

qc_status multiply(const Product &product, const Scratch &scratch, void *stream, qc_error *error) {
    const Layer &layer = product.prepared.layer;
    const Route &route = product.route;
    Batch batch = product.batch;
    if (batch.x.count == 0) {
        return QC_OK;
    }
    const Plan plan = plan_product(product);
    uint8_t *workspace = static_cast<uint8_t *>(product.workspace);
    if (plan.gathers) {
        void *gathered = route.given_x ? scratch.x : workspace + plan.x_start;
        TRY(gather_inputs(layer, batch.x, gathered, plan.pitch, stream, error));
        batch.x = {gathered, batch.x.count, layer.length, plan.pitch};
    }
    if (route.path != Path::EXPAND) {
        return multiply_fused(product.prepared, route.path, batch, stream, error);
    }
    void *weights = route.given_weights ? scratch.weights : workspace + plan.weight_start;
    return multiply_expanded(product, plan, batch.x, weights, stream, error);
}

void add_groupwise_products(KernelTable &table) {
    for (size_t i = 0; const weight_format *format = format_at(i); i++) {
        for (const format_product &product : format->products) {
            // A product with scratch inputs has rules of its own, and so needs a row of its own.
            if (product.op && !product.declare_scratch) {
                add_product<Gaps::ALLOWED, product_of, run_product>(table, format->name,
                                                                    product.op);
            }
        }
    }
}
