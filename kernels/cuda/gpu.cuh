// Host side of every kernel: errors, facts about the current GPU, and launches.
#ifndef KERNELS_CUDA_GPU_CUH
#define KERNELS_CUDA_GPU_CUH

#include "base/status.h"

#include <cuda_runtime.h>
#include <quantcheck/device.h>

// True while compiling for sm_90a with a toolkit that has `st.async`. Elsewhere a Hopper kernel's
// body is left empty.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && CUDART_VERSION >= 12010
#define HOPPER_CODE 1
#else
#define HOPPER_CODE 0
#endif

// Describes a failure of the CUDA runtime and clears it, so that later calls do not inherit it.
qc_status cuda_failure(cudaError_t result, const char *what, qc_error *error);

// Like TRY, for a call of the CUDA runtime. It needs `error` in scope.
#define CUDA_TRY(expression)                                                                       \
    do {                                                                                           \
        const cudaError_t cuda_result = (expression);                                              \
        if (cuda_result != cudaSuccess) {                                                          \
            return cuda_failure(cuda_result, #expression, error);                                  \
        }                                                                                          \
    } while (0)

constexpr int MOST_GPUS = 64, LARGEST_CLUSTER = 8, MOST_RESIDENT = 3;

struct Gpu {
    int multiprocessors;
    int shared_bytes; // the most that one block can ask for
    // The sm_90a code is loaded, and QUANTCHECK_CUDA_LEVEL allows it.
    bool hopper;
    // On Hopper, how many clusters run at once, by [blocks on each multiprocessor][blocks in a
    // cluster]. A cluster lies within one GPC, and their sizes differ between cards of one model.
    int clusters[MOST_RESIDENT + 1][LARGEST_CLUSTER + 1];

    // The shared memory that each of that many blocks on one multiprocessor can have.
    int shared_bytes_for_each(int resident) const {
        constexpr int reserved = 1024;
        return (shared_bytes + reserved) / resident - reserved;
    }
};

// The calling thread's current GPU. These queue no work, so they are safe during a capture.
int current_ordinal();
Gpu current_gpu();

// QC_ERROR_UNAVAILABLE says why this module cannot run on the current GPU.
qc_status check_gpu(qc_error *error);

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <typename T, typename U> __host__ __device__ constexpr auto ceil_div(T value, U step) {
    return (value + step - 1) / step;
}

template <typename T, typename U> __host__ __device__ constexpr auto round_up(T value, U step) {
    return ceil_div(value, step) * step;
}

// Raises the call's flag, if it has one.
__device__ inline void refuse(int32_t *refused) {
    if (refused) {
        *refused = 1;
    }
}

struct Launch {
    dim3 grid;
    dim3 block;
    size_t shared_bytes = 0;
    dim3 cluster = 1; // more than one block needs Gpu::hopper
    // On Hopper, lets the kernel start before the one ahead of it ends. It must then call
    // wait_for_previous_kernel before it touches anything but prepared weights.
    bool overlap = false;

    Launch overlapping() const {
        return {grid, block, shared_bytes, cluster, true};
    }
};

qc_status launch_kernel(const void *kernel, const Launch &shape, void **arguments, void *stream,
                        qc_error *error);

// How many blocks of that shape the GPU holds at once; at least one.
int64_t resident_blocks(const void *kernel, const Launch &shape);

template <typename T> struct Exactly { using Type = T; };

// Queues a kernel on the stream. An empty grid does nothing.
template <typename... Parameters>
qc_status launch(void (*kernel)(Parameters...), const Launch &shape, void *stream, qc_error *error,
                 typename Exactly<Parameters>::Type... arguments) {
    void *pointers[] = {static_cast<void *>(&arguments)...};
    return launch_kernel(reinterpret_cast<const void *>(kernel), shape, pointers, stream, error);
}

// A grid for a kernel that walks `count` items with FOR_EACH.
Launch each_of(int64_t count);

#define FOR_EACH(index, count)                                                                     \
    for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < (count);          \
         index += int64_t{gridDim.x} * blockDim.x)

#endif
