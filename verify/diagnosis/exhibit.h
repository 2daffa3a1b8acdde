/* One run of the kernel, kept as evidence for and against guesses. */
#ifndef VERIFY_DIAGNOSIS_EXHIBIT_H
#define VERIFY_DIAGNOSIS_EXHIBIT_H

#include "verify/diagnosis/scene.h"

typedef struct place {
    int32_t output; /* an index into the exhibit's comparisons */
    bool wrong;
    int64_t row, column;
} place;

typedef struct exhibit {
    attempt attempt;
    problem earlier;
    scene scene, earlier_scene;
    bool fails;
    comparison outputs[QC_MAX_OUTPUTS];
    int32_t output_count;
    /* The elements that a guess is held to, a wrong one first: all of them, unless the case is
     * large, and then an even sample of the wrong ones and of the others. */
    place *places;
    size_t place_count;
    /* Leaving out NaN and poison, which too many mistakes give to be evidence of one. */
    size_t wrong_count;
    /* Its sums are not exact, so a guess need only come close to its wrong elements. */
    bool inexact;
} exhibit;

/* NULL if the case cannot be run or judged. A case that still fails with finite values in its
 * output and margins beforehand is shown so, since NaN hides what a kernel did with them. */
exhibit *exhibit_make(inquiry *q, const check_case *c);
/* `e` may be NULL. */
void exhibit_free(exhibit *e);

/* The rows and columns of an output in which anything is wrong. */
typedef struct region {
    uint8_t *rows, *columns;
} region;

/* Whether the guess gives the kernel's values: everywhere or, unless it is NULL, within `where`. */
bool exhibit_bears_out(exhibit *e, const guess *g, const region *where);

#endif
