/* Rounding to E4M3 and E2M1, and the block scales that go with them. */
#ifndef KERNELS_HOST_MINIFLOAT_H
#define KERNELS_HOST_MINIFLOAT_H

#include <quantcheck/kernel.h>

typedef struct minifloat_type {
    int bits, fraction_bits;
    float least_normal, largest;
} minifloat_type;

extern const minifloat_type MINIFLOAT_E4M3, MINIFLOAT_E2M1;

/* Rounds to nearest, ties to even, and stops at the largest value. Each code gets a byte. */
void encode_minifloats(minifloat_type type, const float *values, uint8_t *codes, int64_t count);

/* The least significand of a block's largest magnitude at which the call's `scale_rule` doubles the
 * scale. */
float mx_carry(const qc_call *call, minifloat_type type);
/* The E8M0 scale of a block with this largest magnitude. */
uint8_t mx_scale_code(minifloat_type type, float carry, float largest);

/* The E4M3 nearest to `ratio` that is not 0. */
uint8_t nvfp4_scale_code(float ratio);

#endif
