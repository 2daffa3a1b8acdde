/* The part of W, or of x, that several readouts of one shape find wrong, and the ways to explain
 * it. A mistake may keep to one group, one tile or a few rows, so it is fitted to that part alone.
 */
#ifndef VERIFY_DIAGNOSIS_WRONG_PART_H
#define VERIFY_DIAGNOSIS_WRONG_PART_H

#include "verify/diagnosis/readout.h"

enum {
    MAX_READOUTS = 16,
    TERM_AXES = DIMENSION_K + 1
};

typedef struct evidence {
    const readout *from;
    const reading *at;
} evidence;

typedef struct evidence_list {
    evidence *items;
    size_t count;
} evidence_list;

typedef struct wrong_part {
    diagnosis_run *run;
    operand_side side;
    readout *readouts[MAX_READOUTS];
    size_t readout_count;
    size_t wrong_count, read_count;
    /* For each row, output and input: whether any of its readings is wrong. */
    int64_t lengths[TERM_AXES];
    uint8_t *marked[TERM_AXES];
    /* Even samples of the wrong readings, and of the right ones that are marked on every axis. */
    evidence_list wrong, right;
    /* Likewise, the right ones at an element that was wrong with other data. */
    evidence_list right_by_data;
    uint8_t *wrong_elements; /* a bit for each element of the operand */
    /* The wrong ones that are finite and not 0. Too many mistakes give the others. */
    size_t telling_count;
} wrong_part;

/* `part` is fit for wrong_part_free, and empty if nothing could be read. */
void wrong_part_read(diagnosis_run *run, const check_case *c, operand_side side, wrong_part *part);
void wrong_part_free(wrong_part *part);

int32_t reading_index(const reading *at, case_axis d);
/* Whether the part has wrong readings, all of them 0 but for the bias. */
bool wrong_part_is_lost(const wrong_part *part);
/* Adds where the part lies to a sentence, such as "inputs 0 to 3, 17 of the 257 outputs". */
void wrong_part_describe(const wrong_part *part, message *s);

/* Each returns whether it wrote a cause. */
bool fit_hypotheses(const wrong_part *part, message *cause);
/* An operand, or its scale, comes from another index, which may be any for each wrong one. */
bool fit_row_or_parameter_source(const wrong_part *part, message *cause);
bool fit_whole_operand_source(const wrong_part *part, message *cause);
bool fit_lost_or_doubled_terms(const wrong_part *part, message *cause);
bool fit_lost_precision(const wrong_part *part, message *cause);
/* Each code, or each pattern of a stored scale or minimum, stands for some other number. */
bool fit_decoded_values(const wrong_part *part, const wrong_part *x, message *cause);
/* Each group has a scale or a minimum of its own, which may be any. */
bool fit_group_values(const wrong_part *part, message *cause);
/* These two are for a quantized x. In the first, each of its blocks may have any scale, or any
 * zero point. */
bool fit_x_scales(const wrong_part *part, message *cause);
bool fit_missed_peaks(const wrong_part *part, message *cause);

/* States what the wrong readings have in common. */
void report_common_traits(const wrong_part *part);

#endif
