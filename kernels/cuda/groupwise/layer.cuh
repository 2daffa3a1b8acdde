// What `prepare` makes of a layer, and the steps that a product is built from.
//
// The GEMV and the wgmma kernel take minutes to compile. They include this header, so it includes
// nothing from formats/, and adding a format does not rebuild them.
#ifndef KERNELS_CUDA_GROUPWISE_LAYER_CUH
#define KERNELS_CUDA_GROUPWISE_LAYER_CUH

#include "kernels/cuda/groupwise/batch.cuh"
#include "kernels/cuda/groupwise/tiles.cuh"

struct Source;
class AnyReader;

// The most rows of x that each fused product multiplies at once.
constexpr int MMA_GEMV_ROWS = 16, F32_GEMV_ROWS = 4, GENERAL_ROWS = 8;

// Kernels walk K by position: inputs sorted by group, with gaps where a group needs padding.
// A stack of experts is one Layer, in whose arrays they follow one another.
struct Layer {
    qc_dtype dtype;          // of x
    int64_t n, length;       // columns and positions
    const int32_t *input_at; // whole quarters, -1 in a gap; NULL if position i is input i
    float *bias;             // whole panels; zeros if the layer has none
    uint8_t *narrow_bias;    // the same in x's type; NULL if there is none, or that would round it
    bool has_bias;
    float boost;            // a power of two that brings weights into the range of x's type
    bool may_round_weights; // that range then holds them all; if not, only fp4.cuh may scale them
    bool tiled;             // if not, the weights are read from a Source
    Tiles tiles;
    int64_t order_step; // from one expert's part of `input_at` to the next's; 0 if they share it
    const AnyReader *readers; // one for each expert of a stack that is not tiled

    __host__ __device__ int64_t padded_columns() const {
        return round_up(n, PANEL);
    }

    // -1 in a gap and past the end.
    __device__ int64_t input_of(int64_t position) const {
        if (position >= length) {
            return -1;
        }
        return input_at ? input_at[position] : position;
    }
};

// Copies x to `to` in the order of positions, and fills each row up to `pitch` with zeros.
qc_status gather_inputs(const Layer &layer, const Rows &x, void *to, int64_t pitch, void *stream,
                        qc_error *error);

// Both write a dense [length, pitch] matrix of the columns from `first`, a multiple of PANEL, times
// Layer::boost. `pitch` is a multiple of 8, and columns past the layer's last are zeros.
qc_status expand_tiles(const Layer &layer, int64_t first, int64_t pitch, void *to, void *stream,
                       qc_error *error);
qc_status expand_source(const Layer &layer, const Source &source, int64_t first, int64_t pitch,
                        void *to, void *stream, qc_error *error);

// The fused products. x is in the order of positions; the tiled ones need its rows aligned
// to 16 bytes, and filled up to a multiple of that with zeros.
qc_status multiply_general(const Layer &layer, const Source &source, const Batch &batch,
                           void *stream, qc_error *error);

qc_status multiply_gemv(const Layer &layer, const Batch &batch, void *stream, qc_error *error);

// These two need Gpu::hopper and a 16-bit type. The height is that of the layer's shortest tile
// that holds the rows, or else of its tallest; 0 if it has no kernel. Experts' tiles must have one.
constexpr int64_t MOST_WGMMA_ROWS = 1 << 30;
int wgmma_height(const Layer &layer, int64_t rows);
qc_status multiply_wgmma(const Layer &layer, const Batch &batch, void *stream, qc_error *error);

#endif
