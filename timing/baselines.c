#include "timing/baselines.h"

#include "base/random.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "base/threads.h"
#include "timing/weights.h"

#include <math.h>

enum {
    LIMIT_SAMPLES = 3,
    READ_STREAMS = 4, /* a core's prefetchers need several to fill its share of the bus */
    BLOCK_BYTES = 1 << 20,
    /* 256 times a prime: repeats stay aligned, and do not line up with rows. */
    NOISE_ELEMENTS = 256 * 257
};

/* The machine's limits are measured on inputs that stay as they are. */
typedef enum input_rule {
    FIXED_INPUTS,
    CHANGING_INPUTS
} input_rule;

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

/* Every input is Gaussian noise, since zeros would draw less power. The first has `slices`. */
static qc_status open_on_noise(const run_context *where, const qc_kernel *kernel,
                               const qc_call *call, int64_t slices, baseline_runner *opened,
                               qc_error *error) {
    qc_dtype dtype = call->dtype == QC_NONE ? QC_F32 : call->dtype;
    opened->noise = vector_view(NULL, dtype, NOISE_ELEMENTS);
    TRY(qc_tensor_allocate(&opened->noise, error));
    rng random = {0};
    for (int64_t i = 0; i < NOISE_ELEMENTS; i++) {
        tensor_set_float(&opened->noise, i, rng_gaussian(&random));
    }
    workload w = {.call = *call, .probe = *call, .slicing.call_slices = slices};
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        w.probe.inputs[i].tensor = opened->noise;
    }
    if (slices > 0) {
        size_t bytes = qc_tensor_bytes(&call->inputs[0].tensor);
        w.slicing.inputs[0] = (tensor_slicing){1, bytes / (size_t)slices};
    }
    return runner_open(where, kernel, &w, &opened->runner, error);
}

static qc_status open_transfer(const run_context *where, const qc_kernel *kernel, int64_t read,
                               int64_t written, input_rule rule, baseline_runner *opened,
                               qc_error *error) {
    int64_t words = ceil_div(read, sizeof(float));
    qc_call call = {
        .format = "",
        .op = "",
        .inputs = {{"from", vector_view(NULL, QC_F32, words)}},
        .outputs = {{"to", vector_view(NULL, QC_F32, ceil_div(written, sizeof(float)))}}};
    *opened = (baseline_runner){0};
    return open_on_noise(where, kernel, &call, rule == CHANGING_INPUTS, opened, error);
}

static qc_status open_copy(const run_context *where, double bytes, input_rule rule,
                           baseline_runner *opened, qc_error *error) {
    static const qc_kernel copy = {.run = run_copy};
    int64_t half = (int64_t)ceil(bytes / 2);
    return open_transfer(where, &copy, half, half, rule, opened, error);
}

qc_status copy_open(const run_context *where, double bytes, baseline_runner *opened,
                    qc_error *error) {
    return open_copy(where, bytes, CHANGING_INPUTS, opened, error);
}

static qc_status open_dense(const run_context *where, const qc_backend *backend, qc_dtype dtype,
                            qc_shape shape, input_rule rule, baseline_runner *opened,
                            qc_error *error) {
    *opened = (baseline_runner){0};
    qc_call call = {.format = "dense", .op = "gemm"};
    qc_set_input(&call, "x", matrix_view(NULL, dtype, shape.m, shape.k));
    qc_set_input(&call, "weight", matrix_view(NULL, dtype, shape.n, shape.k));
    TRY(qc_plan(&call, error));
    const qc_kernel *kernel = qc_kernel_find(backend, &call);
    if (!kernel) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "the baseline, %s, has no dense %s product of this shape; try another type",
                       backend->name, qc_dtype_name(dtype));
    }
    return open_on_noise(where, kernel, &call, rule == CHANGING_INPUTS ? shape.m : 0, opened,
                         error);
}

qc_status dense_open(const run_context *where, const qc_backend *backend, qc_dtype dtype,
                     qc_shape shape, baseline_runner *opened, qc_error *error) {
    return open_dense(where, backend, dtype, shape, CHANGING_INPUTS, opened, error);
}

void baseline_close(baseline_runner *b) {
    runner_close(b->runner);
    qc_tensor_free(&b->noise);
}

/* Raises `rate` to the best that the baseline does its `work` at, and closes it. `status` is that
 * of opening it. */
static qc_status raise_to_best(qc_status status, baseline_runner *b, double work, double *rate,
                               qc_error *error) {
    for (int i = 0; status == QC_OK && i < LIMIT_SAMPLES; i++) {
        round_result result = {.call_seconds = INFINITY};
        status = runner_round(b->runner, (round_request){0}, NULL, &result, error);
        *rate = fmax(*rate, work / result.call_seconds);
    }
    baseline_close(b);
    return status;
}

qc_status measure_bandwidth(const run_context *where, double *bytes_per_second, qc_error *error) {
    static const qc_kernel read = {.run = run_read};
    /* A device needs a long copy to make its launch negligible. */
    int64_t wanted = (where->device->is_host ? 2 : 16) * (int64_t)where->device->cache_bytes;
    int64_t bytes = (affordable_bytes(where->device, wanted) / BLOCK_BYTES + 1) * BLOCK_BYTES;
    baseline_runner b;
    *bytes_per_second = 0;
    qc_status status = open_copy(where, (double)bytes, FIXED_INPUTS, &b, error);
    TRY(raise_to_best(status, &b, (double)bytes, bytes_per_second, error));
    if (!where->device->is_host) {
        return QC_OK;
    }
    status = open_transfer(where, &read, bytes, sizeof(uint64_t), FIXED_INPUTS, &b, error);
    return raise_to_best(status, &b, (double)bytes, bytes_per_second, error);
}

qc_status measure_arithmetic(const run_context *where, const qc_backend *backend, qc_dtype dtype,
                             double *operations_per_second, qc_error *error) {
    qc_shape shape = {8192, 8192, 8192};
    if (where->device->is_host) {
        shape = (qc_shape){INT64_C(512) * thread_count(where->threads), 1024, 1024};
    }
    baseline_runner b;
    *operations_per_second = 0;
    qc_status status = open_dense(where, backend, dtype, shape, FIXED_INPUTS, &b, error);
    return raise_to_best(status, &b, product_operations(shape), operations_per_second, error);
}
