/* The floats of 8 bits or fewer, from their definitions. */
#ifndef REFERENCE_MINIFLOAT_H
#define REFERENCE_MINIFLOAT_H

#include <stdint.h>

#define LARGEST_E4M3 448.0f
#define LARGEST_E2M1 6.0f

float decode_e4m3(uint8_t code);
float decode_e2m1(uint8_t code);
float decode_e8m0(uint8_t code);

/* Each takes the nearest value, and at a tie the even code. It stops at the largest finite value,
 * and keeps the sign bit. `value` is not a NaN. */
uint8_t encode_e4m3(float value);
uint8_t encode_e2m1(float value);

/* For an exponent from -127 to 127. */
uint8_t encode_e8m0_exponent(int exponent);

#endif
