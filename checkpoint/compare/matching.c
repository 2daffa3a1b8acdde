/* Pairs two checkpoints' weights by their whole names, and then by ever looser keys. A key that two
 * weights of one checkpoint share pairs neither. */
#include "base/status.h"
#include "checkpoint/compare/weights.h"
#include "checkpoint/names.h"

/* NULL for a weight that has no such key. */
typedef const char *key_function(pool *memory, const weight *of);

static const char *whole_name(pool *memory, const weight *of) {
    (void)memory;
    return of->name;
}

static const char *without_first_component(pool *memory, const weight *of) {
    (void)memory;
    const char *dot = strchr(of->name, '.');
    return dot ? dot + 1 : NULL;
}

/* Wrappers such as model.language_model come and go before the list of blocks. */
static const char *without_wrappers(pool *memory, const weight *of) {
    (void)memory;
    bool is_in_list = of->place.block != NO_BLOCK;
    const char *start = is_in_list ? component_before(of->name, name_in_block(of->name) - 1)
                                   : last_component(of->name);
    bool needs_parent = is_in_list || of->place.is_bias;
    return needs_parent && start > of->name ? component_before(of->name, start - 1) : start;
}

static const char *place_in_model(pool *memory, const weight *of) {
    const weight_place *at = &of->place;
    if (!is_in_language_model(of)) {
        return NULL;
    }
    return pool_print(memory, "%d %d %d %d", at->block, at->expert, at->use, at->is_bias);
}

typedef struct keyed_weight {
    const char *key;
    weight *weight;
} keyed_weight;

typedef LIST(keyed_weight) keyed_list;

static keyed_list key_unmatched(pool *memory, const weight_list *list, key_function *key_of) {
    keyed_list keyed = {0};
    for (weight *each = list->items; each != LIST_END(*list); each++) {
        const char *key = each->is_matched ? NULL : key_of(memory, each);
        if (key) {
            LIST_ADD(memory, keyed, ((keyed_weight){key, each}));
        }
    }
    LIST_SORT(keyed, compare_names);
    return keyed;
}

static bool is_unique(const keyed_list *list, const keyed_weight *item) {
    return (item == list->items || compare_names(item - 1, item) != 0) &&
           (item + 1 == LIST_END(*list) || compare_names(item, item + 1) != 0);
}

static void match_by(pool *memory, weight_list lists[SIDES], key_function *key_a,
                     key_function *key_b, match_list *matches) {
    pool scratch = {0};
    keyed_list a = key_unmatched(&scratch, &lists[SIDE_A], key_a);
    keyed_list b = key_unmatched(&scratch, &lists[SIDE_B], key_b);
    for (const keyed_weight *each = a.items; each != LIST_END(a); each++) {
        const keyed_weight *other = LIST_FIND(b, each->key);
        if (other && is_unique(&a, each) && is_unique(&b, other)) {
            each->weight->is_matched = other->weight->is_matched = true;
            LIST_ADD(memory, *matches, ((weight_match){.of = {each->weight, other->weight}}));
        }
    }
    memory->exhausted |= scratch.exhausted;
    pool_free(&scratch);
}

static weight *find_use(const weight_list *list, weight_use use) {
    for (weight *each = list->items; each != LIST_END(*list); each++) {
        if (each->place.use == use && !each->place.is_bias) {
            return each;
        }
    }
    return NULL;
}

static void split_fused_experts(pool *memory, weight_list *list, const model_facts *model) {
    for (size_t i = 0, count = list->count; i < count; i++) {
        weight *gate = &list->items[i];
        if (gate->place.use != USE_EXPERT_GATE_UP || gate->rows % 2 != 0) {
            continue;
        }
        gate->rows /= 2;
        gate->row_step = model->interleaves_gate_and_up ? 2 : 1;
        weight up = *gate;
        up.first_row = model->interleaves_gate_and_up ? 1 : gate->rows;
        up.place.use = USE_UP;
        up.name = pool_print(memory, "%s (up)", gate->name);
        gate->place.use = USE_GATE;
        gate->name = pool_print(memory, "%s (gate)", gate->name);
        LIST_ADD(memory, *list, up);
    }
}

/* llama.cpp uses the embedding whenever a file has no head, and transformers unless it is told that
 * the two are not tied. */
static void match_tied_head(pool *memory, weight_list lists[SIDES], int side, match_list *matches) {
    const weight_list *others = &lists[!side];
    weight *head = find_use(&lists[side], USE_HEAD);
    const weight *embedding = find_use(others, USE_EMBEDDING);
    if (head && !head->is_matched && embedding && !find_use(others, USE_HEAD) &&
        embedding->checkpoint->model.tied != QC_NEVER && embedding->columns == head->columns) {
        weight_match match = {.is_tied = true};
        match.of[side] = head;
        match.of[!side] = embedding;
        head->is_matched = true;
        LIST_ADD(memory, *matches, match);
    }
}

/* llama.cpp's converter drops axes of length 1, which makes a vector of a layer with one output. */
static void restore_single_rows(const match_list *matches) {
    for (size_t i = 0; i < matches->count; i++) {
        for (int side = 0; side < SIDES; side++) {
            weight *vector = (weight *)matches->items[i].of[side];
            const weight *other = matches->items[i].of[!side];
            if (vector->is_vector && other->rows == 1 && other->columns == vector->rows) {
                vector->columns = vector->rows;
                vector->rows = 1;
            }
        }
    }
}

match_list match_weights(pool *memory, weight_list lists[SIDES], const model_facts *model) {
    static key_function *const keys[][SIDES] = {{whole_name, whole_name},
                                                {without_first_component, whole_name},
                                                {whole_name, without_first_component},
                                                {place_in_model, place_in_model},
                                                {without_wrappers, without_wrappers}};
    for (int side = 0; side < SIDES; side++) {
        if (!find_use(&lists[!side], USE_EXPERT_GATE_UP)) {
            split_fused_experts(memory, &lists[side], model);
        }
    }
    match_list matches = {0};
    for (size_t i = 0; i < LENGTH(keys); i++) {
        match_by(memory, lists, keys[i][SIDE_A], keys[i][SIDE_B], &matches);
    }
    for (int side = 0; side < SIDES; side++) {
        match_tied_head(memory, lists, side, &matches);
    }
    restore_single_rows(&matches);
    return matches;
}
