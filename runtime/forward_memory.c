/* The temporaries of one call of a layer, and bringing its input to where it is needed. */
#include "runtime/forward_context.h"

#include "runtime/array.h"

qc_status context_check_room(const forward_context *context, int more, qc_error *error) {
    if (context->temporary_count + more > MAX_TEMPORARIES) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "a call needs too many temporaries");
    }
    return QC_OK;
}

void context_keep(forward_context *context, const qc_device *device, void *memory) {
    context->temporaries[context->temporary_count].device = device;
    context->temporaries[context->temporary_count++].memory = memory;
}

qc_status context_allocate(forward_context *context, qc_tensor *tensor, qc_error *error) {
    size_t bytes = (size_t)round_up((int64_t)qc_tensor_bytes(tensor), DEVICE_ALIGNMENT);
    tensor->data = NULL;
    if (bytes == 0) {
        return QC_OK;
    }
    context->trace.scratch_bytes += bytes;
    if (bytes > context->scratch_bytes) {
        const qc_device *device = context_settings(context)->device;
        TRY(context_check_room(context, 1, error));
        TRY(device->allocate(device, bytes, &tensor->data, error));
        context_keep(context, device, tensor->data);
        return QC_OK;
    }
    tensor->data = context->scratch;
    context->scratch += bytes;
    context->scratch_bytes -= bytes;
    return QC_OK;
}

qc_status context_allocate_host(forward_context *context, qc_tensor *tensor, qc_error *error) {
    TRY(context_check_room(context, 1, error));
    TRY(qc_tensor_allocate(tensor, error));
    context_keep(context, NULL, tensor->data);
    return QC_OK;
}

void context_end(forward_context *context) {
    while (context->temporary_count > 0) {
        const qc_device *device = context->temporaries[--context->temporary_count].device;
        qc_tensor temporary = {.data = context->temporaries[context->temporary_count].memory};
        if (device) {
            device->release(device, temporary.data);
        } else {
            qc_tensor_free(&temporary);
        }
    }
}

qc_status context_convert(forward_context *context, const qc_tensor *from, qc_dtype dtype,
                          qc_tensor *to, qc_error *error) {
    qc_tensor converted = *from;
    if (from->dtype != dtype) {
        TRY(context_check_room(context, 1, error));
        TRY(qc_tensor_convert(from, dtype, &converted, error));
        context_keep(context, NULL, converted.data);
    }
    *to = converted;
    return QC_OK;
}

qc_status context_set_bias(forward_context *context, qc_call *call, qc_dtype dtype,
                           qc_error *error) {
    qc_tensor bias = *layer_tensor(context->layer, "bias");
    if (bias.dtype != QC_NONE) {
        TRY(context_convert(context, &bias, dtype, &bias, error));
        qc_set_input(call, "bias", bias);
    }
    return QC_OK;
}

bool context_can_use(const forward_context *context, const qc_array *array) {
    return same_memory(array->device, context_settings(context)->device) &&
           is_contiguous(&array->tensor) && (uintptr_t)array->tensor.data % ARRAY_ALIGNMENT == 0;
}

qc_status context_copy_array(const forward_context *context, const qc_array *array, void *memory,
                             bool inwards, qc_error *error) {
    const qc_placement *where = context_settings(context);
    const qc_device *device = array->device->is_host ? where->device : array->device;
    return inwards ? gather_rows(device, where->stream, memory, &array->tensor, error)
                   : scatter_rows(device, where->stream, &array->tensor, memory, error);
}

qc_status context_input_on_host(forward_context *context, qc_dtype dtype, qc_tensor *x,
                                qc_error *error) {
    *x = matrix_view(NULL, context->dtype, context->m, context->k);
    TRY(context_allocate_host(context, x, error));
    if (context->m > 0) {
        const qc_device *device = context->x->device;
        TRY(gather_rows(device, device->is_host ? NULL : context_settings(context)->stream, x->data,
                        &context->x->tensor, error));
    }
    return context_convert(context, x, dtype, x, error);
}

qc_status context_upload(forward_context *context, const qc_tensor *from, qc_dtype dtype,
                         qc_tensor *to, qc_error *error) {
    qc_tensor converted;
    TRY(context_convert(context, from, dtype, &converted, error));
    *to = converted;
    TRY(context_allocate(context, to, error));
    return gather_rows(context_settings(context)->device, context_settings(context)->stream,
                       to->data, &converted, error);
}

qc_status context_input(forward_context *context, qc_dtype dtype, qc_tensor *x, qc_error *error) {
    *x = matrix_view(NULL, dtype, context->m, context->k);
    if (context->m == 0) {
        return QC_OK;
    }
    if (dtype != context->dtype) {
        qc_tensor on_host;
        TRY(context_input_on_host(context, context->dtype, &on_host, error));
        return context_upload(context, &on_host, dtype, x, error);
    }
    if (context_can_use(context, context->x)) {
        x->data = context->x->tensor.data;
        return QC_OK;
    }
    TRY(context_allocate(context, x, error));
    return context_copy_array(context, context->x, x->data, true, error);
}
