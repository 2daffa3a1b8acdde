/* Reading and writing the planes of a layer in host memory, a few rows at a time. */
#ifndef FORMATS_PACKING_H
#define FORMATS_PACKING_H

#include "formats/format.h"

/* Threads may write different blocks of so many rows, times the layout's `row_period`. */
enum {
    INDEPENDENT_ROWS = 64
};

/* `codes` is [count, K], for the rows from `first` on. Codes are unsigned in every format. */
void read_code_rows(const packed_layer *layer, int64_t first, int64_t count, uint8_t *codes);
/* Flips the bits that differ from `background`, which is what the tensors have been filled with:
 * all zeros, or all ones. */
void write_code_rows(const packed_layer *layer, int64_t first, int64_t count, const uint8_t *codes,
                     bool background);

/* A value of any role as it is stored, before the rounding to the layout's `step_dtype`. */
float read_plane_value(const packed_layer *layer, plane_role role, int64_t row, int64_t column);
/* `values` is [count, the plane's columns], for the plane's rows from `first` on. */
void read_value_rows(const packed_layer *layer, plane_role role, int64_t first, int64_t count,
                     float *values);
/* Rounds a float. False, with nothing written, if any other field cannot hold the value. Integers
 * are written without the field's `word_addend`, which finish_value_plane then takes off. */
bool write_plane_value(const packed_layer *layer, plane_role role, int64_t row, int64_t column,
                       float value);
void finish_value_plane(const packed_layer *layer, plane_role role);

/* Whether every zero point is 2^(bits-1). One whose tensor has no data counts as that. */
bool packed_layer_is_symmetric(const packed_layer *layer);
/* Whether it has a group index with data, and that is other than k / group_size. */
bool packed_layer_has_act_order(const packed_layer *layer);

/* The range of the values that an integer field can hold, or of a power of two's exponents. */
static inline int32_t field_least(const layout_field *field) {
    if (field->is_signed) {
        return field->addend - (1 << (field->bits - 1));
    }
    return field->wraps ? 0 : field->addend;
}

static inline int32_t field_greatest(const layout_field *field) {
    int32_t nan_codes = field->dtype == QC_E8M0;
    return field_least(field) + (1 << field->bits) - 1 - nan_codes;
}

#endif
