/* Filling in a call. A full array holds a name that no operation has, so qc_plan will refuse the
 * call, and dropping one more entry hides nothing. */
#include <quantcheck/ops.h>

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
