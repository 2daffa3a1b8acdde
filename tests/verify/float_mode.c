/* Results do not depend on the caller's floating-point mode, and a kernel may not change it. */
#include "tests/support/float_modes.h"
#include "tests/support/tensors.h"
#include "tests/verify/product.h"

#include <omp.h>
#include <quantcheck/runtime.h>
#include <quantcheck/vectors.h>
#include <quantcheck/verify.h>
#include <stdlib.h>

enum {
    THREADS = 3,
    N = 1024,
    K = 256,
    GROUP = 128,
    SUBNORMAL_BITS = 0x10000,
    TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW
};

static void disturb_all_threads(void) {
    omp_set_num_threads(THREADS);
#pragma omp parallel
    {
        start_flushing();
        fesetround(FE_UPWARD);
        feenableexcept(TRAPS); /* many ARM processors cannot */
    }
}

static int disturbed_threads(void) {
    int count = 0;
#pragma omp parallel reduction(+ : count)
    count += is_flushing() && fegetround() == FE_UPWARD;
    return count;
}

static qc_tensor filled(qc_dtype dtype, int64_t rows, int64_t columns, uint32_t word) {
    qc_tensor tensor = zero_matrix(dtype, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++) {
        ((uint32_t *)tensor.data)[i] = word;
    }
    return tensor;
}

/* Every weight is 1 times a subnormal scale. */
static qc_call tiny_layer(const char *op) {
    return (qc_call){"sym4", op,
                     .inputs = {{"q_weight", filled(QC_I32, N, K / 8, 0x11111111)},
                                {"scales", filled(QC_F32, N, K / GROUP, SUBNORMAL_BITS)}}};
}

/* A sum of K = 2^8 weights of 2^-133 is 2^-125. */
static const uint32_t ONE_BITS = 0x3f800000;
static const uint32_t SUM_BITS = 0x01000000;

START_TEST(every_backend_keeps_subnormals_on_every_thread) {
    qc_error error;
    qc_tensor weight = filled(QC_F32, N, K, SUBNORMAL_BITS);
    qc_tensor x = filled(QC_F32, 40, K, ONE_BITS);
    qc_tensor y = filled(QC_F32, 40, N, SUM_BITS);
    disturb_all_threads();
    for (size_t i = 0; qc_backend_name_at(i); i++) {
        const qc_backend *backend = NULL;
        if (qc_backend_open(qc_backend_name_at(i), &backend, NULL) != QC_OK ||
            strcmp(backend->device, "cpu") != 0) {
            continue;
        }
        qc_call calls[] = {tiny_layer("dequantize"),
                           with_input(tiny_layer("gemm"), "x", x),
                           {"dense", "gemm", .inputs = {{"x", x}, {"weight", weight}}}};
        for (size_t j = 0; j < LENGTH(calls); j++) {
            ASSERT_OK(qc_run(backend, &calls[j], NULL, &error));
            ASSERT_SAME(&calls[j].outputs[0].tensor, j == 0 ? &weight : &y);
            qc_free_outputs(&calls[j]);
        }
    }
    ck_assert_int_eq(disturbed_threads(), THREADS);
}
END_TEST

START_TEST(conversions_round_to_nearest_and_do_not_trap) {
    qc_error error;
    double values[] = {1 + 0x1p-30, 0x1p-133, 1e300};
    uint32_t expected[] = {ONE_BITS, SUBNORMAL_BITS, 0x7f800000};
    qc_tensor from = vector_view(values, QC_F64, LENGTH(values));
    qc_tensor to;
    disturb_all_threads();
    int traps = fegetexcept();
    ASSERT_OK(qc_tensor_convert(&from, QC_F32, &to, &error));
    ck_assert_mem_eq(to.data, expected, sizeof expected);
    ck_assert_int_eq(fegetexcept(), traps);
    qc_tensor_free(&to);
}
END_TEST

START_TEST(a_model_keeps_subnormals) {
    qc_error error;
    qc_placement placement = {0};
    qc_model *model = NULL;
    qc_module *module = NULL;
    qc_array *x = NULL;
    qc_array *y = NULL;
    qc_call layer = tiny_layer(NULL);
    qc_tensor ones = filled(QC_F32, 2, K, ONE_BITS);
    qc_tensor sums = filled(QC_F32, 2, N, SUM_BITS);
    qc_tensor unwritten = zero_matrix(QC_F32, 2, N);
    disturb_all_threads();
    ASSERT_OK(qc_backend_open("blas", &placement.backend, &error));
    ASSERT_OK(qc_model_create(&placement, &model, &error));
    ASSERT_OK(qc_model_add_layer(model, "a", &layer, &module, &error));
    ASSERT_OK(qc_array_wrap(NULL, &ones, &x, &error));
    ASSERT_OK(qc_array_wrap(NULL, &unwritten, &y, &error));
    ASSERT_OK(qc_forward(module, x, y, NULL, NULL, &error));
    ASSERT_SAME(&unwritten, &sums);
    qc_array_free(x);
    qc_array_free(y);
    qc_model_free(model);
    ck_assert_int_eq(disturbed_threads(), THREADS);
}
END_TEST

START_TEST(the_vectors_pass) {
    qc_error error;
    qc_vectors_report *report = NULL;
    const char *path = source_path("vectors/sym4");
    qc_vectors_options options = {.paths = &path, .path_count = 1, .backend_name = "blas"};
    disturb_all_threads();
    ASSERT_OK(qc_vectors_run(&options, &report, &error));
    ck_assert(qc_vectors_passed(report));
    qc_vectors_free(report);
    ck_assert_int_eq(disturbed_threads(), THREADS);
}
END_TEST

/* The JSON report on a sym4 kernel, valid until the next call. */
static const char *report_on(qc_kernel kernel, qc_shape shape) {
    static char *text;
    kernel.format = "sym4";
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    qc_verify_options options = {
        .backend = &backend, .shapes = &shape, .shape_count = 1, .fail_fast = true};
    qc_error error;
    qc_report *report = NULL;
    ASSERT_OK(qc_verify(&options, &report, &error));
    qc_free(text);
    text = qc_report_render(report, QC_REPORT_JSON);
    qc_report_free(report);
    return text;
}

static const qc_shape SMALL = {3, 8, GROUP};

static qc_status sound(const qc_call *call, qc_error *error) {
    (void)error;
    sym4_product(call);
    return QC_OK;
}

START_TEST(a_sound_kernel_passes_where_the_checker_uses_threads) {
    SKIP_IF_INSTRUMENTED();
    disturb_all_threads();
    const char *report = report_on((qc_kernel){.op = "gemm", .run = sound}, (qc_shape){2, N, N});
    ASSERT_CONTAINS(report, "\"ok\":true");
    ck_assert_int_eq(disturbed_threads(), THREADS);
}
END_TEST

static qc_status dequantizes_and_flushes(const qc_call *call, qc_error *error) {
    fenv_t callers;
    fegetenv(&callers);
    start_flushing();
    qc_status status = qc_kernel_find(qc_reference(), call)->run(call, error);
    fesetenv(&callers);
    return status;
}

START_TEST(a_kernel_that_flushes_fails_though_the_caller_flushes_too) {
    disturb_all_threads();
    qc_kernel kernel = {.op = "dequantize", .run = dequantizes_and_flushes};
    qc_call like = tiny_layer("dequantize");
    ck_assert_int_eq(qc_plan(&like, NULL), QC_OK);
    kernel.context = qc_kernel_find(qc_reference(), &like)->context;
    const char *report = report_on(kernel, SMALL);
    ASSERT_CONTAINS(report, "\"verdict\":\"wrong\"");
}
END_TEST

static qc_status leaves_flushing(const qc_call *call, qc_error *error) {
    start_flushing();
    return sound(call, error);
}

static qc_status leaves_rounding(const qc_call *call, void **state, qc_error *error) {
    (void)call, (void)state, (void)error;
    fesetround(FE_TOWARDZERO);
    return QC_OK;
}

static qc_status leaves_a_thread_flushing(const qc_call *call, qc_error *error) {
#pragma omp parallel
    if (omp_get_thread_num() == 1) {
        start_flushing();
    }
    return sound(call, error);
}

START_TEST(leaving_the_mode_changed_is_a_finding_and_is_undone) {
    static const struct {
        qc_kernel kernel;
        const char *message;
    } faults[] = {
        {{.op = "gemm", .run = leaves_flushing}, "`run` changed the flushing of subnormals"},
        {{.op = "gemm", .prepare = leaves_rounding, .run = sound},
         "`prepare` changed the rounding direction"},
        {{.op = "gemm", .run = leaves_a_thread_flushing}, "OpenMP threads"},
    };
    omp_set_num_threads(THREADS);
    for (size_t i = 0; i < LENGTH(faults); i++) {
        const char *report = report_on(faults[i].kernel, SMALL);
        ASSERT_CONTAINS(report, "\"verdict\":\"float-mode-changed\"");
        ASSERT_CONTAINS(report, faults[i].message);
        bool changed = false;
#pragma omp parallel reduction(| : changed)
        changed |= is_flushing() || fegetround() != FE_TONEAREST;
        ck_assert(!changed);
    }
}
END_TEST

START_TEST(running_such_a_kernel_leaves_the_callers_mode_alone) {
    qc_error error;
    qc_kernel kernel = {"sym4", "gemm", .run = leaves_flushing};
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    qc_call call = with_input(tiny_layer("gemm"), "x", zero_matrix(QC_F32, 1, K));
    ASSERT_OK(qc_run_kernel(&backend, &kernel, NULL, &call, NULL, &error));
    ck_assert(!is_flushing());
    qc_free_outputs(&call);
}
END_TEST

int main(void) {
    return RUN_TESTS(every_backend_keeps_subnormals_on_every_thread,
                     conversions_round_to_nearest_and_do_not_trap, a_model_keeps_subnormals,
                     the_vectors_pass, a_sound_kernel_passes_where_the_checker_uses_threads,
                     a_kernel_that_flushes_fails_though_the_caller_flushes_too,
                     leaving_the_mode_changed_is_a_finding_and_is_undone,
                     running_such_a_kernel_leaves_the_callers_mode_alone);
}
