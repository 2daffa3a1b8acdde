// Describes a matrix to Hopper's copy engine, TMA.
#ifndef KERNELS_CUDA_TENSOR_MAP_CUH
#define KERNELS_CUDA_TENSOR_MAP_CUH

#include <cuda.h>
#include <quantcheck/kernel.h>

// A row-major matrix, cut into boxes of at most 256 x 256 elements. Its address and `row_bytes`
// are multiples of 16. Outside the matrix, loads give zeros and stores are dropped.
struct TiledMatrix {
    const void *data;
    int element_bytes; // 1, 2 or 4
    int64_t rows, columns, row_bytes;
    int box_rows, box_columns;
    CUtensorMapSwizzle swizzle;
};

// It runs on the host alone, so it is safe during a capture.
qc_status make_tensor_map(const TiledMatrix &matrix, CUtensorMap *map, qc_error *error);

#endif
