/* The groupwise kernels for any vector width. This file has the product of many rows, which decodes
 * whole weights into panels. All sums are f32 fused multiply-adds. */
#ifndef KERNELS_X86_GROUPWISE_TEMPLATE_H
#define KERNELS_X86_GROUPWISE_TEMPLATE_H

#include "kernels/x86/fused_template.h"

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
        if (step->weights->form != (code_form)form || !has_form((code_form)form)) {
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
        int64_t start = weights->bounds[segment];
        tile_step step = {weights, codes_at(weights, weights->form, tile, start), &terms,
                          weights->bounds[segment + 1] - start};
        decode_step(&step, pair, to->words + 2 * (start - first));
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
    { TILE_COLUMNS, PERMUTES_LEVELS, sum_segments, fused, panels }

#endif
