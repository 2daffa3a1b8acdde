#ifndef DISPATCH_CONTRACT_H
#define DISPATCH_CONTRACT_H

#include <quantcheck/ops.h>

enum {
    /* The exponents of f32's least and greatest powers of two. */
    LEAST_SCALE_EXPONENT = -149,
    GREATEST_SCALE_EXPONENT = 127,
    LEAST_SUM_BITS = 10,
    GREATEST_SUM_BITS = 24,
    GREATEST_EXPERT_ALIGNMENT = 1 << 16
};

/* Refuses values that a fact cannot have, and facts that contradict each other. */
qc_status contract_validate(const qc_contract *contract, const qc_format_info *format,
                            const char *op, qc_error *error);

/* Refuses a row of a table that makes no sense. Rows of one format may share a contract, so a fact
 * need only apply to some operation of the format. */
qc_status kernel_validate(const qc_kernel *kernel, qc_error *error);

/* The name of a declared limit that a planned call lies outside, or NULL. The kernel may still
 * decline the call for a rule of its format, or in `supports`. */
const char *contract_excluding_fact(const qc_contract *contract, const qc_call *call);

#endif
