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

bool axis_open(diagnosis_run *run, axis_tally *a, int64_t length) {
    *a = (axis_tally){length, calloc((size_t)length, 1)};
    return diagnosis_run_allocated(run, a->last_run);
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

static void report_period(diagnosis_run *run, const residues *r, const axis_words *words) {
    message list = {0};
    for (int64_t first = 0; first < r->period; first++) {
        int64_t last = first;
        while (r->wrong[first] && last + 1 < r->period && r->wrong[last + 1]) {
            last++;
        }
        if (r->wrong[first]) {
            append_message(&list, "%s%" PRId64, list.text[0] ? " or " : "", first);
        }
        if (last > first) {
            append_message(&list, " to %" PRId64, last);
        }
        first = last;
    }
    add_pattern(run, words->period, "%s %s whose index mod %" PRId64 " is %s%s.", words->subject,
                words->plural, r->period, list.text, words->verb);
}

static void report_range(diagnosis_run *run, const axis_tally *a, int64_t first, int64_t last,
                         case_axis d, const axis_words *words) {
    int64_t tile = d < DIMENSION_GROUP ? run->tile[d] : 0;
    if (tile && first >= a->length - a->length % tile) {
        char letter = "MNK"[d];
        add_pattern(run, words->tail, "%s the last %c mod %" PRId64 " %s%s.", words->subject,
                    letter, tile, words->plural, words->verb);
        return;
    }
    const char *id = first == 0 ? words->first : words->range;
    if (last == a->length - 1) {
        id = words->last;
    }
    add_pattern(run, id, "%s %s %" PRId64 " to %" PRId64 " of %" PRId64 "%s.", words->subject,
                words->plural, first, last, a->length, words->verb);
}

/* Each end that is not the axis's own was free to choose its place. */
static double log_chance_of_range(const axis_tally *a, int64_t first, int64_t last) {
    return (double)a->sightings * log((double)(last - first + 1) / (double)a->length) +
           ((first > 0) + (last < a->length - 1)) * log((double)a->length);
}

bool axis_report(diagnosis_run *run, const axis_tally *a, case_axis d, const axis_words *words) {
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
        report_period(run, &best, words);
    } else {
        report_range(run, a, first, last, d, words);
    }
    return true;
}
