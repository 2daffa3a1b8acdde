#include "formats/call.h"

#include "base/sizes.h"
#include "base/tensor.h"

bool op_has_param(const qc_op_info *op, const char *name) {
    for (int i = 0; name && i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        if (strcmp(op->params[i].value.name, name) == 0) {
            return true;
        }
    }
    return false;
}

bool op_has_input(const qc_op_info *op, const char *name) {
    for (int i = 0; i < QC_MAX_INPUTS && op->inputs[i].name; i++) {
        if (strcmp(op->inputs[i].name, name) == 0) {
            return true;
        }
    }
    return false;
}

static void set_param(const weight_format *format, const layer_dims *dims,
                      const format_param *param, qc_call *call) {
    bool whole_rows = dims->whole_rows && format->spells_whole_rows;
    switch (param->meaning) {
    case DIM_BITS:
        qc_set_int(call, param->name, dims->bits);
        break;
    case DIM_GROUP_SIZE:
        qc_set_int(call, param->name, whole_rows ? -1 : dims->group_size);
        break;
    case DIM_BLOCK_ROWS:
        qc_set_int(call, param->name, dims->whole_columns ? -1 : max_i64(dims->block_rows, 1));
        break;
    case DIM_N:
        qc_set_int(call, param->name, dims->n);
        break;
    case DIM_K:
        qc_set_int(call, param->name, dims->k);
        break;
    case DIM_COUNT:
        qc_set_int(call, param->name, dims->n * dims->k);
        break;
    case DIM_DTYPE:
        qc_set_text(call, param->name, qc_dtype_name(dims->dtype));
        break;
    case DIM_VARIANT:
        qc_set_text(call, param->name, format->variants[dims->variant].name);
        break;
    case DIM_SYMMETRIC:
        qc_set_bool(call, param->name, !dims->has_zeros);
        break;
    }
}

void format_set_params(const weight_format *format, const layer_dims *dims, const qc_op_info *op,
                       qc_call *call) {
    for (int i = 0; i < QC_MAX_PARAMS && format->params[i].name; i++) {
        if (op_has_param(op, format->params[i].name)) {
            set_param(format, dims, &format->params[i], call);
        }
    }
}

void packed_layer_set_call(const packed_layer *layer, const qc_op_info *op, qc_call *call) {
    const weight_format *format = layer->format;
    format_set_params(format, &layer->layout.dims, op, call);
    for (int32_t i = 0; i < format_tensor_count(format); i++) {
        if (tensor_present(&layer->tensors[i]) && op_has_input(op, format->tensors[i])) {
            qc_set_input(call, format->tensors[i], layer->tensors[i]);
        }
    }
}

qc_dtype packed_layer_bias_dtype(const packed_layer *layer) {
    const layer_dims *dims = &layer->layout.dims;
    return layer->format->bias == BIAS_LIKE_X ? dims->dtype : dims->scale_dtype;
}
