/* Writes FP8 for compressed-tensors, or under the quant_method "fp8" if only that holds it. */
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/formats/compressed_tensors.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/transformers.h"
#include "formats/fp8.h"

#include <inttypes.h>

static bool has_lone_scale(const qc_stored_layer *layer) {
    return layer->block_rows == layer->out_features && layer->group_size == layer->in_features;
}

bool fp8_holds_lone_scale(const qc_loaded_layer *layer, const qc_stored_layer *first) {
    (void)first;
    return has_one_value(qc_loaded_tensor(layer, "scales"));
}

/* The method's config has one block size. */
bool fp8_holds_like_first(const qc_loaded_layer *layer, const qc_stored_layer *first) {
    const qc_stored_layer *info = &layer->info;
    if (has_lone_scale(first)) {
        return fp8_holds_lone_scale(layer, first);
    }
    return info->block_rows == first->block_rows && info->group_size == first->group_size;
}

void fp8_print_config(FILE *stream, output *to) {
    const qc_stored_layer *first = first_quantized_layer(to);
    fputs("{\n    \"quant_method\": \"" FP8_METHOD "\",\n    \"activation_scheme\": \"dynamic\",\n"
          "    \"weight_block_size\": ",
          stream);
    if (has_lone_scale(first)) {
        fputs("null", stream);
    } else {
        fprintf(stream, "[%" PRId64 ", %" PRId64 "]", max_i64(first->block_rows, 1),
                first->group_size);
    }
    fputs(",\n    \"modules_to_not_convert\": ", stream);
    print_json_strings(stream, dense_layers_and_head(to), 4);
    fputs("\n  }", stream);
}

qc_status fp8_check_options(const qc_quantize_options *options, qc_error *error) {
    if (options->block_rows < WHOLE) {
        return QC_FAIL(error, QC_ERROR_VALUE, "--block-rows must be positive, or -1 for all rows");
    }
    return QC_OK;
}

/* By default each row has a scale, which fits every shape. Blocks of several rows are square. */
static block_shape chosen_block(const qc_quantize_options *options) {
    int64_t rows = options->block_rows ? options->block_rows : 1;
    int64_t usual_columns = rows > 1 ? rows : WHOLE;
    return (block_shape){rows, options->group_size ? options->group_size : usual_columns};
}

/* A reader that takes the block size from the shapes computes other weights, and does not fail. */
static void warn_of_short_blocks(conversion *job, block_shape block) {
    for (size_t i = 0; i < job->input->layers.count; i++) {
        const qc_stored_layer *layer = &job->layers[i].info;
        int64_t n = layer->out_features;
        int64_t k = layer->in_features;
        bool is_short = (n > block.rows && n % block.rows != 0) ||
                        (k > block.columns && k % block.columns != 0);
        if (is_short && !job->layers[i].kept) {
            LIST_ADD(&job->memory, job->warnings,
                     pool_print(&job->memory,
                                "the last block of layers such as %s is short. compressed-tensors "
                                "0.21 reads that rightly, but 0.13 and transformers' own FP8 "
                                "reader do not; blocks that divide N and K suit them all",
                                layer->name));
            return;
        }
    }
}

void fp8_suit_loaders(quantization *self) {
    block_shape block = chosen_block(&self->options);
    self->options.group_size = block.columns;
    suit_compressed_floats(self, block.columns == WHOLE && block.rows <= 1);
    warn_of_short_blocks(self->job, block);
}

bool fp8_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    (void)reason;
    block_shape block = chosen_block(options);
    layer->dtype = QC_F32;
    layer->block_rows = block.rows == WHOLE ? layer->out_features : block.rows;
    layer->group_size = block.columns == WHOLE ? layer->in_features : block.columns;
    return true;
}

/* compressed-tensors wants the scale of the strategy tensor as [1]. */
qc_tensor fp8_compressed_part(const output *to, const qc_loaded_layer *layer, int index,
                              part_buffer *buffer) {
    (void)buffer;
    qc_tensor tensor = *qc_loaded_tensor(layer, index == FP8_CODES ? "codes" : "scales");
    if (index == FP8_SCALES && compressed_strategy(to, &layer->info) == STRATEGY_TENSOR) {
        tensor.rank = 1;
    }
    return tensor;
}
