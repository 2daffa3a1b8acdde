/* How far a correct kernel's norms and codes may be from the reference's, unless it is complete.
 * These are worst cases, so they give no false alarms. */
#ifndef VERIFY_OPERATIONS_ALLOWANCE_H
#define VERIFY_OPERATIONS_ALLOWANCE_H

#include "verify/operations/operation.h"

/* The most that rounding a value of this magnitude to `dtype` can move it. */
double half_ulp(qc_dtype dtype, double magnitude);

/* Of a norm, relative to it. */
double norm_error(const target *t, const check_case *c);

/* The rows that a quantizer codes, as the reference computes them. It owns its tensors. */
typedef struct unit_rows {
    qc_tensor norms;   /* f32 [rows] */
    qc_tensor divided; /* f32 [rows, k]: each row over its norm */
    qc_tensor rotated; /* the same, rotated */
} unit_rows;

/* `call` is quantize_weight, quantize_activation or linear_int8. `units` is fit for unit_rows_free
 * even on failure. */
qc_status unit_rows_compute(const qc_call *call, unit_rows *units, qc_error *error);
void unit_rows_free(unit_rows *units);

typedef struct code_range {
    uint8_t low, code, high; /* `code` is the reference's */
} code_range;

/* Allocates one range for each value, for free(). A complete kernel's hold one code each. */
qc_status code_ranges(const target *t, const check_case *c, const qc_call *call,
                      const unit_rows *units, code_range **ranges, qc_error *error);

/* Allocates p->bound[output], f64 and zeroed. */
qc_status allocate_bound(problem *p, int output, qc_error *error);

#endif
