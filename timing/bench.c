/* A run of bench: choose, verify, time each shape beside its baseline, and find its floor. */
#include "base/float_mode.h"
#include "base/status.h"
#include "kernels/blas/blas.h"
#include "kernels/host/loop.h"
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
    qc_bench_options options; /* with the shapes and the threads settled */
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

static qc_status open_baseline(bench_run *run, qc_error *error) {
    const qc_device *device = run->where.device;
    run->baseline = run->options.baseline;
    run->baseline_dtype = device->is_host ? QC_F32 : run->work.dtype;
    if (!run->product) {
        snprintf(run->report->baseline, LABEL_SIZE, "a copy of as many bytes");
        return QC_OK;
    }
    if (!run->baseline && device->is_host) {
        snprintf(run->report->baseline, LABEL_SIZE, "dense f32 on OpenBLAS (%s)", blas_core_name());
        run->report->better_blas_core = blas_better_core();
        return qc_backend_open("blas", &run->baseline, error);
    }
    if (!run->baseline) {
        TRY(qc_backend_open(device->name, &run->baseline, error));
    }
    snprintf(run->report->baseline, LABEL_SIZE, "dense %s on %s",
             qc_dtype_name(run->baseline_dtype), run->baseline->name);
    return QC_OK;
}

static bool has_dtype(const qc_call *call, qc_dtype dtype) {
    bool found = call->dtype == dtype;
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        found |= call->inputs[i].tensor.dtype == dtype;
    }
    return found;
}

/* A time must not be taken for that of a setting which had no effect. */
static qc_status refuse_idle_options(const bench_run *run, const qc_call *call, qc_error *error) {
    const qc_bench_options *options = &run->options;
    const char *lacking = NULL;
    if (options->act_order && qc_input(call, "g_idx")->dtype == QC_NONE) {
        lacking = "g_idx, so it has no act-order";
    } else if (options->group_size && !call->group_size) {
        lacking = "group size";
    } else if (options->bits && !call->bits) {
        lacking = "width in bits";
    } else if (options->dtype && !has_dtype(call, options->dtype)) {
        lacking = "tensor of that dtype";
    }
    return lacking ? QC_FAIL(error, QC_ERROR_VALUE, "%s %s has no %s; leave that option out",
                             run->work.format, run->work.op, lacking)
                   : QC_OK;
}

/* Also refuses a shape that the format does not allow, before any time is spent. */
static qc_status describe(bench_run *run, qc_error *error) {
    qc_call call = {0};
    for (size_t i = 0; i < run->options.shape_count; i++) {
        TRY(workload_plan(&run->work, run->options.shapes[i], &call, error));
    }
    TRY(refuse_idle_options(run, &call, error));
    qc_bench_report *report = run->report;
    const qc_device *device = run->where.device;
    run->product = is_product(&call);
    qc_escape(run->backend->name, report->backend, LABEL_SIZE);
    qc_escape(device->name, report->device, LABEL_SIZE);
    qc_escape(device->model, report->processor, LABEL_SIZE);
    qc_escape(run->work.format, report->format, LABEL_SIZE);
    qc_escape(run->work.op, report->op, LABEL_SIZE);
    report->bits = call.bits;
    report->group_size = call.group_size ? run->work.group_size : 0;
    report->dtype = call.dtype;
    report->act_order = run->work.act_order;
    report->threads = device->is_host ? run->options.threads : 0;
    return QC_OK;
}

static qc_status verify(const bench_run *run, const qc_shape *shapes, size_t shape_count,
                        qc_report **verification, qc_error *error) {
    const qc_bench_options *options = &run->options;
    const qc_bench_report *report = run->report;
    qc_verify_options check = {
        .backend = options->backend,
        .plugin = options->plugin,
        .backend_name = run->backend->name,
        .device = options->device,
        .format = run->work.format,
        .op = run->work.op,
        .shapes = shapes,
        .shape_count = shape_count,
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
    return qc_verify(&check, verification, error);
}

/* A pass with skips may have left a shape out whole, as it does one too large for the memory. So
 * each is then checked alone, and a failure there becomes the verdict. */
static qc_status decline_unchecked(const bench_run *run, qc_error *error) {
    qc_bench_report *report = run->report;
    bool in_doubt = report->cell_count > 1 && qc_report_tally(report->verification).skipped > 0;
    for (size_t i = 0; in_doubt && i < report->cell_count; i++) {
        qc_bench_result *result = &report->cells[i].result;
        qc_report *alone = NULL;
        TRY(verify(run, &result->shape, 1, &alone, error));
        if (qc_report_tally(alone).failed > 0) {
            qc_report_free(report->verification);
            report->verification = alone;
            report->cell_count = 0;
            return QC_OK;
        }
        result->declined = !qc_report_passed(alone);
        qc_report_free(alone);
    }
    return QC_OK;
}

/* The report gets a cell for each shape, unless the kernel does not pass. */
static qc_status verify_shapes(const bench_run *run, qc_error *error) {
    const qc_bench_options *options = &run->options;
    qc_bench_report *report = run->report;
    TRY(verify(run, options->shapes, options->shape_count, &report->verification, error));
    if (!qc_report_passed(report->verification)) {
        return QC_OK;
    }
    report->cells = calloc(options->shape_count, sizeof *report->cells);
    if (!report->cells) {
        return OUT_OF_MEMORY(error);
    }
    for (; report->cell_count < options->shape_count; report->cell_count++) {
        report->cells[report->cell_count].result.shape = options->shapes[report->cell_count];
    }
    return decline_unchecked(run, error);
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

static qc_status report_progress(const bench_run *run, const bench_cell *cell, qc_error *error) {
    if (!progress_continues(&run->options.progress, cell - run->report->cells,
                            (int64_t)run->options.shape_count, "timing")) {
        return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
    }
    return QC_OK;
}

/* The two take turns, so that a change of clock speed or of load falls on both. */
static qc_status race(const bench_run *run, runner *kernel, runner *baseline, bench_cell *cell,
                      qc_error *error) {
    double budget = run->where.device->is_host ? HOST_SECONDS : DEVICE_SECONDS;
    budget = run->options.seconds > 0 ? run->options.seconds : budget;
    double kernel_seconds[MAX_ROUNDS];
    double baseline_seconds[MAX_ROUNDS];
    int rounds = 0;
    while (rounds < MIN_ROUNDS ||
           (rounds < MAX_ROUNDS &&
            runner_seconds_spent(kernel) + runner_seconds_spent(baseline) < budget)) {
        TRY(report_progress(run, cell, error));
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

static qc_status time_cell(const bench_run *run, bench_cell *cell, qc_error *error) {
    qc_bench_result *result = &cell->result;
    qc_call call;
    TRY(workload_plan(&run->work, result->shape, &call, error));
    const qc_kernel *found = qc_kernel_find(run->backend, &call);
    runner *kernel = NULL;
    qc_status status = found ? runner_open(&run->where, found, &run->work, &call,
                                           run->options.own_outputs, &kernel, error)
                             : QC_ERROR_UNSUPPORTED;
    if (status != QC_OK) {
        result->declined = status == QC_ERROR_UNSUPPORTED;
        return result->declined ? QC_OK : status;
    }
    result->bytes = call_bytes(&call);
    result->operations = run->product ? product_operations(result->shape) : 0;
    runner *baseline = NULL;
    status = run->product ? dense_open(&run->where, run->baseline, run->baseline_dtype,
                                       result->shape, &baseline, error)
                          : copy_open(&run->where, result->bytes, &baseline, error);
    if (status == QC_OK) {
        status = race(run, kernel, baseline, cell, error);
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

static qc_status time_cells(bench_run *run, qc_error *error) {
    qc_bench_report *report = run->report;
    TRY(report_progress(run, report->cells, error));
    /* First, so that the device is at its working clock speed by the first shape. */
    TRY(measure_bandwidth(&run->where, &report->bytes_per_second, error));
    for (size_t i = 0; i < report->cell_count; i++) {
        if (!report->cells[i].result.declined) {
            TRY(time_cell(run, &report->cells[i], error));
        }
    }
    /* Last, since it heats the device. */
    if (run->product) {
        TRY(measure_arithmetic(&run->where, run->baseline, run->baseline_dtype,
                               &report->operations_per_second, error));
    }
    find_floors(report);
    return QC_OK;
}

static qc_status verify_and_time(bench_run *run, qc_error *error) {
    TRY(open_backend(&run->options, &run->backend, error));
    const qc_device *device = run->options.device;
    if (!device) {
        TRY(qc_device_open(run->backend->device, &device, error));
    }
    if (device->is_host) { /* the baseline can use no more, so neither may the kernel */
        run->options.threads = host_threads(&(qc_call){.threads = run->options.threads});
    }
    run->where = (site){.device = device, .threads = run->options.threads};
    TRY(workload_choose(run->backend, device, &run->options, &run->work, error));
    TRY(describe(run, error));
    TRY(open_baseline(run, error));
    TRY(verify_shapes(run, error));
    if (run->report->cell_count == 0) {
        return QC_OK;
    }
    if (!device->create_stream) {
        return time_cells(run, error);
    }
    TRY(device->create_stream(device, &run->where.stream, error));
    qc_status status = time_cells(run, error);
    device->destroy_stream(device, run->where.stream);
    return status;
}

const char *qc_bench_better_blas_core(void) {
    return blas_better_core();
}

qc_status qc_bench(const qc_bench_options *options, qc_bench_report **report, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    bench_run run = {.options = *options, .report = calloc(1, sizeof *run.report)};
    if (!run.report) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = verify_and_time(&run, error);
    if (status != QC_OK) {
        qc_bench_free(run.report);
        return status;
    }
    *report = run.report;
    return QC_OK;
}
