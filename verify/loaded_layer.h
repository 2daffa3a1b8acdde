/* A checkpoint's layer, as its format's description sees it. */
#ifndef VERIFY_LOADED_LAYER_H
#define VERIFY_LOADED_LAYER_H

#include "formats/format.h"

#include <quantcheck/checkpoint.h>

/* `layer` points into `loaded`. QC_ERROR_UNSUPPORTED unless its format is groupwise. */
qc_status loaded_layer_lay_out(const qc_loaded_layer *loaded, packed_layer *layer, qc_error *error);

#endif
