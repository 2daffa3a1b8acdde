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
    const int32_t *input_at; // -1 in a gap; NULL if position i is input i
    float *bias;             // whole panels; zeros if the layer has none
    bool has_bias;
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

// The shared memory that each of that many blocks on one multiprocessor can have.
inline int shared_bytes_for_each(int resident) {
    constexpr int reserved = 1024;
    return (current_gpu().shared_bytes + reserved) / resident - reserved;
}

// All that `layer` points to lies in `memory`. `may_pad` allows gaps between groups; without it,
// a layer that needs them is not tiled.
qc_status build_layer(const qc_call *call, bool may_pad, DeviceArrays *memory, Layer *layer,
                      qc_error *error);

// Copies x to `to` in the order of positions, and fills each row up to `pitch` with zeros.
qc_status gather_inputs(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                        qc_error *error);

// Writes a dense [length, pitch] matrix of the columns from `first`, a multiple of PANEL.
// `pitch` is a multiple of 8, and columns past the layer's last are zeros.
qc_status expand_weights(const Layer &layer, int64_t first, int64_t pitch, void *to, void *stream,
                         qc_error *error);

// The fused products. x is in the order of positions; the tiled ones need its rows aligned
// to 16 bytes, and filled up to a multiple of that with zeros.
qc_status multiply_general(const Layer &layer, const Rows &x, void *y, void *stream,
                           qc_error *error);

qc_status multiply_gemv(const Layer &layer, const Rows &x, void *y, void *stream, qc_error *error);

constexpr int MOST_RESIDENT = 3;

// How many clusters run at once, by [blocks on each multiprocessor - 1][blocks in a cluster - 1].
// A cluster lies within one GPC, and their sizes differ even between cards of one model.
struct ClusterRoom {
    int clusters[MOST_RESIDENT][LARGEST_CLUSTER];
};

// These two need Gpu::hopper, and the product needs a 16-bit type and a common width.
qc_status measure_cluster_room(ClusterRoom *room, qc_error *error);
qc_status multiply_wgmma(const Layer &layer, const ClusterRoom &room, const Rows &x, void *y,
                         void *stream, qc_error *error);

#endif
