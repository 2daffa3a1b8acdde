#include "kernels/x86/blocks.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

enum {
    STAGED_WORDS = 1 << 22,
    MOST_STAGED_ROWS = 1024,
    /* Each block decodes its weights anew, which fewer rows than this would not repay. */
    LEAST_BLOCK_ROWS = 96,
    /* Threads finish about half a block apart, and more if they share their cores. */
    BLOCKS_PER_THREAD = 8,
    /* Multiply-adds that cost about as much as one element of an exact operation. */
    WORK_PER_ELEMENT = 32
};

/* The product comes first, so that its functions can take this for their job. */
typedef struct staged_job {
    x86_product product;
    int64_t first_row, rows;
    int64_t capacity; /* in rows */
    int64_t block_rows, block_columns;
    uint32_t *x;
    uint32_t *notes;
} staged_job;

/* The size of the fewest, and most even, pieces of at most `most`. */
static int64_t even_piece(int64_t total, int64_t most) {
    return total ? ceil_div(total, ceil_div(total, most)) : 1;
}

/* Blocks are as large as they may be while every thread gets a few. */
static void choose_blocks(const qc_call *call, staged_job *job) {
    int64_t wanted = host_threads(call) > 1 ? BLOCKS_PER_THREAD * host_threads(call) : 1;
    int64_t across = ceil_div(call->n, OUTPUT_COLUMNS);
    int64_t most_down = max_i64(job->capacity / LEAST_BLOCK_ROWS, 1);
    int64_t down = max_i64(ceil_div(job->capacity, job->product.most_block_rows),
                           min_i64(ceil_div(wanted, across), most_down));
    int64_t width = job->product.tile_columns;
    int64_t tiles = ceil_div(call->n, width) / ceil_div(wanted, down);
    job->block_rows = ceil_div(job->capacity, down);
    job->block_columns = min_i64(max_i64(tiles, 1) * width, OUTPUT_COLUMNS);
}

static qc_status stage_rows(const host_task *task) {
    const staged_job *job = task->job;
    const x86_product *product = &job->product;
    float *words = task->values + 2 * round_up(task->call->k, STAGING_MULTIPLE);
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        TRY(product->stage(task, job->first_row + row, words,
                           job->notes + row * product->note_count));
        for (int64_t first = 0; first < product->row_words; first += SLICE) {
            memcpy(job->x + (first / SLICE * job->capacity + row) * SLICE_STRIDE, words + first,
                   (size_t)min_i64(product->row_words - first, SLICE) * sizeof *words);
        }
    }
    return QC_OK;
}

static host_loop staging_loop(const qc_call *call, const staged_job *job) {
    int64_t length = round_up(call->k, STAGING_MULTIPLE);
    host_loop loop = host_row_loop(stage_rows, job->rows, length);
    loop.values += length;
    return loop;
}

static qc_status compute_blocks(const host_task *task) {
    const staged_job *job = task->job;
    int64_t rows = job->block_rows;
    int64_t columns = job->block_columns;
    int64_t across = ceil_div(task->call->n, columns);
    for (int64_t index = task->first; index < task->first + task->count; index++) {
        int64_t row = index / across * rows;
        int64_t column = index % across * columns;
        x86_block block = {.first_row = job->first_row + row,
                           .rows = min_i64(rows, job->rows - row),
                           .call_has_few_rows = task->call->m <= FEW_ROWS,
                           .first_column = column,
                           .columns = min_i64(columns, task->call->n - column),
                           .x = job->x + row * SLICE_STRIDE,
                           .slice_words = job->capacity * SLICE_STRIDE,
                           .notes = job->notes + row * job->product.note_count,
                           .note_count = job->product.note_count,
                           .totals = task->values,
                           .panels = task->bytes};
        for (int64_t i = 0; i < block.rows; i++) {
            memset(task->values + i * TOTALS_STRIDE, 0, (size_t)columns * sizeof(float));
        }
        job->product.compute(task, &block);
    }
    return QC_OK;
}

static host_loop compute_loop(const qc_call *call, const staged_job *job) {
    int64_t blocks = ceil_div(job->rows, job->block_rows) * ceil_div(call->n, job->block_columns);
    int64_t work = job->block_rows * job->block_columns * call->k / WORK_PER_ELEMENT;
    return (host_loop){
        compute_blocks, blocks, host_grain(blocks, work, 1),
        (min_i64(job->capacity, job->product.most_block_rows) + SPARE_ROWS) * TOTALS_STRIDE,
        (job->capacity <= FEW_ROWS ? WIDEST_PANEL : OUTPUT_COLUMNS) * PANEL_COLUMN_BYTES};
}

/* Enough for any number of threads, and so for any blocks. */
static size_t compute_bytes(const qc_call *call, staged_job job) {
    job.block_rows = LEAST_BLOCK_ROWS;
    job.block_columns = job.product.tile_columns;
    host_loop loop = compute_loop(call, &job);
    loop.grain = 1;
    return host_loop_bytes(loop);
}

/* Returns the scratch of the two loops, which take turns with it. */
static void *lay_out_workspace(const qc_call *call, staged_job *job, host_arena *arena) {
    int64_t most = max_i64(STAGED_WORDS / job->product.row_words, SPARE_ROWS);
    job->capacity = job->rows = even_piece(call->m, min_i64(most, MOST_STAGED_ROWS));
    int64_t slices = ceil_div(job->product.row_words, SLICE);
    job->x = host_take(arena, (slices * job->capacity + SPARE_ROWS) * SLICE_STRIDE, sizeof *job->x);
    job->notes = host_take(arena, job->capacity * job->product.note_count, sizeof *job->notes);
    int64_t staging = (int64_t)host_loop_bytes(staging_loop(call, job));
    return host_take(arena, max_i64(staging, (int64_t)compute_bytes(call, *job)), 1);
}

size_t x86_product_bytes(const qc_call *call, const x86_product *product) {
    host_arena arena = {0};
    lay_out_workspace(call, &(staged_job){.product = *product}, &arena);
    return arena.used;
}

qc_status x86_product_run(const qc_call *call, const x86_product *product, qc_error *error) {
    staged_job job = {.product = *product};
    void *scratch = lay_out_workspace(call, &job, &(host_arena){call->workspace, 0});
    choose_blocks(call, &job);
    for (; job.first_row < call->m; job.first_row += job.rows) {
        job.rows = min_i64(job.capacity, call->m - job.first_row);
        TRY(host_loop_run(staging_loop(call, &job), call, &job, scratch, error));
        TRY(host_loop_run(compute_loop(call, &job), call, &job, scratch, error));
    }
    return QC_OK;
}

void keep_inputs(const qc_call *call, const char *const *names, host_arena *arena,
                 kept_inputs *kept) {
    kept->names = names;
    for (int i = 0; names[i]; i++) {
        const qc_tensor *tensor = qc_input(call, names[i]);
        kept->data[i] = tensor_present(tensor)
                            ? host_copy(arena, tensor->data, 1, qc_tensor_bytes(tensor))
                            : NULL;
    }
}

qc_call with_kept_inputs(const qc_call *call, const kept_inputs *kept) {
    qc_call copy = *call;
    for (int i = 0; kept->names[i]; i++) {
        if (kept->data[i]) {
            ((qc_tensor *)qc_input(&copy, kept->names[i]))->data = kept->data[i];
        }
    }
    return copy;
}
