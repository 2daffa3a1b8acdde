/* The functions with which fp8, mxfp4, mxfp8 and nvfp4 are written. format.h says what each is for.
 */
#ifndef CHECKPOINT_FORMATS_FLOATS_WRITE_H
#define CHECKPOINT_FORMATS_FLOATS_WRITE_H

#include "checkpoint/selection.h"

qc_status fp8_check_options(const qc_quantize_options *options, qc_error *error);
void fp8_suit_loaders(quantization *self);
bool fp8_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason);
layer_fit fp8_holds_lone_scale, fp8_holds_like_first;
part_maker fp8_compressed_part;
printer fp8_print_config;

/* These two serve nvfp4 too. */
qc_status check_fixed_group_size(const qc_quantize_options *options, qc_error *error);
bool choose_fixed_groups(const qc_quantize_options *options, qc_stored_layer *layer,
                         qc_error *reason);
void mx_suit_loaders(quantization *self);
part_maker mx_part_as_bytes, gpt_oss_part;
printer gpt_oss_print_config;

void nvfp4_suit_loaders(quantization *self);
qc_status nvfp4_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                         qc_error *error);
layer_fit nvfp4_holds_reciprocal;
part_maker nvfp4_compressed_part, nvfp4_modelopt_part;

#endif
