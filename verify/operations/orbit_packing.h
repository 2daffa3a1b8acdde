/* OrbitQuant's two ways to pack a matrix of codes into bytes. */
#ifndef VERIFY_OPERATIONS_ORBIT_PACKING_H
#define VERIFY_OPERATIONS_ORBIT_PACKING_H

#include "formats/layout.h"

typedef enum packing {
    PACKED_FLAT,      /* one bit stream, row after row */
    PACKED_TRANSPOSED /* each row is a bit stream, stored as a column of bytes */
} packing;

/* A view; it does not own `data`. */
typedef struct code_matrix {
    uint8_t *data;
    int64_t rows, columns;
    int32_t bits;
    packing packing;
} code_matrix;

/* Where the code starts in its stream. */
static inline int64_t code_bit(const code_matrix *c, int64_t row, int64_t column) {
    return (c->packing == PACKED_FLAT ? row * c->columns + column : column) * c->bits;
}

/* The byte that holds a bit of the row's stream. */
static inline uint8_t *code_byte(const code_matrix *c, int64_t row, int64_t bit) {
    int64_t byte = bit / BYTE_BITS;
    return c->data + (c->packing == PACKED_FLAT ? byte : byte * c->rows + row);
}

static inline int32_t code_top(const code_matrix *c) {
    return (1 << c->bits) - 1;
}

static inline int32_t code_get(const code_matrix *c, int64_t row, int64_t column) {
    int64_t bit = code_bit(c, row, column);
    int32_t window = *code_byte(c, row, bit);
    if (bit % BYTE_BITS + c->bits > BYTE_BITS) {
        window |= *code_byte(c, row, bit + BYTE_BITS) << BYTE_BITS;
    }
    return window >> bit % BYTE_BITS & code_top(c);
}

static inline void code_set(const code_matrix *c, int64_t row, int64_t column, int32_t code) {
    int64_t bit = code_bit(c, row, column);
    int32_t change = (code_get(c, row, column) ^ code) << bit % BYTE_BITS;
    *code_byte(c, row, bit) ^= (uint8_t)change;
    if (change >> BYTE_BITS) {
        *code_byte(c, row, bit + BYTE_BITS) ^= (uint8_t)(change >> BYTE_BITS);
    }
}

#endif
