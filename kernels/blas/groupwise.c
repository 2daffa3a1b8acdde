/* The products of sym4, GPTQ and DASH-Q. Panels hold the very weights that `dequantize` gives. */
#include "kernels/host/grouped.h"

#include "kernels/blas/panels.h"
#include "kernels/blas/products.h"
#include "kernels/host/rows.h"

static void read_panel(const host_task *task, float *panel) {
    const int32_t *x_map = ((const panel_product *)task->job)->source;
    int64_t k = task->call->k;
    grouped_layer layer = grouped_layer_of(task->call);
    grouped_read_rows(&layer, task->first, task->count, panel, task->bytes);
    for (int64_t row = 0; x_map && row < task->count; row++) {
        gather_values(panel + row * k, x_map, task->values, k);
        memcpy(panel + row * k, task->values, (size_t)k * sizeof *panel);
    }
}

static size_t workspace_bytes(const qc_call *call) {
    grouped_layer layer = grouped_layer_of(call);
    return panels_bytes(call, grouped_scratch_bytes(&layer));
}

static qc_status multiply(const qc_call *call, const qc_tensor *x, const int32_t *x_map,
                          qc_error *error) {
    grouped_layer layer = grouped_layer_of(call);
    panel_product product = {.read_panel = read_panel,
                             .x = x,
                             .source = x_map,
                             .scratch_bytes = grouped_scratch_bytes(&layer),
                             .rounds_bias = layer.rounds_bias};
    return panels_run(call, &product, error);
}

const grouped_product blas_grouped_product = {workspace_bytes, multiply};

static qc_status run(const qc_call *call, qc_error *error) {
    return multiply(call, qc_input(call, "x"), NULL, error);
}

const host_op blas_grouped_ops[] = {
    PANEL_OP("sym4", "gemm", workspace_bytes, run),
    PANEL_OP("sym4", "linear", workspace_bytes, run),
    PANEL_OP("gptq", "gemm", workspace_bytes, run),
    PANEL_OP("dashq", "gemm", workspace_bytes, run),
    {0},
};
