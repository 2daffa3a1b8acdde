/* Decides which layers `quantize` converts, and into what. */
#ifndef CHECKPOINT_SELECTION_H
#define CHECKPOINT_SELECTION_H

#include "checkpoint/conversion.h"
#include "checkpoint/quantizer.h"

typedef struct quantization {
    conversion *job;
    const checkpoint_format *format;
    qc_quantize_options options;
    quantizer tool;
    bool plan_is_stale; /* a layer's values turned out not to fit */
} quantization;

/* Also finds the format, and fills in the default width. */
qc_status check_quantize_options(quantization *self, qc_error *error);
/* Gives each of the job's layers its quantized form, or a reason to be kept. */
void select_layers(const quantization *self);
qc_status check_something_converts(const quantization *self, qc_error *error);

#endif
