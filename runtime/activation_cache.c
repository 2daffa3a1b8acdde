#include "runtime/activation_cache.h"

packed_input packed_input_of(const qc_array *x, const model_placement *where, int64_t width) {
    return (packed_input){.placement = where,
                          .width = width,
                          .source = x->tensor,
                          .version = x->storage->version,
                          .identity = x->identity};
}

/* The index of the entry with this key, or else the count. */
static int32_t index_of(const activation_cache *cache, const packed_input *key) {
    int32_t index = 0;
    for (; index < cache->count; index++) {
        const packed_input *entry = &cache->entries[index];
        if (entry->placement == key->placement && entry->width == key->width &&
            entry->source.data == key->source.data && entry->version == key->version &&
            tensor_same_shape(&entry->source, &key->source)) {
            break;
        }
    }
    return index;
}

const packed_input *activation_cache_find(const activation_cache *cache,
                                          const packed_input *wanted) {
    int32_t index = index_of(cache, wanted);
    if (index == cache->count || cache->entries[index].identity != wanted->identity) {
        return NULL;
    }
    return &cache->entries[index];
}

/* Overwrites the entry at `index` by moving the more recent ones down. */
static void put_first(activation_cache *cache, int32_t index, packed_input entry) {
    memmove(cache->entries + 1, cache->entries, (size_t)index * sizeof entry);
    cache->entries[0] = entry;
}

void activation_cache_touch(activation_cache *cache, const packed_input *found) {
    put_first(cache, (int32_t)(found - cache->entries), *found);
}

static void free_entry(packed_input *entry) {
    identity_release(entry->identity);
    qc_array_free(entry->codes);
    qc_array_free(entry->norms);
}

void activation_cache_store(activation_cache *cache, packed_input *made) {
    int32_t index = (int32_t)min_i64(index_of(cache, made), cache->capacity - 1);
    identity_retain(made->identity);
    if (index < cache->count) {
        free_entry(&cache->entries[index]);
    } else {
        cache->count++;
    }
    put_first(cache, index, *made);
    made->codes = NULL;
    made->norms = NULL;
}

void activation_cache_clear(activation_cache *cache) {
    while (cache->count > 0) {
        free_entry(&cache->entries[--cache->count]);
    }
}
