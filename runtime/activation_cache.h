/* Packed inputs, of which the least recently used is dropped first. */
#ifndef RUNTIME_ACTIVATION_CACHE_H
#define RUNTIME_ACTIVATION_CACHE_H

#include "runtime/array.h"
#include "runtime/layer.h"

typedef struct packed_input {
    const model_placement *placement;
    int64_t width;
    qc_tensor source; /* its address is only compared */
    uint64_t version;
    identity *identity;
    qc_array *codes; /* u8 [M, K/2] */
    qc_array *norms; /* f32 [M] */
} packed_input;

typedef struct activation_cache {
    packed_input *entries; /* the most recently used first */
    int32_t count, capacity;
    int64_t hits, misses;
} activation_cache;

/* An entry for x as it is now, with no codes yet. It holds no reference until it is stored. */
packed_input packed_input_of(const qc_array *x, const model_placement *where, int64_t width);

/* The entry made from this very input, or NULL. It changes nothing. */
const packed_input *activation_cache_find(const activation_cache *cache,
                                          const packed_input *wanted);
void activation_cache_touch(activation_cache *cache, const packed_input *found);
/* Takes the entry's arrays, into a cache with a capacity. It replaces one that differs only in its
 * identity. */
void activation_cache_store(activation_cache *cache, packed_input *made);
void activation_cache_clear(activation_cache *cache);

#endif
