/* Mistakes in which terms a product sums. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/quantized_x.h"

static void sum_nothing(const call_model *s, const candidate *tried, epilogue *e) {
    bool drops_bias = tried->first;
    (void)s;
    e->sum = 0;
    e->bias = drops_bias ? 0 : e->bias;
}

/* A hypothesis that counts some terms once less, or once more. */
#define LOST_AND_DOUBLED(name, terms)                                                              \
    static void lose_##name(const call_model *s, const candidate *tried, epilogue *e) {            \
        e->sum -= terms(s, tried, e);                                                              \
    }                                                                                              \
    static void double_##name(const call_model *s, const candidate *tried, epilogue *e) {          \
        e->sum += terms(s, tried, e);                                                              \
    }

static double one_term(const call_model *s, const candidate *tried, const epilogue *e) {
    int64_t k = tried->first;
    return partial_sum(s, tried, e, k, k + 1);
}
LOST_AND_DOUBLED(one, one_term)

/* Each start is tried with the largest tile that it aligns to, and the smaller ones. */
static double one_tile(const call_model *s, const candidate *tried, const epilogue *e) {
    int64_t start = tried->first;
    int64_t tile = tried->second;
    return start % tile ? 0 : partial_sum(s, tried, e, start, start + tile);
}
LOST_AND_DOUBLED(tile, one_tile)

static double last_terms(const call_model *s, const candidate *tried, const epilogue *e) {
    return partial_sum(s, tried, e, s->k - tile_or_group(s, tried->first), s->k);
}
LOST_AND_DOUBLED(last, last_terms)

enum {
    EDGE_LAST,
    EDGE_LATER_FIRST,
    EDGE_FIRST
};

static const char *const edges[] = {[EDGE_LAST] = "last term of each",
                                    [EDGE_LATER_FIRST] = "first term of each later",
                                    [EDGE_FIRST] = "first term of each"};

static double tile_edges(const call_model *s, const candidate *tried, const epilogue *e) {
    int32_t edge = tried->second;
    int64_t tile = tile_or_group(s, tried->first);
    double sum = 0;
    const int64_t starts[] = {[EDGE_LAST] = tile - 1, [EDGE_LATER_FIRST] = tile, [EDGE_FIRST] = 0};
    for (int64_t k = starts[edge]; k < s->k; k += tile) {
        sum += partial_sum(s, tried, e, k, k + 1);
    }
    return sum;
}
LOST_AND_DOUBLED(edges, tile_edges)

static void lose_remainder(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tile_or_group(s, tried->first);
    e->sum -= partial_sum(s, tried, e, s->k - s->k % tile, s->k);
}

static void lose_last_tile(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tried->first;
    e->sum -= partial_sum(s, tried, e, (s->k - 1) / tile * tile, s->k);
}

static void lose_split_remainder(const call_model *s, const candidate *tried, epilogue *e) {
    int32_t splits = tried->first;
    int32_t tile = tried->second;
    int64_t step = (int64_t)splits * tile;
    e->sum -= partial_sum(s, tried, e, s->k - s->k % step, s->k);
}

static void stop_early(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t stop = tried->first;
    e->sum -= partial_sum(s, tried, e, stop, s->k);
}

static void keep_last_tile(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tile_or_group(s, tried->first);
    e->sum = partial_sum(s, tried, e, (s->k - 1) / tile * tile, s->k);
}

/* The last tile is moved back so as to end at K. */
static void overlap_last_tile(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tried->first;
    e->sum += s->k % tile ? partial_sum(s, tried, e, s->k - tile, s->k - s->k % tile) : 0;
}

static void repeat_last_term(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tried->first;
    e->sum += (double)(round_up(s->k, tile) - s->k) * partial_sum(s, tried, e, s->k - 1, s->k);
}

/* x in memory, with `gap` elements of margin after each row. */
static double stored_x(const call_model *s, int64_t index, int64_t gap) {
    int64_t m = index / (s->k + gap);
    int64_t k = index % (s->k + gap);
    return m < s->m && k < s->k ? model_x(s, m, k)
                                : filled_value(s->x.tensor.dtype, s->margin_fill);
}

typedef enum overrun_weights {
    OVERRUN_WRAPS,
    OVERRUN_NEXT_OUTPUT,
    OVERRUN_NEXT_CODES,
    OVERRUN_REPEATS
} overrun_weights;

static const char *const overrun_weights_names[] = {
    [OVERRUN_WRAPS] = "the output's first weights",
    [OVERRUN_NEXT_OUTPUT] = "the next output's first weights",
    [OVERRUN_NEXT_CODES] = "the next output's first codes",
    [OVERRUN_REPEATS] = "the output's last weight"};

static term term_past_k(const call_model *s, overrun_weights weights, const epilogue *e,
                        int64_t beyond) {
    term last = term_at(s, e->m, e->n, s->k - 1);
    switch (weights) {
    case OVERRUN_WRAPS:
        return term_at(s, e->m, e->n, beyond);
    case OVERRUN_NEXT_OUTPUT:
        return e->n + 1 < s->n ? term_at(s, e->m, e->n + 1, beyond) : (term){.has_weight = true};
    case OVERRUN_NEXT_CODES:
        last.code = model_code(s, e->n + 1, beyond);
        return last;
    default:
        return last;
    }
}

static void overrun_k(const call_model *s, const candidate *tried, epilogue *e) {
    int64_t tile = tried->first;
    overrun_weights weights = tried->second;
    int64_t overrun = min_i64(round_up(s->k, tile) - s->k, s->k);
    for (int64_t i = 0; e->m + 1 < s->m && i < overrun; i++) {
        term t = term_past_k(s, weights, e, i);
        e->sum += term_at(s, e->m + 1, e->n, i).x * term_weight(s, tried, &t);
    }
}

static void add_workspace(const call_model *s, const candidate *tried, epilogue *e) {
    int32_t elements = tried->first;
    bool has_type_of_output = tried->second;
    e->sum += elements * filled_value(has_type_of_output ? e->dtype : QC_F32, s->workspace_fill);
}

static void step_batches_by_one_row(const call_model *s, const candidate *tried, term *t) {
    int32_t rows_per_item = tried->first;
    const qc_tensor *x = &s->x.tensor;
    int64_t rows = x->rank > 2 ? x->shape[x->rank - 2] : s->m;
    t->x = term_at(s, rows_per_item * (t->m / rows) + t->m % rows, t->n, t->k).x;
}

static const char *const batch_starts[] = {"row 0", "row b"};

static void drop_nan(const call_model *s, const candidate *tried, term *t) {
    (void)s;
    (void)tried;
    t->x = isnan(t->x) ? 0 : t->x;
}

static void ignore_stride(const call_model *s, const candidate *tried, term *t) {
    int64_t gap = tried->first;
    t->x = stored_x(s, t->m * s->k + t->k, gap);
}

static void slip_row(const call_model *s, const candidate *tried, term *t) {
    t->x = term_at(s, slipped(tried->first, t->m, s->m), t->n, t->k).x;
}

static void keep_earlier_x(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->x = term_at(s->earlier, t->m, t->n, t->k).x;
}

static void misread_x(const call_model *s, const candidate *tried, term *t) {
    (void)tried;
    t->x = misread_as_other_type(s->x.tensor.dtype, t->x);
}

static const hypothesis table[] = {
    {NOTHING_SUMMED, "", SUMS, EITHER, .epilogue = sum_nothing},
    {"term-lost",
     "The last term, k = K - 1, is left out.",
     SUMS,
     {EACH, 1, 1},
     .epilogue = lose_last},
    {"term-lost", "The $2 group is left out.", SUMS | HAS_GROUPS, .second = NAMED(edges),
     .epilogue = lose_edges},
    {"term-lost",
     "The $2 tile of $1 is left out.",
     SUMS,
     {DOUBLING, 2, 8192},
     NAMED(edges),
     .epilogue = lose_edges},
    {"k-tail-lost",
     "The last K mod $1 terms are left out.",
     SUMS,
     {DOUBLING, 2, 4096},
     .epilogue = lose_remainder},
    {"k-tail-lost", "The terms of a short last group are left out.", SUMS | HAS_GROUPS,
     .epilogue = lose_remainder},
    {"k-tail-lost",
     "The last $1 terms are left out.",
     SUMS,
     {DOUBLING, 2, 1024},
     .epilogue = lose_last},
    {"k-tail-lost", "The last group is left out.", SUMS | HAS_GROUPS, .epilogue = lose_last},
    {"k-tail-lost",
     "The last tile of $1 terms, whole or not, is left out.",
     SUMS,
     {DOUBLING, 2, 1024},
     .epilogue = lose_last_tile},
    {"k-tail-lost",
     "K is split $1 ways in steps of $2, and what remains is left out.",
     SUMS,
     {EACH, 3, 7},
     {DOUBLING, 1, 256},
     .epilogue = lose_split_remainder},
    {"k-tail-lost",
     "The terms from k = $1 on are left out.",
     SUMS,
     {DOUBLING, 32, 32768},
     .general = true,
     .epilogue = stop_early},
    {"term-lost",
     "Term k = $1 is left out.",
     SUMS,
     {EACH_K},
     .general = true,
     .local = true,
     .epilogue = lose_one},
    {"term-lost",
     "The $2 terms from k = $1 on are left out.",
     SUMS,
     {EACH_K},
     {DOUBLING, 2, 256},
     .general = true,
     .local = true,
     .epilogue = lose_tile},
    {"term-doubled",
     "The last $1 terms are counted twice.",
     SUMS,
     {DOUBLING, 2, 1024},
     .epilogue = double_last},
    {"term-doubled",
     "The last term, k = K - 1, is counted twice.",
     SUMS,
     {EACH, 1, 1},
     .epilogue = double_last},
    {"term-doubled", "The $2 group is counted twice.", SUMS | HAS_GROUPS, .second = NAMED(edges),
     .epilogue = double_edges},
    {"term-doubled",
     "The $2 tile of $1 is counted twice.",
     SUMS,
     {DOUBLING, 2, 8192},
     NAMED(edges),
     .epilogue = double_edges},
    {"term-doubled",
     "The last tile of $1 is moved back to end at K, and what it overlaps is counted twice.",
     SUMS,
     {DOUBLING, 2, 1024},
     .epilogue = overlap_last_tile},
    {"term-doubled",
     "The last term is repeated to fill a tile of $1: its index is clamped, but it is not masked.",
     SUMS,
     {DOUBLING, 2, 1024},
     .epilogue = repeat_last_term},
    {"term-doubled",
     "Term k = $1 is counted twice.",
     SUMS,
     {EACH_K},
     .general = true,
     .local = true,
     .epilogue = double_one},
    {"term-doubled",
     "The $2 terms from k = $1 on are counted twice.",
     SUMS,
     {EACH_K},
     {DOUBLING, 2, 256},
     .general = true,
     .local = true,
     .epilogue = double_tile},
    {"sum-overwritten", "Only the last group's terms are kept: each group overwrites the sum.",
     SUMS | HAS_GROUPS, .epilogue = keep_last_tile},
    {"sum-overwritten",
     "Only the last tile of $1 terms is kept: each tile overwrites the sum.",
     SUMS,
     {DOUBLING, 8, 4096},
     .epilogue = keep_last_tile},
    {"stride-ignored",
     "The rows of x are read as if they were contiguous.",
     HAS_DENSE_X | HAS_STRIDE,
     {EACH, 1, 256},
     .local = true,
     .moves_x = true,
     .term = ignore_stride},
    {"row-index",
     "For each row of the output, x is taken from $1.",
     SUMS,
     {EACH_SLIP},
     .moves_x = true,
     .term = slip_row},
    {"row-index", "Item b of a batch of x is taken to start at $1.", HAS_DENSE_X,
     NAMED(batch_starts), .moves_x = true, .term = step_batches_by_one_row},
    {"k-tail-overrun",
     "The last tile of $1 runs past K into the next row of x, against $2.",
     HAS_DENSE_X,
     {DOUBLING, 2, 1024},
     NAMED(overrun_weights_names),
     .epilogue = overrun_k},
    {"workspace-not-cleared",
     "Partial sums are added to what the workspace held, in $1 of its elements for each output.",
     SUMS,
     {EACH, 1, 16},
     EITHER,
     .epilogue = add_workspace},
    {"nan-dropped", "A NaN in x is taken for 0.", HAS_DENSE_X, .term = drop_nan},
    {"stale-input", "The x of the earlier call is used.", HAS_DENSE_X | HAS_EARLIER,
     .moves_x = true, .term = keep_earlier_x},
    {"x-type", "The bits of x are read as the other 16-bit type.", HAS_DENSE_X, .term = misread_x},
    {0},
};

const hypothesis_table sum_hypotheses = {SUMS, table, predict_from_codes};
