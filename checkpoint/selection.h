/* Decides which layers `quantize` converts, and into what. */
#ifndef CHECKPOINT_SELECTION_H
#define CHECKPOINT_SELECTION_H

#include "checkpoint/conversion.h"
#include "checkpoint/quantizer.h"

struct quantization {
    conversion *job;
    const checkpoint_format *format;
    qc_quantize_options options;
    quantizer tool;
    bool plan_is_stale; /* a layer's values turned out not to fit */
    bool *included;     /* for each layer, whether the user asked for it by name */
};

/* Also finds the format, and fills in the default width. */
qc_status check_quantize_options(quantization *self, qc_error *error);
/* Gives each of the job's layers its quantized form, or a reason to be kept. */
qc_status select_layers(quantization *self, qc_error *error);
/* Gives a layer that reason, unless it has one or was asked for. Returns whether it did. */
bool keep_by_default(const quantization *self, size_t index, const char *reason);
qc_status check_something_converts(const quantization *self, qc_error *error);

#endif
