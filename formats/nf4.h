/* The 4-bit types of bitsandbytes. Codes and blocks run on from row to row, and the first code of a
 * byte is its high nibble. */
#ifndef FORMATS_NF4_H
#define FORMATS_NF4_H

#include "formats/layout.h"

enum {
    NF4_CODES,
    NF4_ABSMAX
};

FORMAT_FUNCTION bit_place nf4_locate(const layer_dims *dims, plane_role role, int64_t row,
                                     int64_t column) {
    if (role == ROLE_CODE) {
        return place_of_element(NF4_CODES, (row * dims->k + column) ^ 1, NIBBLE_BITS);
    }
    int64_t columns = dims->k % dims->group_size == 0 ? dims->row_groups : 1;
    return place_of_element(NF4_ABSMAX, row * columns + column, WORD_BITS);
}

#endif
