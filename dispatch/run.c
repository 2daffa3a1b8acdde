/* One call from host memory to host memory, on any device. */
#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/promises.h"
#include "dispatch/staging.h"

static qc_status validate(qc_call *call, qc_error *error) {
    TRY(qc_plan(call, error));
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        TRY(require_data(&call->inputs[i], error));
    }
    return qc_check_tables(call, error);
}

static qc_status place_tensors(staging *memory, const qc_kernel *kernel, qc_call *call,
                               qc_call *placed, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (tensor_present(&call->inputs[i].tensor)) {
            TRY(staging_present(memory, kernel, &placed->inputs[i].tensor, error));
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor *output = &call->outputs[i].tensor;
        if (!tensor_present(output)) {
            continue;
        }
        TRY(qc_tensor_allocate(output, error));
        void **data = &placed->outputs[i].tensor.data;
        *data = output->data;
        if (!memory->device->is_host) {
            TRY(staging_allocate(memory, qc_tensor_bytes(output), data, error));
        }
    }
    return QC_OK;
}

static qc_status launch(staging *memory, const qc_kernel *kernel, qc_call *placed,
                        qc_error *error) {
    const qc_device *device = memory->device;
    void *flag = NULL;
    int32_t refused = 0;
    TRY(staging_allocate(memory, kernel_workspace_bytes(kernel, placed), &placed->workspace,
                         error));
    TRY(staging_allocate(memory, sizeof refused, &flag, error));
    TRY(device->fill(device, flag, 0, sizeof refused, NULL, error));
    placed->refused = flag;
    TRY(kernel_launch(kernel, placed, error));
    TRY(device->synchronize(device, NULL, error));
    TRY(device->copy(device, &refused, flag, sizeof refused, NULL, error));
    return refused ? QC_FAIL(error, QC_ERROR_VALUE,
                             "the kernel refused the data; run the call on the reference to see "
                             "which value is bad, if any")
                   : QC_OK;
}

static qc_status download_outputs(const qc_call *placed, const qc_call *call, qc_error *error) {
    const qc_device *device = placed->device;
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_tensor *output = &call->outputs[i].tensor;
        const void *result = placed->outputs[i].tensor.data;
        if (result != output->data) {
            TRY(device->copy(device, output->data, result, qc_tensor_bytes(output), NULL, error));
        }
    }
    return QC_OK;
}

static qc_status run_validated(const qc_backend *backend, const qc_kernel *kernel,
                               const qc_device *device, qc_call *call, qc_route *route,
                               qc_error *error) {
    staging memory;
    TRY(staging_begin(&memory, backend, device, error));
    qc_call placed = *call;
    placed.device = memory.device;
    placed.context = kernel->context;
    placed.stream = placed.state = NULL;

    qc_status status = place_tensors(&memory, kernel, call, &placed, error);
    if (status == QC_OK && kernel->prepare) {
        status = kernel->prepare(&placed, &placed.state, error);
    }
    if (status == QC_OK) {
        if (route) {
            *route = kernel_route(backend, kernel, &placed);
        }
        status = launch(&memory, kernel, &placed, error);
        if (kernel->prepare && kernel->release) {
            kernel->release(placed.state);
        }
    }
    if (status == QC_OK) {
        status = download_outputs(&placed, call, error);
    }
    staging_release(&memory);
    if (status != QC_OK) {
        qc_free_outputs(call);
    }
    return status;
}

static qc_status run_reference(qc_call *call, qc_route *route, qc_error *error) {
    return run_validated(qc_reference(), qc_kernel_find(qc_reference(), call), NULL, call, route,
                         error);
}

qc_status qc_run(const qc_backend *backend, qc_call *call, qc_route *route, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    TRY(validate(call, error));
    const qc_kernel *kernel = qc_kernel_find(backend, call);
    if (!kernel || !kernel_takes_any_data(kernel) || backend == qc_reference()) {
        return run_reference(call, route, error);
    }
    qc_status status = run_validated(backend, kernel, NULL, call, route, error);
    /* A fast kernel may know only that some value is bad. The reference says which. */
    if (status == QC_ERROR_VALUE && run_reference(call, NULL, error) == QC_OK) {
        qc_free_outputs(call);
    }
    return status;
}

qc_status qc_run_kernel(const qc_backend *backend, const qc_kernel *kernel, const qc_device *device,
                        qc_call *call, qc_route *route, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    TRY(validate(call, error));
    if (!qc_kernel_takes(kernel, call)) {
        return QC_FAIL(
            error, QC_ERROR_UNSUPPORTED,
            "the kernel does not take this call; see its contract and `supports`, or use qc_run");
    }
    TRY(kernel_check_promises(kernel, call, error));
    return run_validated(backend, kernel, device, call, route, error);
}
