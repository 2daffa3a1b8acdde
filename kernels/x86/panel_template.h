/* The loops of the int8 product. One slice of the block's weights is decoded into panels in the
 * second-level cache. Then a few rows of x at a time, which stay in the first level, meet every
 * panel. */
#ifndef KERNELS_X86_PANEL_TEMPLATE_H
#define KERNELS_X86_PANEL_TEMPLATE_H

#include "base/sizes.h"
#include "kernels/x86/level.h"

/* One slice of two vectors of columns. */
typedef struct vector_panel {
    vec_i32 start[2];         /* of each int8 sum: minus its column's excess */
    vec_i32 words[SLICE * 2]; /* [word][vector]: the kernel's operands */
} vector_panel;

_Static_assert(sizeof(vector_panel) == PAIR_COLUMNS * PANEL_COLUMN_BYTES,
               "the scratch is sized for this");

typedef struct panel_step {
    const vector_panel *panels;
    int64_t count;
    int64_t length; /* in words */
    const void *x;
    void *totals;
} panel_step;

/* Fetches the next rows' totals for panel `index`, and a share of their x. */
INLINE void prefetch_next_rows(const panel_step *step, int64_t index, int rows) {
    const int line = CACHE_LINE / sizeof(float);
    const float *x = (const float *)step->x + index * line % SLICE;
    const float *totals = (const float *)step->totals + index * PAIR_COLUMNS;
    UNROLLED for (int row = rows; row < 2 * rows; row++) {
        __builtin_prefetch(x + row * SLICE_STRIDE, 0, 2);
        UNROLLED for (int i = 0; i < PAIR_COLUMNS; i += line) {
            __builtin_prefetch(totals + row * TOTALS_STRIDE + i, 0, 2);
        }
    }
}

/* Makes the panel for the layer's `column`, from word `first` of a row of x. */
typedef void panel_decoder(const void *weights, int64_t column, int64_t first, vector_panel *to);
typedef void panel_kernel(const panel_step *step, int rows);

INLINE void multiply_by_panels(const void *weights, const x86_block *block, int64_t row_words,
                               int tile_rows, panel_decoder *decode, panel_kernel *multiply) {
    vector_panel *panels = block->panels;
    int64_t pairs = ceil_div(block->columns, PAIR_COLUMNS);
    panel_step step = {panels, .count = block->rows <= FEW_ROWS ? 1 : pairs};
    for (int64_t first = 0; first < row_words; first += SLICE) {
        const float *x = (const float *)block->x + first / SLICE * block->slice_words;
        step.length = min_i64(row_words - first, SLICE);
        for (int64_t pair = 0; pair < pairs; pair += step.count) {
            for (int64_t i = 0; i < step.count; i++) {
                decode(weights, block->first_column + (pair + i) * PAIR_COLUMNS, first, &panels[i]);
            }
            for (int row = 0, rows; row < block->rows; row += rows) {
                rows = next_tile_rows((int)block->rows - row, tile_rows);
                step.x = x + row * SLICE_STRIDE;
                step.totals = (float *)block->totals + row * TOTALS_STRIDE + pair * PAIR_COLUMNS;
                multiply(&step, rows);
            }
        }
    }
}

#endif
