/* A GPTQ product for the faults that need a GPU: streams, graph capture and races. */
#include "tests/kernels/specimen.h"

#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace {

enum flaw {
    NO_FLAW,
    DEFAULT_STREAM,
    ESCAPES_CAPTURE,
    MISSING_BARRIER,
    CLEARED_LATE
};

constexpr int THREADS = 256;
constexpr int TILE = 128;

struct operands {
    const __half *x, *scales, *bias;
    const uint32_t *qweight, *qzeros;
    const int32_t *g_idx;
    __half *y;
    float *sums;
    int64_t m, n, k, group_size;
};

/* A block takes one row and THREADS columns, and passes x through shared memory. */
__device__ float sum_tiles(const operands &p, int64_t m, int64_t n, int64_t begin, int64_t end,
                           bool guards_tile) {
    __shared__ float tile[TILE];
    float sum = 0;
    for (int64_t start = begin; start < end; start += TILE) {
        if (threadIdx.x < TILE && start + threadIdx.x < end) {
            tile[threadIdx.x] = __half2float(p.x[m * p.k + start + threadIdx.x]);
        }
        __syncthreads();
        for (int64_t k = start; n < p.n && k < end && k < start + TILE; k++) {
            int64_t index = (p.g_idx ? p.g_idx[k] : k / p.group_size) * p.n + n;
            int code = p.qweight[k / 8 * p.n + n] >> k % 8 * 4 & 15;
            int zero = p.qzeros[index / 8] >> index % 8 * 4 & 15;
            sum += tile[k - start] * (float)(code - zero) * __half2float(p.scales[index]);
        }
        if (guards_tile) {
            __syncthreads();
        }
    }
    return sum;
}

__device__ void store(const operands &p, int64_t m, int64_t n, float sum) {
    p.y[m * p.n + n] = __float2half(sum + (p.bias ? __half2float(p.bias[n]) : 0.0f));
}

__global__ void multiply(operands p, bool guards_tile) {
    int64_t n = (int64_t)blockIdx.y * THREADS + threadIdx.x;
    float sum = sum_tiles(p, blockIdx.x, n, 0, p.k, guards_tile);
    if (n < p.n) {
        store(p, blockIdx.x, n, sum);
    }
}

/* The first slice of K clears the sums, while the others may be adding to them already. */
__global__ void add_slice(operands p) {
    int64_t n = (int64_t)blockIdx.y * THREADS + threadIdx.x;
    int64_t begin = (int64_t)blockIdx.z * TILE;
    float sum = sum_tiles(p, blockIdx.x, n, begin, min(begin + TILE, p.k), true);
    if (n < p.n) {
        if (blockIdx.z == 0) {
            atomicExch(&p.sums[blockIdx.x * p.n + n], 0.0f);
        }
        atomicAdd(&p.sums[blockIdx.x * p.n + n], sum);
    }
}

__global__ void store_sums(operands p) {
    int64_t n = (int64_t)blockIdx.y * THREADS + threadIdx.x;
    if (n < p.n) {
        store(p, blockIdx.x, n, p.sums[blockIdx.x * p.n + n]);
    }
}

template <typename T> const T *input(const qc_call *call, const char *name) {
    return static_cast<const T *>(qc_input(call, name)->data);
}

cudaStream_t stream_of(const qc_call *call, flaw its_flaw) {
    auto stream = static_cast<cudaStream_t>(call->stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream, &capture);
    bool escapes = its_flaw == DEFAULT_STREAM ||
                   (its_flaw == ESCAPES_CAPTURE && capture != cudaStreamCaptureStatusNone);
    return escapes ? nullptr : stream;
}

template <flaw FLAW> qc_status run(const qc_call *call, qc_error *error) {
    operands p = {input<__half>(call, "x"),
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
    cudaStream_t stream = stream_of(call, FLAW);
    dim3 grid(p.m, (p.n + THREADS - 1) / THREADS);
    if (FLAW == CLEARED_LATE) {
        add_slice<<<dim3(grid.x, grid.y, (p.k + TILE - 1) / TILE), THREADS, 0, stream>>>(p);
        store_sums<<<grid, THREADS, 0, stream>>>(p);
    } else {
        multiply<<<grid, THREADS, 0, stream>>>(p, FLAW != MISSING_BARRIER);
    }
    cudaError_t status = cudaGetLastError();
    return status == cudaSuccess
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_DEVICE, "%s", cudaGetErrorString(status));
}

size_t workspace_bytes(const qc_call *call) {
    return call->m * call->n * sizeof(float);
}

template <flaw FLAW>
specimen make_specimen(const char *name, const char *causes, const char *patterns) {
    specimen made = {name, causes, patterns, {"gptq_v2", "gemm"}};
    made.kernel.contract.bits = QC_BIT(4);
    made.kernel.contract.dtypes = QC_BIT(QC_F16);
    made.kernel.contract.nondeterministic = FLAW == CLEARED_LATE;
    made.kernel.workspace_bytes = workspace_bytes;
    made.kernel.run = run<FLAW>;
    return made;
}

const specimen faulty_gpu[] = {
    make_specimen<DEFAULT_STREAM>("default-stream", "stale-input",
                                  "only-on-stream only-in-graph unwritten differs-between-calls"),
    make_specimen<ESCAPES_CAPTURE>("escapes-capture", "stale-input", "only-in-graph unwritten"),
    make_specimen<MISSING_BARRIER>("missing-barrier", "",
                                   "differs-between-calls did-not-recur k-above"),
    make_specimen<CLEARED_LATE>("cleared-late", "term-lost k-tail-lost sum-overwritten",
                                "differs-between-calls did-not-recur reads-workspace k-above"),
    {}};

const specimen sound_gpu[] = {make_specimen<NO_FLAW>("shared-tile", "", ""), {}};

} // namespace

const char specimen_device[] = "cuda";
const specimen *const faulty_specimens[] = {faulty_gpu, nullptr};
const specimen *const sound_specimens[] = {sound_gpu, nullptr};

const qc_backend *qc_plugin(void) {
    return chosen_specimen();
}
