/* The sums from which two matrices' distance, and what their formats explain of it, follow. */
#ifndef CHECKPOINT_COMPARE_TALLY_H
#define CHECKPOINT_COMPARE_TALLY_H

#include "checkpoint/compare/rows.h"

/* The mean squared error of rounding to whole numbers. */
#define STEP_VARIANCE (1.0 / 12)

/* Over some weights a of A and b of B. */
typedef struct sums {
    double energy[SIDES]; /* of a * a, and of b * b */
    double product;       /* of a * b */
    double lost;          /* of (b - a)^2 */
    double drift;         /* of b - a */
    double noise[SIDES];  /* of the squared error that each side's rounding and clipping explain */
    double blank[SIDES];  /* of (b - a)^2 where that side's step is zero */
    double step_energy[SIDES], drift_in_steps[SIDES]; /* of step^2, and of (b - a) * step */
} sums;

typedef struct line_sums {
    double energy[SIDES], product;
} line_sums;

typedef enum axis {
    ROWS,
    COLUMNS,
    AXES
} axis;

enum {
    SKETCH_WEIGHTS = 64
};

/* It starts as zeros, and is fit for tally_free at any time. */
typedef struct pair_tally {
    sums total;
    int64_t lengths[AXES];
    line_sums *lines[AXES]; /* those of the columns are NULL unless they were asked for */
    struct row_error {
        double lost, noise;
    } * row_errors;
    int finer_side;
    double allowance; /* a relative error that is expected besides the formats' */
    float sketches[SIDES][SKETCH_WEIGHTS]; /* the first weights, to find a misplaced layer by */
    /* Of the first side that has a NaN or an infinity. */
    int64_t not_finite, first_not_finite;
    int not_finite_side;
} pair_tally;

/* Two weights with the same number of columns, of which the rows that both have are compared. */
typedef struct pairing {
    weight_view views[SIDES];
    double allowance;
} pairing;

enum {
    FIRST_BAND_ONLY = 1,
    WITH_COLUMNS = 2
};

typedef struct meter {
    row_reader readers[SIDES];
    qc_progress progress;
    int64_t done, total; /* weights */
} meter;

/* The side with more bits, or else A. Factors are fitted and applied to it, since the other's noise
 * would bias them, and they would magnify it. */
int finer_side(const pairing *pair);
/* The rows of the first band, which is a sample of about a million weights. */
int64_t band_rows(const weight *of);
/* Replaces what `result` held. The readers are left with the last band. */
qc_status measure(meter *self, const pairing *pair, unsigned flags, pair_tally *result,
                  qc_error *error);
void tally_free(pair_tally *self);

/* |B - A| / |A|, and what the two formats would explain. */
double tally_error(const pair_tally *self);
double tally_expected(const pair_tally *self);
/* Whether so large an error is far beyond that. */
bool tally_exceeds(const pair_tally *self, double error);
/* Whether the tally shows anything that rounding does not explain. */
bool tally_is_faulty(const pair_tally *self);
/* Whether a quantized side has scales of zero where the other has weights. */
bool tally_has_lost_scales(const pair_tally *self, int side);
/* Whether the row's error is far beyond its own rounding, and that of the mean row. */
bool tally_row_is_faulty(const pair_tally *self, int64_t row);

/* The best f in b = f * a, over the whole matrix. */
double tally_slope(const pair_tally *self);
/* The same for one row or column; 1 unless it is positive. */
float tally_line_slope(const pair_tally *self, axis along, int64_t line);
/* The error once each row or column has such a factor f. NULL stands for their own slopes. */
double tally_error_with(const pair_tally *self, axis along, const float *factors);

#endif
