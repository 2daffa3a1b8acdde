// What the groupwise products share with `exllama`, which chooses its path and its memory itself.
#ifndef KERNELS_CUDA_GROUPWISE_PRODUCT_CUH
#define KERNELS_CUDA_GROUPWISE_PRODUCT_CUH

#include "kernels/cuda/groupwise/prepare.cuh"

enum class Path {
    GEMV,
    WGMMA,
    GENERAL,
    EXPAND
};

// A call's path, and which of its temporary matrices the caller provides. The workspace has the
// others.
struct Route {
    Path path;
    bool given_x;       // gathered x, [M, K]
    bool given_weights; // all of the expanded weights, [K, N]
};

// Where those matrices lie, if the route says that they are given.
struct Scratch {
    void *x, *weights;
};

inline const PreparedLayer &prepared_of(const qc_call *call) {
    return *static_cast<const PreparedLayer *>(call->state);
}

// The best of the paths that do not write the weights out.
Path fused_path(const Layer &layer, int64_t m);

const char *path_name(const qc_call *call, Path path);
size_t workspace_bytes(const qc_call *call, const Route &route);
qc_status multiply(const qc_call *call, const Route &route, const Scratch &scratch,
                   qc_error *error);

template <Gaps GAPS> struct ProductState : PreparedLayer {
    qc_status fill(const qc_call *call, qc_error *error) {
        return build(call, GAPS, error);
    }
};

template <Gaps GAPS, Route (*ROUTE_OF)(const qc_call *), decltype(qc_kernel::run) RUN>
void add_product(KernelTable &table, const char *format, const char *op) {
    const auto path = [](const qc_call *call) { return path_name(call, ROUTE_OF(call).path); };
    qc_kernel &row = add_prepared<ProductState<GAPS>, RUN>(table, format, op, path);
    row.contract.owns_weights = true;
    row.contract.strided = true;
    row.supports = supports_layer;
    row.workspace_bytes = [](const qc_call *call) { return workspace_bytes(call, ROUTE_OF(call)); };
}

#endif
