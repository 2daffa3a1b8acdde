/* The checks that are made on a shape, whichever part of the plan chose it. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/attempt.h"
#include "verify/plan/planner.h"

void offer_probes(planner *p, check_case draft, precision_share share) {
    for (draft.probe = 0; draft.probe < MAX_PROBES; draft.probe++) {
        if (space_has_probe(&p->space, draft.probe)) {
            plan_offer(p, draft, share);
        }
    }
}

void offer_variants(planner *p, check_case draft, precision_share share) {
    const case_space *space = &p->space;
    for (int32_t i = 0; i < space->variant_count; i++) {
        draft.options = space->variants[i];
        for (draft.probe = 0; draft.probe < MAX_PROBES; draft.probe++) {
            /* An option of a product changes which terms meet, and one probe shows that. */
            bool shows_options = !space_is_product(space) || draft.probe == space->bias_probe;
            if (space_has_probe(space, draft.probe) && shows_options) {
                plan_exactly(p, draft, share);
            }
        }
    }
}

void offer_scenarios(planner *p, check_case draft, precision_share share) {
    const case_space *space = &p->space;
    const struct {
        scenario scenario;
        int32_t probe;
    } checks[] = {
        {SCENARIO_NEW_WEIGHTS, space->plain_probe},
        {SCENARIO_AFTER_LARGE, space->plain_probe},
        {SCENARIO_STREAM, space->plain_probe},
        {SCENARIO_GRAPH, space->plain_probe},
        /* A change to one element of x has to reach the output. */
        {SCENARIO_NEW_X, space->every_term_probe},
        /* Only untidy values show an order of summing that changes from call to call. */
        {SCENARIO_REPEAT, space->realistic_probe},
    };
    for (size_t i = 0; i < LENGTH(checks); i++) {
        check_case c = draft;
        c.scenario = checks[i].scenario;
        c.probe = checks[i].probe;
        plan_offer(p, c, share);
    }
    draft.strided = true;
    draft.probe = space->plain_probe;
    if (space->has_strided_x && draft.m > 1 &&
        (p->t->contract.strided || p->t->options->try_strided)) {
        plan_offer(p, draft, share);
    }
}

void offer_batch(planner *p, check_case draft, precision_share share) {
    draft.scenario = SCENARIO_BATCH;
    draft.probe = p->space.realistic_probe;
    if (draft.m > 1) {
        plan_offer(p, draft, share);
    }
}

static void offer_views_of(planner *p, check_case c, const char *name, int32_t rank) {
    snprintf(c.viewed, sizeof c.viewed, "%s", name);
    for (c.view = VIEW_PADDED; c.view < VIEW_COUNT; c.view++) {
        if (rank > 1 || c.view == VIEW_STEPPED) {
            plan_add(p, c);
        }
    }
}

static void offer_views_of_each(planner *p, check_case c, const qc_argument *tensors, int count) {
    for (int i = 0; i < count && tensors[i].name; i++) {
        if (tensor_present(&tensors[i].tensor)) {
            offer_views_of(p, c, tensors[i].name, tensors[i].tensor.rank);
        }
    }
}

/* A kernel may refuse a view of one tensor and mistake that of another, so each tensor is also
 * the only view in a case. */
static void offer_views_in(planner *p, check_case c) {
    qc_call call;
    if (case_plan(p->t, &c, &call, NULL) != QC_OK) {
        return;
    }
    offer_views_of(p, c, "", QC_MAX_RANK);
    offer_views_of_each(p, c, call.inputs, QC_MAX_INPUTS);
    offer_views_of_each(p, c, call.outputs, QC_MAX_OUTPUTS);
    if (p->t->contract.unpacked_codes && space_is_product(&p->space)) {
        offer_views_of(p, c, "q", 2);
        offer_views_of(p, c, "zeros", 2);
    }
}

void offer_views(planner *p, check_case draft) {
    const case_space *space = &p->space;
    if (!p->t->contract.views) {
        return;
    }
    precision chosen = p->precisions[rng_below(&p->random, p->precision_count)];
    draft.probe = space->bias_probe;
    draft.options |= space->tensor_options;
    offer_views_in(p, plan_fit(p, draft, chosen));
    if (space->batched_option) {
        draft.options |= space->batched_option;
        check_case batched = plan_fit(p, draft, chosen);
        plan_add(p, batched);
        offer_views_of(p, batched, "x", QC_MAX_RANK);
        offer_views_of(p, batched, "y", QC_MAX_RANK);
    }
}
