/* The dense product. In f32 it is OpenBLAS alone, since it is the baseline of `bench`. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "base/threads.h"
#include "kernels/blas/panels.h"
#include "kernels/host/rows.h"

#include <cblas.h>
#include <limits.h>

enum {
    /* A thread's share of y is a multiple of a cache line wide. */
    LINE_COLUMNS = CACHE_LINE / sizeof(float)
};

static bool is_plain(const qc_call *call) {
    return call->dtype == QC_F32 && call->m <= INT_MAX && call->n <= INT_MAX &&
           tensor_row_stride(qc_input(call, "x")) <= INT_MAX;
}

static qc_status multiply_columns(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *x = qc_input(call, "x");
    const qc_tensor *bias = qc_input(call, "bias");
    const float *weight = (const float *)qc_input(call, "weight")->data + task->first * call->k;
    float *y = (float *)qc_output(call, "y")->data + task->first;
    int columns = (int)task->count;
    int k = (int)call->k;
    bool has_bias = tensor_present(bias);
    for (int64_t row = 0; has_bias && row < call->m; row++) {
        task->use->widen(bias->dtype, float_address(bias->data, bias->dtype, task->first),
                         y + row * call->n, columns);
    }
    if (call->m > 1) {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)call->m, columns, k, 1, x->data,
                    (int)tensor_row_stride(x), weight, k, has_bias, y, (int)call->n);
        return QC_OK;
    }
    if (!has_bias) {
        memset(y, 0, (size_t)columns * sizeof *y);
    }
    cblas_sgemv(CblasRowMajor, CblasNoTrans, columns, k, 1, weight, k, x->data, 1, 1, y, 1);
    return QC_OK;
}

/* Each thread makes one call, for its share of the columns. */
static qc_status run_plain(const qc_call *call, qc_error *error) {
    int64_t share = ceil_div(call->n, host_threads(call));
    int64_t grain = max_i64(round_up(share, LINE_COLUMNS),
                            host_grain(call->n, call->m * call->k, LINE_COLUMNS));
    host_loop loop = {multiply_columns, call->m ? call->n : 0, .grain = grain};
    blas_serial_begin();
    qc_status status = host_loop_run(loop, call, NULL, NULL, error);
    blas_serial_end();
    return status;
}

static void read_panel(const host_task *task, float *panel) {
    for (int64_t i = 0; i < task->count; i++) {
        read_row(task->use, qc_input(task->call, "weight"), task->first + i,
                 panel + i * task->call->k);
    }
}

static size_t workspace_bytes(const qc_call *call) {
    return is_plain(call) ? 0 : panels_bytes(call, 0);
}

static qc_status run(const qc_call *call, qc_error *error) {
    if (is_plain(call)) {
        return run_plain(call, error);
    }
    panel_product product = {
        .read_panel = read_panel, .x = qc_input(call, "x"), .bias_rounding = QC_F32};
    return panels_run(call, &product, error);
}

static const char *path(const qc_call *call) {
    if (!is_plain(call)) {
        return panels_path(call);
    }
    return call->m == 1 ? "sgemv" : "sgemm";
}

const host_op blas_dense_ops[] = {
    {"dense", "gemm", .supports = panels_support, .workspace_bytes = workspace_bytes, .run = run,
     .path = path},
    {0},
};
