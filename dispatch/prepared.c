/* Weights that stay on a device, in a kernel's own layout, between calls. */
#include "base/call.h"
#include "base/float_mode.h"
#include "base/text.h"
#include "dispatch/formats.h"
#include "dispatch/promises.h"
#include "dispatch/staging.h"

#include <stdlib.h>

/* Longer than any text that planning accepts. */
enum {
    PARAM_TEXT_SIZE = 32
};

struct qc_prepared {
    const qc_backend *backend;
    const qc_kernel *kernel;
    const operation *op;
    qc_call call; /* the parameters and the weights, with device, context and state */
    const void *sources[QC_MAX_INPUTS]; /* where the inputs of `call` were; never read */
    char param_texts[QC_MAX_PARAMS][PARAM_TEXT_SIZE];
    staging weights;
};

static bool is_weight(const operation *op, const char *name) {
    const qc_argument_info *info = input_info(op, name);
    return info && (info->flags & QC_ARG_WEIGHT);
}

/* If so, the layer's tables are among them. Otherwise, as in `dequantize`, they come with each
 * call. */
static bool has_weights(const operation *op) {
    bool found = false;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        found |= (op->info.inputs[i].flags & QC_ARG_WEIGHT) != 0;
    }
    return found;
}

/* Scratch belongs to each call, so here it is taken to be ample. */
static qc_status plan_weights(qc_prepared *prepared, qc_error *error) {
    qc_call *call = &prepared->call;
    TRY(operation_find(call->format, call->op, &prepared->op, error));
    const qc_argument_info *inputs = prepared->op->info.inputs;
    for (int i = 0; i < QC_MAX_INPUTS && inputs[i].name; i++) {
        if ((inputs[i].flags & QC_ARG_SCRATCH) && !tensor_present(qc_input(call, inputs[i].name))) {
            qc_set_input(call, inputs[i].name, vector_view(NULL, QC_F16, TENSOR_MAX_COUNT));
        }
    }
    TRY(qc_plan(call, error));
    for (int i = 0; i < QC_MAX_PARAMS; i++) {
        if (call->params[i].kind == QC_PARAM_TEXT) {
            snprintf(prepared->param_texts[i], PARAM_TEXT_SIZE, "%s", call->params[i].text);
            call->params[i].text = prepared->param_texts[i];
        }
    }
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (is_weight(prepared->op, call->inputs[i].name)) {
            TRY(require_data(&call->inputs[i], error));
        } else {
            call->inputs[i].tensor.data = NULL;
        }
    }
    return has_weights(prepared->op) ? qc_check_tables(call, error) : QC_OK;
}

static qc_status place_weights(qc_prepared *prepared, qc_error *error) {
    const qc_kernel *kernel = prepared->kernel;
    qc_call *call = &prepared->call;
    bool repacks = kernel->prepare && kernel->contract.owns_weights;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor *tensor = &call->inputs[i].tensor;
        if (tensor->data && tensor_present(tensor)) {
            TRY(repacks ? staging_present(&prepared->weights, kernel, tensor, error)
                        : staging_upload(&prepared->weights, tensor, error));
        }
    }
    if (!kernel->prepare) {
        return QC_OK;
    }
    TRY(kernel->prepare(call, &call->state, error));
    qc_status status = call->device->synchronize(call->device, NULL, error);
    if (status != QC_OK && kernel->release) {
        kernel->release(call->state);
    }
    if (repacks) {
        staging_release(&prepared->weights);
        for (int i = 0; i < QC_MAX_INPUTS; i++) {
            call->inputs[i].tensor.data = NULL;
        }
    }
    return status;
}

static qc_status choose_kernel(qc_prepared *prepared, qc_error *error) {
    const qc_backend *backend = prepared->backend;
    const qc_call *call = &prepared->call;
    qc_error reason;
    qc_describe(&reason, "%s has no kernel for this %s %s; qc_reference() has one for every call",
                escaped(backend->name).text, call->format, call->op);
    for (size_t row = 0; row < backend->kernel_count; row++) {
        const qc_kernel *kernel = &backend->kernels[row];
        if (qc_kernel_takes(kernel, call) &&
            kernel_check_promises(kernel, call, &reason) == QC_OK) {
            prepared->kernel = kernel;
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "%s", reason.message);
}

static qc_status prepare(qc_prepared *prepared, const qc_device *device, qc_error *error) {
    qc_call *call = &prepared->call;
    TRY(plan_weights(prepared, error));
    TRY(choose_kernel(prepared, error));
    TRY(staging_begin(&prepared->weights, prepared->backend, device, error));
    call->device = prepared->weights.device;
    call->context = prepared->kernel->context;
    call->stream = call->workspace = call->state = NULL;
    call->refused = NULL;
    return place_weights(prepared, error);
}

qc_status qc_prepare(const qc_backend *backend, const qc_device *device, const qc_call *call,
                     qc_prepared **prepared, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    *prepared = NULL;
    qc_prepared *made = calloc(1, sizeof *made);
    if (!made) {
        return OUT_OF_MEMORY(error);
    }
    made->backend = backend;
    made->call = *call;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        made->sources[i] = call->inputs[i].tensor.data;
    }
    qc_status status = prepare(made, device, error);
    if (status != QC_OK) {
        staging_release(&made->weights);
        free(made);
        return status;
    }
    *prepared = made;
    return QC_OK;
}

static bool was_prepared_from(const qc_prepared *prepared, const qc_argument *weight) {
    const qc_argument *inputs = prepared->call.inputs;
    for (int i = 0; i < QC_MAX_INPUTS && inputs[i].name; i++) {
        if (strcmp(inputs[i].name, weight->name) == 0 && tensor_present(&inputs[i].tensor)) {
            return weight->tensor.data == prepared->sources[i];
        }
    }
    return false;
}

/* Planning leaves a device in a call, and gives its inputs the operation's own copies of their
 * names. qc_set_input puts the caller's name back. */
static bool is_left_from_planning(const qc_call *call, const qc_argument *input) {
    const operation *op = NULL;
    if (!call->device || operation_find(call->format, call->op, &op, NULL) != QC_OK) {
        return false;
    }
    const qc_argument_info *info = input_info(op, input->name);
    return info && info->name == input->name;
}

/* Planning has replaced a `block` of 0 with its meaning. */
static bool was_prepared_with(const qc_prepared *prepared, const qc_param *given) {
    const qc_param *fixed = qc_parameter(&prepared->call, given->name);
    qc_param wanted = *fixed;
    if (!fixed->name || param_assign(&wanted, given, NULL) != QC_OK) {
        return false;
    }
    if (fixed->kind == QC_PARAM_TEXT) {
        return strcmp(wanted.text, fixed->text) == 0;
    }
    bool is_default_block = strcmp(given->name, "block") == 0 && wanted.integer == 0;
    return is_default_block || (wanted.integer == fixed->integer && wanted.real == fixed->real);
}

/* A call may be the one that was prepared, or one planned earlier. Any other weight or parameter in
 * it, such as a bias, would go unused. */
static qc_status refuse_changes(const qc_prepared *prepared, const qc_call *call, qc_error *error) {
    const char *changed = NULL;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        const qc_argument *input = &call->inputs[i];
        if (tensor_present(&input->tensor) && is_weight(prepared->op, input->name) &&
            !was_prepared_from(prepared, input) && !is_left_from_planning(call, input)) {
            changed = input->name;
        }
    }
    for (int i = 0; !call->device && i < QC_MAX_PARAMS && call->params[i].name; i++) {
        if (!was_prepared_with(prepared, &call->params[i])) {
            changed = call->params[i].name;
        }
    }
    return changed ? QC_FAIL(error, QC_ERROR_VALUE,
                             "%s cannot change between calls; give it to qc_prepare",
                             escaped(changed).text)
                   : QC_OK;
}

qc_status qc_prepared_plan(const qc_prepared *prepared, qc_call *call, size_t *workspace_bytes,
                           qc_route *route, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    TRY(refuse_changes(prepared, call, error));
    const qc_call *fixed = &prepared->call;
    call->format = fixed->format;
    call->op = fixed->op;
    memcpy(call->params, fixed->params, sizeof call->params);
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (is_weight(prepared->op, call->inputs[i].name)) {
            call->inputs[i].tensor = (qc_tensor){0};
        }
    }
    for (int i = 0; i < QC_MAX_INPUTS && fixed->inputs[i].name; i++) {
        if (is_weight(prepared->op, fixed->inputs[i].name)) {
            qc_set_input(call, fixed->inputs[i].name, fixed->inputs[i].tensor);
        }
    }
    call->device = fixed->device;
    TRY(qc_plan(call, error));
    call->context = fixed->context;
    call->state = fixed->state;
    /* Our own kernels know whether their state suits another type; nobody checks that of others. */
    bool state_may_not_suit = prepared->kernel->prepare && !prepared->kernel->contract.complete &&
                              call->dtype != fixed->dtype;
    if (state_may_not_suit || !qc_kernel_takes(prepared->kernel, call)) {
        return QC_FAIL(
            error, QC_ERROR_UNSUPPORTED,
            "the prepared kernel does not take this call; prepare one for this type and size of x");
    }
    if (qc_input(call, "x")->row_stride && !prepared->kernel->contract.strided) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "this kernel needs a contiguous x; copy it without its row stride");
    }
    *workspace_bytes = kernel_workspace_bytes(prepared->kernel, call);
    if (route) {
        *route = kernel_route(prepared->backend, prepared->kernel, call);
    }
    return QC_OK;
}

static qc_status check_placed(const qc_kernel *kernel, const qc_argument *argument, bool needed,
                              qc_error *error) {
    if (!kernel_aligned(kernel, &argument->tensor)) {
        return QC_FAIL(
            error, QC_ERROR_VALUE,
            "%s at %p is less aligned than this kernel needs; allocate it through the device",
            argument->name, argument->tensor.data);
    }
    return needed ? require_data(argument, error) : QC_OK;
}

qc_status qc_prepared_run(const qc_prepared *prepared, const qc_call *call, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const qc_kernel *kernel = prepared->kernel;
    if (call->op != prepared->call.op || call->state != prepared->call.state) {
        return QC_FAIL(error, QC_ERROR_STATE, "pass the call to qc_prepared_plan first");
    }
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        TRY(check_placed(kernel, &call->inputs[i], !is_weight(prepared->op, call->inputs[i].name),
                         error));
    }
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        TRY(check_placed(kernel, &call->outputs[i],
                         !(prepared->op->info.outputs[i].flags & QC_ARG_OPTIONAL), error));
    }
    if (!call->workspace && kernel_workspace_bytes(kernel, call) > 0) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "this call needs a workspace of %zu bytes; set its `workspace`",
                       kernel_workspace_bytes(kernel, call));
    }
    if (call->device->is_host && !has_weights(prepared->op)) {
        TRY(qc_check_tables(call, error));
    } else if (call->device->is_host && prepared->op->check_call_tables) {
        TRY(prepared->op->check_call_tables(call, error));
    }
    return kernel_launch(kernel, call, error);
}

qc_status qc_prepared_multiply(const qc_prepared *prepared, const qc_call *planned, void *x,
                               void *y, void *workspace, void *stream, qc_error *error) {
    qc_tensor input = *qc_input(planned, "x");
    if (!tensor_present(&input) || !tensor_present(qc_output(planned, "y"))) {
        return QC_FAIL(error, QC_ERROR_STATE, "pass a product's call to qc_prepared_plan first");
    }
    qc_call call = *planned;
    input.data = x;
    qc_set_input(&call, "x", input);
    qc_set_output_data(&call, "y", y);
    call.workspace = workspace;
    call.stream = stream;
    return qc_prepared_run(prepared, &call, error);
}

void qc_prepared_free(qc_prepared *prepared) {
    USE_DEFAULT_FLOAT_MODE();
    if (!prepared) {
        return;
    }
    if (prepared->kernel->prepare && prepared->kernel->release) {
        prepared->kernel->release(prepared->call.state);
    }
    staging_release(&prepared->weights);
    free(prepared);
}
