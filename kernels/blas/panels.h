/* A product by panels. A block of x is widened to f32 once. Then each task decodes the weights of
 * a few columns of y, over all of k, and multiplies them with single-threaded OpenBLAS. */
#ifndef KERNELS_BLAS_PANELS_H
#define KERNELS_BLAS_PANELS_H

#include "kernels/host/table.h"

/* sums[rows][columns] = x[rows][k] * panel */
typedef struct panel_block {
    const float *x;
    const float *token_norms; /* one to a row, for W4A4 */
    int64_t first_row, rows;
    const float *panel;
    bool k_major; /* the panel is [k][columns], not [columns][k] */
    float *sums;  /* room for two such arrays */
} panel_block;

/* In each function, the task's job is the panel_product. */
typedef struct panel_product {
    /* The task has the scratch of host_row_loop. By default it widens a row of `x`. */
    qc_status (*read_x)(const host_task *task, int64_t row, float *values, float *token_norm);
    /* Decodes the task's columns. It may use k of the task's values, and its bytes. */
    void (*read_panel)(const host_task *task, float *panel);
    /* Writes the block's part of y. By default it multiplies, adds the bias and narrows. */
    void (*finish)(const host_task *task, const panel_block *block);
    const qc_tensor *x;
    const void *source;
    int64_t scratch_bytes; /* that read_panel needs */
    bool k_major;
    qc_dtype bias_rounding; /* for the default `finish`; see output_columns_init */
} panel_product;

/* OpenBLAS counts in int. */
bool panels_support(const qc_call *call);
const char *panels_path(const qc_call *call);
size_t panels_bytes(const qc_call *call, int64_t scratch_bytes);
qc_status panels_run(const qc_call *call, const panel_product *product, qc_error *error);

#define PANEL_OP(format, op, bytes, function)                                                      \
    {                                                                                              \
        format, op, .supports = panels_support, .workspace_bytes = (bytes), .run = (function),     \
                    .path = panels_path                                                            \
    }

/* Sets the block's sums to the part of the product from `depth` inputs, `first` onward. */
void panel_multiply(const host_task *task, const panel_block *block, int64_t first, int64_t depth);

#endif
