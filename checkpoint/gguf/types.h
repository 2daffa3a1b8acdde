/* The types that a GGUF tensor can have. */
#ifndef CHECKPOINT_GGUF_TYPES_H
#define CHECKPOINT_GGUF_TYPES_H

#include <stdbool.h>
#include <stdint.h>

enum {
    GGUF_TYPE_IDS = 43,
    MAX_BLOCK_FLOATS = 2
};

/* A float in a block. It is not finite if the 32-bit word at `offset` has every bit of `mask`. */
typedef struct block_float {
    int32_t offset;
    uint32_t mask;
} block_float;

typedef struct gguf_type {
    const char *name;
    int32_t weights, bytes; /* of a block; a plain number is a block of one */
    const char *element;    /* safetensors' name for a plain number; otherwise NULL */
    bool is_format;         /* `name` is that of one of our formats, which decodes it */
    block_float floats[MAX_BLOCK_FLOATS]; /* those that llama.cpp checks; the rest have no mask */
} gguf_type;

/* NULL for an id that is unknown or retired. */
const gguf_type *gguf_type_at(uint32_t id);
/* The name that a retired id had, or NULL. */
const char *gguf_retired_type(uint32_t id);
/* Whether a format's layers are GGUF's blocks. */
bool is_gguf_format(const char *format);

static inline bool gguf_type_is_readable(const gguf_type *type) {
    return type->element || type->is_format;
}

#endif
