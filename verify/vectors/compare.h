#ifndef VERIFY_VECTORS_COMPARE_H
#define VERIFY_VECTORS_COMPARE_H

#include "verify/vectors/sum_bound.h"

/* Whether `expected` has exactly the planned call's outputs, with their dtypes and shapes. */
bool outputs_are_as_planned(const qc_call *call, const qc_argument *expected, qc_error *why);

/* Compares `actual`, which is in the order of the call's outputs, bit for bit or, given `bounds`,
 * within them. Any NaN matches any NaN. */
bool outputs_match(const qc_call *call, const qc_tensor *actual, const qc_argument *expected,
                   const sum_bound *bounds, qc_error *why);

#endif
