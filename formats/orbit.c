/* OrbitQuant's weights lie in a rotated basis, and each of its products takes other tensors, so it
 * has no groupwise layout. */
#include "formats/format.h"

const weight_format orbit_format = {
    .name = "orbit",
    .widths = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(6) | QC_BIT(8),
    .params = {{"bits", DIM_BITS},
               {"group_size", DIM_GROUP_SIZE},
               {"out_features", DIM_N},
               {"in_features", DIM_K},
               {"count", DIM_COUNT},
               {"dtype", DIM_DTYPE}},
    .serving_dtype = QC_BF16, /* the activations of diffusion models overflow f16 */
};
