/* Preparing and running operations within one call of a layer. */
#include "runtime/pass.h"

#include "dispatch/staging.h"

qc_status pass_hold(pass *run, slot which, int64_t key, resident_maker make, const resident **item,
                    qc_error *error) {
    resident *held = &run->layer->held[which];
    if ((held->prepared || held->array) && held->key == key) {
        *item = held;
        return QC_OK;
    }
    resident *staged = &run->layer->staged[which];
    staged->key = key;
    *item = staged;
    return make(run, staged, error);
}

/* The backend's kernel for a planned call, unless its contract asks more of the data or of the
 * caller than a layer can promise. */
static const qc_kernel *usable_kernel(const pass *run, const qc_call *call) {
    const qc_kernel *kernel = qc_kernel_find(pass_settings(run)->backend, call);
    bool usable =
        kernel && kernel_takes_any_data(kernel) && kernel->contract.alignment <= ARRAY_ALIGNMENT;
    return usable ? kernel : NULL;
}

qc_status pass_prepare_on_backend(const pass *run, qc_call *call, resident *made, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    call->threads = where->threads;
    TRY(qc_plan(call, error));
    if (!usable_kernel(run, call)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the backend has no kernel for it");
    }
    return qc_prepare(where->backend, where->device, call, &made->prepared, error);
}

qc_status pass_prepare(const pass *run, qc_call *call, resident *made, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    qc_status status = pass_prepare_on_backend(run, call, made, error);
    if (status != QC_ERROR_UNSUPPORTED) {
        return status;
    }
    made->on_host = !where->device->is_host;
    return qc_prepare(qc_reference(), made->on_host ? NULL : where->device, call, &made->prepared,
                      error);
}

static qc_status run_and_keep(pass *run, const qc_kernel *kernel, qc_call *call, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    call->threads = where->threads;
    TRY(pass_check_room(run, QC_MAX_OUTPUTS, error));
    TRY(kernel ? qc_run_kernel(where->backend, kernel, where->device, call, NULL, error)
               : qc_run(qc_reference(), call, NULL, error));
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        pass_keep(run, NULL, call->outputs[i].tensor.data);
    }
    return QC_OK;
}

qc_status pass_run_reference(pass *run, qc_call *call, qc_error *error) {
    return run_and_keep(run, NULL, call, error);
}

/* qc_run would use the backend's own device, not the place's. */
qc_status pass_run_backend(pass *run, qc_call *call, qc_error *error) {
    TRY(qc_plan(call, error));
    qc_status status = run_and_keep(run, usable_kernel(run, call), call, error);
    return status == QC_ERROR_UNSUPPORTED ? pass_run_reference(run, call, error) : status;
}

qc_status pass_watch_input(pass *run, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    if (where->device->is_host || run->m == 0) {
        return QC_OK;
    }
    qc_tensor flag = vector_view(NULL, QC_I32, 1);
    TRY(pass_allocate(run, &flag, error));
    run->refused = flag.data;
    return where->device->fill(where->device, flag.data, 0, sizeof(int32_t), where->stream, error);
}

static qc_status run_in_place(pass *run, const resident *item, qc_call *call,
                              const qc_argument *outputs, qc_error *error) {
    size_t workspace_bytes = 0;
    TRY(qc_prepared_plan(item->prepared, call, &workspace_bytes, &run->trace.route, error));
    qc_tensor workspace = vector_view(NULL, QC_U8, (int64_t)workspace_bytes);
    TRY((item->on_host ? pass_allocate_host : pass_allocate)(run, &workspace, error));
    for (; outputs->name; outputs++) {
        qc_set_output_data(call, outputs->name, outputs->tensor.data);
    }
    call->workspace = workspace.data;
    call->threads = pass_settings(run)->threads;
    call->stream = item->on_host ? NULL : pass_settings(run)->stream;
    call->refused = item->on_host ? NULL : run->refused;
    return qc_prepared_run(item->prepared, call, error);
}

/* Brings the inputs to the host for the reference, and sends its outputs back. */
static qc_status run_through_host(pass *run, const resident *item, qc_call *call,
                                  const qc_argument *outputs, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor *input = &call->inputs[i].tensor;
        qc_tensor on_device = *input;
        TRY(pass_allocate_host(run, input, error));
        TRY(gather_rows(where->device, where->stream, input->data, &on_device, error));
    }
    qc_argument results[QC_MAX_OUTPUTS + 1] = {0};
    for (int i = 0; outputs[i].name; i++) {
        results[i] = outputs[i];
        TRY(pass_allocate_host(run, &results[i].tensor, error));
    }
    TRY(run_in_place(run, item, call, results, error));
    for (int i = 0; outputs[i].name; i++) {
        TRY(scatter_rows(where->device, where->stream, &outputs[i].tensor, results[i].tensor.data,
                         error));
    }
    return QC_OK;
}

qc_status pass_run(pass *run, const resident *item, qc_call *call, const qc_argument *outputs,
                   qc_error *error) {
    if (run->m == 0) {
        return QC_OK;
    }
    return (item->on_host ? run_through_host : run_in_place)(run, item, call, outputs, error);
}

qc_status pass_wait(pass *run, qc_error *error) {
    const qc_placement *where = pass_settings(run);
    int32_t refused = 0;
    if (run->refused) {
        TRY(where->device->copy(where->device, &refused, run->refused, sizeof refused,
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

qc_status pass_finish(pass *run, const resident *item, qc_call *call, qc_error *error) {
    if (run->m == 0) {
        return QC_OK;
    }
    bool direct = pass_can_use(run, run->y);
    qc_argument y[2] = {{"y", matrix_view(qc_array_modify(run->y), qc_array_tensor(run->y)->dtype,
                                          run->m, run->layer->description.n)}};
    if (!direct) {
        TRY(pass_allocate(run, &y[0].tensor, error));
    }
    TRY(pass_run(run, item, call, y, error));
    run->trace.format = call->format;
    run->trace.op = call->op;
    if (!direct) {
        TRY(pass_copy_array(run, run->y, y[0].tensor.data, false, error));
    }
    return pass_wait(run, error);
}

qc_status pass_multiply(pass *run, const resident *item, const qc_tensor *x, qc_error *error) {
    qc_call call = {.inputs = {{"x", *x}}};
    return pass_finish(run, item, &call, error);
}

qc_status pass_plain(pass *run, slot which, qc_dtype dtype, resident_maker make, qc_error *error) {
    const resident *product = NULL;
    qc_tensor x;
    TRY(pass_hold(run, which, dtype, make, &product, error));
    TRY(pass_input(run, dtype, &x, error));
    return pass_multiply(run, product, &x, error);
}
