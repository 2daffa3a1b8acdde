#include "kernels/cuda/groupwise/dense.cuh"
#include "kernels/cuda/module.cuh"

#include <cublasLt.h>
#include <pthread.h>

#define CUBLAS_TRY(expression)                                                                     \
    do {                                                                                           \
        const cublasStatus_t cublas_result = (expression);                                         \
        if (cublas_result != CUBLAS_STATUS_SUCCESS) {                                              \
            return cublas_failure(cublas_result, error);                                           \
        }                                                                                          \
    } while (0)

namespace {

constexpr size_t MOST_WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper
constexpr size_t LEAST_WORKSPACE_BYTES = 1 << 20;
constexpr size_t MOST_PARTS_OF_K = 32;

qc_status cublas_failure(cublasStatus_t result, qc_error *error) {
    const qc_status status =
        result == CUBLAS_STATUS_ALLOC_FAILED ? QC_ERROR_MEMORY : QC_ERROR_DEVICE;
    return QC_FAIL(error, status, "cuBLASLt failed: %s; set CUBLASLT_LOG_LEVEL=1 to see its reason",
                   cublasLtGetStatusString(result));
}

// One for each GPU, made once. It holds no stream and no workspace, so threads can share it.
qc_status current_handle(cublasLtHandle_t *handle, qc_error *error) {
    static cublasLtHandle_t handles[MOST_GPUS];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    cublasLtHandle_t &shared = handles[current_ordinal() % MOST_GPUS];
    pthread_mutex_lock(&lock);
    const cublasStatus_t result = shared ? CUBLAS_STATUS_SUCCESS : cublasLtCreate(&shared);
    *handle = shared;
    pthread_mutex_unlock(&lock);
    CUBLAS_TRY(result);
    return QC_OK;
}

// cuBLAS is column-major, so it computes y^T[N, M] = W[N, K] * x^T[K, M].
struct Description {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weights, x, y;
    cublasLtMatmulPreferenceOpaque_t preference;

    template <typename T> cublasStatus_t set(cublasLtMatmulDescAttributes_t name, T value) {
        return cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof value);
    }

    template <typename T> cublasStatus_t set(cublasLtMatmulPreferenceAttributes_t name, T value) {
        return cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value);
    }
};

cudaDataType_t cuda_type_of(qc_dtype dtype) {
    if (dtype == QC_F32) {
        return CUDA_R_32F;
    }
    return dtype == QC_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

qc_status describe_operation(cublasOperation_t on_weights, const void *bias, Description *to,
                             qc_error *error) {
    CUBLAS_TRY(cublasLtMatmulDescInit(&to->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_TRANSA, on_weights));
    if (bias) {
        CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
        CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias));
    }
    return QC_OK;
}

qc_status describe_product(const DenseProduct &product, Description *to, qc_error *error) {
    const cudaDataType_t type = cuda_type_of(product.dtype);
    const Rows &x = product.x;
    const int64_t inner = product.by_position ? product.n : x.width;
    const int64_t outer = product.by_position ? x.width : product.n;
    TRY(describe_operation(product.by_position ? CUBLAS_OP_N : CUBLAS_OP_T, product.bias, to,
                           error));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->weights, type, inner, outer, product.weight_pitch));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->x, type, x.width, x.count, x.pitch));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->y, cuda_type_of(product.y_dtype()), product.n, x.count,
                                        product.y_pitch));
    return QC_OK;
}

qc_status describe_scaling(Fp8Scaling scaling, Description *to, qc_error *error) {
    if (scaling == Fp8Scaling::TENSORS) {
        return QC_OK;
    }
#if CUBLAS_VERSION >= 120900
    const bool by_rows = scaling == Fp8Scaling::ROWS;
    const auto of_rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                       by_rows ? of_rows : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                       by_rows ? of_rows : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F));
    return QC_OK;
#else
    return cublas_failure(CUBLAS_STATUS_NOT_SUPPORTED, error);
#endif
}

qc_status describe_fp8(const Fp8Product &product, Description *to, qc_error *error) {
    const Rows &x = product.x, &weights = product.weights;
    TRY(describe_operation(CUBLAS_OP_T, product.bias, to, error));
    TRY(describe_scaling(product.scaling, to, error));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.weight_scales));
    // While a call is planned it has no workspace, but cuBLAS wants to see some pointer.
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                       product.x_scales ? product.x_scales : product.weight_scales));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->weights, CUDA_R_8F_E4M3, weights.width, weights.count,
                                        weights.pitch));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->x, CUDA_R_8F_E4M3, x.width, x.count, x.pitch));
    CUBLAS_TRY(cublasLtMatrixLayoutInit(&to->y, cuda_type_of(product.y_dtype), weights.count,
                                        x.count, weights.count));
    return QC_OK;
}

// If K is split, its parts are added in f32. But some of cuBLAS's 16-bit kernels that split K drop
// the terms after their last whole block, so they may split only a K that has no such terms.
uint32_t allowed_reductions(const DenseProduct &product) {
    constexpr int64_t longest_block = 128;
    const bool may_split = product.dtype == QC_F32 || product.x.width % longest_block == 0;
    return may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
}

// The same alignment is claimed wherever the tensors lie, so that the bits do not depend on it.
qc_status describe_preference(uint32_t reductions, size_t workspace_bytes, Description *to,
                              qc_error *error) {
    constexpr uint32_t alignment = 16;
    CUBLAS_TRY(cublasLtMatmulPreferenceInit(&to->preference));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes}));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment));
    CUBLAS_TRY(to->set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment));
    return QC_OK;
}

// A product that is described, and cuBLAS's first choice of a kernel for it.
struct Matmul {
    Description described;
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulHeuristicResult_t best;
    size_t workspace_bytes = 0;
    int found = 0;

    qc_status choose(uint32_t reductions, int64_t m, int64_t n, qc_error *error) {
        workspace_bytes = dense_workspace_bytes(m, n);
        TRY(current_handle(&handle, error));
        TRY(describe_preference(reductions, workspace_bytes, &described, error));
        const cublasStatus_t result = cublasLtMatmulAlgoGetHeuristic(
            handle, &described.operation, &described.weights, &described.x, &described.y,
            &described.y, &described.preference, 1, &best, &found);
        if (result == CUBLAS_STATUS_NOT_SUPPORTED) {
            found = 0;
            return QC_OK;
        }
        CUBLAS_TRY(result);
        return QC_OK;
    }

    qc_status choose(const Fp8Product &product, qc_error *error) {
        TRY(describe_fp8(product, &described, error));
        return choose(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, product.x.count,
                      product.weights.count, error);
    }

    qc_status run(float unit, const void *weights, const void *x, void *y, void *workspace,
                  void *stream, qc_error *error) {
        const float zero = 0.0f;
        CUBLAS_TRY(cublasLtMatmul(handle, &described.operation, &unit, weights, &described.weights,
                                  x, &described.x, &zero, y, &described.y, y, &described.y,
                                  found ? &best.algo : nullptr, workspace, workspace_bytes,
                                  static_cast<cudaStream_t>(stream)));
        return QC_OK;
    }
};

// For a few narrow shapes, cuBLAS has only kernels that split K. A warp sums one output instead.
__global__ void multiply_by_warps(DenseProduct product) {
    const Rows &x = product.x;
    const int64_t column_step = product.by_position ? 1 : product.weight_pitch;
    const int64_t input_step = product.by_position ? product.weight_pitch : 1;
    const int lane = threadIdx.x % WARP;
    FOR_EACH(index, x.count * product.n * WARP) {
        const int64_t row = index / WARP / product.n, column = index / WARP % product.n;
        float sum = 0;
        for (int64_t k = lane; k < x.width; k += WARP) {
            const int64_t at = column * column_step + k * input_step;
            sum = fmaf(load_float(x.data, product.dtype, row * x.pitch + k),
                       load_float(product.weights, product.dtype, at), sum);
        }
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        if (lane == 0) {
            const float bias = product.bias ? load_float(product.bias, product.dtype, column) : 0;
            store_float(product.y, product.y_dtype(), row * product.y_pitch + column,
                        fmaf(sum, product.unit, bias));
        }
    }
}

__global__ void add_bias_to_rows(const void *bias, qc_dtype bias_dtype, bool y_is_zero, Outputs y) {
    FOR_EACH(index, y.m * y.n) {
        const float sum = y_is_zero ? 0.0f : load_float(y.data, y.dtype, index);
        store_float(y.data, y.dtype, index,
                    bias ? sum + load_float(bias, bias_dtype, index % y.n) : sum);
    }
}

qc_status run_dense(const qc_call *call, qc_error *error) {
    const qc_tensor *bias = qc_input(call, "bias");
    const bool empty = call->m == 0 || call->n == 0 || call->k == 0;
    const bool fuses_bias = bias->dtype == call->dtype;
    if (!empty) {
        TRY(multiply_dense({call->dtype, rows_of_x(call), input_data(call, "weight"), call->k,
                            false, call->n, 1.0f, fuses_bias ? bias->data : nullptr,
                            output_data(call, "y"), call->n},
                           call->workspace, call->stream, error));
    }
    const bool finished = !empty && (fuses_bias || !bias->data);
    const Outputs y = {output_data(call, "y"), call->dtype, call->m, call->n};
    return finished ? QC_OK : add_bias(bias->data, bias->dtype, empty, y, call->stream, error);
}

} // namespace

qc_status prepare_dense(qc_error *error) {
    cublasLtHandle_t handle = nullptr;
    return current_handle(&handle, error);
}

size_t dense_workspace_bytes(int64_t m, int64_t n) {
    const size_t outputs = min(static_cast<size_t>(m * n), MOST_WORKSPACE_BYTES);
    return min(LEAST_WORKSPACE_BYTES + MOST_PARTS_OF_K * outputs * sizeof(float),
               MOST_WORKSPACE_BYTES);
}

qc_status multiply_dense(const DenseProduct &product, void *workspace, void *stream,
                         qc_error *error) {
    Matmul matmul;
    TRY(describe_product(product, &matmul.described, error));
    TRY(matmul.choose(allowed_reductions(product), product.x.count, product.n, error));
    if (!matmul.found) {
        return launch(multiply_by_warps, each_of(product.x.count * product.n * WARP), stream, error,
                      product);
    }
    return matmul.run(product.unit, product.weights, product.x.data, product.y, workspace, stream,
                      error);
}

bool cublas_takes(const Fp8Product &product) {
    Matmul matmul;
    return matmul.choose(product, nullptr) == QC_OK && matmul.found;
}

qc_status multiply_fp8(const Fp8Product &product, void *stream, qc_error *error) {
    Matmul matmul;
    TRY(matmul.choose(product, error));
    return matmul.run(1, product.weights.data, product.x.data, product.y, product.workspace, stream,
                      error);
}

qc_status add_bias(const void *bias, qc_dtype bias_dtype, bool y_is_zero, const Outputs &y,
                   void *stream, qc_error *error) {
    return launch(add_bias_to_rows, each_of(y.m * y.n), stream, error, bias, bias_dtype, y_is_zero,
                  y);
}

Rows rows_of_x(const qc_call *call) {
    const qc_tensor *x = qc_input(call, "x");
    return {x->data, call->m, call->k, x->row_stride ? x->row_stride : call->k};
}

void add_dense_product(KernelTable &table) {
    qc_kernel &dense = table.add("dense", "gemm", run_dense, ONLY_PATH("cublas"));
    dense.contract.strided = true;
    dense.prepare = [](const qc_call *, void **, qc_error *error) { return prepare_dense(error); };
    dense.workspace_bytes = [](const qc_call *call) {
        return dense_workspace_bytes(call->m, call->n);
    };
}
