// What `prepare` makes of a layer, and the steps that a product is built from.
#ifndef KERNELS_CUDA_GROUPED_LAYER_CUH
#define KERNELS_CUDA_GROUPED_LAYER_CUH

#include "kernels/cuda/grouped/source.cuh"
#include "kernels/cuda/grouped/tiles.cuh"
#include "kernels/cuda/prepared.cuh"

// Kernels walk K by position: inputs sorted by group, with gaps where a group needs padding.
struct Layer {
    qc_dtype dtype;
    int64_t n, length;       // columns and positions
    const int32_t *input_at; // whole quarters, -1 in a gap; NULL if position i is input i
    float *bias;             // whole panels; zeros if the layer has none
    uint8_t *narrow_bias;    // the same in x's type; NULL if there is none, or that would round it
    bool has_bias;
    float boost; // a power of two that brings weights into the range of x's type
    bool tiled;
    union {
        Tiles tiles = {}; // if tiled
        Source source;    // if not
    };
};

// Rows of 16-bit or f32 values, `pitch` elements apart.
struct Rows {
    const void *data;
    int64_t count, width, pitch;
};

// All that `layer` points to lies in `memory`. `may_pad` allows gaps between groups; without it,
// a layer that needs them is not tiled.
qc_status build_layer(const qc_call *call, bool may_pad, DeviceArrays *memory, Layer *layer,
                      qc_error *error);

// Copies x to `to` in the order of positions, and fills each row up to `pitch` with zeros.
qc_status gather_inputs(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                        qc_error *error);

// Writes a dense [length, pitch] matrix of the columns from `first`, a multiple of PANEL, times
// Layer::boost. `pitch` is a multiple of 8, and columns past the layer's last are zeros.
qc_status expand_weights(const Layer &layer, int64_t first, int64_t pitch, void *to, void *stream,
                         qc_error *error);

// The fused products. x is in the order of positions; the tiled ones need its rows aligned
// to 16 bytes, and filled up to a multiple of that with zeros.
qc_status multiply_general(const Layer &layer, const Rows &x, void *y, void *stream,
                           qc_error *error);

qc_status multiply_gemv(const Layer &layer, const Rows &x, void *y, void *stream, qc_error *error);

// It needs Gpu::hopper, a 16-bit type and a common width.
qc_status multiply_wgmma(const Layer &layer, const Rows &x, void *y, void *stream, qc_error *error);

#endif
