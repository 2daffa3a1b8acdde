// Finds the code of a value in two shuffles. The span of the boundaries is cut into 31 cells, one
// for each lane. The cell never falls as the value grows, so only a boundary in the value's own
// cell needs comparing. That is exact whenever no cell has two, as in Lloyd-Max tables to 4 bits.
#ifndef KERNELS_CUDA_ORBIT_CELLS_CUH
#define KERNELS_CUDA_ORBIT_CELLS_CUH

#include "kernels/cuda/gpu.cuh"

#include <math.h>

struct Cell {
    float boundary; // the cell's own, or infinity
    int level;      // at the bottom of the cell
};

struct Cells {
    bool usable;
    float slope, intercept;

    // The table gives levels[code(f32(value * scale))], which saves the caller that multiplication.
    // Without `levels` it gives the code.
    static Cells of(const float *boundaries, int count, float scale, const int8_t *levels,
                    Cell (&table)[WARP]);

    // 2^23 plus the cell's number, which is thus in the low bits.
    __host__ __device__ float cell_of(float value) const {
#ifdef __CUDA_ARCH__
        const float place = __saturatef(fmaf(value, slope, intercept));
#else
        const float place = fminf(fmaxf(fmaf(value, slope, intercept), 0), 1);
#endif
        return fmaf(place, WARP - 2, 0x1p23f);
    }

    // Lane i brings cell i. A value above its cell's boundary has the next cell's level.
    __device__ uint32_t level_of(Cell own, float value) const {
        const uint32_t cell = __float_as_uint(cell_of(value));
        const float room = __fsub_rn(__shfl_sync(ALL_LANES, own.boundary, cell), value);
        return __shfl_sync(ALL_LANES, own.level, cell + (__float_as_uint(room) >> 31));
    }
};

#endif
