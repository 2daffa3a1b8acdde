/* A whole plan: its parts, the stand-ins for what the kernel declines, and the order of it all. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/attempt.h"
#include "verify/plan/stand_in.h"

#include <stdlib.h>

/* A case's terms cost a kernel about this much less than its elements cost the checker. */
static const double TERMS_PER_ELEMENT = 64;
/* What any case costs beyond its elements. */
static const double FIXED_COST = 0x1p15;
/* The self-test's kernels share this, so that its time does not grow with the number of formats. */
static const double SELF_TEST_COST = 0x1.6p30;
static const double QUICK_SELF_TEST_COST = 0x1.6p27;
/* The scalar reference takes about so many times longer over a case than the checker does. */
static const double SLOWNESS = 6;
/* What a case on a GPU adds to that, in copies and in waiting for them. */
static const double DEVICE_COST = 0x1p18;

enum {
    STREAM_PLAN = 0x706c616e,
    STREAM_PLACEMENT,
    THOROUGH_ARRAYS = 3
};

plan_depth plan_depth_of(const qc_verify_options *options) {
    if (options->thorough) {
        return DEPTH_THOROUGH;
    }
    if (checks_our_own(options) && !options->op) {
        return DEPTH_SELF_TEST;
    }
    return options->quick ? DEPTH_QUICK : DEPTH_DEFAULT;
}

double case_cost(const check_case *c) {
    double m = (double)c->m;
    double n = (double)c->n;
    double k = (double)c->k;
    double layers = fmax(c->experts, 1);
    double elements = m + n > 0 ? m * k + m * n + layers * n * k / 4 : k / 4;
    return FIXED_COST + elements + fmax(c->slots, 1) * m * n * k / TERMS_PER_ELEMENT;
}

placement case_placement(const target *t, const check_case *c) {
    static const placement placements[] = {PLACEMENT_MARGINS, PLACEMENT_GUARD_END,
                                           PLACEMENT_GUARD_END, PLACEMENT_MARGINS,
                                           PLACEMENT_GUARD_START};
    rng random = {case_seed(t->suite, c, STREAM_PLACEMENT)};
    return placements[rng_below(&random, LENGTH(placements))];
}

planner planner_for(const target *t, case_list *list, qc_error *error) {
    planner p = {.t = t,
                 .depth = plan_depth_of(t->options),
                 .random = rng_seeded(t->options->seed, STREAM_PLAN),
                 .list = list,
                 .error = error};
    t->suite->describe_space(t, &p.space);
    p.precision_count = list_precisions(&p.space, p.precisions);
    return p;
}

static bool same_layer(const check_case *a, const check_case *b) {
    return a->n == b->n && a->k == b->k && a->group_size == b->group_size;
}

static bool is_in_part(const qc_verify_options *options, size_t index) {
    return options->part_count == 0 || index % options->part_count + 1 == options->part;
}

static void plan_named_shapes(planner *p) {
    const qc_verify_options *options = p->t->options;
    for (size_t i = 0; i < options->shape_count; i++) {
        if (named_shape_is_in_part(options, i)) {
            plan_named_shape(p, options->shapes[i]);
        }
    }
}

bool named_shape_is_in_part(const qc_verify_options *options, size_t index) {
    const qc_shape *shapes = options->shapes;
    size_t layers = 0;
    for (size_t i = 0; options->part_count > 0 && i <= index; i++) {
        if (shapes[i].n == shapes[index].n && shapes[i].k == shapes[index].k) {
            break;
        }
        size_t first = 0;
        while (shapes[first].n != shapes[i].n || shapes[first].k != shapes[i].k) {
            first++;
        }
        layers += first == i;
    }
    return is_in_part(options, layers);
}

bool checkpoint_layer_is_in_part(const qc_verify_options *options, size_t index) {
    return is_in_part(options, index);
}

static void plan_built_in(planner *p) {
    plan_small_layers(p);
    plan_large_layers(p);
    int arrays = p->depth == DEPTH_THOROUGH ? THOROUGH_ARRAYS : p->depth == DEPTH_DEFAULT;
    for (int i = 0; i < arrays; i++) {
        plan_covering_array(p);
    }
}

static qc_status add_stand_ins(const planner *p, qc_error *error) {
    stand_in_search *search = stand_in_search_create(p->t, case_is_taken);
    if (!search) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = QC_OK;
    for (size_t i = 0, count = p->list->count; i < count && status == QC_OK; i++) {
        check_case wanted = p->list->cases[i];
        check_case stand_in;
        if (!case_is_taken(p->t, &wanted) && stand_in_find(search, &wanted, &stand_in)) {
            status = case_list_add(p->list, &stand_in, error);
        }
    }
    free(search);
    return status;
}

static double cost_of_all_calls(const check_case *c) {
    return case_cost(c) * scenario_calls(c->scenario);
}

/* Cases of about one cost keep the order in which they were planned: the plainest come first. */
typedef struct ranked_case {
    check_case c;
    int binade;
    size_t place;
} ranked_case;

static int by_cost(const void *a, const void *b) {
    const ranked_case *first = a;
    const ranked_case *second = b;
    if (first->binade != second->binade) {
        return first->binade - second->binade;
    }
    return first->place < second->place ? -1 : 1;
}

static qc_status sort_by_cost(case_list *list, qc_error *error) {
    const double small = 0x1p19;
    ranked_case *ranked = calloc(list->count + 1, sizeof *ranked);
    if (!ranked) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < list->count; i++) {
        const check_case *c = &list->cases[i];
        ranked[i] = (ranked_case){*c, ilogb(fmax(cost_of_all_calls(c), small)), i};
    }
    qsort(ranked, list->count, sizeof *ranked, by_cost);
    for (size_t i = 0; i < list->count; i++) {
        list->cases[i] = ranked[i].c;
    }
    free(ranked);
    return QC_OK;
}

/* The layers are dealt out in the order of their first cases, and so in the order of their cost. */
static qc_status keep_part(const qc_verify_options *options, case_list *list, qc_error *error) {
    case_list layers = {0};
    qc_status status = QC_OK;
    size_t kept = 0;
    for (size_t i = 0; i < list->count && status == QC_OK; i++) {
        size_t layer = 0;
        while (layer < layers.count && !same_layer(&layers.cases[layer], &list->cases[i])) {
            layer++;
        }
        if (layer == layers.count) {
            status = case_list_add(&layers, &list->cases[i], error);
        }
        if (is_in_part(options, layer)) {
            list->cases[kept++] = list->cases[i];
        }
    }
    list->count = kept;
    case_list_free(&layers);
    return status;
}

/* Drops cases at random until the rest fit the kernel's share. The first of each probe stays,
 * but among experts, whose probes the ordinary product has met, only the first of all. */
static void keep_share_of_self_test(planner *p) {
    case_list *list = p->list;
    double cost = subject_has_streams(p->t->subject) ? DEVICE_COST * (double)list->count : 0;
    for (size_t i = 0; i < list->count; i++) {
        cost += cost_of_all_calls(&list->cases[i]);
    }
    cost *= p->t->slow ? SLOWNESS : 1;
    double budget = p->t->options->quick ? QUICK_SELF_TEST_COST : SELF_TEST_COST;
    double chance = budget / (double)qc_reference()->kernel_count / cost;
    uint32_t probes = 0;
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        uint32_t probe = list->cases[i].experts ? UINT32_MAX : QC_BIT(list->cases[i].probe);
        if (rng_uniform(&p->random) < chance || !(probes & probe)) {
            list->cases[kept++] = list->cases[i];
        }
        probes |= probe;
    }
    list->count = kept;
}

static void note_what_is_left_out(const planner *p) {
    const target *t = p->t;
    for (const char *const *note = p->space.notes; *note; note++) {
        case_list_note(p->list, *note);
    }
    if (p->space.has_strided_x && !t->contract.strided && !t->options->try_strided) {
        case_list_note(p->list, "a strided x: the contract does not declare it");
    }
}

static void choose_placements(const target *t, case_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        list->cases[i].placement = case_placement(t, &list->cases[i]);
    }
}

qc_status plan_cases(const target *t, case_list *list, qc_error *error) {
    if (t->layer) {
        TRY(t->suite->plan_layer(t, list, error));
        choose_placements(t, list);
        return QC_OK;
    }
    planner p = planner_for(t, list, error);
    note_what_is_left_out(&p);
    if (p.precision_count == 0) {
        return QC_OK;
    }
    bool named = t->options->shape_count > 0;
    (named ? plan_named_shapes : plan_built_in)(&p);
    TRY(p.status);
    choose_placements(t, list);
    TRY(add_stand_ins(&p, error));
    TRY(sort_by_cost(list, error));
    if (named) {
        return QC_OK;
    }
    if (p.depth == DEPTH_SELF_TEST) {
        keep_share_of_self_test(&p);
    }
    return keep_part(t->options, list, error);
}
