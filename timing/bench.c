/* A run of bench: choose, verify, time each shape beside its baseline, and find its floor. */
#include "base/float_mode.h"
#include "base/status.h"
#include "kernels/blas/blas.h"
#include "kernels/host/loop.h"
#include "timing/baselines.h"
#include "timing/choose.h"
#include "timing/finding.h"
#include "timing/report.h"
#include "timing/timed_kernel.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MIN_ROUNDS = 5,
    MAX_ROUNDS = 101
};

static const double HOST_SECONDS = 1;
static const double DEVICE_SECONDS = 0.15;
/* Rounds that prove slower than their estimate end at this many times the budget. */
static const double OVERRUN = 1.5;

typedef struct bench_run {
    qc_bench_options options; /* with the shapes and the threads settled */
    bool shapes_are_named;    /* by the caller, so the kernel may not decline them */
    subject *subject;
    bench_settings settings;
    size_t row; /* a kernel that is for those settings */
    const qc_backend *baseline;
    qc_dtype baseline_dtype;
    bool product;
    run_context where;
    qc_bench_report *report;
} bench_run;

static qc_status open_subject(bench_run *run, qc_error *error) {
    const qc_bench_options *options = &run->options;
    qc_verify_options source = {
        .backend = options->backend,
        .plugin = options->plugin,
        .backend_name = options->backend_name,
        .device = options->device,
        .timeout_seconds = options->timeout_seconds,
        .progress = options->progress,
    };
    if (options->backend || options->plugin || options->backend_name) {
        return subject_open(&source, &run->subject, error);
    }
    static const char *const fastest_first[] = {"cuda", "x86", "blas"};
    qc_status status = QC_ERROR_UNAVAILABLE;
    for (size_t i = 0; status == QC_ERROR_UNAVAILABLE && i < LENGTH(fastest_first); i++) {
        source.backend_name = fastest_first[i];
        status = subject_open(&source, &run->subject, error);
    }
    return status;
}

static qc_status open_baseline(bench_run *run, qc_error *error) {
    const qc_device *device = run->where.device;
    run->baseline = run->options.baseline;
    run->baseline_dtype = device->is_host ? QC_F32 : run->settings.dtype;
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
static qc_status refuse_idle_options(const bench_run *run, const timed_case *timed,
                                     qc_error *error) {
    const qc_bench_options *options = &run->options;
    const qc_call *call = &timed->call;
    const char *lacking = NULL;
    if (options->act_order && !timed_case_has_act_order(timed)) {
        lacking = "g_idx, so it has no act-order";
    } else if (options->group_size && !call->group_size) {
        lacking = "group size";
    } else if ((options->expert_count || options->top_k) && !call->experts) {
        lacking = "experts";
    } else if (options->bits && !call->bits) {
        lacking = "width in bits";
    } else if (options->dtype && !has_dtype(call, options->dtype)) {
        lacking = "tensor of that dtype";
    }
    return lacking ? QC_FAIL(error, QC_ERROR_VALUE, "%s %s has no %s; leave that option out",
                             run->settings.format, run->settings.op, lacking)
                   : QC_OK;
}

/* Also refuses a shape that the format does not allow, before any time is spent. */
static qc_status describe(bench_run *run, qc_error *error) {
    timed_case timed = {0};
    for (size_t i = 0; i < run->options.shape_count; i++) {
        TRY(timed_case_find(run->subject, run->row, &run->settings, run->options.shapes[i], &timed,
                            error));
    }
    TRY(refuse_idle_options(run, &timed, error));
    const qc_call call = timed.call;
    qc_bench_report *report = run->report;
    const qc_device *device = run->where.device;
    run->product = is_product(&call);
    qc_escape(subject_backend(run->subject)->name, report->backend, LABEL_SIZE);
    qc_escape(device->name, report->device, LABEL_SIZE);
    qc_escape(device->model, report->processor, LABEL_SIZE);
    qc_escape(run->settings.format, report->format, LABEL_SIZE);
    qc_escape(run->settings.op, report->op, LABEL_SIZE);
    const char *activations = timed.target.contract.activations;
    qc_escape(activations ? activations : qc_parameter(&call, "activations")->text,
              report->activations, LABEL_SIZE);
    report->bits = call.bits;
    report->group_size = call.group_size ? run->settings.group_size : 0;
    report->dtype = call.dtype;
    report->act_order = run->settings.act_order;
    report->expert_count = run->settings.expert_count;
    report->top_k = run->settings.top_k;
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
        .backend_name = subject_backend(run->subject)->name,
        .device = options->device,
        .timeout_seconds = options->timeout_seconds,
        .format = run->settings.format,
        .op = run->settings.op,
        .shapes = shapes,
        .shape_count = shape_count,
        .seed = options->seed,
        .brief = true,
        .requirements = options->requirements,
        .activations = options->activations,
        .python_keywords = options->python_keywords,
        .fail_fast = true,
        .bits = report->bits,
        .dtype = report->dtype,
        .group_size = report->group_size,
        .act_order = report->act_order ? QC_ALWAYS : QC_NEVER,
        .expert_count = report->expert_count,
        .top_k = report->top_k,
        .threads = options->threads,
        .replay_prefix = options->replay_prefix,
        .replay_suffix = options->replay_suffix,
        .progress = options->progress,
    };
    return qc_verify(&check, verification, error);
}

/* A kernel that fails gets no time, on any shape. */
static qc_status fail(const bench_run *run, const timed_case *timed, const outcome *seen,
                      qc_error *error) {
    run->report->cell_count = 0;
    return finding_add(run->report->verification, timed, seen, error);
}

static qc_status decline(const bench_run *run, qc_bench_result *result, const char *reason,
                         qc_error *error) {
    result->declined = true;
    if (!run->shapes_are_named) {
        return QC_OK;
    }
    qc_shape shape = result->shape;
    outcome seen = {.verdict = VERDICT_DECLINED};
    qc_describe(&seen.message,
                "it declines the shape %" PRId64 ",%" PRId64 ",%" PRId64
                ", which was asked for by name%s%s",
                shape.m, shape.n, shape.k, *reason ? ": " : "", reason);
    timed_case timed;
    TRY(timed_case_find(run->subject, run->row, &run->settings, shape, &timed, error));
    return fail(run, &timed, &seen, error);
}

/* `alone` is the checker's report on this shape. With no case passed, either the kernel declined it
 * or the checker lacks the memory for it. */
static qc_status decline_unless_passed(const bench_run *run, qc_bench_result *result,
                                       const qc_report *alone, qc_error *error) {
    if (qc_report_passed(alone)) {
        return QC_OK;
    }
    const char *reason = reason_for_declining(alone);
    result->declined = true;
    return reason ? decline(run, result, reason, error) : QC_OK;
}

/* A report with skips may have left a shape out whole. So each is then checked alone, and a failure
 * there becomes the verdict. */
static qc_status decline_unchecked(const bench_run *run, qc_error *error) {
    qc_bench_report *report = run->report;
    if (report->cell_count == 1) {
        return decline_unless_passed(run, &report->cells->result, report->verification, error);
    }
    bool in_doubt = qc_report_tally(report->verification).skipped > 0;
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
        qc_status status = decline_unless_passed(run, result, alone, error);
        qc_report_free(alone);
        TRY(status);
    }
    return QC_OK;
}

/* The report gets a cell for each shape, unless the kernel does not pass. */
static qc_status verify_shapes(const bench_run *run, qc_error *error) {
    const qc_bench_options *options = &run->options;
    qc_bench_report *report = run->report;
    TRY(verify(run, options->shapes, options->shape_count, &report->verification, error));
    if (qc_report_tally(report->verification).failed > 0) {
        return QC_OK;
    }
    report->cells = calloc(options->shape_count, sizeof *report->cells);
    if (!report->cells) {
        return OUT_OF_MEMORY(error);
    }
    for (; report->cell_count < options->shape_count; report->cell_count++) {
        report->cells[report->cell_count].result.shape = options->shapes[report->cell_count];
    }
    TRY(decline_unchecked(run, error));
    if (!qc_report_passed(report->verification)) {
        report->cell_count = 0;
    }
    return QC_OK;
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

static qc_timing summarize(double *seconds, int count, const runner_facts *facts,
                           char path[LABEL_SIZE]) {
    qsort(seconds, (size_t)count, sizeof *seconds, compare_doubles);
    double median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
    return (qc_timing){.microseconds = median * 1e6,
                       .fastest_microseconds = seconds[0] * 1e6,
                       .spread = (seconds[count - 1 - count / 4] - seconds[count / 4]) / median,
                       .path = qc_escape(facts->path, path, LABEL_SIZE)};
}

static qc_status report_progress(const bench_run *run, const bench_cell *cell, qc_error *error) {
    subject_set_progress(run->subject, cell - run->report->cells, (int64_t)run->options.shape_count,
                         "timing");
    if (!subject_continues(run->subject)) {
        return QC_FAIL(error, QC_ERROR_CANCELLED, "cancelled");
    }
    return QC_OK;
}

static bool has_passed(const timed_kernel *kernel) {
    return kernel->outcome.verdict == VERDICT_PASSED;
}

/* The two take turns, so that a change of clock speed or of load falls on both. The rounds are
 * counted beforehand, so that the checks can be spread over all of them. */
static qc_status alternate(const bench_run *run, timed_kernel *kernel, runner *baseline,
                           bench_cell *cell, qc_error *error) {
    double budget = run->where.device->is_host ? HOST_SECONDS : DEVICE_SECONDS;
    budget = run->options.seconds > 0 ? run->options.seconds : budget;
    runner_facts baseline_facts = runner_describe(baseline);
    double affordable = ceil(budget / (kernel->facts.round_seconds + baseline_facts.round_seconds));
    int least = (int)fmin(fmax(kernel->facts.least_rounds, MIN_ROUNDS), MAX_ROUNDS);
    int planned = (int)fmin(fmax(affordable, least), MAX_ROUNDS);
    double kernel_seconds[MAX_ROUNDS];
    double baseline_seconds[MAX_ROUNDS];
    double baseline_spent = 0;
    int rounds = 0;
    for (; rounds < planned; rounds++) {
        if (rounds >= least && kernel->seconds_spent + baseline_spent >= OVERRUN * budget) {
            break;
        }
        TRY(report_progress(run, cell, error));
        TRY(timed_kernel_round(kernel, planned - rounds, &kernel_seconds[rounds], error));
        if (!has_passed(kernel)) {
            return QC_OK;
        }
        round_result round;
        TRY(runner_round(baseline, (round_request){0}, NULL, &round, error));
        baseline_seconds[rounds] = round.call_seconds;
        baseline_spent += round.round_seconds;
    }
    qc_bench_result *result = &cell->result;
    result->rounds = rounds;
    result->kernel = summarize(kernel_seconds, rounds, &kernel->facts, cell->path);
    result->baseline = summarize(baseline_seconds, rounds, &baseline_facts, cell->baseline_path);
    result->graph = kernel->facts.graph;
    result->cached = kernel->facts.cached;
    result->timed_calls = kernel->timed_calls;
    result->checked_calls = kernel->checked_calls;
    return timed_kernel_finish(kernel, error);
}

static qc_status time_beside_baseline(const bench_run *run, timed_kernel *kernel, bench_cell *cell,
                                      qc_error *error) {
    qc_bench_result *result = &cell->result;
    qc_shape dense = kernel->work.call.experts ? dense_twin(&kernel->work) : result->shape;
    result->bytes = call_bytes(&kernel->work.call) - unread_bytes(&kernel->work);
    result->operations = run->product ? product_operations(dense) : 0;
    baseline_runner baseline;
    qc_status status = run->product ? dense_open(&run->where, run->baseline, run->baseline_dtype,
                                                 dense, &baseline, error)
                                    : copy_open(&run->where, result->bytes, &baseline, error);
    if (status == QC_OK) {
        status = alternate(run, kernel, baseline.runner, cell, error);
    }
    baseline_close(&baseline);
    return status;
}

static qc_status time_case(const bench_run *run, const timed_case *timed, bench_cell *cell,
                           outcome *seen, qc_error *error) {
    run_context where = run->where;
    where.store_outputs = run->options.own_outputs ? run->options.store_outputs : NULL;
    timed_kernel kernel;
    qc_status status = timed_kernel_open(&kernel, timed, &where, error);
    if (status == QC_OK && has_passed(&kernel)) {
        status = time_beside_baseline(run, &kernel, cell, error);
    }
    *seen = kernel.outcome;
    timed_kernel_close(&kernel);
    return status;
}

/* Times the first kernel of the table that takes the shape. */
static qc_status time_cell(const bench_run *run, bench_cell *cell, qc_error *error) {
    outcome seen = {.verdict = VERDICT_DECLINED};
    for (size_t row = 0; row < subject_backend(run->subject)->kernel_count; row++) {
        timed_case timed;
        if (timed_case_find(run->subject, row, &run->settings, cell->result.shape, &timed, NULL) !=
                QC_OK ||
            !subject_takes(run->subject, row, &timed.call)) {
            continue;
        }
        timed.c.seed = secret_seed();
        TRY(time_case(run, &timed, cell, &seen, error));
        if (seen.verdict != VERDICT_DECLINED) {
            return seen.verdict == VERDICT_PASSED ? QC_OK : fail(run, &timed, &seen, error);
        }
    }
    return decline(run, &cell->result, seen.message.message, error);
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
    if (report->cell_count == 0) {
        return QC_OK;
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
    TRY(open_subject(run, error));
    const qc_device *device = run->options.device;
    if (!device) {
        TRY(qc_device_open(subject_backend(run->subject)->device, &device, error));
    }
    if (device->is_host) { /* the baseline can use no more, so neither may the kernel */
        run->options.threads = host_threads(&(qc_call){.threads = run->options.threads});
    }
    qc_spacing spacing = run->options.spacing;
    if ((unsigned)spacing > QC_EAGER || (device->is_host && spacing != QC_APART)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "the spacing is apart, chained or eager, and applies only to a GPU; on a "
                       "CPU each call is timed alone");
    }
    run->report->spacing = spacing;
    run->where =
        (run_context){.device = device, .threads = run->options.threads, .spacing = spacing};
    TRY(choose_settings(run->subject, device, &run->options, &run->settings, &run->row, error));
    TRY(describe(run, error));
    TRY(open_baseline(run, error));
    TRY(verify_shapes(run, error));
    if (run->report->cell_count == 0) {
        return QC_OK;
    }
    TRY(run_context_open(&run->where, error));
    qc_status status = time_cells(run, error);
    run_context_close(&run->where);
    return status;
}

const char *qc_bench_better_blas_core(void) {
    return blas_better_core();
}

qc_status qc_bench(const qc_bench_options *options, qc_bench_report **report, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    bench_run run = {.options = *options,
                     .shapes_are_named = options->shape_count > 0,
                     .report = calloc(1, sizeof *run.report)};
    if (!run.report) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = verify_and_time(&run, error);
    subject_close(run.subject);
    if (status != QC_OK) {
        qc_bench_free(run.report);
        return status;
    }
    *report = run.report;
    return QC_OK;
}
