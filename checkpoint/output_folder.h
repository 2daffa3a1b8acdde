/* Writes all the files of a checkpoint: its weights, its configs and its sidecar files. */
#ifndef CHECKPOINT_OUTPUT_FOLDER_H
#define CHECKPOINT_OUTPUT_FOLDER_H

#include "checkpoint/output.h"

typedef qc_status producer(output *to, void *context, qc_error *error);

/* Afterwards the caller frees `to->memory`. */
qc_status output_write(output *to, producer *produce, void *context, qc_error *error);

#endif
