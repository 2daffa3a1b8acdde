#include "dispatch/staging.h"

#include "base/status.h"
#include "base/tensor.h"

enum {
    USUAL_ALIGNMENT = 16
};

qc_status staging_begin(staging *memory, const qc_backend *backend, const qc_device *device,
                        qc_error *error) {
    *memory = (staging){.device = device};
    return device ? QC_OK : qc_device_open(backend->device, &memory->device, error);
}

qc_status staging_allocate(staging *memory, size_t bytes, void **block, qc_error *error) {
    TRY(memory->device->allocate(memory->device, bytes, block, error));
    memory->blocks[memory->block_count++] = *block;
    return QC_OK;
}

qc_status staging_upload(staging *memory, qc_tensor *tensor, qc_error *error) {
    const char *source = tensor->data;
    size_t bytes = qc_tensor_bytes(tensor);
    TRY(staging_allocate(memory, bytes, &tensor->data, error));
    size_t element_bytes = qc_dtype_bytes(tensor->dtype);
    size_t run = tensor->row_stride ? tensor->shape[1] * element_bytes : bytes;
    for (size_t row = 0; row * run < bytes; row++) {
        TRY(memory->device->copy(memory->device, (char *)tensor->data + row * run,
                                 source + row * tensor->row_stride * element_bytes, run, NULL,
                                 error));
    }
    tensor->row_stride = 0;
    return QC_OK;
}

qc_status staging_present(staging *memory, const qc_kernel *kernel, qc_tensor *tensor,
                          qc_error *error) {
    bool readable = memory->device->is_host && kernel_aligned(kernel, tensor) &&
                    (tensor->row_stride == 0 || kernel->contract.strided);
    return readable ? QC_OK : staging_upload(memory, tensor, error);
}

void staging_release(staging *memory) {
    while (memory->block_count > 0) {
        memory->device->release(memory->device, memory->blocks[--memory->block_count]);
    }
}

bool kernel_takes_any_data(const qc_kernel *kernel) {
    const qc_contract *contract = &kernel->contract;
    return contract->symmetric == QC_EITHER && contract->act_order == QC_EITHER &&
           !contract->unpacked_codes;
}

bool kernel_aligned(const qc_kernel *kernel, const qc_tensor *tensor) {
    size_t alignment = kernel->contract.alignment ? kernel->contract.alignment : USUAL_ALIGNMENT;
    uintptr_t address = (uintptr_t)tensor->data;
    return !tensor_present(tensor) ||
           (address % alignment == 0 && address % qc_dtype_bytes(tensor->dtype) == 0);
}

qc_route kernel_route(const qc_backend *backend, const qc_kernel *kernel, const qc_call *call) {
    const char *path = kernel->path ? kernel->path(call) : NULL;
    return (qc_route){backend->name, path ? path : ""};
}

static bool has_work(const qc_call *call) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (qc_tensor_count(&call->outputs[i].tensor) > 0) {
            return true;
        }
    }
    return false;
}

size_t kernel_workspace_bytes(const qc_kernel *kernel, const qc_call *call) {
    return kernel->workspace_bytes && has_work(call) ? kernel->workspace_bytes(call) : 0;
}

qc_status kernel_launch(const qc_kernel *kernel, const qc_call *call, qc_error *error) {
    if (!has_work(call)) {
        return QC_OK;
    }
    if (kernel->contract.zeroed_workspace) {
        TRY(call->device->fill(call->device, call->workspace, 0,
                               kernel_workspace_bytes(kernel, call), call->stream, error));
    }
    return kernel->run(call, error);
}

qc_status require_data(const qc_argument *argument, qc_error *error) {
    if (!argument->tensor.data && qc_tensor_count(&argument->tensor) > 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the data of %s is NULL; point it at %zu bytes",
                       argument->name, qc_tensor_bytes(&argument->tensor));
    }
    return QC_OK;
}
