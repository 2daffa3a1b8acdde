#ifndef BASE_CALL_H
#define BASE_CALL_H

#include <quantcheck/kernel.h>

/* Gives `param` the value of `given`, and keeps its name and kind. A whole number also serves as a
 * real or a bool. Text is not copied. */
qc_status param_assign(qc_param *param, const qc_param *given, qc_error *error);

#endif
