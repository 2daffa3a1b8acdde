/* A run of bench: choose, verify, time each shape beside its baseline, and find its floor. */
#include "base/status.h"
#include "base/threads.h"
#include "kernels/blas/blas.h"
#include "timing/baselines.h"
#include "timing/report.h"

#include <math.h>
#include <stdlib.h>

enum {
    MIN_ROUNDS = 5,
    MAX_ROUNDS = 101
};

static const double HOST_SECONDS = 1;
static const double DEVICE_SECONDS = 0.15;

typedef struct bench_run {
    qc_bench_options options; /* with the shapes settled */
    const qc_backend *backend;
    const qc_backend *baseline;
    qc_dtype baseline_dtype;
    workload work;
    bool product;
    site where;
    qc_bench_report *report;
} bench_run;

static qc_status open_backend(const qc_bench_options *options, const qc_backend **backend,
                              qc_error *error) {
    *backend = options->backend;
    if (options->backend) {
        return QC_OK;
    }
    if (options->plugin) {
        return qc_plugin_open(options->plugin, backend, error);
    }
    if (options->backend_name) {
        return qc_backend_open(options->backend_name, backend, error);
    }
    static const char *const fastest_first[] = {"cuda", "x86", "blas"};
    qc_status status = QC_ERROR_UNAVAILABLE;
    for (size_t i = 0; status == QC_ERROR_UNAVAILABLE && i < LENGTH(fastest_first); i++) {
        status = qc_backend_open(fastest_first[i], backend, error);
    }
    return status;
}

static qc_status open_baseline(bench_run *s, qc_error *error) {
    const qc_device *device = s->where.device;
    s->baseline = s->options.baseline;
    s->baseline_dtype = device->is_host ? QC_F32 : s->work.dtype;
    if (!s->product) {
        snprintf(s->report->baseline, LABEL_SIZE, "a copy of as many bytes");
        return QC_OK;
    }
    if (!s->baseline && device->is_host) {
        snprintf(s->report->baseline, LABEL_SIZE, "dense f32 on OpenBLAS (%s)", blas_core_name());
        s->report->better_blas_core = blas_better_core();
        return qc_backend_open("blas", &s->baseline, error);
    }
    if (!s->baseline) {
        TRY(qc_backend_open(device->name, &s->baseline, error));
    }
    snprintf(s->report->baseline, LABEL_SIZE, "dense %s on %s", qc_dtype_name(s->baseline_dtype),
             s->baseline->name);
    return QC_OK;
}

/* Also refuses a shape that the format does not allow, before any time is spent. */
static qc_status describe(bench_run *s, qc_error *error) {
    qc_call call = {0};
    for (size_t i = 0; i < s->options.shape_count; i++) {
        TRY(workload_plan(&s->work, s->options.shapes[i], &call, error));
    }
    if (s->options.act_order && qc_input(&call, "g_idx")->dtype == QC_NONE) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s %s has no g_idx, so it has no act-order",
                       s->work.format, s->work.op);
    }
    qc_bench_report *report = s->report;
    const qc_device *device = s->where.device;
    s->product = is_product(&call);
    qc_escape(s->backend->name, report->backend, LABEL_SIZE);
    qc_escape(device->name, report->device, LABEL_SIZE);
    qc_escape(device->model, report->processor, LABEL_SIZE);
    qc_escape(s->work.format, report->format, LABEL_SIZE);
    qc_escape(s->work.op, report->op, LABEL_SIZE);
    report->bits = call.bits;
    report->group_size = call.group_size ? s->work.group_size : 0;
    report->dtype = call.dtype;
    report->act_order = s->work.act_order;
    report->threads = device->is_host ? thread_count(s->options.threads) : 0;
    return QC_OK;
}

static qc_status verify(const bench_run *s, qc_error *error) {
    const qc_bench_options *options = &s->options;
    const qc_bench_report *report = s->report;
    qc_verify_options check = {
        .backend = options->backend,
        .plugin = options->plugin,
        .backend_name = s->backend->name,
        .device = options->device,
        .format = s->work.format,
        .op = s->work.op,
        .shapes = options->shapes,
        .shape_count = options->shape_count,
        .seed = options->seed,
        .brief = true,
        .fail_fast = true,
        .bits = report->bits,
        .dtype = report->dtype,
        .group_size = report->group_size,
        .act_order = report->act_order ? QC_ALWAYS : QC_NEVER,
        .threads = options->threads,
        .replay_prefix = options->replay_prefix,
        .replay_suffix = options->replay_suffix,
        .progress = options->progress,
    };
    return qc_verify(&check, &s->report->verification, error);
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

static qc_timing summarize(double *seconds, int count, const runner *r, char path[LABEL_SIZE]) {
    qsort(seconds, (size_t)count, sizeof *seconds, compare_doubles);
    double median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
    return (qc_timing){.microseconds = median * 1e6,
                       .fastest_microseconds = seconds[0] * 1e6,
                       .spread = (seconds[count - 1 - count / 4] - seconds[count / 4]) / median,
                       .path = qc_escape(runner_path(r), path, LABEL_SIZE)};
}

static qc_status report_progress(const bench_run *s, const bench_cell *cell, qc_error *error) {
    if (!progress_continues(&s->options.progress, cell - s->report->cells,
                            (int64_t)s->options.shape_count, "timing")) {
        return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
    }
    return QC_OK;
}

/* The two take turns, so that a change of clock speed or of load falls on both. */
static qc_status race(const bench_run *s, runner *kernel, runner *baseline, bench_cell *cell,
                      qc_error *error) {
    double budget = s->where.device->is_host ? HOST_SECONDS : DEVICE_SECONDS;
    budget = s->options.seconds > 0 ? s->options.seconds : budget;
    double kernel_seconds[MAX_ROUNDS];
    double baseline_seconds[MAX_ROUNDS];
    int rounds = 0;
    while (rounds < MIN_ROUNDS ||
           (rounds < MAX_ROUNDS &&
            runner_seconds_spent(kernel) + runner_seconds_spent(baseline) < budget)) {
        TRY(report_progress(s, cell, error));
        TRY(runner_sample(kernel, &kernel_seconds[rounds], error));
        TRY(runner_sample(baseline, &baseline_seconds[rounds], error));
        rounds++;
    }
    cell->result.rounds = rounds;
    cell->result.kernel = summarize(kernel_seconds, rounds, kernel, cell->path);
    cell->result.baseline = summarize(baseline_seconds, rounds, baseline, cell->baseline_path);
    cell->result.graph = runner_has_graph(kernel);
    cell->result.cached = runner_is_cached(kernel);
    return QC_OK;
}

static qc_status time_cell(const bench_run *s, bench_cell *cell, qc_error *error) {
    qc_bench_result *result = &cell->result;
    qc_call call;
    TRY(workload_plan(&s->work, result->shape, &call, error));
    const qc_kernel *found = qc_kernel_find(s->backend, &call);
    runner *kernel = NULL;
    qc_status status = found ? runner_open(&s->where, found, &s->work, &call,
                                           s->options.own_outputs, &kernel, error)
                             : QC_ERROR_UNSUPPORTED;
    if (status != QC_OK) {
        result->declined = status == QC_ERROR_UNSUPPORTED;
        return result->declined ? QC_OK : status;
    }
    result->bytes = call_bytes(&call);
    result->operations = s->product ? product_operations(result->shape) : 0;
    runner *baseline = NULL;
    status = s->product ? dense_open(&s->where, s->baseline, s->baseline_dtype, result->shape,
                                     &baseline, error)
                        : copy_open(&s->where, result->bytes, &baseline, error);
    if (status == QC_OK) {
        status = race(s, kernel, baseline, cell, error);
    }
    runner_close(baseline);
    runner_close(kernel);
    return status;
}

static void find_floors(qc_bench_report *report) {
    for (size_t i = 0; i < report->cell_count; i++) {
        const qc_bench_result *result = &report->cells[i].result;
        if (!result->declined) { /* a baseline that was faster still is the better limit */
            report->operations_per_second =
                fmax(report->operations_per_second,
                     result->operations / result->baseline.fastest_microseconds * 1e6);
        }
    }
    for (size_t i = 0; i < report->cell_count; i++) {
        qc_bench_result *result = &report->cells[i].result;
        double memory = result->bytes / report->bytes_per_second;
        double arithmetic =
            result->operations > 0 ? result->operations / report->operations_per_second : 0;
        result->memory_bound = memory > arithmetic;
        result->floor_microseconds = fmax(memory, arithmetic) * 1e6;
    }
}

static qc_status time_cells(bench_run *s, qc_error *error) {
    qc_bench_report *report = s->report;
    report->cells = calloc(s->options.shape_count, sizeof *report->cells);
    if (!report->cells) {
        return OUT_OF_MEMORY(error);
    }
    TRY(report_progress(s, report->cells, error));
    /* First, so that the device is at its working clock speed by the first shape. */
    TRY(measure_bandwidth(&s->where, &report->bytes_per_second, error));
    for (size_t i = 0; i < s->options.shape_count; i++) {
        report->cells[report->cell_count++].result.shape = s->options.shapes[i];
        TRY(time_cell(s, &report->cells[i], error));
    }
    /* Last, since it heats the device. */
    if (s->product) {
        TRY(measure_arithmetic(&s->where, s->baseline, s->baseline_dtype,
                               &report->operations_per_second, error));
    }
    find_floors(report);
    return QC_OK;
}

static qc_status run_session(bench_run *s, qc_error *error) {
    TRY(open_backend(&s->options, &s->backend, error));
    s->where = (site){.device = s->options.device, .threads = s->options.threads};
    if (!s->where.device) {
        TRY(qc_device_open(s->backend->device, &s->where.device, error));
    }
    const qc_device *device = s->where.device;
    TRY(workload_choose(s->backend, device, &s->options, &s->work, error));
    TRY(describe(s, error));
    TRY(open_baseline(s, error));
    TRY(verify(s, error));
    if (!qc_report_passed(s->report->verification)) {
        return QC_OK;
    }
    if (!device->create_stream) {
        return time_cells(s, error);
    }
    TRY(device->create_stream(device, &s->where.stream, error));
    qc_status status = time_cells(s, error);
    device->destroy_stream(device, s->where.stream);
    return status;
}

const char *qc_bench_better_blas_core(void) {
    return blas_better_core();
}

qc_status qc_bench(const qc_bench_options *options, qc_bench_report **report, qc_error *error) {
    bench_run s = {.options = *options, .report = calloc(1, sizeof *s.report)};
    if (!s.report) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = run_session(&s, error);
    if (status != QC_OK) {
        qc_bench_free(s.report);
        return status;
    }
    *report = s.report;
    return QC_OK;
}
