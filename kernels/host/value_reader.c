#include "kernels/host/value_reader.h"

#include "base/half.h"
#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/packing.h"
#include "kernels/host/bits.h"

/* `index` counts along the rows of the plane. */
static bit_place locate_value(const packed_layer *layer, plane_role role, int64_t index) {
    int64_t columns = layer->layout.fields[role].columns;
    return layer->format->locate(&layer->layout.dims, role, index / columns, index % columns);
}

static bool finds_value(const value_reader *reader, const packed_layer *layer, int64_t index) {
    bit_place assumed = reader->places[index % reader->period];
    assumed.low.bit += index / reader->period * reader->stride_bits;
    assumed.high.bit += index / reader->period * reader->stride_bits;
    return same_place(assumed, locate_value(layer, reader->role, index));
}

/* It compares the whole of the first row, and the last value of every row. */
static bool follows_pattern(const value_reader *reader, const packed_layer *layer) {
    const layout_field *field = &layer->layout.fields[reader->role];
    bool follows = reader->stride_bits % BYTE_BITS == 0;
    for (int64_t column = 0; follows && column < field->columns; column++) {
        follows = finds_value(reader, layer, column);
    }
    for (int64_t row = 1; follows && row <= field->rows; row++) {
        follows = finds_value(reader, layer, row * field->columns - 1);
    }
    return follows;
}

static float meaning_of(const layout_field *field, uint32_t stored) {
    void *const data[] = {&stored};
    bit_place place = place_at(0, 0, field->bits);
    if (field->kind == FIELD_INTEGER) {
        return (float)read_integer_field(field, data, place);
    }
    if (field->kind == FIELD_FLOAT) {
        return e4m3_to_f32((uint8_t)stored);
    }
    return read_power_of_two(field, data, place);
}

static bool lies_among_bytes(const packed_layer *layer, plane_role role) {
    const layout_field *field = &layer->layout.fields[role];
    int32_t tensor = packed_layer_tensor_of(layer, role);
    return tensor != NO_TENSOR && qc_dtype_bytes(layer->tensors[tensor].dtype) == 1 &&
           !field->word_addend && (field->bits <= BYTE_BITS || field->dtype == QC_F16);
}

void value_reader_init(value_reader *reader, const packed_layer *layer, plane_role role) {
    const layout_field *field = &layer->layout.fields[role];
    int64_t period = max_i64(layer->layout.k_multiple / field->block_columns, 1);
    reader->role = role;
    reader->period = 0;
    if (!lies_among_bytes(layer, role) || period > LONGEST_VALUE_PATTERN ||
        field->columns % period != 0) {
        return;
    }
    reader->period = (int32_t)period;
    for (int64_t i = 0; i < period; i++) {
        reader->places[i] = locate_value(layer, role, i);
    }
    bool repeats = field->rows * field->columns > period;
    reader->stride_bits =
        repeats ? locate_value(layer, role, period).low.bit - reader->places[0].low.bit : 0;
    if (!follows_pattern(reader, layer)) {
        reader->period = 0;
        return;
    }
    for (int stored = 0; field->bits <= BYTE_BITS && stored < 1 << field->bits; stored++) {
        reader->meanings[stored] = meaning_of(field, (uint32_t)stored);
    }
}

/* Reads one place of the pattern in each of its repetitions from `first` to `end`. */
static void read_place(const value_reader *reader, const packed_layer *layer, bit_place place,
                       int64_t first, int64_t end, float *values) {
    void *const data[] = {layer->tensors[place.low.tensor].data,
                          layer->tensors[place.high.tensor].data};
    bit_run low = {0, place.low.width, place.low.bit + first * reader->stride_bits};
    bit_run high = {1, place.high.width, place.high.bit + first * reader->stride_bits};
    for (int64_t i = first; i < end; i++, values += reader->period) {
        if (low.width > BYTE_BITS) {
            uint16_t half;
            memcpy(&half, (const uint8_t *)data[0] + (uint64_t)low.bit / BYTE_BITS, sizeof half);
            *values = f16_to_f32(half);
        } else {
            uint32_t upper = high.width ? read_bit_run(data, high) << low.width : 0;
            *values = reader->meanings[read_bit_run(data, low) | upper];
        }
        low.bit += reader->stride_bits;
        high.bit += reader->stride_bits;
    }
}

void value_reader_read(const value_reader *reader, const packed_layer *layer,
                       const host_primitives *use, int64_t first, int64_t count, float *values) {
    const layout_field *field = &layer->layout.fields[reader->role];
    if (reader->period) {
        int64_t per_row = field->columns / reader->period;
        for (int32_t i = 0; i < reader->period; i++) {
            read_place(reader, layer, reader->places[i], first * per_row, (first + count) * per_row,
                       values + i);
        }
    } else if (field->is_whole_tensor && is_float_dtype(field->dtype)) {
        const void *plane = layer->tensors[packed_layer_tensor_of(layer, reader->role)].data;
        use->widen(field->dtype, float_address(plane, field->dtype, first * field->columns), values,
                   count * field->columns);
    } else {
        read_value_rows(layer, reader->role, first, count, values);
    }
}
