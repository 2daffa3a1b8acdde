/* Writes safetensors files. The layout is planned first, so tensors can then arrive one at a time,
 * in any order and in pieces. */
#ifndef CHECKPOINT_WRITER_H
#define CHECKPOINT_WRITER_H

#include "checkpoint/safetensors.h"
#include "checkpoint/scanner.h"

/* A file being written. Messages call it `name`. */
typedef struct sink {
    int descriptor;
    const char *name;
} sink;

qc_status sink_create(sink *to, const char *path, const char *name, qc_error *error);
qc_status sink_write(const sink *to, int64_t offset, const void *data, size_t bytes,
                     qc_error *error);
/* Closes it, and returns `status`, or else whether it has reached the disk. */
qc_status sink_finish(sink *to, qc_status status, qc_error *error);

/* Text printed to memory. */
typedef struct text_buffer {
    FILE *stream;
    char *text;
    size_t size;
} text_buffer;

qc_status text_begin(text_buffer *buffer, qc_error *error);
/* If it succeeds, `text` is the caller's to free. */
qc_status text_end(text_buffer *buffer, qc_error *error);
void print_json_string(FILE *stream, const char *text);
/* An array, a string to a line, as the value of a key that is indented by `indent` spaces. */
void print_json_strings(FILE *stream, name_list texts, int indent);

/* Describes a contiguous tensor for writer_plan. */
qc_status describe_tensor(pool *memory, const char *name, const qc_tensor *tensor,
                          stored_tensor *described, qc_error *error);

/* Gives each tensor its `begin` and `end` in the file, and makes the bytes that precede them. */
qc_status writer_plan(pool *memory, stored_tensor *tensors, size_t count,
                      const qc_metadata *metadata, size_t metadata_count, span *header,
                      qc_error *error);

/* Plans and writes a whole file of tensors that are all in memory. */
qc_status write_tensors(const sink *to, const qc_argument *tensors, size_t count,
                        const qc_metadata *metadata, size_t metadata_count, qc_error *error);

#endif
