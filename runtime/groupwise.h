/* The layer of any groupwise format. A format with a policy of its own builds on these parts. */
#ifndef RUNTIME_GROUPWISE_H
#define RUNTIME_GROUPWISE_H

#include "runtime/forward_context.h"

/* Gives a new layer the parameters of its format's product, with their defaults.
 * QC_ERROR_UNSUPPORTED if no product takes every layer, every type of x and a bias. */
qc_status groupwise_set_defaults(layer *self, qc_error *error);

/* The call of that product for x of `dtype`, with the layer's bias as it is stored. */
qc_call groupwise_product_call(const qc_call *description, qc_dtype dtype);

/* The members of groupwise_layer. */
qc_status groupwise_check(qc_call *description, qc_error *error);
qc_status groupwise_forward(forward_context *context, qc_error *error);
qc_status groupwise_load(const qc_loaded_layer *loaded, qc_call *description, qc_error *error);
qc_status groupwise_store(const layer *self, qc_stored_layer *info, qc_error *error);

#endif
