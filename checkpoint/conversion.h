/* What quantizing and dequantizing share. */
#ifndef CHECKPOINT_CONVERSION_H
#define CHECKPOINT_CONVERSION_H

#include "checkpoint/output_folder.h"

typedef struct conversion {
    qc_conversion report; /* first, so that qc_conversion_free finds the rest */
    qc_checkpoint *input; /* holds the report's names */
    const qc_backend *backend;
    pool memory;
    qc_converted_layer *layers; /* one for each of the input's */
    name_list warnings;
} conversion;

/* They agree bit for bit on all that is done to a checkpoint. */
const qc_backend *fastest_host_backend(void);

/* Opens and checks the input. conversion_end must follow, whatever the result. */
qc_status conversion_begin(const char *input, const qc_inspect_options *reading, conversion **job,
                           qc_error *error);
/* Writes the output, and notes its size, its sidecar files and any overflow. */
qc_status conversion_write(conversion *job, const qc_destination *destination, qc_dtype dtype,
                           producer *produce, void *context, qc_error *error);
/* Hands the report over, or frees the job if it failed. */
qc_status conversion_end(conversion *job, qc_status status, qc_conversion **report,
                         qc_error *error);

/* Loads a layer, or while planning describes its dense weight and bias without data. */
qc_status conversion_load(const conversion *job, const output *to, size_t index,
                          qc_loaded_layer *layer, qc_error *error);
/* Writes a dense layer of the input, with its weight as [K,N] if `transposed`. */
qc_status conversion_keep(const conversion *job, output *to, size_t index, bool transposed,
                          qc_error *error);
/* Copies the source's tensors that are in no layer, except those in the sorted list. */
qc_status copy_other_tensors(output *to, name_list except, qc_error *error);

#endif
