/* The reader of golden vector files. docs/vectors.md has the format. */
#ifndef VERIFY_VECTORS_VECTOR_FILE_H
#define VERIFY_VECTORS_VECTOR_FILE_H

#include "base/json.h"

#include <quantcheck/ops.h>

enum {
    VECTOR_FILE_LIMIT_BYTES = 16 << 20
};

typedef struct vector_file {
    cJSON *root;
    const char *format; /* with `op`, a known operation, unless it is "policy" */
    const char *op;
    const cJSON *cases; /* at least one, each an object with an "id" */
} vector_file;

/* A NUL follows the text. On failure there is nothing to free. */
qc_status vector_file_parse(const char *text, size_t size, vector_file *file, qc_error *error);
void vector_file_free(vector_file *file);

static inline bool vector_file_is_policy(const vector_file *file) {
    return strcmp(file->format, "policy") == 0;
}

/* It owns its inputs and expected tensors, and borrows their names from the file. */
typedef struct vector_case {
    qc_call call; /* not yet planned */
    qc_argument expected[QC_MAX_OUTPUTS];
    qc_status refusal; /* QC_OK unless the call must be refused */
} vector_case;

/* `test` is fit for vector_case_free even on failure. */
qc_status vector_case_read(const vector_file *file, const cJSON *item, vector_case *test,
                           qc_error *error);
void vector_case_free(vector_case *test);

#endif
