/* The groupwise kernels for any vector width. This file has the product of many rows. The leading
 * rows decode a panel, which is up to a slice of a few vectors of columns, and keep its weights in
 * the first-level cache for the rows that follow. Decoding without them would wait for its stores.
 * All sums are f32 fused multiply-adds, in the same order for every row. */
#ifndef KERNELS_X86_GROUPWISE_TEMPLATE_H
#define KERNELS_X86_GROUPWISE_TEMPLATE_H

#include "kernels/x86/fused_template.h"

enum {
    /* The sums of a pass fill three quarters of the registers. An Ice Lake loads about one 512-bit
     * vector in a cycle, so 12 rows of 2 vectors take a tenth longer there than 6 rows of 4. */
    PASS_ROWS = 6,
    PANEL_VECTORS = REGISTERS / 8,
    PANEL_PAIRS = PANEL_VECTORS / 2,
    PANEL_COLUMNS = PANEL_VECTORS * LANES,
    PANEL_SEGMENTS = 8, /* at most */
    /* With few rows, a panel of this size leaves room in the cache for the codes and x. With many,
     * a whole slice is faster, since it adds to the totals less often. */
    SMALL_PANEL_BYTES = 16 << 10,
    LEADING_ROWS = 4,
    /* A pass asks for so many bytes before its loop, which then has fewer instructions. More at
     * once would stall it. */
    MOST_BYTES_AT_ONCE = 8 * CACHE_LINE,
    CODE_PASSES = 4 /* so many of a panel's passes prefetch codes, and any others prefetch x */
};

typedef vec_f32 panel_row[PANEL_VECTORS]; /* the weights of one input, or the sums of one row */

_Static_assert(SLICE * sizeof(panel_row) <= WIDEST_PANEL * PANEL_COLUMN_BYTES,
               "the scratch is sized for this");

/* Memory answers far more slowly than a panel is decoded, so the following rows fetch what the next
 * slice needs, a little at a time. */
typedef struct prefetch_stream {
    const uint8_t *next;
    int64_t stride; /* for each input of a pass */
} prefetch_stream;

typedef struct pass_job {
    const repacked_weights *weights;
    const uint8_t *codes;
    const int32_t *bounds;      /* of the panel's segments */
    const segment_terms *terms; /* of those segments, for the whole tile */
    int64_t segments, length;
    int first_pair; /* of the tile */
    const float *x;
    float *totals;
    panel_row *panel;
    prefetch_stream later_codes, later_x;
} pass_job;

#define FOR_EACH_PANEL_SUM(rows, row, v)                                                           \
    UNROLLED for (int(row) = 0; (row) < (rows); (row)++)                                           \
        UNROLLED for (int(v) = 0; (v) < PANEL_VECTORS; (v)++)

INLINE void clear_sums(panel_row *sums, int rows) {
    FOR_EACH_PANEL_SUM(rows, row, v) {
        sums[row][v] = (vec_f32){0};
    }
}

INLINE void add_input(panel_row *sums, const vec_f32 *weights, const float *x, int rows) {
    FOR_EACH_PANEL_SUM(rows, row, v) {
        sums[row][v] = vec_fma(weights[v], vec_splat(x[row * SLICE_STRIDE]), sums[row][v]);
    }
}

INLINE void add_sums(panel_row *sums, float *totals, int rows) {
    FOR_EACH_PANEL_SUM(rows, row, v) {
        float *total = totals + row * TOTALS_STRIDE + v * LANES;
        vec_store(total, vec_load(total) + sums[row][v]);
    }
}

/* A weight is (level - zero) * scale + addend. If the terms fold, the addend holds the zero point's
 * part, and the scale undoes load_pair's scaling. */
typedef struct panel_terms {
    panel_row zeros, scales, addends;
} panel_terms;

INLINE panel_terms load_panel_terms(const segment_terms *given, code_form form, int first_pair,
                                    bool folds) {
    panel_terms terms;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        terms.zeros[v] = given->zeros[2 * first_pair + v];
        terms.scales[v] = given->scales[2 * first_pair + v];
        terms.addends[v] = -given->mins[2 * first_pair + v];
        if (folds) {
            terms.addends[v] = vec_fnma(terms.zeros[v], terms.scales[v], terms.addends[v]);
            terms.scales[v] = true_size_from_pair(terms.scales[v], form, first_pair, v);
        }
    }
    return terms;
}

INLINE void decode_input(const uint8_t *codes, const level_vectors *table, const panel_terms *terms,
                         code_form form, int first_pair, bool folds, panel_row weights) {
    UNROLLED for (int pair = 0; pair < PANEL_PAIRS; pair++) {
        load_pair(codes, table, form, first_pair + pair, pair % PAIRS_PER_LOAD, weights + 2 * pair);
    }
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        if (!folds) {
            weights[v] = true_size_from_pair(weights[v], form, first_pair, v) - terms->zeros[v];
        }
        weights[v] = vec_fma(weights[v], terms->scales[v], terms->addends[v]);
    }
}

/* In a block with fewer rows, the others fall on the spare rows of x and of the totals. */
INLINE void leading_pass(const pass_job *job, code_form form, int first_pair, bool folds) {
    const level_vectors table = load_levels(job->weights);
    const uint8_t *codes = job->codes;
    const float *x = job->x;
    panel_row *panel = job->panel;
    panel_row sums[LEADING_ROWS];
    clear_sums(sums, LEADING_ROWS);
    for (int64_t segment = 0; segment < job->segments; segment++) {
        const panel_terms terms = load_panel_terms(&job->terms[segment], form, first_pair, folds);
        const float *end = x + (job->bounds[segment + 1] - job->bounds[segment]);
        UNROLLED_PARTLY for (; x < end; x++, panel++, codes += step_bytes(form)) {
            panel_row weights;
            decode_input(codes, &table, &terms, form, first_pair, folds, weights);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                (*panel)[v] = weights[v];
            }
            add_input(sums, weights, x, LEADING_ROWS);
        }
    }
    add_sums(sums, job->totals, LEADING_ROWS);
}

INLINE void lead_from_pair(const pass_job *job, code_form form, int first_pair) {
    if (job->weights->folds_terms) {
        leading_pass(job, form, first_pair, true);
    } else {
        leading_pass(job, form, first_pair, false);
    }
}

INLINE void lead_in_form(const pass_job *job, code_form form) {
    int first_pair = job->first_pair;
    if (!pairs_differ(form)) {
        lead_from_pair(job, form, first_pair);
        return;
    }
    UNROLLED for (int constant = 0; constant < PAIRS; constant += PANEL_PAIRS) {
        if (first_pair == constant) {
            lead_from_pair(job, form, constant);
        }
    }
}

FUNCTIONS_BY_FORM(leaders, lead_in_form, pass_job)

INLINE void following_pass(const pass_job *job, prefetch_stream ahead, int64_t first_row,
                           bool prefetches, int rows) {
    panel_row sums[PASS_ROWS];
    clear_sums(sums, rows);
    panel_row *panel = job->panel;
    const float *x = job->x + first_row * SLICE_STRIDE;
    float *totals = job->totals + first_row * TOTALS_STRIDE;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int i = 0; i < PANEL_COLUMNS; i += CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(totals + row * TOTALS_STRIDE + i);
        }
    }
    UNROLLED_PARTLY for (const float *end = x + job->length; x < end; x++, panel++) {
        if (prefetches) {
            __builtin_prefetch(ahead.next, 0, 2);
            ahead.next += ahead.stride;
        }
        add_input(sums, *panel, x, rows);
    }
    add_sums(sums, totals, rows);
}

static __attribute__((noinline)) void follow(pass_job *job, int end_row) {
    for (int row = LEADING_ROWS, pass = 0, rows; row < end_row; row += rows, pass++) {
        prefetch_stream *stream = pass < CODE_PASSES ? &job->later_codes : &job->later_x;
        int64_t bytes = stream->stride * job->length;
        rows = next_tile_rows(end_row - row, PASS_ROWS);
        if (bytes > MOST_BYTES_AT_ONCE) {
            WITH_CONSTANT_ROWS(rows, PASS_ROWS, following_pass, job, *stream, row, true)
        } else {
            for (int64_t line = 0; line < bytes; line += CACHE_LINE) {
                __builtin_prefetch(stream->next + line, 0, 2);
            }
            WITH_CONSTANT_ROWS(rows, PASS_ROWS, following_pass, job, *stream, row, false)
        }
        stream->next += bytes;
    }
}

/* Over one slice of the block, each stream then covers one slice of its data. */
static void set_prefetch_strides(pass_job *job, const x86_block *block) {
    int64_t passes = ceil_div(max_i64(block->rows - LEADING_ROWS, 1), PASS_ROWS);
    int64_t code_passes = min_i64(passes, CODE_PASSES) * (TILE_COLUMNS / PANEL_COLUMNS);
    int64_t x_passes = max_i64(passes - CODE_PASSES, 1) * ceil_div(block->columns, PANEL_COLUMNS);
    int64_t x_bytes = block->rows * SLICE_STRIDE * (int64_t)sizeof(float);
    job->later_codes.stride = ceil_div(step_bytes(job->weights->form), code_passes);
    job->later_x.stride = min_i64(ceil_div(x_bytes, x_passes * SLICE), CACHE_LINE);
}

/* Gives the job the segments from `first` that make a panel, and their x. */
static void choose_inputs(pass_job *job, const x86_block *block, int64_t first) {
    const int64_t small_panel = min_i64(SMALL_PANEL_BYTES / sizeof(panel_row), SLICE);
    int64_t end_mask = (block->call_has_few_rows ? small_panel : SLICE) - 1;
    int64_t most = min_i64(job->weights->segments - first, PANEL_SEGMENTS);
    job->bounds = job->weights->bounds + first;
    job->segments = 1;
    while (job->segments < most && (job->bounds[job->segments] & end_mask)) {
        job->segments++;
    }
    int64_t start = job->bounds[0];
    job->length = job->bounds[job->segments] - start;
    const float *slice = (const float *)block->x + start / SLICE * block->slice_words;
    job->x = slice + start % SLICE;
    if (start % SLICE == 0) {
        bool is_last = start + SLICE >= job->weights->k;
        job->later_x.next = is_last ? block->x : slice + block->slice_words;
    }
}

static void panels(const repacked_weights *weights, const x86_block *block) {
    segment_terms terms[PANEL_SEGMENTS] = {0};
    pass_job job = {.weights = weights, .terms = terms, .panel = block->panels};
    set_prefetch_strides(&job, block);
    for (int64_t segment = 0; segment < weights->segments; segment += job.segments) {
        choose_inputs(&job, block, segment);
        for (int64_t column = 0; column < block->columns; column += PANEL_COLUMNS) {
            job.first_pair = (int)(column % TILE_COLUMNS / PAIR_COLUMNS);
            if (job.first_pair == 0) {
                int64_t tile = (block->first_column + column) / TILE_COLUMNS;
                job.codes = codes_at(weights, weights->form, tile, job.bounds[0]);
                job.later_codes.next = job.codes + job.length * step_bytes(weights->form);
                for (int64_t i = 0; i < job.segments; i++) {
                    expand_tile_terms(weights, tile, segment + i, &terms[i]);
                }
            }
            job.totals = (float *)block->totals + column;
            leaders[weights->form](&job);
            follow(&job, (int)block->rows);
        }
    }
}

#define GROUPWISE_KERNELS                                                                          \
    { TILE_COLUMNS, TILE_ROWS, PERMUTES_LEVELS, sum_segments, fused, panels }

#endif
