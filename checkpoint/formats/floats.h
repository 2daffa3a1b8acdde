/* What the formats of small floats share, whichever tool stored them. */
#ifndef CHECKPOINT_FORMATS_FLOATS_H
#define CHECKPOINT_FORMATS_FLOATS_H

#include "checkpoint/groupwise.h"

#define FP8_METHOD "fp8"
#define MXFP8_METHOD "mxfp8"
#define GPT_OSS_METHOD "mxfp4"

enum {
    MXFP4_BLOCK_BYTES = 16
};

extern const stored_method fp8_method, gpt_oss_method, mxfp8_method;

/* Makes a part stand for its first bytes under another dtype and shape, which is how it loads. */
bool relabel_part(qc_checkpoint *checkpoint, layer_entry *layer, int index, qc_tensor view);
/* Most tools store E8M0 scales as U8. */
bool relabel_bytes_as_e8m0(qc_checkpoint *checkpoint, layer_entry *layer, int index);
/* A scale for the whole tensor may have any rank. It is relabelled to have `rank`. */
bool expect_lone_scale(qc_checkpoint *checkpoint, layer_entry *layer, int index, int32_t rank);

/* Each takes N, K and the width from a matrix of codes, and refuses other floats by name. */
bool size_e4m3_codes(qc_checkpoint *checkpoint, const stored_tensor *codes, layer_dims *dims);
bool size_e2m1_codes(qc_checkpoint *checkpoint, const stored_tensor *codes, layer_dims *dims);

/* Whether a module whose codes would be NAME.weight is not simply dense. */
bool has_codes_or_scale(const qc_checkpoint *checkpoint, const char *name);

/* Claims the tensors that only serve to quantize activations or the KV cache. What we write does
 * neither, so its loaders would not expect them. */
void claim_scales_of_activations(qc_checkpoint *checkpoint, const cJSON *config);

#endif
