/* Products whose x is quantized, by the kernel or beforehand, and that quantizer alone. Each has
 * one flaw, or takes one liberty, or neither. */
#ifndef TESTS_SPECIMENS_X_KERNELS_H
#define TESTS_SPECIMENS_X_KERNELS_H

#include "tests/specimens/block_quantizers.h"

typedef enum x_habit {
    PLAIN,
    /* In finding a scale */
    SKIPS_LAST_LANE,
    SKIPS_LANES_5_AND_22,
    SKIPS_UPPER_LANES,
    SKIPS_TAIL,
    LACKS_ABS,
    SHARES_IN_PAIRS,
    SHARES_IN_ROW,
    SHARES_IN_TENSOR,
    DIVIDES_BY_128,
    DIVIDES_BY_127_AND_A_HALF,
    KEEPS_SCALE_IN_BF16,
    KEEPS_POWER_OF_TWO,
    ROUNDS_EXPONENT_UP,
    FLOORS_MAXIMUM,
    ADDS_EPSILON,
    DIVIDES_BY_ZERO,
    TRUNCATES_ZERO_POINT,
    /* In finding a code */
    TRUNCATES,
    TIES_GO_AWAY,
    LACKS_CLAMP,
    CLAMPS_TO_240,
    FLUSHES_CODES,
    MULTIPLIES,
    DIVIDES_ROUGHLY,
    SKIPS_ONE_ROW,
    /* In using them */
    TAKES_EARLIER_SCALE,
    TRANSPOSES_SCALES,
    INDEXES_FOR_TALLER_TILE,
    SPILLS_SIGNIFICAND,
    DROPS_SCALE,
    DROPS_TENSOR_SCALE,
    DROPS_ZERO_POINT,
    ADDS_ZERO_POINT,
    TAKES_FIRST_ZERO_POINT,
    READS_UNSIGNED,
    READS_FNUZ,
    SWAPS_NIBBLES,
    ASSERTS_ALIGNMENT,
    DECODES_TO_16_BITS
} x_habit;

typedef enum x_element {
    INT8,
    UINT8,
    E4M3,
    MXFP8,
    MXFP4,
    NVFP4,
    Q8_0,
    Q8_K
} x_element;

enum {
    ROW = -1,
    TENSOR = -2
};

typedef struct x_steps {
    product_steps product; /* first, since run_product takes the context for one */
    x_element element;
    int64_t block; /* a length, ROW or TENSOR */
    x_habit habit;
} x_steps;

/* What the call in progress has made of x: [m, k] each. x is (level - zero) * scale. */
typedef struct x_operand {
    float *level, *zero, *scale;
} x_operand;

extern x_operand quantized;

/* The `edit_x` of an x_steps. */
void take_quantized_x(const column *c);
qc_status run_x_product(const qc_call *call, qc_error *error);
/* `quantize_activations`, whose context is an x_steps. */
qc_status run_x_quantizer(const qc_call *call, qc_error *error);

#endif
