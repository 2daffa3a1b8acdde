// Finds the code of a value with one shuffle. The line is cut into equal cells so that cell j holds
// boundary j, and lane j keeps that boundary. The cell never falls as the value grows, so only that
// one needs comparing. Lloyd-Max tables up to 4 bits are even enough to allow such a cut.
#ifndef KERNELS_CUDA_ORBIT_CELLS_CUH
#define KERNELS_CUDA_ORBIT_CELLS_CUH

#include "kernels/cuda/gpu.cuh"

#include <math.h>

constexpr int MOST_CELLS = 15;

struct Cells {
    int count; // 0 if the boundaries allow no such cut
    float slope, intercept;

    __device__ uint32_t cell_of(float value) const {
        // The product is subnormal, so its bits are the rounded number.
        const float place = __saturatef(fmaf(value, slope, intercept));
        return __float_as_uint(__fmul_rn(place, __int_as_float(count - 1)));
    }
};

// What a lane keeps. Lanes past the last cell repeat it.
struct alignas(16) Boundary {
    double midpoint; // between `value` and the next float
    float value;
};

// A warp's means of coding.
struct CellCoder {
    Cells cells;
    float boundary;

    __device__ uint32_t code_of(float value) const {
        const uint32_t cell = cells.cell_of(value);
        const float room = __fsub_rn(__shfl_sync(ALL_LANES, boundary, cell), value);
        return cell + (__float_as_uint(room) >> 31);
    }

    // Makes it give the codes of the rounded quotients by `divisor`, so that no value need be
    // divided. A quotient rounds to the boundary or below unless it passes the midpoint, whose
    // product with the divisor is exact in f64. False, with no change, if the cells then miss.
    __device__ bool absorb_divisor(double midpoint, float divisor) {
        const CellCoder moved = {{cells.count, __fdividef(cells.slope, divisor), cells.intercept},
                                 __double2float_rd(midpoint * divisor)};
        const uint32_t own_cell = min(threadIdx.x % WARP, cells.count - 1);
        const bool fits = __all_sync(ALL_LANES, moved.cells.cell_of(moved.boundary) == own_cell);
        *this = fits ? moved : *this;
        return fits;
    }
};

#endif
