// Describes a matrix to Hopper's copy engine, TMA.
#ifndef KERNELS_CUDA_TENSOR_MAP_CUH
#define KERNELS_CUDA_TENSOR_MAP_CUH

#include <cuda.h>
#include <quantcheck/kernel.h>

constexpr int BOX = 64; // one swizzled row of 128 bytes

// A row-major matrix of 16-bit values, cut into swizzled boxes of BOX columns and at most 256 rows.
// It and its rows are aligned to 16 bytes. Outside it, loads give zeros and stores are dropped.
struct TiledMatrix {
    const void *data;
    int64_t rows, columns, pitch;
    int box_rows;
};

// It runs on the host alone, so it is safe during a capture.
qc_status make_tensor_map(const TiledMatrix &matrix, CUtensorMap *map, qc_error *error);

#endif
