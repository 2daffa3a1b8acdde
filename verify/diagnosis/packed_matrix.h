/* A matrix of packed fields, such as a layer's codes or its zero points. All that is known of its
 * packing is learnt from a `locate` function. */
#ifndef VERIFY_DIAGNOSIS_PACKED_MATRIX_H
#define VERIFY_DIAGNOSIS_PACKED_MATRIX_H

#include "formats/layout.h"

/* Which fields follow one another within a word, and from one word to the next. */
typedef enum field_stream {
    STREAM_FLAT,     /* all of them, row after row with no padding */
    STREAM_OF_ROW,   /* those of one row */
    STREAM_OF_COLUMN /* those of one column */
} field_stream;

/* A row is an output, and a column an input or a group. It does not own the tensor's data. */
typedef struct packed_matrix {
    int64_t rows, columns;
    int32_t bits; /* 0 if there is no such matrix */
    field_stream stream;
    qc_tensor tensor;
    const char *name;  /* the tensor's */
    int64_t bit_count; /* likewise */
    locate_function locate;
    layer_dims dims;
    plane_role role;
    layout_field field; /* of a scale or a minimum, whose bits need decoding */

    int32_t word_bits;   /* of the tensor's elements */
    bool is_row_major;   /* a row ends in memory before the next begins */
    bool has_spare_bits; /* at the top of each word, where no whole field fits */
    /* 0 unless a word holds a whole number of fields. They are then consecutive in their stream,
     * and field_in_slot says which of them lies in each slot, from the lowest bits up. */
    int32_t slot_count;
    uint8_t field_in_slot[WORD_BITS];
} packed_matrix;

/* A layer of this many outputs and inputs is large enough to show how any format packs. */
enum {
    SAMPLE_SIDE = 1024,
    SAMPLE_GROUP_SIZE = 32
};

packed_matrix packed_matrix_of(const char *name, const qc_tensor *tensor, locate_function locate,
                               const layer_dims *dims, plane_role role);

/* The same for the scales or the minima, if each has at most 16 bits. */
packed_matrix packed_values_of(const char *name, const qc_tensor *tensor, locate_function locate,
                               const layer_dims *dims, plane_role role, const layout_field *field);

/* The value of a scale or a minimum that has these bits, and the bits nearest to a value. */
double decode_field(const layout_field *field, uint32_t bits);
uint32_t encode_field(const layout_field *field, double value);

/* A field that spans two words is always given as two runs. */
bit_place packed_place(const packed_matrix *p, int64_t row, int64_t column);
/* The place of a field that would start at that bit of the tensor. */
bit_place packed_place_at(const packed_matrix *p, int64_t bit);
/* The unsigned field as it is stored. Bits past the end of the tensor count as 0. */
int32_t packed_read(const packed_matrix *p, bit_place place);
void packed_write(const packed_matrix *p, bit_place place, int32_t field);

static inline int32_t packed_get(const packed_matrix *p, int64_t row, int64_t column) {
    return packed_read(p, packed_place(p, row, column));
}

/* A field's index in its stream. */
int64_t packed_stream_index(const packed_matrix *p, plane_position at);
/* The field with that index in the stream of `at`. It may lie outside the matrix. */
plane_position packed_stream_position(const packed_matrix *p, plane_position at, int64_t index);

/* The orders that packers put fields in by mistake. `run` fields are reordered at a time. */
typedef enum field_order {
    ORDER_REVERSED,
    ORDER_PAIRS_REVERSED,
    ORDER_HALVES_SWAPPED,
    ORDER_EVEN_FIRST,
    ORDER_INTERLEAVED,
    ORDER_ROTATED,
    ORDER_COUNT
} field_order;

extern const char *const field_order_names[ORDER_COUNT];
int64_t reordered(field_order order, int64_t run, int64_t index);
/* The field that such an order of the stream puts at `at`. */
plane_position packed_reordered(const packed_matrix *p, field_order order, int64_t run,
                                plane_position at);

#endif
