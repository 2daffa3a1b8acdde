// Describes a matrix to Hopper's copy engine, TMA.
#ifndef KERNELS_CUDA_TENSOR_MAP_CUH
#define KERNELS_CUDA_TENSOR_MAP_CUH

#include <cuda.h>
#include <quantcheck/kernel.h>

constexpr int BOX_BYTES = 128;     // one swizzled row
constexpr int BOX = BOX_BYTES / 2; // the same in 16-bit values
constexpr int MOST_MAP_AXES = 5;

// A row-major matrix of 16-bit or 8-bit values, cut into swizzled boxes of BOX_BYTES by at most 256
// rows. It and its rows are aligned to 16 bytes. Outside it, loads give zeros and stores are
// dropped.
struct TiledMatrix {
    const void *data;
    int64_t rows, columns, pitch;
    int box_rows;
    int element_bytes = 2;
};

// The same with its rows spread over several axes. The first axis is that of the columns.
struct TiledTensor {
    const void *data;
    int element_bytes, axes;
    cuuint64_t shape[MOST_MAP_AXES], stride_bytes[MOST_MAP_AXES];
    cuuint32_t box[MOST_MAP_AXES];
    bool is_streamed; // it comes from memory, so L2 should fetch the next box's bytes too
};

// These run on the host alone, so they are safe during a capture.
qc_status make_tensor_map(const TiledMatrix &matrix, CUtensorMap *map, qc_error *error);
qc_status make_tensor_map_of_axes(const TiledTensor &tensor, CUtensorMap *map, qc_error *error);

#endif
