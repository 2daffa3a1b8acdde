/* The suite of `quantize_activations`, whose words and facts docs/activations.md defines.
 *
 * A pin is a block's maximum that is the divisor times a power of two, which makes the block's
 * scale exact. All of these results are correct, unless the contract is `complete`:
 *  - A scale within 2^-21 of the quotient, as a reciprocal gives, or two roundings from it in a
 *    declared 16-bit type. A pinned scale is exact, unless the kernel is `approximate`.
 *  - Either code, where such a scale could carry a value across a tie.
 *  - Up to 2^-16 added to the maximum, or a floor under it of up to 2^-6; with an `x_scale_dtype`,
 *    of up to 4.
 *  - Any codes and scale that stand for zero in a block of zeros, -0 for 0, -127 for -128, and
 *    either sign of a q8_k scale.
 *
 * A complete kernel must match the reference, and refuse a NaN or an infinity. The reference
 * divides by the stored scale and rounds ties to even. For ggml's words it follows ggml's plain C,
 * which multiplies by a reciprocal, and in q8_0 and q8_1 rounds ties away from zero. */
#ifndef VERIFY_X_QUANTIZER_X_QUANTIZER_H
#define VERIFY_X_QUANTIZER_X_QUANTIZER_H

#include "formats/activations.h"
#include "verify/suite.h"

typedef enum x_probe {
    /* Codes times a power of two. The pin takes each place of a block in turn, with either sign,
     * to find a maximum that skips a lane or lacks `abs`, and a scale that is shared too widely. */
    X_PROBE_PINS,
    /* The same among blocks of zeros, to find 0/0. */
    X_PROBE_NEIGHBOURS,
    /* Pinned blocks of any values, to find truncation and flushed codes. */
    X_PROBE_ROUNDING,
    /* Values halfway between two codes, to find another rule for ties. */
    X_PROBE_TIES,
    /* Values past the largest code, under a static scale or MX's rounded-down one, to find
     * wrapping, or NaN in place of saturation. */
    X_PROBE_CLAMP,
    /* Any maximum, to find a narrowed scale, another divisor or a high floor. */
    X_PROBE_SCALE,
    /* These are for complete kernels only. */
    X_PROBE_EDGES,
    X_PROBE_BAD_NAN,
    X_PROBE_BAD_INFINITY,
    X_PROBE_COUNT
} x_probe;

/* The operation's outputs, in their order. */
enum {
    X_OUTPUT_CODES,
    X_OUTPUT_SCALES,
    X_OUTPUT_ZEROS,
    X_OUTPUT_TENSOR_SCALE,
    X_OUTPUT_COUNT
};

/* NULL past the only one. */
const check_suite *x_quantizer_suite_at(size_t index);

/* What the parameters and inputs of a planned call say. Ties are free, and nothing is approximate.
 */
activation_facts x_quantizer_facts(const qc_call *call);
/* The call's x as `outputs` give it, with the scales of a static quantizer from its inputs. */
quantized_x x_quantizer_result(const qc_call *call, const qc_tensor *outputs);

/* Consecutive elements of the contiguous x that share a scale. */
typedef struct scale_block {
    int64_t index; /* of its scale */
    int64_t start, count;
} scale_block;

/* Steps from a zeroed block to the first, and from each to the next. False after the last. */
bool scale_block_next(const activation_scheme *scheme, const qc_call *call, scale_block *block);

/* Writes the inputs of a probe before X_PROBE_EDGES. */
void x_quantizer_fill(x_probe probe, const qc_call *call, rng *random);

/* Takes the answer, or the refusal, from the reference. Unless the contract is complete, it then
 * allows whatever another order of the same steps could give. */
qc_status x_quantizer_answer(const qc_contract *contract, problem *p, qc_error *error);
qc_status x_quantizer_judge(const problem *p, const qc_tensor *outputs, judgement *j,
                            qc_error *error);

#endif
