/* A GPTQ product for the faults that need a GPU: streams, graph capture and races. */
#include "tests/specimens/gpu_product.cuh"

namespace {

enum flaw {
    NO_FLAW,
    DEFAULT_STREAM,
    ESCAPES_CAPTURE,
    MISSING_BARRIER,
    CLEARED_LATE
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

cudaStream_t stream_of(const qc_call *call, flaw its_flaw) {
    cudaStream_t stream = callers_stream(call);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream, &capture);
    bool escapes = its_flaw == DEFAULT_STREAM ||
                   (its_flaw == ESCAPES_CAPTURE && capture != cudaStreamCaptureStatusNone);
    return escapes ? nullptr : stream;
}

template <flaw FLAW> qc_status run(const qc_call *call, qc_error *error) {
    operands p = operands_of(call);
    cudaStream_t stream = stream_of(call, FLAW);
    dim3 grid(p.m, (p.n + THREADS - 1) / THREADS);
    if (FLAW == CLEARED_LATE) {
        add_slice<<<dim3(grid.x, grid.y, (p.k + TILE - 1) / TILE), THREADS, 0, stream>>>(p);
        store_sums<<<grid, THREADS, 0, stream>>>(p);
    } else {
        multiply<<<grid, THREADS, 0, stream>>>(p, FLAW != MISSING_BARRIER);
    }
    return launch_status(error);
}

qc_status run_tiles(const qc_call *call, qc_error *error) {
    multiply_tiles<<<count_tiles(call), THREADS, 0, callers_stream(call)>>>(operands_of(call));
    return launch_status(error);
}

size_t workspace_bytes(const qc_call *call) {
    return call->m * call->n * sizeof(float);
}

template <flaw FLAW>
specimen make_specimen(const char *name, const char *causes, const char *patterns) {
    specimen made = gpu_specimen(name, causes, patterns, run<FLAW>, BUILT_WITH);
    made.kernel.contract.nondeterministic = FLAW == CLEARED_LATE;
    made.kernel.workspace_bytes = workspace_bytes;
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

const specimen sound_gpu[] = {make_specimen<NO_FLAW>("shared-tile", "", ""),
                              gpu_specimen("row-tiles", "", "", run_tiles, BUILT_WITH),
                              {}};

} // namespace

extern const specimen faulty_gpu_large[];
extern const specimen faulty_gpu_unseen[];

const char specimen_device[] = "cuda";
const specimen *const faulty_specimens[] = {faulty_gpu, faulty_gpu_large, faulty_gpu_unseen,
                                            nullptr};
const specimen *const sound_specimens[] = {sound_gpu, nullptr};

const qc_backend *qc_plugin(void) {
    return chosen_specimen();
}
