#ifndef DISPATCH_FORMATS_H
#define DISPATCH_FORMATS_H

#include "reference/op.h"

qc_status operation_find(const char *format, const char *name, const operation **op,
                         qc_error *error);

/* The entry for an operation's input, or NULL. For kernels whose contract asks for them, a product
 * also takes the layer's plain arrays and the scales of a static quantizer, as weights. The
 * reference ignores both. */
const qc_argument_info *input_info(const operation *op, const char *name);

/* Whether any operation of the format has the parameter or, if `op` is not NULL, that one. */
bool format_has_parameter(const char *format, const char *op, const char *name);

/* The part of qc_plan that finds unknown and missing names. */
qc_status check_call_names(const qc_call *call, qc_error *error);

#endif
