/* The rows of W that share a scale, as a dimension of a case, in the formats that have one. */
#ifndef VERIFY_BLOCK_ROWS_H
#define VERIFY_BLOCK_ROWS_H

#include "formats/format.h"
#include "verify/suite.h"

enum {
    ALL_ROWS = -1
};

/* The heights that the kernel is offered, which end at a 0 or at QC_MAX_BLOCK_HEIGHTS. There are
 * none unless the target's operation has the parameter. */
const int32_t *block_heights_of(const target *t);

/* Gives a case that has its sizes one of those heights, unless it has one. */
void fit_block_rows(const target *t, check_case *c);

/* Sets `block_rows` and `whole_columns`. */
void set_block_rows(const target *t, const check_case *c, layer_dims *dims);

/* Whether `takes` holds for the case, or else for the case with another of the heights, which it
 * then keeps. */
bool takes_at_some_height(const target *t, check_case *c,
                          bool (*takes)(const target *t, const check_case *c));

#endif
