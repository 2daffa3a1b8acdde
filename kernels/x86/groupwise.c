/* The products of sym4, GPTQ and DASH-Q. x is widened to f32 and never rounded. */
#include "kernels/host/grouped.h"

#include "kernels/blas/panels.h"
#include "kernels/blas/products.h"
#include "kernels/x86/repack.h"

/* The fused kernel's sums reach 2^23 times the largest x before they are scaled, and it would
 * subtract one infinity from another. Rows beyond this go to the panels, whatever their number. */
#define FUSED_LIMIT 0x1p100f

typedef struct operands {
    const grouped_state *state;
    const qc_tensor *x;
    const int32_t *order; /* NULL if x is in the weights' order */
    bool fused;
    bool rounds_bias;
} operands;

static const operands *operands_of(const host_task *task) {
    return ((const x86_product *)task->job)->source;
}

/* Beyond this, decoding once into panels is cheaper than decoding for each tile of rows. */
static bool has_few_rows(const qc_call *call) {
    return call->m <= 48;
}

/* If fused, a row's notes are its segments' sums, then whether it is within FUSED_LIMIT. */
static qc_status stage(const host_task *task, int64_t row, void *words, void *notes) {
    const operands *given = operands_of(task);
    const grouped_weights *weights = &given->state->weights;
    read_row(task->use, given->x, row, given->order ? task->values : words);
    if (given->order) {
        gather_values(task->values, given->order, words, weights->k);
    }
    if (given->fused) {
        x86_level_of(task->call)->grouped->sum_segments(weights, words, notes);
        value_range range = task->use->range(QC_F32, words, weights->k);
        ((float *)notes)[weights->segments] =
            range.finite && range_magnitude(range, 0) < FUSED_LIMIT;
    }
    return QC_OK;
}

static void compute(const host_task *task, const x86_block *block) {
    const operands *given = operands_of(task);
    const grouped_weights *weights = &given->state->weights;
    const grouped_kernels *kernels = x86_level_of(task->call)->grouped;
    bool fused = given->fused;
    for (int64_t row = 0; fused && row < block->rows; row++) {
        fused = ((const float *)block->notes)[row * block->note_count + weights->segments] != 0;
    }
    (fused ? kernels->fused : kernels->panels)(weights, block);
    output_columns columns;
    output_columns_init(&columns, task->call, given->rounds_bias, block->first_column,
                        block->columns);
    for (int64_t row = 0; row < block->rows; row++) {
        output_columns_store(&columns, block->first_row + row,
                             (float *)block->totals + row * TOTALS_STRIDE);
    }
}

static x86_product product_of(const qc_call *call, const operands *given) {
    return (x86_product){.tile_columns = x86_level_of(call)->grouped->tile_columns,
                         .row_words = call->k,
                         .note_count = has_few_rows(call) ? most_segments(call) + 1 : 0,
                         .stage = stage,
                         .compute = compute,
                         .source = given};
}

static size_t workspace_bytes(const qc_call *call) {
    x86_product product = product_of(call, NULL);
    return x86_product_bytes(call, &product);
}

static qc_status multiply(const qc_call *call, const qc_tensor *x, const int32_t *x_map,
                          qc_error *error) {
    const grouped_state *state = call->state;
    grouped_layer layer = grouped_layer_of(call);
    if (layer.weight_dtype != state->weight_dtype) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the layer was prepared for x of another type; prepare it again");
    }
    operands given = {state, x, x_map ? NULL : state->order, has_few_rows(call) && state->finite,
                      layer.rounds_bias};
    x86_product product = product_of(call, &given);
    qc_call owned = with_kept_inputs(call, &state->kept);
    return x86_product_run(&owned, &product, error);
}

static qc_status run(const qc_call *call, qc_error *error) {
    return multiply(call, qc_input(call, "x"), NULL, error);
}

static const char *path(const qc_call *call) {
    return has_few_rows(call) ? x86_level_of(call)->fused_path : x86_level_of(call)->panel_path;
}

static const grouped_product fused_product = {workspace_bytes, multiply};

static size_t exllama_workspace_bytes(const qc_call *call) {
    return exllama_bytes(call, &fused_product);
}

static qc_status exllama(const qc_call *call, qc_error *error) {
    return exllama_run(call, &fused_product, error);
}

static const char *exllama_path(const qc_call *call) {
    return exllama_is_fused(call) ? path(call) : panels_path(call);
}

/* Where groups cross rows, each common run needs its own copy of the scales. Very short runs would
 * take more memory than the dense layer, so those layers are decoded for OpenBLAS instead. */
static bool supports(const qc_call *call) {
    grouped_layer layer = grouped_layer_of(call);
    return panels_support(call) && (!layer.crosses_rows || grouped_common_run(&layer) >= 4);
}

#define GROUPED_OP(format, op)                                                                     \
    format, op, .supports = supports, .prepare = grouped_repack,                                   \
                .workspace_bytes = workspace_bytes, .run = run, .path = path, .owns_weights = true

const host_op x86_grouped_ops[] = {
    {GROUPED_OP("sym4", "gemm")},
    {GROUPED_OP("sym4", "linear")},
    {GROUPED_OP("gptq", "gemm")},
    {GROUPED_OP("dashq", "gemm"), .partial = true},
    /* Its other path reconstructs from the original weights. */
    {"gptq", "exllama", .supports = panels_support, .prepare = grouped_repack,
     .workspace_bytes = exllama_workspace_bytes, .run = exllama, .path = exllama_path},
    {0},
};
