/* All that the audit needs to know of a case, gathered in a few passes over x and one over W.
 *
 * The sum of an output's |x * w| is at most that of |x| times the largest weight of each channel,
 * and at most that of |w| times the largest x of each channel. The first is tight for a sparse x
 * and the second for a sparse W, and neither costs M * N * K. */
#ifndef VERIFY_PROBES_SCALED_SURVEY_H
#define VERIFY_PROBES_SCALED_SURVEY_H

#include "verify/probes/scaled/audit.h"

/* Of the values that are not 0. If there are none, `finest` and `least` are infinite. */
typedef struct magnitude_range {
    float finest, least, greatest;
    uint32_t bits; /* of them all, or-ed together */
} magnitude_range;

magnitude_range range_of(const float *values, int64_t count);

typedef struct case_survey {
    magnitude_range x, x_levels, x_scales, x_block_sums;
    magnitude_range live_x; /* without the channels in which every weight is 0 */
    magnitude_range weights, levels, scales, bias;
    uint32_t part_bits;
    double greatest_part;

    /* The most of any output, in its units. */
    double terms, parts, carried, x_zero_terms, span_terms, bias_units;
    double greatest_unit;
    int64_t term_count, part_count;
    bool has_x_zeros;

    /* The greatest sum of magnitudes in a row of x. */
    double row_total, live_row_total;
} case_survey;

case_survey survey_case(const probe_operands *o);

#endif
