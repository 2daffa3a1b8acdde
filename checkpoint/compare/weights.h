/* A checkpoint's weights as matrices, and which of another checkpoint's each one is. */
#ifndef CHECKPOINT_COMPARE_WEIGHTS_H
#define CHECKPOINT_COMPARE_WEIGHTS_H

#include "checkpoint/compare/places.h"
#include "checkpoint/format.h"

enum {
    SIDE_A,
    SIDE_B,
    SIDES
};

static inline char side_name(int side) {
    return side == SIDE_A ? 'A' : 'B';
}

/* A linear layer, an embedding or one expert; or a norm or bias, as one column. */
typedef struct weight {
    const char *name; /* without ".weight" */
    const qc_checkpoint *checkpoint;
    const layer_entry *layer; /* NULL unless it is quantized */
    stored_tensor tensor;     /* of a dense weight, or of one that we do not decode */
    bool is_transposed;       /* the tensor is [columns, stored rows] */
    bool is_vector;
    int64_t rows, columns;
    int64_t first_row, row_step; /* among the stored rows; it may be half of a fused matrix */
    float addend;                /* what the model adds to each stored value */
    weight_place place;
    bool is_matched;
} weight;

typedef LIST(weight) weight_list;

/* What either checkpoint says of the model. */
typedef struct model_facts {
    const char *type;         /* transformers' model_type, or "" */
    const char *architecture; /* llama.cpp's, or "" */
    int64_t heads, key_heads; /* 0 if unknown */
    bool has_transposed_experts, interleaves_gate_and_up;
} model_facts;

model_facts read_model_facts(qc_checkpoint *const checkpoints[SIDES]);
weight_list list_weights(pool *memory, const qc_checkpoint *checkpoint, const model_facts *model);
/* "q4_k", "bf16" and so on. */
const char *weight_format_name(const weight *self);
bool weight_is_readable(const weight *self);
/* Whether it has a known use, and not in another tower, which llama.cpp keeps in another file. */
bool is_in_language_model(const weight *self);

typedef struct weight_match {
    const weight *of[SIDES];
    bool is_tied; /* one is an output head, and the other the embedding that stands for it */
} weight_match;

typedef LIST(weight_match) match_list;

/* It may add to the lists, and sets `is_matched` in their entries. */
match_list match_weights(pool *memory, weight_list lists[SIDES], const model_facts *model);

#endif
