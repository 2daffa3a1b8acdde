/* The product of a few rows, for any vector width and every form of codes. Codes are decoded in
 * registers, and each segment's sums are scaled afterwards. Lanes are columns of y and x is
 * broadcast, so no sum ever crosses lanes.
 *
 * With 16 registers, so few rows share a decoded vector that decoding it for each tile of rows is
 * slow. There the leading rows keep the levels that they decode, and the others follow at once. */
#ifndef KERNELS_X86_FUSED_TEMPLATE_H
#define KERNELS_X86_FUSED_TEMPLATE_H

#include "kernels/x86/decode_template.h"

enum {
    TILE_ROWS = REGISTERS * 3 / 8, /* their sums for one pair fill most of the registers */
    KEEPS_LEVELS = REGISTERS <= 16,
    LEADING_ROWS = 4,
    DECODING_REGISTERS = 4
};

/* One segment of one pair, as load_pair gave them. */
typedef struct kept_levels {
    vec_f32 levels[SLICE][2];
    vec_f32 true_sizes[2]; /* the factors of true_size */
    bool is_scaled;        /* some of them may be other than 1 */
} kept_levels;

_Static_assert(sizeof(kept_levels) <= WIDEST_PANEL * PANEL_COLUMN_BYTES || !KEEPS_LEVELS,
               "the scratch is that of one panel");

/* One segment of one tile, for some rows. */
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

/* The part of a step that is summed in registers. `rows` and `pairs` are constants once inlined. */
typedef struct pass_shape {
    int first_row, rows;
    int first_pair, pairs;
} pass_shape;

typedef vec_f32 pass_sums[TILE_ROWS][TILE_VECTORS];

#define FOR_EACH_SUM(pass, row, v)                                                                 \
    UNROLLED for (int(row) = 0; (row) < (pass).rows; (row)++)                                      \
        UNROLLED for (int(v) = 0; (v) < 2 * (pass).pairs; (v)++)

/* Each row needs a register for its x and two for the sums of each pair. The result is 1, 2 or 4,
 * so that it divides the pairs of a tile. */
INLINE int pairs_at_once(int rows) {
    int pairs_that_fit = ((REGISTERS - DECODING_REGISTERS) / rows - 1) / 2;
    if (pairs_that_fit >= PAIRS) {
        return PAIRS;
    }
    return pairs_that_fit >= PAIRS / 2 ? PAIRS / 2 : 1;
}

/* Takes each row's sum of x, times each column's term, from the sums. */
INLINE void subtract_terms(pass_sums sums, const tile_step *step, pass_shape pass,
                           const vec_f32 *terms) {
    FOR_EACH_SUM(pass, row, v) {
        vec_f32 x_sum = vec_splat(step->x_sums[(pass.first_row + row) * step->note_count]);
        sums[row][v] = vec_fnma(terms[2 * pass.first_pair + v], x_sum, sums[row][v]);
    }
}

INLINE void add_to_totals(pass_sums sums, const tile_step *step, pass_shape pass) {
    float *totals = step->totals + pass.first_row * TOTALS_STRIDE + pass.first_pair * PAIR_COLUMNS;
    if (step->weights->has_zeros) {
        subtract_terms(sums, step, pass, step->terms->zeros);
    }
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = vec_fma(sums[row][v], step->terms->scales[2 * pass.first_pair + v],
                               vec_load(totals + row * TOTALS_STRIDE + v * LANES));
    }
    if (step->weights->has_mins) {
        subtract_terms(sums, step, pass, step->terms->mins);
    }
    FOR_EACH_SUM(pass, row, v) {
        vec_store(totals + row * TOTALS_STRIDE + v * LANES, sums[row][v]);
    }
}

INLINE vec_f32 true_size_in_pass(vec_f32 values, code_form form, pass_shape pass, int v) {
    return true_size(values, form, pass.first_pair + v / 2, v / 2 % PAIRS_PER_LOAD, v % 2);
}

/* It takes the step's first rows. If others follow, it `keeps` the levels for them. */
INLINE void decoding_pass(const tile_step *step, code_form form, pass_shape pass, bool keeps,
                          kept_levels *kept) {
    const level_vectors table = load_levels(step->weights);
    pass_sums sums;
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = (vec_f32){0};
    }
    const uint8_t *codes = step->codes;
    const float *x = step->x;
    const int64_t fetched_bytes = keeps ? 0 : step_bytes(form); /* see code_prefetch */
    UNROLLED_PARTLY for (int64_t k = 0, length = step->length; k < length;
                         k++, codes += step_bytes(form)) {
        UNROLLED for (int line = 0; line < fetched_bytes; line += CACHE_LINE) {
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        }
        UNROLLED for (int pair = 0; pair < pass.pairs; pair++) {
            vec_f32 two[2];
            load_pair(codes, &table, form, pass.first_pair + pair, pair % PAIRS_PER_LOAD, two);
            if (keeps) {
                kept->levels[k][0] = two[0];
                kept->levels[k][1] = two[1];
            }
            UNROLLED for (int row = 0; row < pass.rows; row++) {
                vec_f32 value = vec_splat(x[row * SLICE_STRIDE + k]);
                sums[row][2 * pair] = vec_fma(two[0], value, sums[row][2 * pair]);
                sums[row][2 * pair + 1] = vec_fma(two[1], value, sums[row][2 * pair + 1]);
            }
        }
    }
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = true_size_in_pass(sums[row][v], form, pass, v);
    }
    add_to_totals(sums, step, pass);
}

/* The following passes take turns to fetch later codes, since the leading one would ask for them
 * faster than memory answers. */
typedef struct code_prefetch {
    const uint8_t *next;
    int64_t bytes_per_input;
} code_prefetch;

INLINE void following_pass(const tile_step *step, const kept_levels *kept, code_prefetch ahead,
                           int first_pair, int first_row, int rows) {
    const pass_shape pass = {first_row, rows, first_pair, 1};
    pass_sums sums;
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = (vec_f32){0};
    }
    const float *x = step->x + first_row * SLICE_STRIDE;
    UNROLLED_PARTLY for (int64_t k = 0, length = step->length; k < length; k++) {
        __builtin_prefetch(ahead.next + k * ahead.bytes_per_input);
        FOR_EACH_SUM(pass, row, v) {
            vec_f32 value = vec_splat(x[row * SLICE_STRIDE + k]);
            sums[row][v] = vec_fma(kept->levels[k][v], value, sums[row][v]);
        }
    }
    if (kept->is_scaled) {
        FOR_EACH_SUM(pass, row, v) {
            sums[row][v] *= kept->true_sizes[v];
        }
    }
    add_to_totals(sums, step, pass);
}

static __attribute__((noinline)) void follow(const tile_step *step, const kept_levels *kept,
                                             int first_pair, int end_row) {
    int passes = (end_row - LEADING_ROWS + TILE_ROWS - 1) / TILE_ROWS;
    int share = (int)step_bytes(step->weights->form) / PAIRS;
    code_prefetch ahead = {step->codes + PREFETCH_BYTES + first_pair * share * step->length,
                           share / passes};
    for (int row = LEADING_ROWS, rows; row < end_row; row += rows) {
        rows = next_tile_rows(end_row - row, TILE_ROWS);
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, following_pass, step, kept, ahead, first_pair, row)
        ahead.next += ahead.bytes_per_input * step->length;
    }
}

INLINE void multiply_pairs(const tile_step *step, const x86_block *block, code_form form,
                           pass_shape pass, bool leads) {
    kept_levels *kept = block->panels;
    decoding_pass(step, form, pass, leads, kept);
    if (leads) {
        kept->is_scaled = is_scaled(form);
        UNROLLED for (int v = 0; v < 2; v++) {
            kept->true_sizes[v] = true_size_in_pass(vec_splat(1), form, pass, v);
        }
        follow(step, kept, pass.first_pair, (int)block->rows);
    }
}

INLINE void multiply_step(const tile_step *step, const x86_block *block, code_form form, bool leads,
                          int rows) {
    const int pairs = leads ? 1 : pairs_at_once(rows);
    if (pairs_differ(form)) {
        UNROLLED for (int pair = 0; pair < PAIRS; pair += pairs) {
            multiply_pairs(step, block, form, (pass_shape){0, rows, pair, pairs}, leads);
        }
        return;
    }
    for (int pair = 0; pair < PAIRS; pair += pairs) {
        multiply_pairs(step, block, form, (pass_shape){0, rows, pair, pairs}, leads);
    }
}

static __attribute__((noinline)) void expand_tile_terms(const repacked_weights *weights,
                                                        int64_t tile, int64_t segment,
                                                        segment_terms *to) {
    expand_terms(weights, tile, segment, 0, TILE_VECTORS, to);
}

/* Some of the block's rows, from `row`, against the whole tile at its `column`. If they lead, all
 * the others follow. */
INLINE void multiply_tile(const repacked_weights *weights, const x86_block *block, int row,
                          int64_t column, code_form form, bool leads, int rows) {
    int64_t tile = (block->first_column + column) / TILE_COLUMNS;
    for (int64_t segment = 0; segment < weights->segments; segment++) {
        segment_terms terms;
        expand_tile_terms(weights, tile, segment, &terms);
        uint32_t start = (uint32_t)weights->bounds[segment];
        tile_step step = {.weights = weights,
                          .codes = codes_at(weights, form, tile, start),
                          .terms = &terms,
                          .length = weights->bounds[segment + 1] - (int64_t)start,
                          .x = (const float *)block->x + start / SLICE * block->slice_words +
                               row * SLICE_STRIDE + start % SLICE,
                          .x_sums = (const float *)block->notes + row * block->note_count + segment,
                          .note_count = block->note_count,
                          .totals = (float *)block->totals + row * TOTALS_STRIDE + column};
        multiply_step(&step, block, form, leads, rows);
    }
}

INLINE void multiply_tile_of_form(const repacked_weights *weights, const x86_block *block,
                                  int64_t column, code_form form) {
    if (!has_form(form)) {
        return;
    }
    if (KEEPS_LEVELS && block->rows > TILE_ROWS) {
        multiply_tile(weights, block, 0, column, form, true, LEADING_ROWS);
        return;
    }
    for (int row = 0, rows; row < block->rows; row += rows) {
        rows = next_tile_rows((int)block->rows - row, TILE_ROWS);
        WITH_CONSTANT_ROWS(rows, TILE_ROWS, multiply_tile, weights, block, row, column, form, false)
    }
}

/* Each form gets a function of its own, which keeps the compiler's work in bounds. */
#define FUSED_FUNCTION(name, form)                                                                 \
    static __attribute__((noinline)) void name(const repacked_weights *weights,                    \
                                               const x86_block *block, int64_t column) {           \
        multiply_tile_of_form(weights, block, column, form);                                       \
    }

FUSED_FUNCTION(fused_nibbles, FORM_NIBBLES)
FUSED_FUNCTION(fused_shuffled, FORM_SHUFFLED)
FUSED_FUNCTION(fused_shuffled_short, FORM_SHUFFLED_SHORT)
FUSED_FUNCTION(fused_six_bits, FORM_SIX_BITS)
FUSED_FUNCTION(fused_bytes, FORM_BYTES)
FUSED_FUNCTION(fused_e4m3, FORM_E4M3)

static void fused(const repacked_weights *weights, const x86_block *block) {
    static __typeof__(fused_bytes) *const functions[FORM_COUNT] = {[FORM_NIBBLES] = fused_nibbles,
                                                                   [FORM_SHUFFLED] = fused_shuffled,
                                                                   [FORM_SHUFFLED_SHORT] =
                                                                       fused_shuffled_short,
                                                                   [FORM_SIX_BITS] = fused_six_bits,
                                                                   [FORM_BYTES] = fused_bytes,
                                                                   [FORM_E4M3] = fused_e4m3};
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS) {
        functions[weights->form](weights, block, column);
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

#endif
