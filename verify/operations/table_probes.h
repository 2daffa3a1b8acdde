/* The exact probes of the products whose operands come from tables:
 *
 *     x[m, k] = a_value[a[m, k]] * norm[m]        W[n, k] = w_value[w[n, k]] * scale[n]
 *
 * The values are integers times a unit, and the other factors powers of two. An operation that
 * takes x or W dense gets it multiplied out. */
#ifndef VERIFY_OPERATIONS_TABLE_PROBES_H
#define VERIFY_OPERATIONS_TABLE_PROBES_H

#include "verify/operations/operation.h"

bool table_probe_is_exact(const target *t, const check_case *c);

/* Writes every input of the call but w_int8. */
void table_probe_fill(const target *t, const check_case *c, const qc_call *call);

#endif
