/* The ways to round a value to a quantizer's levels. */
#ifndef VERIFY_DIAGNOSIS_LEVEL_ROUNDING_H
#define VERIFY_DIAGNOSIS_LEVEL_ROUNDING_H

#include "formats/layout.h"

typedef enum level_rounding {
    ROUND_TIES_EVEN,
    ROUND_TIES_AWAY,
    ROUND_TIES_TOWARD_ZERO,
    ROUND_TIES_UP,
    ROUND_TIES_DOWN,
    ROUND_TOWARD_ZERO,
    ROUND_DOWN,
    ROUND_UP,
    ROUND_HALF_ADDED /* and the sum truncated */
} level_rounding;

extern const char *const level_roundings[];

/* A kernel adds the `offset` of its codes in f32, which itself rounds. */
float round_whole(float value, level_rounding rule, int32_t offset);
/* These two go on past the largest value, as if the type did. */
float round_minifloat(float value, int least_exponent, int fraction_bits, level_rounding rule);
float round_e4m3(float value, level_rounding rule);
/* It stops at both ends. */
float round_to_table(const float table[TABLE_LEVELS], float value, level_rounding rule);

#endif
