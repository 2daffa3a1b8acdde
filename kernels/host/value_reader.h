/* Reading the scales, zero points and minima of any groupwise format. A format that keeps them
 * among bytes repeats a short pattern, which its `locate` shows, and which is then followed without
 * a call for each value. */
#ifndef KERNELS_HOST_VALUE_READER_H
#define KERNELS_HOST_VALUE_READER_H

#include "formats/format.h"
#include "kernels/host/primitives.h"

enum {
    LONGEST_VALUE_PATTERN = 16
};

typedef struct value_reader {
    plane_role role;
    int32_t period;      /* the values in the pattern; 0 if there is none */
    int64_t stride_bits; /* from one repetition to the next, along the rows of the plane */
    bit_place places[LONGEST_VALUE_PATTERN];
    float meanings[UINT8_MAX + 1]; /* of the stored bits, in a field of at most 8 */
} value_reader;

/* It reads no data, but takes time in proportion to N + K, so call it once for a layer. */
void value_reader_init(value_reader *reader, const packed_layer *layer, plane_role role);

/* Gives what read_value_rows does. */
void value_reader_read(const value_reader *reader, const packed_layer *layer,
                       const host_primitives *use, int64_t first, int64_t count, float *values);

#endif
