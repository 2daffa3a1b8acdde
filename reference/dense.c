/* What needs no quantized weight: the dense product, and the quantizers of x. */
#include "reference/activations.h"
#include "reference/product.h"

static qc_status plan_gemm(qc_call *call, qc_error *error) {
    TRY(plan_dense_weight(call, error));
    return plan_product(call, QC_BIT(call->dtype), error);
}

static void dense_row(const qc_call *call, int64_t n, float *row) {
    load_row(qc_input(call, "weight"), n, row);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    return exact_product(call, dense_row, BIAS_AS_GIVEN, error);
}

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .inputs = {{"x"}, WEIGHT("weight"), OPTIONAL_WEIGHT("bias")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_gemm,
    .has_usual_dtypes = bias_has_usual_dtype,
    .run = gemm,
};

const operation *const dense_operations[MAX_FORMAT_OPERATIONS] = {
    &gemm_operation, &quantize_activations_operation, NULL};
