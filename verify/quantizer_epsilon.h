/* Some quantizers of x add a small epsilon to a block's maximum, so that a block of zeros does not
 * give 0 / 0. That is allowed, inside a product and in a quantizer that stands alone. */
#ifndef VERIFY_QUANTIZER_EPSILON_H
#define VERIFY_QUANTIZER_EPSILON_H

/* The most that a quantizer may add. It is a little above the 1e-5 that real ones use. */
#define LARGEST_EPSILON 0x1p-16f

/* From this maximum up, that epsilon is at most half a step of f32, and the addition loses it. */
#define LEAST_EXACT_MAXIMUM 256.0f

#endif
