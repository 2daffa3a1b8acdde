/* Random layers of any groupwise format, made from its description. */
#ifndef TESTS_CPU_LAYERS_H
#define TESTS_CPU_LAYERS_H

#include "formats/format.h"
#include "tests/cpu/calls.h"

#define PICK(array) (array)[rng_below(&generator, (int64_t)LENGTH(array))]

/* Enumeration ends with NULL. */
const weight_format *groupwise_format_at(size_t index);

layer_dims draw_dims(const weight_format *format, qc_dtype dtype);
/* Spare bits and padding are random too. The group index, if any, shuffles even groups. */
packed_layer random_layer(const weight_format *format, layer_dims dims);
/* With scales of 1 or 2, whole zero points and short levels, a product with small integers is
 * exact. */
void make_weights_whole(const packed_layer *layer);

/* The named operation, with the layer's parameters and tensors. */
qc_call call_on(const packed_layer *layer, const char *name);

#endif
