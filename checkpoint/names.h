/* The names of layers, such as model.layers.3.mlp.up_proj. Dots separate their components, and the
 * first number among those is the layer's block. */
#ifndef CHECKPOINT_NAMES_H
#define CHECKPOINT_NAMES_H

#include "checkpoint/pool.h"

bool is_in_block(const char *layer);
/* What follows the block's number; the whole name if there is none. */
const char *name_in_block(const char *layer);

/* `patterns` ends with NULL, and case is ignored. */
bool matches_any(const char *text, const char *const *patterns);
bool is_number(const char *component);
const char *component_before(const char *layer, const char *end);
const char *last_component(const char *layer);
/* The last component counts, unless it is a place in a list: embed_tokens.0 is an embedding. */
bool is_called(const char *layer, const char *const *patterns);
/* The name with each number that is a whole component replaced by `number`. */
const char *name_skeleton(pool *memory, const char *layer, const char *number);

#endif
