/* The W4A4 product for any vector width; level.h has the layout. Sums are i32 and may wrap on the
 * way: the format's limit on k makes the result fit.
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

#include "kernels/x86/panel_template.h"

enum {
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

static void look_up_panel(const void *source, int64_t column, int64_t first, vector_panel *to) {
    const int8_weights *weights = source;
    const vec_i32 none = {0};
    const vec_i32 values = vec_repeat_16_bytes(weights->table);
    const uint8_t *codes =
        weights->codes + (column * weights->octets + first / OCTET_WORDS * PAIR_COLUMNS) * 4;
    int64_t octets = min_i64(weights->octets - first / OCTET_WORDS, SLICE_OCTETS);
    vec_i32 excess[2] = {none, none};
    for (int64_t octet = 0; octet < octets; octet++) {
        UNROLLED for (int v = 0; v < 2; v++, codes += VECTOR_BYTES) {
            __builtin_prefetch(codes + PREFETCH_BYTES, 0, 2);
            vec_i32 nibbles = vec_load_int(codes);
            vec_i32 *words = to->words + 2 * octet * OCTET_WORDS + v;
            split_operands(vec_shuffle_bytes(values, nibbles & 0x0f0f0f0f), words);
            split_operands(vec_shuffle_bytes(values, nibbles >> 4 & 0x0f0f0f0f),
                           words + OCTET_WORDS);
            UNROLLED for (int word = 0; COLUMNS_HAVE_EXCESS && word < OCTET_WORDS; word += 2) {
                excess[v] = accumulate(excess[v], words + 2 * word, none, none);
            }
        }
    }
    to->start[0] = -excess[0];
    to->start[1] = -excess[1];
}

INLINE void int8_rows(const panel_step *step, int rows) {
    for (int64_t index = 0; index < step->count; index++) {
        prefetch_next_rows(step, index, rows);
        const vector_panel *from = &step->panels[index];
        vec_i32 sums[INT8_TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][0] = from->start[0];
            sums[row][1] = from->start[1];
        }
        const vec_i32 *words = from->words;
        const int32_t *x = step->x;
        UNROLLED_PARTLY for (const int32_t *end = x + step->length; x < end; x += 2, words += 4) {
            UNROLLED for (int row = 0; row < rows; row++) {
                vec_i32 first = vec_splat_int(x[row * SLICE_STRIDE]);
                vec_i32 second = vec_splat_int(x[row * SLICE_STRIDE + 1]);
                sums[row][0] = accumulate(sums[row][0], words, first, second);
                sums[row][1] = accumulate(sums[row][1], words + 1, first, second);
            }
        }
        int32_t *totals = (int32_t *)step->totals + index * PAIR_COLUMNS;
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                int32_t *total = totals + row * TOTALS_STRIDE + v * LANES;
                vec_store_int(total,
                              (vec_i32)((vec_u32)vec_load_int(total) + (vec_u32)sums[row][v]));
            }
        }
    }
}

static __attribute__((noinline)) void multiply_int8_panels(const panel_step *step, int rows) {
    WITH_CONSTANT_ROWS(rows, INT8_TILE_ROWS, int8_rows, step)
}

static void multiply_int8(const int8_weights *weights, const x86_block *block) {
    multiply_by_panels(weights, block, weights->octets * OCTET_WORDS, INT8_TILE_ROWS, look_up_panel,
                       multiply_int8_panels);
}

#define INT8_KERNELS                                                                               \
    { PAIR_COLUMNS, OCTET_WORDS, stage_int8, multiply_int8 }

#endif
