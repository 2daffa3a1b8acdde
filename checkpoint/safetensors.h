/* The safetensors container: 8 bytes of length, a JSON header, then the data. */
#ifndef CHECKPOINT_SAFETENSORS_H
#define CHECKPOINT_SAFETENSORS_H

#include "checkpoint/problems.h"

enum {
    MAX_HEADER_BYTES = 100000000,
    MAX_TENSORS = 1000000,
    MAX_STORED_RANK = 64,
    PREFIX_BYTES = 256 /* enough to recognise other kinds of file */
};

typedef struct element_type {
    const char *name;
    int bits;
    qc_dtype dtype;
} element_type;

/* Both point into one table, in which the wider types come first. NULL if unknown. */
const element_type *element_type_named(const char *name);
const element_type *element_type_of(qc_dtype dtype);

typedef struct stored_tensor {
    qc_stored_tensor info;
    const element_type *type;
    uint64_t begin, end; /* from the start of the file */
    const struct source *source;
    const struct gguf_type *gguf; /* NULL in safetensors */
    bool checked;                 /* its values have been judged */
} stored_tensor;

typedef LIST(stored_tensor) tensor_list;

typedef struct safetensors_header {
    tensor_list tensors; /* sorted by name */
    LIST(qc_metadata) metadata;
} safetensors_header;

/* The length of the JSON, from a file's first min(file_size, PREFIX_BYTES) bytes. If they give none
 * that can be used, it logs what the file is instead and returns 0. */
size_t safetensors_header_size(problem_log *log, const char *file, const uint8_t *prefix,
                               int64_t file_size);

/* Parses that JSON, and checks that its tensors cover the rest of the file exactly. */
bool safetensors_parse(problem_log *log, const char *file, const char *json, size_t size,
                       int64_t file_size, safetensors_header *header);

/* Whether it is named like a file of weights that is not safetensors. */
bool has_container_suffix(const char *name);

/* Whether the start of a file is that of a Git LFS pointer or a web page; if so, it logs that. */
bool log_failed_download(problem_log *log, const char *file, const void *bytes, size_t size);

#endif
