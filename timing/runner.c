#include "timing/runner.h"

#include "base/sizes.h"
#include "base/status.h"
#include "dispatch/staging.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    AMPLE_BYTES = 512 << 20,
    /* Unpacked codes and prepared state come on top of the copies, and so does the baseline. */
    MEMORY_SHARES = 8,
    MAX_COPIES = 256,
    MAX_BATCH_CALLS = 2048,
    ALIGNMENT = 256
};

static const double HOST_BATCH_SECONDS = 20e-3;
static const double DEVICE_BATCH_SECONDS = 2e-3;

struct runner {
    site where;
    const qc_kernel *kernel;
    qc_call *copies; /* the same call on different data */
    size_t copy_count, prepared_count;
    size_t next_copy;
    size_t rotating_bytes; /* of one copy */
    staging memory;
    size_t batch_calls;
    void *graph; /* of one batch, if the device has graphs */
    double call_seconds, seconds_spent;
};

double call_bytes(const qc_call *call) {
    double bytes = 0;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (!(input_flags(call, call->inputs[i].name) & QC_ARG_SCRATCH)) {
            bytes += (double)qc_tensor_bytes(&call->inputs[i].tensor);
        }
    }
    for (int i = 0; i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        bytes += (double)qc_tensor_bytes(&call->outputs[i].tensor);
    }
    return bytes;
}

/* A layer's x and y stay in the cache while a model runs, and its weights do not. Other operations
 * stream all their data. */
static bool input_rotates(const qc_call *call, const char *name) {
    return !is_product(call) || (input_flags(call, name) & QC_ARG_WEIGHT);
}

static size_t rotating_bytes(const qc_call *call) {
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
static size_t copies_needed(const qc_device *device, size_t bytes) {
    int64_t cache = (int64_t)device->cache_bytes;
    int64_t total = affordable_bytes(device, max_i64(2 * cache, min_i64(8 * cache, AMPLE_BYTES)));
    return (size_t)max_i64(1, min_i64(ceil_div(total, max_i64((int64_t)bytes, 1)), MAX_COPIES));
}

/* Repeats the first `filled` bytes up to `total`, by doubling. */
static qc_status repeat(const site *where, char *memory, size_t filled, size_t total,
                        qc_error *error) {
    for (; filled > 0 && filled < total; filled *= 2) {
        size_t bytes = filled < total - filled ? filled : total - filled;
        TRY(where->device->copy(where->device, memory + filled, memory, bytes, where->stream,
                                error));
    }
    return QC_OK;
}

static size_t padded_bytes(const qc_tensor *tensor) {
    return (size_t)round_up((int64_t)qc_tensor_bytes(tensor), ALIGNMENT);
}

static qc_status place_input(runner *r, const workload *w, int index, qc_error *error) {
    const qc_call *call = r->copies;
    const qc_argument *input = &call->inputs[index];
    bool dropped = w->contract.owns_weights && (input_flags(call, input->name) & QC_ARG_WEIGHT);
    size_t distinct = input_rotates(call, input->name) && !dropped ? r->copy_count : 1;
    size_t stride = padded_bytes(&input->tensor);
    void *memory = NULL;
    TRY(staging_allocate(&r->memory, stride * distinct, &memory, error));

    qc_tensor pattern;
    TRY(workload_pattern(w, call, input, &pattern, error));
    size_t pattern_bytes = qc_tensor_bytes(&pattern);
    qc_status status = r->where.device->copy(r->where.device, memory, pattern.data, pattern_bytes,
                                             r->where.stream, error);
    qc_tensor_free(&pattern);
    TRY(status);
    TRY(repeat(&r->where, memory, pattern_bytes, stride, error));
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i].inputs[index].tensor.data = (char *)memory + i % distinct * stride;
    }
    return repeat(&r->where, memory, stride, stride * distinct, error);
}

static qc_status place_output(runner *r, int index, qc_error *error) {
    size_t distinct = is_product(r->copies) ? 1 : r->copy_count;
    size_t stride = padded_bytes(&r->copies->outputs[index].tensor);
    void *memory = NULL;
    TRY(staging_allocate(&r->memory, stride * distinct, &memory, error));
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i].outputs[index].tensor.data = (char *)memory + i % distinct * stride;
    }
    /* The first touch of host memory is a page fault, which is not the kernel's cost. */
    return r->where.device->fill(r->where.device, memory, 0, stride * distinct, r->where.stream,
                                 error);
}

static qc_status place_tensors(runner *r, const workload *w, bool own_outputs, qc_error *error) {
    const qc_call *call = r->copies;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        if (call->inputs[i].tensor.dtype != QC_NONE) {
            TRY(place_input(r, w, i, error));
        }
    }
    for (int i = 0; !own_outputs && i < QC_MAX_OUTPUTS && call->outputs[i].name; i++) {
        if (call->outputs[i].tensor.dtype != QC_NONE) {
            TRY(place_output(r, i, error));
        }
    }
    return QC_OK;
}

static qc_status prepare_copies(runner *r, qc_error *error) {
    for (; r->kernel->prepare && r->prepared_count < r->copy_count; r->prepared_count++) {
        qc_call *call = &r->copies[r->prepared_count];
        TRY(r->kernel->prepare(call, &call->state, error));
    }
    void *workspace = NULL;
    TRY(staging_allocate(&r->memory, kernel_workspace_bytes(r->kernel, r->copies), &workspace,
                         error));
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i].workspace = workspace;
    }
    return QC_OK;
}

static qc_status queue_calls(void *argument, qc_error *error) {
    runner *r = argument;
    for (size_t i = 0; i < r->batch_calls; i++) {
        TRY(kernel_launch(r->kernel, &r->copies[r->next_copy++ % r->copy_count], error));
    }
    return QC_OK;
}

static qc_status queue_batch(void *argument, qc_error *error) {
    runner *r = argument;
    const qc_device *device = r->where.device;
    return r->graph ? device->replay(device, r->graph, r->where.stream, error)
                    : queue_calls(r, error);
}

static double batch_seconds(const runner *r) {
    return r->where.device->is_host ? HOST_BATCH_SECONDS : DEVICE_BATCH_SECONDS;
}

static void drop_graph(runner *r) {
    if (r->graph) {
        r->where.device->destroy_graph(r->where.device, r->graph);
        r->graph = NULL;
    }
}

static qc_status set_batch(runner *r, size_t calls, qc_error *error) {
    const qc_device *device = r->where.device;
    r->batch_calls = calls;
    drop_graph(r);
    if (!device->capture) {
        return QC_OK;
    }
    qc_status status = device->capture(device, r->where.stream, queue_calls, r, &r->graph, error);
    return status == QC_ERROR_UNSUPPORTED ? QC_OK : status; /* then each call is launched */
}

/* A graph always starts at the same copy, so its batch is a whole number of rotations. */
static qc_status size_batch(runner *r, qc_error *error) {
    const qc_device *device = r->where.device;
    size_t unit = device->capture ? r->copy_count : 1;
    r->batch_calls = unit;
    TRY(queue_calls(r, error)); /* lazy set-up and compilation happen here, outside any graph */
    TRY(device->synchronize(device, r->where.stream, error));
    TRY(set_batch(r, unit, error));
    double seconds = 0;
    TRY(device->time(device, r->where.stream, queue_batch, r, &seconds, error));
    r->call_seconds = seconds / (double)unit;
    double units = fmin(ceil(batch_seconds(r) / seconds), (double)MAX_BATCH_CALLS / (double)unit);
    return units >= 2 ? set_batch(r, unit * (size_t)units, error) : QC_OK;
}

static qc_status set_up(runner *r, const workload *w, const qc_call *call, bool own_outputs,
                        qc_error *error) {
    r->rotating_bytes = rotating_bytes(call);
    r->copy_count = copies_needed(r->where.device, r->rotating_bytes);
    r->copies = calloc(r->copy_count, sizeof *r->copies);
    if (!r->copies) {
        return OUT_OF_MEMORY(error);
    }
    qc_call placed = *call;
    placed.device = r->where.device;
    placed.stream = r->where.stream;
    placed.threads = r->where.threads;
    placed.context = r->kernel->context;
    if (r->kernel->contract.unpacked_codes) {
        workload_add_unpacked(w, &placed);
    }
    for (size_t i = 0; i < r->copy_count; i++) {
        r->copies[i] = placed;
    }
    TRY(place_tensors(r, w, own_outputs, error));
    TRY(prepare_copies(r, error));
    return size_batch(r, error);
}

qc_status runner_open(const site *where, const qc_kernel *kernel, const workload *w,
                      const qc_call *call, bool own_outputs, runner **opened, qc_error *error) {
    runner *r = calloc(1, sizeof *r);
    if (!r) {
        return OUT_OF_MEMORY(error);
    }
    r->where = *where;
    r->kernel = kernel;
    r->memory.device = where->device;
    workload own = *w;
    own.contract = kernel->contract;
    qc_status status = set_up(r, &own, call, own_outputs, error);
    if (status == QC_ERROR_MEMORY) {
        error_append(error, "; bench keeps several copies of the data, to get past the cache. Free "
                            "some memory, or choose a smaller shape");
    }
    if (status != QC_OK) {
        runner_close(r);
        return status;
    }
    *opened = r;
    return QC_OK;
}

void runner_close(runner *r) {
    if (!r) {
        return;
    }
    const qc_device *device = r->where.device;
    (void)device->synchronize(device, r->where.stream, NULL);
    drop_graph(r);
    for (size_t i = 0; r->kernel->release && i < r->prepared_count; i++) {
        r->kernel->release(r->copies[i].state);
    }
    staging_release(&r->memory);
    free(r->copies);
    free(r);
}

qc_status runner_sample(runner *r, double *seconds, qc_error *error) {
    const qc_device *device = r->where.device;
    double expected = r->call_seconds * (double)r->batch_calls;
    /* An untimed batch hides a graph's launch, and lets the other kernel's threads stop spinning.
     * Beside a long batch neither matters. */
    if (expected < 3 * batch_seconds(r)) {
        TRY(queue_batch(r, error));
        r->seconds_spent += expected;
    }
    double batch = 0;
    TRY(device->time(device, r->where.stream, queue_batch, r, &batch, error));
    r->seconds_spent += batch;
    *seconds = r->call_seconds = batch / (double)r->batch_calls;
    return QC_OK;
}

double runner_seconds_spent(const runner *r) {
    return r->seconds_spent;
}

const char *runner_path(const runner *r) {
    const char *path = r->kernel->path ? r->kernel->path(r->copies) : NULL;
    return path ? path : "";
}

bool runner_has_graph(const runner *r) {
    return r->graph != NULL;
}

bool runner_is_cached(const runner *r) {
    return r->rotating_bytes * r->copy_count <= r->where.device->cache_bytes;
}
