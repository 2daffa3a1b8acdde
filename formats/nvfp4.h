/* NVFP4: E2M1 codes in order, an E4M3 scale for each 16, and an f32 scale for the tensor. */
#ifndef FORMATS_NVFP4_H
#define FORMATS_NVFP4_H

#include "formats/layout.h"

enum {
    NVFP4_CODES,
    NVFP4_SCALES,
    NVFP4_TENSOR_SCALE
};

enum {
    NVFP4_GROUP_SIZE = 16
};

FORMAT_FUNCTION bit_place nvfp4_locate(const layer_dims *dims, plane_role role, int64_t row,
                                       int64_t column) {
    if (role == ROLE_CODE) {
        return place_of_element(NVFP4_CODES, row * dims->k + column, NIBBLE_BITS);
    }
    if (role == ROLE_SCALE) {
        return place_of_element(NVFP4_SCALES, row * dims->row_groups + column, BYTE_BITS);
    }
    return place_at(NVFP4_TENSOR_SCALE, 0, WORD_BITS);
}

#endif
