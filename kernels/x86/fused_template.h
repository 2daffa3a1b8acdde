/* The product of a few rows, for any vector width and every form of codes. Codes are decoded in
 * registers, and each segment's sums are scaled afterwards. Lanes are columns of y and x is
 * broadcast, so no sum ever crosses lanes. */
#ifndef KERNELS_X86_FUSED_TEMPLATE_H
#define KERNELS_X86_FUSED_TEMPLATE_H

#include "kernels/x86/decode_template.h"

enum {
    TILE_ROWS = REGISTERS * 3 / 8, /* their sums for one pair fill most of the registers */
    DECODING_REGISTERS = 4
};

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
    int rows;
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
        vec_f32 x_sum = vec_splat(step->x_sums[row * step->note_count]);
        sums[row][v] = vec_fnma(terms[2 * pass.first_pair + v], x_sum, sums[row][v]);
    }
}

INLINE void add_to_totals(pass_sums sums, const tile_step *step, pass_shape pass) {
    float *totals = step->totals + pass.first_pair * PAIR_COLUMNS;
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

INLINE void multiply_pairs(const tile_step *step, code_form form, pass_shape pass) {
    const level_vectors table = load_levels(step->weights);
    pass_sums sums;
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = (vec_f32){0};
    }
    const uint8_t *codes = step->codes;
    const float *x = step->x;
    UNROLLED_PARTLY for (int64_t k = 0, length = step->length; k < length;
                         k++, codes += step_bytes(form)) {
        UNROLLED for (int line = 0; line < step_bytes(form); line += CACHE_LINE) {
            __builtin_prefetch(codes + line + PREFETCH_BYTES);
        }
        UNROLLED for (int pair = 0; pair < pass.pairs; pair++) {
            vec_f32 two[2];
            load_pair(codes, &table, form, pass.first_pair + pair, pair % PAIRS_PER_LOAD, two);
            UNROLLED for (int row = 0; row < pass.rows; row++) {
                vec_f32 value = vec_splat(x[row * SLICE_STRIDE + k]);
                sums[row][2 * pair] = vec_fma(two[0], value, sums[row][2 * pair]);
                sums[row][2 * pair + 1] = vec_fma(two[1], value, sums[row][2 * pair + 1]);
            }
        }
    }
    FOR_EACH_SUM(pass, row, v) {
        sums[row][v] = true_size_from_pair(sums[row][v], form, pass.first_pair, v);
    }
    add_to_totals(sums, step, pass);
}

INLINE void multiply_step(const tile_step *step, code_form form, int rows) {
    const int pairs = pairs_at_once(rows);
    if (pairs_differ(form)) {
        UNROLLED for (int pair = 0; pair < PAIRS; pair += pairs) {
            multiply_pairs(step, form, (pass_shape){rows, pair, pairs});
        }
        return;
    }
    for (int pair = 0; pair < PAIRS; pair += pairs) {
        multiply_pairs(step, form, (pass_shape){rows, pair, pairs});
    }
}

static __attribute__((noinline)) void expand_tile_terms(const repacked_weights *weights,
                                                        int64_t tile, int64_t segment,
                                                        segment_terms *to) {
    expand_terms(weights, tile, segment, 0, TILE_VECTORS, to);
}

/* The block's rows against the whole tile at its `column`. */
INLINE void multiply_tile(const repacked_weights *weights, const x86_block *block, int64_t column,
                          code_form form, int rows) {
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
                               start % SLICE,
                          .x_sums = (const float *)block->notes + segment,
                          .note_count = block->note_count,
                          .totals = (float *)block->totals + column};
        multiply_step(&step, form, rows);
    }
}

typedef struct tile_job {
    const repacked_weights *weights;
    const x86_block *block;
    int64_t column;
} tile_job;

INLINE void multiply_tile_of_form(const tile_job *job, code_form form){
    WITH_CONSTANT_ROWS(job->block->rows, TILE_ROWS, multiply_tile, job->weights, job->block,
                       job->column, form)}

FUNCTIONS_BY_FORM(fused_tiles, multiply_tile_of_form, tile_job)

    static void fused(const repacked_weights *weights, const x86_block *block) {
    for (int64_t column = 0; column < block->columns; column += TILE_COLUMNS) {
        fused_tiles[weights->form](&(tile_job){weights, block, column});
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
