/* Dense layers, and the dense product that dequantizing layers end in. */
#include "runtime/pass.h"

qc_status prepare_dense(pass *run, const qc_tensor *weight, qc_dtype dtype, resident *made,
                        qc_error *error) {
    qc_call call = {.format = "dense", .op = "gemm"};
    qc_tensor converted;
    TRY(pass_convert(run, weight, dtype, &converted, error));
    qc_set_input(&call, "x", pass_sample(run, dtype));
    qc_set_input(&call, "weight", converted);
    TRY(pass_set_bias(run, &call, dtype, error));
    return pass_prepare(run, &call, made, error);
}

qc_status prepare_dequantized(pass *run, qc_call *call, qc_dtype dtype, resident *made,
                              qc_error *error) {
    qc_set_text(call, "dtype", qc_dtype_name(dtype));
    TRY(pass_run_backend(run, call, error));
    return prepare_dense(run, qc_output(call, "weight"), dtype, made, error);
}

static qc_status check(qc_call *description, qc_error *error) {
    const qc_tensor *weight = qc_input(description, "weight");
    qc_call call = call_for(description, "dense", "gemm");
    qc_dtype dtype = tensor_present(weight) ? weight->dtype : QC_F32;
    qc_set_input(&call, "x", matrix_view(NULL, dtype, 1, weight->shape[1]));
    return check_as(description, call, error);
}

static qc_status make_product(pass *run, resident *made, qc_error *error) {
    return prepare_dense(run, layer_tensor(run->layer, "weight"), run->dtype, made, error);
}

static qc_status forward(pass *run, qc_error *error) {
    return pass_plain(run, SLOT_PRODUCT, run->dtype, make_product, error);
}

const layer_kind dense_layer = {
    .format = "dense", .tensors = {"weight"}, .check = check, .forward = forward};
