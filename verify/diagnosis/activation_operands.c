/* The operands of the quantizer of x, as an operation of its own. */
#include "base/tensor.h"
#include "verify/diagnosis/operands.h"

bool is_quantizer_of_x(const qc_call *call) {
    return tensor_present(qc_output(call, "x_codes"));
}

static bool read_facts(const qc_call *call, activation_facts *facts) {
    *facts = (activation_facts){0};
    activation_scheme *scheme = &facts->scheme;
    if (activation_scheme_parse(qc_parameter(call, "activations")->text, scheme, NULL) != QC_OK) {
        return false;
    }
    scheme->divisor = (float)qc_parameter(call, "divisor")->real;
    scheme->scale_dtype = qc_dtype_from_name(qc_parameter(call, "x_scale_dtype")->text);
    facts->ties = strcmp(qc_parameter(call, "ties")->text, "away") == 0 ? TIES_AWAY : TIES_EVEN;
    return true;
}

void find_activation_packing(const qc_call *call, const char *name, view *v) {
    activation_facts facts;
    if (strcmp(name, "x_codes") == 0 && read_facts(call, &facts) &&
        activation_is_float(&facts.scheme)) {
        int32_t bits = facts.scheme.element == ELEMENT_E2M1 ? NIBBLE_BITS : BYTE_BITS;
        layer_dims dims = {.n = call->m, .k = call->k, .bits = bits};
        v->packed = packed_matrix_of(name, &v->tensor, locate_in_stream, &dims, ROLE_CODE);
    }
}

void read_activation_operands(const qc_call *call, call_model *s) {
    if (read_facts(call, &s->x_facts)) {
        s->traits = FITS_BLOCKS;
        s->recipe = recipe_of_x(&s->x_facts, call);
    }
}
