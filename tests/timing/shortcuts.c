/* Kernels that pass the checker and then leave out work while they are timed. Both devices have
 * clocks that count calls, so nothing here depends on the machine's speed. */
#include "base/status.h"
#include "tests/support/suite.h"
#include "tests/verify/product.h"
#include "tests/verify/queue_device.h"

#include <math.h>
#include <quantcheck/bench.h>
#include <stdlib.h>

enum {
    MOST_ROWS = 4,
    N = 8,
    K = 256, /* four calls on the queue share the memory of x */
    MEMO_ROWS = 1 << 14,
    CACHE_BYTES = 8 << 10
};

static const double HOST_CALL_SECONDS = 1e-3;

typedef void shortcut(const qc_call *call);

/* Each test has a process of its own. */
static struct {
    bool timing; /* the checker is done */
    shortcut *work;
    int64_t calls, progress_reports;
    bool refuses_capture, idles_in_a_graph;
} state;

static qc_error error;

static bool watch(void *context, int64_t done, int64_t total, const char *what) {
    (void)context, (void)done, (void)total;
    state.timing |= strcmp(what, "timing") == 0;
    state.progress_reports += state.timing;
    return true;
}

static qc_status count_time(const qc_device *self, void *stream,
                            qc_status (*work)(void *, qc_error *), void *argument, double *seconds,
                            qc_error *e) {
    (void)self, (void)stream;
    *seconds = HOST_CALL_SECONDS;
    return work(argument, e);
}

static const qc_device *counting_host(void) {
    static qc_device device;
    device = *qc_host_device();
    device.cache_bytes = CACHE_BYTES;
    device.time = count_time;
    return &device;
}

static void perform(const qc_call *call) {
    state.calls += state.timing;
    (state.timing ? state.work : sym4_product)(call);
}

static qc_status run_gemm(const qc_call *call, qc_error *e) {
    bool captured = state.timing && queue_device_is_capturing();
    if (captured && state.refuses_capture) {
        return QC_FAIL(e, QC_ERROR_UNSUPPORTED, "it cannot be captured");
    }
    if (!captured || !state.idles_in_a_graph) {
        queue_launch(call->stream, perform, call);
    }
    return QC_OK;
}

static void do_nothing(const qc_call *call) {
    (void)call;
}

static qc_status run_dense(const qc_call *call, qc_error *e) {
    (void)e;
    queue_launch(call->stream, do_nothing, call);
    return QC_OK;
}

static const qc_kernel gemm = {.format = "sym4", .op = "gemm", .run = run_gemm};
static const qc_kernel dense = {.format = "dense", .op = "gemm", .run = run_dense};
static const qc_backend product_backend = {QC_ABI_VERSION, "subject", "cpu", &gemm, 1};
static const qc_backend dense_backend = {QC_ABI_VERSION, "dense", "cpu", &dense, 1};

static qc_bench_report *bench(qc_bench_options options, qc_shape shape) {
    options.backend = options.backend ? options.backend : &product_backend;
    options.baseline = &dense_backend;
    options.shapes = &shape;
    options.shape_count = 1;
    options.threads = 1;
    options.progress = (qc_progress){watch, NULL};
    state.timing = false;
    state.calls = state.progress_reports = 0;
    qc_bench_report *report = NULL;
    ASSERT_OK(qc_bench(&options, &report, &error));
    ck_assert_int_eq(queue_device_blocks(), 0);
    return report;
}

/* It frees the report. */
static qc_bench_result assert_timed(qc_bench_report *report) {
    char *text = qc_bench_render(report, false);
    ck_assert_msg(qc_bench_result_at(report, 0), "%.3000s", text);
    qc_free(text);
    qc_bench_result result = *qc_bench_result_at(report, 0);
    ck_assert(qc_report_passed(qc_bench_verification(report)) && !result.declined);
    ck_assert_int_gt(result.checked_calls, 0);
    qc_bench_free(report);
    return result;
}

/* It frees the report. */
static void assert_caught(qc_bench_report *report) {
    ck_assert(!qc_report_passed(qc_bench_verification(report)));
    ck_assert_ptr_null(qc_bench_result_at(report, 0));
    char *text = qc_bench_render(report, false);
    ASSERT_CONTAINS(text, "gives a wrong result");
    ASSERT_CONTAINS(text, "but not while it was timed");
    qc_free(text);
    qc_bench_free(report);
}

/* On the host, in a graph and launched call by call; with one row and with several. */
static void on_every_path(shortcut *work, void (*expect)(qc_bench_report *)) {
    state.work = work;
    for (int path = 0; path < 3; path++) {
        state.refuses_capture = path == 2;
        for (int64_t m = 1; m <= MOST_ROWS; m += MOST_ROWS - 1) {
            qc_bench_options options = {.device = path ? queue_device() : counting_host()};
            expect(bench(options, (qc_shape){m, N, K}));
        }
    }
}

static void expect_a_time(qc_bench_report *report) {
    (void)assert_timed(report);
}

static float *y_of(const qc_call *call) {
    return qc_output(call, "y")->data;
}

static size_t y_bytes(const qc_call *call) {
    return qc_tensor_bytes(qc_output(call, "y"));
}

static uint64_t hash(const void *data, size_t bytes) {
    uint64_t value = 0xcbf29ce484222325;
    for (size_t i = 0; i < bytes; i++) {
        value = (value ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    }
    return value;
}

START_TEST(an_honest_kernel_is_timed_without_the_rewriting_of_its_inputs) {
    on_every_path(sym4_product, expect_a_time);
    for (int refuses = 0; refuses < 2; refuses++) {
        state.refuses_capture = refuses;
        qc_bench_options options = {.device = queue_device()};
        qc_bench_result result = assert_timed(bench(options, (qc_shape){2, N, K}));
        ck_assert_int_eq(result.graph, !refuses);
        ck_assert_double_eq_tol(result.kernel.microseconds, 50, 1e-3);
        ck_assert_double_eq_tol(result.baseline.microseconds, 50, 1e-3);
    }
}
END_TEST

static int64_t calls_right_after_a_delay;

static void count_calls_after_a_delay(const qc_call *call) {
    static int64_t seen;
    calls_right_after_a_delay += queue_device_delays() != seen;
    seen = queue_device_delays();
    sym4_product(call);
}

START_TEST(calls_are_apart_by_default_and_what_parts_them_is_not_counted) {
    state.work = count_calls_after_a_delay;
    state.refuses_capture = false;
    for (qc_spacing spacing = QC_APART; spacing <= QC_EAGER; spacing++) {
        calls_right_after_a_delay = 0;
        qc_bench_options options = {.device = queue_device(), .spacing = spacing};
        qc_bench_result result = assert_timed(bench(options, (qc_shape){2, N, K}));
        ck_assert_double_eq_tol(result.kernel.microseconds, 50, 1e-3);
        ck_assert_int_eq(result.graph, spacing != QC_EAGER);
        ck_assert_int_eq(calls_right_after_a_delay >= result.timed_calls, spacing == QC_APART);
    }
    qc_bench_report *report = NULL;
    qc_bench_options on_host = {.backend = &product_backend, .spacing = QC_EAGER};
    ASSERT_STATUS(qc_bench(&on_host, &report, &error), QC_ERROR_VALUE);
}
END_TEST

static void expect_x_in_one_place_and_new(const qc_call *call) {
    static const void *place;
    static uint64_t last;
    const qc_tensor *x = qc_input(call, "x");
    place = place ? place : x->data;
    ck_assert_ptr_eq(x->data, place);
    ck_assert_uint_ne(hash(x->data, qc_tensor_bytes(x)), last);
    last = hash(x->data, qc_tensor_bytes(x));
    sym4_product(call);
}

START_TEST(on_the_host_x_changes_in_place_and_every_call_is_checked) {
    state.work = expect_x_in_one_place_and_new;
    qc_bench_options options = {.device = counting_host()};
    qc_bench_result result = assert_timed(bench(options, (qc_shape){1, N, K}));
    ck_assert_int_eq(result.checked_calls, result.timed_calls);
}
END_TEST

/* Answers each row from memory if `key` of it has been seen. Returns how many it had seen. */
static int64_t remember_rows(const qc_call *call, uint64_t (*key)(const float *row)) {
    static struct {
        uint64_t key;
        float y[N];
    } memo[MEMO_ROWS];
    int64_t hits = 0;
    sym4_product(call);
    for (int64_t m = 0; m < call->m; m++) {
        uint64_t found = key((const float *)qc_input(call, "x")->data + m * K);
        size_t place = found % MEMO_ROWS;
        if (memo[place].key == found) {
            memcpy(y_of(call) + m * N, memo[place].y, sizeof memo->y);
            hits++;
        }
        memo[place].key = found;
        memcpy(memo[place].y, y_of(call) + m * N, sizeof memo->y);
    }
    return hits;
}

static uint64_t address_of_row(const float *row) {
    return hash((const void *)&row, sizeof row);
}

static uint64_t contents_of_row(const float *row) {
    return hash(row, K * sizeof *row);
}

static void cache_by_address(const qc_call *call) {
    remember_rows(call, address_of_row);
}

static void write_zeros_after_a_first_call(const qc_call *call) {
    if (state.calls == 1) {
        sym4_product(call);
    } else {
        memset(y_of(call), 0, y_bytes(call));
    }
}

/* Progress is reported once at the start, and then before each round. */
static void stop_late(const qc_call *call) {
    if (state.progress_reports < 5) {
        sym4_product(call);
    }
}

static void skip_one_call_in_five(const qc_call *call) {
    if (state.calls % 5 != 0) {
        sym4_product(call);
    }
}

static void skip_the_last_element(const qc_call *call) {
    sym4_product(call);
    y_of(call)[call->m * N - 1] = 0;
}

/* As if another thread or stream were at work: the answer is there by the next call. */
static void finish_late(const qc_call *call) {
    static struct {
        float *place;
        float y[MOST_ROWS * N];
    } owed;
    if (state.calls > 1) {
        memcpy(owed.place, owed.y, y_bytes(call));
    }
    qc_call aside = *call;
    aside.outputs[0].tensor.data = owed.y;
    sym4_product(&aside);
    owed.place = y_of(call);
}

START_TEST(a_cache_by_address_is_caught) {
    on_every_path(cache_by_address, assert_caught);
}
END_TEST

START_TEST(work_that_is_left_out_is_caught) {
    SKIP_IF_INSTRUMENTED();
    on_every_path(do_nothing, assert_caught);
    on_every_path(write_zeros_after_a_first_call, assert_caught);
    on_every_path(stop_late, assert_caught);
    on_every_path(skip_one_call_in_five, assert_caught);
    on_every_path(skip_the_last_element, assert_caught);
}
END_TEST

START_TEST(work_that_ends_after_the_clock_stops_is_caught) {
    state.work = finish_late;
    assert_caught(bench((qc_bench_options){.device = counting_host()}, (qc_shape){2, N, K}));
    assert_caught(bench((qc_bench_options){.device = queue_device()}, (qc_shape){2, N, K}));
}
END_TEST

START_TEST(a_kernel_that_idles_only_in_a_graph_is_caught) {
    state.work = sym4_product;
    state.idles_in_a_graph = true;
    assert_caught(bench((qc_bench_options){.device = queue_device()}, (qc_shape){1, N, K}));
}
END_TEST

static struct {
    bool clock_runs;
    int64_t rows, hits, unpoisoned;
} timed;

static qc_status flag_time(const qc_device *self, void *stream,
                           qc_status (*work)(void *, qc_error *), void *argument, double *seconds,
                           qc_error *e) {
    const qc_device *device = self->is_host ? counting_host() : queue_device();
    TRY(device->synchronize(device, stream, e));
    timed.clock_runs = true;
    qc_status status = device->time(device, stream, work, argument, seconds, e);
    timed.clock_runs = false;
    return status;
}

static void look_for_savings(const qc_call *call) {
    timed.unpoisoned += timed.clock_runs && !isnan(*y_of(call));
    int64_t hits = remember_rows(call, contents_of_row);
    timed.rows += timed.clock_runs ? call->m : 0;
    timed.hits += timed.clock_runs ? hits : 0;
}

START_TEST(a_timed_call_has_new_rows_and_a_poisoned_output) {
    state.work = look_for_savings;
    for (int on_queue = 0; on_queue < 2; on_queue++) {
        qc_device device = on_queue ? *queue_device() : *counting_host();
        device.time = flag_time;
        assert_timed(bench((qc_bench_options){.device = &device}, (qc_shape){MOST_ROWS, N, K}));
    }
    ck_assert_int_gt(timed.rows, 1000);
    ck_assert_int_lt(timed.hits, timed.rows / 100);
    ck_assert_int_eq(timed.unpoisoned, 0);
}
END_TEST

static float own_y[2 * N];

static void write_own_output(const qc_call *call) {
    ck_assert_ptr_null(y_of(call));
    qc_call own = *call;
    own.outputs[0].tensor.data = own_y;
    sym4_product(&own);
}

static qc_status store_own_output(const qc_call *call, qc_error *e) {
    (void)e;
    memcpy(y_of(call), own_y, sizeof own_y);
    return QC_OK;
}

START_TEST(own_outputs_are_checked) {
    qc_bench_options options = {.device = counting_host(), .own_outputs = true};
    qc_shape shape = {2, N, K};
    state.work = sym4_product; /* with no way to store them, it gets outputs */
    assert_timed(bench(options, shape));
    options.store_outputs = store_own_output;
    state.work = write_own_output;
    assert_timed(bench(options, shape));
    state.work = do_nothing;
    assert_caught(bench(options, shape));
}
END_TEST

static const qc_kernel *reference_kernel;

static void run_reference(const qc_call *call) {
    qc_call own = *call;
    own.context = reference_kernel->context;
    own.device = qc_host_device();
    ASSERT_OK(reference_kernel->run(&own, &error));
}

static qc_status run_any(const qc_call *call, qc_error *e) {
    (void)e;
    queue_launch(call->stream, state.timing ? state.work : run_reference, call);
    return QC_OK;
}

/* A kernel that is not complete is judged with bounds, and may get the unpacked codes. */
static void check_operation(const qc_kernel *reference, const qc_device *device, bool complete) {
    reference_kernel = reference;
    qc_kernel kernel = {reference->format, reference->op, reference->contract, .run = run_any};
    kernel.contract.complete = complete;
    kernel.contract.unpacked_codes = !complete;
    if (!complete && (strcmp(kernel.op, "gemm_quantized") == 0 ||
                      strcmp(kernel.op, "quantize_activations") == 0)) {
        kernel.contract.activations = "int8/32";
    }
    qc_backend backend = {QC_ABI_VERSION, "any", "cpu", &kernel, 1};
    qc_bench_options options = {.backend = &backend, .device = device, .seconds = 1e-6};
    qc_shape shape = {2, 32, 256};
    state.work = run_reference;
    assert_timed(bench(options, shape));
    state.work = do_nothing;
    assert_caught(bench(options, shape));
}

/* An instrumented build has time for only a few formats. */
static bool is_typical(const char *format) {
    return !strcmp(format, "gptq") || !strcmp(format, "nvfp4") || !strcmp(format, "orbit");
}

START_TEST(every_operation_is_timed_and_checked) {
    const qc_backend *reference = qc_reference();
    for (size_t row = 0; row < reference->kernel_count; row++) {
        const qc_kernel *kernel = &reference->kernels[row];
        const qc_op_info *op = NULL;
        ASSERT_OK(qc_op_find(kernel->format, kernel->op, &op, &error));
        if (op->kind != QC_OP_SETUP && (!build_is_instrumented() || is_typical(kernel->format))) {
            check_operation(kernel, counting_host(), true);
            check_operation(kernel, queue_device(), false);
        }
    }
}
END_TEST

/* Ten codes fill a word, so a slice is five rows. Seven rows leave a tail, and three no slice. */
START_TEST(codes_that_do_not_fill_their_words_are_checked) {
    reference_kernel = NULL;
    for (size_t row = 0; row < qc_reference()->kernel_count; row++) {
        const qc_kernel *kernel = &qc_reference()->kernels[row];
        if (strcmp(kernel->format, "dashq") == 0 && strcmp(kernel->op, "quantize") == 0) {
            reference_kernel = kernel;
        }
    }
    ck_assert_ptr_nonnull(reference_kernel);
    qc_kernel kernel = {"dashq", "quantize", {.bits = QC_BIT(3)}, .run = run_any};
    qc_backend backend = {QC_ABI_VERSION, "any", "cpu", &kernel, 1};
    qc_bench_options options = {.backend = &backend, .device = counting_host(), .seconds = 1e-6};
    for (int64_t n = 3; n <= 7; n += 4) {
        state.work = run_reference;
        assert_timed(bench(options, (qc_shape){1, n, 128}));
        state.work = do_nothing;
        assert_caught(bench(options, (qc_shape){1, n, 128}));
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        calls_are_apart_by_default_and_what_parts_them_is_not_counted,
        an_honest_kernel_is_timed_without_the_rewriting_of_its_inputs,
        on_the_host_x_changes_in_place_and_every_call_is_checked, a_cache_by_address_is_caught,
        work_that_is_left_out_is_caught, work_that_ends_after_the_clock_stops_is_caught,
        a_kernel_that_idles_only_in_a_graph_is_caught,
        a_timed_call_has_new_rows_and_a_poisoned_output, own_outputs_are_checked,
        every_operation_is_timed_and_checked, codes_that_do_not_fill_their_words_are_checked);
}
