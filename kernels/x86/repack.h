/* Preparing a layer of any groupwise format for the one family of kernels. */
#ifndef KERNELS_X86_REPACK_H
#define KERNELS_X86_REPACK_H

#include "kernels/host/groupwise.h"
#include "kernels/x86/blocks.h"

typedef struct repacked_layer {
    repacked_weights weights;
    const int32_t *order; /* the inputs by group; NULL if they are in that order already */
    bool finite;          /* every term is, and no weight can overflow */
    qc_dtype step_dtype;  /* to which the scales and zero points were rounded */
    qc_dtype x_dtype;     /* of the call that was prepared */
    kept_inputs kept;
} repacked_layer;

/* The layer's groups, cut into runs that start at the same inputs in every row. They are the groups
 * themselves unless those cross rows. */
input_groups common_runs(const host_layer *layer);

int64_t most_segments(const host_layer *layer);

qc_status repack_layer(const qc_call *call, void **state, qc_error *error);

#endif
