/* The groupwise kernels for any vector width and every form of codes. Lanes are columns of y and x
 * is broadcast, so no sum ever crosses lanes. All sums are f32 fused multiply-adds. */
#ifndef KERNELS_X86_GROUPWISE_TEMPLATE_H
#define KERNELS_X86_GROUPWISE_TEMPLATE_H

#include "kernels/x86/decode_template.h"

enum {
    TILE_ROWS = REGISTERS * 3 / 8, /* their sums for one pair fill most of the registers */
    DECODING_REGISTERS = 4,
    MOST_FUSED_ROWS = 48,
    MOST_SHUFFLED_ROWS = 4
};

/* One segment or slice of one tile, for a few rows. */
typedef struct tile_step {
    const repacked_weights *weights;
    const uint8_t *codes;
    const segment_terms *terms;
    int64_t length;
    const float *x;
    const float *x_sums; /* one to a row, note_count apart */
    int64_t note_count;
    float *totals;
} tile_step;

INLINE int64_t step_bytes(code_form form) {
    return TILE_COLUMNS * form_bits(form) / BYTE_BITS;
}

INLINE bool is_shuffled(code_form form) {
    return form == FORM_SHUFFLED || form == FORM_SHUFFLED_SHORT;
}

static int most_fused_rows(code_form form) {
    return is_shuffled(form) ? MOST_SHUFFLED_ROWS : MOST_FUSED_ROWS;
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

INLINE void fused_input(tile_sums sums, const uint8_t *codes, const level_vectors *table,
                        const float *x, code_form form, int first_pair, int rows) {
    UNROLLED for (int pair = 0; pair < pairs_at_once(rows); pair++) {
        vec_f32 two[2];
        load_pair(codes, table, form, first_pair + pair, pair % PAIRS_PER_LOAD, two);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec_f32 value = vec_splat(x[row * SLICE_STRIDE]);
            sums[row][2 * pair] = vec_fma(two[0], value, sums[row][2 * pair]);
            sums[row][2 * pair + 1] = vec_fma(two[1], value, sums[row][2 * pair + 1]);
        }
    }
}

/* Takes each row's sum of x, times each column's term, from the sums. */
INLINE void subtract_terms(tile_sums sums, const tile_step *step, const vec_f32 *terms, int rows) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vec_f32 x_sum = vec_splat(step->x_sums[row * step->note_count]);
        UNROLLED for (int v = 0; v < 2 * pairs_at_once(rows); v++) {
            sums[row][v] = vec_fnma(terms[v], x_sum, sums[row][v]);
        }
    }
}

INLINE void add_to_totals(tile_sums sums, const tile_step *step, int first_pair, int rows) {
    const int vectors = 2 * pairs_at_once(rows);
    float *totals = step->totals + first_pair * PAIR_COLUMNS;
    if (step->weights->has_zeros) {
        subtract_terms(sums, step, step->terms->zeros + 2 * first_pair, rows);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = vec_fma(sums[row][v], step->terms->scales[2 * first_pair + v],
                                   vec_load(totals + row * TOTALS_STRIDE + v * LANES));
        }
    }
    if (step->weights->has_mins) {
        subtract_terms(sums, step, step->terms->mins + 2 * first_pair, rows);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec_store(totals + row * TOTALS_STRIDE + v * LANES, sums[row][v]);
        }
    }
}

INLINE void fused_pass(const tile_step *step, code_form form, int first_pair, int rows) {
    const int vectors = 2 * pairs_at_once(rows);
    const level_vectors table = load_levels(step->weights);
    tile_sums sums;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = (vec_f32){0};
        }
    }
    const uint8_t *codes = step->codes;
    const float *x = step->x;
    UNROLLED_PARTLY for (const float *end = x + step->length; x < end;
                         x++, codes += step_bytes(form)) {
        UNROLLED for (int line = 0; line < step_bytes(form); line += CACHE_LINE) {
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        }
        fused_input(sums, codes, &table, x, form, first_pair, rows);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] =
                true_size(sums[row][v], form, first_pair + v / 2, v / 2 % PAIRS_PER_LOAD, v % 2);
        }
    }
    add_to_totals(sums, step, first_pair, rows);
}

/* In these forms each pair has instructions of its own, and so has to be a constant. */
INLINE bool pairs_differ(code_form form) {
    return form == FORM_SIX_BITS || is_shuffled(form);
}

INLINE void fused_step(const tile_step *step, code_form form, int rows) {
    if (pairs_differ(form)) {
        UNROLLED for (int pair = 0; pair < PAIRS; pair += pairs_at_once(rows)) {
            fused_pass(step, form, pair, rows);
        }
        return;
    }
    for (int pair = 0; pair < PAIRS; pair += pairs_at_once(rows)) {
        fused_pass(step, form, pair, rows);
    }
}

/* The weights' side of a step. */
INLINE tile_step step_at(const repacked_weights *weights, code_form form, int64_t tile,
                         int64_t segment, const segment_terms *terms) {
    int64_t start = weights->bounds[segment];
    return (tile_step){.weights = weights,
                       .codes = weights->codes + (tile * weights->k + start) * step_bytes(form),
                       .terms = terms,
                       .length = weights->bounds[segment + 1] - start};
}

static __attribute__((noinline)) void expand_tile_terms(const repacked_weights *weights,
                                                        int64_t tile, int64_t segment,
                                                        segment_terms *to) {
    expand_terms(weights, tile, segment, 0, TILE_VECTORS, to);
}

/* A few rows of the block, from `row`, against the whole tile at its `column`. */
INLINE void fused_rows(const repacked_weights *weights, const x86_block *block, int64_t row,
                       int64_t column, code_form form, int rows) {
    int64_t tile = (block->first_column + column) / TILE_COLUMNS;
    for (int64_t segment = 0; segment < weights->segments; segment++) {
        segment_terms terms;
        expand_tile_terms(weights, tile, segment, &terms);
        tile_step step = step_at(weights, form, tile, segment, &terms);
        uint32_t start = (uint32_t)weights->bounds[segment];
        step.x = (const float *)block->x + start / SLICE * block->slice_words + row * SLICE_STRIDE +
                 start % SLICE;
        step.x_sums = (const float *)block->notes + row * block->note_count + segment;
        step.note_count = block->note_count;
        step.totals = (float *)block->totals + row * TOTALS_STRIDE + column;
        fused_step(&step, form, rows);
    }
}

/* Each form gets a function of its own, which keeps the compiler's work in bounds. */
#define FUSED_FUNCTION(name, form, most)                                                           \
    static __attribute__((noinline)) void name(const repacked_weights *weights,                    \
                                               const x86_block *block, int64_t row,                \
                                               int64_t column, int rows) {                         \
        WITH_CONSTANT_ROWS(rows, most, fused_rows, weights, block, row, column, form)              \
    }

enum {
    SHUFFLED_TILE_ROWS = PERMUTES_LEVELS ? 0 : MOST_SHUFFLED_ROWS
};

FUSED_FUNCTION(fused_nibbles, FORM_NIBBLES, TILE_ROWS)
FUSED_FUNCTION(fused_shuffled, FORM_SHUFFLED, SHUFFLED_TILE_ROWS)
FUSED_FUNCTION(fused_shuffled_short, FORM_SHUFFLED_SHORT, SHUFFLED_TILE_ROWS)
FUSED_FUNCTION(fused_six_bits, FORM_SIX_BITS, TILE_ROWS)
FUSED_FUNCTION(fused_bytes, FORM_BYTES, TILE_ROWS)
FUSED_FUNCTION(fused_e4m3, FORM_E4M3, TILE_ROWS)

static void fused(const repacked_weights *weights, const x86_block *block) {
    static __typeof__(fused_bytes) *const functions[FORM_COUNT] = {[FORM_NIBBLES] = fused_nibbles,
                                                                   [FORM_SHUFFLED] = fused_shuffled,
                                                                   [FORM_SHUFFLED_SHORT] =
                                                                       fused_shuffled_short,
                                                                   [FORM_SIX_BITS] = fused_six_bits,
                                                                   [FORM_BYTES] = fused_bytes,
                                                                   [FORM_E4M3] = fused_e4m3};
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS) {
        for (int row = 0, rows; row < block->rows; row += rows) {
            rows = next_tile_rows((int)block->rows - row, TILE_ROWS);
            functions[weights->form](weights, block, row, column, rows);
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

/* The step's terms are those of this pair alone. */
INLINE void decode_pair(const tile_step *step, code_form form, int pair, vec_i32 *words) {
    const level_vectors table = load_levels(step->weights);
    const segment_terms *terms = step->terms;
    const vec_f32 scales[2] = {terms->scales[0], terms->scales[1]};
    const vec_f32 zeros[2] = {terms->zeros[0], terms->zeros[1]};
    const vec_f32 addends[2] = {-terms->mins[0], -terms->mins[1]};
    const bool may_have_zeros = !is_shuffled(form) && form != FORM_E4M3;
    const uint8_t *codes = step->codes;
    for (int64_t k = 0, length = step->length; k < length; k++, codes += step_bytes(form)) {
        __builtin_prefetch(codes + PREFETCH_BYTES, 0, 2);
        vec_f32 two[2];
        load_pair(codes, &table, form, pair, 0, two);
        UNROLLED for (int v = 0; v < 2; v++) {
            vec_f32 levels = true_size(two[v], form, pair, 0, v);
            vec_f32 steps = may_have_zeros ? levels - zeros[v] : levels;
            words[2 * k + v] = (vec_i32)vec_fma(steps, scales[v], addends[v]);
        }
    }
}

INLINE void decode_step(const tile_step *step, int pair, vec_i32 *words) {
    UNROLLED for (int form = 0; form < FORM_COUNT; form++) {
        if (step->weights->form != (code_form)form) {
            continue;
        }
        if (!pairs_differ((code_form)form)) {
            decode_pair(step, (code_form)form, pair, words);
            continue;
        }
        UNROLLED for (int constant = 0; constant < PAIRS; constant++) {
            if (pair == constant) {
                decode_pair(step, (code_form)form, constant, words);
            }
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
    int64_t tile = column / TILE_COLUMNS;
    int64_t end = min_i64(first + SLICE, weights->k);
    segment_terms terms;
    terms.zeros[0] = terms.zeros[1] = terms.mins[0] = terms.mins[1] = (vec_f32){0};
    for (int64_t segment = find_segment(weights, first); weights->bounds[segment] < end;
         segment++) {
        expand_terms(weights, tile, segment, 2 * pair, 2, &terms);
        tile_step step = step_at(weights, weights->form, tile, segment, &terms);
        decode_step(&step, pair, to->words + 2 * (weights->bounds[segment] - first));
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
    { TILE_COLUMNS, PERMUTES_LEVELS, most_fused_rows, sum_segments, fused, panels }

#endif
