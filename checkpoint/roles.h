/* What a dense tensor is for. No file says, so this goes by the names and shapes that transformers,
 * diffusers and their kin use. */
#ifndef CHECKPOINT_ROLES_H
#define CHECKPOINT_ROLES_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/names.h"

#define HEAD_NAME "lm_head"

/* Whether NAME.weight is a linear layer's, and not an embedding table or a norm. */
bool is_linear_weight(const qc_checkpoint *checkpoint, const char *layer,
                      const stored_tensor *weight);

bool is_stack_of_experts(const qc_stored_tensor *tensor);
/* A weight or bias, as against a buffer such as a mask, which may hold infinities on purpose. */
bool is_parameter(const qc_stored_tensor *tensor);

/* Whether it is named like an embedding table. */
bool has_table_name(const char *layer);
bool is_head(const char *layer);
/* Whether it belongs to one of a numbered list of experts. */
bool is_expert(const char *layer);
/* Whether it makes the shifts and scales of a diffusion transformer's adaptive norm. */
bool is_modulation(const char *layer);

/* The largest matrix outside the layers, which an output head may be tied to; or NULL. */
const stored_tensor *find_token_embedding(const qc_checkpoint *checkpoint);
/* If the file omits HEAD_NAME because it is tied, the embedding that stands for it; or NULL. */
const stored_tensor *find_omitted_head(qc_checkpoint *checkpoint);
/* Why loaders expect this linear layer dense, or NULL. `embedding` may be NULL. */
const char *reason_to_stay_dense(const qc_checkpoint *checkpoint, const layer_entry *layer,
                                 const stored_tensor *embedding);

/* Whether a dense layer's module holds more than its weight and bias. */
bool has_other_tensors(const qc_checkpoint *checkpoint, const layer_entry *layer);

/* What the names in a language model's blocks begin with, such as "model.layers."; or NULL. */
const char *find_decoder_stack(const qc_checkpoint *checkpoint);

#endif
