#include "verify/case.h"

#include "base/random.h"
#include "base/status.h"
#include "verify/suite.h"

#include <stdlib.h>

const char *const scenario_names[SCENARIO_COUNT + 1] = {
    [SCENARIO_PLAIN] = "plain",
    [SCENARIO_REPEAT] = "repeat",
    [SCENARIO_SOAK] = "repeat-400",
    [SCENARIO_BATCH] = "batch",
    [SCENARIO_NEW_X] = "new-x",
    [SCENARIO_NEW_WEIGHTS] = "new-weights",
    [SCENARIO_AFTER_LARGE] = "after-large",
    [SCENARIO_STREAM] = "stream",
    [SCENARIO_GRAPH] = "graph",
};

const char *const placement_names[PLACEMENT_COUNT + 1] = {
    [PLACEMENT_MARGINS] = "margins",
    [PLACEMENT_GUARD_END] = "guard-end",
    [PLACEMENT_GUARD_START] = "guard-start",
};

const char *const view_names[VIEW_COUNT + 1] = {
    [VIEW_NONE] = "contiguous",
    [VIEW_PADDED] = "padded",
    [VIEW_STEPPED] = "stepped",
    [VIEW_TRANSPOSED] = "transposed",
};

int scenario_calls(scenario what) {
    static const int calls[SCENARIO_COUNT] = {
        [SCENARIO_PLAIN] = 1,           [SCENARIO_REPEAT] = REPEAT_CALLS,
        [SCENARIO_SOAK] = SOAK_CALLS,   [SCENARIO_BATCH] = 10,
        [SCENARIO_NEW_WEIGHTS] = 2,     [SCENARIO_AFTER_LARGE] = 2,
        [SCENARIO_NEW_X] = NEW_X_CALLS, [SCENARIO_STREAM] = 3,
        [SCENARIO_GRAPH] = 3,
    };
    return calls[what];
}

bool case_equal(const check_case *a, const check_case *b) {
    return a->m == b->m && a->probe == b->probe && a->options == b->options && a->n == b->n &&
           a->k == b->k && a->group_size == b->group_size && a->bits == b->bits &&
           a->dtype == b->dtype && a->scale_dtype == b->scale_dtype && a->scenario == b->scenario &&
           a->placement == b->placement && a->strided == b->strided && a->layer == b->layer &&
           a->seed == b->seed && a->view == b->view && strcmp(a->viewed, b->viewed) == 0 &&
           a->experts == b->experts && a->slots == b->slots && a->block_rows == b->block_rows;
}

static uint64_t hash_name(const char *name) {
    uint64_t hash = 0;
    for (; *name; name++) {
        hash = rng_seeded(hash, (unsigned char)*name).state;
    }
    return hash;
}

/* The probe and the options count by their names, so that a case keeps its data when a suite gains
 * others or lists them in another order. */
uint64_t case_seed(const check_suite *suite, const check_case *c, uint64_t stream) {
    uint64_t names = hash_name(suite->probes[c->probe]);
    for (int i = 0; suite->options && suite->options[i]; i++) {
        names += c->options & QC_BIT(i) ? hash_name(suite->options[i]) : 0;
    }
    const int64_t fields[] = {c->m,     c->n,     c->k,           c->bits,
                              c->layer, c->dtype, c->scale_dtype, c->group_size};
    uint64_t seed = rng_seeded(rng_seeded(c->seed, stream).state, names).state;
    for (size_t i = 0; i < LENGTH(fields); i++) {
        seed = rng_seeded(seed, (uint64_t)fields[i]).state;
    }
    return c->block_rows ? rng_seeded(seed, (uint64_t)c->block_rows).state : seed;
}

bool case_list_has(const case_list *list, const check_case *c) {
    for (size_t i = list->count; i-- > 0;) {
        if (case_equal(&list->cases[i], c)) {
            return true;
        }
    }
    return false;
}

qc_status case_list_add(case_list *list, const check_case *c, qc_error *error) {
    if (case_list_has(list, c)) {
        return QC_OK;
    }
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 64;
        check_case *cases = realloc(list->cases, capacity * sizeof *cases);
        if (!cases) {
            return OUT_OF_MEMORY(error);
        }
        list->cases = cases;
        list->capacity = capacity;
    }
    list->cases[list->count++] = *c;
    return QC_OK;
}

void case_list_note(case_list *list, const char *note) {
    for (int i = 0; i < MAX_NOTES; i++) {
        if (!list->notes[i] || strcmp(list->notes[i], note) == 0) {
            list->notes[i] = note;
            return;
        }
    }
}

void case_list_free(case_list *list) {
    free(list->cases);
    *list = (case_list){0};
}
