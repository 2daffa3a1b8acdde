#include "checkpoint/layer_tensors.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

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
        if (!isfinite(tensor_value(tensor, i))) {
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
