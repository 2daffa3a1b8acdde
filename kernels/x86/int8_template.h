/* The W4A4 product for any vector width; level.h has the layout. Codes are looked up into a panel
 * in the first-level cache, which then serves every row. Sums are i32 and may wrap on the way: the
 * format's limit on k makes the result fit.
 *
 * The including file defines OCTET_WORDS, the words that eight values take, and:
 *  - operand_order: which of the eight values stands at each place, twice over;
 *  - vec_i32 write_operands(vec_i32 bytes, int32_t *words, vec_i32 excess), for activations;
 *  - void split_operands(vec_i32 bytes, vec_i32 *out), for weights, with out[2] as the next word;
 *  - vec_i32 accumulate(vec_i32 sums, const vec_i32 weights[3], vec_i32 first, vec_i32 second),
 *    which takes two words, weights[0] and weights[2], against two of activations;
 *  - COLUMNS_HAVE_EXCESS: whether that adds anything when the activations are 0. */
#ifndef KERNELS_X86_INT8_TEMPLATE_H
#define KERNELS_X86_INT8_TEMPLATE_H

#include "base/sizes.h"
#include "kernels/x86/level.h"

enum {
    INT8_TILE_COLUMNS = 2 * LANES,
    INT8_TILE_ROWS = REGISTERS / 2 - 4, /* eight registers are left for operands */
    SLICE_OCTETS = SLICE / OCTET_WORDS
};

static uint32_t stage_int8(const uint8_t *codes, const int8_t *table, void *words, int64_t count) {
    vec_i32 values = vec_repeat_16_bytes(table);
    vec_i32 order = vec_repeat_16_bytes(operand_order);
    vec_i32 excess = {0};
    for (int64_t i = 0; i < count; i += VECTOR_BYTES) {
        vec_i32 bytes =
            vec_shuffle_bytes(values, vec_shuffle_bytes(vec_load_int(codes + i), order));
        excess = write_operands(bytes, (int32_t *)words + i / OCTET * OCTET_WORDS, excess);
    }
    uint32_t total = 0;
    for (int lane = 0; lane < LANES; lane++) {
        total += (uint32_t)excess[lane];
    }
    return total;
}

typedef struct int8_panel {
    vec_i32 start[2];         /* of each sum: minus its column's excess */
    vec_i32 words[2 * SLICE]; /* [word][vector] */
    int64_t length;           /* in words; even */
} int8_panel;

static void look_up_panel(const uint8_t *codes, const int8_t *table, int64_t octets,
                          int8_panel *panel) {
    const vec_i32 none = {0};
    vec_i32 values = vec_repeat_16_bytes(table);
    vec_i32 excess[2] = {none, none};
    for (int64_t octet = 0; octet < octets; octet++) {
        UNROLLED for (int v = 0; v < 2; v++, codes += VECTOR_BYTES) {
            __builtin_prefetch(codes + PREFETCH_BYTES, 0, 2);
            vec_i32 nibbles = vec_load_int(codes);
            vec_i32 *words = panel->words + 2 * octet * OCTET_WORDS + v;
            split_operands(vec_shuffle_bytes(values, nibbles & 0x0f0f0f0f), words);
            split_operands(vec_shuffle_bytes(values, nibbles >> 4 & 0x0f0f0f0f),
                           words + OCTET_WORDS);
            UNROLLED for (int word = 0; COLUMNS_HAVE_EXCESS && word < OCTET_WORDS; word += 2) {
                excess[v] = accumulate(excess[v], words + 2 * word, none, none);
            }
        }
    }
    panel->start[0] = -excess[0];
    panel->start[1] = -excess[1];
    panel->length = octets * OCTET_WORDS;
}

INLINE void int8_rows(const int8_panel *panel, const int32_t *x, int32_t *totals, int rows) {
    vec_i32 sums[INT8_TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            sums[row][v] = panel->start[v];
            __builtin_prefetch(totals + row * TOTALS_STRIDE + v * LANES);
        }
    }
    const vec_i32 *words = panel->words;
#pragma GCC unroll 2
    for (const int32_t *end = x + panel->length; x < end; x += 2, words += 4) {
        UNROLLED for (int row = 0; row < rows; row++) {
            vec_i32 first = vec_splat_int(x[row * SLICE_STRIDE]);
            vec_i32 second = vec_splat_int(x[row * SLICE_STRIDE + 1]);
            sums[row][0] = accumulate(sums[row][0], words, first, second);
            sums[row][1] = accumulate(sums[row][1], words + 1, first, second);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            int32_t *total = totals + row * TOTALS_STRIDE + v * LANES;
            vec_store_int(total, (vec_i32)((vec_u32)vec_load_int(total) + (vec_u32)sums[row][v]));
        }
    }
}

static __attribute__((noinline)) void multiply_int8_panel(const int8_panel *panel, const int32_t *x,
                                                          int32_t *totals, int all_rows) {
    for (int row = 0, rows; row < all_rows; row += rows) {
        rows = next_tile_rows(all_rows - row, INT8_TILE_ROWS);
        WITH_CONSTANT_ROWS(rows, INT8_TILE_ROWS, int8_rows, panel, x + row * SLICE_STRIDE,
                           totals + row * TOTALS_STRIDE)
    }
}

static void multiply_int8(const int8_weights *weights, const x86_block *block) {
    int8_panel panel;
    for (int64_t first = 0; first < weights->octets; first += SLICE_OCTETS) {
        const int32_t *x = (const int32_t *)block->x + first / SLICE_OCTETS * block->slice_words;
        int64_t octets = min_i64(weights->octets - first, SLICE_OCTETS);
        for (int64_t column = 0; column < block->columns; column += INT8_TILE_COLUMNS) {
            int64_t tile = (block->first_column + column) / INT8_TILE_COLUMNS;
            look_up_panel(weights->codes + (tile * weights->octets + first) * 2 * VECTOR_BYTES,
                          weights->table, octets, &panel);
            multiply_int8_panel(&panel, x, (int32_t *)block->totals + column, (int)block->rows);
        }
    }
}

#define INT8_KERNELS                                                                               \
    { INT8_TILE_COLUMNS, OCTET_WORDS, stage_int8, multiply_int8 }

#endif
