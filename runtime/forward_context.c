/* Preparing and running operations within one call of a layer. */
#include "runtime/forward_context.h"

#include "dispatch/staging.h"

qc_status context_hold(forward_context *context, slot which, int64_t key, cache_maker make,
                       const device_cache **item, qc_error *error) {
    device_cache *held = &context->layer->held[which];
    if ((held->prepared || held->array) && held->key == key) {
        *item = held;
        return QC_OK;
    }
    device_cache *staged = &context->layer->staged[which];
    staged->key = key;
    *item = staged;
    return make(context, staged, error);
}

/* The backend's kernel for a planned call, unless its contract asks more of the data or of the
 * caller than a layer can promise. */
static const qc_kernel *usable_kernel(const forward_context *context, const qc_call *call) {
    const qc_kernel *kernel = qc_kernel_find(context_settings(context)->backend, call);
    bool usable =
        kernel && kernel_takes_any_data(kernel) && kernel->contract.alignment <= ARRAY_ALIGNMENT;
    return usable ? kernel : NULL;
}

qc_status context_prepare_on_backend(const forward_context *context, qc_call *call,
                                     device_cache *made, qc_error *error) {
    const qc_placement *where = context_settings(context);
    call->threads = where->threads;
    TRY(qc_plan(call, error));
    if (!usable_kernel(context, call)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the backend has no kernel for it");
    }
    return qc_prepare(where->backend, where->device, call, &made->prepared, error);
}

qc_status context_prepare(const forward_context *context, qc_call *call, device_cache *made,
                          qc_error *error) {
    const qc_placement *where = context_settings(context);
    qc_status status = context_prepare_on_backend(context, call, made, error);
    if (status != QC_ERROR_UNSUPPORTED) {
        return status;
    }
    made->on_host = !where->device->is_host;
    return qc_prepare(qc_reference(), made->on_host ? NULL : where->device, call, &made->prepared,
                      error);
}

static qc_status run_and_keep(forward_context *context, const qc_kernel *kernel, qc_call *call,
                              qc_error *error) {
    const qc_placement *where = context_settings(context);
    call->threads = where->threads;
    TRY(context_check_room(context, QC_MAX_OUTPUTS, error));
    TRY(kernel ? qc_run_kernel(where->backend, kernel, where->device, call, NULL, error)
               : qc_run(qc_reference(), call, NULL, error));
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        context_keep(context, NULL, call->outputs[i].tensor.data);
    }
    return QC_OK;
}

qc_status context_run_reference(forward_context *context, qc_call *call, qc_error *error) {
    return run_and_keep(context, NULL, call, error);
}

/* qc_run would use the backend's own device, not the placement's. */
qc_status context_run_backend(forward_context *context, qc_call *call, qc_error *error) {
    TRY(qc_plan(call, error));
    qc_status status = run_and_keep(context, usable_kernel(context, call), call, error);
    return status == QC_ERROR_UNSUPPORTED ? context_run_reference(context, call, error) : status;
}

qc_status context_watch_input(forward_context *context, qc_error *error) {
    const qc_placement *where = context_settings(context);
    if (where->device->is_host || context->m == 0) {
        return QC_OK;
    }
    qc_tensor flag = vector_view(NULL, QC_I32, 1);
    TRY(context_allocate(context, &flag, error));
    context->refused = flag.data;
    return where->device->fill(where->device, flag.data, 0, sizeof(int32_t), where->stream, error);
}

static qc_status run_in_place(forward_context *context, const device_cache *item, qc_call *call,
                              const qc_argument *outputs, qc_error *error) {
    size_t workspace_bytes = 0;
    TRY(qc_prepared_plan(item->prepared, call, &workspace_bytes, &context->trace.route, error));
    qc_tensor workspace = vector_view(NULL, QC_U8, (int64_t)workspace_bytes);
    TRY((item->on_host ? context_allocate_host : context_allocate)(context, &workspace, error));
    for (; outputs->name; outputs++) {
        qc_set_output_data(call, outputs->name, outputs->tensor.data);
    }
    call->workspace = workspace.data;
    call->threads = context_settings(context)->threads;
    call->stream = item->on_host ? NULL : context_settings(context)->stream;
    call->refused = item->on_host ? NULL : context->refused;
    return qc_prepared_run(item->prepared, call, error);
}

/* Brings the inputs to the host for the reference, and sends its outputs back. */
static qc_status run_through_host(forward_context *context, const device_cache *item, qc_call *call,
                                  const qc_argument *outputs, qc_error *error) {
    const qc_placement *where = context_settings(context);
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor *input = &call->inputs[i].tensor;
        qc_tensor on_device = *input;
        TRY(context_allocate_host(context, input, error));
        TRY(gather_rows(where->device, where->stream, input->data, &on_device, error));
    }
    qc_argument results[QC_MAX_OUTPUTS + 1] = {0};
    for (int i = 0; outputs[i].name; i++) {
        results[i] = outputs[i];
        TRY(context_allocate_host(context, &results[i].tensor, error));
    }
    TRY(run_in_place(context, item, call, results, error));
    for (int i = 0; outputs[i].name; i++) {
        TRY(scatter_rows(where->device, where->stream, &outputs[i].tensor, results[i].tensor.data,
                         error));
    }
    return QC_OK;
}

qc_status context_run(forward_context *context, const device_cache *item, qc_call *call,
                      const qc_argument *outputs, qc_error *error) {
    if (context->m == 0) {
        return QC_OK;
    }
    return (item->on_host ? run_through_host : run_in_place)(context, item, call, outputs, error);
}

qc_status context_wait(forward_context *context, qc_error *error) {
    const qc_placement *where = context_settings(context);
    int32_t refused = 0;
    if (context->refused) {
        TRY(where->device->copy(where->device, &refused, context->refused, sizeof refused,
                                where->stream, error));
    }
    TRY(where->device->synchronize(where->device, where->stream, error));
    if (refused) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "x cannot be quantized: it has a NaN or an infinity, or a row whose norm "
                       "overflows f32");
    }
    return QC_OK;
}

qc_status context_finish(forward_context *context, const device_cache *item, qc_call *call,
                         qc_error *error) {
    if (context->m == 0) {
        return QC_OK;
    }
    bool direct = context_can_use(context, context->y);
    qc_argument y[2] = {
        {"y", matrix_view(qc_array_modify(context->y), qc_array_tensor(context->y)->dtype,
                          context->m, context->layer->description.n)}};
    if (!direct) {
        TRY(context_allocate(context, &y[0].tensor, error));
    }
    TRY(context_run(context, item, call, y, error));
    context->trace.format = call->format;
    context->trace.op = call->op;
    if (!direct) {
        TRY(context_copy_array(context, context->y, y[0].tensor.data, false, error));
    }
    return context_wait(context, error);
}

qc_status context_multiply(forward_context *context, const device_cache *item, const qc_tensor *x,
                           qc_error *error) {
    qc_call call = {.inputs = {{"x", *x}}};
    return context_finish(context, item, &call, error);
}

qc_status context_run_product(forward_context *context, slot which, qc_dtype dtype,
                              cache_maker make, qc_error *error) {
    const device_cache *product = NULL;
    qc_tensor x;
    TRY(context_hold(context, which, dtype, make, &product, error));
    TRY(context_input(context, dtype, &x, error));
    return context_multiply(context, product, &x, error);
}
