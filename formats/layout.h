/* Where the numbers of one quantized layer lie in its tensors. Valid as C and as CUDA.
 *
 * Every layer is
 *
 *     W[n, k] = (level[code] - zero) * (scale * super_scale) - min * super_min
 *
 * Each of these roles is a plane: a matrix with one value for each block of W. A role that the
 * format does not store is a constant, and without a table of levels, level[code] is the code. */
#ifndef FORMATS_LAYOUT_H
#define FORMATS_LAYOUT_H

#include "base/float8.h"

#include <quantcheck/kernel.h>

#ifdef __CUDACC__
#define FORMAT_FUNCTION __host__ __device__ inline
#else
#define FORMAT_FUNCTION static inline
#endif

enum {
    BYTE_BITS = 8,
    WORD_BITS = 32,
    NIBBLE_BITS = 4,
    TABLE_LEVELS = 1 << NIBBLE_BITS,
    MAX_LAYER_TENSORS = 8
};

typedef enum plane_role {
    ROLE_CODE,
    ROLE_ZERO,
    ROLE_SCALE,
    ROLE_SUPER_SCALE,
    ROLE_MIN,
    ROLE_SUPER_MIN,
    ROLE_COUNT
} plane_role;

/* All that a layer's tensors depend on, besides its format. */
typedef struct layer_dims {
    int64_t n, k;
    int64_t group_size; /* the weights of a row that share a scale; at least 1 */
    int64_t block_rows; /* the rows that share it, in a format that lets them; 0 stands for 1 */
    /* The groups of a row. 0 stands for the usual number, which format_lay_out fills in. A shard of
     * a layer with a group index has more, since it keeps all the groups of the whole layer. */
    int64_t row_groups;
    int32_t bits;
    int32_t variant; /* an index into the format's variants */
    qc_dtype dtype;  /* of x, or of the dense weight */
    qc_dtype scale_dtype;
    qc_dtype zero_dtype; /* where zero points are floats; QC_NONE for that of the scales */
    /* These two matter only where the format makes the tensor optional. */
    bool has_zeros, has_group_index;
    bool whole_rows;    /* a group size of K is spelled -1 in the parameters */
    bool whole_columns; /* and so is a `block_rows` of N */
} layer_dims;

typedef enum field_kind {
    FIELD_CONSTANT,
    FIELD_INTEGER,
    FIELD_FLOAT,       /* f32, f16, bf16 or e4m3 */
    FIELD_POWER_OF_TWO /* its exponent is stored as an integer */
} field_kind;

typedef enum level_kind {
    LEVELS_WHOLE, /* the code itself */
    LEVELS_TABLE, /* a 4-bit code indexes the layout's table */
    LEVELS_E4M3
} level_kind;

/* How the values of one role are stored. */
typedef struct layout_field {
    field_kind kind;
    float constant;
    qc_dtype dtype; /* of a float; QC_E8M0 for a power of two whose byte 255 is NaN */
    /* The floats of the plane, row by row, are all that their tensor holds. Saying so is optional,
     * and lets a reader convert them without `locate`. */
    bool is_whole_tensor;

    /* An integer is read in three steps: `word_addend` is added to the aligned 32-bit word that
     * holds it, its `bits` are taken out, and `addend` is added, modulo 2^bits if it `wraps`.
     * Codes and zero points come out unsigned, so two's complement is an addend of 2^(bits-1) that
     * wraps. A code has at most 8 bits and no word addend. */
    int32_t bits;
    uint32_t word_addend;
    int32_t addend;
    bool wraps;
    bool is_signed; /* the bits are two's complement; never in a code or a zero point */

    int64_t block_rows, block_columns; /* the block of W that shares a value */
    int64_t rows, columns;             /* of the plane; format_lay_out derives them */
} layout_field;

/* Bits count from the lowest of the tensor's first byte. */
typedef struct bit_run {
    int32_t tensor, width;
    int64_t bit;
} bit_run;

/* Where one value lies. A value that is split has its upper bits in `high`; otherwise that has a
 * width of 0. */
typedef struct bit_place {
    bit_run low, high;
} bit_place;

/* It holds no pointer, so it can be passed to a GPU kernel. */
typedef struct layer_layout {
    layer_dims dims;
    layout_field fields[ROLE_COUNT];
    level_kind levels;
    float table[TABLE_LEVELS];
    /* The blocks run through W as if it were one long row. The planes of every role but the codes
     * then have one column. */
    bool groups_cross_rows;
    /* Zero points and scales are rounded to `step_dtype` when they are read, and so are the
     * difference and the bias. The weight is rounded to `weight_dtype`. */
    qc_dtype step_dtype, weight_dtype;
    int64_t n_multiple, k_multiple;
    /* The codes of row n + row_period lie as those of row n do, but all moved by one distance. */
    int64_t row_period;
} layer_layout;

/* Each format has one, called NAME_locate. `row` and `column` index the role's plane. Rows in
 * different blocks of 64 * row_period share no byte, so that threads can write them. */
typedef bit_place (*locate_function)(const layer_dims *dims, plane_role role, int64_t row,
                                     int64_t column);

FORMAT_FUNCTION float level_of_code(const layer_layout *layout, uint32_t code) {
    if (layout->levels == LEVELS_TABLE) {
        return layout->table[code];
    }
    return layout->levels == LEVELS_E4M3 ? e4m3_to_f32((uint8_t)code) : (float)code;
}

FORMAT_FUNCTION int32_t float_bits(qc_dtype dtype) {
    if (is_float8_dtype(dtype)) {
        return BYTE_BITS;
    }
    return dtype == QC_F16 || dtype == QC_BF16 ? WORD_BITS / 2 : WORD_BITS;
}

FORMAT_FUNCTION bit_place place_at(int32_t tensor, int64_t bit, int32_t width) {
    bit_place place = {{tensor, width, bit}, {tensor, 0, bit}};
    return place;
}

/* Element `index` of a tensor whose elements, or packed fields, are `width` bits wide. */
FORMAT_FUNCTION bit_place place_of_element(int32_t tensor, int64_t index, int32_t width) {
    return place_at(tensor, index * width, width);
}

/* Field `index` of a stream that is packed down one column of a matrix of 32-bit words. A field
 * that does not fit in what is left of its word goes on in the word below. */
FORMAT_FUNCTION bit_place place_in_column(int32_t tensor, int64_t index, int32_t width,
                                          int64_t column, int64_t columns) {
    int64_t word = index * width / WORD_BITS * columns + column;
    int32_t shift = (int32_t)(index * width % WORD_BITS);
    bit_place place = place_at(tensor, word * WORD_BITS + shift, width);
    if (shift + width > WORD_BITS) {
        place.low.width = WORD_BITS - shift;
        place.high.width = width - place.low.width;
        place.high.bit = (word + columns) * WORD_BITS;
    }
    return place;
}

/* A run of at most 8 bits. `data` has a pointer for each of the format's tensors. */
FORMAT_FUNCTION uint32_t read_bit_run(void *const *data, bit_run run) {
    const uint8_t *first = (const uint8_t *)data[run.tensor] + (uint64_t)run.bit / BYTE_BITS;
    int32_t shift = (int32_t)((uint64_t)run.bit % BYTE_BITS);
    uint32_t window = first[0];
    if (shift + run.width > BYTE_BITS) {
        window |= (uint32_t)first[1] << BYTE_BITS;
    }
    /* The analyzer cannot see that an E8M0 field is always 8 bits wide. */
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult) */
    return window >> shift & ((1u << run.width) - 1);
}

FORMAT_FUNCTION int32_t read_integer_field(const layout_field *field, void *const *data,
                                           bit_place place) {
    uint32_t mask = (1u << field->bits) - 1;
    uint32_t stored = 0;
    if (field->word_addend) {
        uint32_t word = ((const uint32_t *)data[place.low.tensor])[place.low.bit / WORD_BITS];
        stored = (word + field->word_addend) >> place.low.bit % WORD_BITS & mask;
    } else if (place.high.width) {
        stored = read_bit_run(data, place.low) | read_bit_run(data, place.high) << place.low.width;
    } else {
        stored = read_bit_run(data, place.low);
    }
    int32_t value = (int32_t)stored + field->addend;
    if (field->is_signed && stored > mask / 2) {
        value -= (int32_t)mask + 1;
    }
    return field->wraps ? value & (int32_t)mask : value;
}

FORMAT_FUNCTION float read_power_of_two(const layout_field *field, void *const *data,
                                        bit_place place) {
    if (field->dtype == QC_E8M0) {
        return e8m0_to_f32((uint8_t)read_bit_run(data, place.low));
    }
    return ldexpf(1, read_integer_field(field, data, place));
}

typedef struct plane_position {
    int64_t row, column;
} plane_position;

/* Which value of the role's plane belongs to W[n, k]. `group_index` may be NULL. */
FORMAT_FUNCTION plane_position position_in_plane(const layer_layout *layout, plane_role role,
                                                 const int32_t *group_index, int64_t n, int64_t k) {
    const layout_field *field = &layout->fields[role];
    plane_position position = {n, k};
    if (role == ROLE_CODE) {
        return position;
    }
    if (layout->groups_cross_rows) {
        position.row = (n * layout->dims.k + k) / field->block_columns;
        position.column = 0;
    } else {
        position.row = n / field->block_rows;
        position.column = group_index ? group_index[k] : k / field->block_columns;
    }
    return position;
}

#endif
