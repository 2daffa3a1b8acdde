/* The rule of exactness, for a case as it stands.
 *
 * The terms of one output are whole multiples of one power of two, its unit. Their sum is exact in
 * any order if their magnitudes add up to at most 2^p units, where p is the width of the narrowest
 * place that holds a part of it. An output with a single term needs no unit: it is exact wherever
 * the term fits, and where it is rounded only once it is the same in every kernel. */
#ifndef VERIFY_PROBES_SCALED_AUDIT_H
#define VERIFY_PROBES_SCALED_AUDIT_H

#include "verify/probes/drawing.h"
#include "verify/probes/scaled/scaled.h"

enum {
    AUDIT_ROWS = 5 /* of K floats each, which the audit works in */
};

typedef enum audit_rule {
    RULE_OPERANDS,    /* x, W, the scales and their products fit each type they may pass through */
    RULE_F32_SUM,     /* with x * code, x * zero point and x * minimum summed apart */
    RULE_X_ZERO_SUM,  /* the same for the codes and the zero point of x */
    RULE_NARROW_SUM,  /* in the output or a 16-bit accumulator */
    RULE_RUNNING_SUM, /* in each span of a tensor core's sum */
    RULE_BLOCK_SUM,   /* of a block of x, where that is kept in f16 */
    RULE_RANGE,       /* nothing overflows, underflows or leaves the declared range of scales */
    RULE_COUNT
} audit_rule;

/* Powers of two by which to move x and W. They change no significand. */
typedef struct operand_move {
    int x, w;
} operand_move;

enum {
    FARTHEST_MOVE = 280
};

/* What a probe asks of the audit. */
typedef struct audit_request {
    bool has_exact_output; /* so that no error is rounded away; otherwise y may round once */
    /* The scales have more bits than x's type, and no two terms share one. */
    bool has_wide_scales;
    bool exceeds_running_sum; /* on purpose; the answer allows for the loss */
    /* The audit comes as near to this as the range allows: first in x, unless only `w` is set. */
    operand_move wanted;
} audit_request;

typedef struct audit_result {
    audit_rule broken; /* RULE_COUNT if the case is exact, once it has been moved */
    double excess; /* the factor by which it is over the broken rule's limit, if that is known */
    operand_move move;
} audit_result;

/* Reads the operands' x, codes, planes, merged scales and bias. */
audit_result audit_case(const probe_operands *o, const audit_request *request);

/* Of some values: no bit of any is below `finest`, and no magnitude above `greatest`. */
typedef struct bit_extent {
    double finest, greatest;
} bit_extent;

static inline bit_extent both(bit_extent a, bit_extent b) {
    return (bit_extent){fmax(a.finest, b.finest), fmin(a.greatest, b.greatest)};
}

/* What the audit leaves to a single term's weight, and to its scale, beside x as it stands. */
typedef struct weight_room {
    bit_extent weights, scales;
    bit_extent block_scales; /* the magnitudes that the contract declares */
    double least_weight;
} weight_room;

weight_room room_for_weights(const probe_operands *o);
/* What every type holds that an operand may pass through. */
bit_extent operand_extent(const probe_operands *o);
int operand_digits(const probe_operands *o);

/* The least that the largest value of a block may be, in a kernel that quantizes x. Quantizers put
 * a floor under it, or add a little to it. The range probes go down to 1, and allow for that. */
float least_pin(const probe_operands *o);

enum {
    F32_DIGITS = 24,
    F32_FRACTION = (1 << (F32_DIGITS - 1)) - 1
};

/* The most significant bits of the floats whose bits have been or-ed together. */
static inline int digits_in(uint32_t bits) {
    return F32_DIGITS - __builtin_ctz(bits | (F32_FRACTION + 1u));
}

static inline int digits_of(float value) {
    return digits_in(f32_bits(value));
}

/* Cuts a normal value, toward zero, to so many significant bits. */
static inline float with_digits(float value, int digits) {
    return f32_from_bits(f32_bits(value) & UINT32_MAX << (F32_DIGITS - digits));
}

/* The value of the lowest bit that is set; 0 for 0. It has no branch, so loops vectorize. */
static inline float lowest_bit(float value) {
    uint32_t bits = f32_bits(fabsf(value));
    uint32_t has_fraction = -(uint32_t)((bits & F32_FRACTION) != 0);
    return fabsf(value) - f32_from_bits(bits & (bits - 1) & has_fraction);
}

/* These vectorize, which fmaxf and fminf do not. */
static inline float larger(float a, float b) {
    return a > b ? a : b;
}

static inline float smaller(float a, float b) {
    return a < b ? a : b;
}

#endif
