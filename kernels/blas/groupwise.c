#include "kernels/blas/groupwise.h"

#include "base/status.h"
#include "kernels/blas/panels.h"
#include "kernels/host/products.h"
#include "kernels/host/rows.h"

typedef struct panel_source {
    const host_layer *layer;
    const int32_t *x_map; /* NULL, or the order in which x has its inputs */
} panel_source;

static void read_panel(const host_task *task, float *panel) {
    const panel_source *source = ((const panel_product *)task->job)->source;
    int64_t k = task->call->k;
    host_layer_read_rows(source->layer, task->first, task->count, panel, task->bytes);
    for (int64_t row = 0; source->x_map && row < task->count; row++) {
        gather_values(panel + row * k, source->x_map, task->values, k);
        memcpy(panel + row * k, task->values, (size_t)k * sizeof *panel);
    }
}

static size_t multiply_bytes(const qc_call *call, const host_layer *layer) {
    return panels_bytes(call, host_layer_scratch_bytes(layer));
}

static qc_status multiply(const qc_call *call, const host_layer *layer, const qc_tensor *x,
                          const int32_t *x_map, qc_error *error) {
    panel_source source = {layer, x_map};
    panel_product product = {.read_panel = read_panel,
                             .x = x,
                             .source = &source,
                             .scratch_bytes = host_layer_scratch_bytes(layer),
                             .bias_rounding = layer->packed.layout.step_dtype};
    return panels_run(call, &product, error);
}

const fused_product blas_fused_product = {multiply_bytes, multiply, .needs_open_layer = true};

static bool supports(const qc_call *call) {
    host_layer layer;
    return panels_support(call) && host_layer_of(call, &layer, NULL) == QC_OK;
}

static size_t workspace_bytes(const qc_call *call) {
    host_layer layer;
    return host_layer_of(call, &layer, NULL) == QC_OK ? multiply_bytes(call, &layer) : 0;
}

static qc_status run(const qc_call *call, qc_error *error) {
    host_layer layer;
    TRY(host_layer_of(call, &layer, error));
    host_layer_open(&layer);
    return multiply(call, &layer, qc_input(call, "x"), NULL, error);
}

qc_status blas_add_groupwise_products(host_table *table, qc_error *error) {
    static const host_op product = {
        .supports = supports, .workspace_bytes = workspace_bytes, .run = run, .path = panels_path};
    for (size_t i = 0; format_at(i); i++) {
        TRY(host_add_products(table, format_at(i), &product, false, error));
    }
    return QC_OK;
}
