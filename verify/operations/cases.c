/* Which cases an operation gets. Crossing every shape with every probe, width, type and option
 * would take minutes, so each of those is crossed with the shapes, and with the others at one
 * shape. Few values of (N, K, group size) occur, for kernels that compile for each. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/attempt.h"
#include "verify/operations/layer.h"

typedef struct extent {
    int64_t m, n, k;
    int64_t group_size; /* -1 is a whole row */
} extent;

static const extent base_extent = {5, 40, 192, 64};

static const extent edge_extents[] = {
    {1, 1, 1, 1},       {2, 3, 24, 8},      {3, 5, 65, 13},      {9, 64, 256, 128},
    {17, 33, 200, 128}, {16, 65, 576, 32},  {33, 136, 128, 128}, {65, 7, 1040, 16},
    {129, 264, 96, 24}, {2, 96, 1024, 256}, {4, 8, 4096, -1},
};

/* Enough work for every thread and many blocks; more rows than a CUDA grid has in y; a long row. */
static const extent large_extents[] = {
    {520, 520, 1024, 128}, {66000, 66000, 8, 8}, {3, 8, 12288, 128}};
static const extent large_product_extents[] = {
    {260, 520, 1024, 128}, {2, 66000, 64, 64}, {3, 24, 12288, 128}};

static const extent thorough_extents[] = {
    {7, 4096, 4096, 128}, {513, 1536, 3072, 64}, {4099, 576, 1536, 32}, {31, 1000, 28672, 128}};

/* N * K, M * K and M * N past 2^31. */
static const extent huge_extents[] = {
    {1, 131104, 16384, 128}, {131104, 8, 16384, 128}, {46400, 46400, 64, 64}};

static const extent soak_extent = {256, 136, 64, 64};

static const int64_t edge_rows[] = {1,  2,  3,  4,  7,  8,  9,   15,  16,  17,  31,
                                    32, 33, 48, 63, 64, 65, 127, 128, 129, 256, 257};

enum {
    LAYER_ROWS = 33,
    /* For the scalar reference. */
    SLOW_ELEMENTS = 1 << 14,
    SLOW_TERMS = 1 << 17
};

typedef struct axis {
    uint32_t values[32];
    size_t count;
} axis;

typedef struct enumeration {
    const target *target;
    const checked_op *op;
    axis probes, refusals, widths, dtypes, variants;
    uint32_t main_probe; /* the one that shows most */
    size_t turn;         /* cases so far; it moves the axes that a caller leaves free */
    case_list shapes_taken;
    case_list *list;
    qc_error *error;
} enumeration;

static uint32_t axis_at(const axis *a, size_t index) {
    return a->count ? a->values[index % a->count] : 0;
}

static void axis_add(axis *a, uint32_t value) {
    for (size_t i = 0; i < a->count; i++) {
        if (a->values[i] == value) {
            return;
        }
    }
    a->values[a->count++] = value;
}

/* The set bits of `mask`; if there are none, the one value 0. */
static axis axis_of(uint32_t mask) {
    axis a = {.count = mask == 0};
    for (uint32_t bit = 0; bit < 32; bit++) {
        if (mask & QC_BIT(bit)) {
            axis_add(&a, bit);
        }
    }
    return a;
}

static bool is_product(const checked_op *op) {
    return (op->uses & USES_M) && (op->uses & USES_N);
}

/* At least 1. */
static int64_t gcd(int64_t a, int64_t b) {
    return b ? gcd(b, a % b) : max_i64(a, 1);
}

static int64_t lcm(int64_t a, int64_t b) {
    return max_i64(a / gcd(a, b) * b, 1);
}

/* The wanted size if the contract has it or names none; else one of the contract's. */
static int64_t pick_group_size(const enumeration *e, const extent *size) {
    const int64_t *declared = e->target->contract.group_sizes;
    size_t count = 0;
    for (; count < QC_MAX_GROUP_SIZES && declared[count]; count++) {
        if (declared[count] == size->group_size) {
            return size->group_size;
        }
    }
    return count ? declared[(size_t)size->m % count] : size->group_size;
}

/* Gives the case the nearest size at or above `size` that the format has, in whole tiles. */
static void set_extent(const enumeration *e, extent size, int64_t tile, check_case *c) {
    const checked_op *op = e->op;
    int64_t per_word = c->bits ? 32 / gcd(32, c->bits) : 1;
    int64_t k_multiple = lcm(max_i64(op->k_multiple, tile), op->k_fills_words ? per_word : 1);
    int64_t n_multiple = lcm(tile, op->n_fills_words ? per_word : 1);
    int64_t group = pick_group_size(e, &size);
    if (!(op->uses & (USES_M | USES_N))) {
        size.k *= size.n;
    }
    bool divides_k = op->grouping == WHOLE_GROUPS || (op->grouping != BLOCKS && tile > 1);
    c->k = round_up(size.k, divides_k && group > 0 ? lcm(k_multiple, group) : k_multiple);
    group = group > 0 ? group : c->k;
    if (op->grouping == FLAT_GROUPS) {
        n_multiple = lcm(n_multiple, group / gcd(group, c->k));
    }
    c->m = op->uses & USES_M ? size.m : 0;
    c->n = op->uses & USES_N ? round_up(size.n, n_multiple) : 0;
    c->group_size = op->grouping == NO_GROUPS ? 0 : group;
    if (op->grouping == BLOCKS) {
        bool explicit_block = is_power_of_two(group) && c->k % group == 0 && group <= 32;
        c->group_size = explicit_block ? group : 0;
    }
}

static bool is_too_slow(const enumeration *e, const check_case *c) {
    double work = (double)max_i64(c->m, 1) * (double)max_i64(c->n, 1) * (double)c->k;
    return e->target->slow && work > (is_product(e->op) ? SLOW_TERMS : SLOW_ELEMENTS);
}

static bool exists(const enumeration *e, const check_case *c) {
    qc_call call;
    return case_plan(e->target, c, &call, NULL) == QC_OK;
}

static qc_status add_if_it_exists(const enumeration *e, const check_case *c) {
    return exists(e, c) ? case_list_add(e->list, c, e->error) : QC_OK;
}

/* Some kernels decline only when called, so the first case of each shape is run to find out. */
static bool is_taken(enumeration *e, const check_case *c) {
    check_case shape = {.n = c->n, .k = c->k, .group_size = c->group_size};
    if (!case_is_taken(e->target, c)) {
        return false;
    }
    if (c->scenario != SCENARIO_PLAIN || case_list_has(&e->shapes_taken, &shape)) {
        return true;
    }
    return case_scout(e->target, c) && case_list_add(&e->shapes_taken, &shape, NULL) == QC_OK;
}

/* If the kernel declines the size, also adds the nearest aligned one that it takes. */
static qc_status add_sized(enumeration *e, check_case c, extent size) {
    static const int64_t tiles[] = {1, 8, 16, 32, 64, 128, 256, 1024};
    e->turn++;
    set_extent(e, size, 1, &c);
    if (is_too_slow(e, &c) || !exists(e, &c)) {
        return QC_OK;
    }
    TRY(case_list_add(e->list, &c, e->error));
    for (size_t i = 0; i < 2 * LENGTH(tiles); i++) {
        int64_t tile = tiles[i % LENGTH(tiles)];
        set_extent(e, size, tile, &c);
        c.m = i < LENGTH(tiles) ? c.m : round_up(c.m, min_i64(tile, 128));
        if (is_taken(e, &c)) {
            return case_list_add(e->list, &c, e->error);
        }
    }
    return QC_OK;
}

static qc_dtype pick_scale_dtype(const enumeration *e, qc_dtype dtype) {
    static const qc_dtype floats[] = {QC_F16, QC_F32, QC_BF16};
    const qc_contract *contract = &e->target->contract;
    if (!(e->op->uses & USES_SCALE_DTYPE)) {
        return QC_NONE;
    }
    if (contract->complete && e->turn % 4 == 3) {
        return floats[e->turn / 4 % LENGTH(floats)];
    }
    return contract->scale_dtype && dtype ? contract->scale_dtype : dtype;
}

static check_case make_case(const enumeration *e, uint32_t probe, size_t width, size_t dtype,
                            size_t variant) {
    check_case c = {.probe = (int32_t)probe,
                    .options = axis_at(&e->variants, variant),
                    .bits = (int32_t)axis_at(&e->widths, width),
                    .dtype = (qc_dtype)axis_at(&e->dtypes, dtype),
                    .seed = e->target->options->seed};
    uint32_t needed = probe == DATA_BITS_BIAS ? WITH_BIAS : probe == DATA_DENSE_TOP ? WITH_ACC : 0;
    c.options = options_within_contract(e->target, c.options | (needed & offered_options(e->op)));
    c.scale_dtype = pick_scale_dtype(e, c.dtype);
    return c;
}

/* The axes move at different rates, so that their values meet in changing pairs. */
static check_case next_case(const enumeration *e, uint32_t probe) {
    size_t turn = e->turn;
    return make_case(e, probe, turn + turn / 24, turn + turn / 7, turn + turn / 11);
}

static qc_status add_crossed_at_base(enumeration *e, const axis *probes) {
    for (size_t probe = 0; probe < probes->count; probe++) {
        for (size_t width = 0; width < e->widths.count; width++) {
            for (size_t dtype = 0; dtype < e->dtypes.count; dtype++) {
                size_t variant = probe + width + dtype;
                TRY(add_sized(e, make_case(e, probes->values[probe], width, dtype, variant),
                              base_extent));
            }
        }
    }
    return QC_OK;
}

static qc_status add_variants_at_base(enumeration *e) {
    size_t rounds = (size_t)max_i64((int64_t)e->widths.count, (int64_t)e->dtypes.count);
    for (size_t variant = 0; variant < e->variants.count; variant++) {
        for (size_t i = 0; i < rounds; i++) {
            TRY(add_sized(e, make_case(e, e->main_probe, i, i, variant), base_extent));
        }
        for (size_t i = 0; i < e->probes.count && !is_product(e->op); i++) {
            TRY(add_sized(e, make_case(e, e->probes.values[i], e->turn, e->turn, variant),
                          base_extent));
        }
    }
    return QC_OK;
}

/* Every width and type on the main probe, and the probes whose findings depend on the size. */
static qc_status add_extent(enumeration *e, extent size) {
    static const data_kind sized[] = {DATA_SPARSE_W, DATA_DENSE,     DATA_DENSE_TOP, DATA_INTEGERS,
                                      DATA_EDGES,    DATA_ISOLATION, DATA_REALISTIC};
    size_t rounds = (size_t)max_i64((int64_t)e->widths.count, (int64_t)e->dtypes.count);
    for (size_t i = 0; i < rounds; i++) {
        TRY(add_sized(e, make_case(e, e->main_probe, i, i + (size_t)size.n, e->turn), size));
    }
    for (size_t i = 0; i < LENGTH(sized); i++) {
        if (e->op->probes & QC_BIT(sized[i])) {
            TRY(add_sized(e, next_case(e, sized[i]), size));
        }
    }
    return QC_OK;
}

/* Products that sum in a narrow type have no dense probe. */
static uint32_t densest_probe(const enumeration *e) {
    if (!(e->op->probes & QC_BIT(DATA_DENSE))) {
        return e->main_probe;
    }
    return e->target->contract.accumulate == QC_F32 ? DATA_DENSE : DATA_SPARSE_W;
}

/* Kernels choose their path by M: one row, a few, or tiles. */
static qc_status add_rows(enumeration *e) {
    for (size_t i = 0; i < LENGTH(edge_rows); i++) {
        extent size = base_extent;
        size.m = edge_rows[i];
        TRY(add_sized(e, next_case(e, e->main_probe), size));
        TRY(add_sized(e, next_case(e, densest_probe(e)), size));
    }
    for (size_t i = 0; i < LENGTH(edge_extents) * 2 && is_product(e->op); i++) {
        extent size = edge_extents[i / 2];
        size.m = i % 2 ? 50 : 1;
        TRY(add_sized(e, next_case(e, densest_probe(e)), size));
    }
    return QC_OK;
}

static qc_status add_scenarios(enumeration *e) {
    static const int64_t rows[] = {1, 40};
    const target *t = e->target;
    for (size_t i = !is_product(e->op); i < LENGTH(rows); i++) {
        extent size = base_extent;
        size.m = rows[i];
        for (scenario s = SCENARIO_REPEAT; s < SCENARIO_COUNT; s++) {
            check_case c = next_case(e, e->main_probe);
            c.scenario = s;
            TRY(s == SCENARIO_SOAK ? QC_OK : add_sized(e, c, size));
        }
        if ((e->op->uses & USES_STRIDE) && (t->contract.strided || t->options->try_strided)) {
            check_case c = next_case(e, e->main_probe);
            c.strided = true;
            size.m += 2;
            TRY(add_sized(e, c, size));
        }
    }
    check_case c = next_case(e, densest_probe(e));
    c.scenario = SCENARIO_SOAK;
    return t->slow ? QC_OK : add_sized(e, c, is_product(e->op) ? soak_extent : base_extent);
}

static qc_status add_refusals(enumeration *e) {
    for (size_t i = 0; i < e->refusals.count; i++) {
        for (size_t dtype = 0; dtype < e->dtypes.count; dtype++) {
            TRY(add_sized(e, make_case(e, e->refusals.values[i], e->turn, dtype, e->turn),
                          base_extent));
        }
        TRY(add_sized(e, next_case(e, e->refusals.values[i]), edge_extents[4]));
    }
    return QC_OK;
}

static qc_status add_thorough(enumeration *e) {
    for (size_t i = 0; i < LENGTH(thorough_extents); i++) {
        TRY(add_extent(e, thorough_extents[i]));
    }
    for (size_t i = 0; i < LENGTH(huge_extents); i++) {
        extent size = huge_extents[i];
        bool applies = is_product(e->op) || i == ((e->op->uses & USES_M) ? 1 : 0);
        check_case c = make_case(e, e->main_probe, e->widths.count / 2, e->dtypes.count - 1, 0);
        TRY(applies ? add_sized(e, c, size) : QC_OK);
    }
    return QC_OK;
}

static qc_status add_built_in(enumeration *e) {
    TRY(add_crossed_at_base(e, &e->probes));
    TRY(add_variants_at_base(e));
    for (size_t i = 0; i < LENGTH(edge_extents); i++) {
        TRY(add_extent(e, edge_extents[i]));
    }
    TRY(e->op->uses & USES_M ? add_rows(e) : QC_OK);
    const extent *large = is_product(e->op) ? large_product_extents : large_extents;
    for (size_t i = 0; i < LENGTH(large_extents); i++) {
        TRY(add_sized(e, next_case(e, densest_probe(e)), large[i]));
    }
    TRY(add_scenarios(e));
    TRY(e->target->contract.complete ? add_refusals(e) : QC_OK);
    return e->target->options->thorough ? add_thorough(e) : QC_OK;
}

/* The user's sizes are taken as they are. */
static qc_status add_user_case(enumeration *e, check_case c, qc_shape shape) {
    static const int64_t groups[] = {128, 64, 32, 16, 8, -1};
    e->turn++;
    for (size_t i = 0; i < LENGTH(groups); i++) {
        check_case sized = c;
        set_extent(e, (extent){shape.m, shape.n, shape.k, groups[i]}, 1, &sized);
        bool flat = !(e->op->uses & (USES_M | USES_N));
        if (flat || (sized.k == shape.k && (sized.n == 0 || sized.n == shape.n))) {
            return add_if_it_exists(e, &sized);
        }
    }
    return QC_OK;
}

static qc_status add_user_shape(enumeration *e, qc_shape shape) {
    bool brief = e->target->options->brief;
    size_t rounds = (size_t)max_i64((int64_t)e->widths.count, (int64_t)e->dtypes.count);
    for (size_t i = 0; i < rounds; i++) {
        TRY(add_user_case(e, make_case(e, e->main_probe, i, i, brief ? 0 : i), shape));
    }
    for (size_t i = 0; i < e->probes.count && !brief; i++) {
        TRY(add_user_case(e, next_case(e, e->probes.values[i]), shape));
    }
    return QC_OK;
}

/* The layer's own type if the kernel takes it. With many rows a 16-bit type comes first, since that
 * is what tensor cores take. */
static qc_dtype layer_dtype(const enumeration *e, int64_t rows) {
    qc_dtype own = e->target->layer->info.dtype;
    qc_dtype wanted = rows > 1 && own == QC_F32 ? QC_BF16 : own;
    for (size_t i = 0; i < e->dtypes.count; i++) {
        if (e->dtypes.values[i] == wanted) {
            return wanted;
        }
    }
    return (qc_dtype)e->dtypes.values[0];
}

static qc_status add_layer_case(const enumeration *e, int64_t rows, uint32_t options) {
    const target *t = e->target;
    bool realistic = e->op->probes & QC_BIT(DATA_REALISTIC);
    check_case c = make_case(e, realistic ? DATA_REALISTIC : e->main_probe, 0, 0, 0);
    if (!fit_case_to_layer(t, &c)) {
        return QC_OK;
    }
    options |= (t->layer->info.has_bias ? WITH_BIAS : 0) & offered_options(e->op);
    c.options = options_within_contract(t, options);
    c.layer = t->layer_number;
    c.m = e->op->uses & USES_M ? rows : 0;
    c.dtype = layer_dtype(e, c.m);
    const qc_tensor *scale = qc_loaded_tensor(t->layer, "scale");
    c.scale_dtype = scale->dtype ? scale->dtype : pick_scale_dtype(e, c.dtype);
    return add_if_it_exists(e, &c);
}

qc_status operation_enumerate(const target *t, case_list *list, qc_error *error) {
    const uint32_t floats = QC_BIT(QC_F32) | QC_BIT(QC_F16) | QC_BIT(QC_BF16);
    const uint32_t sound = QC_BIT(DATA_BAD_NAN) - 1;
    const checked_op *op = t->suite->context;
    uint32_t dtypes = t->contract.dtypes ? t->contract.dtypes & floats : floats;
    enumeration e = {.target = t,
                     .op = op,
                     .probes = axis_of(op->probes & sound),
                     .widths = axis_of(op->uses & USES_BITS ? t->contract.bits : 0),
                     .dtypes = axis_of(op->uses & USES_DTYPE ? dtypes : 0),
                     .list = list,
                     .error = error};
    e.main_probe = e.probes.values[0];
    if (op->probes & ~sound) {
        e.refusals = axis_of(op->probes & ~sound);
    }
    axis_add(&e.variants, options_within_contract(t, 0));
    for (size_t i = 0; i < MAX_VARIANTS && op->variants[i]; i++) {
        axis_add(&e.variants, options_within_contract(t, op->variants[i]));
    }
    if (t->layer) {
        TRY(add_layer_case(&e, 1, 0));
        return add_layer_case(&e, LAYER_ROWS, op->layer_options);
    }
    for (size_t i = 0; i < t->options->shape_count; i++) {
        TRY(add_user_shape(&e, t->options->shapes[i]));
    }
    qc_status status = t->options->shape_count ? QC_OK : add_built_in(&e);
    case_list_free(&e.shapes_taken);
    return status;
}
