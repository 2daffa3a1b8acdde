/* Weights that are not quantized. */
#include "formats/format.h"

const weight_format dense_format = {.name = "dense", .serving_dtype = QC_F16};
