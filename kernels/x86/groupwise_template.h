/* The groupwise kernels for any vector width; level.h has the layout. Lanes are columns of y and x
 * is broadcast, so no sum ever crosses lanes. Work goes by pairs of vectors: the two nibbles of one
 * byte in each lane. All sums are f32 fused multiply-adds. */
#ifndef KERNELS_X86_GROUPWISE_TEMPLATE_H
#define KERNELS_X86_GROUPWISE_TEMPLATE_H

#include "kernels/x86/panel_template.h"

#include <limits.h>

enum {
    TILE_ROWS = REGISTERS * 3 / 8, /* their sums for one pair fill most of the registers */
    PAIRS = 4,                     /* in a tile */
    TILE_COLUMNS = PAIRS * PAIR_COLUMNS,
    SEGMENT_TERMS = 2 * TILE_COLUMNS, /* a scale and a zero point for each column */
    PREFETCH_SEGMENTS = 2,
    DECODING_REGISTERS = 4
};

/* One segment or slice of one tile, for a few rows. */
typedef struct tile_step {
    const uint8_t *codes;
    const float *terms;
    int64_t length;
    const float *x;
    const float *x_sums; /* one to a row, note_count apart */
    int64_t note_count;
    float *totals;
} tile_step;

INLINE int64_t step_bytes(bool wide) {
    return wide ? TILE_COLUMNS : VECTOR_BYTES;
}

/* The pair is the `place`-th byte of each lane loaded; loading further on does the work of a shift.
 * Nibbles are converted where they stand, so they come out too large; see true_size. */
INLINE void load_pair(const uint8_t *codes, bool wide, int pair, int place, vec_f32 two[2]) {
    if (wide) {
        two[0] = vec_to_float(vec_load_bytes(codes + pair * PAIR_COLUMNS));
        two[1] = vec_to_float(vec_load_bytes(codes + pair * PAIR_COLUMNS + LANES));
    } else {
        vec_i32 words = vec_load_int(codes + pair - place);
        two[0] = place ? vec_to_float(words & 0x0f << CHAR_BIT * place) : vec_low_nibbles(words);
        two[1] = vec_to_float(words & 0xf0 << CHAR_BIT * place);
    }
}

INLINE vec_f32 true_size(vec_f32 values, bool wide, int nibble) {
    return wide || nibble == 0 ? values : values * (1.0f / (float)(1 << NIBBLE_BITS * nibble));
}

/* Each row needs a register for its x and two for the sums of each pair. The result is 1, 2 or 4,
 * so that it divides the pairs of a tile. */
INLINE int pairs_at_once(int rows) {
    int pairs_that_fit = ((REGISTERS - DECODING_REGISTERS) / rows - 1) / 2;
    if (pairs_that_fit >= PAIRS) {
        return PAIRS;
    }
    return pairs_that_fit >= PAIRS / 2 ? PAIRS / 2 : 1;
}

typedef vec_f32 tile_sums[TILE_ROWS][2 * PAIRS];

INLINE void fused_input(tile_sums sums, const uint8_t *codes, const float *x, bool wide,
                        int first_pair, int rows) {
    UNROLLED for (int pair = 0; pair < pairs_at_once(rows); pair++) {
        vec_f32 two[2];
        load_pair(codes, wide, first_pair + pair, pair % PAIRS_PER_LOAD, two);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec_f32 value = vec_splat(x[row * SLICE_STRIDE]);
            sums[row][2 * pair] = vec_fma(two[0], value, sums[row][2 * pair]);
            sums[row][2 * pair + 1] = vec_fma(two[1], value, sums[row][2 * pair + 1]);
        }
    }
}

INLINE void fused_pass(const tile_step *step, bool wide, int first_pair, int rows) {
    const int vectors = 2 * pairs_at_once(rows);
    tile_sums sums;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = (vec_f32){0};
        }
    }
    const uint8_t *codes = step->codes;
    const float *x = step->x;
    UNROLLED_PARTLY for (const float *end = x + step->length; x < end;
                         x++, codes += step_bytes(wide)) {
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
            vec_f32 sum =
                vec_fnma(zeros, x_sum, true_size(sums[row][v], wide, v % (2 * PAIRS_PER_LOAD)));
            float *total = totals + row * TOTALS_STRIDE + v * LANES;
            vec_store(total, vec_fma(sum, vec_load(terms + v * LANES), vec_load(total)));
        }
    }
}

/* The weights' side of a step, for the tile that holds `column`. */
INLINE tile_step step_at(const repacked_weights *weights, int64_t column, int64_t segment) {
    int64_t tile = column / TILE_COLUMNS;
    int64_t start = weights->bounds[segment];
    return (tile_step){
        .codes = weights->codes + (tile * weights->k + start) * step_bytes(weights->wide),
        .terms = weights->terms + (tile * weights->segments + segment) * SEGMENT_TERMS,
        .length = weights->bounds[segment + 1] - start};
}

/* The codes follow the terms in memory, so this stays within the state. */
INLINE void prefetch_terms(const float *terms) {
    UNROLLED for (int i = 0; i < SEGMENT_TERMS; i += CACHE_LINE / sizeof(float)) {
        __builtin_prefetch(terms + PREFETCH_SEGMENTS * SEGMENT_TERMS + i);
    }
}

/* A few rows of the block, from `row`, against the whole tile at its `column`. */
INLINE void fused_rows(const repacked_weights *weights, const x86_block *block, int64_t row,
                       int64_t column, bool wide, int rows) {
    for (int64_t segment = 0; segment < weights->segments; segment++) {
        tile_step step = step_at(weights, block->first_column + column, segment);
        prefetch_terms(step.terms);
        uint32_t start = (uint32_t)weights->bounds[segment];
        step.x = (const float *)block->x + start / SLICE * block->slice_words + row * SLICE_STRIDE +
                 start % SLICE;
        step.x_sums = (const float *)block->notes + row * block->note_count + segment;
        step.note_count = block->note_count;
        step.totals = (float *)block->totals + row * TOTALS_STRIDE + column;
        for (int pair = 0; pair < PAIRS; pair += pairs_at_once(rows)) {
            fused_pass(&step, wide, pair, rows);
        }
    }
}

static __attribute__((noinline)) void fused_nibbles(const repacked_weights *weights,
                                                    const x86_block *block, int64_t row,
                                                    int64_t column, int rows) {
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, fused_rows, weights, block, row, column, false)
}

static __attribute__((noinline)) void fused_bytes(const repacked_weights *weights,
                                                  const x86_block *block, int64_t row,
                                                  int64_t column, int rows) {
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, fused_rows, weights, block, row, column, true)
}

static void fused(const repacked_weights *weights, const x86_block *block) {
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS) {
        for (int row = 0, rows; row < block->rows; row += rows) {
            rows = next_tile_rows((int)block->rows - row, TILE_ROWS);
            (weights->wide ? fused_bytes : fused_nibbles)(weights, block, row, column, rows);
        }
    }
}

static void sum_segments(const repacked_weights *weights, const float *x, float *sums) {
    for (int64_t segment = 0; segment < weights->segments; segment++) {
        int64_t k = weights->bounds[segment];
        int64_t end = weights->bounds[segment + 1];
        vec_f32 lanes = {0};
        for (; k + LANES <= end; k += LANES) {
            lanes += vec_load(x + k);
        }
        UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
            lanes += vec_swap_lanes(lanes, distance);
        }
        float sum = lanes[0];
        for (; k < end; k++) {
            sum += x[k];
        }
        sums[segment] = sum;
    }
}

INLINE void decode_pair(const tile_step *step, bool wide, int pair, vec_i32 *words) {
    const float *terms = step->terms + pair * PAIR_COLUMNS;
    const vec_f32 scales[2] = {vec_load(terms), vec_load(terms + LANES)};
    const vec_f32 zeros[2] = {vec_load(terms + TILE_COLUMNS),
                              vec_load(terms + TILE_COLUMNS + LANES)};
    const uint8_t *codes = step->codes;
    for (int64_t k = 0, length = step->length; k < length; k++, codes += step_bytes(wide)) {
        __builtin_prefetch(codes + PREFETCH_BYTES, 0, 2);
        vec_f32 two[2];
        load_pair(codes, wide, pair, 0, two);
        UNROLLED for (int v = 0; v < 2; v++) {
            words[2 * k + v] = (vec_i32)((true_size(two[v], wide, v) - zeros[v]) * scales[v]);
        }
    }
}

/* Finds the segment that starts at input `first`. */
static int64_t find_segment(const repacked_weights *weights, int64_t first) {
    int64_t low = 0;
    for (int64_t high = weights->segments; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        if (weights->bounds[middle] <= first) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

static void decode_panel(const void *source, int64_t column, int64_t first, vector_panel *to) {
    const repacked_weights *weights = source;
    int pair = (int)(column % TILE_COLUMNS / PAIR_COLUMNS);
    int64_t end = min_i64(first + SLICE, weights->k);
    for (int64_t segment = find_segment(weights, first); weights->bounds[segment] < end;
         segment++) {
        tile_step step = step_at(weights, column, segment);
        prefetch_terms(step.terms);
        if (weights->wide) {
            decode_pair(&step, true, pair, to->words + 2 * (weights->bounds[segment] - first));
        } else {
            decode_pair(&step, false, pair, to->words + 2 * (weights->bounds[segment] - first));
        }
    }
}

INLINE void panel_rows(const panel_step *step, int rows) {
    for (int64_t index = 0; index < step->count; index++) {
        prefetch_next_rows(step, index, rows);
        vec_f32 sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][0] = sums[row][1] = (vec_f32){0};
        }
        const vector_panel *from = &step->panels[index];
        const float *x = step->x;
        UNROLLED_PARTLY for (int64_t k = 0; k < step->length; k++) {
            UNROLLED for (int row = 0; row < rows; row++) {
                vec_f32 value = vec_splat(x[row * SLICE_STRIDE + k]);
                sums[row][0] = vec_fma((vec_f32)from->words[2 * k], value, sums[row][0]);
                sums[row][1] = vec_fma((vec_f32)from->words[2 * k + 1], value, sums[row][1]);
            }
        }
        float *totals = (float *)step->totals + index * PAIR_COLUMNS;
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                float *total = totals + row * TOTALS_STRIDE + v * LANES;
                vec_store(total, vec_load(total) + sums[row][v]);
            }
        }
    }
}

static __attribute__((noinline)) void multiply_panels(const panel_step *step, int rows) {
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, panel_rows, step)
}

static void panels(const repacked_weights *weights, const x86_block *block) {
    multiply_by_panels(weights, block, weights->k, TILE_ROWS, decode_panel, multiply_panels);
}

#define GROUPWISE_KERNELS                                                                          \
    { TILE_COLUMNS, sum_segments, fused, panels }

#endif
