#include "verify/diagnosis/routing_mistakes.h"

#include "base/tensor.h"

#include <inttypes.h>

enum {
    TILE_COUNT = 9, /* the powers of two from 1 to 256 */
    BYTE_VALUES = 256
};

#define COUNT_OF(list) ((int32_t)LENGTH(list))

static int64_t tile_of(int32_t parameter) {
    return (int64_t)1 << parameter;
}

static bool is_top_k(const routed_call *s) {
    return s->routes->kind == ROUTING_TOP_K;
}

static int64_t first_row_of(const routing *r, row_layout layout, int64_t expert) {
    int64_t first = 0;
    for (int64_t before = 0; before < expert; before++) {
        first = next_first_row(layout, first, r->counts[before]);
    }
    return first;
}

/* Gives the slot the expert that has the row under these counts and this layout, or none. */
static void place_row(const routing *r, row_layout layout, int64_t row, slot_use *slot) {
    int64_t first = 0;
    slot->expert = NO_EXPERT;
    for (int64_t expert = 0; expert < r->experts; expert++) {
        if (row >= first && row < first + r->counts[expert]) {
            slot->expert = expert;
            slot->position = row - first;
        }
        first = next_first_row(layout, first, r->counts[expert]);
    }
}

/* Another expert's tensors */

typedef enum expert_slip {
    FIRST_EXPERT,
    LAST_EXPERT,
    PREVIOUS_OR_FIRST,
    PREVIOUS_OR_LAST,
    NEXT_OR_LAST,
    NEXT_OR_FIRST,
    LOW_BYTE
} expert_slip;

static const char *const EXPERT_SLIPS[] = {
    [FIRST_EXPERT] = "expert 0",
    [LAST_EXPERT] = "the last expert",
    [PREVIOUS_OR_FIRST] = "the expert before it",
    [PREVIOUS_OR_LAST] = "the expert before it",
    [NEXT_OR_LAST] = "the expert after it",
    [NEXT_OR_FIRST] = "the expert after it",
    [LOW_BYTE] = "the expert that the low byte of its number names",
};

static int64_t slipped_expert(expert_slip slip, int64_t expert, int64_t count) {
    const int64_t others[] = {[FIRST_EXPERT] = 0,
                              [LAST_EXPERT] = count - 1,
                              [PREVIOUS_OR_FIRST] = max_i64(expert - 1, 0),
                              [PREVIOUS_OR_LAST] = (expert + count - 1) % count,
                              [NEXT_OR_LAST] = min_i64(expert + 1, count - 1),
                              [NEXT_OR_FIRST] = (expert + 1) % count,
                              [LOW_BYTE] = expert % BYTE_VALUES};
    return others[slip];
}

/* The sets of a layer's tensors that may be another expert's together. */
enum {
    WHOLE_LAYER,
    FIRST_SINGLE_INPUT,
    ALL_BUT_BIAS = FIRST_SINGLE_INPUT + QC_MAX_INPUTS,
    ALL_BUT_CODES_AND_BIAS,
    INPUT_SET_COUNT
};

static uint32_t inputs_in_set(const qc_call *call, int32_t set) {
    const char *codes = format_find(call->format)->tensors[0];
    uint32_t inputs = 0;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        const char *name = call->inputs[i].name;
        bool is_member = set == WHOLE_LAYER || set == FIRST_SINGLE_INPUT + i;
        if (set >= ALL_BUT_BIAS) {
            is_member =
                strcmp(name, "bias") != 0 && (set == ALL_BUT_BIAS || strcmp(name, codes) != 0);
        }
        if (is_member && input_is_stacked(name) && tensor_present(&call->inputs[i].tensor)) {
            inputs |= QC_BIT(i);
        }
    }
    return inputs;
}

static bool take_other_expert(const routed_call *s, const routing_guess *guess, row_use *use) {
    uint32_t inputs = inputs_in_set(s->call, guess->first);
    for (slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        slot->other_inputs = inputs;
        slot->other_expert = slipped_expert(guess->second, slot->expert, s->routes->experts);
    }
    return inputs != 0;
}

static void explain_other_expert(const routed_call *s, const routing_guess *guess, message *text) {
    uint32_t inputs = inputs_in_set(s->call, guess->first);
    append_message(text, "Each expert is given the %s", guess->first == WHOLE_LAYER ? "layer" : "");
    for (int i = 0; guess->first != WHOLE_LAYER && i < QC_MAX_INPUTS; i++) {
        if (inputs & QC_BIT(i)) {
            inputs &= ~QC_BIT(i);
            append_message(text, "%s%s", s->call->inputs[i].name, inputs ? " and " : "");
        }
    }
    append_message(text, " of %s.", EXPERT_SLIPS[guess->second]);
}

/* Empty experts */

enum {
    EMPTY_NOT_COUNTED,
    EMPTY_ENDS_WORK
};

static const char *const EMPTY_MISTAKES[] = {
    [EMPTY_NOT_COUNTED] = "An expert with no rows is not counted, so each one after it gets the "
                          "layer of an earlier expert.",
    [EMPTY_ENDS_WORK] = "The work ends at the first expert that has no rows.",
};

static bool mishandle_empty(const routed_call *s, const routing_guess *guess, row_use *use) {
    for (slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        int64_t empty = 0;
        for (int64_t before = 0; before < slot->expert; before++) {
            empty += s->routes->counts[before] == 0;
        }
        bool is_dropped = empty > 0 && guess->first == EMPTY_ENDS_WORK;
        slot->expert = is_dropped ? NO_EXPERT : slot->expert - empty;
    }
    return true;
}

static void explain_empty(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "%s", EMPTY_MISTAKES[guess->first]);
}

/* Where an expert's rows lie */

enum {
    IN_X_AND_Y,
    IN_X,
    IN_Y
};

static const char *const MISPLACED[] = {[IN_X_AND_Y] = "x and y", [IN_X] = "x", [IN_Y] = "y"};

static bool misplace_rows(const routed_call *s, const routing_guess *guess, row_use *use) {
    if (is_top_k(s)) {
        return false;
    }
    slot_use *slot = use->slots;
    const row_layout assumed = {.alignment = tile_of(guess->first)};
    if (guess->second != IN_X) {
        place_row(s->routes, assumed, use->row, slot);
    }
    row_layout of_x = guess->second == IN_Y ? row_layout_of(s->call) : assumed;
    slot->x_row = slot->scale_row = first_row_of(s->routes, of_x, slot->expert) + slot->position;
    return true;
}

static void explain_misplaced(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "In %s, each expert's rows are taken to start ", MISPLACED[guess->second]);
    if (guess->first == 0) {
        append_message(text, "where those of the one before end, with no padding between.");
    } else {
        append_message(text, "at the next multiple of %" PRId64 ".", tile_of(guess->first));
    }
}

static bool read_x_from_start(const routed_call *s, const routing_guess *guess, row_use *use) {
    (void)guess;
    use->slots[0].x_row = use->slots[0].scale_row = use->slots[0].position;
    return !is_top_k(s);
}

static void explain_x_from_start(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s, (void)guess;
    append_message(text, "Every expert reads its rows from the start of x.");
}

enum {
    PAST_FIRST_TILE,
    PAST_WHOLE_TILES
};

static const char *const LOST_ROWS[] = {
    [PAST_FIRST_TILE] = "its first tile", [PAST_WHOLE_TILES] = "its last whole tile"};

static bool lose_rows(const routed_call *s, const routing_guess *guess, row_use *use) {
    int64_t tile = tile_of(guess->first);
    for (slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        int64_t count = slot->expert == NO_EXPERT ? 0 : s->routes->counts[slot->expert];
        int64_t kept = guess->second == PAST_FIRST_TILE ? tile : count / tile * tile;
        slot->expert = slot->position < kept ? slot->expert : NO_EXPERT;
    }
    return true;
}

static void explain_lost_rows(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "The rows that an expert has past %s of %" PRId64 " are left out.",
                   LOST_ROWS[guess->second], tile_of(guess->first));
}

static bool share_tile(const routed_call *s, const routing_guess *guess, row_use *use) {
    int64_t tile = tile_of(guess->first);
    use->slots[0].expert = s->routes->ids[use->row / tile * tile];
    return !is_top_k(s);
}

static void explain_shared_tile(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text,
                   "Each tile of %" PRId64 " rows goes to the expert of its first row. A kernel "
                   "that needs whole tiles has to declare that as expert_alignment.",
                   tile_of(guess->first));
}

/* An earlier call's routing */

enum {
    STALE_TABLES,
    STALE_IDS,
    STALE_WEIGHTS
};

static const char *const STALE[] = {
    [STALE_TABLES] = "routing", [STALE_IDS] = "expert_ids", [STALE_WEIGHTS] = "expert_weights"};

static bool keep_earlier(const routed_call *s, const routing_guess *guess, row_use *use) {
    if (!s->earlier) {
        return false;
    }
    if (!is_top_k(s)) {
        place_row(s->earlier, row_layout_of(s->call), use->row, use->slots);
        return guess->first == STALE_TABLES;
    }
    for (int32_t i = 0; i < use->count; i++) {
        slot_use *slot = &use->slots[i];
        int64_t index = use->row * use->count + i;
        if (guess->first != STALE_WEIGHTS) {
            slot->expert = s->earlier->ids[index];
        }
        if (guess->first != STALE_IDS) {
            slot->weight = slot->bias_weight = s->earlier->weights[index];
        }
    }
    return true;
}

static void explain_earlier(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text,
                   "It uses the %s of an earlier call. The tables change with each call, and with "
                   "each replay of a graph, so read them on the device every time.",
                   STALE[guess->first]);
}

/* Routing weights */

enum {
    WEIGHT_DROPPED,
    WEIGHT_TWICE,
    WEIGHT_NORMALIZED,
    WEIGHT_AVERAGED,
    WEIGHT_NOT_ON_BIAS
};

static const char *const WEIGHT_MISTAKES[] = {
    [WEIGHT_DROPPED] = "The routing weights are not applied.",
    [WEIGHT_TWICE] = "Each routing weight is applied twice.",
    [WEIGHT_NORMALIZED] = "The routing weights are divided by their sum.",
    [WEIGHT_AVERAGED] = "The weighted sum is divided by the number of slots.",
    [WEIGHT_NOT_ON_BIAS] = "The routing weight is applied to the product, but not to the bias.",
};

static bool misapply_weights(const routed_call *s, const routing_guess *guess, row_use *use) {
    double sum = 0;
    for (int32_t i = 0; i < use->count; i++) {
        sum += use->slots[i].weight;
    }
    for (slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        const double weights[] = {[WEIGHT_DROPPED] = 1,
                                  [WEIGHT_TWICE] = slot->weight * slot->weight,
                                  [WEIGHT_NORMALIZED] = slot->weight / sum,
                                  [WEIGHT_AVERAGED] = slot->weight / use->count,
                                  [WEIGHT_NOT_ON_BIAS] = slot->weight};
        slot->weight = weights[guess->first];
        slot->bias_weight = guess->first == WEIGHT_NOT_ON_BIAS ? 1 : slot->weight;
    }
    return is_top_k(s);
}

static void explain_weights(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "%s", WEIGHT_MISTAKES[guess->first]);
}

enum {
    OF_FIRST_SLOT,
    OF_NEXT_SLOT,
    OF_PREVIOUS_SLOT,
    OF_MIRRORED_SLOT,
    OF_FIRST_ROW,
    OF_TRANSPOSE
};

static const char *const WEIGHT_PLACES[] = {
    [OF_FIRST_SLOT] = "from the row's first slot",
    [OF_NEXT_SLOT] = "from the next slot",
    [OF_PREVIOUS_SLOT] = "from the slot before",
    [OF_MIRRORED_SLOT] = "from the slots in reverse order",
    [OF_FIRST_ROW] = "from the first row",
    [OF_TRANSPOSE] = "as if expert_weights were [k, M]",
};

static bool misindex_weights(const routed_call *s, const routing_guess *guess, row_use *use) {
    int64_t count = use->count;
    int64_t start = use->row * count;
    for (int64_t i = 0; i < count; i++) {
        const int64_t places[] = {[OF_FIRST_SLOT] = start,
                                  [OF_NEXT_SLOT] = start + (i + 1) % count,
                                  [OF_PREVIOUS_SLOT] = start + (i + count - 1) % count,
                                  [OF_MIRRORED_SLOT] = start + count - 1 - i,
                                  [OF_FIRST_ROW] = i,
                                  [OF_TRANSPOSE] = i * s->routes->rows + use->row};
        use->slots[i].weight = use->slots[i].bias_weight = s->routes->weights[places[guess->first]];
    }
    return is_top_k(s);
}

static void explain_weight_place(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "The routing weights are read %s.", WEIGHT_PLACES[guess->first]);
}

/* Slots */

/* How many of the row's slots have an expert below that of slot `i`. */
static int32_t rank_of_slot(const routing *r, int64_t row, int32_t i) {
    const int32_t *ids = r->ids + row * r->slots;
    int32_t rank = 0;
    for (int32_t other = 0; other < r->slots; other++) {
        rank += ids[other] < ids[i];
    }
    return rank;
}

enum {
    SORTED_WITHOUT_WEIGHTS,
    UNSORTED_SKIPPED
};

static const char *const ORDER_MISTAKES[] = {
    [SORTED_WITHOUT_WEIGHTS] = "A row's ids are taken to be in ascending order: its lowest expert "
                               "gets the first routing weight, and so on.",
    [UNSORTED_SKIPPED] = "A row's ids are taken to be in ascending order: a slot is left out if an "
                         "earlier one has a higher expert.",
};

static bool assume_sorted(const routed_call *s, const routing_guess *guess, row_use *use) {
    const routing *r = s->routes;
    int64_t highest = NO_EXPERT;
    for (int32_t i = 0; i < use->count; i++) {
        slot_use *slot = &use->slots[i];
        highest = max_i64(highest, slot->expert);
        if (guess->first == UNSORTED_SKIPPED) {
            slot->expert = slot->expert == highest ? highest : NO_EXPERT;
        } else {
            slot->weight = slot->bias_weight =
                r->weights[use->row * r->slots + rank_of_slot(r, use->row, i)];
        }
    }
    return is_top_k(s);
}

static void explain_order(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "%s", ORDER_MISTAKES[guess->first]);
}

enum {
    ONLY_FIRST_SLOT,
    ONLY_LAST_SLOT,
    ONLY_HIGHEST_EXPERT,
    ALL_BUT_LAST_SLOT
};

static const char *const SLOT_LOSSES[] = {
    [ONLY_FIRST_SLOT] = "Only a row's first slot counts.",
    [ONLY_LAST_SLOT] = "Each slot's result is stored, not added, so only the last one counts.",
    [ONLY_HIGHEST_EXPERT] =
        "Each expert's result is stored, not added, so only the highest counts.",
    [ALL_BUT_LAST_SLOT] = "A row's last slot is left out.",
};

static bool lose_slots(const routed_call *s, const routing_guess *guess, row_use *use) {
    int32_t last = use->count - 1;
    for (int32_t i = 0; i <= last; i++) {
        const bool kept[] = {[ONLY_FIRST_SLOT] = i == 0,
                             [ONLY_LAST_SLOT] = i == last,
                             [ONLY_HIGHEST_EXPERT] = rank_of_slot(s->routes, use->row, i) == last,
                             [ALL_BUT_LAST_SLOT] = i < last};
        use->slots[i].expert = kept[guess->first] ? use->slots[i].expert : NO_EXPERT;
    }
    return is_top_k(s);
}

static void explain_lost_slots(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "%s", SLOT_LOSSES[guess->first]);
}

enum {
    UNROUTED_IS_FIRST,
    UNROUTED_IS_LAST,
    UNROUTED_ENDS_ROW
};

static const char *const UNROUTED_MISTAKES[] = {
    [UNROUTED_IS_FIRST] = "is taken for expert 0",
    [UNROUTED_IS_LAST] = "is taken for the last expert, as a negative index is in Python",
    [UNROUTED_ENDS_ROW] = "ends its row, and the slots after it are left out",
};

static bool mishandle_unrouted(const routed_call *s, const routing_guess *guess, row_use *use) {
    bool has_ended = false;
    for (slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        has_ended |= slot->expert == NO_EXPERT;
        if (guess->first == UNROUTED_ENDS_ROW) {
            slot->expert = has_ended ? NO_EXPERT : slot->expert;
        } else if (slot->expert == NO_EXPERT) {
            slot->expert = guess->first == UNROUTED_IS_FIRST ? 0 : s->routes->experts - 1;
        }
    }
    return is_top_k(s);
}

static void explain_unrouted(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "An id of -1 %s.", UNROUTED_MISTAKES[guess->first]);
}

/* The scales of a quantized x */

enum {
    SCALES_WITHOUT_OFFSET,
    SCALES_OF_FIRST_TILE,
    SCALES_OF_EVEN_TILE,
    SCALES_OF_PADDED_START
};

static const char *const SCALE_PLACES[] = {
    [SCALES_WITHOUT_OFFSET] = "without the offset of the expert's first row",
    [SCALES_OF_FIRST_TILE] = "from the expert's first tile",
    [SCALES_OF_EVEN_TILE] = "from the tile before, in every second tile",
    [SCALES_OF_PADDED_START] = "as if each expert's rows started at a whole tile",
};

static bool misindex_x_scales(const routed_call *s, const routing_guess *guess, row_use *use) {
    if (is_top_k(s) || !s->quantizes_x) {
        return false;
    }
    slot_use *slot = use->slots;
    int64_t tile = tile_of(guess->second);
    int64_t first = use->row - slot->position;
    int64_t padded_first = first_row_of(s->routes, (row_layout){.alignment = tile}, slot->expert);
    const int64_t rows[] = {[SCALES_WITHOUT_OFFSET] = slot->position,
                            [SCALES_OF_FIRST_TILE] = first + slot->position % tile,
                            [SCALES_OF_EVEN_TILE] = first + (slot->position & ~tile),
                            [SCALES_OF_PADDED_START] = padded_first + slot->position};
    slot->scale_row = rows[guess->first];
    return true;
}

static void explain_x_scales(const routed_call *s, const routing_guess *guess, message *text) {
    (void)s;
    append_message(text, "The scales of x are read %s", SCALE_PLACES[guess->first]);
    if (guess->first != SCALES_WITHOUT_OFFSET) {
        append_message(text, ", with tiles of %" PRId64 " rows", tile_of(guess->second));
    }
    append_message(text, ".");
}

const routing_mistake routing_mistakes[] = {
    {"wrong-expert", INPUT_SET_COUNT, COUNT_OF(EXPERT_SLIPS), take_other_expert,
     explain_other_expert},
    {"empty-expert", COUNT_OF(EMPTY_MISTAKES), 0, mishandle_empty, explain_empty},
    {"expert-offset", TILE_COUNT, COUNT_OF(MISPLACED), misplace_rows, explain_misplaced},
    {"expert-offset", 0, 0, read_x_from_start, explain_x_from_start},
    {"expert-rows-lost", TILE_COUNT, COUNT_OF(LOST_ROWS), lose_rows, explain_lost_rows},
    {"tile-spans-experts", TILE_COUNT, 0, share_tile, explain_shared_tile},
    {"stale-routing", COUNT_OF(STALE), 0, keep_earlier, explain_earlier},
    {"routing-weight", COUNT_OF(WEIGHT_MISTAKES), 0, misapply_weights, explain_weights},
    {"routing-weight-index", COUNT_OF(WEIGHT_PLACES), 0, misindex_weights, explain_weight_place},
    {"ids-assumed-sorted", COUNT_OF(ORDER_MISTAKES), 0, assume_sorted, explain_order},
    {"slot-lost", COUNT_OF(SLOT_LOSSES), 0, lose_slots, explain_lost_slots},
    {"unrouted-slot", COUNT_OF(UNROUTED_MISTAKES), 0, mishandle_unrouted, explain_unrouted},
    {"x-scale-row", COUNT_OF(SCALE_PLACES), TILE_COUNT, misindex_x_scales, explain_x_scales},
    {NULL},
};
