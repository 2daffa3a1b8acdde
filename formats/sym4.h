/* Symmetric INT4: rows of two's complement nibbles, and f32 scales [N, G]. */
#ifndef FORMATS_SYM4_H
#define FORMATS_SYM4_H

#include "formats/layout.h"

enum {
    SYM4_CODES,
    SYM4_SCALES
};

FORMAT_FUNCTION bit_place sym4_locate(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    if (role == ROLE_CODE) {
        return place_of_element(SYM4_CODES, row * dims->k + column, dims->bits);
    }
    return place_of_element(SYM4_SCALES, row * dims->row_groups + column,
                            float_bits(dims->scale_dtype));
}

#endif
