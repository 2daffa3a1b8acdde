/* A GGUF checkpoint. It has no config, and each tensor names its own format, so these steps replace
 * those that open a safetensors checkpoint. */
#ifndef CHECKPOINT_GGUF_GGUF_H
#define CHECKPOINT_GGUF_GGUF_H

#include "checkpoint/format.h"
#include "checkpoint/gguf/types.h"

/* Whether the path is a GGUF file, or a folder that has such files and no safetensors. */
bool holds_gguf(qc_checkpoint *self);
void read_gguf_files(qc_checkpoint *self);
void find_gguf_layers(qc_checkpoint *self);
void check_gguf_values(qc_checkpoint *self);

/* Writes every tensor of the output's source under its own name, with blocks decoded. A type that
 * we do not decode is QC_ERROR_UNSUPPORTED. */
qc_status gguf_output_dense(output *to, const qc_backend *backend, qc_error *error);

#endif
