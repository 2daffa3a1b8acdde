/* GPTQ: codes are packed along K, one output to a column of words. Scales are [G, N], and zero
 * points are packed along N. */
#ifndef FORMATS_GPTQ_H
#define FORMATS_GPTQ_H

#include "formats/layout.h"

enum {
    GPTQ_CODES,
    GPTQ_ZEROS,
    GPTQ_SCALES,
    GPTQ_GROUP_INDEX
};

FORMAT_FUNCTION bit_place gptq_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    if (role == ROLE_CODE) {
        return place_in_column(GPTQ_CODES, column, dims->bits, row, dims->n);
    }
    int64_t index = column * dims->n + row;
    if (role == ROLE_ZERO) {
        /* Each row of qzeros fills whole words, so together they are one stream. */
        return place_of_element(GPTQ_ZEROS, index, dims->bits);
    }
    return place_of_element(GPTQ_SCALES, index, float_bits(dims->scale_dtype));
}

#endif
