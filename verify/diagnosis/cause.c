/* Finding the one mistake that gives the kernel's very output. Every candidate is tried on one
 * failing case. Those that match must then match other data, other probes and other shapes, the
 * cases that the kernel gets right included. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/candidates.h"
#include "verify/diagnosis/observed_run.h"
#include "verify/diagnosis/steps.h"

#include <stdlib.h>

enum {
    MAX_OBSERVED_RUNS = 48,
    SEEDS = 3,
    MAX_SEEDS = 16,
    LONG_K = 2048,
    MOST_PERCENT_VAGUE = 75,
    /* With so many rows, a pin comes to every place of a block. Few columns keep that cheap. */
    ROWS_FOR_PINS = 128,
    COLUMNS_FOR_PINS = 8,
    SAMPLED_FAILURES = 12,
    MOST_SAMPLED_TERMS = 1 << 22,
    /* Wrong elements that a cause is to explain, if that many can be found; and at the least. */
    ENOUGH_WRONG = 32,
    MIN_WRONG = 4
};

typedef struct cause_search {
    diagnosis_run *run;
    observed_run *observed[MAX_OBSERVED_RUNS]; /* all of one shape; the first fails */
    bool must_match[MAX_OBSERVED_RUNS];        /* the others can only choose between candidates */
    size_t observed_count;
    size_t wrong_count, nan_count;
    bool sums;
    wrong_area wrong_area; /* no rows, unless a mistake need only hold where the output is wrong */

    candidate_list candidates;
} cause_search;

static bool is_realistic(const cause_search *search, int32_t probe) {
    return strncmp(search->run->target->suite->probes[probe], "realistic", strlen("realistic")) ==
           0;
}

/* These probes leave so much room that even a faulty sum does not round, whatever its order. On
 * the others a true hypothesis may miss the output by a rounding. */
static bool keeps_faulty_sums_exact(const cause_search *search, int32_t probe) {
    return !search->sums || probe == probe_named(search->run, "sparse-x") ||
           probe == probe_named(search->run, "dense") || probe == probe_named(search->run, "codes");
}

static void add_run(cause_search *search, const check_case *c, bool must_match) {
    observed_run *e =
        search->observed_count < MAX_OBSERVED_RUNS ? observed_run_make(search->run, c) : NULL;
    if (e) {
        must_match = must_match || !e->fails || keeps_faulty_sums_exact(search, c->probe);
        search->wrong_count += must_match ? e->wrong_count : 0;
        search->nan_count += must_match ? e->nan_count : 0;
        search->must_match[search->observed_count] = must_match;
        search->observed[search->observed_count++] = e;
    }
}

/* Moves to the front a failing run that a true candidate can match exactly. */
static void choose_first_run(cause_search *search) {
    int32_t sparse = probe_named(search->run, "sparse-x");
    int32_t integers = probe_named(search->run, "integers");
    for (size_t i = 1; i < search->observed_count && search->observed[0]->inexact; i++) {
        observed_run *e = search->observed[i];
        int32_t probe = e->attempt.c.probe;
        if (e->fails && (!e->inexact || probe == sparse || probe == integers)) {
            search->observed[i] = search->observed[0];
            search->observed[0] = e;
            search->must_match[i] = true;
            break;
        }
    }
    search->observed[0]->inexact = false;
}

static bool gather(cause_search *search, const check_case *first) {
    const target *t = search->run->target;
    add_run(search, first, true);
    if (search->observed_count == 0 || !search->observed[0]->fails) {
        return false;
    }
    search->sums = model_has(&search->observed[0]->model, SUMS);
    check_case other = *first;
    for (other.probe = 0; t->suite->probes[other.probe]; other.probe++) {
        bool is_wanted = case_is_large(first)
                             ? keeps_faulty_sums_exact(search, other.probe)
                             : !(search->sums && is_realistic(search, other.probe));
        if (other.probe != first->probe && is_wanted) {
            add_run(search, &other, false);
        }
    }
    choose_first_run(search);
    for (int seed_step = 1;
         seed_step <= SEEDS || (seed_step <= MAX_SEEDS && search->wrong_count < ENOUGH_WRONG);
         seed_step++) {
        other = reseeded(search->observed[0]->attempt.c, seed_step);
        add_run(search, &other, true);
    }
    return true;
}

static const wrong_area *area_of(const cause_search *search) {
    return search->wrong_area.rows ? &search->wrong_area : NULL;
}

static void consider(void *context, const candidate *tried) {
    cause_search *search = context;
    size_t compared = 0;
    size_t vague = 0;
    for (size_t i = 0; i < search->observed_count; i++) {
        observed_run *e = search->observed[i];
        if (!search->must_match[i]) {
            continue;
        }
        if (!observed_run_matches(e, tried, area_of(search))) {
            return;
        }
        compared += e->compared_count;
        vague += e->vague_count;
    }
    if (100 * vague <= MOST_PERCENT_VAGUE * compared) {
        candidate_list_add(search->run, &search->candidates, tried);
    }
}

static void try_every_candidate(cause_search *search) {
    const call_model *s = &search->observed[0]->model;
    search->candidates.count = 0;
    for (const hypothesis_table *const *t = hypothesis_tables; *t; t++) {
        for (const hypothesis *row = (*t)->rows; row->id && (s->traits & (*t)->covers); row++) {
            if (hypothesis_applies(row, s) && !(row->needs_whole_output && area_of(search))) {
                each_candidate(search->run, s, *t, row, consider, search);
            }
        }
    }
}

static bool open_area(diagnosis_run *run, const observed_run *e, wrong_area *r) {
    const view *v = &e->outputs[0].actual;
    r->rows = calloc((size_t)(v->rows + v->columns), 1);
    r->columns = r->rows ? r->rows + v->rows : NULL;
    return diagnosis_run_allocated(run, r->rows);
}

static void widen_area(const observed_run *e, const wrong_area *r) {
    const comparison *c = &e->outputs[0];
    for (int64_t i = 0; comparison_next_wrong(c, &i); i++) {
        r->rows[i / c->actual.columns] = r->columns[i % c->actual.columns] = 1;
    }
}

typedef enum match_rule {
    BREAKS_TIES, /* it removes candidates only if that leaves some */
    MUST_MATCH   /* but a local candidate may match with other parameters, if nothing else does */
} match_rule;

typedef struct local_fit {
    observed_run *observed;
    const wrong_area *where;
    const hypothesis *row;
    bool matches;
} local_fit;

static void try_other_parameters(void *context, const candidate *tried) {
    local_fit *fit = context;
    fit->matches = fit->matches || observed_run_matches(fit->observed, tried, fit->where);
}

/* The places that a local hypothesis names may move with the shape, but its mistake has to stay. */
static bool holds_at_other_places(diagnosis_run *run, const candidate *tried, local_fit *fit) {
    if (tried->hypothesis != fit->row) {
        fit->row = tried->hypothesis;
        fit->matches = false;
        if (fit->row->local) {
            each_candidate(run, &fit->observed->model, tried->table, fit->row, try_other_parameters,
                           fit);
        }
    }
    return fit->matches;
}

static void drop_mismatches(cause_search *search, observed_run *e, const wrong_area *where,
                            match_rule rule) {
    candidate *items = search->candidates.items;
    size_t kept = 0;
    for (size_t i = 0; i < search->candidates.count; i++) {
        if (observed_run_matches(e, &items[i], where)) {
            items[kept++] = items[i];
        }
    }
    bool none = kept == 0;
    local_fit fit = {e, where};
    for (size_t i = 0; none && i < search->candidates.count; i++) {
        if (rule == BREAKS_TIES || holds_at_other_places(search->run, &items[i], &fit)) {
            items[kept++] = items[i];
        }
    }
    search->candidates.count = kept;
}

/* A mistake may lie on a path that only some shapes take, so a pass refutes nothing unless the
 * shape is `known_to_fail`. Returns whether the case fails. */
static bool test_on_case(cause_search *search, const check_case *c, bool must_match,
                         bool known_to_fail) {
    observed_run *e = search->candidates.count ? observed_run_make(search->run, c) : NULL;
    bool fails = e && e->fails;
    wrong_area own = {0};
    if (fails && area_of(search) && open_area(search->run, e, &own)) {
        widen_area(e, &own);
    }
    if (fails || (e && known_to_fail && !area_of(search))) {
        search->wrong_count += must_match ? e->wrong_count : 0;
        search->nan_count += must_match ? e->nan_count : 0;
        drop_mismatches(search, e, own.rows ? &own : NULL, must_match ? MUST_MATCH : BREAKS_TIES);
    }
    free(own.rows);
    observed_run_free(e);
    return fails;
}

static bool is_undecided(const cause_search *search) {
    for (size_t i = 1; i < search->candidates.count; i++) {
        const candidate *tried = &search->candidates.items[i];
        if (tried->hypothesis != search->candidates.items[0].hypothesis ||
            tried->first != search->candidates.items[0].first ||
            tried->second != search->candidates.items[0].second) {
            return true;
        }
    }
    return false;
}

/* The smallest case is often too small to tell two mistakes apart, on any probe. */
static void test_on_larger_case(cause_search *search, const check_case *large) {
    int32_t own = search->observed[0]->attempt.c.probe;
    check_case c = *large;
    c.probe = own;
    bool fails = test_on_case(search, &c, true, false);
    for (c.probe = 0; search->run->target->suite->probes[c.probe]; c.probe++) {
        bool stays_exact = keeps_faulty_sums_exact(search, c.probe);
        if (c.probe != own &&
            (stays_exact ||
             (is_undecided(search) && !is_realistic(search, c.probe) && !case_is_large(&c)))) {
            test_on_case(search, &c, stays_exact, fails);
        }
    }
}

/* A maximum may miss more places than the few rows so far have had their pins at. And how widely a
 * scale is shared shows only beside a loud block. */
static void test_on_every_pin(cause_search *search, const check_case *large) {
    check_case c = *large;
    c.probe = probe_named(search->run, "pins");
    if (model_has(&search->observed[0]->model, QUANTIZES_X) &&
        case_resize_up(search->run, &c, DIMENSION_N, COLUMNS_FOR_PINS) &&
        case_resize_up(search->run, &c, DIMENSION_M, ROWS_FOR_PINS)) {
        test_on_case(search, &c, true, false);
        c.probe = probe_named(search->run, "neighbours");
        test_on_case(search, &c, true, false);
    }
}

static bool is_about_data(const char *option) {
    return strcmp(option, "bias") == 0 || strcmp(option, "asymmetric") == 0 ||
           strcmp(option, "act-order") == 0;
}

/* Other options, and other remainders of K. */
static void test_on_similar_cases(cause_search *search, const check_case *large) {
    const check_case *first_run = &search->observed[0]->attempt.c;
    const char *const *options = search->run->target->suite->options;
    check_case base = *large;
    base.m = first_run->m;
    base.probe = first_run->probe;
    for (int option = 0; options && options[option] && search->candidates.count; option++) {
        check_case c = base;
        c.options |= is_about_data(options[option]) ? QC_BIT(option) : 0;
        /* One zero point cannot show what is done with the others. */
        bool must_match =
            strcmp(options[option], "asymmetric") == 0 &&
            keeps_faulty_sums_exact(search, c.probe) &&
            (search->candidates.items[0].hypothesis->needs & (HAS_ZEROS | HAS_ZERO_FIELDS));
        if (c.options != base.options && (must_match || is_undecided(search))) {
            test_on_case(search, &c, must_match, false);
        }
    }
    for (int64_t step = 1; step <= 256 && is_undecided(search); step *= 2) {
        check_case c = base;
        if (case_resize(search->run, &c, DIMENSION_K, large->k + step)) {
            test_on_case(search, &c, false, false);
        }
    }
}

/* A sample of the run's failures brings other widths, types and group sizes. */
static void test_on_failed_cases(cause_search *search) {
    const failure *f = search->run->failure;
    const check_case *first_run = &search->observed[0]->attempt.c;
    size_t failures = 0;
    for (size_t i = 0; i < f->result_count; i++) {
        failures += diagnosis_run_concerns(search->run, f->results[i].verdict);
    }
    for (size_t i = 0, seen = 0; i < f->result_count && is_undecided(search); i++) {
        const check_case *c = &f->results[i].c;
        if (diagnosis_run_concerns(search->run, f->results[i].verdict) &&
            seen++ % (failures / SAMPLED_FAILURES + 1) == 0 && case_work(c) < MOST_SAMPLED_TERMS &&
            c->scenario == first_run->scenario && c->layer == first_run->layer) {
            test_on_case(search, c, false, false);
        }
    }
}

static void test_on_other_cases(cause_search *search, const check_case *large) {
    const check_case *given = &search->run->failure->c;
    const check_case *first_run = &search->observed[0]->attempt.c;
    test_on_larger_case(search, large);
    test_on_every_pin(search, large);
    for (size_t i = 0; i < search->observed_count; i++) {
        if (!search->must_match[i] && is_undecided(search)) {
            drop_mismatches(search, search->observed[i], area_of(search), BREAKS_TIES);
        }
    }
    /* Shrinking may leave only a part of the fault, so the cause has to hold at the shape that was
     * found too. Another probe or option may add roundings that the model lacks. */
    check_case at_given_shape = *given;
    at_given_shape.probe = first_run->probe;
    at_given_shape.options = first_run->options;
    test_on_case(search, &at_given_shape, true, false);
    if (!case_equal(given, &at_given_shape) && is_undecided(search)) {
        test_on_case(search, given, false, false);
    }
    test_on_similar_cases(search, large);
    test_on_failed_cases(search);
}

/* Many mistakes end in NaN. Only one that is about NaN may rest on those alone. */
static void drop_unfounded(cause_search *search) {
    candidate *items = search->candidates.items;
    size_t kept = 0;
    for (size_t i = 0; i < search->candidates.count; i++) {
        size_t nan_count = items[i].hypothesis->explains_nan ? search->nan_count : 0;
        if (search->wrong_count + nan_count >= MIN_WRONG) {
            items[kept++] = items[i];
        }
    }
    search->candidates.count = kept;
}

static bool report_cause(cause_search *search, bool finished, message *cause) {
    drop_unfounded(search);
    if (!finished || search->candidates.count == 0 ||
        !name_cause(&search->observed[0]->model, &search->candidates, cause)) {
        set_message(cause, "none", "%s",
                    finished ? "No known mistake reproduces the output exactly."
                             : "The search had to stop before every known mistake was tried.");
        return false;
    }
    if (strcmp(cause->id, "several") != 0) {
        append_message(cause, " That reproduces the output exactly%s.",
                       area_of(search) ? " in the rows and columns that are wrong" : "");
    }
    return true;
}

static void search_everywhere_then_in_area(cause_search *search, const check_case *large) {
    try_every_candidate(search);
    test_on_other_cases(search, large);
    if (search->candidates.count > 0 || !search->run->placed ||
        !open_area(search->run, search->observed[0], &search->wrong_area)) {
        return;
    }
    for (size_t i = 0; i < search->observed_count; i++) {
        widen_area(search->observed[i], &search->wrong_area);
    }
    try_every_candidate(search);
    test_on_other_cases(search, large);
}

/* Returns whether any candidate matches. */
static bool search_from_case(diagnosis_run *run, const check_case *first, const check_case *large) {
    cause_search search = {.run = run};
    bool affordable = diagnosis_run_can_afford(run, first);
    if (gather(&search, first)) {
        search_everywhere_then_in_area(&search, large);
    }
    bool named =
        report_cause(&search, affordable && diagnosis_run_goes_on(run), &run->diagnosis->cause);
    for (size_t i = 0; i < search.observed_count; i++) {
        observed_run_free(search.observed[i]);
    }
    free(search.wrong_area.rows);
    free(search.candidates.items);
    return named;
}

static bool find_cause_in_whole(diagnosis_run *run, const check_case *smallest,
                                const check_case *large) {
    if (search_from_case(run, smallest, large)) {
        return true;
    }
    /* In the smallest case a mistake may reach past the data, or show in too few elements. */
    check_case other = *large;
    if (other.probe == probe_named(run, "isolation")) {
        /* A scale that rows share spreads a NaN, but only finite values show how it is shared. */
        other.probe = probe_named(run, "neighbours");
        other = other.probe >= 0 && case_is_taken(run->target, &other) ? other : *large;
    }
    if (case_equal(smallest, &other) || !diagnosis_run_goes_on(run) ||
        !search_from_case(run, &other, &other)) {
        return false;
    }
    append_message(&run->diagnosis->cause, " The case that shows it is larger than this one.");
    return true;
}

/* A failure that needs earlier calls may need only their number, and not their other x. */
static bool find_cause_after_warm_up(diagnosis_run *run, const check_case *large) {
    if (large->scenario != SCENARIO_NEW_X) {
        return false;
    }
    run->warm_up_calls = scenario_calls(large->scenario);
    return find_cause_in_part(run, large);
}

static bool find_cause_by_hypotheses(diagnosis_run *run, const check_case *smallest,
                                     const check_case *large) {
    /* Each candidate costs K terms for the whole output, and one for a part. */
    if (smallest->k > LONG_K) {
        return find_cause_in_part(run, large) || find_cause_in_whole(run, smallest, large);
    }
    return find_cause_in_whole(run, smallest, large) || find_cause_in_part(run, large);
}

void find_cause(diagnosis_run *run, const check_case *smallest, const check_case *large) {
    if (run->warm_up_calls) {
        find_cause_in_part(run, large);
        return;
    }
    if (run->erratic || find_ignored_strides(run, large) || run->unwritten ||
        find_cause_of_nan(run, large) || find_stale_x(run, large) ||
        find_cause_after_warm_up(run, large)) {
        return;
    }
    run->warm_up_calls = 0;
    /* With a view, any mistake that seems to fit would only be a symptom of the layout. */
    if (large->view != VIEW_NONE) {
        set_message(&run->diagnosis->cause, "none",
                    "No known way to misread the view reproduces the output.");
    } else if (!find_narrow_running_sum(run, large, false) &&
               !find_cause_by_hypotheses(run, smallest, large)) {
        find_narrow_running_sum(run, large, true);
    }
}
