/* A matrix of codes in any of the formats' packings. */
#ifndef VERIFY_OPERATIONS_CODES_H
#define VERIFY_OPERATIONS_CODES_H

#include <stdint.h>

typedef enum packing {
    PACKED_FLAT,       /* one bit stream, row after row */
    PACKED_FLAT_WORDS, /* the same, but no code spans two words */
    PACKED_TRANSPOSED  /* each row is a bit stream, stored as a column of words */
} packing;

/* A view; it does not own `data`. */
typedef struct code_matrix {
    uint8_t *data;
    int64_t rows, columns;
    int32_t bits;
    int32_t word_bits; /* 8 or 32 */
    packing packing;
} code_matrix;

/* The code's place among those of its stream. */
static inline int64_t code_index(const code_matrix *c, int64_t row, int64_t column) {
    return c->packing == PACKED_TRANSPOSED ? column : row * c->columns + column;
}

/* Where the code starts in its stream. */
static inline int64_t code_bit(const code_matrix *c, int64_t row, int64_t column) {
    int64_t index = code_index(c, row, column);
    if (c->packing != PACKED_FLAT_WORDS) {
        return index * c->bits;
    }
    int32_t per_word = c->word_bits / c->bits;
    return index / per_word * c->word_bits + index % per_word * c->bits;
}

/* The offset in `data` of the byte that holds a bit of the row's stream. */
static inline int64_t code_byte(const code_matrix *c, int64_t row, int64_t bit) {
    if (c->packing != PACKED_TRANSPOSED) {
        return bit / 8;
    }
    return c->word_bits == 8 ? bit / 8 * c->rows + row
                             : (bit / 32 * c->rows + row) * 4 + bit / 8 % 4;
}

static inline int32_t code_top(const code_matrix *c) {
    return (1 << c->bits) - 1;
}

static inline int32_t code_get(const code_matrix *c, int64_t row, int64_t column) {
    int64_t bit = code_bit(c, row, column);
    int32_t window = c->data[code_byte(c, row, bit)];
    if (bit % 8 + c->bits > 8) {
        window |= c->data[code_byte(c, row, bit + 8)] << 8;
    }
    return window >> bit % 8 & code_top(c);
}

static inline void code_set(const code_matrix *c, int64_t row, int64_t column, int32_t code) {
    int64_t bit = code_bit(c, row, column);
    int32_t change = (code_get(c, row, column) ^ code) << bit % 8;
    c->data[code_byte(c, row, bit)] ^= (uint8_t)change;
    if (change >> 8) {
        c->data[code_byte(c, row, bit + 8)] ^= (uint8_t)(change >> 8);
    }
}

#endif
