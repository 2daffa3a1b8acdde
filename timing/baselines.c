#include "timing/baselines.h"

#include "base/status.h"
#include "base/threads.h"

#include <math.h>

enum {
    LIMIT_SAMPLES = 3,
    READ_STREAMS = 4, /* a core's prefetchers need several to fill its share of the bus */
    BLOCK_BYTES = 1 << 20
};

static const workload RAW_BYTES = {.format = "", .op = "", .bits = 8};

static qc_status run_copy(const qc_call *call, qc_error *error) {
    const char *from = call->inputs[0].tensor.data;
    char *to = call->outputs[0].tensor.data;
    size_t bytes = qc_tensor_bytes(&call->inputs[0].tensor);
    if (!call->device->is_host) {
        return call->device->copy(call->device, to, from, bytes, call->stream, error);
    }
    int threads = thread_count(call->threads);
    size_t share = bytes / (size_t)threads + 1;
#pragma omp parallel for num_threads(threads)
    for (size_t start = 0; start < bytes; start += share) {
        memcpy(to + start, from + start, share < bytes - start ? share : bytes - start);
    }
    return QC_OK;
}

/* Touches one word of each cache line, so that only memory sets the pace. */
static uint64_t read_block(const uint64_t *words) {
    enum {
        LINE_WORDS = 64 / sizeof *words,
        STREAM_WORDS = BLOCK_BYTES / sizeof *words / READ_STREAMS
    };
    uint64_t sum = 0;
    for (size_t i = 0; i < STREAM_WORDS; i += LINE_WORDS) {
        for (size_t stream = 0; stream < READ_STREAMS; stream++) {
            sum += words[stream * STREAM_WORDS + i];
        }
    }
    return sum;
}

static qc_status run_read(const qc_call *call, qc_error *error) {
    (void)error;
    const uint64_t *words = call->inputs[0].tensor.data;
    size_t blocks = qc_tensor_bytes(&call->inputs[0].tensor) / BLOCK_BYTES;
    uint64_t sum = 0;
#pragma omp parallel for num_threads(thread_count(call->threads)) reduction(+ : sum)
    for (size_t i = 0; i < blocks; i++) {
        sum += read_block(words + i * (BLOCK_BYTES / sizeof *words));
    }
    memcpy(call->outputs[0].tensor.data, &sum, sizeof sum);
    return QC_OK;
}

static qc_status transfer_open(const site *where, const qc_kernel *kernel, int64_t read,
                               int64_t written, runner **opened, qc_error *error) {
    qc_call call = {.format = "",
                    .op = "",
                    .inputs = {{"from", {.dtype = QC_U8, .rank = 1, .shape = {read}}}},
                    .outputs = {{"to", {.dtype = QC_U8, .rank = 1, .shape = {written}}}}};
    return runner_open(where, kernel, &RAW_BYTES, &call, false, opened, error);
}

qc_status copy_open(const site *where, double bytes, runner **opened, qc_error *error) {
    static const qc_kernel copy = {.run = run_copy};
    int64_t half = (int64_t)ceil(bytes / 2);
    return transfer_open(where, &copy, half, half, opened, error);
}

qc_status dense_open(const site *where, const qc_backend *backend, qc_dtype dtype, qc_shape shape,
                     runner **opened, qc_error *error) {
    workload dense = {.format = "dense", .op = "gemm", .bits = 8, .group_size = 1, .dtype = dtype};
    qc_call call;
    TRY(workload_plan(&dense, shape, &call, error));
    const qc_kernel *kernel = qc_kernel_find(backend, &call);
    if (!kernel) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "the baseline, %s, has no dense %s product of this shape; try another type",
                       backend->name, qc_dtype_name(dtype));
    }
    return runner_open(where, kernel, &dense, &call, false, opened, error);
}

/* Raises `rate` to the best that the runner does its `work` at, and closes it. */
static qc_status raise_to_best(runner *r, double work, double *rate, qc_error *error) {
    qc_status status = QC_OK;
    for (int i = 0; status == QC_OK && i < LIMIT_SAMPLES; i++) {
        double seconds = INFINITY;
        status = runner_sample(r, &seconds, error);
        *rate = fmax(*rate, work / seconds);
    }
    runner_close(r);
    return status;
}

qc_status measure_bandwidth(const site *where, double *bytes_per_second, qc_error *error) {
    static const qc_kernel read = {.run = run_read};
    /* A device needs a long copy to make its launch negligible. */
    int64_t wanted = (where->device->is_host ? 2 : 16) * (int64_t)where->device->cache_bytes;
    int64_t bytes = (affordable_bytes(where->device, wanted) / BLOCK_BYTES + 1) * BLOCK_BYTES;
    runner *r = NULL;
    *bytes_per_second = 0;
    TRY(copy_open(where, (double)bytes, &r, error));
    TRY(raise_to_best(r, (double)bytes, bytes_per_second, error));
    if (!where->device->is_host) {
        return QC_OK;
    }
    TRY(transfer_open(where, &read, bytes, sizeof(uint64_t), &r, error));
    return raise_to_best(r, (double)bytes, bytes_per_second, error);
}

qc_status measure_arithmetic(const site *where, const qc_backend *backend, qc_dtype dtype,
                             double *operations_per_second, qc_error *error) {
    qc_shape shape = {8192, 8192, 8192};
    if (where->device->is_host) {
        shape = (qc_shape){INT64_C(512) * thread_count(where->threads), 1024, 1024};
    }
    runner *r = NULL;
    *operations_per_second = 0;
    TRY(dense_open(where, backend, dtype, shape, &r, error));
    return raise_to_best(r, product_operations(shape), operations_per_second, error);
}
