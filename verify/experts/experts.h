/* The suites of `gemm_experts`. Each is the suite of a format's ordinary product with a routing
 * added: that suite draws every layer and row of x, and gives every answer. */
#ifndef VERIFY_EXPERTS_EXPERTS_H
#define VERIFY_EXPERTS_EXPERTS_H

#include "verify/experts/routing.h"
#include "verify/probes/probes.h"
#include "verify/suite.h"

enum {
    /* More would leave each too few of the 8 bits of bf16. */
    MOST_SLOTS = 32
};

/* These options follow the product's own. */
typedef enum routing_option {
    /* How the rows are shared out. A case has at most one of these, and with none they are even. */
    ROWS_TO_ONE_EXPERT,
    ROWS_EMPTY_FIRST,
    ROWS_EMPTY_LAST,
    ROWS_EMPTY_RUN,
    ROWS_TILE_EDGES,
    ROWS_SKEWED,
    ROWS_ONE_IN_ALL,
    ROWS_EVEN,
    OPTION_ONE_SLOT = ROWS_EVEN, /* only one slot of each row has a weight */
    OPTION_UNROUTED,
    /* For a complete kernel that takes every routing. */
    OPTION_MASKED,
    OPTION_TOP_K,
    OPTION_ALIGNED,
    ROUTING_OPTION_COUNT
} routing_option;

/* Enumeration ends with NULL. */
const check_suite *experts_suite_at(size_t index);

/* Of a run of the checker or of bench. `op` may be NULL, and each number 0. */
qc_status validate_expert_options(const char *op, int32_t expert_count, int32_t top_k,
                                  qc_error *error);

/* The QC_BIT of the option in the target's cases, and those of all the options above. */
uint32_t routing_option_bit(const target *t, routing_option option);
uint32_t routing_option_bits(const target *t);

static inline bool has_routing_option(const target *t, const check_case *c, routing_option option) {
    return c->options & routing_option_bit(t, option);
}

routing_option row_sharing_of(const target *t, const check_case *c);
check_case with_row_sharing(const target *t, check_case c, routing_option sharing);

/* The target and the case of the ordinary product on one expert's layer. */
target one_expert_target(const target *t);
check_case one_expert_case(const target *t, const check_case *c, int64_t rows);

/* The rest is shared by the files of this folder. */

/* Whether the probe's outputs stay exact when they are halved. */
static inline bool probe_can_be_halved(int32_t probe) {
    return probe == PROBE_SPARSE_X || probe == PROBE_SPARSE_W || probe == PROBE_DENSE;
}

/* Whether several slots of a row have a weight. Other exact probes need the whole budget. */
static inline bool slots_are_summed(const target *t, const check_case *c) {
    return c->slots > 1 && !has_routing_option(t, c, OPTION_ONE_SLOT) &&
           (c->probe == PROBE_SPARSE_W || probe_is_realistic(c->probe));
}

/* Whether a row of x meets several experts, or all the rows share a scale. The experts' layers
 * then cannot be drawn apart. */
bool experts_share_x(const target *t, const check_case *c);

/* Writes the call's counts, or its ids and routing weights. */
qc_status draw_routing(const target *t, const check_case *c, const qc_call *call, qc_error *error);

qc_status experts_fill(const target *t, const check_case *c, problem *p, qc_error *error);

#endif
