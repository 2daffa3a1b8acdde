/* The planner: which cases a kernel gets. One serves every operation. */
#ifndef VERIFY_PLAN_PLAN_H
#define VERIFY_PLAN_PLAN_H

#include "verify/suite.h"

typedef enum plan_depth {
    DEPTH_SELF_TEST, /* of our own backends, with no operation named */
    DEPTH_QUICK,
    DEPTH_DEFAULT,
    DEPTH_THOROUGH
} plan_depth;

static inline bool checks_our_own(const qc_verify_options *options) {
    return !options->backend && !options->plugin && !options->worker_command;
}

plan_depth plan_depth_of(const qc_verify_options *options);

/* Lists the cases for the target's options and contract, cheapest first: those on its checkpoint
 * layer, if it has one. Beside a case that `supports` declines stands the nearest that it takes. */
qc_status plan_cases(const target *t, case_list *list, qc_error *error);

/* Whether the run's part has that one of the options' shapes, or of a checkpoint's layers. */
bool named_shape_is_in_part(const qc_verify_options *options, size_t index);
bool checkpoint_layer_is_in_part(const qc_verify_options *options, size_t index);

/* Roughly what the checker spends on a case, in elements of its tensors. */
double case_cost(const check_case *c);

/* A placement that depends on the case alone, so that a part of a run has the run's cases. */
placement case_placement(const target *t, const check_case *c);

#endif
