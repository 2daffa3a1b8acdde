/* The `quantize` operations repeat their originals' arithmetic, which clips some groups. These
 * give such groups a scale that covers them, and leave every other group as it is. */
#ifndef CHECKPOINT_FORMATS_REFIT_H
#define CHECKPOINT_FORMATS_REFIT_H

#include <quantcheck/checkpoint.h>

/* For a layer with `q` [N, K], and `scales` and `zeros` [G, N]. It repairs a group whose weights
 * have one sign, and a group whose scale lost its precision when it was narrowed to f16. */
void refit_clipped_groups(const qc_tensor *weight, const qc_loaded_layer *layer);

/* For formats that repair their groups themselves. */

typedef struct weight_group {
    int64_t first, end; /* in the flat matrix */
    float low, high;    /* of its weights and 0 */
} weight_group;

weight_group measure_group(const qc_tensor *weight, int64_t first, int64_t count);
/* The least value of the type that is not below `value`, which is positive. */
float round_away_from_zero(qc_dtype dtype, float value);
uint8_t nearest_code(float scaled, int top);

#endif
