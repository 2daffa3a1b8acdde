/* Putting a layer into a call. */
#ifndef FORMATS_CALL_H
#define FORMATS_CALL_H

#include "formats/format.h"

/* False if `name` is NULL. */
bool op_has_param(const qc_op_info *op, const char *name);
bool op_has_input(const qc_op_info *op, const char *name);

/* Sets each parameter of the operation that the format's `params` explain. */
void format_set_params(const weight_format *format, const layer_dims *dims, const qc_op_info *op,
                       qc_call *call);

/* Sets those parameters, and each of the layer's tensors that is an input of the operation. */
void packed_layer_set_call(const packed_layer *layer, const qc_op_info *op, qc_call *call);

/* The type of the bias that goes with the layer. */
qc_dtype packed_layer_bias_dtype(const packed_layer *layer);

#endif
