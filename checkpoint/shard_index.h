/* model.safetensors.index.json: which file holds each tensor. */
#ifndef CHECKPOINT_SHARD_INDEX_H
#define CHECKPOINT_SHARD_INDEX_H

#include "checkpoint/safetensors.h"

#define WEIGHTS_SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"
/* What precedes those suffixes in the names that each library loads. */
#define TRANSFORMERS_BASE "model"
#define DIFFUSERS_BASE "diffusion_pytorch_model"
/* With this key, config.json gives transformers another file or index to load. */
#define WEIGHTS_NAME_KEY "transformers_weights"

enum {
    MAX_SHARDS = 50000
};

typedef struct index_entry {
    const char *tensor;
    const char *file;
    size_t place;               /* in the text */
    const stored_tensor *found; /* once its shard is read */
} index_entry;

typedef struct shard_index {
    LIST(index_entry) entries; /* sorted by tensor */
    name_list files;           /* sorted and distinct */
} shard_index;

bool shard_index_parse(problem_log *log, const char *file, const char *text, size_t size,
                       shard_index *index);

#endif
