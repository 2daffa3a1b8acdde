/* The config of NVIDIA's ModelOpt, which describes fp8 and nvfp4 layers. */
#ifndef CHECKPOINT_FORMATS_MODELOPT_H
#define CHECKPOINT_FORMATS_MODELOPT_H

#include "checkpoint/format.h"

#define MODELOPT "modelopt"
#define MIXED_PRECISION "MIXED_PRECISION"
#define MODELOPT_CONFIG "hf_quant_config.json"

extern const stored_method modelopt_method;

/* Whether the config gives the module that format. */
bool modelopt_gives_format(qc_checkpoint *checkpoint, const void *config, const char *module,
                           const char *format);

void modelopt_print_config(FILE *stream, output *to);

#endif
