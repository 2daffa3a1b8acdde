/* Experts that are stacked along the first axis of their tensors. Each is a layer of its own, whose
 * parts are slices of those tensors, so that loading it reads no other expert. No file says which
 * axis of a quantized slice has the outputs, so its rows are taken for them. */
#ifndef CHECKPOINT_STACKS_H
#define CHECKPOINT_STACKS_H

#include "checkpoint/format.h"

/* How the dense model holds a stack. */
typedef struct expert_stack {
    const char *weight_name;
    bool is_transposed;        /* as [E,K,N] */
    const stored_tensor *bias; /* [E,N], or NULL */
} expert_stack;

/* Entry `index` along the first axis, under the same name. An entry must be whole bytes. */
stored_tensor stored_slice(const stored_tensor *whole, int64_t index);

/* Adds the layers NAME.0, NAME.1 and so on. `whole` is the layer NAME, not yet described, with the
 * stacked tensors as its parts and bias. A part that has one element serves every expert. The
 * layout's `describe` sees the first expert's slices, under the name NAME. */
void add_stacked_layers(qc_checkpoint *checkpoint, const layer_entry *whole,
                        const char *weight_name, void *config);

#endif
