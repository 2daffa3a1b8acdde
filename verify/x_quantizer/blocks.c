/* Reading a quantizer's call. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/x_quantizer/x_quantizer.h"

activation_facts x_quantizer_facts(const qc_call *call) {
    activation_facts facts = {.is_static = tensor_present(qc_input(call, "x_scales")) ||
                                           tensor_present(qc_input(call, "x_tensor_scale"))};
    activation_scheme_parse(qc_parameter(call, "activations")->text, &facts.scheme, NULL);
    facts.scheme.divisor = (float)qc_parameter(call, "divisor")->real;
    facts.scheme.scale_dtype = qc_dtype_from_name(qc_parameter(call, "x_scale_dtype")->text);
    return facts;
}

static qc_tensor given_or_made(const qc_call *call, const qc_tensor *outputs, int output) {
    const qc_tensor *given = qc_input(call, call->outputs[output].name);
    return tensor_present(given) ? *given : outputs[output];
}

quantized_x x_quantizer_result(const qc_call *call, const qc_tensor *outputs) {
    return (quantized_x){.scheme = x_quantizer_facts(call).scheme,
                         .m = call->m,
                         .k = call->k,
                         .codes = outputs[X_OUTPUT_CODES],
                         .scales = given_or_made(call, outputs, X_OUTPUT_SCALES),
                         .zeros = given_or_made(call, outputs, X_OUTPUT_ZEROS),
                         .tensor_scale = given_or_made(call, outputs, X_OUTPUT_TENSOR_SCALE)};
}

bool scale_block_next(const activation_scheme *scheme, const qc_call *call, scale_block *block) {
    int64_t total = call->m * call->k;
    block->index += block->count > 0;
    block->start += block->count;
    int64_t rest_of_row = call->k - block->start % call->k;
    block->count = scheme->extent == EXTENT_TENSOR
                       ? total
                       : min_i64(activation_block_length(scheme, call->k), rest_of_row);
    return block->start < total;
}
