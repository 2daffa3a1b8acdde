/* From drafts to cases: their precisions, their options, and sizes that the format can hold. */
#include "verify/plan/planner.h"

#include "base/sizes.h"
#include "base/status.h"
#include "verify/attempt.h"

static const qc_dtype DTYPES[] = {QC_F16, QC_BF16, QC_F32};

enum {
    FEW_PRECISIONS = 4,
    USUAL_WIDTH = 4,
    USUAL_TILE = 64,
    LARGE_TILE = 256
};

/* The scalar reference takes some 4 ns for a term of a product, and 30 for any other element. */
static const double SLOW_TERMS = 0x1p18;
static const double SLOW_ELEMENTS = 0x1p15;
static const double SLOW_THOROUGH_FACTOR = 0x1p6;
static const double SLOW_NAMED_TERMS = 0x1p28;
static const double SMALL_COST = 0x1p17;
/* A bound takes several numbers for each output. */
static const double MOST_BOUNDED_OUTPUTS = 0x1p23;
static const double MOST_READ_BACK_OUTPUTS = 0x1p22;

int32_t list_precisions(const case_space *space, precision *precisions) {
    int32_t count = 0;
    for (int32_t bits = 0; bits <= 8; bits++) {
        if (!(space->widths & QC_BIT(bits))) {
            continue;
        }
        if (space->dtypes & QC_BIT(QC_NONE)) {
            precisions[count++] = (precision){bits, QC_NONE};
        }
        for (size_t i = 0; i < LENGTH(DTYPES); i++) {
            if (space->dtypes & QC_BIT(DTYPES[i])) {
                precisions[count++] = (precision){bits, DTYPES[i]};
            }
        }
    }
    return count;
}

precision usual_precision(const precision *precisions, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (precisions[i].bits == USUAL_WIDTH) {
            return precisions[i];
        }
    }
    return precisions[0];
}

int64_t group_size_for(const target *t, layer_shape layer) {
    const int64_t *declared = t->contract.group_sizes;
    int64_t count = 0;
    for (; count < QC_MAX_GROUP_SIZES && declared[count]; count++) {
        if (declared[count] == layer.group_size) {
            return layer.group_size;
        }
    }
    /* A layer always gets the same one, so that a kernel compiles for it once. */
    rng random = rng_seeded((uint64_t)layer.n, (uint64_t)layer.k);
    return count ? declared[rng_below(&random, count)] : layer.group_size;
}

check_case plan_draft(const planner *p, layer_shape layer, int64_t m, int32_t probe) {
    const case_space *space = &p->space;
    return (check_case){.probe = probe,
                        .options = space->required_options,
                        .m = space->has_m ? m : 0,
                        .n = space->has_n ? layer.n : 0,
                        .k = space->has_m || space->has_n ? layer.k : layer.n * layer.k,
                        .group_size = group_size_for(p->t, layer),
                        .seed = p->t->options->seed};
}

/* Rounding up to what a format can hold must not turn a size with a tail into whole tiles. */
static int64_t past_whole_tiles(int64_t wanted, int64_t fitted) {
    return wanted % USUAL_TILE != 0 && fitted % (2 * USUAL_TILE) == 0 ? fitted + 1 : wanted;
}

check_case plan_fit(const planner *p, check_case draft, precision chosen) {
    draft.bits = chosen.bits;
    draft.dtype = chosen.dtype;
    check_case fitted = draft;
    p->t->suite->fit(p->t, &fitted);
    if (p->t->options->shape_count > 0) {
        return fitted;
    }
    int64_t wanted_k = draft.k;
    draft.n = past_whole_tiles(draft.n, fitted.n);
    /* Where K holds whole groups, one more group is no nearer to what was wanted. */
    bool whole_groups = draft.group_size > USUAL_TILE && fitted.k % draft.group_size == 0;
    draft.k = whole_groups ? draft.k : past_whole_tiles(draft.k, fitted.k);
    p->t->suite->fit(p->t, &draft);
    /* Where the format's K has no tail at all, one more block serves only a small case that was
     * meant to have several. */
    bool has_no_tail = draft.k == fitted.k + LARGE_TILE && fitted.k % LARGE_TILE == 0;
    bool is_worthwhile = wanted_k > LARGE_TILE / 2 && case_cost(&fitted) <= SMALL_COST;
    return has_no_tail && !is_worthwhile && draft.n == fitted.n ? fitted : draft;
}

static bool is_too_slow(const planner *p, const check_case *c) {
    double terms = (double)max_i64(c->m, 1) * (double)max_i64(c->n, 1) * (double)c->k;
    double limit = space_is_product(&p->space) ? SLOW_TERMS : SLOW_ELEMENTS;
    if (p->t->options->shape_count > 0) {
        limit = SLOW_NAMED_TERMS;
    } else if (p->depth == DEPTH_THOROUGH) {
        limit *= SLOW_THOROUGH_FACTOR;
    }
    bool many_calls = c->scenario == SCENARIO_SOAK || c->scenario == SCENARIO_BATCH;
    return p->t->slow && (terms > limit || many_calls);
}

void plan_add(planner *p, check_case c) {
    qc_call call;
    if (p->status != QC_OK || is_too_slow(p, &c) || case_plan(p->t, &c, &call, NULL) != QC_OK) {
        return;
    }
    if (p->space.bounded_probes & QC_BIT(c.probe) &&
        (double)c.m * (double)c.n > MOST_BOUNDED_OUTPUTS) {
        case_list_note(p->list,
                       "the realistic probes past 2^23 outputs: their bounds are too large");
        return;
    }
    if (p->space.read_back_probes & QC_BIT(c.probe) &&
        (double)c.m * (double)c.n > MOST_READ_BACK_OUTPUTS) {
        case_list_note(p->list,
                       "the probes that read x back, past 2^22 outputs: each has several answers");
        return;
    }
    p->status = case_list_add(p->list, &c, p->error);
}

static int32_t precisions_in_share(const planner *p, precision_share share) {
    bool thorough = p->depth == DEPTH_THOROUGH;
    if (share == IN_EVERY_PRECISION || (share == IN_SOME_PRECISIONS && thorough)) {
        return p->precision_count;
    }
    /* Our host backends take every precision through much the same code, and the self-test has to
     * fit them all in. */
    bool thin = p->depth == DEPTH_SELF_TEST && !subject_has_streams(p->t->subject);
    if (share == IN_ONE_PRECISION || thin) {
        return 1;
    }
    return p->precision_count <= FEW_PRECISIONS ? p->precision_count : (int32_t)LENGTH(DTYPES);
}

static void add_share(planner *p, check_case draft, precision_share share, bool mixes_options) {
    /* A loop with the period of the precisions would meet only some of them, so each case starts
     * at a random one. */
    int32_t first = (int32_t)rng_below(&p->random, p->precision_count);
    for (int32_t i = 0; i < precisions_in_share(p, share); i++) {
        precision chosen = p->precisions[(first + i) % p->precision_count];
        check_case mixed = draft;
        if (mixes_options) {
            mixed.options = p->t->suite->draw_options(p->t, draft.options, &p->random);
        }
        plan_add(p, plan_fit(p, mixed, chosen));
    }
}

void plan_exactly(planner *p, check_case draft, precision_share share) {
    add_share(p, draft, share, false);
}

void plan_offer(planner *p, check_case draft, precision_share share) {
    add_share(p, draft, share, true);
}
