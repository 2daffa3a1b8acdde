#include "tests/runtime/support.h"

#include <stdlib.h>

enum {
    HEADER_BYTES = 256,
    MOST_KERNELS = 512
};

static probe_device *probe_of(const qc_device *self) {
    return self->context;
}

static qc_status allocate(const qc_device *self, size_t bytes, void **memory, qc_error *why) {
    void *block = NULL;
    TRY(qc_host_device()->allocate(qc_host_device(), HEADER_BYTES + bytes, &block, why));
    memset(block, 0xff, HEADER_BYTES + bytes);
    *(size_t *)block = bytes;
    *memory = (char *)block + HEADER_BYTES;
    probe_device *probe = probe_of(self);
    size_t held = atomic_fetch_add(&probe->bytes, bytes) + bytes;
    if (held > probe->peak_bytes) {
        probe->peak_bytes = held;
    }
    probe->allocations++;
    return QC_OK;
}

static void release(const qc_device *self, void *memory) {
    if (memory) {
        void *block = (char *)memory - HEADER_BYTES;
        probe_of(self)->bytes -= *(size_t *)block;
        qc_host_device()->release(qc_host_device(), block);
    }
}

static qc_status synchronize(const qc_device *self, void *stream, qc_error *why) {
    (void)stream;
    if (--probe_of(self)->transfers_until_fault == 0) {
        return QC_FAIL(why, QC_ERROR_DEVICE, "an injected fault");
    }
    return QC_OK;
}

static qc_status copy(const qc_device *self, void *to, const void *from, size_t bytes, void *stream,
                      qc_error *why) {
    TRY(synchronize(self, stream, why));
    return qc_host_device()->copy(qc_host_device(), to, from, bytes, stream, why);
}

static qc_status fill(const qc_device *self, void *memory, uint8_t value, size_t bytes,
                      void *stream, qc_error *why) {
    TRY(synchronize(self, stream, why));
    return qc_host_device()->fill(qc_host_device(), memory, value, bytes, stream, why);
}

probe_device *probe_create(void) {
    probe_device *probe = calloc(1, sizeof *probe);
    ck_assert_ptr_nonnull(probe);
    probe->device = *qc_host_device();
    probe->device.is_host = false;
    probe->device.context = probe;
    probe->device.allocate = allocate;
    probe->device.release = release;
    probe->device.copy = copy;
    probe->device.fill = fill;
    probe->device.synchronize = synchronize;
    return probe;
}

atomic_long spy_runs_with_int8_weights;
static qc_kernel kernels[MOST_KERNELS];
static const qc_kernel *originals[MOST_KERNELS];
static atomic_long runs[MOST_KERNELS];
static qc_backend spy = {QC_ABI_VERSION, "spy", "cpu", kernels, 0};

static size_t index_of(const char *format, const char *op) {
    size_t i = 0;
    while (i < spy.kernel_count &&
           (strcmp(kernels[i].format, format) != 0 || strcmp(kernels[i].op, op) != 0)) {
        i++;
    }
    return i;
}

/* Like a kernel on a GPU, it reports data that it refuses through the flag if there is one. */
static qc_status count_and_run(const qc_call *call, qc_error *why) {
    size_t i = index_of(call->format, call->op);
    runs[i]++;
    spy_runs_with_int8_weights += qc_input(call, "w_int8")->data != NULL;
    qc_status status = originals[i]->run(call, why);
    if (status == QC_ERROR_VALUE && call->refused) {
        *call->refused = 1;
        return QC_OK;
    }
    return status;
}

const qc_backend *spy_backend(const char *missing_op) {
    const qc_backend *reference = qc_reference();
    ck_assert_uint_lt(reference->kernel_count, MOST_KERNELS);
    spy.kernel_count = 0;
    for (size_t i = 0; i < reference->kernel_count; i++) {
        if (!missing_op || strcmp(reference->kernels[i].op, missing_op) != 0) {
            size_t at = spy.kernel_count++;
            originals[at] = &reference->kernels[i];
            kernels[at] = reference->kernels[i];
            kernels[at].run = count_and_run;
            runs[at] = 0;
        }
    }
    return &spy;
}

long spy_runs(const char *format, const char *op) {
    size_t i = index_of(format, op);
    return i < spy.kernel_count ? runs[i] : 0;
}
