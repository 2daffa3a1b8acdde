/* `gemm_quantized`: some rows of x at a time are dequantized to f32, and then multiplied. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "kernels/host/derived.h"

typedef struct part_job {
    quantized_x x;
    int64_t first_row;
    float *values;
} part_job;

static qc_status dequantize_rows(const host_task *task) {
    const part_job *job = task->job;
    for (int64_t i = task->first; i < task->first + task->count; i++) {
        quantized_x_read_row(&job->x, job->first_row + i, job->values + i * task->call->k);
    }
    return QC_OK;
}

/* The ordinary product of the rows from `first_row` on. It has no data yet. */
static qc_call part_of(const qc_call *call, int64_t first_row) {
    qc_call part = *call;
    part.m = min_i64(call->m - first_row, PART_ROWS);
    qc_set_input(&part, "x", matrix_view(NULL, QC_F32, part.m, call->k));
    part.outputs[0].tensor.shape[0] = part.m;
    return part;
}

/* The product's own workspace comes first, where it looks for it. */
static float *lay_out_workspace(const qc_call *call, host_arena *arena) {
    qc_call first = part_of(call, 0);
    qc_call last = part_of(call, max_i64(call->m - 1, 0) / PART_ROWS * PART_ROWS);
    size_t (*bytes_of)(const qc_call *) = ordinary_product(call)->workspace_bytes;
    host_take(arena, max_i64((int64_t)bytes_of(&first), (int64_t)bytes_of(&last)), 1);
    return host_take(arena, first.m * call->k, sizeof(float));
}

static size_t workspace_bytes(const qc_call *call) {
    host_arena arena = {0};
    lay_out_workspace(call, &arena);
    return arena.used;
}

static qc_status run(const qc_call *call, qc_error *error) {
    part_job job = {.values = lay_out_workspace(call, &(host_arena){call->workspace, 0})};
    TRY(quantized_x_of(call, &job.x, error));
    for (; job.first_row < call->m; job.first_row += PART_ROWS) {
        qc_call part = part_of(call, job.first_row);
        qc_tensor *y = &part.outputs[0].tensor;
        y->data = float_address(y->data, y->dtype, job.first_row * call->n);
        qc_set_input(&part, "x", matrix_view(job.values, QC_F32, part.m, call->k));
        host_loop loop = {dequantize_rows, part.m, host_grain(part.m, call->k, 1)};
        TRY(host_loop_run(loop, call, &job, NULL, error));
        TRY(ordinary_product(call)->run(&part, error));
    }
    return QC_OK;
}

host_op host_quantized_product(const host_op *ordinary) {
    host_op op = *ordinary;
    op.op = "gemm_quantized";
    op.ordinary = ordinary;
    op.workspace_bytes = workspace_bytes;
    op.run = run;
    return op;
}
