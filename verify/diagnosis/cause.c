/* Finding the one mistake that gives the kernel's very output. Every guess is tried on one failing
 * case. Those that match must then match other data, other probes and other shapes, the cases that
 * the kernel gets right included. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/candidates.h"
#include "verify/diagnosis/exhibit.h"
#include "verify/diagnosis/steps.h"

#include <stdlib.h>

enum {
    MAX_EXHIBITS = 48,
    SEEDS = 3,
    MAX_SEEDS = 16,
    LONG_K = 2048,
    /* Wrong elements that a cause is to explain, if that many can be found; and at the least. */
    ENOUGH_WRONG = 32,
    MIN_WRONG = 4
};

typedef struct hearing {
    inquiry *q;
    exhibit *exhibits[MAX_EXHIBITS]; /* all of one shape; the first fails */
    bool binding[MAX_EXHIBITS];      /* the others can only choose between guesses */
    size_t exhibit_count;
    size_t wrong_count;
    bool sums;
    region region; /* no rows, unless a mistake need only hold where the output is wrong */

    guess_list guesses;
} hearing;

static bool is_realistic(const hearing *h, int32_t probe) {
    return strncmp(h->q->target->suite->probes[probe], "realistic", strlen("realistic")) == 0;
}

/* On these probes a mistake leaves the sums exact; on others it may not. */
static bool is_sturdy(const hearing *h, int32_t probe) {
    return !h->sums || probe == probe_named(h->q, "sparse-x") ||
           probe == probe_named(h->q, "dense");
}

static void admit(hearing *h, const check_case *c, bool binding) {
    exhibit *e = h->exhibit_count < MAX_EXHIBITS ? exhibit_make(h->q, c) : NULL;
    if (e) {
        binding = binding || !e->fails || is_sturdy(h, c->probe);
        h->wrong_count += binding ? e->wrong_count : 0;
        h->binding[h->exhibit_count] = binding;
        h->exhibits[h->exhibit_count++] = e;
    }
}

/* Guesses start from a case that they can match exactly. */
static void choose_anchor(hearing *h) {
    int32_t tidy[] = {probe_named(h->q, "sparse-x"), probe_named(h->q, "integers")};
    for (size_t i = 1; i < h->exhibit_count && h->exhibits[0]->inexact; i++) {
        exhibit *e = h->exhibits[i];
        int32_t probe = e->attempt.c.probe;
        if (e->fails && (!e->inexact || probe == tidy[0] || probe == tidy[1])) {
            h->exhibits[i] = h->exhibits[0];
            h->exhibits[0] = e;
            h->binding[i] = true;
            break;
        }
    }
    h->exhibits[0]->inexact = false;
}

static bool gather(hearing *h, const check_case *first) {
    const target *t = h->q->target;
    admit(h, first, true);
    if (h->exhibit_count == 0 || !h->exhibits[0]->fails) {
        return false;
    }
    h->sums = scene_has(&h->exhibits[0]->scene, SUMS);
    check_case other = *first;
    for (other.probe = 0; t->suite->probes[other.probe]; other.probe++) {
        bool is_wanted = case_is_large(first) ? is_sturdy(h, other.probe)
                                              : !(h->sums && is_realistic(h, other.probe));
        if (other.probe != first->probe && is_wanted) {
            admit(h, &other, false);
        }
    }
    choose_anchor(h);
    for (int turn = 1; turn <= SEEDS || (turn <= MAX_SEEDS && h->wrong_count < ENOUGH_WRONG);
         turn++) {
        other = reseeded(h->exhibits[0]->attempt.c, turn);
        admit(h, &other, true);
    }
    return true;
}

static const region *region_of(const hearing *h) {
    return h->region.rows ? &h->region : NULL;
}

static void consider(void *context, const guess *g) {
    hearing *h = context;
    for (size_t i = 0; i < h->exhibit_count; i++) {
        if (h->binding[i] && !exhibit_bears_out(h->exhibits[i], g, region_of(h))) {
            return;
        }
    }
    guess_list_add(h->q, &h->guesses, g);
}

static void try_every_guess(hearing *h) {
    const scene *s = &h->exhibits[0]->scene;
    h->guesses.count = 0;
    for (const theory *const *t = theories; *t; t++) {
        for (const hypothesis *row = (*t)->table; row->id && (s->traits & (*t)->covers); row++) {
            if (scene_has(s, row->needs)) {
                each_guess(h->q, s, *t, row, consider, h);
            }
        }
    }
}

static bool open_region(inquiry *q, const exhibit *e, region *r) {
    const view *v = &e->outputs[0].actual;
    r->rows = calloc((size_t)(v->rows + v->columns), 1);
    r->columns = r->rows ? r->rows + v->rows : NULL;
    return inquiry_allocated(q, r->rows);
}

static void widen_region(const exhibit *e, const region *r) {
    const comparison *c = &e->outputs[0];
    for (int64_t i = 0; comparison_next_wrong(c, &i); i++) {
        r->rows[i / c->actual.columns] = r->columns[i % c->actual.columns] = 1;
    }
}

typedef enum weight_of_evidence {
    ADVISORY, /* it removes guesses only if that leaves some */
    BINDING,
    BINDING_ELSEWHERE /* binding, except that local guesses survive if nothing else does */
} weight_of_evidence;

static void sift(hearing *h, exhibit *e, const region *where, weight_of_evidence weight) {
    size_t kept = 0;
    for (size_t i = 0; i < h->guesses.count; i++) {
        if (exhibit_bears_out(e, &h->guesses.items[i], where)) {
            h->guesses.items[kept++] = h->guesses.items[i];
        }
    }
    bool none = kept == 0;
    for (size_t i = 0; none && weight != BINDING && i < h->guesses.count; i++) {
        if (weight == ADVISORY || h->guesses.items[i].hypothesis->local) {
            h->guesses.items[kept++] = h->guesses.items[i];
        }
    }
    h->guesses.count = kept;
}

/* A mistake may lie on a path that only some shapes take, so a pass refutes nothing unless the
 * shape is `known_to_fail`. Returns whether the case fails. */
static bool hear_other(hearing *h, const check_case *c, bool binding, bool known_to_fail) {
    exhibit *e = h->guesses.count ? exhibit_make(h->q, c) : NULL;
    bool fails = e && e->fails;
    region own = {0};
    if (fails && region_of(h) && open_region(h->q, e, &own)) {
        widen_region(e, &own);
    }
    if (fails || (e && known_to_fail && !region_of(h))) {
        h->wrong_count += binding ? e->wrong_count : 0;
        sift(h, e, own.rows ? &own : NULL, binding ? BINDING_ELSEWHERE : ADVISORY);
    }
    free(own.rows);
    exhibit_free(e);
    return fails;
}

static bool is_undecided(const hearing *h) {
    for (size_t i = 1; i < h->guesses.count; i++) {
        const guess *g = &h->guesses.items[i];
        if (g->hypothesis != h->guesses.items[0].hypothesis ||
            g->first != h->guesses.items[0].first || g->second != h->guesses.items[0].second) {
            return true;
        }
    }
    return false;
}

/* The smallest case is often too small to tell two mistakes apart, on any probe. */
static void hear_larger(hearing *h, const check_case *large) {
    int32_t own = h->exhibits[0]->attempt.c.probe;
    check_case c = *large;
    c.probe = own;
    bool fails = hear_other(h, &c, true, false);
    for (c.probe = 0; h->q->target->suite->probes[c.probe]; c.probe++) {
        bool sturdy = is_sturdy(h, c.probe);
        if (c.probe != own &&
            (sturdy || (is_undecided(h) && !is_realistic(h, c.probe) && !case_is_large(&c)))) {
            hear_other(h, &c, sturdy, fails);
        }
    }
}

static bool is_about_data(const char *option) {
    return strcmp(option, "bias") == 0 || strcmp(option, "asymmetric") == 0 ||
           strcmp(option, "act-order") == 0;
}

/* Other options, and other remainders of K. */
static void hear_neighbours(hearing *h, const check_case *large) {
    const check_case *anchor = &h->exhibits[0]->attempt.c;
    const char *const *options = h->q->target->suite->options;
    check_case base = *large;
    base.m = anchor->m;
    base.probe = anchor->probe;
    for (int option = 0; options && options[option] && h->guesses.count; option++) {
        check_case c = base;
        c.options |= is_about_data(options[option]) ? QC_BIT(option) : 0;
        /* One zero point cannot show what is done with the others. */
        bool binding = strcmp(options[option], "asymmetric") == 0 && is_sturdy(h, c.probe) &&
                       (h->guesses.items[0].hypothesis->needs & (HAS_ZEROS | HAS_ZERO_FIELDS));
        if (c.options != base.options && (binding || is_undecided(h))) {
            hear_other(h, &c, binding, false);
        }
    }
    for (int64_t step = 1; step <= 256 && is_undecided(h); step *= 2) {
        check_case c = base;
        if (case_resize(h->q, &c, DIMENSION_K, large->k + step)) {
            hear_other(h, &c, false, false);
        }
    }
}

/* A sample of the run's failures brings other widths, types and group sizes. */
static void hear_failures(hearing *h) {
    const failure *f = h->q->failure;
    const check_case *anchor = &h->exhibits[0]->attempt.c;
    size_t failures = 0;
    for (size_t i = 0; i < f->result_count; i++) {
        failures += inquiry_concerns(h->q, f->results[i].verdict);
    }
    for (size_t i = 0, seen = 0; i < f->result_count && is_undecided(h); i++) {
        const check_case *c = &f->results[i].c;
        if (inquiry_concerns(h->q, f->results[i].verdict) && seen++ % (failures / 12 + 1) == 0 &&
            case_work(c) < 1 << 22 && c->scenario == anchor->scenario &&
            c->layer == anchor->layer) {
            hear_other(h, c, false, false);
        }
    }
}

static void hear_others(hearing *h, const check_case *large) {
    const check_case *given = &h->q->failure->c;
    const check_case *anchor = &h->exhibits[0]->attempt.c;
    hear_larger(h, large);
    for (size_t i = 0; i < h->exhibit_count; i++) {
        if (!h->binding[i] && is_undecided(h)) {
            sift(h, h->exhibits[i], region_of(h), ADVISORY);
        }
    }
    hear_other(h, given, given->probe == anchor->probe && given->options == anchor->options, false);
    hear_neighbours(h, large);
    hear_failures(h);
}

static bool state_cause(const hearing *h, bool finished, statement *cause) {
    if (!finished || h->wrong_count < MIN_WRONG || !state_guesses(&h->guesses, cause)) {
        state(cause, "none", "%s",
              finished ? "No known mistake reproduces the output exactly."
                       : "The search had to stop before every known mistake was tried.");
        return false;
    }
    if (strcmp(cause->id, "several") != 0) {
        state_more(cause, " That reproduces the output exactly%s.",
                   region_of(h) ? " in the rows and columns that are wrong" : "");
    }
    return true;
}

static void search(hearing *h, const check_case *large) {
    try_every_guess(h);
    hear_others(h, large);
    if (h->guesses.count > 0 || !h->q->placed || !open_region(h->q, h->exhibits[0], &h->region)) {
        return;
    }
    for (size_t i = 0; i < h->exhibit_count; i++) {
        widen_region(h->exhibits[i], &h->region);
    }
    try_every_guess(h);
    hear_others(h, large);
}

/* Returns whether any guess matches. */
static bool hold_hearing(inquiry *q, const check_case *first, const check_case *large) {
    hearing h = {.q = q};
    bool affordable = inquiry_can_afford(q, first);
    if (gather(&h, first)) {
        search(&h, large);
    }
    bool named = state_cause(&h, affordable && inquiry_goes_on(q), &q->diagnosis->cause);
    for (size_t i = 0; i < h.exhibit_count; i++) {
        exhibit_free(h.exhibits[i]);
    }
    free(h.region.rows);
    free(h.guesses.items);
    return named;
}

static bool find_cause_in_whole(inquiry *q, const check_case *smallest, const check_case *large) {
    if (hold_hearing(q, smallest, large)) {
        return true;
    }
    /* In the smallest case a mistake may reach past the data, or show in too few elements. */
    if (case_equal(smallest, large) || !inquiry_goes_on(q) || !hold_hearing(q, large, large)) {
        return false;
    }
    state_more(&q->diagnosis->cause, " The case that shows it is larger than this one.");
    return true;
}

/* A failure that needs earlier calls may need only their number, and not their other x. */
static bool find_cause_after_warm_up(inquiry *q, const check_case *large) {
    if (large->scenario != SCENARIO_NEW_X) {
        return false;
    }
    q->warm_up_calls = scenario_calls(large->scenario);
    return find_cause_in_part(q, large);
}

static void find_cause_by_hypotheses(inquiry *q, const check_case *smallest,
                                     const check_case *large) {
    /* Each candidate costs K terms for the whole output, and one for a part. */
    if (smallest->k > LONG_K) {
        if (!find_cause_in_part(q, large)) {
            find_cause_in_whole(q, smallest, large);
        }
    } else if (!find_cause_in_whole(q, smallest, large)) {
        find_cause_in_part(q, large);
    }
}

void find_cause(inquiry *q, const check_case *smallest, const check_case *large) {
    if (q->warm_up_calls) {
        find_cause_in_part(q, large);
        return;
    }
    if (q->erratic || find_ignored_strides(q, large) || q->unwritten ||
        find_cause_of_nan(q, large) || find_stale_x(q, large) ||
        find_cause_after_warm_up(q, large)) {
        return;
    }
    q->warm_up_calls = 0;
    /* With a view, any mistake that seems to fit would only be a symptom of the layout. */
    if (large->view != VIEW_NONE) {
        state(&q->diagnosis->cause, "none",
              "No known way to misread the view reproduces the output.");
    } else {
        find_cause_by_hypotheses(q, smallest, large);
    }
}
