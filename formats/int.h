/* The integers of compressed-tensors: each row of codes is packed along K and padded to whole
 * words. Scales are [N, G], and zero points are packed along N, down each column of words. */
#ifndef FORMATS_INT_H
#define FORMATS_INT_H

#include "formats/layout.h"

enum {
    INT_CODES,
    INT_SCALES,
    INT_ZEROS,
    INT_GROUP_INDEX
};

FORMAT_FUNCTION int64_t int_words_for(const layer_dims *dims, int64_t fields) {
    return (fields * dims->bits + WORD_BITS - 1) / WORD_BITS;
}

FORMAT_FUNCTION bit_place int_locate(const layer_dims *dims, plane_role role, int64_t row,
                                     int64_t column) {
    if (role == ROLE_CODE) {
        int64_t row_start = row * int_words_for(dims, dims->k) * WORD_BITS;
        return place_at(INT_CODES, row_start + column * dims->bits, dims->bits);
    }
    if (role == ROLE_ZERO) {
        return place_in_column(INT_ZEROS, row, dims->bits, column, dims->row_groups);
    }
    return place_of_element(INT_SCALES, row * dims->row_groups + column,
                            float_bits(dims->scale_dtype));
}

#endif
