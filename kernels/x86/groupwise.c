#include "kernels/x86/groupwise.h"

#include "base/status.h"
#include "kernels/blas/exllama.h"
#include "kernels/blas/panels.h"
#include "kernels/host/products.h"
#include "kernels/x86/repack.h"

/* The fused kernel's sums reach 2^33 times the largest x before they are scaled, and it would
 * subtract one infinity from another. Rows beyond this go to the panels, whatever their number. */
#define FUSED_LIMIT 0x1p90f

enum {
    /* Their totals and two slices of their x fit in a second-level cache of 1 MiB. */
    MOST_BLOCK_ROWS = 256,
    /* Where groups cross rows, each common run needs its own copy of the scales. Shorter runs would
     * take more memory than the dense layer, so those layers are decoded for OpenBLAS instead. */
    SHORTEST_RUN = 4
};

typedef struct product_operands {
    const repacked_layer *state;
    const qc_tensor *x;
    const int32_t *order; /* NULL if x is in the weights' order */
    bool fused;
} product_operands;

static const product_operands *operands_of(const host_task *task) {
    return ((const x86_product *)task->job)->source;
}

static bool takes_fused(const qc_call *call) {
    return call->m <= x86_level_of(call)->groupwise->most_fused_rows;
}

/* If fused, a row's notes are its segments' sums, then whether it is within FUSED_LIMIT. */
static qc_status stage(const host_task *task, int64_t row, void *words, void *notes) {
    const product_operands *given = operands_of(task);
    const repacked_weights *weights = &given->state->weights;
    read_row(task->use, given->x, row, given->order ? task->values : words);
    if (given->order) {
        gather_values(task->values, given->order, words, weights->k);
    }
    if (given->fused) {
        if (weights->has_zeros || weights->has_mins) {
            x86_level_of(task->call)->groupwise->sum_segments(weights, words, notes);
        }
        value_range range = task->use->range(QC_F32, words, weights->k);
        ((float *)notes)[weights->segments] =
            range.finite && range_magnitude(range, 0) < FUSED_LIMIT;
    }
    return QC_OK;
}

static void compute(const host_task *task, const x86_block *block) {
    const product_operands *given = operands_of(task);
    const repacked_weights *weights = &given->state->weights;
    const groupwise_kernels *kernels = x86_level_of(task->call)->groupwise;
    bool fused = given->fused;
    for (int64_t row = 0; fused && row < block->rows; row++) {
        fused = ((const float *)block->notes)[row * block->note_count + weights->segments] != 0;
    }
    (fused ? kernels->fused : kernels->panels)(weights, block);
    output_columns columns;
    output_columns_init(&columns, task->call, given->state->step_dtype, block->first_column,
                        block->columns);
    for (int64_t row = 0; row < block->rows; row++) {
        output_columns_store(&columns, block->first_row + row,
                             (float *)block->totals + row * TOTALS_STRIDE);
    }
}

static x86_product product_of(const qc_call *call, int64_t segments,
                              const product_operands *given) {
    return (x86_product){.tile_columns = x86_level_of(call)->groupwise->tile_columns,
                         .most_block_rows = MOST_BLOCK_ROWS,
                         .row_words = call->k,
                         .note_count = takes_fused(call) ? segments + 1 : 0,
                         .stage = stage,
                         .compute = compute,
                         .source = given};
}

static size_t multiply_bytes(const qc_call *call, const host_layer *layer) {
    x86_product product = product_of(call, most_segments(layer), NULL);
    return x86_product_bytes(call, &product);
}

/* Some formats round their scales to the type of x, and the state holds them rounded. */
static qc_status require_prepared_rounding(const qc_call *call, qc_error *error) {
    const repacked_layer *state = call->state;
    if (call->dtype == state->x_dtype) {
        return QC_OK;
    }
    host_layer layer;
    TRY(host_layer_of(call, &layer, error));
    if (layer.packed.layout.step_dtype != state->step_dtype) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the layer was prepared for x of another type; prepare it again");
    }
    return QC_OK;
}

static qc_status multiply(const qc_call *call, const host_layer *layer, const qc_tensor *x,
                          const int32_t *x_map, qc_error *error) {
    (void)layer; /* the state has all that the kernels need */
    const repacked_layer *state = call->state;
    TRY(require_prepared_rounding(call, error));
    product_operands given = {.state = state,
                              .x = x,
                              .order = x_map ? NULL : state->order,
                              .fused = takes_fused(call) && state->finite};
    x86_product product = product_of(call, state->weights.segments, &given);
    qc_call owned = with_kept_inputs(call, &state->kept);
    return x86_product_run(&owned, &product, error);
}

static size_t workspace_bytes(const qc_call *call) {
    host_layer layer;
    return host_layer_of(call, &layer, NULL) == QC_OK ? multiply_bytes(call, &layer) : 0;
}

static qc_status run(const qc_call *call, qc_error *error) {
    return multiply(call, NULL, qc_input(call, "x"), NULL, error);
}

static const char *path(const qc_call *call) {
    return takes_fused(call) ? x86_level_of(call)->fused_path : x86_level_of(call)->panel_path;
}

static const fused_product x86_fused_product = {multiply_bytes, multiply};

static size_t exllama_workspace_bytes(const qc_call *call) {
    return exllama_bytes(call, &x86_fused_product);
}

static qc_status exllama(const qc_call *call, qc_error *error) {
    return exllama_run(call, &x86_fused_product, error);
}

static const char *exllama_path(const qc_call *call) {
    return exllama_is_fused(call) ? path(call) : panels_path(call);
}

static bool supports(const qc_call *call) {
    host_layer layer;
    if (!panels_support(call) || host_layer_of(call, &layer, NULL) != QC_OK) {
        return false;
    }
    return !layer.packed.layout.groups_cross_rows || common_runs(&layer).size >= SHORTEST_RUN;
}

qc_status x86_add_groupwise_products(host_table *table, qc_error *error) {
    static const host_op product = {.supports = supports,
                                    .prepare = repack_layer,
                                    .workspace_bytes = workspace_bytes,
                                    .run = run,
                                    .path = path,
                                    .owns_weights = true};
    for (size_t i = 0; format_at(i); i++) {
        bool partial = format_has_flat_groups(format_at(i));
        TRY(host_add_products(table, format_at(i), &product, partial, error));
    }
    /* This one does not own its weights, because its other path reconstructs from the originals. */
    host_op exllama_op = {"gptq",
                          "exllama",
                          .supports = panels_support,
                          .prepare = repack_layer,
                          .workspace_bytes = exllama_workspace_bytes,
                          .run = exllama,
                          .path = exllama_path};
    return host_table_add(table, exllama_op, error);
}
