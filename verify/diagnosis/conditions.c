/* What a failure needs. A condition is stated only if the case fails on every seed with it and
 * passes on every seed without, and no case of the run failed without it. */
#include "base/sizes.h"
#include "base/status.h"
#include "formats/format.h"
#include "verify/diagnosis/steps.h"

enum {
    SEEDS = 6
};

typedef struct phrase {
    const char *key, *id, *text;
} phrase;

static const phrase option_phrases[] = {
    {"bias", "only-with-bias", "with a bias"},
    {"asymmetric", "only-asymmetric", "with zero points other than the middle code"},
    {"act-order", "only-act-order", "with act-order"},
    {"shard", "only-uneven-groups",
     "when the groups are uneven, as in a row shard of an act-order layer"},
};

static const phrase scenario_phrases[SCENARIO_COUNT] = {
    [SCENARIO_NEW_WEIGHTS] = {NULL, "only-after-other-weights",
                              "when other weights were at the same addresses before: something "
                              "is cached by address"},
    [SCENARIO_AFTER_LARGE] =
        {NULL, "only-after-larger-call",
         "after a call with more rows: its state or workspace leaks into the next"},
    [SCENARIO_NEW_X] = {NULL, "only-after-earlier-calls",
                        "after earlier calls on the same layer, between which x was rewritten in "
                        "place"},
    [SCENARIO_STREAM] = {NULL, "only-on-stream",
                         "on a stream whose earlier work is still writing the inputs: queue all "
                         "work on the caller's stream"},
    [SCENARIO_GRAPH] = {NULL, "only-in-graph",
                        "when captured in a graph and replayed: queue all work on the caller's "
                        "stream, and wait for none"},
};

/* Whether a case that failed has what `steady` has and `without` lacks. */
static bool shares(const check_case *c, const check_case *steady, const check_case *without) {
    uint32_t options = steady->options & ~without->options;
    return (c->options & options) == options &&
           (steady->strided == without->strided || c->strided || c->view != VIEW_NONE) &&
           (steady->view == without->view || c->view != VIEW_NONE || c->strided) &&
           (steady->dtype == without->dtype || c->dtype == steady->dtype) &&
           (steady->bits == without->bits || c->bits == steady->bits);
}

static bool is_needed(diagnosis_run *run, const check_case *steady, const check_case *without) {
    const failure *f = run->failure;
    for (size_t i = 0; i < f->result_count; i++) {
        if (diagnosis_run_concerns(run, f->results[i].verdict) &&
            !shares(&f->results[i].c, steady, without)) {
            return false;
        }
    }
    return !case_equal(steady, without) &&
           diagnosis_run_ask_often(run, without, SEEDS) == ANSWER_PASSES;
}

/* One probe, or one small shape, may need an option or a type only to get past a threshold. `c` is
 * the large case without it. */
static bool other_data_fails(diagnosis_run *run, const check_case *large, check_case c) {
    for (c.probe = 0; run->target->suite->probes[c.probe]; c.probe++) {
        bool is_affordable = c.probe == large->probe || !case_is_large(large);
        if (is_affordable && diagnosis_run_ask(run, &c) == ANSWER_FAILS) {
            return true;
        }
    }
    return false;
}

static void find_options(diagnosis_run *run, const check_case *steady, const check_case *large) {
    case_space space;
    run->target->suite->describe_space(run->target, &space);
    for (int option = 0; option < 32; option++) {
        /* Other routings than the case's have empty experts or uneven counts too. */
        if (space.routing_options & QC_BIT(option)) {
            continue;
        }
        check_case without = *steady;
        check_case large_without = *large;
        if (!case_drop_option(run, &without, option) || !is_needed(run, steady, &without) ||
            (case_drop_option(run, &large_without, option) &&
             other_data_fails(run, large, large_without))) {
            continue;
        }
        const char *name = run->target->suite->options[option];
        const phrase *known = NULL;
        for (size_t i = 0; i < LENGTH(option_phrases); i++) {
            known = strcmp(option_phrases[i].key, name) == 0 ? &option_phrases[i] : known;
        }
        add_pattern(run, known ? known->id : "only-with-option", "It fails only %s%s.",
                    known ? known->text : "with the option ", known ? "" : name);
    }
}

/* The case has to be large, since a transposed row or column lies as a contiguous one does. */
static void find_view(diagnosis_run *run, const check_case *large) {
    check_case other = *large;
    other.view = VIEW_NONE;
    memset(other.viewed, 0, sizeof other.viewed);
    if (large->view == VIEW_NONE || !is_needed(run, large, &other)) {
        return;
    }
    message kinds = {0};
    other = *large;
    for (other.view = VIEW_PADDED; other.view < VIEW_COUNT; other.view++) {
        attempt a;
        bool fails = diagnosis_run_attempt_as(run, run->target, &other, &a) == ANSWER_FAILS;
        attempt_free(&a);
        if (fails || other.view == large->view) {
            append_message(&kinds, "%s%s", *kinds.text ? " or " : "", view_names[other.view]);
        }
    }
    add_pattern(run, "only-strided", "It fails only with a view: here, when %s is %s.",
                *large->viewed ? large->viewed : "every tensor", kinds.text);
}

static void find_surroundings(diagnosis_run *run, const check_case *steady) {
    const phrase *scenario_phrase = &scenario_phrases[steady->scenario];
    check_case without = *steady;
    without.scenario = SCENARIO_PLAIN;
    if (scenario_phrase->id && is_needed(run, steady, &without)) {
        add_pattern(run, scenario_phrase->id, "It fails only %s.", scenario_phrase->text);
    }
    without = *steady;
    without.strided = false;
    if (is_needed(run, steady, &without)) {
        add_pattern(run, "only-strided", "It fails only when the rows of x lie apart in memory.");
    }
    without = *steady;
    without.placement = PLACEMENT_MARGINS;
    bool at_end = steady->placement == PLACEMENT_GUARD_END;
    if (run->diagnosis->verdict == VERDICT_CRASH && !case_equal(steady, &without) &&
        diagnosis_run_ask_often(run, &without, 2) != ANSWER_FAILS && diagnosis_run_goes_on(run)) {
        add_pattern(run, "out-of-bounds",
                    "It crashes only when its tensors %s at a guard page: it reaches %s one.",
                    at_end ? "end" : "start", at_end ? "past the end of" : "before the start of");
    }
}

static bool passes_on_any_data_as(diagnosis_run *run, const check_case *large,
                                  const check_case *other) {
    return is_needed(run, large, other) && !other_data_fails(run, large, *other);
}

/* Blames the type, or the width, if the case passes with each of the others. */
static void find_types(diagnosis_run *run, const check_case *steady, const check_case *large) {
    const failure *f = run->failure;
    uint32_t dtypes = 0;
    uint32_t widths = 0;
    for (size_t i = 0; i < f->result_count; i++) {
        if (f->results[i].verdict == VERDICT_PASSED) {
            dtypes |= QC_BIT(f->results[i].c.dtype);
            widths |= QC_BIT(f->results[i].c.bits);
        }
    }
    dtypes &= ~QC_BIT(steady->dtype);
    widths &= ~QC_BIT(steady->bits);
    bool one_dtype = dtypes != 0;
    bool one_width = widths != 0;
    /* A run that stopped at its first failure has not tried all that the kernel takes. */
    case_space space;
    run->target->suite->describe_space(run->target, &space);
    dtypes |= space.dtypes & ~QC_BIT(steady->dtype);
    widths |= space.widths & ~QC_BIT(steady->bits);
    for (int value = 0; value <= 8; value++) {
        check_case other = *large;
        other.dtype = (qc_dtype)value;
        bool follows_x = large->scale_dtype == large->dtype && !run->target->contract.scale_dtype &&
                         !format_find(run->target->suite->format)->usual_scale_dtype;
        other.scale_dtype = follows_x ? other.dtype : large->scale_dtype;
        one_dtype =
            one_dtype && (!(dtypes & QC_BIT(value)) || passes_on_any_data_as(run, large, &other));
        other = *large;
        other.bits = value;
        if (!case_is_taken(run->target, &other) && !other.layer) {
            other.n = round_up(other.n, 32);
            other.k = round_up(other.k, 32);
        }
        one_width =
            one_width && (!(widths & QC_BIT(value)) || passes_on_any_data_as(run, large, &other));
    }
    if (one_dtype) {
        add_pattern(run, "only-dtype", "It fails only in %s.", qc_dtype_name(steady->dtype));
    }
    if (one_width) {
        add_pattern(run, "only-width", "It fails only with %d-bit codes.", steady->bits);
    }
}

static bool has_huge_tensor(const check_case *c) {
    double m = (double)c->m;
    double n = (double)c->n;
    double k = (double)c->k;
    return m * n >= 0x1p31 || m * k >= 0x1p31 || n * k >= 0x1p31;
}

/* Such cases take too long to vary, so the run's own results decide. */
void find_huge(diagnosis_run *run) {
    const failure *f = run->failure;
    bool only_huge = has_huge_tensor(&run->diagnosis->smallest);
    size_t passed = 0;
    for (size_t i = 0; i < f->result_count; i++) {
        only_huge &= has_huge_tensor(&f->results[i].c) ||
                     !diagnosis_run_concerns(run, f->results[i].verdict);
        passed += f->results[i].verdict == VERDICT_PASSED;
    }
    if (only_huge && passed > 0) {
        add_pattern(run, "only-huge",
                    "It fails only when a tensor has 2^31 elements or more, past a 32-bit index.");
    }
}

/* The smallest case often fails by luck. Conditions need one that fails on any seed. */
static bool find_steady(diagnosis_run *run, const check_case *smallest, const check_case *large,
                        check_case *steady) {
    check_case candidates[] = {*smallest, *smallest, *smallest, *large, run->failure->c};
    candidates[0].probe = probe_named(run, "dense");
    case_resize_up(run, &candidates[0], DIMENSION_N,
                   smallest->n < 8 ? 8 + smallest->n : smallest->n);
    candidates[2].m = large->m;
    candidates[2].n = large->n;
    for (size_t i = 0; i < LENGTH(candidates); i++) {
        if (candidates[i].probe >= 0 &&
            diagnosis_run_ask_often(run, &candidates[i], 2 * SEEDS) == ANSWER_FAILS) {
            *steady = candidates[i];
            return true;
        }
    }
    return false;
}

void find_conditions(diagnosis_run *run, const check_case *smallest, const check_case *large) {
    check_case steady;
    find_huge(run);
    if (!find_steady(run, smallest, large, &steady)) {
        return;
    }
    find_surroundings(run, &steady);
    find_view(run, large);
    find_options(run, &steady, large);
    for (case_axis d = DIMENSION_M; d < DIMENSION_COUNT; d++) {
        find_size_condition(run, &steady, d);
    }
    find_types(run, &steady, large);
}
