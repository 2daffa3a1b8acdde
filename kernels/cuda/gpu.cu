#include "kernels/cuda/gpu.cuh"

#include <pthread.h>
#include <stdlib.h>

namespace {

constexpr int HOPPER_MARK = 64;
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;
constexpr const char *LEVEL_VARIABLE = "QUANTCHECK_CUDA_LEVEL";

// Never launched. Its launch bound tells the host which of the module's images the driver chose.
#if HOPPER_CODE
__global__ void __launch_bounds__(HOPPER_MARK) image_marker() {}
#else
__global__ void __launch_bounds__(2 * HOPPER_MARK) image_marker() {}
#endif

const char *level_cap() {
    const char *level = getenv(LEVEL_VARIABLE);
    return level && *level ? level : "sm_90a";
}

int attribute_of(int ordinal, cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
}

// Always the most that fits: threads that launch one kernel must not undo each other.
cudaError_t allow_shared_memory(const void *kernel, size_t bytes, int gpu_bytes) {
    if (bytes <= DEFAULT_SHARED_BYTES / 2) {
        return cudaSuccess;
    }
    cudaFuncAttributes facts = {};
    const cudaError_t result = cudaFuncGetAttributes(&facts, kernel);
    const int most = gpu_bytes - static_cast<int>(facts.sharedSizeBytes);
    return result != cudaSuccess || facts.maxDynamicSharedSizeBytes >= most
               ? result
               : cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
}

cudaError_t count_clusters(const Gpu &gpu, int resident, unsigned size, int *count) {
    const void *kernel = reinterpret_cast<const void *>(image_marker);
    const size_t bytes = gpu.shared_bytes_for_each(resident);
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config = {size, HOPPER_MARK, bytes, nullptr, &cluster, 1};
    const cudaError_t result = allow_shared_memory(kernel, bytes, gpu.shared_bytes);
    return result != cudaSuccess ? result : cudaOccupancyMaxActiveClusters(count, kernel, &config);
}

// After a failure, `gpu` still serves for the paths of older GPUs.
cudaError_t describe(int ordinal, Gpu *gpu) {
    *gpu = {attribute_of(ordinal, cudaDevAttrMultiProcessorCount),
            attribute_of(ordinal, cudaDevAttrMaxSharedMemoryPerBlockOptin)};
    cudaFuncAttributes marker = {};
    cudaError_t result = cudaFuncGetAttributes(&marker, image_marker);
    if (marker.maxThreadsPerBlock != HOPPER_MARK || strcmp(level_cap(), "sm_80") == 0) {
        return result;
    }
    for (int resident = 1; resident <= MOST_RESIDENT; resident++) {
        for (int size = 1; result == cudaSuccess && size <= LARGEST_CLUSTER; size++) {
            result = count_clusters(*gpu, resident, size, &gpu->clusters[resident][size]);
        }
    }
    gpu->hopper = result == cudaSuccess;
    return result;
}

qc_status check_driver(qc_error *error) {
    int version = 0, count = 0;
    if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "no NVIDIA driver is installed; install one, or choose a CPU backend");
    }
    const cudaError_t result = cudaGetDeviceCount(&count);
    cudaGetLastError();
    if (result == cudaErrorInsufficientDriver) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d; "
                       "update the driver, or build with an older toolkit",
                       version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (result != cudaSuccess || count == 0) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "no NVIDIA GPU is visible (%s); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                       cudaGetErrorString(result));
    }
    return QC_OK;
}

qc_status check_image(qc_error *error) {
    const int ordinal = current_ordinal();
    const int major = attribute_of(ordinal, cudaDevAttrComputeCapabilityMajor);
    const int minor = attribute_of(ordinal, cudaDevAttrComputeCapabilityMinor);
    if (major < 8) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "the GPU is sm_%d%d, but the CUDA backend needs sm_80 or newer; choose "
                       "another GPU with CUDA_VISIBLE_DEVICES, or a CPU backend",
                       major, minor);
    }
    cudaFuncAttributes marker = {};
    const cudaError_t result = cudaFuncGetAttributes(&marker, image_marker);
    cudaGetLastError();
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction ||
        result == cudaErrorUnsupportedPtxVersion) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "this build has no code for the GPU; configure with --with-cuda-archs=%d%d "
                       "(on Hopper, 90a adds the fastest kernels)",
                       major, minor);
    }
    if (result != cudaSuccess) {
        return QC_FAIL(
            error, QC_ERROR_UNAVAILABLE,
            "the GPU cannot be used (%s); check nvidia-smi for its state and other processes",
            cudaGetErrorString(result));
    }
    return QC_OK;
}

} // namespace

qc_status cuda_failure(cudaError_t result, const char *what, qc_error *error) {
    cudaGetLastError();
    const qc_status status =
        result == cudaErrorMemoryAllocation ? QC_ERROR_MEMORY : QC_ERROR_DEVICE;
    return QC_FAIL(
        error, status,
        "%.*s failed: %s; if a kernel faulted, run again under compute-sanitizer to find where",
        static_cast<int>(strcspn(what, "(")), what, cudaGetErrorString(result));
}

qc_status check_gpu(qc_error *error) {
    if (strcmp(level_cap(), "sm_80") != 0 && strcmp(level_cap(), "sm_90a") != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s must be sm_80 or sm_90a; correct it or unset it",
                       LEVEL_VARIABLE);
    }
    TRY(check_driver(error));
    return check_image(error);
}

int current_ordinal() {
    int ordinal = 0;
    cudaGetDevice(&ordinal);
    return ordinal;
}

Gpu current_gpu() {
    static Gpu gpus[MOST_GPUS];
    static bool known[MOST_GPUS];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const int ordinal = current_ordinal(), slot = ordinal % MOST_GPUS;
    pthread_mutex_lock(&lock);
    known[slot] = known[slot] || describe(ordinal, &gpus[slot]) == cudaSuccess;
    const Gpu gpu = gpus[slot];
    pthread_mutex_unlock(&lock);
    return gpu;
}

qc_status launch_kernel(const void *kernel, const Launch &shape, void **arguments, void *stream,
                        qc_error *error) {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) {
        return QC_OK;
    }
    CUDA_TRY(allow_shared_memory(kernel, shape.shared_bytes, current_gpu().shared_bytes));
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {shape.grid,         shape.block,
                                 shape.shared_bytes, static_cast<cudaStream_t>(stream),
                                 attributes,         0};
    if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
        cudaLaunchAttribute &cluster = attributes[config.numAttrs++];
        cluster.id = cudaLaunchAttributeClusterDimension;
        cluster.val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
    }
    if (shape.overlap && current_gpu().hopper) {
        cudaLaunchAttribute &overlap = attributes[config.numAttrs++];
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    CUDA_TRY(cudaLaunchKernelExC(&config, kernel, arguments));
    return QC_OK;
}

int64_t resident_blocks(const void *kernel, const Launch &shape) {
    const Gpu &gpu = current_gpu();
    int each = 0;
    allow_shared_memory(kernel, shape.shared_bytes, gpu.shared_bytes);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, shape.block.x, shape.shared_bytes);
    return each > 0 ? int64_t{each} * gpu.multiprocessors : 1;
}

Launch each_of(int64_t count) {
    constexpr int64_t threads = 256, most_blocks = 1 << 20;
    const int64_t blocks = ceil_div(count, threads);
    return {static_cast<unsigned>(blocks < most_blocks ? blocks : most_blocks), threads};
}
