/* Weights that are not quantized. The quantizers of x need no weight, so they belong here too. */
#include "formats/format.h"

const weight_format dense_format = {
    .name = "dense", .scale_rules = {"floor", "up", "even"}, .serving_dtype = QC_F16};
