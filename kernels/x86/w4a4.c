/* The W4A4 layer and its int8 product. Sums are exact, so every level gives the same bits. */
#include "kernels/host/w4a4.h"

#include "base/sizes.h"
#include "base/status.h"
#include "kernels/x86/blocks.h"

enum {
    MOST_BLOCK_ROWS = 528 /* their totals fill half of a second-level cache */
};

typedef struct int8_state {
    int64_t octets;
    uint8_t *codes;
    kept_inputs kept;
} int8_state;

typedef struct row_notes {
    float token_norm;
    uint32_t excess;
} row_notes;

static qc_status repack_tiles(const host_task *task) {
    const qc_call *call = task->call;
    const int8_state *state = task->job;
    const uint8_t *native = qc_input(call, "w_native")->data;
    int64_t width = x86_level_of(call)->int8->tile_columns;
    int64_t tile_bytes = state->octets * width * 4;
    memset(state->codes + task->first * tile_bytes, 0, (size_t)(task->count * tile_bytes));
    for (int64_t pair = 0; pair < call->k / 2; pair++) {
        for (int64_t tile = task->first; tile < task->first + task->count; tile++) {
            const uint8_t *from = native + pair * call->n + tile * width;
            uint8_t *to = state->codes + tile * tile_bytes + pair / 4 * width * 4 + pair % 4;
            int64_t columns = min_i64(call->n - tile * width, width);
            for (int64_t column = 0; column < columns; column++) {
                to[column * 4] = from[column];
            }
        }
    }
    return QC_OK;
}

static void lay_out_state(const qc_call *call, host_arena *arena) {
    static const char *const small_weights[] = {"perm",    "signs",   "boundaries", "row_scale",
                                                "bias",    "a_table", "w_table",    "a_scale",
                                                "w_scale", NULL};
    int8_state *home = host_take(arena, 1, sizeof *home);
    int8_state state = {.octets = ceil_div(call->k, OCTET)};
    keep_inputs(call, small_weights, arena, &state.kept);
    int64_t columns = round_up(call->n, x86_level_of(call)->int8->tile_columns);
    state.codes = host_take(arena, columns * state.octets * 4 + SPARE_CODE_BYTES, 1);
    if (home) {
        *home = state;
    }
}

static qc_status prepare(const qc_call *call, void **state, qc_error *error) {
    host_arena sizes = {0};
    lay_out_state(call, &sizes);
    TRY(host_state_allocate(call, sizes.used, state, error));
    lay_out_state(call, &(host_arena){*state, 0});
    int64_t width = x86_level_of(call)->int8->tile_columns;
    int64_t tiles = ceil_div(call->n, width);
    host_loop loop = {repack_tiles, tiles,
                      .grain = host_grain(tiles, width * call->k, CACHE_LINE / width)};
    return host_loop_run(loop, call, *state, NULL, error);
}

static qc_status stage(const host_task *task, int64_t row, void *words, void *notes) {
    row_notes *found = notes;
    const qc_call *call = task->call;
    TRY(w4a4_read_codes(task, row, &found->token_norm));
    int64_t padded = round_up(call->k, STAGING_MULTIPLE);
    memset(task->bytes + call->k, 0x80, (size_t)(padded - call->k));
    const int8_t *table = qc_input(call, "a_table")->data;
    found->excess = x86_level_of(call)->int8->stage(task->bytes, table, words, padded);
    return QC_OK;
}

static void compute(const host_task *task, const x86_block *block) {
    const qc_call *call = task->call;
    const int8_state *state = call->state;
    int8_weights weights = {state->octets, state->codes, qc_input(call, "w_table")->data};
    x86_level_of(call)->int8->multiply(&weights, block);
    int8_epilogue epilogue;
    int8_epilogue_init(&epilogue, call, block->first_column, block->columns);
    for (int64_t row = 0; row < block->rows; row++) {
        row_notes notes = ((const row_notes *)block->notes)[row];
        uint32_t *totals = (uint32_t *)block->totals + row * TOTALS_STRIDE;
#pragma omp simd
        for (int64_t i = 0; i < block->columns; i++) {
            totals[i] -= notes.excess;
        }
        int8_epilogue_store(&epilogue, block->first_row + row, notes.token_norm,
                            (const int32_t *)totals);
    }
}

static x86_product product_of(const qc_call *call) {
    const int8_kernels *kernels = x86_level_of(call)->int8;
    return (x86_product){.tile_columns = kernels->tile_columns,
                         .most_block_rows = MOST_BLOCK_ROWS,
                         .row_words = ceil_div(call->k, OCTET) * kernels->octet_words,
                         .note_count = sizeof(row_notes) / sizeof(uint32_t),
                         .stage = stage,
                         .compute = compute};
}

static size_t workspace_bytes(const qc_call *call) {
    x86_product product = product_of(call);
    return x86_product_bytes(call, &product);
}

static qc_status run(const qc_call *call, qc_error *error) {
    x86_product product = product_of(call);
    qc_call owned = with_kept_inputs(call, &((const int8_state *)call->state)->kept);
    return x86_product_run(&owned, &product, error);
}

const host_op x86_w4a4_ops[] = {
    {"orbit", "gemm_int8", .prepare = prepare, .workspace_bytes = workspace_bytes, .run = run,
     .owns_weights = true},
    {"orbit", "linear_int8", .prepare = prepare, .workspace_bytes = workspace_bytes, .run = run,
     .owns_weights = true},
    {0},
};
