/* The exact probes of verify/probes, for the products that take their tables as inputs:
 *
 *     x[m, k] = a_table[a[m, k]] * norm[m]        W[n, k] = w_table[w[n, k]] * scale[n]
 *
 * An operation that takes x or W dense gets it multiplied out. */
#ifndef VERIFY_OPERATIONS_TABLE_PROBES_H
#define VERIFY_OPERATIONS_TABLE_PROBES_H

#include "verify/operations/operation.h"

bool table_probe_is_exact(const target *t, const check_case *c);

/* Writes every input of the call but w_int8. */
qc_status table_probe_fill(const target *t, const check_case *c, const qc_call *call,
                           qc_error *error);

#endif
