/* Some kernels compile for 20 s on each new (N, K, group size), so a default run has 13. */
#include "verify/grouped/shapes.h"

#include "base/status.h"
#include "verify/attempt.h"

/* One, and each side of the usual tiles and dispatch thresholds. */
static const int64_t row_edges[] = {1,  2,  3,   4,   5,   6,   7,   8,   9,  12,
                                    15, 16, 17,  24,  31,  32,  33,  48,  50, 63,
                                    64, 65, 127, 128, 129, 255, 256, 257, 513};
static const int64_t thorough_row_edges[] = {10, 11,  13,  14,  23,  25,  47,   49,   95,   96,
                                             97, 191, 192, 193, 511, 512, 1023, 1024, 1025, 2049};
/* One for each path that a kernel is likely to have. */
static const int64_t row_classes[] = {1, 5, 33, 130};

/* Groups that end inside a word: in GPTQ the last is short, and DASH-Q's run across rows. */
static const layer_shape ragged_layer = {40, 201, 20};
/* The races that have been seen need several tiles of K; on a CPU those cost too much. */
static const layer_shape device_soak_layer = {256, 512, 64};
static const layer_shape host_soak_layer = {160, 64, 64};

static const layer_shape edge_layers[] = {
    {1, 8, 8},       /* the least */
    {23, 96, 128},   /* a group longer than the row */
    {67, 1040, 16},  /* a tail in both */
    {135, 384, 32},  /* K is half a tile of 256 over */
    {264, 576, 128}, /* a real K that 128 does not divide */
    {95, 768, 256},  /* one short of a tile */
    {256, 1024, -1},
};

static const layer_shape long_layer = {256, 11008, 128};
static const layer_shape square_layer = {4096, 4096, 128};
static const layer_shape vocabulary_layer = {128256, 128, 128};

static const layer_shape thorough_layers[] = {
    {7, 24, 8},      {15, 56, 8},      {17, 72, 24},    {31, 120, 40},   {33, 136, 8},
    {63, 248, 8},    {65, 264, 24},    {127, 504, 56},  {129, 520, 104}, {255, 1016, 8},
    {257, 1032, 24}, {511, 2048, 512}, {513, 2080, 32}, {64, 64, 32},    {192, 192, 64},
    {320, 640, 128}, {576, 1536, 64},  {1024, 128, -1}, {32, 4224, 128}, {64, 28672, -1},
};
static const layer_shape thorough_real_layers[] = {
    {11008, 4096, 128}, {4096, 14336, 64}, {50257, 768, 128}, {151936, 896, 128}};

/* In turn N * K, M * K and M * N pass 2^31, and the third size is as small as it can be. */
static const struct {
    int64_t m;
    layer_shape layer;
} giants[] = {{1, {262400, 8192, 128}}, {262400, {8, 8192, 128}}, {16400, {131072, 8, 8}}};
/* The same for a device's tiled paths, and for a few slices of K that each hold M * N sums. */
static const struct {
    int64_t m;
    layer_shape layer;
} device_giants[] = {{130, {262400, 8192, 128}}, {19200, {28672, 2048, 128}}};

static void offer(planner *p, check_case c, int64_t m, grouped_probe probe, share who) {
    c.m = m;
    c.probe = (int32_t)probe;
    plan_offer(p, c, who);
}

/* With the option on, if the kernel takes it. */
static check_case with_option(const planner *p, check_case c, grouped_option option) {
    c.options |= p->options & QC_BIT(option);
    return c;
}

/* Between them, these two show any wrong index, term or bias. */
static void offer_pair(planner *p, check_case c, int64_t m, share who) {
    offer(p, c, m, plan_every_term(p), who);
    offer(p, with_option(p, c, OPTION_BIAS), m, PROBE_SPARSE_X, who);
}

static void offer_probes(planner *p, check_case c, int64_t m, share who) {
    for (int probe = 0; probe < PROBE_COUNT; probe++) {
        check_case with = probe == PROBE_BITS_BIAS   ? with_option(p, c, OPTION_BIAS)
                          : probe == PROBE_BITS_ZERO ? with_option(p, c, OPTION_ASYMMETRIC)
                                                     : c;
        offer(p, with, m, (grouped_probe)probe, who);
    }
}

static void offer_options(planner *p, check_case c, int64_t m) {
    for (int option = 0; option < OPTION_COUNT; option++) {
        if (p->options & QC_BIT(option)) {
            check_case with = c;
            with.options |= QC_BIT(option) | (p->options & QC_BIT(OPTION_ASYMMETRIC));
            offer(p, with, m, PROBE_SPARSE_W, SHARE_SOME);
        }
    }
}

static void offer_scenarios(planner *p, check_case c, int64_t m, share who) {
    static const scenario scenarios[] = {SCENARIO_NEW_WEIGHTS, SCENARIO_AFTER_LARGE,
                                         SCENARIO_STREAM, SCENARIO_GRAPH};
    check_case with = c;
    for (size_t i = 0; i < LENGTH(scenarios); i++) {
        with.scenario = scenarios[i];
        offer(p, with, m, PROBE_SPARSE_X, who);
    }
    /* Only untidy values show an order of summing that changes from call to call. */
    with.scenario = SCENARIO_REPEAT;
    offer(p, with, m, PROBE_REALISTIC, who);
    c.strided = true;
    if (m > 1 && (p->t->contract.strided || p->t->options->try_strided)) {
        offer(p, c, m, PROBE_SPARSE_X, who);
    }
}

static void plan_primary(planner *p) {
    for (size_t i = 0; i < LENGTH(row_classes); i++) {
        int64_t m = row_classes[i];
        offer_probes(p, p->primary, m,
                     m == 1 || (m == 33 && !plan_is_thin(p)) ? SHARE_ALL : SHARE_SOME);
        offer_options(p, p->primary, m);
        offer_scenarios(p, p->primary, m, SHARE_SOME);
    }
}

static void plan_row_edges(planner *p, check_case c) {
    for (size_t i = 0; i < LENGTH(row_edges); i++) {
        offer_pair(p, c, row_edges[i], SHARE_SOME);
    }
    for (size_t i = 0; p->t->options->thorough && i < LENGTH(thorough_row_edges); i++) {
        offer_pair(p, c, thorough_row_edges[i], SHARE_SOME);
    }
}

static void plan_edge_layer(planner *p, layer_shape layer) {
    static const int64_t rows[] = {1, 3, 17, 50, 130};
    check_case c = p->primary;
    if (!plan_layer(p, layer, &c)) {
        return;
    }
    for (size_t i = 0; i < LENGTH(rows); i++) {
        offer_pair(p, c, rows[i], SHARE_SOME);
    }
    static const grouped_probe others[] = {PROBE_SPARSE_W, PROBE_DENSE_TOP, PROBE_DENSE_WIDE,
                                           PROBE_REALISTIC};
    for (size_t i = 0; i < LENGTH(others); i++) {
        offer(p, c, 1, others[i], SHARE_SOME);
        offer(p, c, i % 2 ? 9 : 33, others[i], SHARE_SOME);
    }
    if (layer.n > 128) {
        offer(p, c, 257, plan_every_term(p), SHARE_SOME);
    }
    offer(p, c, 7, PROBE_ISOLATION, SHARE_SOME);
    offer(p, c, 50, PROBE_ISOLATION, SHARE_SOME);
}

static void plan_ragged(planner *p) {
    check_case c = p->primary;
    if (!plan_layer(p, ragged_layer, &c)) {
        return;
    }
    plan_row_edges(p, c);
    offer(p, c, 2, PROBE_SPARSE_W, SHARE_ALL);
    for (size_t i = 0; i < LENGTH(row_classes); i += 2) {
        offer_probes(p, c, row_classes[i], SHARE_SOME);
        offer_options(p, c, row_classes[i]);
        offer_scenarios(p, c, row_classes[i], SHARE_SOME);
    }
}

static void plan_soak(planner *p) {
    check_case c = p->primary;
    if (plan_layer(p, subject_has_streams(p->t->subject) ? device_soak_layer : host_soak_layer,
                   &c)) {
        offer_pair(p, c, 1, SHARE_SOME);
        offer_pair(p, c, 1025, SHARE_ONE);
        c.scenario = SCENARIO_SOAK;
        offer(p, c, 256, plan_every_term(p),
              subject_has_streams(p->t->subject) ? SHARE_SOME : SHARE_ONE);
    }
}

/* A long K is where kernels split the sum, and so where they keep state and use atomics. */
static void plan_long(planner *p) {
    check_case c = p->primary;
    if (!plan_layer(p, long_layer, &c)) {
        return;
    }
    offer(p, with_option(p, c, OPTION_BIAS), 1, PROBE_SPARSE_W, SHARE_SOME);
    offer(p, with_option(p, c, OPTION_BIAS), 33, PROBE_SPARSE_W, SHARE_SOME);
    offer(p, c, 1, PROBE_DENSE, SHARE_SOME);
    offer(p, c, 129, plan_every_term(p), SHARE_ONE);
    offer(p, c, 2, PROBE_DENSE_TOP, SHARE_SOME);
    offer(p, c, 16, PROBE_DENSE, SHARE_SOME);
    c.scenario = SCENARIO_REPEAT;
    offer(p, c, 1, PROBE_REALISTIC, SHARE_SOME);
    offer(p, c, 9, PROBE_REALISTIC, SHARE_SOME);
    c.scenario = SCENARIO_AFTER_LARGE;
    offer(p, c, 1, PROBE_SPARSE_W, SHARE_SOME);
    c.scenario = SCENARIO_STREAM;
    offer(p, c, 4, PROBE_SPARSE_W, SHARE_SOME);
    c.scenario = SCENARIO_GRAPH;
    offer(p, c, 4, PROBE_SPARSE_W, SHARE_SOME);
}

/* A device has time for the paths that only many rows reach. */
static void plan_real_layer(planner *p, layer_shape layer, int64_t rows) {
    check_case c = p->primary;
    if (plan_layer(p, layer, &c)) {
        offer(p, with_option(p, c, OPTION_BIAS), 1, PROBE_SPARSE_W, SHARE_ONE);
        offer(p, c, rows, plan_every_term(p), SHARE_ONE);
        if (subject_has_streams(p->t->subject) || p->t->options->thorough) {
            offer(p, c, 300, plan_every_term(p), SHARE_ONE);
        }
    }
}

static void plan_giant(planner *p, int64_t m, layer_shape layer) {
    check_case c = p->primary;
    if (plan_layer(p, layer, &c)) {
        offer(p, c, m, PROBE_SPARSE_W, SHARE_ONE);
    }
}

static void plan_thorough(planner *p) {
    for (size_t i = 0; i < LENGTH(thorough_layers); i++) {
        plan_edge_layer(p, thorough_layers[i]);
    }
    for (size_t i = 0; i < LENGTH(thorough_real_layers); i++) {
        plan_real_layer(p, thorough_real_layers[i], 17);
    }
    for (size_t i = 0; i < LENGTH(giants); i++) {
        plan_giant(p, giants[i].m, giants[i].layer);
    }
    for (size_t i = 0; subject_has_streams(p->t->subject) && i < LENGTH(device_giants); i++) {
        plan_giant(p, device_giants[i].m, device_giants[i].layer);
    }
}

void plan_built_in(planner *p) {
    plan_primary(p);
    plan_row_edges(p, p->primary);
    plan_ragged(p);
    for (size_t i = 0; i < LENGTH(edge_layers); i++) {
        plan_edge_layer(p, edge_layers[i]);
    }
    plan_long(p);
    plan_real_layer(p, square_layer, 17);
    plan_real_layer(p, vocabulary_layer, 9);
    plan_soak(p);
    if (p->t->options->thorough) {
        plan_thorough(p);
    }
}

void plan_given(planner *p, check_case c) {
    const qc_verify_options *options = p->t->options;
    double weights = (double)c.n * (double)c.k;
    double terms = weights * (double)c.m;
    bool large = weights > 0x1p24 || terms > 0x1p30;
    offer(p, c, c.m, plan_every_term(p), large ? SHARE_SOME : SHARE_ALL);
    if (options->brief) {
        if (!large) {
            offer(p, c, c.m, PROBE_SPARSE_X, SHARE_SOME);
            offer(p, c, c.m, PROBE_REALISTIC, SHARE_SOME);
        }
        case_list_note(p->list, "most probes, and the state checks: this is a brief run");
        return;
    }
    share who = large ? SHARE_ONE : SHARE_SOME;
    offer_probes(p, c, c.m, who);
    offer_scenarios(p, c, c.m, who);
    if (!large) {
        offer_options(p, c, c.m);
    }
    if (terms <= 0x1p27 || subject_has_streams(p->t->subject)) {
        c.scenario = SCENARIO_SOAK;
        offer(p, c, c.m, plan_every_term(p), SHARE_ONE);
    }
}
