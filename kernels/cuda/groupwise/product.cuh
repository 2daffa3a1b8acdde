// What the groupwise products share with those that choose their path, their x or their memory.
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

struct Product {
    const PreparedLayer &prepared;
    Batch batch; // without a list of tiles
    Route route;
    void *workspace;
};

// The call's own x and y.
Batch batch_of(const qc_call *call);

bool has_wgmma(const Layer &layer, int64_t m);
// The best of the paths that do not write the weights out.
Path fused_path(const Layer &layer, const Batch &batch);
Route fastest_route(const Layer &layer, const Batch &batch);
const char *path_name(const Layer &layer, Path path);

// Whether the tiled kernels can read x as it lies, and the pitch that it gets if it is gathered.
bool has_aligned_rows(const Layer &layer, const Rows &x);
int64_t gathered_pitch(const Layer &layer);

qc_status check_prepared_dtype(const qc_call *call, qc_error *error);
size_t workspace_bytes(const Product &product);
qc_status multiply(const Product &product, const Scratch &scratch, void *stream, qc_error *error);
// x is in the order of positions.
qc_status multiply_fused(const PreparedLayer &prepared, Path path, const Batch &batch, void *stream,
                         qc_error *error);

template <Gaps GAPS> struct ProductState : PreparedLayer {
    qc_status fill(const qc_call *call, qc_error *error) {
        return build(call, GAPS, error);
    }
};

template <typename State, decltype(qc_kernel::run) RUN>
void add_layer_row(KernelTable &table, const char *format, const char *op,
                   decltype(qc_kernel::path) path, decltype(qc_kernel::workspace_bytes) bytes) {
    qc_kernel &row = add_prepared<State, RUN>(table, format, op, path);
    row.contract.owns_weights = true;
    row.contract.strided = true;
    row.supports = supports_layer;
    row.workspace_bytes = bytes;
}

template <Gaps GAPS, Product (*PRODUCT_OF)(const qc_call *), decltype(qc_kernel::run) RUN>
void add_product(KernelTable &table, const char *format, const char *op) {
    const auto path = [](const qc_call *call) {
        return path_name(prepared_of(call).layer, PRODUCT_OF(call).route.path);
    };
    add_layer_row<ProductState<GAPS>, RUN>(table, format, op, path, [](const qc_call *call) {
        return workspace_bytes(PRODUCT_OF(call));
    });
}

// An operation that every groupwise format has.
template <typename State, decltype(qc_kernel::run) RUN>
void add_derived_product(KernelTable &table, const char *op, decltype(qc_kernel::path) path,
                         decltype(qc_kernel::workspace_bytes) bytes) {
    for (size_t i = 0; const weight_format *format = format_at(i); i++) {
        if (format_underlying_product(format, op)) {
            add_layer_row<State, RUN>(table, format->name, op, path, bytes);
        }
    }
}

#endif
