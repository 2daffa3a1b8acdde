/* Sharing a case's rows out among its experts. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/experts/experts.h"
#include "verify/random_values.h"

#include <stdlib.h>

enum {
    /* Unless its shares are even, a masked call has as many real rows as fit in so many experts, or
     * in half of fewer. */
    FULL_MASKED_EXPERTS = 2,
    UNROUTED_RARITY = 4,
    STREAM_ROUTING = 0x726f7574
};

static const int64_t TILE_EDGES[] = {1, 15, 17, 31, 33, 63, 65, 127, 129, 257};

/* Rows to be shared out. */
typedef struct row_pool {
    int64_t rows;      /* those left, with their padding */
    int64_t alignment; /* each expert's rows are padded to a multiple of this */
    int64_t capacity;  /* of one expert */
} row_pool;

static int64_t draw_tile_edge(int64_t most, rng *random) {
    int64_t fitting = 0;
    while (fitting < (int64_t)LENGTH(TILE_EDGES) && TILE_EDGES[fitting] <= most) {
        fitting++;
    }
    /* The larger of two draws, since few cases have room for the large edges. */
    int64_t first = rng_below(random, fitting);
    return TILE_EDGES[max_i64(first, rng_below(random, fitting))];
}

/* The rows of the next expert, when `takers` are left. The last takes all that it can hold. Even
 * shares leave no padding. */
static int64_t draw_count(const row_pool *left, int64_t takers, routing_option sharing,
                          rng *random) {
    int64_t blocks = left->rows / left->alignment;
    int64_t most = min_i64(left->rows, left->capacity);
    if (most == 0 || sharing == ROWS_ONE_IN_ALL) {
        return most > 0;
    }
    if (takers > 1 && sharing == ROWS_TILE_EDGES) {
        return draw_tile_edge(most, random);
    }
    if (takers > 1 && sharing == ROWS_SKEWED) {
        blocks = rng_between(random, ceil_div(blocks, 2), ceil_div(3 * blocks, 4));
    } else {
        blocks = ceil_div(blocks, takers);
    }
    if (sharing == ROWS_EVEN) {
        return min_i64(blocks * left->alignment, most);
    }
    const int64_t paddings[] = {0, left->alignment - 1, rng_below(random, left->alignment)};
    return min_i64(blocks * left->alignment, most) - paddings[rng_below(random, LENGTH(paddings))];
}

static void share_out(row_pool left, const int32_t *takers, int64_t taker_count,
                      routing_option sharing, rng *random, int32_t *counts) {
    for (int64_t i = 0; i < taker_count; i++) {
        int64_t count = draw_count(&left, taker_count - i, sharing, random);
        counts[takers[i]] = (int32_t)count;
        left.rows -= round_up(count, left.alignment);
    }
}

/* Lists in any order the experts that may get rows, which are `least` or more, and returns their
 * number. */
static int64_t list_takers(int64_t experts, int64_t least, routing_option sharing, rng *random,
                           int32_t *takers) {
    bool has_run =
        sharing == ROWS_EMPTY_FIRST || sharing == ROWS_EMPTY_LAST || sharing == ROWS_EMPTY_RUN;
    int64_t longest = has_run ? min_i64(experts / 2, experts - least) : 0;
    int64_t length = longest;
    int64_t start = sharing == ROWS_EMPTY_LAST ? experts : 0;
    if (sharing == ROWS_EMPTY_RUN) {
        start = rng_between(random, 1, max_i64(experts - length - 1, 1));
    } else if (longest > 0) {
        length = rng_between(random, 1, longest);
    }
    start = min_i64(start, experts - length);
    int64_t count = 0;
    for (int32_t expert = 0; expert < experts; expert++) {
        if (expert < start || expert >= start + length) {
            takers[count++] = expert;
        }
    }
    shuffle(random, takers, count);
    return sharing == ROWS_TO_ONE_EXPERT || sharing == ROWS_ONE_IN_ALL ? least : count;
}

static void draw_counts(const qc_call *call, routing_option sharing, rng *random, int32_t *takers) {
    row_layout layout = row_layout_of(call);
    row_pool all = {.rows = call->m, .alignment = layout.alignment};
    all.capacity = layout.capacity ? layout.capacity : call->m;
    if (layout.capacity && sharing != ROWS_EVEN) {
        all.rows = min_i64(FULL_MASKED_EXPERTS * layout.capacity, ceil_div(call->m, 2));
        all.rows = max_i64(all.rows, layout.capacity);
    }
    int64_t taker_count = list_takers(call->experts, 1, sharing, random, takers);
    share_out(all, takers, taker_count, sharing, random, qc_input(call, "expert_counts")->data);
}

/* Each slot has experts of its own, so those of a row are distinct. Then the slots of each row are
 * shuffled. `scratch` has room for twice the experts, and the rows. */
static void draw_ids(const qc_call *call, routing_option sharing, rng *random, int32_t *scratch) {
    int32_t *ids = qc_input(call, "expert_ids")->data;
    int64_t slots = qc_input(call, "expert_ids")->shape[1];
    int32_t *takers = scratch;
    int32_t *counts = takers + call->experts;
    int32_t *column = counts + call->experts;
    int64_t taker_count = list_takers(call->experts, slots, sharing, random, takers);
    for (int64_t slot = 0; slot < slots; slot++) {
        int64_t first = slot * taker_count / slots;
        int64_t end = (slot + 1) * taker_count / slots;
        share_out((row_pool){call->m, 1, call->m}, takers + first, end - first, sharing, random,
                  counts);
        for (int64_t i = first, row = 0; i < end; i++) {
            for (int32_t taken = 0; taken < counts[takers[i]]; taken++) {
                column[row++] = takers[i];
            }
        }
        shuffle(random, column, call->m);
        for (int64_t row = 0; row < call->m; row++) {
            ids[row * slots + slot] = column[row];
        }
    }
    for (int64_t row = 0; row < call->m; row++) {
        shuffle(random, ids + row * slots, slots);
    }
}

/* One slot in a few, and every slot of one row if there are others. */
static void unroute_slots(const qc_tensor *table, rng *random) {
    int32_t *ids = table->data;
    int64_t rows = table->shape[0];
    int64_t slots = table->shape[1];
    int64_t certain = rng_below(random, rows * slots);
    for (int64_t i = 0; i < rows * slots; i++) {
        bool in_its_row = rows > 1 && i / slots == certain / slots;
        if (i == certain || in_its_row || rng_below(random, UNROUTED_RARITY) == 0) {
            ids[i] = NO_EXPERT;
        }
    }
}

/* A weight of a half or 1 rounds nothing, before the product or after it. An unrouted slot keeps
 * its weight, as it does where other devices have its expert. */
static void draw_weights(const target *t, const check_case *c, const qc_call *call, rng *random) {
    const int32_t *ids = qc_input(call, "expert_ids")->data;
    float *weights = qc_input(call, "expert_weights")->data;
    bool may_halve = probe_can_be_halved(c->probe) || probe_is_realistic(c->probe);
    bool has_one_slot = !slots_are_summed(t, c);
    for (int64_t row = 0; row < call->m; row++) {
        int64_t start = rng_below(random, c->slots);
        bool is_weighted = false;
        for (int64_t turn = 0; turn < c->slots; turn++) {
            int64_t i = row * c->slots + (start + turn) % c->slots;
            weights[i] = may_halve && rng_bool(random) ? 0.5f : 1;
            if (ids[i] != NO_EXPERT) {
                weights[i] = has_one_slot && is_weighted ? 0 : weights[i];
                is_weighted = true;
            }
        }
    }
}

qc_status draw_routing(const target *t, const check_case *c, const qc_call *call, qc_error *error) {
    int32_t *scratch = calloc((size_t)(2 * call->experts + call->m), sizeof *scratch);
    if (!scratch) {
        return OUT_OF_MEMORY(error);
    }
    rng random = {case_seed(t->suite, c, STREAM_ROUTING)};
    if (routing_of(call) == ROUTING_TOP_K) {
        draw_ids(call, row_sharing_of(t, c), &random, scratch);
        if (has_routing_option(t, c, OPTION_UNROUTED)) {
            unroute_slots(qc_input(call, "expert_ids"), &random);
        }
        draw_weights(t, c, call, &random);
    } else {
        draw_counts(call, row_sharing_of(t, c), &random, scratch);
    }
    free(scratch);
    return QC_OK;
}
