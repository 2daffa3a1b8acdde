/* What the planner's files share. */
#ifndef VERIFY_PLAN_PLANNER_H
#define VERIFY_PLAN_PLANNER_H

#include "base/random.h"
#include "verify/plan/plan.h"

enum {
    WHOLE_ROW = -1, /* as a group size */
    MAX_PRECISIONS = 8 * 3
};

/* A format rounds n and k up to what it can hold. */
typedef struct layer_shape {
    int64_t n, k, group_size;
} layer_shape;

/* The layer of the first cases, which nearly every kernel takes. */
static const layer_shape BASE_LAYER = {128, 256, 128};

/* A width of the codes and a type of x. Either is 0 in an operation that has none. */
typedef struct precision {
    int32_t bits;
    qc_dtype dtype;
} precision;

typedef struct planner {
    const target *t;
    case_space space;
    plan_depth depth;
    precision precisions[MAX_PRECISIONS]; /* neighbours differ in type */
    int32_t precision_count;
    rng random; /* from the run's seed */
    case_list *list;
    qc_error *error;
    qc_status status; /* the first failure; after one, nothing more is added */
} planner;

/* How many of the kernel's precisions run a case. They take turns. */
typedef enum precision_share {
    IN_EVERY_PRECISION,
    IN_SOME_PRECISIONS, /* all, if there are few; else one of each type */
    IN_ONE_PRECISION
} precision_share;

planner planner_for(const target *t, case_list *list, qc_error *error);

/* Lists the precisions that the space has, and returns their number. */
int32_t list_precisions(const case_space *space, precision *precisions);

/* The first that has the most usual width; or the first. */
precision usual_precision(const precision *precisions, int32_t count);

/* The wanted size if the contract has it or lists none; else one of the contract's. */
int64_t group_size_for(const target *t, layer_shape layer);

/* A case with no precision or options yet, whose sizes the format has still to round. */
check_case plan_draft(const planner *p, layer_shape layer, int64_t m, int32_t probe);

/* Gives a draft its precision, and sizes that the format can hold. */
check_case plan_fit(const planner *p, check_case draft, precision chosen);

/* Adds the case as it is, unless the suite has no such case or the run no time for it. */
void plan_add(planner *p, check_case c);
/* Adds a draft with its own options and no others. */
void plan_exactly(planner *p, check_case draft, precision_share share);
/* Adds a draft with its own options, and others at random. */
void plan_offer(planner *p, check_case draft, precision_share share);

static inline bool space_has_probe(const case_space *space, int32_t probe) {
    return space->probes & QC_BIT(probe);
}

static inline bool space_is_product(const case_space *space) {
    return space->has_m && space->has_n;
}

/* The parts of a plan. */

/* Every probe, option, state check and view, on small layers of fixed shapes. */
void plan_small_layers(planner *p);
/* Real models' layers, and the checks of state that need a large one. */
void plan_large_layers(planner *p);
/* Every pair of classes of sizes, at sizes that the seed draws. */
void plan_covering_array(planner *p);
/* The probes and state checks on a shape that the caller named. */
void plan_named_shape(planner *p, qc_shape shape);

/* The checks that more than one part makes, each on the draft's sizes. */
void offer_probes(planner *p, check_case draft, precision_share share);
void offer_variants(planner *p, check_case draft, precision_share share);
void offer_scenarios(planner *p, check_case draft, precision_share share);
void offer_views(planner *p, check_case draft);
void offer_batch(planner *p, check_case draft, precision_share share);

#endif
