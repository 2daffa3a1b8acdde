/* The inside of a qc_array. */
#ifndef RUNTIME_ARRAY_H
#define RUNTIME_ARRAY_H

#include <quantcheck/array.h>

#include <stdatomic.h>

/* Stands for one array. Whoever holds a reference keeps its address from being used for another,
 * without keeping the array's memory alive. */
typedef struct identity {
    atomic_long references;
} identity;

/* Shared by an array and its reshaped views. */
typedef struct storage {
    atomic_long references;
    uint64_t version;
    bool borrowed;
} storage;

struct qc_array {
    qc_tensor tensor;
    const qc_device *device;
    storage *storage;
    identity *identity;
};

/* Whether two devices, either of which may be a wrapper, can use each other's memory. */
static inline bool same_memory(const qc_device *a, const qc_device *b) {
    return a->is_host == b->is_host && strcmp(a->name, b->name) == 0;
}

identity *identity_retain(identity *self);
void identity_release(identity *self);

#endif
