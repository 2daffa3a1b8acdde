/* The cases on a shape that the caller named. Its sizes stay as they are. */
#include "base/status.h"
#include "verify/attempt.h"
#include "verify/block_rows.h"
#include "verify/plan/planner.h"

static const int64_t usual_group_sizes[] = {128, 64, 32, WHOLE_ROW, 256, 16, 8, 0};

/* Past these, each probe runs in one precision, and the options get no cases of their own. */
static const double LARGE_WEIGHTS = 0x1p24;
static const double LARGE_TERMS = 0x1p30;
/* A CPU has no time for hundreds of calls past this. */
static const double SOAK_TERMS = 0x1p27;
/* Nor for comparing hundreds of outputs past this. A codec writes as many elements as it reads. */
static const double SOAK_ELEMENTS = 0x1p22;

static bool holds_exactly(const planner *p, const check_case *draft, const check_case *fitted) {
    qc_call call;
    return fitted->n == draft->n && fitted->k == draft->k &&
           case_plan(p->t, fitted, &call, NULL) == QC_OK;
}

/* Some kernels decline only when called, so the case is run; it would be anyway. */
static bool is_taken(const planner *p, check_case c) {
    bool only_asks = p->t->options->brief || p->t->contract.complete;
    return takes_at_some_height(p->t, &c, only_asks ? case_is_taken : case_scout);
}

/* Gives the draft the first group size that the kernel takes. In a product, those that
 * divide K come before the others. If there is none, it adds one case that says why, and returns
 * false. */
static bool choose_group_size(planner *p, check_case *draft, precision chosen) {
    int64_t sizes[QC_MAX_GROUP_SIZES + 1] = {0};
    const int64_t *declared = p->t->contract.group_sizes;
    memcpy(sizes, declared[0] ? declared : usual_group_sizes, QC_MAX_GROUP_SIZES * sizeof *sizes);
    check_case refused = plan_fit(p, *draft, chosen);
    bool held = holds_exactly(p, draft, &refused);
    for (int first_round = true; first_round >= false; first_round--) {
        for (const int64_t *size = sizes; *size; size++) {
            draft->group_size = *size;
            check_case c = plan_fit(p, *draft, chosen);
            bool comes_first =
                *size == WHOLE_ROW || draft->k % *size == 0 || !space_is_product(&p->space);
            if (comes_first != first_round || !holds_exactly(p, draft, &c)) {
                continue;
            }
            if (is_taken(p, c)) {
                return true;
            }
            refused = held ? refused : c;
            held = true;
        }
    }
    refused.n = draft->n;
    refused.k = draft->k;
    if (p->status == QC_OK) {
        p->status = case_list_add(p->list, &refused, p->error);
    }
    return false;
}

static void plan_checks(planner *p, check_case draft, precision_share share) {
    const case_space *space = &p->space;
    offer_probes(p, draft, share);
    offer_scenarios(p, draft, share);
    double terms = fmax((double)draft.m, 1) * fmax((double)draft.n, 1) * (double)draft.k;
    if (share != IN_ONE_PRECISION) {
        offer_variants(p, draft, share);
        offer_views(p, draft);
    }
    if (terms <= SOAK_TERMS || p->t->contract.batch_invariant) {
        offer_batch(p, draft, share);
    }
    if (terms <= (space_is_product(space) ? SOAK_TERMS : SOAK_ELEMENTS) ||
        subject_has_streams(p->t->subject)) {
        draft.scenario = SCENARIO_SOAK;
        draft.probe = space->every_term_probe;
        plan_offer(p, draft, IN_ONE_PRECISION);
    }
}

/* For the precisions of `p`, all of which take the draft. */
static void plan_taken_shape(planner *p, check_case draft) {
    double weights = fmax((double)draft.n, 1) * (double)draft.k;
    bool large = weights > LARGE_WEIGHTS || weights * (double)draft.m > LARGE_TERMS;
    draft.probe = p->space.every_term_probe;
    plan_exactly(p, draft, large ? IN_SOME_PRECISIONS : IN_EVERY_PRECISION);
    if (!p->t->options->brief) {
        plan_checks(p, draft, large ? IN_ONE_PRECISION : IN_SOME_PRECISIONS);
        return;
    }
    case_list_note(p->list, "most probes, and the state checks: this is a brief run");
    if (p->t->contract.batch_invariant) {
        offer_batch(p, draft, IN_ONE_PRECISION);
    }
    if (!large) {
        draft.probe = p->space.plain_probe;
        plan_offer(p, draft, IN_SOME_PRECISIONS);
        draft.probe = p->space.realistic_probe;
        plan_offer(p, draft, IN_SOME_PRECISIONS);
    }
}

void plan_named_shape(planner *p, qc_shape shape) {
    layer_shape layer = {shape.n, shape.k, usual_group_sizes[0]};
    const check_case wanted = plan_draft(p, layer, shape.m, p->space.plain_probe);
    /* Precisions may need different group sizes; 0 stands for none. */
    int64_t group_sizes[MAX_PRECISIONS];
    for (int32_t i = 0; i < p->precision_count; i++) {
        check_case draft = wanted;
        group_sizes[i] = choose_group_size(p, &draft, p->precisions[i]) ? draft.group_size : 0;
    }
    for (int32_t first = 0; first < p->precision_count; first++) {
        check_case draft = wanted;
        draft.group_size = group_sizes[first];
        planner alike = *p;
        alike.precision_count = 0;
        for (int32_t i = first; i < p->precision_count && draft.group_size; i++) {
            if (group_sizes[i] == draft.group_size) {
                alike.precisions[alike.precision_count++] = p->precisions[i];
                group_sizes[i] = 0;
            }
        }
        if (alike.precision_count > 0) {
            plan_taken_shape(&alike, draft);
            p->status = alike.status;
        }
    }
}
