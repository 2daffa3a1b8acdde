#include "kernels/host/code_reader.h"

#include "base/sizes.h"
#include "formats/packing.h"
#include "kernels/host/bits.h"

static bit_place locate_code(const packed_layer *layer, int64_t row, int64_t k) {
    return layer->format->locate(&layer->layout.dims, ROLE_CODE, row, k);
}

/* Under PACKED_ALONG_N, a row's codes are all this far up in their words. */
static int32_t shift_of_row(const packed_layer *layer, int64_t row) {
    return (int32_t)(locate_code(layer, row, 0).low.bit % WORD_BITS);
}

/* Where code_reader_read would look for the code. `shift` is shift_of_row. */
static inline bit_place assumed_place(const code_reader *reader, const layer_dims *dims,
                                      int64_t row, int64_t k, int32_t shift) {
    if (reader->packing == PACKED_IN_COLUMNS) {
        return place_in_column(reader->tensor, k, dims->bits, row, dims->n);
    }
    if (reader->packing == PACKED_HIGH_FIRST) {
        return place_of_element(reader->tensor, (row * dims->k + k) ^ 1, NIBBLE_BITS);
    }
    if (reader->packing == PACKED_IN_BLOCKS) {
        return code_blocks_place(&reader->blocks, row * dims->k + k);
    }
    int64_t per_word = codes_per_word(dims->bits);
    if (reader->packing == PACKED_ALONG_N) {
        int64_t word = k * reader->words_per_input + row / per_word;
        return place_at(reader->tensor, word * WORD_BITS + shift, dims->bits);
    }
    int64_t index = row * reader->codes_per_row + k;
    int64_t bit = index / per_word * WORD_BITS + index % per_word * dims->bits;
    return place_at(reader->tensor, bit, dims->bits);
}

/* The layout promises that each row lies as the one `row_period` before it does. So it is enough to
 * compare every code of the first period, and the first code of each later row. */
static bool finds_every_code(const code_reader *reader, const packed_layer *layer) {
    const layer_dims *dims = &layer->layout.dims;
    bool along_n = reader->packing == PACKED_ALONG_N;
    for (int64_t row = 0; row < dims->n; row++) {
        int32_t shift = along_n ? shift_of_row(layer, row) : 0;
        if (shift + dims->bits > WORD_BITS) {
            return false;
        }
        int64_t length = row < layer->layout.row_period ? dims->k : 1;
        for (int64_t k = 0; k < length; k++) {
            bit_place actual = locate_code(layer, row, k);
            bit_place assumed = assumed_place(reader, dims, row, k, shift);
            if (!same_place(actual, assumed)) {
                return false;
            }
        }
    }
    return true;
}

/* How many codes the packing PACKED_IN_ROWS would have between the starts of two rows. */
static int64_t codes_per_row(const packed_layer *layer) {
    const layer_dims *dims = &layer->layout.dims;
    if (dims->n == 1) {
        return dims->k;
    }
    int64_t bit = locate_code(layer, 1, 0).low.bit;
    return bit / WORD_BITS * codes_per_word(dims->bits) + bit % WORD_BITS / dims->bits;
}

/* Whether the packing's own reader can take these sizes, and its rows repeat as the layout's do. */
static bool suits_sizes(const code_reader *reader, const packed_layer *layer) {
    const layer_layout *layout = &layer->layout;
    const layer_dims *dims = &layout->dims;
    if (reader->packing == PACKED_IN_COLUMNS) {
        const qc_tensor *matrix = &layer->tensors[reader->tensor];
        return matrix->rank == 2 && matrix->shape[0] * WORD_BITS == dims->k * dims->bits &&
               matrix->shape[1] == dims->n;
    }
    if (reader->packing == PACKED_IN_ROWS && !codes_fill_words(dims->bits)) {
        return layout->row_period * reader->codes_per_row % codes_per_word(dims->bits) == 0;
    }
    return true;
}

/* Some readers load aligned 32-bit words, which a tensor of bytes need not have. */
static bool suits_tensor(code_reader *reader, const packed_layer *layer) {
    bool has_words = qc_dtype_bytes(layer->tensors[reader->tensor].dtype) == sizeof(uint32_t);
    switch (reader->packing) {
    case PACKED_IN_ROWS:
        return has_words || codes_fill_words(layer->layout.dims.bits);
    case PACKED_HIGH_FIRST:
        return true;
    case PACKED_IN_BLOCKS:
        return code_blocks_guess(layer, &reader->blocks);
    default:
        return has_words;
    }
}

code_reader code_reader_for(const packed_layer *layer) {
    const layer_dims *dims = &layer->layout.dims;
    code_reader reader = {.tensor = packed_layer_tensor_of(layer, ROLE_CODE),
                          .codes_per_row = codes_per_row(layer),
                          .words_per_input = ceil_div(dims->n, codes_per_word(dims->bits))};
    for (int packing = 0; packing < PACKED_OTHERWISE; packing++) {
        reader.packing = (code_packing)packing;
        if (suits_tensor(&reader, layer) && suits_sizes(&reader, layer) &&
            finds_every_code(&reader, layer)) {
            return reader;
        }
    }
    return (code_reader){.packing = PACKED_OTHERWISE};
}

/* Columns take at most a byte for each code. Along N, the rows may also start and end inside a
 * word. */
int64_t code_reader_scratch_bytes(const packed_layer *layer, int64_t rows) {
    return (rows + 2 * (int64_t)sizeof(uint32_t)) * layer->layout.dims.k;
}

static void read_in_rows(const code_reader *reader, const packed_layer *layer,
                         const host_primitives *use, int64_t first, int64_t count, uint8_t *codes) {
    const layer_dims *dims = &layer->layout.dims;
    const void *words = layer->tensors[reader->tensor].data;
    int64_t rows_at_once = reader->codes_per_row == dims->k ? count : 1;
    for (int64_t row = 0; row < count; row += rows_at_once) {
        unpack_words(use, dims->bits, words, (first + row) * reader->codes_per_row,
                     codes + row * dims->k, rows_at_once * dims->k);
    }
}

/* The words of these rows are transposed first, so that each row is one pass over adjacent ones.
 * A batch of rows uses only a part of each cache line, so this is slower than the other packings.
 */
static void read_along_n(const code_reader *reader, const packed_layer *layer,
                         const host_primitives *use, int64_t first, int64_t count, uint8_t *codes,
                         uint32_t *scratch) {
    const layer_dims *dims = &layer->layout.dims;
    const uint32_t *words = layer->tensors[reader->tensor].data;
    int64_t k = dims->k;
    int64_t per_word = codes_per_word(dims->bits);
    int64_t first_word = first / per_word;
    use->transpose_words(&(transposition){.from = words + first_word,
                                          .to = scratch,
                                          .rows = k,
                                          .columns = ceil_div(first + count, per_word) - first_word,
                                          .from_stride = reader->words_per_input,
                                          .to_stride = k});
    uint32_t mask = (1u << dims->bits) - 1;
    for (int64_t row = first; row < first + count; row++, codes += k) {
        const uint32_t *from = scratch + (row / per_word - first_word) * k;
        int32_t shift = shift_of_row(layer, row);
#pragma omp simd
        for (int64_t i = 0; i < k; i++) {
            codes[i] = (uint8_t)(from[i] >> shift & mask);
        }
    }
}

void code_reader_read(const code_reader *reader, const packed_layer *layer,
                      const host_primitives *use, int64_t first, int64_t count, uint8_t *codes,
                      void *scratch) {
    const layer_dims *dims = &layer->layout.dims;
    const uint8_t *bytes = layer->tensors[reader->tensor].data;
    switch (reader->packing) {
    case PACKED_IN_ROWS:
        read_in_rows(reader, layer, use, first, count, codes);
        break;
    case PACKED_IN_COLUMNS:
        unpack_columns(use, dims->bits, &layer->tensors[reader->tensor], first, count, codes,
                       scratch);
        break;
    case PACKED_ALONG_N:
        read_along_n(reader, layer, use, first, count, codes, scratch);
        break;
    case PACKED_HIGH_FIRST:
        unpack_high_first(bytes, first * dims->k, codes, count * dims->k);
        break;
    case PACKED_IN_BLOCKS:
        code_blocks_read(&reader->blocks, bytes, first * dims->k, codes, count * dims->k);
        break;
    case PACKED_OTHERWISE:
        read_code_rows(layer, first, count, codes);
        return;
    }
    int32_t addend = layer->layout.fields[ROLE_CODE].addend;
    if (addend) {
        offset_codes(dims->bits, addend, codes, count * dims->k);
    }
}
