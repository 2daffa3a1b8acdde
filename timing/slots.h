/* The device memory of the tensors that change from call to call. A slot holds one call's inputs
 * and outputs. */
#ifndef TIMING_SLOTS_H
#define TIMING_SLOTS_H

#include "base/random.h"
#include "dispatch/staging.h"
#include "timing/workload.h"

typedef struct slots {
    /* Set by the caller. */
    const workload *work;
    void *stream;
    staging memory; /* only its device */
    rng random;
    bool own_outputs; /* then one slot serves for all outputs, which pass through it */

    size_t count;
    char *inputs[QC_MAX_INPUTS]; /* NULL for an input that is not sliced */
    /* Off the host, inputs are made here, out of the kernel's sight, and copied in at once. */
    char *pending[QC_MAX_INPUTS];
    char *outputs[QC_MAX_OUTPUTS];
} slots;

enum {
    TENSOR_ALIGNMENT = 256
};

/* A tensor's bytes, rounded up so that the next one is aligned. */
size_t padded_bytes(const qc_tensor *tensor);

/* How many slots in a row share the memory of x. Their rows overlap those of the same and the next
 * number in the others, so slices can be planted only in every second row. */
size_t slots_sharing(const slots *s);
/* About what each slot takes. */
size_t slot_bytes(const slots *s);

/* `s` is fit for slots_release even on failure. */
qc_status slots_allocate(slots *s, size_t count, qc_error *error);
void slots_release(slots *s);

/* Points the call's sliced inputs, and its outputs unless it makes its own, at the slot. */
void slots_bind(const slots *s, size_t slot, qc_call *call);

/* Each of these three acts on `count` slots from `first` on. Off the host, `first` is 0. */

/* Makes new filler. */
qc_status slots_scramble(slots *s, size_t first, size_t count, qc_error *error);
qc_status slots_poison(const slots *s, size_t first, size_t count, qc_error *error);
/* Queues the copies that show the kernel what was scrambled and planted. The host needs none. */
qc_status slots_publish(const slots *s, size_t count, qc_error *error);

/* Puts slice `from` of the probe in the place of slice `to` of the slot. */
qc_status slots_plant(const slots *s, size_t slot, int64_t to, int64_t from, qc_error *error);
/* Copies slice `from` of the slot's outputs to slice `to` of `answers`, which have the shapes of
 * the probe's outputs. An output that is not sliced is copied whole. */
qc_status slots_collect(const slots *s, size_t slot, int64_t from, const qc_tensor *answers,
                        int64_t to, qc_error *error);

#endif
