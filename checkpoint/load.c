/* Loading layers, and the calls that use them. */
#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/format.h"
#include "formats/call.h"

static qc_status load_parts(const layer_entry *entry, qc_loaded_layer *layer, qc_error *error) {
    qc_tensor tensor;
    for (int i = 0; i < MAX_PARTS; i++) {
        const part *stored = &entry->layout->parts[i];
        if (!entry->parts[i] || (stored->flags & (PART_SIZES | PART_NOT_LOADED))) {
            continue;
        }
        TRY(stored->flags & PART_WIDENED ? stored_load_floats(entry->parts[i], &tensor, error)
                                         : stored_load(entry->parts[i], &tensor, error));
        layer_adopt(layer, stored->argument, tensor);
    }
    if (entry->bias) {
        TRY(stored_load(entry->bias, &tensor, error));
        layer_adopt(layer, "bias", tensor);
    }
    if (entry->info.transposed) {
        TRY(tensor_transpose(qc_loaded_tensor(layer, "weight"), &tensor, error));
        layer_adopt(layer, "weight", tensor);
    }
    return entry->layout->finish_load ? entry->layout->finish_load(entry, layer, error) : QC_OK;
}

qc_status qc_checkpoint_load_layer(const qc_checkpoint *checkpoint, size_t index,
                                   qc_loaded_layer *layer, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    *layer = (qc_loaded_layer){0};
    if (index >= checkpoint->layers.count) {
        return QC_FAIL(error, QC_ERROR_VALUE, "there is no layer %zu; the checkpoint has %zu",
                       index, checkpoint->layers.count);
    }
    const layer_entry *entry = &checkpoint->layers.items[index];
    layer->info = entry->info;
    qc_status status = load_parts(entry, layer, error);
    if (status != QC_OK) {
        qc_loaded_layer_free(layer);
        error_prefix(error, "%.300s", entry->info.name);
    }
    return status;
}

/* A name of the format such as "gptq_v2" may select a variant, or else the layer may name one. */
static int32_t variant_of(const weight_format *format, const qc_stored_layer *layer) {
    for (int32_t i = 0; i < MAX_FORMAT_VARIANTS; i++) {
        const char *selector = format->variants[i].format_name;
        if (selector && strcmp(selector, layer->format) == 0) {
            return i;
        }
    }
    int32_t named = format_find_variant(format, layer->variant);
    return named < 0 ? 0 : named;
}

static void set_parameters(const qc_stored_layer *layer, const qc_op_info *op, qc_call *call) {
    const weight_format *format = format_find(layer->format);
    layer_dims dims = {.n = layer->out_features,
                       .k = layer->in_features,
                       .group_size = layer->group_size,
                       .block_rows = layer->block_rows,
                       .bits = layer->bits,
                       .variant = variant_of(format, layer),
                       .dtype = layer->dtype};
    format_set_params(format, &dims, op, call);
    const checkpoint_format *stored = checkpoint_format_named(layer->format);
    if (!stored || !stored->set_parameter) {
        return;
    }
    for (int i = 0; i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        stored->set_parameter(layer, op->params[i].value.name, call);
    }
}

qc_status qc_loaded_layer_call(const qc_loaded_layer *layer, const char *op, qc_call *call,
                               qc_error *error) {
    const qc_op_info *info = NULL;
    TRY(qc_op_find(layer->info.format, op, &info, error));
    *call = (qc_call){.format = layer->info.format, .op = info->name};
    set_parameters(&layer->info, info, call);
    for (int i = 0; i < QC_MAX_INPUTS && info->inputs[i].name; i++) {
        const qc_tensor *tensor = qc_loaded_tensor(layer, info->inputs[i].name);
        if (tensor_present(tensor)) {
            qc_set_input(call, info->inputs[i].name, *tensor);
        }
    }
    if (info->kind == QC_OP_SUM && tensor_present(qc_loaded_tensor(layer, "bias")) &&
        !tensor_present(qc_input(call, "bias"))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s %s cannot add the layer's bias; use %s",
                       layer->info.format, info->name,
                       layer->info.product ? layer->info.product : "another operation");
    }
    return QC_OK;
}

qc_status qc_loaded_layer_weight(const qc_loaded_layer *layer, const qc_backend *backend,
                                 qc_tensor *weight, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const stored_layout *kind = NULL;
    TRY(layout_find(&layer->info, &kind, error));
    if (kind->weight) {
        return kind->weight(layer, backend, weight, error);
    }
    if (!kind->dequantize) {
        const qc_tensor *dense = qc_loaded_tensor(layer, "weight");
        return qc_tensor_convert(dense, dense->dtype, weight, error);
    }
    qc_call call;
    TRY(qc_loaded_layer_call(layer, kind->dequantize, &call, error));
    TRY(qc_run(backend, &call, NULL, error));
    *weight = *qc_output(&call, "weight");
    return QC_OK;
}
