/* The suite of `quantize_activations`: docs/activations.md. */
#ifndef VERIFY_X_QUANTIZER_X_QUANTIZER_H
#define VERIFY_X_QUANTIZER_X_QUANTIZER_H

#include "formats/activations.h"
#include "verify/suite.h"

typedef enum x_probe {
    X_PROBE_PINS,
    X_PROBE_NEIGHBOURS,
    X_PROBE_ROUNDING,
    X_PROBE_TIES,
    X_PROBE_CLAMP,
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
