/* The exllama pair of paths, through the caller's scratch tensors. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/blas/panels.h"
#include "kernels/blas/products.h"
#include "kernels/host/gptq.h"
#include "kernels/host/grouped.h"

#include <inttypes.h>

bool exllama_is_fused(const qc_call *call) {
    int64_t threshold = qc_parameter(call, "matmul_recons_thd")->integer;
    return threshold == 0 || call->m < threshold;
}

static qc_status reconstruct_columns(const host_task *task) {
    const qc_call *call = task->call;
    const int32_t *x_map = task->job;
    uint16_t *temp_dq = qc_input(call, "temp_dq")->data;
    grouped_layer layer = gptq_host_layer(call);
    float *columns = task->values + task->count * call->k;
    grouped_read_rows(&layer, task->first, task->count, task->values, task->bytes);
    task->use->transpose_words(
        &(transposition){task->values, columns, task->count, call->k, call->k, task->count});
    for (int64_t i = 0; i < call->k; i++) {
        task->use->narrow(QC_F16, columns + (x_map ? x_map[i] : i) * task->count,
                          temp_dq + i * call->n + task->first, task->count);
    }
    return QC_OK;
}

static host_loop reconstruct_loop(const qc_call *call) {
    grouped_layer layer = gptq_host_layer(call);
    return (host_loop){reconstruct_columns, call->n, GPTQ_COLUMNS,
                       2 * min_i64(call->n, GPTQ_COLUMNS) * call->k, grouped_scratch_bytes(&layer)};
}

static void read_panel(const host_task *task, float *panel) {
    const uint16_t *temp_dq = qc_input(task->call, "temp_dq")->data;
    for (int64_t i = 0; i < task->call->k; i++) {
        task->use->widen(QC_F16, temp_dq + i * task->call->n + task->first, panel + i * task->count,
                         task->count);
    }
}

typedef struct sort_space {
    int32_t *x_map;
    int64_t *ends;
} sort_space;

/* The product's own workspace comes first, where it looks for it. */
static sort_space lay_out_workspace(const qc_call *call, const grouped_product *fused,
                                    host_arena *arena) {
    int64_t product_bytes = exllama_is_fused(call)
                                ? (int64_t)fused->workspace_bytes(call)
                                : max_i64((int64_t)host_loop_bytes(reconstruct_loop(call)),
                                          (int64_t)panels_bytes(call, 0));
    host_take(arena, product_bytes, 1);
    sort_space space;
    space.x_map = host_take(arena, call->k, sizeof *space.x_map);
    space.ends = host_take(arena, gptq_host_layer(call).groups, sizeof *space.ends);
    return space;
}

size_t exllama_bytes(const qc_call *call, const grouped_product *fused) {
    host_arena arena = {0};
    lay_out_workspace(call, fused, &arena);
    return arena.used;
}

static qc_status gather_x(const qc_call *call, const int32_t *x_map, qc_tensor *x,
                          qc_error *error) {
    const qc_tensor *temp_state = qc_input(call, "temp_state");
    int64_t room = tensor_present(temp_state) ? qc_tensor_count(temp_state) : 0;
    if (room < call->m * call->k) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "act-order needs %" PRId64 " x %" PRId64
                       " elements in the scratch tensor temp_state, which has %" PRId64,
                       call->m, call->k, room);
    }
    *x = matrix_view(temp_state->data, QC_F16, call->m, call->k);
    return gptq_gather_x(call, x_map, x->data, error);
}

qc_status exllama_run(const qc_call *call, const grouped_product *fused, qc_error *error) {
    grouped_layer layer = gptq_host_layer(call);
    bool remaps = exllama_is_fused(call) && qc_parameter(call, "matmul_fused_remap")->integer;
    qc_tensor x = *qc_input(call, "x");
    const int32_t *x_map = NULL;
    if (!remaps && !grouped_is_sequential(&layer)) {
        sort_space space = lay_out_workspace(call, fused, &(host_arena){call->workspace, 0});
        grouped_sort(&layer, space.x_map, space.ends);
        x_map = space.x_map;
        TRY(gather_x(call, x_map, &x, error));
    }
    if (exllama_is_fused(call)) {
        return fused->run(call, &x, x_map, error);
    }
    TRY(host_loop_run(reconstruct_loop(call), call, x_map, call->workspace, error));
    panel_product product = {.read_panel = read_panel, .x = &x, .k_major = true};
    return panels_run(call, &product, error);
}

static size_t workspace_bytes(const qc_call *call) {
    return exllama_bytes(call, &blas_grouped_product);
}

static qc_status run(const qc_call *call, qc_error *error) {
    return exllama_run(call, &blas_grouped_product, error);
}

static const char *path(const qc_call *call) {
    return exllama_is_fused(call) ? panels_path(call) : "reconstruct";
}

const host_op blas_exllama_ops[] = {
    {"gptq", "exllama", .supports = panels_support, .workspace_bytes = workspace_bytes, .run = run,
     .path = path},
    {0},
};
