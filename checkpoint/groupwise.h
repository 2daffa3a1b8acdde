/* What the groupwise formats share: their tensors are held to the description in formats/. */
#ifndef CHECKPOINT_GROUPWISE_H
#define CHECKPOINT_GROUPWISE_H

#include "checkpoint/format.h"
#include "formats/format.h"

/* Fills in the sizes, the width and the dtype of `layer->info` from `dims`, and logs unless each
 * part has the dtype and shape that the format then gives it. A wrong shape is a problem of the
 * kind `misfit`. `stored_otherwise` has the QC_BIT of each part that the caller has checked. */
bool expect_layout(qc_checkpoint *checkpoint, layer_entry *layer, const layer_dims *dims,
                   const problem_kind *misfit, uint32_t stored_otherwise);

/* The size of the groups where `scales` has `groups` of them for a row of `k` weights. Unless they
 * divide the row, it logs that and returns 0. */
int64_t size_of_even_groups(qc_checkpoint *checkpoint, const stored_tensor *scales, int64_t groups,
                            int64_t k);

#endif
