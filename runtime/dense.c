/* Dense layers, and the dense product that dequantizing layers end in. */
#include "runtime/forward_context.h"

qc_status prepare_dense(forward_context *context, const qc_tensor *weight, qc_dtype dtype,
                        device_cache *made, qc_error *error) {
    qc_call call = {.format = "dense", .op = "gemm"};
    qc_tensor converted;
    TRY(context_convert(context, weight, dtype, &converted, error));
    qc_set_input(&call, "x", context_sample(context, dtype));
    qc_set_input(&call, "weight", converted);
    TRY(context_set_bias(context, &call, dtype, error));
    return context_prepare(context, &call, made, error);
}

qc_status prepare_dequantized(forward_context *context, qc_call *call, qc_dtype dtype,
                              device_cache *made, qc_error *error) {
    qc_set_text(call, "dtype", qc_dtype_name(dtype));
    TRY(context_run_backend(context, call, error));
    return prepare_dense(context, qc_output(call, "weight"), dtype, made, error);
}

static qc_status check(qc_call *description, qc_error *error) {
    const qc_tensor *weight = qc_input(description, "weight");
    qc_call call = call_for(description, "dense", "gemm");
    qc_dtype dtype = tensor_present(weight) ? weight->dtype : QC_F32;
    qc_set_input(&call, "x", matrix_view(NULL, dtype, 1, weight->shape[1]));
    return check_as(description, call, error);
}

static qc_status make_product(forward_context *context, device_cache *made, qc_error *error) {
    return prepare_dense(context, layer_tensor(context->layer, "weight"), context->dtype, made,
                         error);
}

static qc_status forward(forward_context *context, qc_error *error) {
    return context_run_product(context, SLOT_PRODUCT, context->dtype, make_product, error);
}

static qc_status store(const layer *self, qc_stored_layer *info, qc_error *error) {
    (void)error;
    info->dtype = layer_tensor(self, "weight")->dtype;
    info->bits = float_bits(info->dtype);
    return QC_OK;
}

const layer_kind dense_layer = {
    .format = "dense", .tensors = {"weight"}, .check = check, .forward = forward, .store = store};
