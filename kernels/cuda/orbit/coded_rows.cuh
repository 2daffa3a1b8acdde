// Reads OrbitQuant's packed codes as floats.
#ifndef KERNELS_CUDA_ORBIT_CODED_ROWS_CUH
#define KERNELS_CUDA_ORBIT_CODED_ROWS_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/codec/stream.cuh"

// A matrix of codes, read like FloatRows: each value is its centroid times its row's norm.
struct CodedRows {
    CodeStream codes;
    int64_t columns;
    const float *centroids;
    const bf16 *norms; // NULL for ones

    // The inputs "packed", "centroids" and "row_norms".
    static CodedRows weights_of(const qc_call *call) {
        return {{*qc_input(call, "packed"), call->bits},
                call->k,
                input_data<float>(call, "centroids"),
                input_data<bf16>(call, "row_norms")};
    }

    __device__ void load(int64_t row, int64_t first, float (&values)[READ_RUN]) const {
        decode(fetch(row, first), norm_of(row), first, values);
    }

    // The steps of `load`, for a caller that keeps several in flight.
    __device__ RunWords fetch(int64_t row, int64_t first) const {
        return codes.fetch(row * columns + first);
    }

    __device__ float norm_of(int64_t row) const {
        return norms ? widen(norms[row]) : 1.0f;
    }

    __device__ void decode(RunWords words, float norm, int64_t first,
                           float (&values)[READ_RUN]) const {
        const uint2 run = words.codes(codes.bits);
#pragma unroll
        for (int i = 0; i < READ_RUN; i++) {
            values[i] = __fmul_rn(norm, centroids[code_at(run, i)]);
        }
        if (first + READ_RUN > columns) {
#pragma unroll
            for (int i = 0; i < READ_RUN; i++) {
                values[i] = first + i < columns ? values[i] : 0.0f;
            }
        }
    }
};

#endif
