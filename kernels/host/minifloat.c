#include "kernels/host/minifloat.h"

#include "base/half.h"
#include "base/sizes.h"
#include "formats/layout.h"

#include <float.h>

const minifloat_type MINIFLOAT_E4M3 = {BYTE_BITS, E4M3_FRACTION_BITS, 0x1p-6f, E4M3_LARGEST};
const minifloat_type MINIFLOAT_E2M1 = {NIBBLE_BITS, 1, 1, 6};

enum {
    F32_FRACTION_BITS = FLT_MANT_DIG - 1
};

/* From this significand up, rounding to E2M1's two bits reaches the next power of two. */
#define E2M1_CARRY 1.75f
#define LEAST_E4M3 0x1p-9f

/* An anchor whose last place is the code's does the rounding when it is added, and leaves the steps
 * in the sum's low bits. */
void encode_minifloats(minifloat_type type, const float *values, uint8_t *codes, int64_t count) {
    const int32_t least = (int32_t)f32_bits(type.least_normal);
    const int32_t largest = (int32_t)f32_bits(type.largest);
    const int32_t spare_bits = F32_FRACTION_BITS - type.fraction_bits;
    const int32_t sign = 1 << (type.bits - 1);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        int32_t bits = (int32_t)f32_bits(values[i]);
        int32_t magnitude = bits & INT32_MAX;
        magnitude = magnitude < largest ? magnitude : largest;
        int32_t binade = magnitude >> F32_FRACTION_BITS << F32_FRACTION_BITS;
        binade = binade > least ? binade : least;
        uint32_t anchor = (uint32_t)(binade + (spare_bits << F32_FRACTION_BITS));
        uint32_t sum = f32_bits(f32_from_bits((uint32_t)magnitude) + f32_from_bits(anchor));
        int32_t code = ((binade - least) >> spare_bits) + (int32_t)(sum - anchor);
        codes[i] = (uint8_t)(code | (bits < 0 ? sign : 0));
    }
}

static float significand_of(float value) {
    int exponent;
    return 2 * frexpf(value, &exponent);
}

float mx_carry(const qc_call *call, minifloat_type type) {
    const char *rule = qc_parameter(call, "scale_rule")->text;
    if (strcmp(rule, "up") == 0) {
        return nextafterf(significand_of(type.largest), INFINITY);
    }
    return strcmp(rule, "even") == 0 ? E2M1_CARRY : INFINITY;
}

uint8_t mx_scale_code(minifloat_type type, float carry, float largest) {
    if (largest == 0) {
        return 0;
    }
    int exponent = ilogbf(largest) - ilogbf(type.largest) + (significand_of(largest) >= carry);
    return (uint8_t)max_i64(exponent + E8M0_BIAS, 0);
}

uint8_t nvfp4_scale_code(float ratio) {
    uint8_t code;
    encode_minifloats(MINIFLOAT_E4M3, &(float){fmaxf(ratio, LEAST_E4M3)}, &code, 1);
    return code;
}
