/* Which layers stay dense for the sake of transformers. It builds the dense model, and replaces
 * linear layers going by the config alone. A layer that it expects in the other form keeps random
 * weights, and the model still runs. */
#ifndef CHECKPOINT_FORMATS_TRANSFORMERS_H
#define CHECKPOINT_FORMATS_TRANSFORMERS_H

#include "checkpoint/selection.h"

/* For a format whose loaders replace each nn.Linear. It also chooses the default group size, so
 * whatever else the format keeps dense must be kept first. */
void suit_linear_replacement(quantization *self);

/* The same for the floats of compressed-tensors. It stacks experts as it loads them, and can decode
 * them then only in some schemes. */
void suit_compressed_floats(quantization *self, bool decodes_experts);

/* transformers cannot load a model without a model_type, and then only the head is worth keeping.
 */
static inline bool transformers_could_load(const quantization *self) {
    return *self->job->input->model.type;
}

void keep_output_head(const quantization *self);
void keep_layers_outside_blocks(const quantization *self);
void keep_falcon_layers(const quantization *self);
void keep_experts(const quantization *self);
void keep_layers_initialized_by_parent(const quantization *self);
/* For the formats that it runs through GPTQModel. */
void keep_layers_that_defeat_kernels(const quantization *self);

/* One group size serves the whole model, and most kernels cannot take a short last group. */
int64_t common_group_size(const quantization *self);

#endif
