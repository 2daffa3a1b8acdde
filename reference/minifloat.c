#include "reference/minifloat.h"

#include <math.h>

typedef struct minifloat {
    int fraction_bits, exponent_bias;
    int sign;         /* the code's top bit */
    int largest_code; /* a magnitude above it is NaN */
} minifloat;

static const minifloat E4M3 = {
    .fraction_bits = 3, .exponent_bias = 7, .sign = 0x80, .largest_code = 0x7e};
static const minifloat E2M1 = {
    .fraction_bits = 1, .exponent_bias = 1, .sign = 0x8, .largest_code = 0x7};

enum {
    SCALE_BIAS = 127,
    SCALE_NAN = 255
};

static float magnitude_of(const minifloat *type, int code) {
    int exponent = code >> type->fraction_bits;
    int significand = code % (1 << type->fraction_bits);
    if (exponent == 0) {
        exponent = 1;
    } else {
        significand += 1 << type->fraction_bits;
    }
    return (float)(significand << exponent) /
           (float)(1 << (type->exponent_bias + type->fraction_bits));
}

static float decode(const minifloat *type, int code) {
    int magnitude = code & ~type->sign;
    float value = magnitude > type->largest_code ? NAN : magnitude_of(type, magnitude);
    return code & type->sign ? -value : value;
}

/* Magnitudes ascend with their codes, so a binary search finds the first code whose upper midpoint
 * the value does not pass. */
static uint8_t encode(const minifloat *type, float value) {
    int low = 0;
    int high = type->largest_code;
    while (low < high) {
        int code = (low + high) / 2;
        float midpoint = (magnitude_of(type, code) + magnitude_of(type, code + 1)) / 2;
        if (fabsf(value) < midpoint || (fabsf(value) == midpoint && code % 2 == 0)) {
            high = code;
        } else {
            low = code + 1;
        }
    }
    return (uint8_t)(signbit(value) ? low | type->sign : low);
}

float decode_e4m3(uint8_t code) {
    return decode(&E4M3, code);
}

float decode_e2m1(uint8_t code) {
    return decode(&E2M1, code);
}

float decode_e8m0(uint8_t code) {
    return code == SCALE_NAN ? NAN : ldexpf(1, code - SCALE_BIAS);
}

uint8_t encode_e4m3(float value) {
    return encode(&E4M3, value);
}

uint8_t encode_e2m1(float value) {
    return encode(&E2M1, value);
}

uint8_t encode_e8m0_exponent(int exponent) {
    return (uint8_t)(exponent + SCALE_BIAS);
}
