#include "kernels/blas/exllama.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/blas/panels.h"
#include "kernels/host/rows.h"

#include <inttypes.h>

enum {
    /* So many columns of `temp_dq` fill a cache line, which then has only one writer. */
    TASK_COLUMNS = CACHE_LINE / sizeof(uint16_t)
};

typedef struct reconstruct_job {
    const host_layer *layer;
    const int32_t *x_map; /* NULL, or the input that each row of `temp_dq` gets */
} reconstruct_job;

bool exllama_is_fused(const qc_call *call) {
    int64_t threshold = qc_parameter(call, "matmul_recons_thd")->integer;
    return threshold == 0 || call->m < threshold;
}

static qc_status reconstruct_columns(const host_task *task) {
    const qc_call *call = task->call;
    const reconstruct_job *job = task->job;
    const int32_t *x_map = job->x_map;
    uint16_t *temp_dq = qc_input(call, "temp_dq")->data;
    float *columns = task->values + task->count * call->k;
    host_layer_read_rows(job->layer, task->first, task->count, task->values, task->bytes);
    task->use->transpose_words(
        &(transposition){task->values, columns, task->count, call->k, call->k, task->count});
    for (int64_t i = 0; i < call->k; i++) {
        task->use->narrow(QC_F16, columns + (x_map ? x_map[i] : i) * task->count,
                          temp_dq + i * call->n + task->first, task->count);
    }
    return QC_OK;
}

static host_loop reconstruct_loop(const qc_call *call, const host_layer *layer) {
    return (host_loop){reconstruct_columns, call->n, TASK_COLUMNS,
                       2 * min_i64(call->n, TASK_COLUMNS) * call->k,
                       host_layer_scratch_bytes(layer)};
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
static sort_space lay_out_workspace(const qc_call *call, const host_layer *layer,
                                    const fused_product *fused, host_arena *arena) {
    int64_t product_bytes = exllama_is_fused(call)
                                ? (int64_t)fused->workspace_bytes(call, layer)
                                : max_i64((int64_t)host_loop_bytes(reconstruct_loop(call, layer)),
                                          (int64_t)panels_bytes(call, 0));
    host_take(arena, product_bytes, 1);
    sort_space space;
    space.x_map = host_take(arena, call->k, sizeof *space.x_map);
    space.ends = host_take(arena, layer->groups.count, sizeof *space.ends);
    return space;
}

size_t exllama_bytes(const qc_call *call, const fused_product *fused) {
    host_layer layer;
    host_arena arena = {0};
    if (host_layer_of(call, &layer, NULL) == QC_OK) {
        lay_out_workspace(call, &layer, fused, &arena);
    }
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
    return gather_f16_x(call, x_map, x->data, error);
}

qc_status exllama_run(const qc_call *call, const fused_product *fused, qc_error *error) {
    host_layer layer;
    TRY(host_layer_of(call, &layer, error));
    if (!exllama_is_fused(call) || fused->needs_open_layer) {
        host_layer_open(&layer);
    }
    bool remaps = exllama_is_fused(call) && qc_parameter(call, "matmul_fused_remap")->integer;
    qc_tensor x = *qc_input(call, "x");
    const int32_t *x_map = NULL;
    if (!remaps && !groups_are_sequential(&layer.groups)) {
        sort_space space =
            lay_out_workspace(call, &layer, fused, &(host_arena){call->workspace, 0});
        sort_inputs_by_group(&layer.groups, space.x_map, space.ends);
        x_map = space.x_map;
        TRY(gather_x(call, x_map, &x, error));
    }
    if (exllama_is_fused(call)) {
        return fused->run(call, &layer, &x, x_map, error);
    }
    reconstruct_job job = {&layer, x_map};
    TRY(host_loop_run(reconstruct_loop(call, &layer), call, &job, call->workspace, error));
    panel_product product = {.read_panel = read_panel,
                             .x = &x,
                             .k_major = true,
                             .bias_rounding = layer.packed.layout.step_dtype};
    return panels_run(call, &product, error);
}

static size_t workspace_bytes(const qc_call *call) {
    return exllama_bytes(call, &blas_fused_product);
}

static qc_status run(const qc_call *call, qc_error *error) {
    return exllama_run(call, &blas_fused_product, error);
}

static const char *path(const qc_call *call) {
    return exllama_is_fused(call) ? panels_path(call) : "reconstruct";
}

const host_op blas_exllama_ops[] = {
    {"gptq", "exllama", .supports = panels_support, .workspace_bytes = workspace_bytes, .run = run,
     .path = path},
    {0},
};
