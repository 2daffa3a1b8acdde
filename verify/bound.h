/* The error bound for a product of untidy values; bound.c derives it. It holds when the
 * signs of x are independent and even. */
#ifndef VERIFY_BOUND_H
#define VERIFY_BOUND_H

#include "base/half.h"
#include "formats/activations.h"
#include "verify/oracle.h"

static inline double unit_roundoff(qc_dtype dtype) {
    return ldexp(1, -significand_bits(dtype));
}

/* The largest constant that a kernel may add to the codes and carry through a group's sum. */
enum {
    CODE_OFFSET = 1024
};

/* What a correct kernel may do. */
typedef struct arithmetic {
    qc_dtype output;
    qc_dtype accumulate;
    qc_dtype scale; /* a third type that operands may pass through; `output` if there is none */
    /* How often a term, and each of its parts, is rounded to the narrowest of those types: by the
     * kernel and by the format's own W together. */
    int32_t weight_roundings;
    int32_t part_roundings;
    /* A constant may be added to codes of so many bits, for `group_size` terms at a time. */
    bool has_offset_codes;
    int32_t bits;
    int64_t group_size;
    /* Each column's scales were drawn on their own, and so the errors of rounding its weights. */
    bool has_independent_scales;
    bool has_uniform_rows;   /* no channel of x is larger than the others */
    running_sum running_sum; /* it counts only with 1 to 23 bits */
} arithmetic;

/* Sets expected[0], bound[0], deviation, rounding, rms_limit and unit. */
qc_status bound_product(const product *terms, const arithmetic *a, problem *p, qc_error *error);

#endif
