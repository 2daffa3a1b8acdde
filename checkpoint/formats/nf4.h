/* The 4-bit layers of bitsandbytes. Each describes itself, in a tensor that holds JSON. */
#ifndef CHECKPOINT_FORMATS_NF4_H
#define CHECKPOINT_FORMATS_NF4_H

#include "checkpoint/selection.h"
#include "formats/nf4.h"

#define BITSANDBYTES "bitsandbytes"

/* The parts that follow the format's own tensors. */
enum {
    NF4_TABLE = NF4_ABSMAX + 1,
    NF4_STATE,
    NF4_NESTED_ABSMAX,
    NF4_NESTED_TABLE
};

/* "nf4" or "fp4". */
static inline const char *nf4_quant_type(const qc_stored_layer *layer) {
    return layer->variant && *layer->variant ? layer->variant : "nf4";
}

/* The 16 levels of the layer's quant type. */
void nf4_levels(const qc_stored_layer *layer, float levels[TABLE_LEVELS]);

qc_status nf4_check_options(const qc_quantize_options *options, qc_error *error);
void nf4_suit_loaders(quantization *self);
bool nf4_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason);
part_maker nf4_part_to_write;
printer nf4_print_config;

#endif
