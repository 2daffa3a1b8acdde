// What `prepare` makes: a host object that owns one allocation from the call's device.
#ifndef KERNELS_CUDA_PREPARED_CUH
#define KERNELS_CUDA_PREPARED_CUH

#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/module.cuh"

#include <new>

// Hands out one piece of memory as arrays, each aligned to 256 bytes. On NULL it only measures.
struct Workspace {
    void *memory;
    size_t used = 0;

    explicit Workspace(void *memory) : memory(memory) {}

    template <typename T> T *take(int64_t count) {
        T *array = reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(memory) + used);
        used += round_up(count * sizeof(T), 256);
        return array;
    }
};

class DeviceArrays : private Workspace {
  public:
    using Workspace::take;

    DeviceArrays() : Workspace(nullptr) {}
    DeviceArrays(const DeviceArrays &) = delete;
    ~DeviceArrays() {
        if (memory) {
            device->release(device, memory);
        }
    }

    // `place` is called twice, to measure and then to hand out, and calls `take` for each array.
    template <typename Place>
    qc_status allocate(const qc_call *call, Place place, qc_error *error) {
        place();
        device = call->device;
        TRY(device->allocate(device, used, &memory, error));
        used = 0;
        place();
        return QC_OK;
    }

    // On another GPU the arrays' addresses would fault, which ends the whole process's use of it.
    qc_status check_current_gpu(qc_error *error) const {
        if (current_ordinal() != ordinal) {
            return QC_FAIL(error, QC_ERROR_STATE,
                           "the layer was prepared on GPU %d, but GPU %d is current; switch back, "
                           "or prepare it again",
                           ordinal, current_ordinal());
        }
        return QC_OK;
    }

  private:
    const int ordinal = current_ordinal();
    const qc_device *device = nullptr;
};

// To host or device memory.
inline qc_status copy_input(const qc_call *call, const char *name, void *to, size_t bytes,
                            qc_error *error) {
    return call->device->copy(call->device, to, qc_input(call, name)->data, bytes, call->stream,
                              error);
}

// Adds a row that prepares a State, which has `DeviceArrays arrays` and
// `qc_status fill(const qc_call *, qc_error *)`. It is complete when `prepare` returns, so any
// stream of that GPU may use it.
template <typename State, decltype(qc_kernel::run) RUN>
qc_kernel &add_prepared(KernelTable &table, const char *format, const char *op,
                        decltype(qc_kernel::path) path) {
    const auto run = [](const qc_call *call, qc_error *error) {
        TRY(static_cast<const State *>(call->state)->arrays.check_current_gpu(error));
        return RUN(call, error);
    };
    qc_kernel &row = table.add(format, op, run, path);
    row.prepare = [](const qc_call *call, void **made, qc_error *error) {
        State *state = new (std::nothrow) State();
        if (!state) {
            return OUT_OF_MEMORY(error);
        }
        qc_status status = state->fill(call, error);
        if (status == QC_OK) {
            status = call->device->synchronize(call->device, call->stream, error);
        }
        if (status != QC_OK) {
            delete state;
            return status;
        }
        *made = state;
        return QC_OK;
    };
    row.release = [](void *state) { delete static_cast<State *>(state); };
    return row;
}

#endif
