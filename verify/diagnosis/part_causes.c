/* Naming a mistake that keeps to a part of W or of x, or that depends on their values. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/candidates.h"
#include "verify/diagnosis/steps.h"
#include "verify/diagnosis/wrong_part.h"

#include <stdlib.h>

enum {
    /* Wrong readings that a hypothesis has to give: if it holds throughout the part, and if it
     * holds only in some places of it. */
    MIN_READINGS = 8,
    MIN_SCATTERED_READINGS = 32
};

/* An error up to this share of the largest value in its row is a loss of precision. It is half a
 * step of a 4-bit grid, with a margin. */
static const double SMALL_SHARE = 1.0 / 12;

static bool reproduces(const candidate *tried, const evidence_list *list) {
    for (const evidence *e = list->items; e < list->items + list->count; e++) {
        term t = reading_term(e->from, e->at);
        if (tried->hypothesis->term) {
            tried->hypothesis->term(&e->from->model, tried, &t);
        }
        if (!reading_is(e->at, reading_value(e->from, tried, e->at, &t))) {
            return false;
        }
    }
    return true;
}

typedef struct part_search {
    const wrong_part *part;
    candidate_list throughout, scattered;
} part_search;

static void consider(void *context, const candidate *tried) {
    part_search *search = context;
    const wrong_part *part = search->part;
    /* A mistake that comes and goes with the data, at one element, only resembles the real one. */
    if (reproduces(tried, &part->wrong) && reproduces(tried, &part->right_by_data)) {
        candidate_list_add(
            part->run, reproduces(tried, &part->right) ? &search->throughout : &search->scattered,
            tried);
    }
}

/* A single term shows nothing of how terms are summed, and a rounded result looks like a narrow
 * sum. So of those two tables, only what changes an operand is tried. */
static bool shows_in_one_term(const hypothesis_table *t, const hypothesis *row) {
    return row->term || (t == &parameter_hypotheses && row->epilogue);
}

/* A kernel that moves x reads out other weights than those asked for, which is not modelled. */
static bool can_fit_part(const wrong_part *part, const hypothesis_table *t, const hypothesis *row) {
    return (part->readouts[0]->model.traits & t->covers) && shows_in_one_term(t, row) &&
           hypothesis_applies(row, &part->readouts[0]->model) && !row->needs_whole_output &&
           !((row->moves_x || t == &x_hypotheses) && part->side == SIDE_WEIGHTS);
}

bool fit_hypotheses(const wrong_part *part, message *cause) {
    if (part->wrong.count < MIN_READINGS) {
        return false;
    }
    const call_model *s = &part->readouts[0]->model;
    part_search search = {part};
    for (const hypothesis_table *const *t = hypothesis_tables; *t; t++) {
        for (const hypothesis *row = (*t)->rows; row->id; row++) {
            if (can_fit_part(part, *t, row)) {
                each_candidate(part->run, s, *t, row, consider, &search);
            }
        }
    }
    const candidate_list *best = &search.throughout;
    if (best->count == 0 && part->telling_count >= MIN_SCATTERED_READINGS) {
        best = &search.scattered;
    }
    /* Values that are all 0 are evidence only if the hypothesis also spares some. */
    bool founded = part->telling_count >= MIN_READINGS || part->right.count > part->wrong.count;
    bool named = founded && name_cause(s, best, cause);
    free(search.throughout.items);
    free(search.scattered.items);
    return named;
}

static bool is_term_times(const evidence_list *list, double factor) {
    for (const evidence *e = list->items; e < list->items + list->count; e++) {
        term t = reading_term(e->from, e->at);
        t.weight = factor * term_weight(&e->from->model, &sound_candidate, &t);
        t.has_weight = true;
        if (reading_value(e->from, &sound_candidate, e->at, &t) != e->at->actual) {
            return false;
        }
    }
    return true;
}

/* Whether a wrong output has terms that are right, so that it is not itself lost or doubled. The
 * least and greatest such inputs go to `first` and `last`. */
static bool has_right_terms(const wrong_part *part, int32_t *first, int32_t *last) {
    const readout *r = part->readouts[0];
    *first = INT32_MAX;
    *last = -1;
    for (const reading *at = r->readings; at < r->readings + r->count; at++) {
        if (!part->marked[DIMENSION_K][at->k] && part->marked[DIMENSION_N][at->n] &&
            part->marked[DIMENSION_M][at->m] && at->expected != 0) {
            *first = (int32_t)min_i64(*first, at->k);
            *last = (int32_t)max_i64(*last, at->k);
        }
    }
    return *last >= 0;
}

static bool holds_throughout(const wrong_part *part, double factor) {
    return is_term_times(&part->wrong, factor) && is_term_times(&part->right, factor);
}

bool fit_lost_or_doubled_terms(const wrong_part *part, message *cause) {
    int32_t first_right = 0;
    int32_t last_right = 0;
    if (part->wrong.count < MIN_READINGS || !has_right_terms(part, &first_right, &last_right)) {
        return false;
    }
    if (holds_throughout(part, 2)) {
        set_message(cause, "term-doubled", "Some terms are counted twice.");
        return true;
    }
    /* If only late terms are kept, each slice of K may have overwritten the sum. */
    if (!holds_throughout(part, 0) || 2 * first_right >= part->lengths[DIMENSION_K]) {
        return false;
    }
    /* One lost term at the end may as well be the last of each long tile. */
    const uint8_t *lost = part->marked[DIMENSION_K];
    if (memchr(lost, 1, (size_t)last_right) || !lost[part->lengths[DIMENSION_K] - 2]) {
        set_message(cause, "term-lost", "Some terms are left out.");
    } else {
        set_message(cause, "k-tail-lost", "The last terms are left out.");
    }
    return true;
}

/* The largest value in the row of x or of W, in the units of the reading. */
static double largest_beside(const evidence *e) {
    reading other = *e->at;
    term own = reading_term(e->from, e->at);
    double largest = 0;
    for (other.k = 0; other.k < e->from->model.k; other.k++) {
        term t = reading_term(e->from, &other);
        largest = fmax(largest, fabs(e->from->side == SIDE_X
                                         ? t.x
                                         : term_weight(&e->from->model, &sound_candidate, &t)));
    }
    own.x = own.weight = largest;
    own.has_weight = true;
    return fabs((double)reading_value(e->from, &sound_candidate, e->at, &own));
}

typedef struct error_sizes {
    double largest_share; /* of the largest value in the row */
    bool has_small_value; /* which clipping would have spared */
    bool has_whole_step;  /* an error of a whole step, where the scale is a power of two */
} error_sizes;

/* Finding a row's largest value costs K terms, so a sample of the readings is measured. */
static error_sizes measure_errors(const wrong_part *part) {
    enum {
        MEASURED = 256
    };
    error_sizes sizes = {0};
    size_t step = part->wrong.count / MEASURED + 1;
    for (size_t i = 0; i < part->wrong.count; i += step) {
        const evidence *e = &part->wrong.items[i];
        double error = fabs((double)e->at->actual - (double)e->at->expected);
        double largest = largest_beside(e);
        term t = reading_term(e->from, e->at);
        double scale = fabs(t.scale * t.super_scale);
        double share = error / largest;
        sizes.largest_share = isnan(share) ? INFINITY : fmax(sizes.largest_share, share);
        sizes.has_small_value |= 2 * fabs((double)e->at->expected) < largest;
        sizes.has_whole_step |= e->from == part->readouts[0] && 2 * error > scale;
    }
    return sizes;
}

bool fit_lost_precision(const wrong_part *part, message *cause) {
    if (part->wrong.count < MIN_SCATTERED_READINGS) {
        return false;
    }
    error_sizes sizes = measure_errors(part);
    bool of_x = part->side == SIDE_X;
    bool lost = wrong_part_is_lost(part);
    bool is_small = sizes.largest_share <= SMALL_SHARE && sizes.has_small_value;
    bool fits = of_x ? lost || is_small : is_small && (lost || !sizes.has_whole_step);
    if (!fits) {
        return false;
    }
    const char *operand = of_x ? "x" : "W";
    if (lost) {
        set_message(cause, "term-lost",
                    "Some values of %s are left out, of up to %.2g of their row's largest.",
                    operand, sizes.largest_share);
    } else {
        set_message(
            cause, "detour",
            "%s passes through a coarser form, which moves values by up to %.2g of their row's "
            "largest.",
            operand, sizes.largest_share);
    }
    return true;
}

static bool is_about_precision(const message *cause) {
    return strcmp(cause->id, "detour") == 0 || strcmp(cause->id, "clipping") == 0;
}

static bool part_has(const wrong_part *part, uint32_t traits) {
    return part->readout_count > 0 && model_has(&part->readouts[0]->model, traits);
}

/* A fault on one side often spoils the other's readings too. The order tries first what only one
 * side can explain. Returns the part that was explained, or NULL. */
static const wrong_part *explain_either(const wrong_part *weights, const wrong_part *x,
                                        message *cause) {
    const wrong_part *const sides[] = {x, weights};
    if (fit_missed_peaks(x, cause)) {
        return x;
    }
    for (size_t i = 0; i < LENGTH(sides); i++) {
        const wrong_part *other = sides[1 - i];
        message found;
        /* A narrow sum rounds both operands alike, and so is no mistake in either. */
        if ((fit_hypotheses(sides[i], &found) &&
             (!is_about_precision(&found) || other->wrong.count == 0)) ||
            fit_row_or_parameter_source(sides[i], &found)) {
            *cause = found;
            return sides[i];
        }
    }
    for (size_t i = 0; i < LENGTH(sides); i++) {
        if (fit_whole_operand_source(sides[i], cause)) {
            return sides[i];
        }
    }
    /* One-hot rows of x also seem lost when they are replaced by other rows, or when a
     * quantizer misses their one value. */
    bool x_is_replaced =
        wrong_part_is_lost(weights) &&
        (x->telling_count > 0 || (part_has(weights, QUANTIZES_X) && !wrong_part_is_lost(x)));
    if (!x_is_replaced && fit_lost_or_doubled_terms(weights, cause)) {
        return weights;
    }
    if (fit_decoded_values(weights, x, cause)) {
        return weights;
    }
    if (weights->wrong.count == 0 && fit_x_scales(x, cause)) {
        return x;
    }
    for (size_t i = 0; i < LENGTH(sides); i++) {
        const wrong_part *other = sides[1 - i];
        bool is_meant_to_be_coarse = sides[i] == x && part_has(x, HAS_X_SCALES);
        if (other->readout_count > 0 && other->wrong.count == 0 && !is_meant_to_be_coarse &&
            fit_lost_precision(sides[i], cause)) {
            return sides[i];
        }
    }
    return !part_has(weights, QUANTIZES_X) && fit_group_values(weights, cause) ? weights : NULL;
}

/* Turns an option on or off, if the case still fails then. */
static void prefer_option(diagnosis_run *run, check_case *c, const char *name, bool on) {
    const char *const *options = run->target->suite->options;
    check_case other = *c;
    for (int option = 0; options && options[option]; option++) {
        if (strcmp(options[option], name) == 0) {
            other.options = on ? c->options | QC_BIT(option) : c->options & ~QC_BIT(option);
        }
    }
    if (other.options != c->options && diagnosis_run_ask(run, &other) == ANSWER_FAILS) {
        *c = other;
    }
}

bool find_cause_in_part(diagnosis_run *run, const check_case *large) {
    bool has_history = large->scenario >= SCENARIO_NEW_WEIGHTS && !run->warm_up_calls;
    if (has_history || large->strided || large->view != VIEW_NONE || large->n == 0) {
        return false;
    }
    check_case c = *large;
    /* With act-order, a wrong group has other inputs on each seed. */
    prefer_option(run, &c, "shard", false);
    prefer_option(run, &c, "act-order", false);
    /* One zero point cannot show what is done with the others. */
    prefer_option(run, &c, "asymmetric", true);
    wrong_part weights;
    wrong_part x;
    message cause;
    wrong_part_read(run, &c, SIDE_WEIGHTS, &weights);
    wrong_part_read(run, &c, SIDE_X, &x);
    const wrong_part *explained = explain_either(&weights, &x, &cause);
    /* A search that was cut short may have missed a rival. */
    bool named = explained && diagnosis_run_goes_on(run);
    if (named) {
        append_message(&cause, " That accounts for the errors when %s were read one by one, in ",
                       explained == &x ? "values of x" : "weights");
        wrong_part_describe(explained, &cause);
        append_message(&cause, ".");
        run->diagnosis->cause = cause;
        run->placed = true;
    } else {
        report_common_traits(weights.wrong.count > 0 ? &weights : &x);
    }
    wrong_part_free(&weights);
    wrong_part_free(&x);
    return named;
}
