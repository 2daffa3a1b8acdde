/* AutoAWQ's GEMM layout: codes [K, N] and zero points [G, N] are both packed along N. Within a
 * word the even outputs come first, and then the odd ones. Scales are [G, N]. */
#ifndef FORMATS_AWQ_H
#define FORMATS_AWQ_H

#include "formats/layout.h"

enum {
    AWQ_CODES,
    AWQ_ZEROS,
    AWQ_SCALES
};

enum {
    AWQ_OUTPUTS_PER_WORD = 8
};

FORMAT_FUNCTION bit_place awq_locate(const layer_dims *dims, plane_role role, int64_t row,
                                     int64_t column) {
    if (role == ROLE_SCALE) {
        return place_of_element(AWQ_SCALES, column * dims->n + row, float_bits(dims->scale_dtype));
    }
    int64_t in_word = row % AWQ_OUTPUTS_PER_WORD;
    int64_t nibble = in_word / 2 + in_word % 2 * (AWQ_OUTPUTS_PER_WORD / 2);
    return place_of_element(role == ROLE_CODE ? AWQ_CODES : AWQ_ZEROS,
                            column * dims->n + row - in_word + nibble, dims->bits);
}

#endif
