/* DASH-Q: codes and groups run through W as if it were one long row. No code is split between two
 * words, so at some widths the top bits of each word are spare. Zero points are floats. */
#ifndef FORMATS_DASHQ_H
#define FORMATS_DASHQ_H

#include "formats/layout.h"

enum {
    DASHQ_CODES,
    DASHQ_SCALES,
    DASHQ_ZEROS
};

FORMAT_FUNCTION bit_place dashq_locate(const layer_dims *dims, plane_role role, int64_t row,
                                       int64_t column) {
    if (role == ROLE_CODE) {
        int64_t per_word = WORD_BITS / dims->bits;
        int64_t index = row * dims->k + column;
        return place_at(DASHQ_CODES, index / per_word * WORD_BITS + index % per_word * dims->bits,
                        dims->bits);
    }
    bool groups_cross_rows = dims->row_groups * dims->group_size != dims->k;
    int64_t index = groups_cross_rows ? row : row * dims->row_groups + column;
    if (role == ROLE_ZERO) {
        return place_of_element(DASHQ_ZEROS, index, float_bits(dims->zero_dtype));
    }
    return place_of_element(DASHQ_SCALES, index, float_bits(dims->scale_dtype));
}

#endif
