// A groupwise layer as its format stores it. The kernels decode (code - zero) * scale, with one
// float scale for each group of a row, and decline any other layout.
//
// They call a row of W, which gives one output, a column: that is its place in y.
#ifndef KERNELS_CUDA_GROUPWISE_SOURCE_CUH
#define KERNELS_CUDA_GROUPWISE_SOURCE_CUH

#include "formats/format.h"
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
