/* Any of a call's tensors as a matrix of values, with packed codes one by one. */
#ifndef VERIFY_DIAGNOSIS_VIEW_H
#define VERIFY_DIAGNOSIS_VIEW_H

#include "verify/diagnosis/diagnosis_run.h"
#include "verify/diagnosis/packed_matrix.h"

typedef struct view {
    qc_tensor tensor; /* has no dtype if the call lacks it */
    int64_t rows, columns;
    packed_matrix packed; /* has no bits unless the tensor is packed */
    bool transposed;      /* the view's rows are the packed matrix's columns */
} view;

/* `tensor` has the shape of the call's input or output of that name. */
view view_of(const qc_call *call, const char *name, const qc_tensor *tensor);
view input_view(const qc_call *call, const char *name);

/* Whether it holds packed scales or minima. */
static inline bool view_is_decoded(const view *v) {
    return v->packed.field.kind != FIELD_CONSTANT;
}

/* A packed code's is its unsigned field. */
double view_value(const view *v, int64_t row, int64_t column);
/* Where a packed value lies. */
bit_place view_place(const view *v, int64_t row, int64_t column);
/* Rounds a float, and keeps the low bits of an integer. */
void view_set(const view *v, int64_t row, int64_t column, double value);
/* The tensor's element in which it starts. */
int64_t view_element(const view *v, int64_t row, int64_t column);

/* One output of an attempt, beside what it should be. */
typedef struct comparison {
    const char *name;
    int32_t output;
    view expected, actual;
    const qc_tensor *bound; /* may be NULL */
    const uint8_t *mask;    /* NULL, or the elements that the judge found wrong */
    bool accepted;          /* the judge found nothing wrong with it */
    bool by_value;
    const problem *with_leeway; /* NULL unless that allows other answers than `expected` */
} comparison;

/* False if the attempt has no such output. */
bool compare_output(const attempt *a, int32_t output, comparison *c);
/* The scales or the minima that share an output with its codes. False if it has none. */
bool compare_role(const attempt *a, int32_t output, plane_role role, comparison *c);
/* The first output with a wrong element or, failing that, one that differed between calls. */
bool compare_first_wrong(const attempt *a, comparison *c);

/* A NaN equals a NaN, and -0 equals 0 only `by_value`. */
bool comparison_equal(const comparison *c, double a, double b);
double comparison_bound(const comparison *c, int64_t row, int64_t column);
bool comparison_admits(const comparison *c, int64_t row, int64_t column, double value);
bool comparison_is_wrong(const comparison *c, int64_t row, int64_t column);

/* Moves `*index`, which counts row by row, to the first wrong value from there on. */
bool comparison_next_wrong(const comparison *c, int64_t *index);

#endif
