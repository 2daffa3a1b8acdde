#include "verify/diagnosis/packed_matrix.h"

#include "base/tensor.h"

static int64_t first_bit(const packed_matrix *p, const layer_dims *dims, int64_t row,
                         int64_t column) {
    return p->locate(dims, p->role, row, column).low.bit;
}

/* A small layer may have too few rows or columns to fill a word, so this looks at a large one. */
static void learn_packing(packed_matrix *p) {
    layer_dims sample = p->dims;
    sample.n = sample.k = SAMPLE_SIDE;
    sample.group_size = SAMPLE_GROUP_SIZE;
    sample.row_groups = SAMPLE_SIDE / SAMPLE_GROUP_SIZE;
    int64_t next_row = first_bit(p, &sample, 1, 0);
    bool down_columns = next_row < p->word_bits;
    int32_t per_word = p->word_bits / p->bits;
    for (int32_t i = 0; i <= per_word; i++) {
        int64_t bit = down_columns ? first_bit(p, &sample, i, 0) : first_bit(p, &sample, 0, i);
        if (i < per_word) {
            p->field_in_slot[bit % p->word_bits / p->bits] = (uint8_t)i;
        } else {
            p->has_spare_bits = p->word_bits % p->bits != 0 && bit % p->word_bits == 0;
        }
    }
    p->slot_count = p->word_bits % p->bits == 0 ? per_word : 0;
    p->is_row_major = !down_columns && first_bit(p, &sample, 0, WORD_BITS) < next_row;
    p->stream = down_columns ? STREAM_OF_COLUMN : STREAM_OF_ROW;
    if (p->is_row_major && first_bit(p, &p->dims, 0, p->columns) == first_bit(p, &p->dims, 1, 0)) {
        p->stream = STREAM_FLAT;
    }
}

packed_matrix packed_matrix_of(const char *name, const qc_tensor *tensor, locate_function locate,
                               const layer_dims *dims, plane_role role) {
    packed_matrix p = {.rows = dims->n,
                       .columns = role == ROLE_CODE ? dims->k : dims->row_groups,
                       .bits = dims->bits,
                       .tensor = *tensor,
                       .name = name,
                       .locate = locate,
                       .dims = *dims,
                       .role = role,
                       .word_bits = BYTE_BITS * (int32_t)qc_dtype_bytes(tensor->dtype)};
    p.bit_count = BYTE_BITS * (int64_t)qc_tensor_bytes(tensor);
    learn_packing(&p);
    return p;
}

packed_matrix packed_values_of(const char *name, const qc_tensor *tensor, locate_function locate,
                               const layer_dims *dims, plane_role role, const layout_field *field) {
    packed_matrix p = packed_matrix_of(name, tensor, locate, dims, role);
    p.field = *field;
    p.bits = field->bits;
    p.slot_count = 0;
    return p;
}

double decode_field(const layout_field *field, uint32_t bits) {
    if (field->kind == FIELD_FLOAT || field->dtype == QC_E8M0) {
        qc_tensor one = vector_view(&bits, field->dtype, 1);
        return tensor_value(&one, 0);
    }
    void *data = &bits;
    bit_place place = place_at(0, 0, field->bits);
    if (field->kind == FIELD_POWER_OF_TWO) {
        return read_power_of_two(field, &data, place);
    }
    return read_integer_field(field, &data, place);
}

uint32_t encode_field(const layout_field *field, double value) {
    if (field->kind == FIELD_POWER_OF_TWO) {
        return isfinite(value) && value > 0 ? (uint8_t)(ilogb(value) - field->addend) : E8M0_NAN;
    }
    return field->dtype == QC_E4M3 ? f32_to_e4m3((float)value) : f32_to_f16((float)value);
}

bit_place packed_place_at(const packed_matrix *p, int64_t bit) {
    bit_place place = place_at(0, bit, p->bits);
    int32_t room = p->word_bits - (int32_t)(bit & (p->word_bits - 1));
    if (room < p->bits) {
        place.low.width = room;
        place.high = (bit_run){0, p->bits - room, bit + room};
    }
    return place;
}

bit_place packed_place(const packed_matrix *p, int64_t row, int64_t column) {
    bit_place place = p->locate(&p->dims, p->role, row, column);
    place.low.tensor = place.high.tensor = 0;
    return place.high.width ? place : packed_place_at(p, place.low.bit);
}

static uint32_t read_run(const packed_matrix *p, bit_run run) {
    bool is_inside = run.width > 0 && run.bit + run.width <= p->bit_count;
    return is_inside ? read_bit_run(&p->tensor.data, run) : 0;
}

int32_t packed_read(const packed_matrix *p, bit_place place) {
    return (int32_t)(read_run(p, place.low) | read_run(p, place.high) << place.low.width);
}

static void write_run(const packed_matrix *p, bit_run run, uint32_t value) {
    uint8_t *bytes = p->tensor.data;
    uint32_t changes = read_run(p, run) ^ value;
    for (int32_t i = 0; i < run.width; i++) {
        int64_t bit = run.bit + i;
        bytes[bit / BYTE_BITS] ^= (uint8_t)((changes >> i & 1) << bit % BYTE_BITS);
    }
}

void packed_write(const packed_matrix *p, bit_place place, int32_t field) {
    write_run(p, place.low, (uint32_t)field);
    write_run(p, place.high, (uint32_t)field >> place.low.width);
}

int64_t packed_stream_index(const packed_matrix *p, plane_position at) {
    if (p->stream == STREAM_FLAT) {
        return at.row * p->columns + at.column;
    }
    return p->stream == STREAM_OF_ROW ? at.column : at.row;
}

plane_position packed_stream_position(const packed_matrix *p, plane_position at, int64_t index) {
    if (p->stream == STREAM_FLAT) {
        return (plane_position){index / p->columns, index % p->columns};
    }
    return p->stream == STREAM_OF_ROW ? (plane_position){at.row, index}
                                      : (plane_position){index, at.column};
}

const char *const field_order_names[ORDER_COUNT] = {
    [ORDER_REVERSED] = "in reverse order",
    [ORDER_PAIRS_REVERSED] = "with their pairs in reverse order",
    [ORDER_HALVES_SWAPPED] = "with their two halves swapped",
    [ORDER_EVEN_FIRST] = "even ones first (0, 2, 4, ..., 1, 3, 5, ...)",
    [ORDER_INTERLEAVED] = "with their two halves interleaved",
    [ORDER_ROTATED] = "moved round by one place",
};

int64_t reordered(field_order order, int64_t run, int64_t index) {
    int64_t lane = index % run;
    int64_t half = run / 2;
    const int64_t lanes[ORDER_COUNT] = {
        [ORDER_REVERSED] = run - 1 - lane,
        [ORDER_PAIRS_REVERSED] = (run - 1 - lane) ^ 1,
        [ORDER_HALVES_SWAPPED] = (lane + half) % run,
        [ORDER_EVEN_FIRST] = lane < half ? 2 * lane : 2 * (lane - half) + 1,
        [ORDER_INTERLEAVED] = lane / 2 + lane % 2 * half,
        [ORDER_ROTATED] = (lane + 1) % run,
    };
    return index - lane + lanes[order];
}

plane_position packed_reordered(const packed_matrix *p, field_order order, int64_t run,
                                plane_position at) {
    return packed_stream_position(p, at, reordered(order, run, packed_stream_index(p, at)));
}
