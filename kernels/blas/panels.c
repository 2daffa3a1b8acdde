#include "kernels/blas/panels.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/threads.h"
#include "kernels/host/groupwise.h"
#include "kernels/host/rows.h"

#include <cblas.h>
#include <limits.h>

enum {
    LEAST_BLOCK_ROWS = 16,
    MOST_BLOCK_ROWS = 1024,
    BLOCK_VALUES = 1 << 22,
    PANEL_VALUES = 1 << 20,
    PANEL_COLUMNS_PER_ROW = 4, /* of x */
    LEAST_PANELS_PER_THREAD = 4
};

bool panels_support(const qc_call *call) {
    return call->k <= INT_MAX;
}

const char *panels_path(const qc_call *call) {
    return host_primitives_of(call)->name_with_blas;
}

/* Every block decodes the whole layer again, so blocks are tall. */
static int64_t block_rows(const qc_call *call) {
    int64_t most = min_i64(max_i64(BLOCK_VALUES / call->k, LEAST_BLOCK_ROWS), MOST_BLOCK_ROWS);
    return call->m ? ceil_div(call->m, ceil_div(call->m, most)) : 1;
}

/* With few rows a panel is narrow and stays in the cache. With many it is wide, because OpenBLAS
 * repacks x for each one; but all threads' panels together stay well below the layer's size. */
static int64_t panel_columns(const qc_call *call) {
    int64_t columns = min_i64(PANEL_COLUMNS_PER_ROW * call->m, OUTPUT_COLUMNS);
    int64_t share = call->n / (LEAST_PANELS_PER_THREAD * host_thread_limit());
    columns = min_i64(columns, PANEL_VALUES / call->k);
    columns = min_i64(columns, max_i64(share, 2 * BATCH_ROWS));
    return max_i64(columns / BATCH_ROWS, 1) * BATCH_ROWS;
}

/* The product comes first, so that its functions can take this for their job. */
typedef struct block_job {
    panel_product product;
    float *x, *token_norms;
    int64_t first_row, rows;
} block_job;

static qc_status widen_rows(const host_task *task) {
    const block_job *job = task->job;
    for (int64_t i = task->first; i < task->first + task->count; i++) {
        float *values = job->x + i * task->call->k;
        if (job->product.read_x) {
            TRY(job->product.read_x(task, job->first_row + i, values, &job->token_norms[i]));
        } else {
            read_row(task->use, job->product.x, job->first_row + i, values);
        }
    }
    return QC_OK;
}

void panel_multiply(const host_task *task, const panel_block *block, int64_t first, int64_t depth) {
    int k = (int)task->call->k;
    int columns = (int)task->count;
    const float *x = block->x + first;
    const float *panel = block->panel + first * (block->k_major ? columns : 1);
    if (block->rows > 1) {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, block->k_major ? CblasNoTrans : CblasTrans,
                    (int)block->rows, columns, (int)depth, 1, x, k, panel,
                    block->k_major ? columns : k, 0, block->sums, columns);
        return;
    }
    /* Some versions of sgemv keep a NaN that was in the output, even when beta is 0. */
    memset(block->sums, 0, (size_t)columns * sizeof(float));
    cblas_sgemv(block->k_major ? CblasColMajor : CblasRowMajor, CblasNoTrans, columns, (int)depth,
                1, panel, block->k_major ? columns : k, x, 1, 1, block->sums, 1);
}

static void finish_with_bias(const host_task *task, const panel_block *block) {
    const panel_product *product = task->job;
    output_columns columns;
    output_columns_init(&columns, task->call, product->bias_rounding, task->first, task->count);
    panel_multiply(task, block, 0, task->call->k);
    for (int64_t i = 0; i < block->rows; i++) {
        output_columns_store(&columns, block->first_row + i, block->sums + i * task->count);
    }
}

static qc_status multiply_panel(const host_task *task) {
    const block_job *job = task->job;
    float *panel = task->values + task->call->k;
    job->product.read_panel(task, panel);
    panel_block block = {.x = job->x,
                         .token_norms = job->token_norms,
                         .first_row = job->first_row,
                         .rows = job->rows,
                         .panel = panel,
                         .k_major = job->product.k_major,
                         .sums = panel + task->count * task->call->k};
    (job->product.finish ? job->product.finish : finish_with_bias)(task, &block);
    return QC_OK;
}

static host_loop panel_loop(const qc_call *call, int64_t scratch_bytes) {
    int64_t columns = min_i64(panel_columns(call), call->n);
    return (host_loop){multiply_panel, call->n, panel_columns(call),
                       call->k + columns * (call->k + 2 * block_rows(call)), scratch_bytes};
}

/* Returns the scratch of the two loops, which take turns with it. */
static void *lay_out_workspace(const qc_call *call, block_job *job, host_arena *arena) {
    int64_t rows = block_rows(call);
    job->x = host_take(arena, rows * call->k, sizeof(float));
    job->token_norms = host_take(arena, rows, sizeof(float));
    size_t row_bytes = host_loop_bytes(host_row_loop(widen_rows, rows, call->k));
    size_t panel_bytes = host_loop_bytes(panel_loop(call, job->product.scratch_bytes));
    return host_take(arena, max_i64((int64_t)row_bytes, (int64_t)panel_bytes), 1);
}

size_t panels_bytes(const qc_call *call, int64_t scratch_bytes) {
    host_arena arena = {0};
    lay_out_workspace(call, &(block_job){.product.scratch_bytes = scratch_bytes}, &arena);
    return arena.used;
}

static qc_status run_blocks(const qc_call *call, block_job *job, qc_error *error) {
    void *scratch = lay_out_workspace(call, job, &(host_arena){call->workspace, 0});
    for (; job->first_row < call->m; job->first_row += job->rows) {
        job->rows = min_i64(block_rows(call), call->m - job->first_row);
        TRY(host_loop_run(host_row_loop(widen_rows, job->rows, call->k), call, job, scratch,
                          error));
        TRY(host_loop_run(panel_loop(call, job->product.scratch_bytes), call, job, scratch, error));
    }
    return QC_OK;
}

qc_status panels_run(const qc_call *call, const panel_product *product, qc_error *error) {
    blas_serial_begin();
    qc_status status = run_blocks(call, &(block_job){.product = *product}, error);
    blas_serial_end();
    return status;
}
