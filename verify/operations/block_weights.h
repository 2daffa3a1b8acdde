/* Dense weights for the quantizers that have no `grid` in their description: those that map a
 * block's largest magnitude to the largest level of a table, and ggml's. */
#ifndef VERIFY_OPERATIONS_BLOCK_WEIGHTS_H
#define VERIFY_OPERATIONS_BLOCK_WEIGHTS_H

#include "verify/operations/operation.h"

/* The range of weights that such a quantizer takes, and its steps if they are even. */
quantizer_grid block_grid(const layer_layout *layout);

/* Fills the call's "weight", and its "given_scale" if it has one. */
qc_status fill_block_weights(rng *r, data_kind kind, const layer_layout *layout,
                             const qc_call *call, qc_error *error);

#endif
