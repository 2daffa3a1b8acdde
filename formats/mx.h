/* OCP microscaling: E2M1 or E4M3 codes in order, and an E8M0 scale for each 32. */
#ifndef FORMATS_MX_H
#define FORMATS_MX_H

#include "formats/layout.h"

enum {
    MX_CODES,
    MX_SCALES
};

enum {
    MX_GROUP_SIZE = 32
};

FORMAT_FUNCTION bit_place mx_locate(const layer_dims *dims, int32_t code_bits, plane_role role,
                                    int64_t row, int64_t column) {
    if (role == ROLE_CODE) {
        return place_of_element(MX_CODES, row * dims->k + column, code_bits);
    }
    return place_of_element(MX_SCALES, row * dims->row_groups + column, BYTE_BITS);
}

FORMAT_FUNCTION bit_place mxfp4_locate(const layer_dims *dims, plane_role role, int64_t row,
                                       int64_t column) {
    return mx_locate(dims, NIBBLE_BITS, role, row, column);
}

FORMAT_FUNCTION bit_place mxfp8_locate(const layer_dims *dims, plane_role role, int64_t row,
                                       int64_t column) {
    return mx_locate(dims, BYTE_BITS, role, row, column);
}

#endif
