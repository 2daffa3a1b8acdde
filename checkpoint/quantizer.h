/* What a format's `quantize` works with. It is called twice for a layer, and the first time, while
 * the files are planned, no tensor has data. */
#ifndef CHECKPOINT_QUANTIZER_H
#define CHECKPOINT_QUANTIZER_H

#include "checkpoint/format.h"

enum {
    DEFAULT_GROUP_SIZE = 128
};

struct quantizer {
    const qc_quantize_options *options; /* with `bits` filled in */
    const qc_backend *backend;
    bool planning;
    pool *memory; /* lasts for all layers */
    void *cache;  /* the format's own, in `memory` */
};

/* qc_run, or qc_plan while planning. */
static inline qc_status quantizer_run(const quantizer *self, qc_call *call, qc_error *error) {
    return self->planning ? qc_plan(call, error) : qc_run(self->backend, call, NULL, error);
}

/* Runs the operation `op` on `weight` and the layer's tensors, and gives the layer its outputs. */
qc_status quantizer_apply(const quantizer *self, const char *op, const qc_tensor *weight,
                          qc_loaded_layer *layer, qc_error *error);

/* The same for a call that the caller has started. */
qc_status quantizer_finish_call(const quantizer *self, qc_call *call, const qc_tensor *weight,
                                qc_loaded_layer *layer, qc_error *error);

/* The `quantize` of a format whose operation of that name gives the layer's tensors. */
qc_status quantizer_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                             qc_error *error);

/* The two steps of a format whose `quantize` gives plain codes `q` and `zeros`, for its `pack`. */
qc_status quantizer_round(const quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error);
qc_status quantizer_pack(const quantizer *self, qc_loaded_layer *layer, qc_error *error);

/* The group size that was asked for, for rows of `k` weights. */
static inline int64_t chosen_group_size(const qc_quantize_options *options, int64_t k) {
    if (options->group_size == -1) {
        return k;
    }
    return options->group_size == 0 ? DEFAULT_GROUP_SIZE : options->group_size;
}

/* The `choose` of a format whose groups divide K. */
bool choose_whole_groups(const qc_quantize_options *options, qc_stored_layer *layer,
                         qc_error *reason);

/* The largest power of two that divides `count`. */
static inline int64_t largest_power_dividing(int64_t count) {
    return count & -count;
}

#endif
