/* The `quantize` operations repeat their originals' arithmetic, which clips some groups. These
 * give such groups a scale that covers them, and leave every other group as it is. */
#ifndef CHECKPOINT_FORMATS_REFIT_H
#define CHECKPOINT_FORMATS_REFIT_H

#include <quantcheck/checkpoint.h>

/* For a layer with `q`, `scales` and `zeros`. It repairs a symmetric group with no negative
 * weight, and a group whose scale lost its precision when it was narrowed to f16. */
void gptq_refit_groups(const qc_tensor *weight, const qc_loaded_layer *layer);

/* For a packed layer. It repairs a group whose subnormal scale was rounded down. */
void dashq_refit_groups(const qc_tensor *weight, const qc_loaded_layer *layer);

#endif
