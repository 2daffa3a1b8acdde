/* qc_bench on a pretend device, whose clock advances by what the kernels say that they cost. */
#include "base/status.h"
#include "tests/support/suite.h"

#include <quantcheck/bench.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    CACHE_BYTES = 8 << 10,
    MAX_WEIGHTS = 256
};

static const double KERNEL_SECONDS = 4e-3;
static const double DENSE_SECONDS = 12e-3;
static const qc_shape SHAPES[] = {{2, 32, 128}, {3, 32, 128}};

/* Each test has a process of its own. */
static struct {
    double clock;
    int64_t live_allocations, allocations_left;
    size_t last_request;
    bool timing; /* the checker is done */
    const void *weights[MAX_WEIGHTS];
    size_t weight_count;
    int timed_calls, progress_left, threads;
    bool writes_nothing, declines_three_rows_late;
} state = {.allocations_left = INT64_MAX, .progress_left = INT32_MAX};

static qc_error error;

static qc_status count_allocate(const qc_device *self, size_t bytes, void **memory, qc_error *e) {
    state.last_request = bytes;
    if (state.timing && state.allocations_left-- <= 0) {
        return OUT_OF_MEMORY(e);
    }
    state.live_allocations++;
    return qc_host_device()->allocate(self, bytes, memory, e);
}

static void count_release(const qc_device *self, void *memory) {
    state.live_allocations -= memory != NULL;
    qc_host_device()->release(self, memory);
}

/* Work that names no cost, which is a copy or a read, takes a second. */
static qc_status pretend_time(const qc_device *self, void *stream,
                              qc_status (*work)(void *, qc_error *), void *argument,
                              double *seconds, qc_error *e) {
    (void)self, (void)stream;
    double start = state.clock;
    TRY(work(argument, e));
    *seconds = state.clock > start ? state.clock - start : 1;
    return QC_OK;
}

static qc_device pretend_device(void) {
    qc_device device = *qc_host_device();
    device.model = "pretend\x1b";
    device.cache_bytes = CACHE_BYTES;
    device.allocate = count_allocate;
    device.release = count_release;
    device.time = pretend_time;
    return device;
}

static bool watch(void *context, int64_t done, int64_t total, const char *what) {
    (void)context, (void)done, (void)total;
    state.timing |= strcmp(what, "timing") == 0;
    return !state.timing || state.progress_left-- > 0;
}

static void note_weights(const void *weights) {
    for (size_t i = 0; i < state.weight_count; i++) {
        if (state.weights[i] == weights) {
            return;
        }
    }
    ck_assert_uint_lt(state.weight_count, MAX_WEIGHTS);
    state.weights[state.weight_count++] = weights;
}

static qc_status run_gemm(const qc_call *call, qc_error *e) {
    if (call->m == 3) {
        return QC_FAIL(e, QC_ERROR_UNSUPPORTED, "three is odd");
    }
    state.clock += KERNEL_SECONDS;
    if (state.timing) {
        state.threads = call->threads;
        note_weights(qc_input(call, "qweight")->data);
        /* One slow call, which the median must ignore. */
        state.clock += ++state.timed_calls == 20 ? 1 : 0;
    }
    qc_call own = *call;
    const qc_kernel *reference = qc_kernel_find(qc_reference(), call);
    own.context = reference->context;
    return state.writes_nothing ? QC_OK : reference->run(&own, e);
}

static qc_status run_dense(const qc_call *call, qc_error *e) {
    (void)call, (void)e;
    state.clock += DENSE_SECONDS;
    return QC_OK;
}

static bool not_three_rows(const qc_call *call) {
    return call->m != 3 || state.declines_three_rows_late;
}

static const char *name_path(const qc_call *call) {
    (void)call;
    return "tiles";
}

static const qc_kernel gemm = {.format = "gptq_v2",
                               .op = "gemm",
                               .contract = {.bits = QC_BIT(8), .group_sizes = {32, 64}},
                               .supports = not_three_rows,
                               .run = run_gemm,
                               .path = name_path};
static const qc_kernel dense = {.format = "dense", .op = "gemm", .run = run_dense};
static const qc_backend subject = {QC_ABI_VERSION, "subject", "cpu", &gemm, 1};
static const qc_backend baseline = {QC_ABI_VERSION, "pretend", "cpu", &dense, 1};

static qc_bench_options usual_options(const qc_device *device) {
    return (qc_bench_options){.backend = &subject,
                              .device = device,
                              .baseline = &baseline,
                              .shapes = SHAPES,
                              .shape_count = 1,
                              .threads = 1,
                              .progress = {watch, NULL}};
}

static qc_bench_report *bench(const qc_bench_options *options) {
    qc_bench_report *report = NULL;
    ASSERT_OK(qc_bench(options, &report, &error));
    ck_assert_int_eq(state.live_allocations, 0);
    return report;
}

static void assert_renders(const qc_bench_report *report, bool json, const char *part) {
    char *text = qc_bench_render(report, json);
    ASSERT_CONTAINS(text, part);
    qc_free(text);
}

START_TEST(the_median_ignores_a_slow_round) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = bench(&options);
    const qc_bench_result *result = qc_bench_result_at(report, 0);
    ck_assert_int_gt(state.timed_calls, 20);
    ck_assert_double_eq_tol(result->kernel.microseconds, 4000, 1e-3);
    ck_assert_double_eq_tol(result->baseline.microseconds, 12000, 1e-3);
    ck_assert_double_eq_tol(result->kernel.spread, 0, 1e-9);
    ck_assert_ptr_null(qc_bench_result_at(report, 1));
    assert_renders(report, false, "3.00x");
    assert_renders(report, false, "tiles");
    assert_renders(report, false, "pretend\\x1b, 1 thread\n");
    qc_bench_free(report);
}
END_TEST

START_TEST(settings_default_to_what_the_kernel_takes) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = bench(&options);
    assert_renders(report, false, "subject: gptq_v2 gemm, 8 bits, groups of 32, f32\n");
    qc_bench_free(report);
}
END_TEST

START_TEST(the_floor_comes_from_the_bytes_and_the_measured_limit) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = bench(&options);
    const qc_bench_result *result = qc_bench_result_at(report, 0);
    /* x, qweight, qzeros, scales, g_idx and y; and the limit's copy moves a MiB in its second. */
    double bytes = 2 * 128 * 4 + 128 * 32 + 4 * 32 + 4 * 32 * 4 + 128 * 4 + 2 * 32 * 4;
    ck_assert_double_eq(result->bytes, bytes);
    ck_assert_double_eq(result->operations, 2 * 2 * 32 * 128);
    ck_assert(result->memory_bound);
    ck_assert_double_eq_tol(result->floor_microseconds, bytes / (1 << 20) * 1e6, 1e-6);
    qc_bench_free(report);
}
END_TEST

START_TEST(weights_rotate_past_the_cache) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = bench(&options);
    ck_assert_uint_gt(state.weight_count * 128 * 32, 4 * CACHE_BYTES);
    ck_assert(!qc_bench_result_at(report, 0)->cached);
    qc_bench_free(report);
}
END_TEST

START_TEST(a_wrong_kernel_gets_no_time) {
    state.writes_nothing = true;
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = bench(&options);
    ck_assert(!qc_report_passed(qc_bench_verification(report)));
    ck_assert_ptr_null(qc_bench_result_at(report, 0));
    ck_assert(!state.timing);
    assert_renders(report, false, "Not timed");
    assert_renders(report, true, "\"results\":[]");
    qc_bench_free(report);
}
END_TEST

static void assert_declining_fails(const qc_bench_options *options) {
    qc_bench_report *report = bench(options);
    ck_assert(!qc_report_passed(qc_bench_verification(report)));
    ck_assert_ptr_null(qc_bench_result_at(report, 0));
    assert_renders(report, true, "it declines the shape 3,32,128, which was asked for by name");
    assert_renders(report, true, "\"ok\":false");
    qc_bench_free(report);
}

START_TEST(declining_a_named_shape_is_a_failure) {
    qc_device device = pretend_device();
    for (int late = 0; late < 2; late++) {
        state.declines_three_rows_late = late;
        qc_bench_options options = usual_options(&device);
        options.shape_count = 2;
        assert_declining_fails(&options);
        options.shapes = &SHAPES[1];
        options.shape_count = 1;
        assert_declining_fails(&options);
    }
}
END_TEST

START_TEST(settings_that_no_kernel_promises_are_an_error) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    options.group_size = 128;
    qc_bench_report *report = NULL;
    ASSERT_STATUS(qc_bench(&options, &report, &error), QC_ERROR_UNSUPPORTED);
}
END_TEST

START_TEST(a_shape_that_the_checker_skips_gets_no_time) {
    const qc_shape shapes[] = {SHAPES[0], {1, 1 << 24, 1 << 24}};
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    options.shapes = shapes;
    options.shape_count = 2;
    qc_bench_report *report = bench(&options);
    ck_assert(!qc_bench_result_at(report, 0)->declined);
    ck_assert(qc_bench_result_at(report, 1)->declined);
    qc_bench_free(report);
}
END_TEST

START_TEST(stopping_or_running_out_of_memory_leaves_nothing) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = NULL;
    state.progress_left = 2;
    ASSERT_STATUS(qc_bench(&options, &report, &error), QC_ERROR_CANCELLED);
    ck_assert_int_eq(state.live_allocations, 0);

    state.progress_left = INT32_MAX;
    for (int allowed = 0; allowed < 18; allowed += 3) {
        state.timing = false;
        state.allocations_left = allowed;
        ASSERT_STATUS(qc_bench(&options, &report, &error), QC_ERROR_MEMORY);
        ck_assert_int_eq(state.live_allocations, 0);
    }
}
END_TEST

START_TEST(a_cache_larger_than_the_memory_does_not_exhaust_it) {
    qc_device device = pretend_device();
    device.cache_bytes = (size_t)1 << 50;
    qc_bench_options options = usual_options(&device);
    qc_bench_report *report = NULL;
    state.allocations_left = 0;
    ASSERT_STATUS(qc_bench(&options, &report, &error), QC_ERROR_MEMORY);
    ck_assert_uint_lt(state.last_request, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4);
    ASSERT_CONTAINS(error.message, "Free some memory");
}
END_TEST

START_TEST(the_kernel_gets_no_more_threads_than_the_baseline_can_use) {
    qc_device device = pretend_device();
    qc_bench_options options = usual_options(&device);
    options.threads = 100;
    qc_bench_report *report = bench(&options);
    ck_assert(state.threads >= 1 && state.threads <= 64);
    char reported[32];
    snprintf(reported, sizeof reported, "\"threads\":%d,", state.threads);
    assert_renders(report, true, reported);
    qc_bench_free(report);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        the_median_ignores_a_slow_round, settings_default_to_what_the_kernel_takes,
        the_floor_comes_from_the_bytes_and_the_measured_limit, weights_rotate_past_the_cache,
        a_wrong_kernel_gets_no_time, declining_a_named_shape_is_a_failure,
        settings_that_no_kernel_promises_are_an_error, a_shape_that_the_checker_skips_gets_no_time,
        stopping_or_running_out_of_memory_leaves_nothing,
        a_cache_larger_than_the_memory_does_not_exhaust_it,
        the_kernel_gets_no_more_threads_than_the_baseline_can_use);
}
