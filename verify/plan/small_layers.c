/* The small layers of fixed shapes, on which each probe, option and state check runs at several M.
 * They are few, because some kernels compile for 20 s on each new (N, K, group size). */
#include "base/status.h"
#include "verify/plan/planner.h"

/* One, and each side of the usual tiles and dispatch thresholds. */
static const int64_t row_edges[] = {1,  2,  3,   4,   5,   6,   7,   8,   9,  12,
                                    15, 16, 17,  24,  31,  32,  33,  48,  50, 63,
                                    64, 65, 127, 128, 129, 255, 256, 257, 513};
static const int64_t thorough_row_edges[] = {10, 11,  13,  14,  23,  25,  47,   49,   95,   96,
                                             97, 191, 192, 193, 511, 512, 1023, 1024, 1025, 2049};

/* One M for each path that a kernel is likely to have. */
enum {
    ONE_ROW = 1,
    FEW_ROWS = 5,
    ONE_TILE_AND_A_ROW = 33,
    SEVERAL_TILES = 130,
    BATCH_ROWS = 301,
    SOAK_ROWS = 256,
    /* The limit on the rms error tightens with the number of rows. */
    RMS_ROWS = 1025,
    MANY_ROWS = 2100,
    /* These rows of the base layer have room for every 16-bit value that a quantizer can meet. */
    ENUMERATING_ROWS = 513,
    ENUMERATING_TURNS = 3
};

/* Groups that end inside a word: the last may be short, or they may run across rows. */
static const layer_shape ragged_layer = {40, 201, 20};
/* A long K is where kernels split the sum, and so where they keep state and use atomics. */
static const layer_shape long_layer = {256, 11008, 128};
/* The races that have been seen need several tiles of K; on a CPU those cost too much. */
static const layer_shape device_soak_layer = {256, 512, 64};
static const layer_shape host_soak_layer = {160, 64, 64};

static const layer_shape edge_layers[] = {
    {1, 1, 8},       /* the least that the format can hold */
    {23, 96, 128},   /* a group longer than the row */
    {67, 1040, 16},  /* a tail in both */
    {135, 384, 32},  /* K is half a tile of 256 over */
    {264, 576, 128}, /* a real K that 128 does not divide */
    {256, 1024, WHOLE_ROW},
};

/* Kernels with a path for narrow layers, or that split a short K in two, decode scales there anew.
 */
static const layer_shape scale_path_layers[] = {{5, 768, 128}, {256, 512, 128}};

/* Multiples of a small tile but not of a large one, which a kernel's fast path may take for whole
 * tiles. The covering array has only sizes that are multiples of all, or of none. */
static const layer_shape half_tile_layers[] = {
    {95, 768, 256}, {96, 1120, 32}, {320, 896, 128}, {384, 320, 64}, {48, 144, 16}};

static const layer_shape thorough_layers[] = {
    {7, 24, 8},      {15, 56, 8},
    {17, 72, 24},    {31, 120, 40},
    {33, 136, 8},    {63, 248, 8},
    {65, 264, 24},   {127, 504, 56},
    {129, 520, 104}, {255, 1016, 8},
    {257, 1032, 24}, {511, 2048, 512},
    {513, 2080, 32}, {64, 64, 32},
    {192, 192, 64},  {320, 640, 128},
    {576, 1536, 64}, {1024, 128, WHOLE_ROW},
    {32, 4224, 128}, {64, 28672, WHOLE_ROW},
};

static void offer(planner *p, layer_shape layer, int64_t m, int32_t probe, precision_share share) {
    plan_offer(p, plan_draft(p, layer, m, probe), share);
}

static void offer_with_bias(planner *p, layer_shape layer, int64_t m, int32_t probe,
                            precision_share share) {
    check_case draft = plan_draft(p, layer, m, probe);
    draft.options |= p->space.bias_option;
    plan_offer(p, draft, share);
}

static void offer_scenario(planner *p, layer_shape layer, int64_t m, int32_t probe, scenario what,
                           precision_share share) {
    check_case draft = plan_draft(p, layer, m, probe);
    draft.scenario = what;
    plan_offer(p, draft, share);
}

/* Between them, these two show any wrong index, term or bias. */
static void offer_pair(planner *p, layer_shape layer, int64_t m, precision_share share) {
    offer(p, layer, m, p->space.every_term_probe, share);
    offer_with_bias(p, layer, m, p->space.plain_probe, share);
}

static void offer_everything(planner *p, layer_shape layer, int64_t m, precision_share probes) {
    check_case draft = plan_draft(p, layer, m, p->space.plain_probe);
    offer_probes(p, draft, probes);
    offer_variants(p, draft, IN_SOME_PRECISIONS);
    offer_scenarios(p, draft, IN_SOME_PRECISIONS);
}

static void plan_row_edges(planner *p, layer_shape layer) {
    for (size_t i = 0; i < LENGTH(row_edges) && p->space.has_m; i++) {
        offer_pair(p, layer, row_edges[i], IN_SOME_PRECISIONS);
    }
    for (size_t i = 0; i < LENGTH(thorough_row_edges) && p->depth == DEPTH_THOROUGH; i++) {
        offer_pair(p, layer, thorough_row_edges[i], IN_SOME_PRECISIONS);
    }
}

static void plan_base_layer(planner *p) {
    const case_space *space = &p->space;
    if (!space->has_m) {
        offer_everything(p, BASE_LAYER, ONE_ROW, IN_EVERY_PRECISION);
        return;
    }
    bool thin = p->depth == DEPTH_SELF_TEST && !subject_has_streams(p->t->subject);
    offer_everything(p, BASE_LAYER, ONE_ROW, IN_EVERY_PRECISION);
    offer_everything(p, BASE_LAYER, FEW_ROWS, IN_SOME_PRECISIONS);
    offer_everything(p, BASE_LAYER, ONE_TILE_AND_A_ROW,
                     thin ? IN_SOME_PRECISIONS : IN_EVERY_PRECISION);
    offer_everything(p, BASE_LAYER, SEVERAL_TILES, IN_SOME_PRECISIONS);
    plan_row_edges(p, BASE_LAYER);
    for (int32_t probe = 0; probe < MAX_PROBES && space_is_product(space); probe++) {
        if (space->bounded_probes & QC_BIT(probe)) {
            offer(p, BASE_LAYER, RMS_ROWS, probe, IN_SOME_PRECISIONS);
        }
    }
    offer_pair(p, BASE_LAYER, MANY_ROWS, IN_ONE_PRECISION);
    offer_scenario(p, BASE_LAYER, MANY_ROWS, space->every_term_probe, SCENARIO_NEW_X,
                   IN_ONE_PRECISION);
    offer_batch(p, plan_draft(p, BASE_LAYER, BATCH_ROWS, 0), IN_SOME_PRECISIONS);
}

static void plan_ragged_layer(planner *p) {
    plan_row_edges(p, ragged_layer);
    offer(p, ragged_layer, 2, p->space.bias_probe, IN_EVERY_PRECISION);
    offer_everything(p, ragged_layer, ONE_ROW, IN_SOME_PRECISIONS);
    if (p->space.has_m) {
        offer_everything(p, ragged_layer, ONE_TILE_AND_A_ROW, IN_SOME_PRECISIONS);
    }
}

static void plan_views(planner *p) {
    /* An even number of rows makes a batch of two. */
    static const int64_t rows[] = {ONE_ROW, 4, SEVERAL_TILES};
    for (size_t i = 0; i < (p->space.has_m ? LENGTH(rows) : 1); i++) {
        offer_views(p, plan_draft(p, BASE_LAYER, rows[i], 0));
    }
    offer_views(p, plan_draft(p, ragged_layer, 6, 0));
}

static void plan_edge_layer(planner *p, layer_shape layer) {
    static const int64_t rows[] = {1, 3, 17, 50, 130, 257};
    const case_space *space = &p->space;
    for (size_t i = 0; i < (space->has_m ? LENGTH(rows) : 1); i++) {
        offer_pair(p, layer, rows[i], space->has_m ? IN_SOME_PRECISIONS : IN_EVERY_PRECISION);
    }
    for (int32_t probe = 0; probe < MAX_PROBES; probe++) {
        if (!(space->sized_probes & QC_BIT(probe))) {
            continue;
        }
        offer(p, layer, ONE_ROW, probe, IN_SOME_PRECISIONS);
        if (space->has_m) {
            offer(p, layer, rng_bool(&p->random) ? 7 : 9, probe, IN_ONE_PRECISION);
            offer(p, layer, 50, probe, IN_SOME_PRECISIONS);
        }
    }
    /* Paths for many rows have tails of their own. */
    if (space->has_m && p->depth >= DEPTH_DEFAULT) {
        offer_pair(p, layer, rng_between(&p->random, 385, 600), IN_ONE_PRECISION);
        offer_pair(p, layer, rng_between(&p->random, 2049, 2300), IN_ONE_PRECISION);
    }
}

static void plan_long_layer(planner *p) {
    const case_space *space = &p->space;
    /* The reference answers for the other operations, and it is slow. */
    layer_shape layer = long_layer;
    layer.n = space_is_product(space) ? layer.n : 8;
    offer_with_bias(p, layer, ONE_ROW, space->bias_probe, IN_SOME_PRECISIONS);
    offer(p, layer, ONE_ROW, space->every_term_probe, IN_SOME_PRECISIONS);
    offer_scenario(p, layer, 9, space->realistic_probe, SCENARIO_REPEAT, IN_SOME_PRECISIONS);
    if (!space_is_product(space)) {
        return;
    }
    offer_with_bias(p, layer, ONE_TILE_AND_A_ROW, space->bias_probe, IN_SOME_PRECISIONS);
    offer(p, layer, 2, space->largest_sum_probe, IN_SOME_PRECISIONS);
    offer(p, layer, 16, space->precise_probe, IN_SOME_PRECISIONS);
    offer(p, layer, 129, space->every_term_probe, IN_ONE_PRECISION);
    offer_scenario(p, layer, ONE_ROW, space->realistic_probe, SCENARIO_REPEAT, IN_SOME_PRECISIONS);
    offer_scenario(p, layer, ONE_ROW, space->bias_probe, SCENARIO_AFTER_LARGE, IN_SOME_PRECISIONS);
    offer_scenario(p, layer, ONE_ROW, space->every_term_probe, SCENARIO_NEW_X, IN_ONE_PRECISION);
    offer_scenario(p, layer, 4, space->bias_probe, SCENARIO_STREAM, IN_SOME_PRECISIONS);
    offer_scenario(p, layer, 4, space->bias_probe, SCENARIO_GRAPH, IN_SOME_PRECISIONS);
    bool declared = p->t->contract.batch_invariant;
    if (declared || p->depth >= DEPTH_DEFAULT) {
        offer_batch(p, plan_draft(p, layer, declared ? BATCH_ROWS : 35, 0),
                    declared ? IN_SOME_PRECISIONS : IN_ONE_PRECISION);
    }
}

/* A probe may take turns by its M. The longer layers, one with a single group in each row, show how
 * far along K a sum runs. */
static void plan_enumerations(planner *p) {
    for (int32_t probe = 0; probe < MAX_PROBES; probe++) {
        if (!(p->space.enumerating_probes & QC_BIT(probe))) {
            continue;
        }
        for (int64_t turn = 0; turn < ENUMERATING_TURNS; turn++) {
            offer(p, BASE_LAYER, ENUMERATING_ROWS + turn, probe, IN_SOME_PRECISIONS);
        }
        offer(p, edge_layers[LENGTH(edge_layers) - 1], SEVERAL_TILES, probe, IN_ONE_PRECISION);
        offer(p, long_layer, ONE_TILE_AND_A_ROW, probe, IN_ONE_PRECISION);
    }
}

static void plan_soak(planner *p) {
    bool on_device = subject_has_streams(p->t->subject);
    layer_shape layer = on_device ? device_soak_layer : host_soak_layer;
    int64_t rows = space_is_product(&p->space) ? SOAK_ROWS : FEW_ROWS;
    offer_pair(p, layer, ONE_ROW, IN_SOME_PRECISIONS);
    offer_scenario(p, layer, rows, p->space.every_term_probe, SCENARIO_SOAK,
                   on_device ? IN_SOME_PRECISIONS : IN_ONE_PRECISION);
}

/* A complete kernel takes scales of any type: every probe meets each. */
static void plan_scale_dtypes(planner *p) {
    static const qc_dtype scale_dtypes[] = {QC_F16, QC_BF16, QC_F32};
    static const int64_t rows[] = {ONE_ROW, 17};
    for (size_t i = 0; i < LENGTH(scale_dtypes); i++) {
        for (size_t j = 0; j < (p->space.has_m ? LENGTH(rows) : 1); j++) {
            check_case draft = plan_draft(p, BASE_LAYER, rows[j], 0);
            draft.scale_dtype = scale_dtypes[i];
            offer_probes(p, draft, IN_SOME_PRECISIONS);
            offer_probes(p, draft, IN_ONE_PRECISION);
        }
    }
}

/* A complete kernel also has to refuse what the reference refuses. */
static void plan_refusals(planner *p) {
    for (int32_t probe = 0; probe < MAX_PROBES; probe++) {
        if (p->space.refusal_probes & QC_BIT(probe)) {
            offer(p, ragged_layer, FEW_ROWS, probe, IN_EVERY_PRECISION);
            offer(p, BASE_LAYER, 17, probe, IN_SOME_PRECISIONS);
        }
    }
}

void plan_small_layers(planner *p) {
    plan_base_layer(p);
    plan_ragged_layer(p);
    plan_views(p);
    for (size_t i = 0; i < LENGTH(edge_layers); i++) {
        plan_edge_layer(p, edge_layers[i]);
    }
    for (size_t i = 0; i < LENGTH(half_tile_layers) && p->depth >= DEPTH_DEFAULT; i++) {
        plan_edge_layer(p, half_tile_layers[i]);
    }
    for (size_t i = 0; i < LENGTH(thorough_layers) && p->depth == DEPTH_THOROUGH; i++) {
        plan_edge_layer(p, thorough_layers[i]);
    }
    for (size_t i = 0; i < LENGTH(scale_path_layers) && p->space.enumerating_probes; i++) {
        offer_pair(p, scale_path_layers[i], ONE_ROW, IN_SOME_PRECISIONS);
        offer_pair(p, scale_path_layers[i], SOAK_ROWS, IN_ONE_PRECISION);
    }
    plan_long_layer(p);
    plan_enumerations(p);
    plan_soak(p);
    if (p->space.takes_any_scale_dtype) {
        plan_scale_dtypes(p);
    }
    if (p->t->contract.complete) {
        plan_refusals(p);
    }
}
