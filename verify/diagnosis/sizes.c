/* Which values of one size fail. A rule is stated only if it fits every size tried, holds on many
 * seeds on both sides of each edge, and admits every case that failed in the run. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/steps.h"

#include <inttypes.h>

enum {
    MAX_SIZES = 96,
    EDGE_SEEDS = 8,
    LEAST_EDGE = 16,
    SWEEP_WORK = 1 << 24
};

typedef struct sweep {
    diagnosis_run *run;
    check_case base;
    case_axis d;
    int64_t sizes[MAX_SIZES];
    bool fails[MAX_SIZES];
    size_t count;
} sweep;

typedef struct size_rule {
    int64_t tile;  /* 0 if the remainder does not matter */
    bool multiple; /* whether it is the multiples of the tile that fail */
    /* The least and greatest that fail, and their nearest neighbours that pass, or 0. */
    int64_t least, greatest, below, above;
} size_rule;

static const char *const names[] = {"M", "N", "K", "the group size"};

/* A case can miss a fault by luck, so a size passes only if a second seed and the dense probe
 * agree. A large case is too costly for the second seed. */
static answer ask_size(diagnosis_run *run, check_case c) {
    answer result = diagnosis_run_ask(run, &c);
    if (result == ANSWER_PASSES && c.scenario != SCENARIO_SOAK && !case_is_large(&c)) {
        c = reseeded(c, 1);
        result = diagnosis_run_ask(run, &c);
    }
    int32_t dense = probe_named(run, "dense");
    if (result != ANSWER_PASSES || dense < 0 || dense == c.probe) {
        return result;
    }
    c.probe = dense;
    return diagnosis_run_ask(run, &c) == ANSWER_FAILS ? ANSWER_FAILS : ANSWER_PASSES;
}

/* Tries the least size from `size` on that the kernel takes. False if that tells nothing new. */
static bool observe(sweep *s, int64_t size) {
    check_case c = s->base;
    if (size < 1 || s->count == MAX_SIZES || !case_resize_up(s->run, &c, s->d, size) ||
        (case_work(&c) > SWEEP_WORK && case_work(&c) > 2 * case_work(&s->base))) {
        return false;
    }
    size = case_size(&c, s->d);
    for (size_t i = 0; i < s->count; i++) {
        if (s->sizes[i] == size) {
            return false;
        }
    }
    answer result = ask_size(s->run, c);
    if (result != ANSWER_NONE) {
        s->sizes[s->count] = size;
        s->fails[s->count++] = result == ANSWER_FAILS;
    }
    return result != ANSWER_NONE;
}

static bool remainder_fits(const size_rule *rule, int64_t size) {
    return rule->tile == 0 || (size % rule->tile == 0) == rule->multiple;
}

/* Completes a rule whose tile is set. False if some size contradicts it. */
static bool fit_edges(const sweep *s, size_rule *rule) {
    int failing = 0;
    int explained = 0;
    *rule = (size_rule){rule->tile, rule->multiple, .least = INT64_MAX};
    for (size_t i = 0; i < s->count; i++) {
        if (s->fails[i] && !remainder_fits(rule, s->sizes[i])) {
            return false;
        }
        failing += s->fails[i];
        rule->least = s->fails[i] ? min_i64(rule->least, s->sizes[i]) : rule->least;
        rule->greatest = s->fails[i] ? max_i64(rule->greatest, s->sizes[i]) : rule->greatest;
    }
    for (size_t i = 0; i < s->count; i++) {
        int64_t size = s->sizes[i];
        if (s->fails[i] || !remainder_fits(rule, size)) {
            explained += !s->fails[i] && rule->least < size && size < rule->greatest;
        } else if (size < rule->least) {
            rule->below = max_i64(rule->below, size);
        } else if (size > rule->greatest) {
            rule->above = rule->above ? min_i64(rule->above, size) : size;
        } else {
            return false;
        }
    }
    return rule->tile ? failing >= 3 && explained >= 2 : failing > 0;
}

static bool fit(const sweep *s, size_rule *rule) {
    for (int64_t tile = 0; tile <= 1024; tile = tile ? tile * 2 : 2) {
        for (int multiple = 0; multiple < 2; multiple++) {
            *rule = (size_rule){tile, multiple};
            if (fit_edges(s, rule)) {
                return true;
            }
        }
    }
    *rule = (size_rule){s->d == DIMENSION_K ? max_i64(s->base.group_size, 0) : 0};
    return fit_edges(s, rule);
}

/* Halves the gap between a size that passes and one that fails. */
static bool narrow(sweep *s, int64_t low, int64_t high) {
    return low && high && high - low > 1 && s->d != DIMENSION_GROUP &&
           (observe(s, low + (high - low) / 2) || observe(s, low + 1));
}

static bool always(const sweep *s, int64_t size, answer wanted) {
    check_case c = s->base;
    return case_resize(s->run, &c, s->d, size) &&
           diagnosis_run_ask_often(s->run, &c, EDGE_SEEDS) == wanted;
}

static bool admits_every_failure(const sweep *s, const size_rule *rule) {
    const failure *f = s->run->failure;
    for (size_t i = 0; i < f->result_count; i++) {
        int64_t size = case_size(&f->results[i].c, s->d);
        bool has_larger_call = f->results[i].c.scenario == SCENARIO_AFTER_LARGE &&
                               s->base.scenario != SCENARIO_AFTER_LARGE;
        if (diagnosis_run_concerns(s->run, f->results[i].verdict) && !has_larger_call &&
            (!remainder_fits(rule, size) || size <= rule->below ||
             (rule->above && size >= rule->above))) {
            return false;
        }
    }
    return true;
}

static void report_remainder(const sweep *s, const size_rule *rule) {
    static const char *const ids[][2] = {{"m-not-multiple", "m-multiple"},
                                         {"n-not-multiple", "n-multiple"},
                                         {"k-not-multiple", "k-multiple"}};
    int64_t passes = 0;
    for (size_t i = 0; i < s->count && !passes; i++) {
        passes = !s->fails[i] && s->sizes[i] > rule->least ? s->sizes[i] : 0;
    }
    size_rule alone = {rule->tile, rule->multiple};
    if (!admits_every_failure(s, &alone) || !always(s, passes, ANSWER_PASSES) ||
        !always(s, rule->least, ANSWER_FAILS)) {
        return;
    }
    s->run->tile[s->d] = rule->multiple ? 0 : rule->tile;
    add_pattern(s->run, ids[s->d][rule->multiple],
                "It fails only when %s is %sa multiple of %" PRId64 ": %" PRId64
                " fails, and %" PRId64 " passes.",
                names[s->d], rule->multiple ? "" : "not ", rule->tile, rule->least, passes);
}

static void report_edge(const sweep *s, int64_t passes, int64_t fails) {
    static const char *const ids[][2] = {{"m-below", "m-above"},
                                         {"n-below", "n-above"},
                                         {"k-below", "k-above"},
                                         {"group-below", "group-above"}};
    bool above = fails > passes;
    size_rule alone = {.below = above ? passes : 0, .above = above ? 0 : passes};
    /* Most mistakes need a few codes, columns or groups in order to show. */
    bool tells = s->d == DIMENSION_M
                     ? passes > 0
                     : passes >= LEAST_EDGE && (s->d != DIMENSION_GROUP || passes * 2 <= s->base.k);
    if (tells && admits_every_failure(s, &alone) && always(s, fails, ANSWER_FAILS) &&
        always(s, passes, ANSWER_PASSES)) {
        add_pattern(s->run, ids[s->d][above],
                    "It fails only when %s %c %" PRId64 ": %" PRId64 " fails, and %" PRId64
                    " passes.",
                    names[s->d], above ? '>' : '<', passes, fails, passes);
    }
}

void find_size_condition(diagnosis_run *run, const check_case *steady, case_axis d) {
    sweep s = {.run = run, .base = *steady, .d = d};
    int64_t size = case_size(steady, d);
    int64_t limit = d == DIMENSION_GROUP ? min_i64(steady->k, 256) : max_i64(256, 2 * size);
    if (!observe(&s, size)) {
        return;
    }
    for (int64_t tile = d == DIMENSION_GROUP ? LEAST_EDGE / 2 : 1; tile <= limit; tile *= 2) {
        observe(&s, tile);
        if (d != DIMENSION_GROUP) {
            observe(&s, tile + 1);
        }
        if (d != DIMENSION_GROUP && (tile < size / 8 || !case_is_large(steady))) {
            observe(&s, tile * 3);
            observe(&s, tile * 3 + 1);
        }
    }
    size_rule rule;
    do {
        if (!fit(&s, &rule)) {
            return;
        }
    } while (narrow(&s, rule.below, rule.least) || narrow(&s, rule.greatest, rule.above));
    report_edge(&s, rule.below, rule.least);
    report_edge(&s, rule.above, rule.greatest);
    if (rule.tile && d != DIMENSION_GROUP) {
        report_remainder(&s, &rule);
    }
}
