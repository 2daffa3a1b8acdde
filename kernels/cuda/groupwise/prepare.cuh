// The state that `prepare` makes for a groupwise product.
#ifndef KERNELS_CUDA_GROUPWISE_PREPARE_CUH
#define KERNELS_CUDA_GROUPWISE_PREPARE_CUH

#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/survey.cuh"
#include "kernels/cuda/prepared.cuh"

// Whether a group may be followed by a gap, so that the next one starts on a segment. If not, a
// layer that needs gaps is not tiled.
enum class Gaps {
    ALLOWED,
    FORBIDDEN
};

Bias bias_of(const qc_call *call, const layer_layout &layout);
// Fills the layer's `bias`, and its `narrow_bias` if it has one.
qc_status copy_bias(const Layer &layer, const Bias &bias, void *stream, qc_error *error);

struct PreparedLayer {
    Layer layer = {};
    Source source = {};  // only if the layer is not tiled
    DeviceArrays arrays; // all that the two point to

    qc_status build(const qc_call *call, Gaps gaps, qc_error *error);
};

#endif
