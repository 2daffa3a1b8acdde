/* FP8: a byte of E4M3 for each weight, and a scale for each block of rows and columns. */
#ifndef FORMATS_FP8_H
#define FORMATS_FP8_H

#include "formats/layout.h"

enum {
    FP8_CODES,
    FP8_SCALES
};

FORMAT_FUNCTION bit_place fp8_locate(const layer_dims *dims, plane_role role, int64_t row,
                                     int64_t column) {
    if (role == ROLE_CODE) {
        return place_of_element(FP8_CODES, row * dims->k + column, BYTE_BITS);
    }
    return place_of_element(FP8_SCALES, row * dims->row_groups + column,
                            float_bits(dims->scale_dtype));
}

#endif
