/* Whether the wrong elements keep to certain indices along one axis. */
#ifndef VERIFY_DIAGNOSIS_AXIS_H
#define VERIFY_DIAGNOSIS_AXIS_H

#include "verify/diagnosis/diagnosis_run.h"

/* A wrong weight spoils a whole column, so an index counts once in each run. */
typedef struct axis_tally {
    int64_t length;
    uint8_t *last_run; /* for each index, the last run that found it wrong; runs count from 1 */
    int64_t sightings;
} axis_tally;

typedef struct axis_words {
    const char *subject;                              /* "Only" or "Weights are wrong only at" */
    const char *plural;                               /* "columns" */
    const char *verb;                                 /* " are wrong", or "" */
    const char *tail, *last, *first, *range, *period; /* the ids */
} axis_words;

/* `a` is fit for axis_free even on failure. */
bool axis_open(diagnosis_run *run, axis_tally *a, int64_t length);
void axis_free(axis_tally *a);
void axis_mark(axis_tally *a, int64_t index, int run);

/* States a range or a period if errors at random would fit it less than once in a million. `d` is
 * the dimension that the axis runs along, or DIMENSION_COUNT. */
bool axis_report(diagnosis_run *run, const axis_tally *a, case_axis d, const axis_words *words);

#endif
