/* GPT-2's Conv1D is a linear layer that stores its weight as [K,N]. Quantized, it looks like any
 * other, so a checkpoint that we write lists such layers in its metadata. */
#ifndef CHECKPOINT_CONV1D_H
#define CHECKPOINT_CONV1D_H

#include "checkpoint/checkpoint.h"

#define CONV1D_METADATA_KEY "conv1d_layers"

/* Gathers what config.json and the metadata say, before layers are found. */
void read_conv1d_facts(qc_checkpoint *checkpoint);

bool has_conv1d_name(const char *layer);
/* Whether the metadata, or the model that config.json names, has a Conv1D there. */
bool loaders_expect_conv1d(const qc_checkpoint *checkpoint, const char *layer);
/* Whether a dense weight is stored as [K,N]. */
bool is_stored_transposed(const qc_checkpoint *checkpoint, const char *layer,
                          const stored_tensor *weight);

/* The metadata's value for these layers of `input`: the names of the Conv1D ones, a line each. */
const char *list_conv1d_layers(pool *memory, const qc_checkpoint *input,
                               const qc_stored_layer *layers, size_t count);

#endif
