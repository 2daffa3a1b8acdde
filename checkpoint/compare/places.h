/* Where a weight sits in a transformer, going by the names of transformers, llama.cpp and Meta. */
#ifndef CHECKPOINT_COMPARE_PLACES_H
#define CHECKPOINT_COMPARE_PLACES_H

#include "checkpoint/pool.h"

/* The layers that one norm feeds are listed together. */
typedef enum weight_use {
    USE_UNKNOWN,
    USE_EMBEDDING,
    USE_POSITIONS,
    USE_FINAL_NORM,
    USE_HEAD,
    USE_ATTENTION_NORM,
    USE_QKV,
    USE_QKV_BY_HEAD, /* each head's q, k and v together, in an order that depends on the model */
    USE_TO_QUERY_LATENT, /* DeepSeek's attention goes through a narrow, normalized latent */
    USE_TO_KEY_LATENT,
    USE_QUERY,
    USE_KEY,
    USE_VALUE,
    USE_QUERY_LATENT_NORM,
    USE_KEY_LATENT_NORM,
    USE_FROM_QUERY_LATENT,
    USE_FROM_KEY_LATENT,
    USE_QUERY_NORM,
    USE_KEY_NORM,
    USE_ATTENTION_OUTPUT,
    USE_POST_ATTENTION_NORM,
    USE_FFN_NORM,
    USE_ROUTER,
    USE_SHARED_GATE,
    USE_GATE,
    USE_UP, /* outside a list of experts, it may have the gate's rows before its own */
    USE_EXPERT_GATE_UP,
    USE_DOWN,
    USE_POST_FFN_NORM,
    USE_COUNT
} weight_use;

enum {
    NO_BLOCK = -1,
    NO_EXPERT = -2,
    SHARED_EXPERT = -1
};

typedef struct weight_place {
    const char *scope; /* the name up to its block's number, or "" */
    int block, expert;
    weight_use use;
    bool is_bias;
    /* A query or key under a name of llama.cpp's or Meta's. Those may interleave the two halves of
     * each head, which transformers keeps apart. */
    bool may_interleave;
} weight_place;

/* Whether the name shows that its model has a norm after each sublayer. That changes the meaning of
 * post_attention_layernorm, which otherwise comes before the feed-forward layers. */
bool shows_norms_after_sublayers(const char *name);
/* `name` lacks ".weight". */
weight_place place_of(pool *memory, const char *name, bool has_norms_after_sublayers);
/* By scope, expert, use, and then weight before bias. */
int compare_places(const weight_place *a, const weight_place *b);

#endif
