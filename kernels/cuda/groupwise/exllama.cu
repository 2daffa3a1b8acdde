// GPTQ's `exllama`: a product whose parameters choose the path, and whose inputs include the memory
// for its temporary matrices.
#include "kernels/cuda/groupwise/product.cuh"

namespace {

Route route_of(const qc_call *call) {
    const Layer &layer = prepared_of(call).layer;
    const int64_t threshold = qc_parameter(call, "matmul_recons_thd")->integer;
    if (threshold != 0 && call->m >= threshold) {
        return {Path::EXPAND, layer.input_at != nullptr, true};
    }
    const bool fuses_remap = qc_parameter(call, "matmul_fused_remap")->integer;
    return {fused_path(layer, batch_of(call)), layer.input_at && !fuses_remap, false};
}

Product exllama_product(const qc_call *call) {
    return {prepared_of(call), batch_of(call), route_of(call), call->workspace};
}

qc_status find_scratch(const qc_call *call, const char *name, int64_t needed, void **memory,
                       qc_error *error) {
    const qc_tensor *scratch = qc_input(call, name);
    const int64_t count = scratch->data ? element_count(scratch) : 0;
    if (count < needed) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "%s has %lld elements, but this call needs %lld; pass a larger one", name,
                       static_cast<long long>(count), static_cast<long long>(needed));
    }
    *memory = scratch->data;
    return QC_OK;
}

qc_status run_exllama(const qc_call *call, qc_error *error) {
    TRY(check_prepared_dtype(call, error));
    const Product product = exllama_product(call);
    Scratch scratch = {};
    if (product.route.given_x) {
        TRY(find_scratch(call, "temp_state", call->m * call->k, &scratch.x, error));
    }
    if (product.route.given_weights) {
        TRY(find_scratch(call, "temp_dq", call->k * call->n, &scratch.weights, error));
    }
    return multiply(product, scratch, call->stream, error);
}

} // namespace

void add_exllama_product(KernelTable &table) {
    // Its scratch tensors have no room for gaps.
    add_product<Gaps::FORBIDDEN, exllama_product, run_exllama>(table, "gptq", "exllama");
}
