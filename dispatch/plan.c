/* Validating a call against its operation's description. */
#include "base/call.h"
#include "base/float_mode.h"
#include "base/text.h"
#include "dispatch/formats.h"

static qc_status refuse_unknown_param(const qc_op_info *op, const char *name, qc_error *error) {
    for (int i = 0; i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        if (strcmp(op->params[i].value.name, name) == 0) {
            return QC_OK;
        }
    }
    qc_describe(error, "%s has no parameter '%s'; it takes", op->name, escaped(name).text);
    for (int i = 0; i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        error_append(error, "%s %s", i ? "," : "", op->params[i].value.name);
    }
    error_append(error, "%s", op->params[0].value.name ? "" : " none");
    return QC_ERROR_VALUE;
}

static qc_status resolve_params(qc_call *call, const qc_format_info *format, const qc_op_info *op,
                                qc_error *error) {
    for (int i = 0; i < QC_MAX_PARAMS && call->params[i].name; i++) {
        TRY(refuse_unknown_param(op, call->params[i].name, error));
    }
    qc_param resolved[QC_MAX_PARAMS] = {0};
    for (int i = 0; i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        qc_param *param = &resolved[i];
        *param = op->params[i].value;
        const qc_param *given = qc_parameter(call, param->name);
        if (given->name) {
            TRY(param_assign(param, given, error));
        } else if (op->params[i].required) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the parameter %s is missing; %s needs it",
                           param->name, op->name);
        } else if (strcmp(param->name, "zero_rule") == 0) {
            param->text = format->zero_rule;
        }
    }
    memcpy(call->params, resolved, sizeof resolved);
    return QC_OK;
}

static qc_status check_stride(const operation *op, qc_argument *input, qc_error *error) {
    qc_tensor *tensor = &input->tensor;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        if (tensor->strides[axis] != 0) {
            return QC_FAIL(error, QC_ERROR_SHAPE,
                           "%s has strides, which only the checker may set; pass a contiguous copy",
                           input->name);
        }
    }
    if (tensor->rank > 0 && tensor->row_stride == tensor->shape[tensor->rank - 1]) {
        tensor->row_stride = 0;
    }
    if (tensor->row_stride == 0) {
        return QC_OK;
    }
    if (!op->is_product || strcmp(input->name, "x") != 0 || tensor->rank != 2) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "%s has a row stride; only a product's x of rank 2 may", input->name);
    }
    if (tensor->row_stride < tensor->shape[1] ||
        tensor->row_stride > TENSOR_MAX_COUNT / max_i64(tensor->shape[0], 1)) {
        return QC_FAIL(
            error, QC_ERROR_SHAPE,
            "x has rows of %" PRId64 " and a row stride of %" PRId64
            "; expected 0, or a stride of at least a row that spans at most 2^56 elements",
            tensor->shape[1], tensor->row_stride);
    }
    return QC_OK;
}

static qc_status check_size(const qc_argument *argument, qc_error *error) {
    qc_status status =
        tensor_present(&argument->tensor) ? tensor_check_size(&argument->tensor, error) : QC_OK;
    if (status != QC_OK) {
        error_prefix(error, "%s", argument->name);
    }
    return status;
}

static qc_status check_inputs(qc_call *call, const operation *op, qc_error *error) {
    const qc_argument_info *known = op->info.inputs;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_argument *input = &call->inputs[i];
        const qc_argument_info *info = input_info(op, input->name);
        if (!info) {
            qc_describe(error, "%s has no input '%s'; it takes", op->info.name,
                        escaped(input->name).text);
            for (int j = 0; j < QC_MAX_INPUTS && known[j].name; j++) {
                error_append(error, "%s %s", j ? "," : "", known[j].name);
            }
            error_append(error, "%s", known[0].name ? "" : " none");
            return QC_ERROR_VALUE;
        }
        input->name = info->name;
        if (tensor_present(&input->tensor)) {
            TRY(check_size(input, error));
            TRY(check_stride(op, input, error));
        }
    }
    for (int i = 0; i < QC_MAX_INPUTS && known[i].name; i++) {
        if (!(known[i].flags & QC_ARG_OPTIONAL) && !tensor_present(qc_input(call, known[i].name))) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the input %s is missing; %s needs it",
                           known[i].name, op->info.name);
        }
    }
    return QC_OK;
}

static qc_status resolve_names(qc_call *call, const operation **op, qc_error *error) {
    const qc_format_info *format = NULL;
    TRY(qc_format_find(call->format, &format, error));
    TRY(operation_find(call->format, call->op, op, error));
    TRY(resolve_params(call, format, &(*op)->info, error));
    TRY(check_inputs(call, *op, error));
    call->format = format->family;
    call->op = (*op)->info.name;
    return QC_OK;
}

qc_status check_call_names(const qc_call *call, qc_error *error) {
    qc_call copy = *call;
    const operation *op = NULL;
    return resolve_names(&copy, &op, error);
}

qc_status qc_plan(qc_call *call, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const operation *op = NULL;
    memset(call->outputs, 0, sizeof call->outputs);
    TRY(resolve_names(call, &op, error));
    call->m = call->n = call->k = call->group_size = call->experts = call->bits = 0;
    call->dtype = QC_NONE;
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        call->outputs[i].name = op->info.outputs[i].name;
    }
    TRY(op->plan(call, error));
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        TRY(check_size(&call->outputs[i], error));
    }
    return QC_OK;
}

qc_status qc_check_tables(const qc_call *call, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    const operation *op = NULL;
    TRY(operation_find(call->format, call->op, &op, error));
    TRY(op->check_tables ? op->check_tables(call, error) : QC_OK);
    return op->check_call_tables ? op->check_call_tables(call, error) : QC_OK;
}
