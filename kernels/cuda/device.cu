// The device interface on CUDA. It acts on the calling thread's current GPU.
#include "kernels/cuda/gpu.cuh"

namespace {

using Work = qc_status (*)(void *, qc_error *);

cudaStream_t as_stream(void *stream) {
    return static_cast<cudaStream_t>(stream);
}

qc_status allocate(const qc_device *, size_t bytes, void **memory, qc_error *error) {
    *memory = nullptr;
    const cudaError_t result = cudaMalloc(memory, bytes ? bytes : 1);
    if (result == cudaErrorMemoryAllocation) {
        size_t free_bytes = 0, total_bytes = 0;
        cudaMemGetInfo(&free_bytes, &total_bytes);
        cudaGetLastError();
        return QC_FAIL(error, QC_ERROR_MEMORY,
                       "the GPU has no room for %zu bytes; %zu of its %zu are free. Free some, or "
                       "use a smaller shape",
                       bytes, free_bytes, total_bytes);
    }
    return result == cudaSuccess ? QC_OK : cuda_failure(result, "cudaMalloc", error);
}

// cudaFree waits for the GPU. A garbage collector may call this at any time, and only the relaxed
// mode lets a capture that is under way survive that.
void release(const qc_device *, void *memory) {
    if (memory) {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaFree(memory);
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaGetLastError();
    }
}

bool is_on_gpu(const void *memory) {
    cudaPointerAttributes attributes = {};
    return cudaPointerGetAttributes(&attributes, memory) == cudaSuccess &&
           attributes.type == cudaMemoryTypeDevice;
}

qc_status synchronize(const qc_device *, void *stream, qc_error *error) {
    const cudaError_t result = cudaStreamSynchronize(as_stream(stream));
    return result == cudaSuccess ? QC_OK : cuda_failure(result, "work on the GPU", error);
}

qc_status copy(const qc_device *self, void *to, const void *from, size_t bytes, void *stream,
               qc_error *error) {
    if (bytes == 0) {
        return QC_OK;
    }
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)));
    return is_on_gpu(to) && is_on_gpu(from) ? QC_OK : synchronize(self, stream, error);
}

qc_status fill(const qc_device *, void *memory, uint8_t value, size_t bytes, void *stream,
               qc_error *error) {
    if (bytes > 0) {
        CUDA_TRY(cudaMemsetAsync(memory, value, bytes, as_stream(stream)));
    }
    return QC_OK;
}

struct Event {
    cudaEvent_t handle = nullptr;
    ~Event() {
        if (handle) {
            cudaEventDestroy(handle);
        }
    }
};

qc_status time_work(const qc_device *self, void *stream, Work work, void *argument, double *seconds,
                    qc_error *error) {
    Event start, stop;
    CUDA_TRY(cudaEventCreate(&start.handle));
    CUDA_TRY(cudaEventCreate(&stop.handle));
    CUDA_TRY(cudaEventRecord(start.handle, as_stream(stream)));
    TRY(work(argument, error));
    CUDA_TRY(cudaEventRecord(stop.handle, as_stream(stream)));
    TRY(synchronize(self, stream, error));
    float milliseconds = 0;
    CUDA_TRY(cudaEventElapsedTime(&milliseconds, start.handle, stop.handle));
    *seconds = milliseconds * 1e-3;
    return QC_OK;
}

qc_status create_stream(const qc_device *, void **stream, qc_error *error) {
    cudaStream_t created = nullptr;
    CUDA_TRY(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    *stream = created;
    return QC_OK;
}

void destroy_stream(const qc_device *, void *stream) {
    if (stream) {
        cudaStreamDestroy(as_stream(stream));
        cudaGetLastError();
    }
}

__device__ uint64_t nanoseconds_now() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void idle(uint64_t nanoseconds) {
    const uint64_t start = nanoseconds_now();
    while (nanoseconds_now() - start < nanoseconds) {
        __nanosleep(1000);
    }
}

qc_status delay(const qc_device *, void *stream, double seconds, qc_error *error) {
    return launch(idle, {1, 1}, stream, error, seconds > 0 ? uint64_t(seconds * 1e9) : 0);
}

// The capture is ended whatever `work` did, so the stream stays usable.
qc_status capture(const qc_device *, void *stream, Work work, void *argument, void **graph,
                  qc_error *error) {
    *graph = nullptr;
    if (!stream) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the default stream cannot be captured; pass one from create_stream");
    }
    CUDA_TRY(cudaStreamBeginCapture(as_stream(stream), cudaStreamCaptureModeThreadLocal));
    const qc_status status = work(argument, error);
    cudaGraph_t recorded = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaError_t result = cudaStreamEndCapture(as_stream(stream), &recorded);
    if (status == QC_OK && result == cudaSuccess) {
        result = cudaGraphInstantiateWithFlags(&executable, recorded, 0);
    }
    if (recorded) {
        cudaGraphDestroy(recorded);
    }
    cudaGetLastError();
    if (result != cudaSuccess) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "graph capture failed (%s); captured work must use the given stream, and "
                       "must not allocate or wait",
                       cudaGetErrorString(result));
    }
    *graph = executable;
    return status;
}

qc_status replay(const qc_device *, void *graph, void *stream, qc_error *error) {
    CUDA_TRY(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), as_stream(stream)));
    return QC_OK;
}

void destroy_graph(const qc_device *, void *graph) {
    if (graph) {
        cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
        cudaGetLastError();
    }
}

qc_status used_bytes(const qc_device *, size_t *bytes, qc_error *error) {
    size_t free_bytes = 0, total_bytes = 0;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    *bytes = total_bytes - free_bytes;
    return QC_OK;
}

qc_device describe_device() {
    static cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, current_ordinal());
    qc_device device = {};
    device.name = "cuda";
    device.model = properties.name;
    device.cache_bytes = properties.l2CacheSize;
    device.allocate = allocate;
    device.release = release;
    device.copy = copy;
    device.fill = fill;
    device.synchronize = synchronize;
    device.time = time_work;
    device.create_stream = create_stream;
    device.destroy_stream = destroy_stream;
    device.delay = delay;
    device.capture = capture;
    device.replay = replay;
    device.destroy_graph = destroy_graph;
    device.used_bytes = used_bytes;
    return device;
}

} // namespace

qc_status qc_module_device(const qc_device **device, qc_error *error) {
    TRY(check_gpu(error));
    static const qc_device cuda = describe_device();
    *device = &cuda;
    return QC_OK;
}
