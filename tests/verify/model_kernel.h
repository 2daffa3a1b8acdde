/* A product of any groupwise layer, computed in each of the ways that the contract calls correct,
 * and in some that it does not. It reads only the call, and quantizes x by itself. */
#ifndef TESTS_VERIFY_MODEL_KERNEL_H
#define TESTS_VERIFY_MODEL_KERNEL_H

#include <quantcheck/kernel.h>

typedef enum weight_route {
    NARROWED_WEIGHTS, /* the table, the product of the scales and W are rounded to x's type */
    FOLDED_OFFSETS,   /* so are code * scale and zero * scale */
    SCALED_BLOCKS,    /* each group's sum is scaled */
    SCALED_OUTPUT,    /* a scale of the whole row or tensor is applied last */
    /* These need f32 sums. */
    OFFSETS_APART, /* the codes, the zero points and the minima each have a sum of the whole row */
    CARRIED_CONSTANT,
    ROUTE_COUNT
} weight_route;

typedef enum tie_habit {
    TO_EVEN,
    AWAY_FROM_ZERO,
    TOWARD_ZERO,
    HABIT_COUNT
} tie_habit;

typedef enum model_fault {
    NO_FAULT,
    ONE_LEVEL_WRONG,
    ONE_SCALE_BYTE_WRONG,
    SUBNORMAL_CODES_FLUSHED,
    SUBNORMAL_SCALES_FLUSHED,
    SCALE_THROUGH_BF16,
    SCALE_THROUGH_X_TYPE,
    MIN_THROUGH_BF16,
    SUPER_SCALE_FOR_SUPER_MIN,
    FIRST_BLOCK_ROW_ONLY,
    UNSCALED_SUM_THROUGH_F16,
    LAST_TERM_LOST,
    TOP_ZERO_POINT_WRAPS,
    PAIRS_SATURATE,
    X_SCALE_THROUGH_BF16,
    X_SCALE_IS_A_POWER,
    MAXIMUM_SKIPS_A_LANE,
    MAXIMUM_WITHOUT_ABS,
    MAXIMUM_OF_EACH_ROW,
    SCALE_OF_TWO_BLOCKS,
    HIGH_FLOOR,
    ZERO_BLOCK_DIVIDES,
    CODES_TRUNCATED,
    SUBNORMAL_X_FLUSHED,
    NO_CLAMP
} model_fault;

typedef struct model_kernel {
    qc_contract contract; /* for `accumulate` and the quantizer's facts */
    weight_route route;
    bool truncates; /* its f32 sums */
    int64_t slices;
    bool adds_bias_after_rounding;

    bool decodes_x; /* to its type, where others multiply the codes */
    bool multiplies_by_reciprocal, adds_epsilon, rounds_exponent_up, misses_by_a_step;
    bool skips_quantizer;
    bool stops_at_127;
    tie_habit ties;
    int32_t sum_bits; /* 0, or the bits of a tensor core's sum */
    int64_t sum_span;

    model_fault fault;
} model_kernel;

/* `y` has its data. */
void model_product(const model_kernel *kernel, const qc_call *call, const qc_tensor *y);

#endif
