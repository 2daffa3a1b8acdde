#include "runtime/layer.h"

#include "base/call.h"
#include "runtime/groupwise.h"

#include <stdlib.h>

static const layer_kind *const special_kinds[] = {&dense_layer, &gptq_layer, &dashq_layer,
                                                  &orbit_layer, &adaln_layer};

qc_status layer_kind_find(const char *format, const layer_kind **kind, qc_error *error) {
    const weight_format *described = format_find(format);
    const char *family = described ? described->name : format;
    for (size_t i = 0; family && i < LENGTH(special_kinds); i++) {
        if (strcmp(special_kinds[i]->format, family) == 0) {
            *kind = special_kinds[i];
            return QC_OK;
        }
    }
    if (format_is_groupwise(described)) {
        *kind = &groupwise_layer;
        return QC_OK;
    }
    qc_describe(error, "no layer has the format \"%s\"; use one of",
                escaped(format ? format : "").text);
    for (size_t i = 0; qc_format_at(i); i++) {
        error_append(error, " %s,", qc_format_at(i)->name);
    }
    error_append(error, " %s", adaln_layer.format);
    return QC_ERROR_VALUE;
}

static qc_status keep_text(qc_param *param, char *storage, size_t size, qc_error *error) {
    if ((size_t)snprintf(storage, size, "%s", param->text) >= size) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s is \"%s\", which is longer than any known name",
                       param->name, escaped(param->text).text);
    }
    param->text = storage;
    return QC_OK;
}

static qc_status take_param(layer *self, const qc_param *given, qc_error *error) {
    qc_param *params = self->description.params;
    for (int i = 0; i < QC_MAX_PARAMS && params[i].name; i++) {
        if (strcmp(params[i].name, given->name) == 0) {
            TRY(param_assign(&params[i], given, error));
            return params[i].kind == QC_PARAM_TEXT
                       ? keep_text(&params[i], self->texts[i], sizeof self->texts[i], error)
                       : QC_OK;
        }
    }
    qc_describe(error, "%s layers have no parameter \"%s\"; they take", self->description.format,
                escaped(given->name).text);
    for (int i = 0; i < QC_MAX_PARAMS && params[i].name; i++) {
        error_append(error, "%s %s", i ? "," : "", params[i].name);
    }
    error_append(error, "%s", params[0].name ? "" : " none");
    return QC_ERROR_VALUE;
}

/* The names of the tensors that the layer may have, but for the bias, and then NULL. */
static const char *tensor_name_at(const layer *self, int index) {
    if (self->groupwise) {
        return index < MAX_LAYER_TENSORS ? self->groupwise->tensors[index] : NULL;
    }
    return index < QC_MAX_INPUTS ? self->kind->tensors[index] : NULL;
}

/* The library's own copy of the name, which outlives the caller's; or NULL. */
static const char *tensor_name(const layer *self, const char *name) {
    for (int i = 0; tensor_name_at(self, i); i++) {
        if (strcmp(tensor_name_at(self, i), name) == 0) {
            return tensor_name_at(self, i);
        }
    }
    return strcmp(name, "bias") == 0 ? "bias" : NULL;
}

static qc_status put_copy(const layer *self, const qc_argument *given, qc_call *copies,
                          qc_error *error) {
    const char *name = tensor_name(self, given->name);
    if (!name) {
        qc_describe(error, "%s layers have no tensor \"%s\"; they take", self->description.format,
                    escaped(given->name).text);
        for (int i = 0; tensor_name_at(self, i); i++) {
            error_append(error, " %s,", tensor_name_at(self, i));
        }
        error_append(error, " bias");
        return QC_ERROR_VALUE;
    }
    if (has_input(copies, name)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the tensor %s is given twice; remove one", name);
    }
    qc_tensor copy;
    TRY(check_values(name, &given->tensor, error));
    TRY(qc_tensor_convert(&given->tensor, given->tensor.dtype, &copy, error));
    qc_set_input(copies, name, copy);
    return QC_OK;
}

static qc_status check_description(const layer *self, qc_call *description, qc_error *error) {
    TRY(self->kind->check(description, error));
    if (description->n < 1 || description->k < 1) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "a layer needs at least one input and one output");
    }
    if (self->description.k != 0 &&
        (description->n != self->description.n || description->k != self->description.k)) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "new tensors cannot change a layer's size, [%lld, %lld]; add another layer",
                       (long long)self->description.n, (long long)self->description.k);
    }
    const qc_tensor *bias = qc_input(description, "bias");
    if (bias->dtype != QC_NONE && !is_float_dtype(bias->dtype)) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "bias is %s; it must be f32, f16 or bf16",
                       qc_dtype_name(bias->dtype));
    }
    if (bias->dtype != QC_NONE && (bias->rank != 1 || bias->shape[0] != description->n)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "bias must have one value for each of %lld outputs",
                       (long long)description->n);
    }
    return QC_OK;
}

static void free_inputs(qc_call *call) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&call->inputs[i].tensor);
    }
}

qc_status layer_set_tensors(layer *self, const qc_argument *tensors, size_t count,
                            qc_error *error) {
    qc_call copies = {0};
    qc_status status = QC_OK;
    for (size_t i = 0; i < count && tensors[i].name && status == QC_OK; i++) {
        if (tensors[i].tensor.dtype != QC_NONE) {
            status = put_copy(self, &tensors[i], &copies, error);
        }
    }
    qc_call changed = self->description;
    qc_call displaced = {0};
    for (int i = 0; i < QC_MAX_INPUTS && copies.inputs[i].name; i++) {
        displaced.inputs[i].tensor = *qc_input(&changed, copies.inputs[i].name);
        qc_set_input(&changed, copies.inputs[i].name, copies.inputs[i].tensor);
    }
    if (status == QC_OK) {
        status = check_description(self, &changed, error);
    }
    free_inputs(status == QC_OK ? &displaced : &copies);
    if (status == QC_OK) {
        self->description = changed;
        layer_drop(self, ALL_SLOTS);
    }
    return status;
}

void layer_release_weights(layer *self) {
    for (int i = 0; tensor_name_at(self, i); i++) {
        qc_tensor tensor = *layer_tensor(self, tensor_name_at(self, i));
        qc_tensor_free(&tensor);
        qc_set_input(&self->description, tensor_name_at(self, i), (qc_tensor){0});
    }
    self->released = true;
}

/* Sets the layer's format, and each of its parameters to the default. */
static qc_status set_defaults(layer *self, const char *format, qc_error *error) {
    const qc_format_info *known = NULL;
    bool is_known = format && qc_format_find(format, &known, NULL) == QC_OK;
    self->description.format = is_known ? known->name : self->kind->format;
    const weight_format *described = format_find(self->description.format);
    if (format_is_groupwise(described)) {
        self->groupwise = described;
        TRY(groupwise_set_defaults(self, error));
    }
    const qc_param *own = self->kind->params;
    for (int i = 0; i < QC_MAX_PARAMS; i++) {
        if (!self->description.params[i].name && own->name) {
            self->description.params[i] = *own++;
        }
    }
    return QC_OK;
}

qc_status layer_create(const layer_kind *kind, const qc_call *description, layer **made,
                       qc_error *error) {
    layer *self = calloc(1, sizeof *self);
    if (!self) {
        return OUT_OF_MEMORY(error);
    }
    pthread_mutex_init(&self->lock, NULL);
    self->kind = kind;
    qc_status status = set_defaults(self, description->format, error);
    for (int i = 0; i < QC_MAX_PARAMS && description->params[i].name && status == QC_OK; i++) {
        status = take_param(self, &description->params[i], error);
    }
    if (status == QC_OK) {
        status = layer_set_tensors(self, description->inputs, QC_MAX_INPUTS, error);
    }
    if (status != QC_OK) {
        layer_free(self);
        return status;
    }
    *made = self;
    return QC_OK;
}

void layer_free(layer *self) {
    if (self) {
        layer_drop(self, ALL_SLOTS);
        free_inputs(&self->description);
        pthread_mutex_destroy(&self->lock);
        free(self);
    }
}

qc_call call_for(const qc_call *description, const char *format, const char *op) {
    qc_call call = {.format = format, .op = op};
    const qc_op_info *info = NULL;
    if (qc_op_find(format, op, &info, NULL) != QC_OK) {
        return call; /* planning it will say why */
    }
    for (int i = 0, used = 0; i < QC_MAX_PARAMS && info->params[i].value.name; i++) {
        const qc_param *param = qc_parameter(description, info->params[i].value.name);
        if (param->name) {
            call.params[used++] = *param;
        }
    }
    for (int i = 0; i < QC_MAX_INPUTS && info->inputs[i].name; i++) {
        if (has_input(description, info->inputs[i].name)) {
            qc_set_input(&call, info->inputs[i].name, *qc_input(description, info->inputs[i].name));
        }
    }
    return call;
}

qc_status check_as(qc_call *description, qc_call call, qc_error *error) {
    TRY(qc_plan(&call, error));
    TRY(qc_check_tables(&call, error));
    description->n = call.n;
    description->k = call.k;
    return QC_OK;
}

void device_cache_free(device_cache *item) {
    qc_prepared_free(item->prepared);
    qc_array_free(item->array);
    *item = (device_cache){0};
}

void layer_drop(layer *self, unsigned slots) {
    for (int i = 0; i < SLOT_COUNT; i++) {
        if (slots & QC_BIT(i)) {
            device_cache_free(&self->held[i]);
        }
    }
}

void layer_commit(layer *self, model_placement *where, bool keep) {
    for (int i = 0; i < SLOT_COUNT; i++) {
        device_cache *staged = &self->staged[i];
        if (keep && !staged->transient && (staged->prepared || staged->array)) {
            device_cache_free(&self->held[i]);
            self->held[i] = *staged;
            self->placement = where;
            *staged = (device_cache){0};
        }
        device_cache_free(staged);
    }
}
