/* A checkpoint being written. Its producer runs twice and must emit the same tensors each time:
 * first without data, to plan the files, and then with it, a layer at a time. */
#ifndef CHECKPOINT_OUTPUT_H
#define CHECKPOINT_OUTPUT_H

#include "checkpoint/format.h"
#include "checkpoint/staging_dir.h"

typedef struct shard_plan {
    const char *name;
    size_t end; /* the first tensor of the next shard */
    span header;
} shard_plan;

typedef struct sidecar_files {
    LIST(source) copied;     /* sorted by name, and closed */
    LIST(qc_left_file) left; /* sorted by reason */
} sidecar_files;

struct output {
    /* Set by the caller. */
    const qc_destination *destination;
    const qc_checkpoint *source; /* of the config and the sidecar files, or NULL */
    qc_dtype dtype;              /* if not QC_NONE, every f32, f16 and bf16 tensor gets it */

    pool memory;
    staging_dir staging;
    bool staging_remains; /* it holds a file that is not ours */
    sidecar_files sidecars;
    bool writing;                    /* false while planning */
    const checkpoint_format *format; /* of the quantized layers, or NULL */
    const stored_method *method;     /* in which they are written, or NULL for the format's own */
    block_shape block;               /* see output_expect_layer */
    void *notes;                     /* the format's own, in `memory` */
    LIST(qc_stored_layer) layers;
    bool rows_are_groups; /* in every quantized layer; known once planning is over */
    tensor_list tensors;
    LIST(shard_plan) shards;
    size_t next_tensor, next_shard;
    sink file;
    int64_t total_bytes, written_bytes;
    span model_config;    /* the source's, while it is being copied */
    name_list overflowed; /* tensors in which `dtype` made a finite value infinite */
};

/* Ends the planning, and opens the first weights file. */
qc_status output_begin_weights(output *to, qc_error *error);
/* Closes the last, and writes their index if there are several. */
qc_status output_finish_weights(output *to, qc_error *error);

/* For producers. */
qc_status output_tensor(output *to, const char *name, const qc_tensor *tensor, qc_error *error);
/* Entry `index` of a tensor that stacks `count` like `slice` along a new first axis. The entries
 * must come in order, with no other tensor between them. */
qc_status output_slice(output *to, const char *name, const qc_tensor *slice, int64_t index,
                       int64_t count, qc_error *error);
/* Only while writing: a tensor's elements from `first` on. The runs must come in order, and
 * output_tensor must have planned the whole. */
qc_status output_elements(output *to, const qc_tensor *run, int64_t first, qc_error *error);
/* Producers show it every layer before they write the first. It keeps the first block of FP8 that
 * is neither a row nor a whole layer. */
void output_expect_layer(output *to, const qc_stored_layer *layer);
/* For layers that are all in memory, and valid: chooses the first method that holds them all. */
qc_status output_choose_method(output *to, const qc_loaded_layer *layers, size_t count,
                               qc_error *error);
/* The layers are one by itself, or a whole stack of experts. */
qc_status output_layers(output *to, const qc_loaded_layer *layers, size_t count, qc_error *error);
/* How many layers must be written together with this one, itself included. */
size_t layers_written_with(const output *to, const qc_stored_layer *layer);
/* The bytes that a layer will take, without its bias. */
int64_t output_layer_bytes(const output *to, const qc_loaded_layer *layer);
qc_status output_layer(output *to, const qc_loaded_layer *layer, qc_error *error);
/* Copies a tensor of any type, in pieces. */
qc_status output_copy(output *to, const stored_tensor *tensor, qc_error *error);
qc_status output_progress(output *to, const char *what, qc_error *error);

/* Whether a scale serves one whole row, or all of them. */
static inline bool has_whole_rows(const qc_stored_layer *layer) {
    return layer->group_size == layer->in_features &&
           (layer->block_rows <= 1 || layer->block_rows == layer->out_features);
}

/* There is one whenever a format is asked for its config. */
const qc_stored_layer *first_quantized_layer(const output *to);

/* For formats. Their notes, zeroed at first; NULL if memory ran out. */
void *output_notes(output *to, size_t size);
typedef void printer(FILE *stream, output *to);
qc_status output_text(output *to, const char *name, printer *print, qc_error *error);

#endif
