/* The grouped kernels for any vector width; level.h has the layout. Lanes are columns of y and x is
 * broadcast, so no sum ever crosses lanes. Work goes by pairs of vectors: the two nibbles of one
 * byte in each lane. All sums are f32 fused multiply-adds. */
#ifndef KERNELS_X86_GROUPED_TEMPLATE_H
#define KERNELS_X86_GROUPED_TEMPLATE_H

#include "base/sizes.h"
#include "kernels/x86/level.h"

enum {
    TILE_ROWS = REGISTERS * 3 / 8, /* their sums for one pair fill most of the registers */
    PAIRS = 4,                     /* in a tile */
    PAIR_COLUMNS = 2 * LANES,
    TILE_COLUMNS = PAIRS * PAIR_COLUMNS
};

/* One segment or slice of one tile, for a few rows. */
typedef struct grouped_step {
    const uint8_t *codes;
    const float *terms;
    int64_t length;
    const float *x;
    const float *x_sums; /* one to a row, note_count apart */
    int64_t note_count;
    float *totals;
} grouped_step;

INLINE int64_t step_bytes(bool wide) {
    return wide ? TILE_COLUMNS : VECTOR_BYTES;
}

/* Loading `pair` bytes further on does the work of a shift. High nibbles stay where they are, so
 * they come out 16 times too large; see true_size. */
INLINE void load_pair(const uint8_t *codes, bool wide, int pair, vec_f32 two[2]) {
    if (wide) {
        two[0] = vec_to_float(vec_load_bytes(codes + pair * PAIR_COLUMNS));
        two[1] = vec_to_float(vec_load_bytes(codes + pair * PAIR_COLUMNS + LANES));
    } else {
        vec_i32 words = vec_load_int(codes + pair);
        two[0] = vec_low_nibbles(words);
        two[1] = vec_to_float(words & 0xf0);
    }
}

INLINE vec_f32 true_size(vec_f32 values, bool wide, int vector) {
    return wide || vector % 2 == 0 ? values : values * 0x1p-4f;
}

/* As many as leave a register for each row's x, and four for decoding. */
INLINE int pairs_at_once(int rows) {
    return 9 * rows + 4 <= REGISTERS ? 4 : 5 * rows + 4 <= REGISTERS ? 2 : 1;
}

typedef vec_f32 tile_sums[TILE_ROWS][2 * PAIRS];

INLINE void fused_input(tile_sums sums, const uint8_t *codes, const float *x, bool wide,
                        int first_pair, int rows) {
    UNROLLED for (int pair = 0; pair < pairs_at_once(rows); pair++) {
        vec_f32 two[2];
        load_pair(codes, wide, first_pair + pair, two);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec_f32 value = vec_splat(x[row * SLICE_STRIDE]);
            sums[row][2 * pair] = vec_fma(two[0], value, sums[row][2 * pair]);
            sums[row][2 * pair + 1] = vec_fma(two[1], value, sums[row][2 * pair + 1]);
        }
    }
}

INLINE void fused_pass(const grouped_step *step, bool wide, int first_pair, int rows) {
    const int vectors = 2 * pairs_at_once(rows);
    tile_sums sums;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = (vec_f32){0};
        }
    }
    const uint8_t *codes = step->codes;
    const float *x = step->x;
#pragma GCC unroll 2
    for (const float *end = x + step->length; x < end; x++, codes += step_bytes(wide)) {
        UNROLLED for (int line = 0; line < step_bytes(wide); line += CACHE_LINE) {
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        }
        fused_input(sums, codes, x, wide, first_pair, rows);
    }
    const float *terms = step->terms + first_pair * PAIR_COLUMNS;
    float *totals = step->totals + first_pair * PAIR_COLUMNS;
    const float *x_sums = step->x_sums;
    const int64_t note_count = step->note_count;
    UNROLLED for (int row = 0; row < rows; row++) {
        vec_f32 x_sum = vec_splat(x_sums[row * note_count]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec_f32 zeros = vec_load(terms + TILE_COLUMNS + v * LANES);
            vec_f32 sum = vec_fnma(zeros, x_sum, true_size(sums[row][v], wide, v));
            float *total = totals + row * TOTALS_STRIDE + v * LANES;
            vec_store(total, vec_fma(sum, vec_load(terms + v * LANES), vec_load(total)));
        }
    }
}

INLINE void fused_rows(const grouped_step *step, bool wide, int rows) {
    for (int pair = 0; pair < PAIRS; pair += pairs_at_once(rows)) {
        fused_pass(step, wide, pair, rows);
    }
}

static __attribute__((noinline)) void fused_nibbles(const grouped_step *step, int rows) {
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, fused_rows, step, false)
}

static __attribute__((noinline)) void fused_bytes(const grouped_step *step, int rows){
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, fused_rows, step, true)}

/* The block's first rows against one segment of the tile at `column` of the block. */
INLINE grouped_step step_at(const grouped_weights *weights, const x86_block *block, int64_t column,
                            int64_t segment) {
    int64_t tile = (block->first_column + column) / TILE_COLUMNS;
    uint32_t start = (uint32_t)weights->bounds[segment];
    return (grouped_step){
        .codes = weights->codes + (tile * weights->k + start) * step_bytes(weights->wide),
        .terms = weights->terms + (tile * weights->segments + segment) * 2 * TILE_COLUMNS,
        .length = weights->bounds[segment + 1] - start,
        .x = (const float *)block->x + start / SLICE * block->slice_words + start % SLICE,
        .note_count = block->note_count,
        .totals = (float *)block->totals + column};
}

static void fused(const grouped_weights *weights, const x86_block *block) {
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS) {
        for (int64_t segment = 0; segment < weights->segments; segment++) {
            grouped_step step = step_at(weights, block, column, segment);
            /* The codes follow the terms in memory, so this stays within the state. */
            UNROLLED for (int i = 0; i < 2 * TILE_COLUMNS; i += CACHE_LINE / sizeof(float)) {
                __builtin_prefetch(step.terms + 4 * TILE_COLUMNS + i);
            }
            for (int row = 0, rows; row < block->rows; row += rows) {
                rows = next_tile_rows((int)block->rows - row, TILE_ROWS);
                step.x_sums = (const float *)block->notes + row * block->note_count + segment;
                (weights->wide ? fused_bytes : fused_nibbles)(&step, rows);
                step.x += rows * SLICE_STRIDE;
                step.totals += rows * TOTALS_STRIDE;
            }
        }
    }
}

static void sum_segments(const grouped_weights *weights, const float *x, float *sums) {
    for (int64_t segment = 0; segment < weights->segments; segment++) {
        int64_t k = weights->bounds[segment];
        int64_t end = weights->bounds[segment + 1];
        vec_f32 lanes = {0};
        for (; k + LANES <= end; k += LANES) {
            lanes += vec_load(x + k);
        }
        UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
            lanes += vec_swap_lanes(lanes, distance);
        }
        float sum = lanes[0];
        for (; k < end; k++) {
            sum += x[k];
        }
        sums[segment] = sum;
    }
}

INLINE void decode_pair(const grouped_step *step, bool wide, int pair, vec_f32 *panel) {
    const float *terms = step->terms + pair * PAIR_COLUMNS;
    const vec_f32 scales[2] = {vec_load(terms), vec_load(terms + LANES)};
    const vec_f32 zeros[2] = {vec_load(terms + TILE_COLUMNS),
                              vec_load(terms + TILE_COLUMNS + LANES)};
    const uint8_t *codes = step->codes;
    for (int64_t k = 0; k < step->length; k++, codes += step_bytes(wide)) {
        __builtin_prefetch(codes + PREFETCH_BYTES, 0, 2);
        vec_f32 two[2];
        load_pair(codes, wide, pair, two);
        UNROLLED for (int v = 0; v < 2; v++) {
            panel[2 * k + v] = (true_size(two[v], wide, v) - zeros[v]) * scales[v];
        }
    }
}

INLINE void panel_rows(const vec_f32 *panel, int64_t length, const float *x, float *totals,
                       int rows) {
    vec_f32 sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = (vec_f32){0};
        __builtin_prefetch(totals + row * TOTALS_STRIDE);
        __builtin_prefetch(totals + row * TOTALS_STRIDE + LANES);
    }
#pragma GCC unroll 2
    for (int64_t k = 0; k < length; k++) {
        UNROLLED for (int row = 0; row < rows; row++) {
            vec_f32 value = vec_splat(x[row * SLICE_STRIDE + k]);
            sums[row][0] = vec_fma(panel[2 * k], value, sums[row][0]);
            sums[row][1] = vec_fma(panel[2 * k + 1], value, sums[row][1]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            float *total = totals + row * TOTALS_STRIDE + v * LANES;
            vec_store(total, vec_load(total) + sums[row][v]);
        }
    }
}

static __attribute__((noinline)) void multiply_panel(const vec_f32 *panel, int64_t length,
                                                     const float *x, float *totals, int all_rows) {
    for (int row = 0, rows; row < all_rows; row += rows) {
        rows = next_tile_rows(all_rows - row, TILE_ROWS);
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, panel_rows, panel, length, x + row * SLICE_STRIDE,
                           totals + row * TOTALS_STRIDE)
    }
}

/* Decodes the slice that starts with `segment`, for the pair at `column` of the block. Returns the
 * next slice's first segment. */
static int64_t decode_panel(const grouped_weights *weights, const x86_block *block, int64_t column,
                            int64_t segment, vec_f32 *panel) {
    int pair = (int)(column % TILE_COLUMNS / PAIR_COLUMNS);
    do {
        grouped_step step = step_at(weights, block, column, segment);
        if (weights->wide) {
            decode_pair(&step, true, pair, panel);
        } else {
            decode_pair(&step, false, pair, panel);
        }
        panel += 2 * step.length;
    } while (++segment < weights->segments && weights->bounds[segment] % SLICE);
    return segment;
}

static void panels(const grouped_weights *weights, const x86_block *block) {
    vec_f32 panel[2 * SLICE];
    const float *x = block->x;
    for (int64_t k = 0, segment = 0, next = 0; k < weights->k; k += SLICE, segment = next) {
        for (int64_t column = 0; column < block->columns; column += PAIR_COLUMNS) {
            next = decode_panel(weights, block, column, segment, panel);
            multiply_panel(panel, min_i64(weights->k - k, SLICE),
                           x + k / SLICE * block->slice_words, (float *)block->totals + column,
                           (int)block->rows);
        }
    }
}

#define GROUPED_KERNELS                                                                            \
    { TILE_COLUMNS, FUSED_ROWS, sum_segments, fused, panels }

#endif
