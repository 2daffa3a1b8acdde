/* OrbitQuant's products. */
#include "kernels/host/orbit.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/blas/panels.h"
#include "kernels/host/w4a4.h"

enum {
    EXACT_DEPTH = 1024 /* so many products of two int8 add up to at most 2^24, exactly in f32 */
};

static size_t workspace_bytes(const qc_call *call) {
    return panels_bytes(call, call->k);
}

static void read_packed_panel(const host_task *task, float *panel) {
    for (int64_t i = 0; i < task->count; i++) {
        decode_weight_row(task, task->call->dtype, task->first + i, panel + i * task->call->k);
    }
}

static qc_status gemm_packed(const qc_call *call, qc_error *error) {
    panel_product product = {.read_panel = read_packed_panel,
                             .x = qc_input(call, "x"),
                             .scratch_bytes = call->k,
                             .bias_rounding = call->dtype};
    return panels_run(call, &product, error);
}

typedef struct code_tables {
    float activations[NIBBLE_VALUES], weights[NIBBLE_VALUES];
} code_tables;

static const code_tables *tables_of(const host_task *task) {
    return ((const panel_product *)task->job)->source;
}

static qc_status read_activations(const host_task *task, int64_t row, float *values,
                                  float *token_norm) {
    TRY(w4a4_read_codes(task, row, token_norm));
    task->use->look_up(task->bytes, tables_of(task)->activations, NIBBLE_BITS, values,
                       task->call->k);
    return QC_OK;
}

static void read_native_panel(const host_task *task, float *panel) {
    const qc_call *call = task->call;
    const uint8_t *native = qc_input(call, "w_native")->data;
    int64_t count = task->count;
    for (int64_t pair = 0; pair < call->k / 2; pair++) {
        const uint8_t *bytes = native + pair * call->n + task->first;
        uint8_t codes[2 * OUTPUT_COLUMNS];
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            codes[i] = bytes[i] % NIBBLE_VALUES;
            codes[count + i] = bytes[i] / NIBBLE_VALUES;
        }
        task->use->look_up(codes, tables_of(task)->weights, NIBBLE_BITS, panel + 2 * pair * count,
                           2 * count);
    }
}

static qc_status run_w4a4(const qc_call *call, const char *a_table, const char *w_table,
                          void (*finish)(const host_task *, const panel_block *), qc_error *error) {
    code_tables tables;
    for (int code = 0; code < NIBBLE_VALUES; code++) {
        tables.activations[code] = (float)tensor_value(qc_input(call, a_table), code);
        tables.weights[code] = (float)tensor_value(qc_input(call, w_table), code);
    }
    panel_product product = {read_activations, read_native_panel, finish, .source = &tables,
                             .k_major = true};
    return panels_run(call, &product, error);
}

/* The norms are multiplied in f64, where they cannot overflow before the result does. */
static void finish_lut(const host_task *task, const panel_block *block) {
    const float *row_scale = (const float *)qc_input(task->call, "row_scale")->data + task->first;
    output_columns columns;
    output_columns_init(&columns, task->call, QC_F32, task->first, task->count);
    panel_multiply(task, block, 0, task->call->k);
    for (int64_t row = 0; row < block->rows; row++) {
        float *sums = block->sums + row * task->count;
#pragma omp simd
        for (int64_t i = 0; i < task->count; i++) {
            sums[i] = (float)((double)block->token_norms[row] * row_scale[i] * sums[i]);
        }
        output_columns_store(&columns, block->first_row + row, sums);
    }
}

static qc_status gemm_lut(const qc_call *call, qc_error *error) {
    return run_w4a4(call, "a_centroids", "w_centroids", finish_lut, error);
}

static void finish_int8(const host_task *task, const panel_block *block) {
    int64_t size = block->rows * task->count;
    uint32_t *totals = (uint32_t *)(block->sums + size);
    memset(totals, 0, (size_t)size * sizeof *totals);
    for (int64_t first = 0; first < task->call->k; first += EXACT_DEPTH) {
        panel_multiply(task, block, first, min_i64(task->call->k - first, EXACT_DEPTH));
#pragma omp simd
        for (int64_t i = 0; i < size; i++) {
            totals[i] += (uint32_t)(int32_t)block->sums[i];
        }
    }
    int8_epilogue epilogue;
    int8_epilogue_init(&epilogue, task->call, task->first, task->count);
    for (int64_t row = 0; row < block->rows; row++) {
        int8_epilogue_store(&epilogue, block->first_row + row, block->token_norms[row],
                            (const int32_t *)totals + row * task->count);
    }
}

static qc_status gemm_int8(const qc_call *call, qc_error *error) {
    return run_w4a4(call, "a_table", "w_table", finish_int8, error);
}

const host_op blas_orbit_ops[] = {
    PANEL_OP("orbit", "gemm_packed", workspace_bytes, gemm_packed),
    PANEL_OP("orbit", "gemm_lut", workspace_bytes, gemm_lut),
    PANEL_OP("orbit", "gemm_int8", workspace_bytes, gemm_int8),
    PANEL_OP("orbit", "linear_int8", workspace_bytes, gemm_int8),
    {0},
};
