#ifndef BASE_SIZES_H
#define BASE_SIZES_H

#include <stdbool.h>
#include <stdint.h>

/* False if the product does not fit. */
static inline bool size_multiply(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

/* For a >= 0 and b > 0; it cannot overflow. */
static inline int64_t ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b != 0);
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

static inline int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* Both for a >= 1 and b >= 1. */
static inline int64_t gcd_i64(int64_t a, int64_t b) {
    while (b != 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return max_i64(a, 1);
}

static inline int64_t lcm_i64(int64_t a, int64_t b) {
    return max_i64(a / gcd_i64(a, b) * b, 1);
}

static inline bool is_power_of_two(int64_t a) {
    return a > 0 && (a & (a - 1)) == 0;
}

#endif
