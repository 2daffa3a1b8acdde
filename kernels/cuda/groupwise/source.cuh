// A groupwise layer as its format stores it.
//
// They call a row of W, which gives one output, a column: that is its place in y.
#ifndef KERNELS_CUDA_GROUPWISE_SOURCE_CUH
#define KERNELS_CUDA_GROUPWISE_SOURCE_CUH

#include "formats/packing.h"
#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/gpu.cuh"

// Kernels take it by value, as part of a Reader.
struct Source {
    const weight_format *format; // in host memory
    layer_layout layout;
    void *tensors[MAX_LAYER_TENSORS];
    const int32_t *group_index; // NULL if the layer has none

    int64_t group_size() const {
        return layout.fields[ROLE_SCALE].block_columns;
    }

    // The narrowest type that is known to hold every scale, once the format has rounded it.
    qc_dtype scale_dtype() const {
        return layout.step_dtype == QC_F32 ? layout.fields[ROLE_SCALE].dtype : layout.step_dtype;
    }
};

// A scale of x or of W, in any type that it may have.
__device__ inline float load_scale(const void *scales, qc_dtype dtype, int64_t index) {
    if (!is_float8_dtype(dtype)) {
        return load_float(scales, dtype, index);
    }
    const uint8_t byte = static_cast<const uint8_t *>(scales)[index];
    return dtype == QC_E4M3 ? e4m3_to_f32(byte) : e8m0_to_f32(byte);
}

inline bool is_constant(const layout_field &field, float value) {
    return field.kind == FIELD_CONSTANT && field.constant == value;
}

inline bool has_minima(const layer_layout &layout) {
    return !is_constant(layout.fields[ROLE_MIN], 0);
}

// Whether W is (code - zero) * scale, with one f32, f16 or bf16 scale for each group of a row.
bool is_affine(const layer_layout &layout);

// The layers of a call: its experts, or else one.
inline int64_t layer_count(const qc_call *call) {
    return call->experts ? call->experts : 1;
}

// A call whose weights are those of one of them.
qc_call layer_call(const qc_call *call, int64_t index);

// The layer among the call's inputs; QC_ERROR_UNSUPPORTED if the kernels do not decode its layout.
qc_status find_layer(const qc_call *call, packed_layer *layer, qc_error *error);

// The `supports` of every kernel that calls find_layer.
bool supports_layer(const qc_call *call);

// It points at the layer's tensors.
Source source_of(const packed_layer &layer);

// Copies the layer's tensors into `memory`, which has bytes_to_copy, and points it at the copies.
size_t bytes_to_copy(const packed_layer &layer);
qc_status copy_tensors(const qc_call *call, uint8_t *memory, packed_layer *layer, qc_error *error);

#endif
