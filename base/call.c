/* Filling in a call. */
#include "base/call.h"

#include <quantcheck/ops.h>

qc_status param_assign(qc_param *param, const qc_param *given, qc_error *error) {
    static const char *const kind_names[] = {[QC_PARAM_INT] = "a whole number",
                                             [QC_PARAM_BOOL] = "true or false",
                                             [QC_PARAM_REAL] = "a number",
                                             [QC_PARAM_TEXT] = "text"};
    bool whole = given->kind == QC_PARAM_INT;
    if (param->kind == QC_PARAM_TEXT && given->kind == QC_PARAM_TEXT && given->text) {
        param->text = given->text;
    } else if (param->kind == QC_PARAM_REAL && (whole || given->kind == QC_PARAM_REAL)) {
        param->real = whole ? (double)given->integer : given->real;
    } else if (param->kind == QC_PARAM_BOOL && (whole || given->kind == QC_PARAM_BOOL)) {
        param->integer = given->integer != 0;
    } else if (param->kind == QC_PARAM_INT && whole) {
        param->integer = given->integer;
    } else {
        return QC_FAIL(error, QC_ERROR_VALUE, "the parameter %s must be %s", param->name,
                       kind_names[param->kind]);
    }
    return QC_OK;
}

/* This and qc_set_input drop an entry that does not fit. That hides nothing: a full array holds a
 * name that no operation has, so qc_plan will refuse the call. */
static void set_param(qc_call *call, qc_param param) {
    for (int i = 0; i < QC_MAX_PARAMS; i++) {
        if (!call->params[i].name || strcmp(call->params[i].name, param.name) == 0) {
            call->params[i] = param;
            return;
        }
    }
}

void qc_set_int(qc_call *call, const char *name, int64_t value) {
    set_param(call, (qc_param){.name = name, .kind = QC_PARAM_INT, .integer = value});
}

void qc_set_bool(qc_call *call, const char *name, bool value) {
    set_param(call, (qc_param){.name = name, .kind = QC_PARAM_BOOL, .integer = value});
}

void qc_set_real(qc_call *call, const char *name, double value) {
    set_param(call, (qc_param){.name = name, .kind = QC_PARAM_REAL, .real = value});
}

void qc_set_text(qc_call *call, const char *name, const char *value) {
    set_param(call, (qc_param){.name = name, .kind = QC_PARAM_TEXT, .text = value});
}

void qc_set_input(qc_call *call, const char *name, qc_tensor tensor) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        if (!call->inputs[i].name || strcmp(call->inputs[i].name, name) == 0) {
            call->inputs[i] = (qc_argument){name, tensor};
            return;
        }
    }
}

void qc_set_output_data(qc_call *call, const char *name, void *data) {
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        if (strcmp(call->outputs[i].name, name) == 0) {
            call->outputs[i].tensor.data = data;
        }
    }
}

void qc_free_outputs(qc_call *call) {
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        qc_tensor_free(&call->outputs[i].tensor);
    }
}
