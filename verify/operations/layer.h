/* Cases that take their weights from a checkpoint's layer. */
#ifndef VERIFY_OPERATIONS_LAYER_H
#define VERIFY_OPERATIONS_LAYER_H

#include "verify/loaded_layer.h"
#include "verify/operations/operation.h"

/* Gives the case the N, K, width and group size of the target's layer. False if the operation has
 * nothing to do with that layer. */
bool fit_case_to_layer(const target *t, check_case *c);

/* If the target has a layer, copies each of its tensors over the input of the same name. */
void adopt_layer(const target *t, const qc_call *call);
/* The same for one tensor, converting between floating-point types. Either may be absent. */
void adopt_tensor(const target *t, const char *name, const qc_tensor *input);

/* The options without which a call would lack one of the layer's tensors. */
uint32_t options_of_layer(const qc_loaded_layer *layer);

bool layer_is(const qc_loaded_layer *layer, const char *variant);
bool layer_is_plain(const qc_loaded_layer *layer);

#endif
