/* The frame of every x86 product: stage rows of x, then hand out blocks of y to the threads. One
 * thread sums each output over all of k, in an order that the blocks do not affect, so the bits do
 * not depend on the thread count. */
#ifndef KERNELS_X86_BLOCKS_H
#define KERNELS_X86_BLOCKS_H

#include "kernels/x86/level.h"

enum {
    STAGING_MULTIPLE = 64 /* the scratch for staging has room for k rounded up to this */
};

/* In both functions, the task's job is the x86_product. */
typedef struct x86_product {
    int tile_columns;
    int most_block_rows;
    int64_t row_words;  /* of staged x; at most k rounded up as above */
    int64_t note_count; /* of 32 bits */
    /* Writes one row's words and notes. The task has the scratch of host_row_loop. */
    qc_status (*stage)(const host_task *task, int64_t row, void *words, void *notes);
    /* Multiplies into the block's zeroed totals, and stores them in y. */
    void (*compute)(const host_task *task, const x86_block *block);
    const void *source;
} x86_product;

size_t x86_product_bytes(const qc_call *call, const x86_product *product);
qc_status x86_product_run(const qc_call *call, const x86_product *product, qc_error *error);

/* Copies of a call's small weights, so that a state can own all of them. */
typedef struct kept_inputs {
    const char *const *names; /* ends with NULL */
    void *data[QC_MAX_INPUTS];
} kept_inputs;

/* Takes room for them and, if the arena has a base, copies them. */
void keep_inputs(const qc_call *call, const char *const *names, host_arena *arena,
                 kept_inputs *kept);

/* The call with those inputs pointing at the copies. */
qc_call with_kept_inputs(const qc_call *call, const kept_inputs *kept);

#endif
