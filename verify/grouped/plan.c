/* Fitting the cases to what a kernel takes, and sharing them among its widths and types. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/attempt.h"
#include "verify/grouped/shapes.h"

static const layer_shape PRIMARY_LAYER = {128, 256, 128};
static const qc_dtype DTYPES[] = {QC_F16, QC_BF16, QC_F32};
static const int64_t USUAL_GROUP_SIZES[] = {128, 64, 32, -1, 256, 16};
static const uint32_t ZERO_RULES =
    QC_BIT(OPTION_V1_ADD) | QC_BIT(OPTION_V1_WORD) | QC_BIT(OPTION_V2);

enum {
    LARGEST_ALIGNMENT = 1024,
    SHARING_TURNS = 4,         /* so many widths and types run a case of SHARE_SOME, at most */
    SCOUTED_WEIGHTS = 1 << 25, /* a larger layer costs too much to ask about by running it */
    LARGE_WEIGHTS = 1 << 23,
    SCOUTED_ROWS = 4096,
    SLOW_TERMS = 1 << 18
};

grouped_probe plan_every_term(const planner *p) {
    return p->t->contract.accumulate == QC_F32 ? PROBE_DENSE : PROBE_SPARSE_W;
}

bool plan_is_thin(const planner *p) {
    return p->t->contract.complete && !subject_has_streams(p->t->subject);
}

static bool too_slow(const target *t, const check_case *c) {
    double terms = (double)c->m * (double)c->n * (double)c->k;
    bool chosen = t->options->shape_count > 0 || c->layer;
    double limit = chosen ? 0x1p28 : t->options->thorough ? 0x1p24 : SLOW_TERMS;
    return t->slow && (terms > limit || c->scenario == SCENARIO_SOAK);
}

void plan_add(planner *p, const check_case *c) {
    if (too_slow(p->t, c)) {
        return;
    }
    if (probe_is_realistic(c->probe) && (double)c->m * (double)c->n > 0x1p23) {
        case_list_note(p->list, "the realistic probe past 2^23 outputs: its bounds are too large");
    } else if (p->status == QC_OK) {
        p->status = case_list_add(p->list, c, p->error);
    }
}

static bool is_taken(const planner *p, const check_case *c) {
    bool ask_only =
        p->ask_only || p->t->contract.complete || (double)c->n * (double)c->k > SCOUTED_WEIGHTS;
    return ask_only ? case_is_taken(p->t, c) : case_scout(p->t, c);
}

/* Layers */

static void set_layer(const planner *p, layer_shape layer, check_case *c) {
    const grouped_operation *operation = operation_of(p->t);
    c->n = layer.n;
    c->k = layer.k;
    c->group_size = layer.group_size > 0 ? layer.group_size : 1;
    if (operation->even_groups) {
        c->group_size = round_up(c->group_size, 8);
        c->k = round_up(c->k, c->group_size);
    }
    operation->format->fit(c);
    if (layer.group_size < 0) {
        c->group_size = c->k;
    }
}

/* The group sizes to try, best first, ending at a 0. A contract's own take turns. */
static void list_group_sizes(const planner *p, layer_shape wanted, int64_t *sizes) {
    const int64_t *declared = p->t->contract.group_sizes;
    size_t count = 0;
    while (count < QC_MAX_GROUP_SIZES && declared[count]) {
        count++;
    }
    if (count == 0) {
        sizes[0] = wanted.group_size;
        memcpy(sizes + 1, USUAL_GROUP_SIZES, sizeof USUAL_GROUP_SIZES);
        sizes[LENGTH(USUAL_GROUP_SIZES) + 1] = 0;
        return;
    }
    rng random = rng_seeded((uint64_t)wanted.n, (uint64_t)wanted.k);
    size_t first = (size_t)rng_below(&random, (int64_t)count);
    for (size_t i = 0; i < count; i++) {
        first = declared[i] == wanted.group_size ? i : first;
    }
    for (size_t i = 0; i < count; i++) {
        sizes[i] = declared[(first + i) % count];
    }
    sizes[count] = 0;
}

static bool takes_aligned(const planner *p, layer_shape layer, int64_t n_alignment,
                          int64_t k_alignment, check_case *c) {
    int64_t weights = layer.n * layer.k;
    layer.n = round_up(layer.n, n_alignment);
    layer.k = round_up(layer.k, k_alignment);
    set_layer(p, layer, c);
    bool swollen = c->n * c->k > SCOUTED_WEIGHTS && weights <= SCOUTED_WEIGHTS;
    return !swollen && is_taken(p, c);
}

/* The least alignments come first, so the tails that the kernel takes survive, and it compiles for
 * no shape but the one that is found. */
static bool find_layer(const planner *p, layer_shape wanted, check_case *c) {
    static const int64_t alignments[] = {1, 8, 16, 32, 64, 128, 256};
    int64_t sizes[QC_MAX_GROUP_SIZES + 2];
    list_group_sizes(p, wanted, sizes);
    for (const int64_t *size = sizes; *size; size++) {
        wanted.group_size = *size;
        for (size_t i = 0; i < LENGTH(alignments) * LENGTH(alignments); i++) {
            if (takes_aligned(p, wanted, alignments[i % LENGTH(alignments)],
                              alignments[i / LENGTH(alignments)], c)) {
                return true;
            }
        }
        if (takes_aligned(p, wanted, LARGEST_ALIGNMENT, LARGEST_ALIGNMENT, c)) {
            return true;
        }
    }
    return false;
}

/* What the first choice would have been, which counts as declined unless it is what was found. */
static void add_if_declined(planner *p, layer_shape wanted, const check_case *found) {
    int64_t sizes[QC_MAX_GROUP_SIZES + 2];
    list_group_sizes(p, wanted, sizes);
    wanted.group_size = sizes[0];
    check_case c = p->primary;
    set_layer(p, wanted, &c);
    if (!found || c.n != found->n || c.k != found->k || c.group_size != found->group_size) {
        plan_add(p, &c);
    }
}

bool plan_layer(planner *p, layer_shape wanted, check_case *c) {
    /* Only the first width and type runs a large layer to see if it is taken. The others go by the
     * group size that the primary layer has shown to work. */
    p->ask_only = p->turn > 0 && wanted.n * wanted.k > THREADED_WEIGHTS;
    if (p->ask_only && wanted.group_size == PRIMARY_LAYER.group_size &&
        !p->t->contract.group_sizes[0]) {
        wanted.group_size = p->primary.group_size == p->primary.k ? -1 : p->primary.group_size;
    }
    bool found = find_layer(p, wanted, c);
    p->ask_only = false;
    add_if_declined(p, wanted, found ? c : NULL);
    return found;
}

/* Cases */

static uint32_t mix_of_options(const planner *p, uint32_t given, rng *random) {
    /* In eighths. The plain forms of g_idx are the usual ones, and take the fastest paths. */
    static const int64_t chances[OPTION_COUNT] = {
        [OPTION_BIAS] = 4,        [OPTION_ASYMMETRIC] = 6,   [OPTION_ACT_ORDER] = 2,
        [OPTION_SHARD] = 1,       [OPTION_ALWAYS_FUSED] = 2, [OPTION_NEVER_FUSED] = 2,
        [OPTION_FUSED_REMAP] = 4, [OPTION_NO_HALF2] = 2,     [OPTION_NO_G_IDX] = 2,
        [OPTION_V1_ADD] = 1,      [OPTION_V1_WORD] = 1,      [OPTION_V2] = 3,
        [OPTION_BATCHED] = 2,
    };
    const uint32_t rivals[] = {
        ZERO_RULES,
        QC_BIT(OPTION_ALWAYS_FUSED) | QC_BIT(OPTION_NEVER_FUSED),
        QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_NO_G_IDX),
        QC_BIT(OPTION_SHARD) | QC_BIT(OPTION_NO_G_IDX),
    };
    uint32_t options = given;
    for (int i = 0; i < OPTION_COUNT; i++) {
        bool on = rng_below(random, 8) < chances[i] && p->options & QC_BIT(i);
        for (size_t j = 0; j < LENGTH(rivals); j++) {
            on = on && !(rivals[j] & QC_BIT(i) && rivals[j] & options);
        }
        options |= on ? QC_BIT(i) : 0;
    }
    return options & QC_BIT(OPTION_SHARD) ? options | QC_BIT(OPTION_ACT_ORDER) : options;
}

/* Neighbouring turns share a case, and they differ in type. */
static bool is_my_turn(const planner *p, const check_case *c, share who) {
    if (who == SHARE_ALL || (who == SHARE_SOME && p->t->options->thorough)) {
        return true;
    }
    int64_t runners = p->turns <= SHARING_TURNS ? p->turns : (int64_t)LENGTH(DTYPES);
    runners = who == SHARE_ONE || plan_is_thin(p) ? 1 : runners;
    rng random = rng_seeded((uint64_t)p->offered, (uint64_t)c->m);
    return rng_below(&random, ceil_div(p->turns, runners)) == p->turn / runners;
}

static bool takes_rows(const planner *p, const check_case *c, int64_t m) {
    check_case small = p->primary;
    check_case changed = *c;
    changed.m = m;
    small.m = min_i64(m, SCOUTED_ROWS);
    return case_is_taken(p->t, &changed) && is_taken(p, &small);
}

void plan_offer(planner *p, check_case c, share who) {
    p->offered++;
    if (!is_my_turn(p, &c, who) || !probe_applies(p->t, &c)) {
        return;
    }
    /* The seed has no part in this: every run covers the same cases. */
    rng random = rng_seeded((uint64_t)p->offered, ~(uint64_t)p->turn);
    check_case mixed = c;
    mixed.options = mix_of_options(p, c.options, &random);
    if (c.n * c.k > LARGE_WEIGHTS && !p->t->options->thorough) {
        /* These are slow to make and to run, and smaller layers show all that they can. */
        mixed.options &= c.options | ~(QC_BIT(OPTION_ACT_ORDER) | QC_BIT(OPTION_SHARD));
    }
    c.options |= has_option(&c, OPTION_SHARD) ? QC_BIT(OPTION_ACT_ORDER) : 0;
    c = case_is_taken(p->t, &mixed) ? mixed : c;
    plan_add(p, &c);
    if (p->t->options->shape_count > 0 || p->t->contract.complete || takes_rows(p, &c, c.m)) {
        return;
    }
    const int64_t others[] = {round_up(c.m, 16), round_up(c.m, 128), p->primary.m};
    for (size_t i = 0; i < LENGTH(others); i++) {
        if (takes_rows(p, &c, others[i])) {
            c.m = others[i];
            c.options = mixed.options;
            plan_add(p, &c);
            return;
        }
    }
}

/* Finds which options the kernel takes; each that it declines is counted once. */
static void scout_options(planner *p) {
    const target *t = p->t;
    uint32_t possible =
        options_for(operation_of(t), t->contract.complete) & ~options_excluded(&t->contract);
    if (strcmp(t->format->name, t->format->family) != 0) {
        possible &= ~ZERO_RULES; /* the format's name has chosen one */
    }
    if (t->contract.act_order == QC_ALWAYS) {
        possible &= ~QC_BIT(OPTION_NO_G_IDX);
    }
    p->options = 0;
    for (int i = 0; i < OPTION_COUNT; i++) {
        check_case c = p->primary;
        c.options |= QC_BIT(i) | (i == OPTION_SHARD ? QC_BIT(OPTION_ACT_ORDER) : 0);
        if (!(possible & QC_BIT(i))) {
            continue;
        }
        if (t->options->shape_count > 0 ? case_is_taken(t, &c) : is_taken(p, &c)) {
            p->options |= QC_BIT(i);
        } else {
            plan_add(p, &c);
        }
    }
}

static void plan_default(planner *p) {
    static const int64_t rows[] = {1, 16, 128, 2};
    check_case wanted = p->primary;
    for (size_t i = 0; i < LENGTH(rows); i++) {
        check_case c = wanted;
        c.m = rows[i];
        if (find_layer(p, PRIMARY_LAYER, &c)) {
            p->primary = c;
            scout_options(p);
            plan_built_in(p);
            return;
        }
    }
    add_if_declined(p, PRIMARY_LAYER, NULL);
}

/* It counts as declined if the format can hold it with one of the group sizes; if not, planning it
 * with the first says why. */
static void plan_refused_shape(planner *p, const int64_t *sizes) {
    check_case *c = &p->primary;
    qc_call call;
    for (const int64_t *size = sizes; *size; size++) {
        c->group_size = *size > 0 ? *size : c->k;
        if (case_plan(p->t, c, &call, NULL) == QC_OK) {
            plan_add(p, c);
            return;
        }
    }
    c->group_size = sizes[0] > 0 ? sizes[0] : c->k;
    plan_add(p, c);
}

/* The shape stays as it is. Of the group sizes, those that divide K come first. */
static void plan_shape(planner *p, qc_shape shape) {
    int64_t sizes[QC_MAX_GROUP_SIZES + 2];
    list_group_sizes(p, (layer_shape){shape.n, shape.k, 128}, sizes);
    check_case *c = &p->primary;
    c->m = shape.m;
    c->n = shape.n;
    c->k = shape.k;
    for (int ragged = 0; ragged < 2; ragged++) {
        for (const int64_t *size = sizes; *size; size++) {
            c->group_size = *size > 0 ? *size : c->k;
            if ((ragged || c->k % c->group_size == 0) &&
                (p->t->options->brief ? case_is_taken(p->t, c) : is_taken(p, c))) {
                scout_options(p);
                plan_given(p, *c);
                return;
            }
        }
    }
    plan_refused_shape(p, sizes);
}

/* Checkpoints */

static qc_dtype scale_dtype_for(const target *t, qc_dtype dtype) {
    const grouped_format *format = operation_of(t)->format;
    if (format->scale_dtype != QC_NONE) {
        return format->scale_dtype;
    }
    return t->contract.scale_dtype != QC_NONE ? t->contract.scale_dtype : dtype;
}

static uint32_t dtypes_of(const target *t) {
    uint32_t own = operation_of(t)->dtypes;
    return (t->contract.dtypes ? t->contract.dtypes : UINT32_MAX) & (own ? own : UINT32_MAX);
}

static void add_on_layer(planner *p, check_case c, qc_dtype dtype, int64_t m, grouped_probe probe) {
    c.dtype = dtype;
    c.scale_dtype = scale_dtype_for(p->t, dtype);
    c.m = m;
    c.probe = (int32_t)probe;
    /* The reference only has time to read each weight once. */
    if (m == 1 || !p->t->slow) {
        plan_add(p, &c);
    }
}

/* A layer runs in its own type, or else in the first that the kernel takes. One in f32 also runs
 * in 16 bits, as it would be served. */
static void plan_real_weights(planner *p) {
    const target *t = p->t;
    const qc_stored_layer *info = &t->layer->info;
    check_case c = {.n = info->out_features,
                    .k = info->in_features,
                    .group_size = info->group_size,
                    .bits = info->bits,
                    .layer = t->layer_number,
                    .seed = t->options->seed};
    if (operation_of(t)->even_groups && (c.k % c.group_size != 0 || c.group_size % 8 != 0)) {
        case_list_note(p->list, "exllama on layers whose groups are uneven: it cannot take them");
        return;
    }
    c.options = (info->has_bias ? QC_BIT(OPTION_BIAS) : 0) & ~options_excluded(&t->contract);
    c.options |= layer_has_act_order(t->layer) ? QC_BIT(OPTION_ACT_ORDER) : 0;
    c.options |=
        t->contract.complete && strcmp(info->format, "gptq_v2") == 0 ? QC_BIT(OPTION_V2) : 0;
    c.options = (c.options | options_required(t)) & options_for(operation_of(t), true);
    qc_dtype narrowest = QC_NONE;
    for (size_t i = LENGTH(DTYPES); i-- > 0;) {
        narrowest = dtypes_of(t) & QC_BIT(DTYPES[i]) ? DTYPES[i] : narrowest;
    }
    if (narrowest == QC_NONE) {
        return;
    }
    qc_dtype own = dtypes_of(t) & QC_BIT(info->dtype) ? info->dtype : narrowest;
    qc_dtype served = own == QC_F32 ? narrowest : own;
    add_on_layer(p, c, own, 1, PROBE_REALISTIC);
    add_on_layer(p, c, own, 6, PROBE_REALISTIC_FEW);
    add_on_layer(p, c, served, subject_has_streams(t->subject) ? 144 : 32, PROBE_REALISTIC);
}

/* Widths and types */

static int64_t list_kinds(const target *t, check_case *kinds) {
    const grouped_operation *operation = operation_of(t);
    uint32_t widths = t->contract.bits & (operation->bits ? operation->bits : UINT32_MAX);
    int64_t count = 0;
    for (int bits = 1; bits <= 8; bits++) {
        for (size_t i = 0; i < LENGTH(DTYPES); i++) {
            if (widths & QC_BIT(bits) && dtypes_of(t) & QC_BIT(DTYPES[i])) {
                kinds[count++] = (check_case){.m = 1,
                                              .options = options_required(t),
                                              .bits = bits,
                                              .dtype = DTYPES[i],
                                              .scale_dtype = scale_dtype_for(t, DTYPES[i]),
                                              .seed = t->options->seed};
            }
        }
    }
    return count;
}

/* A complete kernel takes scales of any type: every probe meets each once, at some width. */
static void plan_scale_dtypes(planner *p) {
    const grouped_operation *operation = operation_of(p->t);
    if (!p->t->contract.complete || operation->format->fixed_scale_dtype || operation->dtypes ||
        p->primary.n == 0) {
        return;
    }
    for (size_t i = 0; i < LENGTH(DTYPES); i++) {
        check_case c = p->primary;
        c.scale_dtype = DTYPES[i];
        for (int turn = 0; turn < 6 * PROBE_COUNT; turn++) {
            c.probe = turn % PROBE_COUNT;
            c.m = turn / PROBE_COUNT % 2 ? 17 : 1;
            plan_offer(p, c, SHARE_ONE);
        }
    }
}

qc_status grouped_enumerate(const target *t, case_list *list, qc_error *error) {
    planner p = {.t = t, .list = list, .error = error};
    if (t->layer) {
        plan_real_weights(&p);
        return p.status;
    }
    if (t->contract.accumulate != QC_F32) {
        case_list_note(list, "the dense probes: their sums are exact only in an f32 accumulator");
    }
    if (!t->contract.strided && !t->options->try_strided) {
        case_list_note(list, "a strided x: the contract does not declare it");
    }
    check_case kinds[8 * LENGTH(DTYPES)];
    p.turns = list_kinds(t, kinds);
    if (p.turns == 0) {
        case_list_note(list,
                       "all: the operation has none of these widths and types; sym4's gemm is "
                       "f32 (16-bit x is `linear`), and exllama is 4-bit f16");
    } else if (t->contract.bias == QC_ALWAYS && !operation_of(t)->has_bias) {
        case_list_note(list,
                       "all: the contract requires a bias; sym4 has one in `linear`, not in gemm");
    }
    for (p.turn = 0; p.turn < p.turns; p.turn++) {
        p.offered = 0;
        p.primary = kinds[p.turn];
        if (t->options->shape_count == 0) {
            plan_default(&p);
            plan_scale_dtypes(&p);
        }
        for (size_t i = 0; i < t->options->shape_count; i++) {
            plan_shape(&p, t->options->shapes[i]);
        }
    }
    return p.status;
}
