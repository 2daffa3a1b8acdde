/* Random draws that several kinds of checks need. */
#ifndef VERIFY_RANDOM_VALUES_H
#define VERIFY_RANDOM_VALUES_H

#include "base/random.h"

static inline float random_sign(rng *random) {
    return rng_bool(random) ? -1.0f : 1.0f;
}

static inline float power_of_two_between(rng *random, int low, int high) {
    return ldexpf(1, (int)rng_between(random, low, high));
}

/* A value in [1, 2) that needs all of `digits` significand bits. */
static inline float full_significand(rng *random, int digits) {
    int64_t least = (int64_t)1 << (digits - 1);
    return ldexpf((float)(rng_between(random, least, 2 * least - 1) | 1), 1 - digits);
}

static inline void shuffle(rng *random, int32_t *values, int64_t count) {
    for (int64_t i = count - 1; i > 0; i--) {
        int64_t j = rng_below(random, i + 1);
        int32_t value = values[i];
        values[i] = values[j];
        values[j] = value;
    }
}

#endif
