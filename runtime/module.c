/* What callers do with one module: look at it, change its tensors, and run it. */
#include "base/float_mode.h"
#include "base/fork.h"
#include "runtime/array.h"
#include "runtime/forward_context.h"

static qc_status require_layer(const qc_module *module, qc_error *error) {
    if (!module->layer) {
        return REFUSE(module, error, QC_ERROR_STATE,
                      "it is a container, not a layer; qc_module_next walks the layers under it");
    }
    return QC_OK;
}

qc_module_info qc_module_describe(const qc_module *module) {
    residence home = module_residence(module);
    qc_module_info info = {
        .name = module->name, .placement = home.placement->name, .offloaded = home.offloaded};
    layer *self = module->layer;
    if (!self) {
        return info;
    }
    info.format = self->description.format;
    info.in_features = self->description.k;
    info.out_features = self->description.n;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        const qc_tensor *tensor = &self->description.inputs[i].tensor;
        info.host_bytes += tensor->data ? qc_tensor_bytes(tensor) : 0;
    }
    lock_acquire(&self->lock);
    info.calls = self->calls;
    info.dequantized_cache_filled = self->held[SLOT_DEQUANTIZED].prepared != NULL;
    lock_release(&self->lock);
    if (self->kind->describe) {
        self->kind->describe(self, &info);
    }
    return info;
}

const qc_param *qc_module_parameter(const qc_module *module, const char *name) {
    const qc_param *param = module->layer ? qc_parameter(&module->layer->description, name) : NULL;
    return param && param->name ? param : NULL;
}

const qc_tensor *qc_module_tensor(const qc_module *module, const char *name) {
    if (!module->layer || !has_input(&module->layer->description, name)) {
        return NULL;
    }
    return layer_tensor(module->layer, name);
}

qc_status qc_module_set_tensor(qc_module *module, const char *name, const qc_tensor *tensor,
                               qc_error *error) {
    TRY(require_layer(module, error));
    if (module->layer->released) {
        return REFUSE(module, error, QC_ERROR_STATE,
                      "its kernel is built, which fixes its tensors; set them before building");
    }
    TRY(BLAME(module, check_layout(name, tensor, error), error));
    qc_argument argument = {name, *tensor};
    return BLAME(module, layer_set_tensors(module->layer, &argument, 1, error), error);
}

static qc_status plan_output(const layer *self, const qc_tensor *x, qc_tensor *y, qc_error *error) {
    TRY(check_layout("x", x, error));
    TRY(check_input_dtype(x->dtype, error));
    if (x->rank == 0 || x->shape[x->rank - 1] != self->description.k) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "x is %s, but its last dimension must be %lld",
                       tensor_shape_text(x).text, (long long)self->description.k);
    }
    qc_tensor result = *x;
    result.data = NULL;
    result.row_stride = 0;
    result.shape[x->rank - 1] = self->description.n;
    if (self->kind->output_dtype) {
        result.dtype = self->kind->output_dtype(self, x->dtype);
    }
    TRY(check_layout("y", &result, error));
    *y = result;
    return QC_OK;
}

qc_status qc_module_output(const qc_module *module, const qc_tensor *x, qc_tensor *y,
                           qc_error *error) {
    TRY(require_layer(module, error));
    return BLAME(module, plan_output(module->layer, x, y, error), error);
}

forward_context context_without_rows(const qc_module *module, qc_dtype dtype) {
    return (forward_context){.model = module->model,
                             .layer = module->layer,
                             .home = module_residence(module),
                             .dtype = dtype,
                             .k = module->layer->description.k,
                             .trace = {"", "", {"", ""}, 0}};
}

qc_status module_stage(const qc_module *module, qc_dtype dtype, qc_error *error) {
    forward_context context = context_without_rows(module, dtype);
    qc_status status =
        context.home.offloaded ? QC_OK : context.layer->kind->forward(&context, error);
    context_end(&context);
    return BLAME(module, status, error);
}

qc_status qc_module_prepare(qc_module *module, qc_dtype dtype, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    TRY(require_layer(module, error));
    TRY(BLAME(module, check_input_dtype(dtype, error), error));
    lock_acquire(&module->layer->lock);
    qc_status status = module_stage(module, dtype, error);
    layer_commit(module->layer, module_residence(module).placement, status == QC_OK);
    lock_release(&module->layer->lock);
    return status;
}

static uintptr_t end_of(const qc_tensor *tensor) {
    size_t bytes = qc_tensor_bytes(tensor);
    if (!is_contiguous(tensor) && bytes > 0) {
        int64_t gaps = (tensor->shape[0] - 1) * (tensor->row_stride - tensor->shape[1]);
        bytes += (size_t)gaps * qc_dtype_bytes(tensor->dtype);
    }
    return (uintptr_t)tensor->data + bytes;
}

static bool overlap(const qc_array *a, const qc_array *b) {
    return same_memory(a->device, b->device) && (uintptr_t)a->tensor.data < end_of(&b->tensor) &&
           (uintptr_t)b->tensor.data < end_of(&a->tensor);
}

static qc_status take_arrays(forward_context *context, const qc_array *x, qc_array *y,
                             qc_error *error) {
    qc_tensor wanted;
    TRY(plan_output(context->layer, &x->tensor, &wanted, error));
    if (y->tensor.dtype != wanted.dtype) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "y is %s, but the result is %s; see qc_module_output",
                       qc_dtype_name(y->tensor.dtype), qc_dtype_name(wanted.dtype));
    }
    if (!tensor_same_shape(&y->tensor, &wanted)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "y is %s, but the result is %s; see qc_module_output",
                       tensor_shape_text(&y->tensor).text, tensor_shape_text(&wanted).text);
    }
    if (overlap(x, y)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "y overlaps x; give it memory of its own");
    }
    context->x = x;
    context->y = y;
    context->m = qc_tensor_count(&x->tensor) / context->k;
    return QC_OK;
}

static qc_status take_scratch(forward_context *context, qc_array *scratch, qc_error *error) {
    if (!scratch) {
        return QC_OK;
    }
    if (!same_memory(scratch->device, context_settings(context)->device) ||
        !is_contiguous(&scratch->tensor) ||
        (uintptr_t)scratch->tensor.data % DEVICE_ALIGNMENT != 0 || overlap(scratch, context->x) ||
        overlap(scratch, context->y)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "scratch must be contiguous memory on \"%s\", aligned to %d bytes and apart "
                       "from x and y",
                       context->home.placement->name, DEVICE_ALIGNMENT);
    }
    context->scratch = qc_array_modify(scratch);
    context->scratch_bytes = qc_tensor_bytes(&scratch->tensor);
    return QC_OK;
}

qc_status qc_forward(qc_module *module, const qc_array *x, qc_array *y, qc_array *scratch,
                     qc_trace *trace, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    TRY(require_layer(module, error));
    layer *self = module->layer;
    forward_context context = context_without_rows(module, x->tensor.dtype);
    TRY(BLAME(module, take_arrays(&context, x, y, error), error));
    TRY(BLAME(module, take_scratch(&context, scratch, error), error));

    lock_acquire(&self->lock);
    qc_status status = self->kind->forward(&context, error);
    context_end(&context);
    layer_commit(self, context.home.placement, status == QC_OK);
    if (status == QC_OK) {
        self->calls++;
        if (context.home.offloaded) {
            layer_drop(self, ALL_SLOTS);
        }
    }
    lock_release(&self->lock);

    if (status == QC_OK && trace) {
        *trace = context.trace;
    }
    return BLAME(module, status, error);
}
