/* Calls in which each output has a single term. A row of x that is 1 at k and 0 elsewhere gives
 * W[:, k] as the kernel has it, and a column with one weight gives x[:, k] likewise. */
#ifndef VERIFY_DIAGNOSIS_READOUT_H
#define VERIFY_DIAGNOSIS_READOUT_H

#include "verify/diagnosis/product.h"

typedef enum operand_side {
    SIDE_WEIGHTS,
    SIDE_X,
    SIDE_COUNT
} operand_side;

/* The output [m, n], whose only term is that of input k. */
typedef struct reading {
    int32_t m, n, k;
    float actual, expected;
} reading;

/* It points into itself, so it must not be moved. */
typedef struct readout {
    operand_side side;
    problem problem;
    call_model model;
    qc_dtype dtype; /* of the output */
    double lone_x;  /* by which each weight is read: 1, unless the kernel quantizes x */
    reading *readings;
    size_t count, wrong_count;
    bool has_nan; /* which may come from anywhere in its row */
} readout;

/* How many inputs a readout of the case's weights covers: all K, unless that costs too much. */
int64_t readout_input_count(const check_case *c);

/* Each returns NULL unless the case is a product with an exact answer that the kernel runs. The
 * bias and the tokens' norms are made neutral unless `keeps_epilogue`. */
readout *readout_of_weights(diagnosis_run *run, const check_case *c, bool keeps_epilogue);
/* An operation that outputs the weights is its own readout, of one row. */
readout *readout_of_decoder(diagnosis_run *run, const check_case *c);
/* Reads back the x of the case's probe. */
readout *readout_of_x(diagnosis_run *run, const check_case *c);
/* `r` may be NULL. */
void readout_free(readout *r);

static inline bool reading_is(const reading *at, float value) {
    return at->actual == value || (isnan(at->actual) && isnan(value));
}

static inline bool reading_is_wrong(const reading *at) {
    return !reading_is(at, at->expected);
}

/* -1 unless the output has exactly one weight. */
int64_t input_of_only_weight(const call_model *s, int64_t n);

term reading_term(const readout *r, const reading *at);
/* The output that a term gives, which a hypothesis may have changed on the side that is read. */
float reading_value(const readout *r, const candidate *tried, const reading *at,
                    const term *changed);

#endif
