/* One GGUF file: a version, keys, tensor entries, padding, then the data. */
#ifndef CHECKPOINT_GGUF_HEADER_H
#define CHECKPOINT_GGUF_HEADER_H

#include "checkpoint/folder.h"
#include "checkpoint/gguf/types.h"

enum {
    GGUF_MAGIC_BYTES = 4,
    NO_SPLIT_KEY = -1
};

typedef struct gguf_header {
    /* The tensors are in the file's order. The metadata has each key that is no array, as text. */
    safetensors_header contents;
    int64_t part, part_count, total_tensors; /* each is NO_SPLIT_KEY if the file lacks it */
} gguf_header;

/* Whether a file that begins so is GGUF, or one of the formats that came before it. */
bool is_ggml_magic(const char magic[GGUF_MAGIC_BYTES]);

/* Accepts what llama.cpp's loader accepts, except that it leaves repeated tensor names to the
 * caller. Otherwise it logs the first fault. */
bool gguf_read_header(problem_log *log, const source *file, gguf_header *header);

#endif
