/* The temporaries of one call of a layer, and bringing its input to where it is needed. */
#include "runtime/pass.h"

#include "runtime/array.h"

enum {
    ALIGNMENT = 256 /* of a device's allocations */
};

qc_status pass_check_room(const pass *run, int more, qc_error *error) {
    if (run->temporary_count + more > MAX_TEMPORARIES) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "a call needs too many temporaries");
    }
    return QC_OK;
}

void pass_keep(pass *run, const qc_device *device, void *memory) {
    run->temporaries[run->temporary_count].device = device;
    run->temporaries[run->temporary_count++].memory = memory;
}

qc_status pass_allocate(pass *run, qc_tensor *tensor, qc_error *error) {
    size_t bytes = (size_t)round_up((int64_t)qc_tensor_bytes(tensor), ALIGNMENT);
    tensor->data = NULL;
    if (bytes == 0) {
        return QC_OK;
    }
    run->trace.scratch_bytes += bytes;
    if (bytes > run->scratch_bytes) {
        const qc_device *device = pass_settings(run)->device;
        TRY(pass_check_room(run, 1, error));
        TRY(device->allocate(device, bytes, &tensor->data, error));
        pass_keep(run, device, tensor->data);
        return QC_OK;
    }
    tensor->data = run->scratch;
    run->scratch += bytes;
    run->scratch_bytes -= bytes;
    return QC_OK;
}

qc_status pass_allocate_host(pass *run, qc_tensor *tensor, qc_error *error) {
    TRY(pass_check_room(run, 1, error));
    TRY(qc_tensor_allocate(tensor, error));
    pass_keep(run, NULL, tensor->data);
    return QC_OK;
}

void pass_end(pass *run) {
    while (run->temporary_count > 0) {
        const qc_device *device = run->temporaries[--run->temporary_count].device;
        qc_tensor temporary = {.data = run->temporaries[run->temporary_count].memory};
        if (device) {
            device->release(device, temporary.data);
        } else {
            qc_tensor_free(&temporary);
        }
    }
}

qc_status pass_convert(pass *run, const qc_tensor *from, qc_dtype dtype, qc_tensor *to,
                       qc_error *error) {
    qc_tensor converted = *from;
    if (from->dtype != dtype) {
        TRY(pass_check_room(run, 1, error));
        TRY(qc_tensor_convert(from, dtype, &converted, error));
        pass_keep(run, NULL, converted.data);
    }
    *to = converted;
    return QC_OK;
}

qc_status pass_set_bias(pass *run, qc_call *call, qc_dtype dtype, qc_error *error) {
    qc_tensor bias = *layer_tensor(run->layer, "bias");
    if (bias.dtype != QC_NONE) {
        TRY(pass_convert(run, &bias, dtype, &bias, error));
        qc_set_input(call, "bias", bias);
    }
    return QC_OK;
}

bool pass_can_use(const pass *run, const qc_array *array) {
    return same_memory(array->device, pass_settings(run)->device) &&
           is_contiguous(&array->tensor) && (uintptr_t)array->tensor.data % ARRAY_ALIGNMENT == 0;
}

qc_status pass_copy_array(const pass *run, const qc_array *array, void *memory, bool inwards,
                          qc_error *error) {
    const qc_placement *where = pass_settings(run);
    const qc_device *device = array->device->is_host ? where->device : array->device;
    return inwards ? gather_rows(device, where->stream, memory, &array->tensor, error)
                   : scatter_rows(device, where->stream, &array->tensor, memory, error);
}

qc_status pass_input_on_host(pass *run, qc_dtype dtype, qc_tensor *x, qc_error *error) {
    *x = matrix_view(NULL, run->dtype, run->m, run->k);
    TRY(pass_allocate_host(run, x, error));
    if (run->m > 0) {
        const qc_device *device = run->x->device;
        TRY(gather_rows(device, device->is_host ? NULL : pass_settings(run)->stream, x->data,
                        &run->x->tensor, error));
    }
    return pass_convert(run, x, dtype, x, error);
}

qc_status pass_upload(pass *run, const qc_tensor *from, qc_dtype dtype, qc_tensor *to,
                      qc_error *error) {
    qc_tensor converted;
    TRY(pass_convert(run, from, dtype, &converted, error));
    *to = converted;
    TRY(pass_allocate(run, to, error));
    return gather_rows(pass_settings(run)->device, pass_settings(run)->stream, to->data, &converted,
                       error);
}

qc_status pass_input(pass *run, qc_dtype dtype, qc_tensor *x, qc_error *error) {
    *x = matrix_view(NULL, dtype, run->m, run->k);
    if (run->m == 0) {
        return QC_OK;
    }
    if (dtype != run->dtype) {
        qc_tensor on_host;
        TRY(pass_input_on_host(run, run->dtype, &on_host, error));
        return pass_upload(run, &on_host, dtype, x, error);
    }
    if (pass_can_use(run, run->x)) {
        x->data = run->x->tensor.data;
        return QC_OK;
    }
    TRY(pass_allocate(run, x, error));
    return pass_copy_array(run, run->x, x->data, true, error);
}
