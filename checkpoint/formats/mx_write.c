#include "base/status.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/transformers.h"
#include "formats/mx.h"

#include <inttypes.h>

void gpt_oss_print_config(FILE *stream, output *to) {
    fputs("{\n    \"quant_method\": \"" GPT_OSS_METHOD "\",\n    \"modules_to_not_convert\": ",
          stream);
    print_json_strings(stream, dense_layers_and_head(to), 4);
    fputs("\n  }", stream);
}

/* The loaders of both layouts want the scales as U8. */
qc_tensor mx_part_as_bytes(const output *to, const qc_loaded_layer *layer, int index,
                           part_buffer *buffer) {
    (void)to, (void)buffer;
    qc_tensor tensor = *qc_loaded_tensor(layer, format_find(layer->info.format)->tensors[index]);
    tensor.dtype = index == MX_SCALES ? QC_U8 : tensor.dtype;
    return tensor;
}

qc_tensor gpt_oss_part(const output *to, const qc_loaded_layer *layer, int index,
                       part_buffer *buffer) {
    qc_tensor tensor = mx_part_as_bytes(to, layer, index, buffer);
    if (index == MX_CODES) {
        tensor.shape[1] /= MXFP4_BLOCK_BYTES;
        tensor.shape[tensor.rank++] = MXFP4_BLOCK_BYTES;
    }
    return tensor;
}

void mx_suit_loaders(quantization *self) {
    suit_compressed_floats(self, self->options.bits == NIBBLE_BITS);
}

qc_status check_fixed_group_size(const qc_quantize_options *options, qc_error *error) {
    int64_t size = format_usual_group_size(format_find(options->format));
    if (options->group_size == 0 || options->group_size == size) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_VALUE,
                   "%s always has groups of %" PRId64 "; leave out --group-size", options->format,
                   size);
}

bool choose_fixed_groups(const qc_quantize_options *options, qc_stored_layer *layer,
                         qc_error *reason) {
    layer->dtype = QC_F32;
    layer->group_size = format_usual_group_size(format_find(options->format));
    if (layer->in_features % layer->group_size == 0) {
        return true;
    }
    qc_describe(reason,
                "K = %" PRId64 " is not a multiple of %" PRId64 "; --format fp8 or nf4 would fit",
                layer->in_features, layer->group_size);
    return false;
}
