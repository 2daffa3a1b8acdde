/* The files that travel with the weights: tokenizers, remote code, licences and whatever else the
 * model's folder holds. No list could name all that a model needs, so the rules say what to leave.
 */
#ifndef CHECKPOINT_SIDECAR_FILES_H
#define CHECKPOINT_SIDECAR_FILES_H

#include "checkpoint/output.h"

/* Copies the source's, and fills in `to->sidecars`. */
qc_status sidecars_copy(output *to, qc_error *error);

#endif
