/* The files that travel with the weights: configs, tokenizers, remote code and licences. */
#ifndef CHECKPOINT_COMPANIONS_H
#define CHECKPOINT_COMPANIONS_H

#include "checkpoint/formats/format.h"

/* Whether an entry of a folder is copied along, by its name. */
bool is_companion(const char *name);

/* Copies the source's config.json, brought up to date. */
qc_status output_model_config(output *to, qc_error *error);
/* Copies the others. */
qc_status output_companions(output *to, qc_error *error);

#endif
