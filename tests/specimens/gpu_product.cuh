/* The parts of a 4-bit GPTQ product in f16, from which the GPU's specimens are put together. */
#ifndef TESTS_SPECIMENS_GPU_PRODUCT_CUH
#define TESTS_SPECIMENS_GPU_PRODUCT_CUH

#include "tests/specimens/specimen.h"

#include <cuda_fp16.h>
#include <cuda_runtime.h>

constexpr int THREADS = 256;
constexpr int TILE = 128;
constexpr int TILE_ROWS = 16;

struct operands {
    const __half *x, *scales, *bias;
    const uint32_t *qweight, *qzeros;
    const int32_t *g_idx;
    __half *y;
    float *sums;
    int64_t m, n, k, group_size;
};

template <typename T> const T *input(const qc_call *call, const char *name) {
    return static_cast<const T *>(qc_input(call, name)->data);
}

inline operands operands_of(const qc_call *call) {
    return {input<__half>(call, "x"),
            input<__half>(call, "scales"),
            input<__half>(call, "bias"),
            input<uint32_t>(call, "qweight"),
            input<uint32_t>(call, "qzeros"),
            input<int32_t>(call, "g_idx"),
            static_cast<__half *>(qc_output(call, "y")->data),
            static_cast<float *>(call->workspace),
            call->m,
            call->n,
            call->k,
            call->group_size};
}

inline cudaStream_t callers_stream(const qc_call *call) {
    return static_cast<cudaStream_t>(call->stream);
}

inline qc_status launch_status(qc_error *error) {
    cudaError_t status = cudaGetLastError();
    return status == cudaSuccess
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_DEVICE, "%s", cudaGetErrorString(status));
}

inline specimen gpu_specimen(const char *name, const char *causes, const char *patterns,
                             qc_status (*run)(const qc_call *, qc_error *),
                             specimen_origin origin) {
    specimen made = {name, causes, patterns, {"gptq_v2", "gemm"}};
    made.kernel.contract.bits = QC_BIT(4);
    made.kernel.contract.dtypes = QC_BIT(QC_F16);
    made.kernel.run = run;
    made.origin = origin;
    return made;
}

inline __device__ void store(const operands &p, int64_t m, int64_t n, float sum) {
    p.y[m * p.n + n] = __float2half(sum + (p.bias ? __half2float(p.bias[n]) : 0.0f));
}

/* In the rest, which is fast enough for large layers, a block takes TILE_ROWS rows and THREADS
 * columns, and passes x through shared memory. */

using x_tile = float[TILE][TILE_ROWS];

inline int count_tiles(const qc_call *call) {
    return (call->m + TILE_ROWS - 1) / TILE_ROWS * ((call->n + THREADS - 1) / THREADS);
}

inline __device__ int64_t first_row(const operands &p) {
    return blockIdx.x / ((p.n + THREADS - 1) / THREADS) * TILE_ROWS;
}

inline __device__ int64_t own_column(const operands &p) {
    return blockIdx.x % ((p.n + THREADS - 1) / THREADS) * THREADS + threadIdx.x;
}

inline __device__ void load_x_tile(const operands &p, int64_t start, x_tile &tile) {
    int64_t first = first_row(p);
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * TILE_ROWS; i += THREADS) {
        int64_t m = first + i % TILE_ROWS;
        int64_t k = start + i / TILE_ROWS;
        tile[i / TILE_ROWS][i % TILE_ROWS] =
            m < p.m && k < p.k ? __half2float(p.x[m * p.k + k]) : 0.0f;
    }
    __syncthreads();
}

inline __device__ void add_tile(const operands &p, int64_t start, const x_tile &tile,
                                float (&sums)[TILE_ROWS]) {
    int64_t n = own_column(p);
    for (int i = 0; n < p.n && i < TILE && start + i < p.k; i++) {
        int k = start + i;
        int64_t index = (p.g_idx ? p.g_idx[k] : k / (int)p.group_size) * p.n + n;
        int code = p.qweight[k / 8 * p.n + n] >> k % 8 * 4 & 15;
        int zero = p.qzeros[index / 8] >> index % 8 * 4 & 15;
        float weight = (float)(code - zero) * __half2float(p.scales[index]);
#pragma unroll
        for (int row = 0; row < TILE_ROWS; row++) {
            sums[row] += tile[i][row] * weight;
        }
    }
}

inline __device__ void store_tile(const operands &p, const float (&sums)[TILE_ROWS]) {
    int64_t first = first_row(p);
    int64_t n = own_column(p);
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
        if (first + row < p.m && n < p.n) {
            store(p, first + row, n, sums[row]);
        }
    }
}

[[maybe_unused]] static __global__ void multiply_tiles(operands p) {
    __shared__ x_tile tile;
    float sums[TILE_ROWS] = {};
    for (int64_t start = 0; start < p.k; start += TILE) {
        load_x_tile(p, start, tile);
        add_tile(p, start, tile, sums);
    }
    store_tile(p, sums);
}

#endif
