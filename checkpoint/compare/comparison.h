/* A comparison in progress, as its steps see it. */
#ifndef CHECKPOINT_COMPARE_COMPARISON_H
#define CHECKPOINT_COMPARE_COMPARISON_H

#include "checkpoint/compare/tally.h"

typedef struct pair_entry {
    const weight_place *place; /* the head's, if it is tied; otherwise A's */
    pairing pairing;           /* its factors last only while its block is being compared */
    bool is_settled;
    qc_compared_layer result;
    float sketches[SIDES][SKETCH_WEIGHTS];
} pair_entry;

/* The pairs of one block that can be measured, sorted by place. */
typedef struct pair_block {
    pair_entry *pairs;
    size_t count;
    pool memory; /* for factors */
} pair_block;

typedef struct compare_job {
    qc_comparison report; /* first, so that qc_comparison_free finds the rest */
    qc_checkpoint *checkpoints[SIDES];
    pool memory;
    model_facts model;
    meter meter;
    LIST(pair_entry) pairs;
    name_list notes;
} compare_job;

/* Decides whether one side's rows are to be taken out of llama.cpp's order. */
qc_status choose_row_order(compare_job *self, pair_entry *pair, qc_error *error);
/* Raises the expected error of those of the first `count` pairs in which a dense side was once
 * quantized. */
qc_status allow_for_dequantized(compare_job *self, size_t count, qc_error *error);

/* Records the pair's distance and, if it is faulty, looks for the mistake. */
qc_status settle(compare_job *self, pair_entry *pair, const pair_tally *measured, qc_error *error);

/* Both look for factors that were moved between neighbours, and give them to each pair's finer
 * side. The second settles the pairs that it measures. */
qc_status follow_norms(compare_job *self, pair_block *within, qc_error *error);
qc_status follow_layers(compare_job *self, pair_block *within, qc_error *error);

/* The rows of a query's or key's head, or 0 if it is neither or the checkpoints do not say. */
int64_t rotary_head_size(const compare_job *self, const weight *of);

/* Each fills in the result's mistake, if one accounts for the distance. */
qc_status find_mistake(compare_job *self, pair_entry *pair, const pair_tally *measured,
                       qc_error *error);
/* For two weights of different shapes. */
qc_status explain_shapes(compare_job *self, pair_entry *pair, qc_error *error);
/* Once all pairs are settled. */
qc_status find_misplaced_layers(compare_job *self, qc_error *error);

#endif
