/* Layers of any groupwise format. */
#ifndef TESTS_CUDA_LAYERS_H
#define TESTS_CUDA_LAYERS_H

#include "base/random.h"
#include "formats/format.h"

/* Defines `format` for the statement that follows. */
#define FOR_EACH_GROUPWISE(format)                                                                 \
    for (const weight_format *(format) = next_groupwise(NULL); format;                             \
         (format) = next_groupwise(format))

/* The first if `previous` is NULL, and NULL after the last. */
const weight_format *next_groupwise(const weight_format *previous);

/* The smallest layer that is at least as large as `dims` says. Its tensors hold random bytes, and
 * its group index has whole groups in a random order. */
packed_layer random_layer(const weight_format *format, layer_dims dims, rng *generator);

/* The call owns the layer's tensors from then on. */
qc_call call_with_layer(const packed_layer *layer, const char *op);

#endif
