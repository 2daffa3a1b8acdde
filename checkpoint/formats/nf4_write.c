/* Writes what transformers loads through bitsandbytes. absmax is never nested. */
#include "checkpoint/formats/nf4.h"

#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/module_names.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/roles.h"
#include "formats/format.h"

#include <fnmatch.h>
#include <inttypes.h>

qc_status nf4_check_options(const qc_quantize_options *options, qc_error *error) {
    const weight_format *format = format_find("nf4");
    if (options->quant_type && format_find_variant(format, options->quant_type) < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "--quant-type takes nf4 or fp4, not '%s'",
                       options->quant_type);
    }
    int64_t size = options->group_size;
    if (size != 0 && size != format_fit_group_size(format, size)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "in nf4, --group-size must be a power of two from %" PRId64 " to %" PRId64,
                       format->least_group_size, format->greatest_group_size);
    }
    return QC_OK;
}

void nf4_suit_loaders(quantization *self) {
    keep_output_head(self);
    if (transformers_could_load(self)) {
        keep_falcon_layers(self);
        keep_experts(self);
        keep_layers_outside_blocks(self);
    }
}

bool nf4_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    (void)reason;
    bool is_fp4 = options->quant_type && strcmp(options->quant_type, "fp4") == 0;
    int64_t usual = format_usual_group_size(format_find("nf4"));
    layer->variant = is_fp4 ? "fp4" : "";
    layer->group_size = options->group_size ? options->group_size : usual;
    layer->dense_dtype = layer->dtype;
    layer->dtype = QC_F32;
    return true;
}

static const char *dense_dtype_name(const qc_stored_layer *layer) {
    return torch_dtype_name(is_float_dtype(layer->dense_dtype) ? layer->dense_dtype : QC_F32);
}

static qc_tensor print_state(const qc_stored_layer *layer, part_buffer *buffer) {
    int size = snprintf(buffer->text, sizeof buffer->text,
                        "{\"quant_type\": \"%s\", \"blocksize\": %" PRId64
                        ", \"dtype\": \"%s\", \"shape\": [%" PRId64 ", %" PRId64 "]}",
                        nf4_quant_type(layer), layer->group_size, dense_dtype_name(layer),
                        layer->out_features, layer->in_features);
    return vector_view(buffer->text, QC_U8, size);
}

qc_tensor nf4_part_to_write(const output *to, const qc_loaded_layer *layer, int index,
                            part_buffer *buffer) {
    (void)to;
    const qc_tensor *codes = qc_loaded_tensor(layer, "packed");
    switch (index) {
    case NF4_CODES:
        return matrix_view(codes->data, codes->dtype, codes->shape[0], 1);
    case NF4_ABSMAX:
        return *qc_loaded_tensor(layer, "absmax");
    case NF4_TABLE:
        nf4_levels(&layer->info, buffer->floats);
        return vector_view(buffer->floats, QC_F32, TABLE_LEVELS);
    case NF4_STATE:
        return print_state(&layer->info, buffer);
    default:
        return (qc_tensor){0};
    }
}

/* A tied head is in no file, so only the kind of model gives its name. */
static const char *head_name(const output *to) {
    static const struct {
        const char *model_type, *head;
    } heads[] = {{"whisper", "proj_out"},
                 {"biogpt", "output_projection"},
                 {"gpt_neox*", "embed_out"},
                 {"bert", "predictions.decoder"},
                 {"distilbert", "vocab_projector"}};
    for (size_t i = 0; to->source && i < LENGTH(heads); i++) {
        if (fnmatch(heads[i].model_type, to->source->model.type, 0) == 0) {
            return heads[i].head;
        }
    }
    return HEAD_NAME;
}

/* transformers converts every linear layer whose name does not end with one of these. */
static name_list modules_to_skip(output *to) {
    name_list quantized = {0};
    for (size_t i = 0; i < to->layers.count; i++) {
        if (!is_dense(&to->layers.items[i])) {
            LIST_ADD(&to->memory, quantized, to->layers.items[i].name);
        }
    }
    name_endings endings = endings_of(&to->memory, quantized);
    name_list entries = dense_modules(to, "");
    for (size_t i = 0; i < entries.count; i++) {
        entries.items[i] = own_ending(entries.items[i], endings);
    }
    /* transformers may rename the model's own head to the usual one as it loads. */
    if (!ends_any(head_name(to), endings) && !ends_any(HEAD_NAME, endings)) {
        LIST_ADD(&to->memory, entries, head_name(to));
        LIST_ADD(&to->memory, entries, HEAD_NAME);
    }
    sort_distinct(&entries);
    return entries;
}

void nf4_print_config(FILE *stream, output *to) {
    const qc_stored_layer *first = first_quantized_layer(to);
    fprintf(stream,
            "{\n    \"quant_method\": \"" BITSANDBYTES "\",\n    \"load_in_4bit\": true,\n"
            "    \"load_in_8bit\": false,\n    \"bnb_4bit_quant_type\": \"%s\",\n"
            "    \"bnb_4bit_compute_dtype\": \"%s\",\n    \"bnb_4bit_quant_storage\": \"uint8\",\n"
            "    \"bnb_4bit_use_double_quant\": false,\n    \"llm_int8_skip_modules\": ",
            nf4_quant_type(first), dense_dtype_name(first));
    print_json_strings(stream, modules_to_skip(to), 4);
    fputs("\n  }", stream);
}
