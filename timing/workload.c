#include "timing/workload.h"

#include "base/status.h"
#include "dispatch/formats.h"
#include "timing/operands.h"

uint32_t input_flags(const qc_call *call, const char *name) {
    const operation *op = NULL;
    if (operation_find(call->format, call->op, &op, NULL) != QC_OK) {
        return 0;
    }
    const qc_argument_info *info = input_info(op, name);
    return info ? info->flags : 0;
}

static workload with_whole_group(const workload *w, int64_t k) {
    workload resolved = *w;
    resolved.group_size = w->group_size < 0 ? k : w->group_size;
    return resolved;
}

static void set_parameter(const workload *w, qc_shape shape, const char *name, qc_call *call) {
    const qc_param known[] = {
        {"bits", .integer = w->bits},
        {"nbits", .integer = w->bits},
        {"group_size", .integer = w->group_size},
        {"n", .integer = shape.n},
        {"out_features", .integer = shape.n},
        {"k", .integer = shape.k},
        {"quant_in_features", .integer = shape.k},
        {"count", .integer = shape.n * shape.k},
        {"numel", .integer = shape.n * shape.k},
        {"dtype", QC_PARAM_TEXT, .text = qc_dtype_name(w->dtype)},
        {"zero_rule", QC_PARAM_TEXT, .text = w->contract.zero_rule},
        {"scale_rule", QC_PARAM_TEXT, .text = w->contract.scale_rule},
    };
    for (size_t i = 0; i < LENGTH(known); i++) {
        if (strcmp(known[i].name, name) != 0) {
            continue;
        }
        if (known[i].kind == QC_PARAM_INT) {
            qc_set_int(call, name, known[i].integer);
        } else if (known[i].text) {
            qc_set_text(call, name, known[i].text);
        }
    }
    if (strcmp(name, "sym") == 0) {
        qc_set_bool(call, name, w->contract.symmetric != QC_NEVER);
    }
}

static bool is_wanted(const workload *w, const qc_argument_info *input) {
    if (strcmp(input->name, "bias") == 0) {
        return w->contract.bias == QC_ALWAYS;
    }
    return !(input->flags & QC_ARG_OPTIONAL) || (input->flags & QC_ARG_SCRATCH) ||
           strcmp(input->name, "g_idx") == 0;
}

qc_status workload_plan(const workload *w, qc_shape shape, qc_call *call, qc_error *error) {
    const qc_format_info *format = NULL;
    const qc_op_info *op = NULL;
    TRY(qc_format_find(w->format, &format, error));
    TRY(qc_op_find(w->format, w->op, &op, error));
    if (format->bits && !(format->bits & QC_BIT(w->bits))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no %d-bit codes", w->format, w->bits);
    }
    workload resolved = with_whole_group(w, shape.k);

    *call = (qc_call){.format = w->format, .op = w->op};
    for (int i = 0; i < QC_MAX_PARAMS && op->params[i].value.name; i++) {
        set_parameter(&resolved, shape, op->params[i].value.name, call);
    }
    for (int i = 0; i < QC_MAX_INPUTS && op->inputs[i].name; i++) {
        qc_tensor tensor;
        if (is_wanted(w, &op->inputs[i]) &&
            operand_describe(format->family, op->inputs[i].name, &resolved, shape, &tensor)) {
            qc_set_input(call, op->inputs[i].name, tensor);
        }
    }
    TRY(qc_plan(call, error));
    /* Of the optional outputs only the codes are a quantizer's real work. */
    for (int i = 0; i < QC_MAX_OUTPUTS && op->outputs[i].name; i++) {
        if ((op->outputs[i].flags & QC_ARG_OPTIONAL) && strcmp(op->outputs[i].name, "codes") != 0) {
            call->outputs[i].tensor.dtype = QC_NONE;
        }
    }
    return QC_OK;
}

void workload_add_unpacked(const workload *w, qc_call *call) {
    static const char *const names[] = {"q", "zeros"};
    workload resolved = with_whole_group(w, call->k);
    qc_shape shape = {call->m, call->n, call->k};
    for (size_t i = 0; is_product(call) && i < LENGTH(names); i++) {
        qc_tensor tensor;
        if (operand_describe(call->format, names[i], &resolved, shape, &tensor)) {
            qc_set_input(call, names[i], tensor);
        }
    }
}
