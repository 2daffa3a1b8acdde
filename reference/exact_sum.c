#include "reference/exact_sum.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

enum {
    DIGIT_BITS = 32,
    LOWEST_EXPONENT = -768,
    /* A term adds less than 2^32 to a digit, so this many cannot overflow one. */
    TERMS_PER_CARRY = 1 << 30,
    TOP = EXACT_SUM_DIGITS - 1
};
#define DIGIT_MASK 0xffffffff

/* Leaves every digit in [0, 2^32) but the top one, which takes the sign. */
static void carry(exact_sum *sum) {
    for (int i = 0; i < TOP; i++) {
        sum->digits[i + 1] += sum->digits[i] >> DIGIT_BITS;
        sum->digits[i] &= DIGIT_MASK;
    }
    sum->terms_since_carry = 0;
}

static inline void add_term(exact_sum *sum, double term) {
    if (term == 0) {
        return;
    }
    if (!isfinite(term)) {
        sum->non_finite += term;
        return;
    }
    uint64_t bits;
    memcpy(&bits, &term, sizeof bits);
    uint64_t significand = (bits & ((UINT64_C(1) << 52) - 1)) | UINT64_C(1) << 52;
    unsigned position = (unsigned)(bits >> 52 & 0x7ff) - 1075 - LOWEST_EXPONENT;
    unsigned shift = position % DIGIT_BITS;
    uint64_t upper = significand >> (DIGIT_BITS - shift);
    int64_t sign = 1 - 2 * (int64_t)(bits >> 63);

    int64_t *digit = &sum->digits[position / DIGIT_BITS];
    digit[0] += sign * (int64_t)(significand << shift & DIGIT_MASK);
    digit[1] += sign * (int64_t)(upper & DIGIT_MASK);
    digit[2] += sign * (int64_t)(upper >> DIGIT_BITS);
    if (++sum->terms_since_carry == TERMS_PER_CARRY) {
        carry(sum);
    }
}

void exact_sum_add(exact_sum *sum, double term) {
    add_term(sum, term);
}

void exact_sum_add_products(exact_sum *sum, const float *a, const float *b, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        add_term(sum, (double)a[i] * b[i]);
    }
}

/* Replaces the sum with its magnitude, carried, and returns its sign. */
static double take_sign(exact_sum *sum) {
    carry(sum);
    if (sum->digits[TOP] >= 0) {
        return 1;
    }
    for (int i = 0; i <= TOP; i++) {
        sum->digits[i] = -sum->digits[i];
    }
    carry(sum);
    return -1;
}

void exact_sum_multiply(exact_sum *sum, float factor) {
    if (sum->non_finite != 0 || !isfinite(factor)) {
        *sum = (exact_sum){.non_finite = exact_sum_value(sum) * factor};
        return;
    }
    double signed_factor = take_sign(sum) * factor;
    exact_sum product = {0};
    for (int i = 0; i <= TOP; i++) {
        if (sum->digits[i] != 0) {
            /* Half a digit times an f32 value fits a double. */
            double unit = ldexp(signed_factor, LOWEST_EXPONENT + i * DIGIT_BITS);
            add_term(&product, (double)(sum->digits[i] & 0x0000ffff) * unit);
            add_term(&product, (double)(sum->digits[i] & 0xffff0000) * unit);
        }
    }
    *sum = product;
}

double exact_sum_value(const exact_sum *sum) {
    if (sum->non_finite != 0) {
        return sum->non_finite;
    }
    exact_sum magnitude = *sum;
    double sign = take_sign(&magnitude);
    int top = TOP;
    while (top >= 2 && magnitude.digits[top] == 0) {
        top--;
    }
    if (top < 2) {
        return 0; /* no term reaches the two lowest digits */
    }

    unsigned __int128 leading = 0;
    for (int i = top; i >= top - 2; i--) {
        leading = leading << DIGIT_BITS | (uint64_t)magnitude.digits[i];
    }
    int length = 2 * DIGIT_BITS + 64 - __builtin_clzll(magnitude.digits[top]);
    int dropped = length - 53;
    uint64_t kept = (uint64_t)(leading >> dropped);
    bool inexact = (unsigned __int128)kept << dropped != leading;
    for (int i = 0; i < top - 2; i++) {
        inexact |= magnitude.digits[i] != 0;
    }
    return sign *
           ldexp((double)(kept | inexact), LOWEST_EXPONENT + (top - 2) * DIGIT_BITS + dropped);
}
