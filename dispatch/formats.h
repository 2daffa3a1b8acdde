#ifndef DISPATCH_FORMATS_H
#define DISPATCH_FORMATS_H

#include "reference/op.h"

qc_status operation_find(const char *format, const char *name, const operation **op,
                         qc_error *error);

/* The entry for an operation's input, or NULL. A product also takes the unpacked "q" and "zeros",
 * as weights, for kernels whose contract asks for them. */
const qc_argument_info *input_info(const operation *op, const char *name);

/* Whether any operation of the format has the parameter or, if `op` is not NULL, that one. */
bool format_has_parameter(const char *format, const char *op, const char *name);

/* The part of qc_plan that finds unknown and missing names. */
qc_status check_call_names(const qc_call *call, qc_error *error);

#endif
