#include "timing/weights.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "timing/slots.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    AMPLE_BYTES = 512 << 20,
    /* Unpacked codes and prepared state come on top of the copies, and so does the baseline. */
    MEMORY_SHARES = 8,
    MAX_COPIES = 256
};

/* A layer's x and y stay in the cache while a model runs, and its weights do not. Other operations
 * stream all their data. */
static bool input_rotates(const qc_call *call, const char *name) {
    return !is_product(call) || (input_flags(call, name) & QC_ARG_WEIGHT);
}

size_t rotating_bytes(const qc_call *call) {
    if (!is_product(call)) {
        return (size_t)call_bytes(call);
    }
    size_t bytes = 0;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (input_rotates(call, call->inputs[i].name)) {
            bytes += qc_tensor_bytes(&call->inputs[i].tensor);
        }
    }
    return bytes;
}

/* Linux grants more than it has, and kills the process that then touches it. */
static int64_t host_memory_bytes(void) {
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    FILE *container = fopen("/sys/fs/cgroup/memory.max", "re");
    if (container) {
        char line[32];
        int64_t limit = fgets(line, sizeof line, container) ? strtoll(line, NULL, 10) : 0;
        bytes = limit > 0 ? min_i64(bytes, limit) : bytes;
        fclose(container);
    }
    return bytes;
}

int64_t affordable_bytes(const qc_device *device, int64_t wanted) {
    return device->is_host ? min_i64(wanted, host_memory_bytes() / MEMORY_SHARES) : wanted;
}

/* A cache that is not LRU keeps part of a loop that just exceeds it. A very large one is shared by
 * many cores, so a smaller multiple of it will do. */
size_t copies_needed(const qc_device *device, size_t bytes) {
    int64_t cache = (int64_t)device->cache_bytes;
    int64_t total = affordable_bytes(device, max_i64(2 * cache, min_i64(8 * cache, AMPLE_BYTES)));
    return (size_t)max_i64(1, min_i64(ceil_div(total, max_i64((int64_t)bytes, 1)), MAX_COPIES));
}

/* Repeats the first `filled` bytes up to `total`, by doubling. */
static qc_status repeat(const qc_call *call, char *memory, size_t filled, size_t total,
                        qc_error *error) {
    for (; filled > 0 && filled < total; filled *= 2) {
        size_t bytes = filled < total - filled ? filled : total - filled;
        TRY(call->device->copy(call->device, memory + filled, memory, bytes, call->stream, error));
    }
    return QC_OK;
}

static qc_status upload(const qc_call *call, int index, const qc_tensor *source, char *memory,
                        qc_error *error) {
    const qc_device *device = call->device;
    size_t stride = padded_bytes(&call->inputs[index].tensor);
    if (input_flags(call, call->inputs[index].name) & QC_ARG_SCRATCH) {
        return device->fill(device, memory, 0, stride, call->stream, error);
    }
    size_t bytes = (size_t)min_i64((int64_t)qc_tensor_bytes(source), (int64_t)stride);
    TRY(device->copy(device, memory, source->data, bytes, call->stream, error));
    return repeat(call, memory, bytes, stride, error);
}

qc_status weights_place(const workload *w, bool owns_weights, qc_call *copies, size_t count,
                        staging *memory, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS && copies->inputs[i].name; i++) {
        const qc_argument *input = &copies->inputs[i];
        if (!tensor_present(&input->tensor) || w->slicing.inputs[i].run_bytes > 0) {
            continue;
        }
        bool dropped = owns_weights && (input_flags(copies, input->name) & QC_ARG_WEIGHT);
        size_t distinct = input_rotates(copies, input->name) && !dropped ? count : 1;
        size_t stride = padded_bytes(&input->tensor);
        void *block = NULL;
        TRY(staging_allocate(memory, stride * distinct, &block, error));
        TRY(upload(copies, i, &w->probe.inputs[i].tensor, block, error));
        TRY(repeat(copies, block, stride, stride * distinct, error));
        for (size_t copy = 0; copy < count; copy++) {
            copies[copy].inputs[i].tensor.data = (char *)block + copy % distinct * stride;
        }
    }
    return QC_OK;
}
