/* Calling `locate` for every code would be slow. Rows lie alike, so it is called for a strip of one
 * row, and for the first code of that strip in each of the others. */
#include "formats/packing.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/list.h"

#include <assert.h>

enum {
    STRIP_CODES = 256,
    WORD_BYTES = WORD_BITS / BYTE_BITS
};

typedef struct strip {
    int64_t first, count; /* columns */
    bit_place places[STRIP_CODES];
    /* Each word holds a run of codes in order, from its lowest bits up, and nothing else. */
    bool is_in_words;
} strip;

typedef struct tensor_data {
    void *of[MAX_LAYER_TENSORS];
} tensor_data;

static tensor_data data_of(const packed_layer *layer) {
    tensor_data data;
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        data.of[i] = layer->tensors[i].data;
    }
    return data;
}

static bit_place locate(const packed_layer *layer, plane_role role, int64_t row, int64_t column) {
    return layer->format->locate(&layer->layout.dims, role, row, column);
}

static void locate_strip(const packed_layer *layer, int64_t row, int64_t first, strip *s) {
    int32_t bits = layer->layout.dims.bits;
    int32_t per_word = WORD_BITS / bits;
    s->first = first;
    s->count = min_i64(STRIP_CODES, layer->layout.dims.k - first);
    s->is_in_words = WORD_BITS % bits == 0 && s->count % per_word == 0;
    for (int32_t i = 0, word = 0; i < s->count; i++) {
        word = i - word == per_word ? i : word;
        s->places[i] = locate(layer, ROLE_CODE, row, first + i);
        bit_run run = s->places[i].low;
        s->is_in_words = s->is_in_words && run.width == bits &&
                         run.tensor == s->places[0].low.tensor &&
                         run.bit == s->places[word].low.bit + (int64_t)(i - word) * bits &&
                         s->places[word].low.bit % BYTE_BITS == 0;
    }
}

/* How far the strip's codes in `row` lie from the places that were located. */
static int64_t distance_to(const packed_layer *layer, const strip *s, int64_t row) {
    return locate(layer, ROLE_CODE, row, s->first).low.bit - s->places[0].low.bit;
}

static inline bit_run moved(bit_run run, int64_t distance) {
    run.bit += distance;
    return run;
}

static inline uint8_t *address_of(const tensor_data *data, bit_run run) {
    return (uint8_t *)data->of[run.tensor] + (uint64_t)run.bit / BYTE_BITS;
}

static inline void flip_bit_run(const tensor_data *data, bit_run run, uint32_t flips) {
    uint8_t *bytes = address_of(data, run);
    int32_t shift = (int32_t)((uint64_t)run.bit % BYTE_BITS);
    flips = (flips & ((1u << run.width) - 1)) << shift;
    bytes[0] ^= (uint8_t)flips;
    if (shift + run.width > BYTE_BITS) {
        bytes[1] ^= (uint8_t)(flips >> BYTE_BITS);
    }
}

/* Both are inlined with a constant width, which lets the compiler unroll them. */

static inline void read_words(const tensor_data *data, const strip *s, int64_t distance, int bits,
                              uint8_t *codes) {
    for (int64_t i = 0, count = s->count; i < count; i += WORD_BITS / bits) {
        uint32_t word;
        memcpy(&word, address_of(data, moved(s->places[i].low, distance)), sizeof word);
#pragma GCC unroll 16
        for (int j = 0; j < WORD_BITS / bits; j++) {
            codes[i + j] = (uint8_t)(word >> j * bits & ((1u << bits) - 1));
        }
    }
}

static inline void write_words(const tensor_data *data, const strip *s, int64_t distance, int bits,
                               const uint8_t *codes) {
    for (int64_t i = 0, count = s->count; i < count; i += WORD_BITS / bits) {
        uint32_t word = 0;
#pragma GCC unroll 16
        for (int j = 0; j < WORD_BITS / bits; j++) {
            word |= (uint32_t)codes[i + j] << j * bits;
        }
        memcpy(address_of(data, moved(s->places[i].low, distance)), &word, sizeof word);
    }
}

static bool moves_whole_words(const strip *s, int64_t distance, int32_t bits, int32_t wanted) {
    return s->is_in_words && distance % BYTE_BITS == 0 && bits == wanted;
}

static void read_strip(const tensor_data *data, const strip *s, int64_t distance, int32_t bits,
                       uint8_t *codes) {
    if (moves_whole_words(s, distance, bits, 2)) {
        read_words(data, s, distance, 2, codes);
    } else if (moves_whole_words(s, distance, bits, 4)) {
        read_words(data, s, distance, 4, codes);
    } else if (moves_whole_words(s, distance, bits, BYTE_BITS)) {
        read_words(data, s, distance, BYTE_BITS, codes);
    } else {
        for (int64_t i = 0, count = s->count; i < count; i++) {
            const bit_place *place = &s->places[i];
            uint32_t code = read_bit_run(data->of, moved(place->low, distance));
            if (place->high.width) {
                code |= read_bit_run(data->of, moved(place->high, distance)) << place->low.width;
            }
            codes[i] = (uint8_t)code;
        }
    }
}

static void write_strip(const tensor_data *data, const strip *s, int64_t distance, int32_t bits,
                        const uint8_t *codes, bool background) {
    if (moves_whole_words(s, distance, bits, 2)) {
        write_words(data, s, distance, 2, codes);
    } else if (moves_whole_words(s, distance, bits, 4)) {
        write_words(data, s, distance, 4, codes);
    } else if (moves_whole_words(s, distance, bits, BYTE_BITS)) {
        write_words(data, s, distance, BYTE_BITS, codes);
    } else {
        uint32_t present = background ? UINT32_MAX : 0;
        for (int64_t i = 0, count = s->count; i < count; i++) {
            const bit_place *place = &s->places[i];
            uint32_t flips = codes[i] ^ present;
            flip_bit_run(data, moved(place->low, distance), flips);
            if (place->high.width) {
                flip_bit_run(data, moved(place->high, distance), flips >> place->low.width);
            }
        }
    }
}

static void add_to_codes(const uint8_t *from, int32_t addend, int32_t bits, int64_t count,
                         uint8_t *to) {
    uint8_t mask = (uint8_t)((1 << bits) - 1);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        to[i] = (uint8_t)(from[i] + addend) & mask;
    }
}

void read_code_rows(const packed_layer *layer, int64_t first, int64_t count, uint8_t *codes) {
    const layout_field *field = &layer->layout.fields[ROLE_CODE];
    int64_t k = layer->layout.dims.k;
    int64_t period = layer->layout.row_period;
    tensor_data data = data_of(layer);
    strip s;
    for (int64_t column = 0; column < k; column += STRIP_CODES) {
        for (int64_t phase = 0; phase < min_i64(period, count); phase++) {
            locate_strip(layer, first + phase, column, &s);
            for (int64_t row = phase; row < count; row += period) {
                read_strip(&data, &s, distance_to(layer, &s, first + row), field->bits,
                           codes + row * k + column);
            }
        }
    }
    if (field->addend) {
        add_to_codes(codes, field->addend, field->bits, count * k, codes);
    }
}

void write_code_rows(const packed_layer *layer, int64_t first, int64_t count, const uint8_t *codes,
                     bool background) {
    const layout_field *field = &layer->layout.fields[ROLE_CODE];
    int64_t k = layer->layout.dims.k;
    int64_t period = layer->layout.row_period;
    tensor_data data = data_of(layer);
    strip s;
    uint8_t stored[STRIP_CODES];
    for (int64_t column = 0; column < k; column += STRIP_CODES) {
        for (int64_t phase = 0; phase < min_i64(period, count); phase++) {
            locate_strip(layer, first + phase, column, &s);
            for (int64_t row = phase; row < count; row += period) {
                add_to_codes(codes + row * k + column, -field->addend, field->bits, s.count,
                             stored);
                write_strip(&data, &s, distance_to(layer, &s, first + row), field->bits, stored,
                            background);
            }
        }
    }
}

/* A float inside a block of bytes need not be aligned, so it is copied. */
typedef union float_storage {
    float single;
    uint16_t half;
    uint8_t byte;
} float_storage;

static inline float read_float(const tensor_data *data, qc_dtype dtype, bit_place place) {
    if (dtype == QC_E4M3) {
        return e4m3_to_f32(*address_of(data, place.low));
    }
    float_storage stored;
    if (dtype == QC_F32) {
        memcpy(&stored.single, address_of(data, place.low), sizeof stored.single);
        return stored.single;
    }
    memcpy(&stored.half, address_of(data, place.low), sizeof stored.half);
    return load_float(&stored.half, dtype, 0);
}

float read_plane_value(const packed_layer *layer, plane_role role, int64_t row, int64_t column) {
    const layout_field *field = &layer->layout.fields[role];
    if (field->kind == FIELD_CONSTANT) {
        return field->constant;
    }
    tensor_data data = data_of(layer);
    bit_place place = locate(layer, role, row, column);
    if (field->kind == FIELD_INTEGER) {
        return (float)read_integer_field(field, data.of, place);
    }
    if (field->kind == FIELD_POWER_OF_TWO) {
        return read_power_of_two(field, data.of, place);
    }
    return read_float(&data, field->dtype, place);
}

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* `dtype` is the field's, QC_NONE for an integer, or QC_E8M0 for any power of two. */
ALWAYS_INLINE void read_values_as(qc_dtype dtype, locate_function locate_value,
                                  const packed_layer *layer, plane_role role, int64_t first,
                                  int64_t count, float *values) {
    const layer_dims dims = layer->layout.dims;
    const layout_field field = layer->layout.fields[role];
    const tensor_data data = data_of(layer);
    for (int64_t row = first; row < first + count; row++) {
        for (int64_t column = 0; column < field.columns; column++) {
            bit_place place = locate_value(&dims, role, row, column);
            if (dtype == QC_NONE) {
                assert(place.low.width <= BYTE_BITS);
                *values++ = (float)read_integer_field(&field, data.of, place);
            } else if (dtype == QC_E8M0) {
                *values++ = read_power_of_two(&field, data.of, place);
            } else {
                *values++ = read_float(&data, dtype, place);
            }
        }
    }
}

ALWAYS_INLINE void read_values(locate_function locate_value, const packed_layer *layer,
                               plane_role role, int64_t first, int64_t count, float *values) {
    const layout_field *field = &layer->layout.fields[role];
    if (field->kind == FIELD_INTEGER) {
        read_values_as(QC_NONE, locate_value, layer, role, first, count, values);
    } else if (field->kind == FIELD_POWER_OF_TWO) {
        read_values_as(QC_E8M0, locate_value, layer, role, first, count, values);
    } else if (field->dtype == QC_F32) {
        read_values_as(QC_F32, locate_value, layer, role, first, count, values);
    } else if (field->dtype == QC_F16) {
        read_values_as(QC_F16, locate_value, layer, role, first, count, values);
    } else {
        read_values_as(field->dtype, locate_value, layer, role, first, count, values);
    }
}

#define DECLARE_FORMAT(name) extern const weight_format name##_format;
FOR_EACH_AFFINE_FORMAT(DECLARE_FORMAT)

/* The CPU kernels read every scale and zero point on each unprepared call. So these two roles of
 * each affine format get loops of their own, in which `locate` is inlined and becomes a stride. */
#define READ_IF_FORMAT_IS(name)                                                                    \
    if (layer->format == &name##_format && role == ROLE_SCALE) {                                   \
        read_values(name##_locate, layer, ROLE_SCALE, first, count, values);                       \
        return;                                                                                    \
    }                                                                                              \
    if (layer->format == &name##_format && role == ROLE_ZERO) {                                    \
        read_values(name##_locate, layer, ROLE_ZERO, first, count, values);                        \
        return;                                                                                    \
    }

__attribute__((flatten)) void read_value_rows(const packed_layer *layer, plane_role role,
                                              int64_t first, int64_t count, float *values) {
    const layout_field *field = &layer->layout.fields[role];
    if (field->kind == FIELD_CONSTANT) {
        float constant = field->constant;
        int64_t total = count * field->columns;
#pragma omp simd
        for (int64_t i = 0; i < total; i++) {
            values[i] = constant;
        }
        return;
    }
    FOR_EACH_AFFINE_FORMAT(READ_IF_FORMAT_IS)
    read_values(layer->format->locate, layer, role, first, count, values);
}

static void replace_bit_run(const tensor_data *data, bit_run run, uint32_t value) {
    if (run.width) {
        flip_bit_run(data, run, read_bit_run(data->of, run) ^ value);
    }
}

static bool write_integer(const tensor_data *data, const layout_field *field, bit_place place,
                          float value) {
    if (!(value >= (float)field_least(field) && value <= (float)field_greatest(field)) ||
        value != (float)(int32_t)value) {
        return false;
    }
    uint32_t stored = (uint32_t)((int32_t)value - field->addend);
    replace_bit_run(data, place.low, stored);
    replace_bit_run(data, place.high, stored >> place.low.width);
    return true;
}

static bool write_power_of_two(const tensor_data *data, const layout_field *field, bit_place place,
                               float value) {
    if (isnan(value) && field->dtype == QC_E8M0) {
        replace_bit_run(data, place.low, E8M0_NAN);
        return true;
    }
    int exponent = 0;
    return frexpf(value, &exponent) == 0.5f &&
           write_integer(data, field, place, (float)(exponent - 1));
}

static void write_float(const tensor_data *data, const layout_field *field, bit_place place,
                        float value) {
    float_storage stored;
    if (field->dtype == QC_E4M3) {
        stored.byte = f32_to_e4m3(value);
    } else {
        store_float(&stored, field->dtype, 0, value);
    }
    memcpy(address_of(data, place.low), &stored, (size_t)field->bits / BYTE_BITS);
}

bool write_plane_value(const packed_layer *layer, plane_role role, int64_t row, int64_t column,
                       float value) {
    const layout_field *field = &layer->layout.fields[role];
    if (field->kind == FIELD_CONSTANT) {
        return value == field->constant;
    }
    tensor_data data = data_of(layer);
    bit_place place = locate(layer, role, row, column);
    if (field->kind == FIELD_FLOAT) {
        write_float(&data, field, place, value);
        return true;
    }
    if (field->kind == FIELD_POWER_OF_TWO) {
        return write_power_of_two(&data, field, place, value);
    }
    return write_integer(&data, field, place, value);
}

void finish_value_plane(const packed_layer *layer, plane_role role) {
    uint32_t addend = layer->layout.fields[role].word_addend;
    if (addend) {
        const qc_tensor *tensor = &layer->tensors[packed_layer_tensor_of(layer, role)];
        uint32_t *words = tensor->data;
        for (size_t i = 0, count = qc_tensor_bytes(tensor) / WORD_BYTES; i < count; i++) {
            words[i] -= addend;
        }
    }
}

bool packed_layer_is_symmetric(const packed_layer *layer) {
    const layout_field *field = &layer->layout.fields[ROLE_ZERO];
    int32_t tensor = packed_layer_tensor_of(layer, ROLE_ZERO);
    if (tensor == NO_TENSOR || !layer->tensors[tensor].data) {
        return true;
    }
    float middle = (float)(1 << (layer->layout.dims.bits - 1));
    for (int64_t row = 0; row < field->rows; row++) {
        for (int64_t column = 0; column < field->columns; column++) {
            if (read_plane_value(layer, ROLE_ZERO, row, column) != middle) {
                return false;
            }
        }
    }
    return true;
}

bool packed_layer_has_act_order(const packed_layer *layer) {
    const int32_t *groups = packed_layer_group_index(layer)->data;
    for (int64_t k = 0; groups && k < layer->layout.dims.k; k++) {
        if (groups[k] != k / layer->layout.dims.group_size) {
            return true;
        }
    }
    return false;
}
