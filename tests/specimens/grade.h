/* What the checker makes of a specimen. Patterns that only give sizes and places are not graded. */
#ifndef TESTS_SPECIMENS_GRADE_H
#define TESTS_SPECIMENS_GRADE_H

#include "tests/specimens/specimen.h"

typedef struct grade {
    bool failed;    /* the checker found a fault */
    bool named;     /* it gave a cause or a pattern that the specimen lists */
    bool has_cause; /* it gave a cause that the specimen lists */
    bool misnamed;  /* it gave a cause, or a condition, that the specimen does not list */
    /* Its outputs had wrong values that it computed: neither unwritten nor the work of a race. */
    bool miscalculates;
    char said[512];
} grade;

typedef struct specimen_set {
    const char *plugin;
    const char *device;
    const specimen *const *faulty; /* each ends with NULL */
    const specimen *const *sound;
} specimen_set;

/* Loads a plug-in of specimens, to list them. */
qc_status specimen_set_open(const char *plugin, specimen_set *set, qc_error *error);

/* Runs the checker on the specimen, in a worker: the default run, or a quick one. */
qc_status grade_specimen(const specimen_set *set, const specimen *s, uint64_t seed, bool quick,
                         grade *result, qc_error *error);

#endif
