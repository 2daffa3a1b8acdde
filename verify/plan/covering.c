/* The covering array. Real faults need two conditions at once, such as many rows and a wide layer,
 * so every pair of classes of M, N, K and the group size meets in some case. Widths, types, options
 * and probes rotate so as to meet as many of those classes as they can.
 *
 * It first chooses layers that hold every pair among N, K and the group size, and then puts each
 * class of M on the cheapest layers that give it new pairs. */
#include "base/sizes.h"
#include "base/status.h"
#include "formats/format.h"
#include "verify/plan/planner.h"
#include "verify/plan/size_classes.h"

#include <stdlib.h>

enum {
    MOST_ELEMENTS = 1 << 26, /* of any tensor */
    /* Sizes roam over their whole classes as far as these allow, and otherwise stay near the least
     * of the class. That keeps the cost of a run nearly the same for every seed. */
    ROAMING_WEIGHTS = 1 << 22,
    ROAMING_ELEMENTS = 1 << 20,
    ROAMING_TERMS = 1 << 26,
    /* A size with a tail under every usual tile has at most this many factors of two. */
    RAGGED_TWOS = 3,
    DRAWS = 16,
    MAX_LAYERS = 256,
    MAX_CELLS = MAX_LAYERS * MAX_SIZE_CLASSES,
    MAX_GROUP_CLASSES = QC_MAX_GROUP_SIZES
};

/* Cases that cost less than this count as equally cheap, and each gets three probes. */
static const double CHEAP_COST = 0x1p21;
static const double HEAVY_COST = 0x1p23;

/* The usual group sizes, and one that no tile divides. */
static const int64_t free_group_sizes[] = {16, 32, 64, 128, 256, WHOLE_ROW, 24};

/* A trait is one value of one factor, numbered so that a matrix can hold their pairs. */
enum {
    NO_TRAIT = -1,
    M_TRAITS = 0,
    N_TRAITS = M_TRAITS + MAX_SIZE_CLASSES,
    K_TRAITS = N_TRAITS + MAX_SIZE_CLASSES,
    GROUP_TRAITS = K_TRAITS + MAX_SIZE_CLASSES,
    WIDTH_TRAITS = GROUP_TRAITS + MAX_GROUP_CLASSES,
    DTYPE_TRAITS = WIDTH_TRAITS + 9,
    OPTION_TRAITS = DTYPE_TRAITS + 32,
    PROBE_TRAITS = OPTION_TRAITS + 32,
    TRAIT_COUNT = PROBE_TRAITS + MAX_PROBES
};

typedef enum size_factor {
    FACTOR_M,
    FACTOR_N,
    FACTOR_K,
    FACTOR_GROUP,
    FACTOR_COUNT
} size_factor;

/* A layer, or with an M a cell of the array. A size that stands for no class has NO_TRAIT. */
typedef struct cell {
    int64_t m;
    layer_shape layer;
    int32_t traits[FACTOR_COUNT];
    bool used, used_with_one_row;
} cell;

typedef struct covering {
    planner *p;
    size_axis m, n, k;
    int64_t group_sizes[MAX_GROUP_CLASSES];
    int32_t group_count;
    precision usual; /* in which layers are fitted to the format */
    cell layers[MAX_LAYERS];
    int32_t layer_count;
    bool met[TRAIT_COUNT][TRAIT_COUNT];
    cell cells[MAX_CELLS];
    int32_t cell_count;
    /* The probes that each pair of ranges has had, by the first trait of each range. */
    uint32_t range_probes[GROUP_TRAITS][GROUP_TRAITS];
} covering;

/* Pairs */

static int32_t is_new_pair(const covering *a, int32_t first, int32_t second) {
    return first != NO_TRAIT && second != NO_TRAIT && !a->met[first][second];
}

static void meet(covering *a, int32_t first, int32_t second) {
    if (first != NO_TRAIT && second != NO_TRAIT) {
        a->met[first][second] = a->met[second][first] = true;
    }
}

static int32_t new_pairs(const covering *a, const cell *c, int32_t trait) {
    int32_t count = 0;
    for (size_factor factor = 0; factor < FACTOR_COUNT; factor++) {
        count += c->traits[factor] != trait && is_new_pair(a, c->traits[factor], trait);
    }
    return count;
}

static void meet_all(covering *a, const cell *c, int32_t trait) {
    for (size_factor factor = 0; factor < FACTOR_COUNT; factor++) {
        meet(a, c->traits[factor], trait);
    }
}

/* Layers */

/* The sizes that the format makes of a layer's. */
static layer_shape fitted(const covering *a, layer_shape layer) {
    const planner *p = a->p;
    if (!p->space.has_m && !p->space.has_n) {
        return layer;
    }
    check_case c = plan_fit(p, plan_draft(p, layer, 1, p->space.plain_probe), a->usual);
    return (layer_shape){max_i64(c.n, 1), c.k, layer.group_size};
}

/* 0 if the size is as its class wants it. Lower is better. */
static int misfit(const size_class *sizes, int64_t size) {
    const int out_of_class = 64;
    int64_t edge = sizes->most + (sizes->tile == RAGGED);
    if (size > edge) {
        return out_of_class;
    }
    if (sizes->tile != RAGGED) {
        return size % sizes->tile == 0 ? 0 : out_of_class / 2;
    }
    return (int)max_i64(__builtin_ctzll((uint64_t)size) - RAGGED_TWOS, 0);
}

typedef struct layer_request {
    const size_class *n, *k;
    int64_t group_size;
    int64_t most_weights;
} layer_request;

/* Draws several times, because the format may round a size out of its class. Returns the misfit. */
static int draw_layer(covering *a, layer_request wanted, layer_shape *best) {
    rng *random = &a->p->random;
    int least_misfit = INT32_MAX;
    for (int draw = 0; draw < DRAWS && least_misfit > 0; draw++) {
        layer_shape layer = {wanted.n->least, wanted.k->least, wanted.group_size};
        if (rng_bool(random)) {
            layer.k = size_class_draw(wanted.k, wanted.most_weights / layer.n, random);
            layer.n = size_class_draw(wanted.n, wanted.most_weights / layer.k, random);
        } else {
            layer.n = size_class_draw(wanted.n, wanted.most_weights / layer.k, random);
            layer.k = size_class_draw(wanted.k, wanted.most_weights / layer.n, random);
        }
        layer = fitted(a, layer);
        int total = misfit(wanted.n, layer.n) + misfit(wanted.k, layer.k);
        if (total < least_misfit) {
            least_misfit = total;
            *best = layer;
        }
    }
    return least_misfit;
}

static void add_layer(covering *a, cell layer) {
    layer.traits[FACTOR_M] = NO_TRAIT;
    for (size_factor factor = FACTOR_N; factor < FACTOR_COUNT; factor++) {
        meet_all(a, &layer, layer.traits[factor]);
    }
    a->layers[a->layer_count++] = layer;
}

/* Of the group sizes that leave N and K in their classes, takes the one with the most new pairs. */
static void add_layer_for_pair(covering *a, int32_t n, int32_t k) {
    cell best = {0};
    int least_misfit = INT32_MAX;
    int32_t most_pairs = 0;
    int32_t first = (int32_t)rng_below(&a->p->random, a->group_count);
    for (int32_t i = 0; i < a->group_count; i++) {
        int32_t group = (first + i) % a->group_count;
        cell layer = {.traits = {NO_TRAIT, N_TRAITS + n, K_TRAITS + k, GROUP_TRAITS + group}};
        layer_request wanted = {&a->n.classes[n], &a->k.classes[k], a->group_sizes[group],
                                ROAMING_WEIGHTS};
        int total = draw_layer(a, wanted, &layer.layer);
        int32_t pairs = new_pairs(a, &layer, GROUP_TRAITS + group);
        if (total < least_misfit || (total == least_misfit && pairs > most_pairs)) {
            best = layer;
            least_misfit = total;
            most_pairs = pairs;
        }
    }
    add_layer(a, best);
}

/* The least K that shows a mistake about groups. On a GPU it also fills a tile of K, without which
 * a kernel may leave its fast path. */
static size_class two_groups(const covering *a, int64_t group_size) {
    int64_t least = subject_has_streams(a->p->t->subject) ? 256 : 64;
    int64_t k =
        group_size == WHOLE_ROW ? least : round_up(max_i64(least, 2 * group_size), group_size);
    return (size_class){k, k, 1};
}

static size_class narrow_layer(const covering *a) {
    int64_t n = subject_has_streams(a->p->t->subject) ? 128 : 16;
    return a->n.count > 1 ? (size_class){n, n, 1} : a->n.classes[0];
}

/* A layer that stands for one class of N or K, or for neither, and is otherwise as small as it can
 * be. Only on such a layer can the most rows meet that class. */
static void add_thin_layer(covering *a, size_factor factor, int32_t index, int32_t group) {
    size_class n = factor == FACTOR_N ? a->n.classes[index] : narrow_layer(a);
    size_class k = factor == FACTOR_K ? a->k.classes[index] : two_groups(a, a->group_sizes[group]);
    cell layer = {.traits = {NO_TRAIT, NO_TRAIT, NO_TRAIT, GROUP_TRAITS + group}};
    if (factor != FACTOR_GROUP) {
        layer.traits[factor] = (factor == FACTOR_N ? N_TRAITS : K_TRAITS) + index;
    }
    draw_layer(a, (layer_request){&n, &k, a->group_sizes[group], 0}, &layer.layer);
    add_layer(a, layer);
}

/* The group size for a thin layer: a usual one, or failing that one that leaves K in its class. */
static int32_t thin_layer_group(covering *a, const size_class *k) {
    int64_t usual = subject_has_streams(a->p->t->subject) ? 128 : 32;
    size_class n = narrow_layer(a);
    int32_t best = 0;
    int64_t least_penalty = INT64_MAX;
    for (int32_t group = 0; group < a->group_count; group++) {
        layer_shape layer;
        int64_t size = a->group_sizes[group];
        int64_t unusual = size == WHOLE_ROW ? INT32_MAX : llabs(size - usual);
        int64_t total = k ? draw_layer(a, (layer_request){&n, k, size, 0}, &layer) : 0;
        int64_t penalty = (total << 32) + unusual;
        if (penalty < least_penalty) {
            least_penalty = penalty;
            best = group;
        }
    }
    return best;
}

static void add_layers_for_group(covering *a, int32_t group) {
    for (int32_t n = 0; n < a->n.count; n++) {
        if (is_new_pair(a, N_TRAITS + n, GROUP_TRAITS + group)) {
            add_thin_layer(a, FACTOR_N, n, group);
        }
    }
    for (int32_t k = 0; k < a->k.count; k++) {
        if (is_new_pair(a, K_TRAITS + k, GROUP_TRAITS + group)) {
            add_thin_layer(a, FACTOR_K, k, group);
            /* Whole groups of this size may have cost K its tail, so it stands for no class in
             * the pairs with M. */
            a->layers[a->layer_count - 1].traits[FACTOR_K] = NO_TRAIT;
        }
    }
}

static void choose_layers(covering *a) {
    for (int32_t n = 0; n < a->n.count; n++) {
        for (int32_t k = 0; k < a->k.count; k++) {
            if (a->n.classes[n].least * a->k.classes[k].least <= MOST_ELEMENTS) {
                add_layer_for_pair(a, n, k);
            }
        }
    }
    bool has_m = a->p->space.has_m;
    for (int32_t n = 0; has_m && a->p->space.has_n && n < a->n.count; n++) {
        add_thin_layer(a, FACTOR_N, n, thin_layer_group(a, NULL));
    }
    for (int32_t k = 0; has_m && k < a->k.count; k++) {
        add_thin_layer(a, FACTOR_K, k, thin_layer_group(a, &a->k.classes[k]));
    }
    for (int32_t group = 0; group < a->group_count && a->p->space.has_groups; group++) {
        add_layers_for_group(a, group);
        if (has_m) {
            add_thin_layer(a, FACTOR_GROUP, 0, group);
        }
    }
}

/* Cases */

static double cost_of(int64_t m, layer_shape layer) {
    return case_cost(&(check_case){.m = m, .n = layer.n, .k = layer.k});
}

static precision choose_precision(covering *a, const cell *c) {
    const planner *p = a->p;
    precision best = {0};
    int32_t most_pairs = -1;
    int32_t first = (int32_t)rng_below(&a->p->random, p->precision_count);
    for (int32_t i = 0; i < p->precision_count; i++) {
        precision next = p->precisions[(first + i) % p->precision_count];
        int32_t pairs =
            new_pairs(a, c, WIDTH_TRAITS + next.bits) + new_pairs(a, c, DTYPE_TRAITS + next.dtype);
        if (pairs > most_pairs) {
            best = next;
            most_pairs = pairs;
        }
    }
    meet_all(a, c, WIDTH_TRAITS + best.bits);
    meet_all(a, c, DTYPE_TRAITS + best.dtype);
    return best;
}

/* Has at least the options `given`, and none of those `barred` unless they are given. */
static uint32_t choose_options(covering *a, const cell *c, uint32_t given, uint32_t barred) {
    planner *p = a->p;
    uint32_t best = given;
    int32_t most_pairs = -1;
    for (int draw = 0; draw < DRAWS; draw++) {
        uint32_t options = p->t->suite->draw_options(p->t, given, &p->random) & (given | ~barred);
        int32_t pairs = 0;
        for (int option = 0; option < 32; option++) {
            pairs += options & QC_BIT(option) ? new_pairs(a, c, OPTION_TRAITS + option) : 0;
        }
        if (pairs > most_pairs) {
            best = options;
            most_pairs = pairs;
        }
    }
    for (int option = 0; option < 32; option++) {
        meet_all(a, c, best & QC_BIT(option) ? OPTION_TRAITS + option : NO_TRAIT);
    }
    return best;
}

static int32_t choose_probe(covering *a, const cell *c) {
    int32_t best = a->p->space.plain_probe;
    int32_t most_pairs = -1;
    int32_t first = (int32_t)rng_below(&a->p->random, MAX_PROBES);
    for (int32_t i = 0; i < MAX_PROBES; i++) {
        int32_t probe = (first + i) % MAX_PROBES;
        int32_t pairs = new_pairs(a, c, PROBE_TRAITS + probe);
        if (space_has_probe(&a->p->space, probe) && pairs > most_pairs) {
            best = probe;
            most_pairs = pairs;
        }
    }
    meet_all(a, c, PROBE_TRAITS + best);
    return best;
}

/* The aligned and the ragged class of one range follow each other. */
static int32_t first_trait_of_range(const covering *a, const cell *c, size_factor factor) {
    const size_axis *const axes[] = {[FACTOR_M] = &a->m, [FACTOR_N] = &a->n, [FACTOR_K] = &a->k};
    static const int32_t first_traits[] = {M_TRAITS, N_TRAITS, K_TRAITS};
    if (c->traits[factor] == NO_TRAIT) {
        return NO_TRAIT;
    }
    const size_class *classes = axes[factor]->classes;
    int32_t index = c->traits[factor] - first_traits[factor];
    bool follows_aligned = index > 0 && classes[index].tile == RAGGED;
    return c->traits[factor] - follows_aligned;
}

/* Notes that the cell's pairs of ranges have had the probe, and says whether one of them had not.
 */
static bool meet_ranges(covering *a, const cell *c, int32_t probe) {
    bool is_new = false;
    for (size_factor first = FACTOR_M; first < FACTOR_GROUP; first++) {
        for (size_factor second = first + 1; second < FACTOR_GROUP; second++) {
            int32_t row = first_trait_of_range(a, c, first);
            int32_t column = first_trait_of_range(a, c, second);
            if (row != NO_TRAIT && column != NO_TRAIT) {
                is_new |= !(a->range_probes[row][column] & QC_BIT(probe));
                a->range_probes[row][column] |= QC_BIT(probe);
            }
        }
    }
    return is_new;
}

static void add_case(covering *a, const cell *c, int32_t probe, uint32_t given, uint32_t barred) {
    planner *p = a->p;
    meet_ranges(a, c, probe);
    check_case draft = plan_draft(p, c->layer, c->m, probe);
    draft.options = choose_options(a, c, draft.options | given, barred);
    plan_add(p, plan_fit(p, draft, choose_precision(a, c)));
}

/* A heavy cell has time for one case. Each pair of ranges has four cells, aligned or ragged in each
 * size, and the two that mix the kinds have the bias. */
static void add_heavy_case(covering *a, const cell *c) {
    const case_space *space = &a->p->space;
    int64_t longest = max_i64(c->layer.n, c->layer.k);
    bool ragged_m = c->m % 2 != 0;
    bool ragged_layer = longest % 256 != 0;
    if (space->has_m && ragged_m != ragged_layer) {
        add_case(a, c, space->bias_probe, space->bias_option, space->unusual_options);
    } else {
        add_case(a, c, ragged_layer ? space->wide_x_probe : space->precise_probe, 0,
                 space->unusual_options);
    }
}

static void add_cell(covering *a, cell *layer, int32_t m_class) {
    const case_space *space = &a->p->space;
    int64_t longest = max_i64(layer->layer.n, layer->layer.k);
    int64_t most_rows =
        min_i64(ROAMING_ELEMENTS / longest, ROAMING_TERMS / (layer->layer.n * layer->layer.k));
    cell c = *layer;
    c.m = size_class_draw(&a->m.classes[m_class], most_rows, &a->p->random);
    c.traits[FACTOR_M] = M_TRAITS + m_class;
    meet_all(a, &c, c.traits[FACTOR_M]);
    layer->used = true;
    layer->used_with_one_row |= c.m == 1;
    a->cells[a->cell_count++] = c;
    double cost = cost_of(c.m, c.layer);
    if (cost > HEAVY_COST) {
        add_heavy_case(a, &c);
        return;
    }
    /* Unusual options lead away from a kernel's fastest paths, so one case has none. */
    add_case(a, &c, space->wide_x_probe, 0, space->unusual_options);
    if (space_is_product(space)) {
        add_case(a, &c, space->bias_probe, space->bias_option, 0);
    }
    if (cost <= CHEAP_COST) {
        add_case(a, &c, choose_probe(a, &c), 0, 0);
    }
}

/* With one group to a row, a mistake about groups would not show. */
static bool shows_groups(const covering *a, const cell *layer) {
    int64_t group_size = layer->layer.group_size;
    bool only_whole_rows = a->group_count == 1 && group_size == WHOLE_ROW;
    return !a->p->space.has_groups || only_whole_rows ||
           (group_size != WHOLE_ROW && layer->layer.k > group_size);
}

/* The layer as it counts in pairs with M. */
static cell paired_with_rows(const covering *a, cell layer) {
    if (!shows_groups(a, &layer)) {
        layer.traits[FACTOR_N] = NO_TRAIT;
        if (layer.layer.group_size != WHOLE_ROW) {
            layer.traits[FACTOR_GROUP] = NO_TRAIT;
        }
    }
    return layer;
}

/* NULL if no layer would give the class a new pair. */
static cell *best_layer_for(covering *a, int32_t m_class) {
    const size_class *rows = &a->m.classes[m_class];
    cell *best = NULL;
    double best_yield = 0;
    int32_t first = (int32_t)rng_below(&a->p->random, a->layer_count);
    for (int32_t i = 0; i < a->layer_count; i++) {
        cell *layer = &a->layers[(first + i) % a->layer_count];
        int64_t most_rows = size_class_lowest_limit(rows);
        if (most_rows * max_i64(layer->layer.n, layer->layer.k) > MOST_ELEMENTS) {
            continue;
        }
        /* A layer that has had no case yet will need one anyway. */
        double pairs = new_pairs(a, layer, M_TRAITS + m_class);
        pairs += pairs > 0 && !layer->used;
        double yield = pairs / fmax(cost_of(rows->least, layer->layer), CHEAP_COST / 4);
        if (yield > best_yield) {
            best = layer;
            best_yield = yield;
        }
    }
    return best;
}

/* Any class of M whose least costs little more than the layer does at one row. */
static int32_t draw_cheap_m_class(covering *a, const cell *layer) {
    double limit = fmax(2 * cost_of(1, layer->layer), CHEAP_COST);
    int32_t count = 1;
    while (count < a->m.count && cost_of(a->m.classes[count].least, layer->layer) <= limit) {
        count++;
    }
    return (int32_t)rng_below(&a->p->random, count);
}

static void choose_cells(covering *a) {
    for (int32_t i = 0; i < a->layer_count; i++) {
        a->layers[i] = paired_with_rows(a, a->layers[i]);
    }
    for (int32_t m = 0; m < a->m.count && a->p->space.has_m; m++) {
        for (cell *layer; (layer = best_layer_for(a, m));) {
            add_cell(a, layer, m);
        }
    }
    for (cell *layer = a->layers; layer < a->layers + a->layer_count; layer++) {
        if (!layer->used) {
            add_cell(a, layer, draw_cheap_m_class(a, layer));
        }
    }
}

/* One row is what a model runs most, so kernels have several paths for it alone, and choose among
 * them by both N and K. It therefore meets each pair of their classes where that is cheap. */
static void add_single_rows(covering *a) {
    const case_space *space = &a->p->space;
    for (cell *c = a->layers; c < a->layers + a->layer_count && space_is_product(space); c++) {
        if (!c->used_with_one_row && cost_of(1, c->layer) <= CHEAP_COST) {
            c->m = 1;
            add_case(a, c, space->every_term_probe, 0, space->unusual_options);
        }
    }
}

/* A path for some sizes alone may narrow one operand, which only a full significand shows. It does
 * so whatever the tails, so one cell serves for each pair of ranges. */
static void add_full_significands(covering *a) {
    const case_space *space = &a->p->space;
    uint32_t probes = space->significand_probes | QC_BIT(space->wide_x_probe);
    for (const cell *c = a->cells; c < a->cells + a->cell_count; c++) {
        for (int32_t probe = 0; probe < MAX_PROBES; probe++) {
            if (probes & QC_BIT(probe) && meet_ranges(a, c, probe)) {
                add_case(a, c, probe, 0, space->unusual_options);
            }
        }
    }
}

static void list_group_sizes(covering *a) {
    const int64_t *declared = a->p->t->contract.group_sizes;
    while (a->group_count < QC_MAX_GROUP_SIZES && declared[a->group_count]) {
        a->group_sizes[a->group_count] = declared[a->group_count];
        a->group_count++;
    }
    if (a->group_count > 0) {
        return;
    }
    /* Where a format has only some sizes, several of the free ones become the same. */
    const weight_format *format = format_find(a->p->t->format->family);
    for (size_t i = 0; i < LENGTH(free_group_sizes); i++) {
        int64_t size = free_group_sizes[i];
        if (format && format->least_group_size) {
            size = format_fit_group_size(format, size == WHOLE_ROW ? INT64_MAX : size);
        }
        int32_t earlier = 0;
        while (earlier < a->group_count && a->group_sizes[earlier] != size) {
            earlier++;
        }
        a->group_sizes[earlier] = size;
        a->group_count += earlier == a->group_count;
    }
}

static bool has_whole_tiles_of_k(const target *t) {
    const weight_format *format = format_find(t->format->family);
    return format_is_groupwise(format) &&
           format_sample_layer(format).layout.k_multiple % WHOLE_TILE_K_AXIS.classes->tile == 0;
}

void plan_covering_array(planner *p) {
    const case_space *space = &p->space;
    covering *a = calloc(1, sizeof *a);
    if (!a) {
        p->status = OUT_OF_MEMORY(p->error);
        return;
    }
    a->p = p;
    a->m = space->has_m ? M_AXIS : ABSENT_AXIS;
    /* An operation on one flat run of codes gets as many as a layer has. */
    a->n = space->has_n || !space->has_m ? N_AXIS : ABSENT_AXIS;
    a->k = has_whole_tiles_of_k(p->t) ? WHOLE_TILE_K_AXIS : K_AXIS;
    a->usual = usual_precision(p->precisions, p->precision_count);
    list_group_sizes(a);
    choose_layers(a);
    choose_cells(a);
    add_full_significands(a);
    add_single_rows(a);
    free(a);
}
