#include "verify/diagnosis/axis.h"

#include "base/sizes.h"
#include "base/status.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MAX_PERIOD = 256,
    MAX_RUNS_NAMED = 4
};

static const double LOG_CHANCE = -13.8; /* of one in a million */

bool axis_open(inquiry *q, axis_tally *a, int64_t length) {
    *a = (axis_tally){length, calloc((size_t)length, 1)};
    return inquiry_allocated(q, a->last_run);
}

void axis_free(axis_tally *a) {
    free(a->last_run);
}

void axis_mark(axis_tally *a, int64_t index, int run) {
    a->sightings += a->last_run[index] != run;
    a->last_run[index] = (uint8_t)run;
}

/* The wrong indices' remainders. */
typedef struct residues {
    int64_t period;
    bool wrong[MAX_PERIOD];
    double log_chance;
} residues;

static residues fold(const axis_tally *a, int64_t period) {
    residues r = {.period = period};
    int64_t covered = 0;
    int runs = 0;
    for (int64_t i = 0; i < a->length; i++) {
        r.wrong[i % period] |= a->last_run[i] != 0;
    }
    for (int64_t i = 0; i < a->length; i++) {
        covered += r.wrong[i % period];
    }
    for (int64_t i = 0; i < period; i++) {
        runs += r.wrong[i] && (i == 0 || !r.wrong[i - 1]);
    }
    /* Each run of remainders was free to choose its two ends. */
    r.log_chance = runs > MAX_RUNS_NAMED
                       ? 0
                       : (double)a->sightings * log((double)covered / (double)a->length) +
                             2 * runs * log((double)period);
    return r;
}

static void state_period(inquiry *q, const residues *r, const axis_words *words) {
    statement list = {0};
    for (int64_t first = 0; first < r->period; first++) {
        int64_t last = first;
        while (r->wrong[first] && last + 1 < r->period && r->wrong[last + 1]) {
            last++;
        }
        if (r->wrong[first]) {
            state_more(&list, "%s%" PRId64, list.text[0] ? " or " : "", first);
        }
        if (last > first) {
            state_more(&list, " to %" PRId64, last);
        }
        first = last;
    }
    state_pattern(q, words->period, "%s %s whose index mod %" PRId64 " is %s%s.", words->subject,
                  words->plural, r->period, list.text, words->verb);
}

static void state_range(inquiry *q, const axis_tally *a, int64_t first, int64_t last, dimension d,
                        const axis_words *words) {
    int64_t tile = d < DIMENSION_GROUP ? q->tile[d] : 0;
    if (tile && first >= a->length - a->length % tile) {
        char letter = "MNK"[d];
        state_pattern(q, words->tail, "%s the last %c mod %" PRId64 " %s%s.", words->subject,
                      letter, tile, words->plural, words->verb);
        return;
    }
    const char *id = last == a->length - 1 ? words->last : first == 0 ? words->first : words->range;
    state_pattern(q, id, "%s %s %" PRId64 " to %" PRId64 " of %" PRId64 "%s.", words->subject,
                  words->plural, first, last, a->length, words->verb);
}

/* Each end that is not the axis's own was free to choose its place. */
static double log_chance_of_range(const axis_tally *a, int64_t first, int64_t last) {
    return (double)a->sightings * log((double)(last - first + 1) / (double)a->length) +
           ((first > 0) + (last < a->length - 1)) * log((double)a->length);
}

bool axis_state(inquiry *q, const axis_tally *a, dimension d, const axis_words *words) {
    /* Besides tiles: the codes in a word of 3, 5 or 6 bits. */
    static const int64_t periods[] = {2, 4, 5, 6, 8, 10, 16, 32, 64, 128, MAX_PERIOD};
    int64_t first = a->length;
    int64_t last = -1;
    for (int64_t i = 0; i < a->length; i++) {
        first = a->last_run[i] ? min_i64(first, i) : first;
        last = a->last_run[i] ? i : last;
    }
    if (last < 0) {
        return false;
    }
    /* A few sightings may miss the indices at an edge by luck. */
    if (log_chance_of_range(a, first, a->length - 1) < log_chance_of_range(a, first, last)) {
        last = a->length - 1;
    }
    if (log_chance_of_range(a, 0, last) < log_chance_of_range(a, first, last)) {
        first = 0;
    }
    residues best = {.log_chance = log_chance_of_range(a, first, last)};
    for (size_t i = 0; i < LENGTH(periods) && periods[i] * 2 <= a->length; i++) {
        residues r = fold(a, periods[i]);
        best = r.log_chance < best.log_chance ? r : best;
    }
    if (best.log_chance > LOG_CHANCE) {
        return false;
    }
    if (best.period) {
        state_period(q, &best, words);
    } else {
        state_range(q, a, first, last, d, words);
    }
    return true;
}
