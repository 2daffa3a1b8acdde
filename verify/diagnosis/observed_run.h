/* One run of the kernel, kept as evidence for and against candidates. */
#ifndef VERIFY_DIAGNOSIS_OBSERVED_RUN_H
#define VERIFY_DIAGNOSIS_OBSERVED_RUN_H

#include "verify/diagnosis/call_model.h"

typedef struct checked_element {
    int32_t output; /* an index into the run's comparisons */
    bool wrong;
    int64_t row, column;
} checked_element;

typedef struct observed_run {
    attempt attempt;
    problem earlier;
    call_model model, earlier_model;
    bool fails;
    comparison outputs[QC_MAX_OUTPUTS + ROLE_COUNT]; /* one tensor may hold several roles */
    int32_t output_count;
    /* The elements that a candidate is held to, a wrong one first: all of them, unless the case is
     * large, and then an even sample of the wrong ones and of the others. */
    checked_element *elements;
    size_t element_count;
    /* Leaving out NaN and poison, which too many mistakes give to be evidence of one. */
    size_t wrong_count;
    size_t nan_count; /* the wrong ones that are NaN even with no NaN around the tensors */
    /* Of the wrong elements, in the last match: all that were compared, and the vague ones. */
    size_t compared_count, vague_count;
    /* Its sums are not exact, so a candidate need only come close to its wrong elements. */
    bool inexact;
} observed_run;

/* NULL if the case cannot be run or judged. A case that still fails with finite values in its
 * output and margins beforehand is shown so, since NaN hides what a kernel did with them. */
observed_run *observed_run_make(diagnosis_run *run, const check_case *c);
/* `e` may be NULL. */
void observed_run_free(observed_run *e);

/* The rows and columns of an output in which anything is wrong. */
typedef struct wrong_area {
    uint8_t *rows, *columns;
} wrong_area;

/* Whether the candidate gives the kernel's values: everywhere or, unless it is NULL, within
 * `where`. */
bool observed_run_matches(observed_run *e, const candidate *tried, const wrong_area *where);

#endif
