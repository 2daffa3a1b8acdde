/* The x of a product, which may arrive as codes and scales, or become those inside the kernel. */
#ifndef VERIFY_DIAGNOSIS_QUANTIZED_X_H
#define VERIFY_DIAGNOSIS_QUANTIZED_X_H

#include "verify/diagnosis/call_model.h"

/* x = (level - zero) * (scale * tensor_scale). */
typedef struct x_parts {
    double level, zero, scale, tensor_scale;
} x_parts;

/* Gives the model of a product HAS_X_SCALES if its x is quantized, and QUANTIZES_X if the kernel
 * does that. `contract` may be NULL. False if memory ran out. */
bool open_quantized_x(const qc_contract *contract, call_model *s);
void free_quantized_x(call_model *s);
/* To be called after the call's x has been rewritten. */
void forget_quantized_x(const call_model *s);

/* The value that a sound kernel multiplies by the weights. */
double model_x(const call_model *s, int64_t m, int64_t k);

/* The rest needs HAS_X_SCALES. */

/* The K weights of output n, valid until the next call. */
const float *model_weight_row(const call_model *s, int64_t n);

x_parts x_parts_at(const call_model *s, int64_t m, int64_t k);
/* Those of the block with this index, with a level of 0. An index past the last gives the last. */
x_parts x_parts_of_block(const call_model *s, int64_t index);

static inline double x_value(x_parts x) {
    return (float)((x.level - x.zero) * (float)(x.scale * x.tensor_scale));
}

/* Makes the call's x all zeros, with scales of 1 if it has those. Returns the value, as a sound
 * kernel takes it, that `put_lone_x` gives an element; or 0 if none is exact. */
double clear_x(const call_model *s);
void put_lone_x(const call_model *s, int64_t m, int64_t k);

#endif
