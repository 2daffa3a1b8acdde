/* SplitMix64. Integer draws are the same on every machine, so a seed replays a case. Draw only
 * once in an expression: compilers evaluate operands in different orders. */
#ifndef BASE_RANDOM_H
#define BASE_RANDOM_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct rng {
    uint64_t state;
} rng;

static inline uint64_t rng_next(rng *generator) {
    uint64_t z = generator->state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* Different streams of one seed are independent, so rows can be drawn in parallel. */
static inline rng rng_seeded(uint64_t seed, uint64_t stream) {
    rng mixer = {seed};
    mixer.state = rng_next(&mixer) ^ stream;
    return (rng){rng_next(&mixer)};
}

/* In [0, bound), for bound >= 1. */
static inline int64_t rng_below(rng *generator, int64_t bound) {
    return (int64_t)((unsigned __int128)rng_next(generator) * (uint64_t)bound >> 64);
}

/* In [low, high]. */
static inline int64_t rng_between(rng *generator, int64_t low, int64_t high) {
    return low + rng_below(generator, high - low + 1);
}

static inline bool rng_bool(rng *generator) {
    return rng_next(generator) >> 63;
}

/* In [0, 1). */
static inline double rng_uniform(rng *generator) {
    return (double)(rng_next(generator) >> 11) * 0x1p-53;
}

/* Mean 0 and variance 1, by the Box-Muller transform. */
static inline float rng_gaussian(rng *generator) {
    uint64_t bits = rng_next(generator);
    float radius = sqrtf(-2.0f * logf((float)((bits >> 40) + 1) * 0x1p-24f));
    return radius * cosf((float)(bits & 0xffffff) * (float)(2 * M_PI * 0x1p-24));
}

#endif
