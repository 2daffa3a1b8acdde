/* The output's config.json: the source's, brought up to date. */
#ifndef CHECKPOINT_MODEL_CONFIG_H
#define CHECKPOINT_MODEL_CONFIG_H

#include "checkpoint/output.h"

#define MODEL_CONFIG "config.json"

qc_status output_model_config(output *to, qc_error *error);

#endif
