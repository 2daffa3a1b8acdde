/* Layers in memory, and the calls that use them. */
#include "checkpoint/load.h"

#include "base/float_mode.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/format.h"

enum {
    TILE = 32,
    PARALLEL_ELEMENTS = 1 << 18
};

static void transpose_tile(const qc_tensor *from, const qc_tensor *to, int64_t row0,
                           int64_t column0) {
    int64_t rows = from->shape[0];
    int64_t columns = from->shape[1];
    for (int64_t row = row0; row < min_i64(row0 + TILE, rows); row++) {
        for (int64_t column = column0; column < min_i64(column0 + TILE, columns); column++) {
            int64_t read = row * columns + column;
            int64_t written = column * rows + row;
            if (from->dtype == QC_F32) {
                ((float *)to->data)[written] = ((const float *)from->data)[read];
            } else {
                ((uint16_t *)to->data)[written] = ((const uint16_t *)from->data)[read];
            }
        }
    }
}

qc_status tensor_transpose(const qc_tensor *from, qc_tensor *to, qc_error *error) {
    *to = matrix_view(NULL, from->dtype, from->shape[1], from->shape[0]);
    if (!from->data) {
        return QC_OK;
    }
    TRY(qc_tensor_allocate(to, error));
#pragma omp parallel for if (qc_tensor_count(from) >= PARALLEL_ELEMENTS)
    for (int64_t column = 0; column < from->shape[1]; column += TILE) {
        for (int64_t row = 0; row < from->shape[0]; row += TILE) {
            transpose_tile(from, to, row, column);
        }
    }
    return QC_OK;
}

int64_t first_not_finite(const qc_tensor *tensor) {
    int64_t count = tensor->data ? qc_tensor_count(tensor) : 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(tensor_float(tensor, i))) {
            return i;
        }
    }
    return -1;
}

void layer_adopt(qc_loaded_layer *layer, const char *name, qc_tensor tensor) {
    qc_argument *slot = layer->tensors;
    while (slot->name && strcmp(slot->name, name) != 0) {
        slot++;
    }
    qc_tensor_free(&slot->tensor);
    *slot = (qc_argument){name, tensor};
}

void layer_adopt_outputs(qc_loaded_layer *layer, const qc_call *call) {
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        layer_adopt(layer, call->outputs[i].name, call->outputs[i].tensor);
    }
}

void layer_move(qc_loaded_layer *from, qc_loaded_layer *to, const char *name) {
    for (qc_argument *slot = from->tensors; slot->name; slot++) {
        if (strcmp(slot->name, name) == 0) {
            layer_adopt(to, name, slot->tensor);
            slot->tensor = (qc_tensor){0};
        }
    }
}

qc_status layer_convert(qc_loaded_layer *layer, const char *name, qc_dtype dtype, qc_error *error) {
    qc_tensor converted = *qc_loaded_tensor(layer, name);
    if (!tensor_present(&converted) || converted.dtype == dtype) {
        return QC_OK;
    }
    converted.dtype = dtype;
    if (converted.data) {
        TRY(qc_tensor_convert(qc_loaded_tensor(layer, name), dtype, &converted, error));
    }
    layer_adopt(layer, name, converted);
    return QC_OK;
}

void qc_loaded_layer_free(qc_loaded_layer *layer) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&layer->tensors[i].tensor);
        layer->tensors[i] = (qc_argument){0};
    }
}

static qc_status load_parts(const layer_entry *entry, qc_loaded_layer *layer, qc_error *error) {
    qc_tensor tensor;
    for (int i = 0; i < MAX_PARTS; i++) {
        if (entry->parts[i]) {
            TRY(stored_load_floats(entry->parts[i], &tensor, error));
            layer_adopt(layer, entry->layout->parts[i].argument, tensor);
        }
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

static void set_known_parameter(const qc_stored_layer *layer, const char *name, qc_call *call) {
    const struct {
        const char *name;
        int64_t value;
    } integers[] = {{"bits", layer->bits},
                    {"nbits", layer->bits},
                    {"group_size", layer->group_size},
                    {"n", layer->out_features},
                    {"out_features", layer->out_features},
                    {"k", layer->in_features},
                    {"quant_in_features", layer->in_features},
                    {"dim", layer->in_features},
                    {"seed", layer->rotation_seed},
                    {"block", layer->block}};
    for (size_t i = 0; i < LENGTH(integers); i++) {
        if (strcmp(name, integers[i].name) == 0) {
            qc_set_int(call, name, integers[i].value);
        }
    }
    if (strcmp(name, "eps") == 0) {
        qc_set_real(call, name, layer->eps);
    } else if (strcmp(name, "dtype") == 0) {
        qc_set_text(call, name, qc_dtype_name(layer->dtype));
    } else if (strcmp(name, "basis") == 0) {
        qc_set_text(call, name, "original");
    }
}

qc_status qc_loaded_layer_call(const qc_loaded_layer *layer, const char *op, qc_call *call,
                               qc_error *error) {
    const qc_op_info *info = NULL;
    TRY(qc_op_find(layer->info.format, op, &info, error));
    *call = (qc_call){.format = layer->info.format, .op = info->name};
    for (int i = 0; i < QC_MAX_PARAMS && info->params[i].value.name; i++) {
        set_known_parameter(&layer->info, info->params[i].value.name, call);
    }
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
    const layout *kind = NULL;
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
