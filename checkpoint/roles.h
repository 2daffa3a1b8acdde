/* What a dense tensor is for. No file says, so this goes by the names and shapes that transformers,
 * diffusers and their kin use. */
#ifndef CHECKPOINT_ROLES_H
#define CHECKPOINT_ROLES_H

#include "checkpoint/checkpoint.h"

/* Whether NAME.weight is a linear layer's, and not an embedding table or a norm. */
bool is_linear_weight(const qc_checkpoint *checkpoint, const char *layer,
                      const stored_tensor *weight);

/* Whether that weight is stored as [K,N], as GPT-2's Conv1D is. */
bool is_stored_transposed(const qc_checkpoint *checkpoint, const char *layer,
                          const stored_tensor *weight);
bool has_conv1d_name(const char *layer);
/* Whether the model that config.json names has a Conv1D there. */
bool loaders_expect_conv1d(const qc_checkpoint *checkpoint, const char *layer);

/* Whether it makes the shifts and scales of a diffusion transformer's adaptive norm. */
bool is_modulation(const char *layer);

/* The largest matrix outside the layers, which an output head may be tied to; or NULL. */
const stored_tensor *find_token_embedding(const qc_checkpoint *checkpoint);
/* Why loaders expect this linear layer dense, or NULL. `embedding` may be NULL. */
const char *reason_to_stay_dense(const qc_checkpoint *checkpoint, const layer_entry *layer,
                                 const stored_tensor *embedding);

bool is_in_block(const char *layer);
/* The name with each number that is a whole component replaced by `number`. */
const char *name_skeleton(pool *memory, const char *layer, const char *number);

#endif
