/* A plug-in with one kernel: a sym4 layer with f16 activations, on CUDA.
 *
 *     nvcc -shared -Xcompiler -fPIC $(pkg-config --cflags quantcheck) plugin_cuda.cu -o kernel.so
 *     quantcheck verify ./kernel.so */
#include <cuda_fp16.h>
#include <quantcheck/kernel.h>

/* One warp computes one output. */
__global__ void linear(const __half *x, const int32_t *q_weight, const float *scales,
                       const float *bias, __half *y, int64_t n_count, int64_t k_count,
                       int64_t group_size) {
    int64_t m = blockIdx.x / n_count;
    int64_t n = blockIdx.x % n_count;
    float sum = 0;
    for (int64_t k = threadIdx.x; k < k_count; k += warpSize) {
        int64_t i = n * k_count + k;
        int code = ((q_weight[i / 8] >> i % 8 * 4 & 15) ^ 8) - 8;
        sum += __half2float(x[m * k_count + k]) * (code * scales[i / group_size]);
    }
    for (int distance = warpSize / 2; distance > 0; distance /= 2) {
        sum += __shfl_down_sync(0xffffffff, sum, distance);
    }
    if (threadIdx.x == 0) {
        y[blockIdx.x] = __float2half(bias ? sum + bias[n] : sum);
    }
}

static bool fits_one_grid(const qc_call *call) {
    return call->m * call->n <= INT32_MAX;
}

/* Every pointer is device memory. Launch on the call's stream, and do not wait for it. */
static qc_status run(const qc_call *call, qc_error *error) {
    linear<<<call->m * call->n, 32, 0, (cudaStream_t)call->stream>>>(
        (const __half *)qc_input(call, "x")->data,
        (const int32_t *)qc_input(call, "q_weight")->data,
        (const float *)qc_input(call, "scales")->data, (const float *)qc_input(call, "bias")->data,
        (__half *)qc_output(call, "y")->data, call->n, call->k, call->group_size);
    cudaError_t status = cudaGetLastError();
    return status == cudaSuccess
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_DEVICE, "%s", cudaGetErrorString(status));
}

const qc_backend *qc_plugin(void) {
    static qc_kernel kernel = {"sym4", "linear"};
    kernel.contract.dtypes = QC_BIT(QC_F16);
    kernel.supports = fits_one_grid;
    kernel.run = run;
    static const qc_backend backend = {QC_ABI_VERSION, "example", "cuda", &kernel, 1};
    return &backend;
}
