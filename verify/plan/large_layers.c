/* The layers of real models, and the checks of state that only a large call can fail. */
#include "base/status.h"
#include "verify/plan/planner.h"

static const layer_shape square_layer = {4096, 4096, 128};
static const layer_shape up_layer = {14336, 4096, 128};
static const layer_shape down_layer = {4096, 14336, 128};
/* Wider than a 16-bit index reaches, signed or not, and with a tail. */
static const layer_shape wide_layer = {65608, 128, 64};

typedef struct real_layer {
    layer_shape layer;
    /* The least M of a prompt. A GPU has time for more than a plain loop on a CPU does. */
    int64_t host_rows, device_rows;
} real_layer;

static const real_layer real_layers[] = {
    {{4096, 4096, 128}, 385, 2049}, /* Llama 3 8B: attention, */
    {{1024, 4096, 128}, 129, 1025}, /* its keys and values, */
    {{14336, 4096, 128}, 65, 513},  /* and its MLP, up */
    {{4096, 14336, 128}, 65, 513},  /* and down */
    {{4864, 896, 128}, 385, 2049},  /* Qwen2 0.5B's MLP */
    {{576, 1536, 64}, 2049, 4097},  /* SmolLM2 135M's */
    {{50257, 768, 128}, 17, 385},   /* GPT-2's vocabulary */
    {{128256, 128, 128}, 9, 129},   /* and the N of Llama 3's */
};

static const real_layer thorough_real_layers[] = {
    {{11008, 4096, 128}, 300, 2049}, {{4096, 11008, 64}, 300, 2049}, {{28672, 8192, 128}, 17, 1025},
    {{8192, 28672, 128}, 17, 1025},  {{151936, 896, 128}, 17, 300},
};

typedef struct sized_layer {
    int64_t m;
    layer_shape layer;
} sized_layer;

/* In turn N * K, M * K and M * N pass 2^31, and the third size is as small as it can be. */
static const sized_layer giants[] = {
    {1, {262400, 8192, 128}}, {262400, {8, 8192, 128}}, {16400, {131072, 8, 8}}};
/* The same for a device's tiled paths, and for a few slices of K that each hold M * N sums. */
static const sized_layer device_giants[] = {{130, {262400, 8192, 128}},
                                            {19200, {28672, 2048, 128}}};

/* An operation with no N has the layer's N as its number of rows. */
static check_case draft_of(const planner *p, layer_shape layer, int64_t m, int32_t probe) {
    return plan_draft(p, layer, p->space.has_n ? m : layer.n, probe);
}

/* With the options that real layers have, which lead to a kernel's fastest paths. */
static void add_usual(planner *p, check_case draft, precision_share share) {
    uint32_t given = draft.options;
    draft.options = p->t->suite->draw_options(p->t, given, &p->random);
    draft.options &= given | ~p->space.unusual_options;
    plan_exactly(p, draft, share);
}

static void add_in_scenario(planner *p, layer_shape layer, int64_t m, scenario what,
                            precision_share share) {
    check_case draft = draft_of(p, layer, m, p->space.every_term_probe);
    draft.scenario = what;
    add_usual(p, draft, share);
}

static void add_with_bias(planner *p, layer_shape layer, int64_t m) {
    check_case draft = draft_of(p, layer, m, p->space.bias_probe);
    draft.options |= p->space.bias_option;
    add_usual(p, draft, IN_ONE_PRECISION);
}

static void plan_real_layer(planner *p, const real_layer *real) {
    const case_space *space = &p->space;
    add_in_scenario(p, real->layer, 1, SCENARIO_PLAIN, IN_ONE_PRECISION);
    if (!space_is_product(space)) {
        return;
    }
    add_with_bias(p, real->layer, rng_between(&p->random, 2, 8));
    int64_t least = subject_has_streams(p->t->subject) ? real->device_rows : real->host_rows;
    int64_t prompt = rng_between(&p->random, least, least + least / 8);
    add_usual(p, draft_of(p, real->layer, prompt, space->precise_probe), IN_ONE_PRECISION);
}

/* A kernel may keep answers only for calls that take it long. */
static void plan_new_x(planner *p) {
    add_in_scenario(p, square_layer, 1, SCENARIO_NEW_X, IN_ONE_PRECISION);
    if (space_is_product(&p->space)) {
        add_in_scenario(p, square_layer, rng_between(&p->random, 17, 24), SCENARIO_NEW_X,
                        IN_ONE_PRECISION);
        add_in_scenario(p, wide_layer, 9, SCENARIO_NEW_X, IN_ONE_PRECISION);
        add_in_scenario(p, (layer_shape){1280, 1024, 128}, 400, SCENARIO_NEW_X, IN_ONE_PRECISION);
    }
}

/* A race shows only when the device is full. A kernel that is wrong in one call of twenty survives
 * the calls of one such case with a probability of 1e-9. Each of the paths that these sizes select
 * also has launches of its own, which may miss the stream or the capture. */
static void plan_full_device(planner *p) {
    const sized_layer calls[] = {
        {1, square_layer},    {16, square_layer},   {64, square_layer}, {300, square_layer},
        {1024, square_layer}, {2100, square_layer}, {1, up_layer},      {8, up_layer},
        {48, up_layer},       {160, up_layer},      {4, down_layer},    {32, down_layer},
        {512, down_layer},
    };
    const int64_t cheap_rows = 64;
    for (size_t i = 0; i < (space_is_product(&p->space) ? LENGTH(calls) : 1); i++) {
        bool cheap = space_is_product(&p->space) && calls[i].m <= cheap_rows;
        add_in_scenario(p, calls[i].layer, calls[i].m, SCENARIO_SOAK,
                        cheap ? IN_SOME_PRECISIONS : IN_ONE_PRECISION);
        add_in_scenario(p, calls[i].layer, calls[i].m, SCENARIO_STREAM, IN_ONE_PRECISION);
        add_in_scenario(p, calls[i].layer, calls[i].m, SCENARIO_GRAPH, IN_ONE_PRECISION);
    }
}

/* Kernels choose how to split a sum by all three sizes. */
static void plan_batch_invariance(planner *p) {
    const sized_layer batches[] = {{301, square_layer},
                                   {35, down_layer},
                                   {35, wide_layer},
                                   {301, {32, 4096, 128}},
                                   {2101, {1280, 1024, 128}}};
    for (size_t i = 0; i < LENGTH(batches); i++) {
        offer_batch(p, plan_draft(p, batches[i].layer, batches[i].m, 0), IN_ONE_PRECISION);
    }
}

static void plan_giants(planner *p) {
    const case_space *space = &p->space;
    for (size_t i = 0; i < (space_is_product(space) ? LENGTH(giants) : 1); i++) {
        add_with_bias(p, giants[i].layer, giants[i].m);
    }
    bool on_device = subject_has_streams(p->t->subject);
    for (size_t i = 0; i < LENGTH(device_giants) && on_device && space_is_product(space); i++) {
        add_with_bias(p, device_giants[i].layer, device_giants[i].m);
    }
}

void plan_large_layers(planner *p) {
    add_with_bias(p, wide_layer, 1);
    add_in_scenario(p, wide_layer, 10, SCENARIO_PLAIN, IN_ONE_PRECISION);
    add_with_bias(p, square_layer, 1);
    if (p->depth < DEPTH_DEFAULT) {
        add_in_scenario(p, square_layer, 17, SCENARIO_PLAIN, IN_ONE_PRECISION);
        return;
    }
    for (size_t i = 0; i < LENGTH(real_layers); i++) {
        plan_real_layer(p, &real_layers[i]);
    }
    plan_new_x(p);
    if (subject_has_streams(p->t->subject)) {
        plan_full_device(p);
    }
    if (p->t->contract.batch_invariant && p->space.has_m) {
        plan_batch_invariance(p);
    }
    if (p->depth == DEPTH_THOROUGH) {
        for (size_t i = 0; i < LENGTH(thorough_real_layers); i++) {
            plan_real_layer(p, &thorough_real_layers[i]);
        }
        plan_giants(p);
    }
}
