/* Threads, prepared state and workspaces. */
#include "formats/format.h"
#include "tests/cpu/calls.h"

#include <cblas.h>
#include <omp.h>
#include <pthread.h>

enum {
    N = 400,
    K = 256,
    MOST_THREADS = 5
};

/* One call of a prepared product, with its own workspace and output. */
typedef struct attempt {
    const qc_prepared *prepared;
    qc_call call;
    size_t workspace_bytes;
    qc_status status;
} attempt;

static qc_prepared *prepare(qc_call layer, const qc_device *device) {
    qc_error error;
    qc_prepared *prepared;
    qc_set_input(&layer, "x", matrix_view(NULL, QC_F32, 1, K));
    ASSERT_OK(qc_prepare(backend, device, &layer, &prepared, &error));
    return prepared;
}

/* The workspace starts as NaN, and is sized before the threads are chosen. */
static void plan(attempt *made, const qc_prepared *prepared, qc_tensor x, int threads) {
    qc_error error;
    *made = (attempt){.prepared = prepared};
    qc_set_input(&made->call, "x", x);
    ASSERT_OK(qc_prepared_plan(prepared, &made->call, &made->workspace_bytes, NULL, &error));
    const qc_device *host = qc_host_device();
    ASSERT_OK(host->allocate(host, made->workspace_bytes, &made->call.workspace, &error));
    memset(made->call.workspace, 0xff, made->workspace_bytes);
    made->call.threads = threads;
    qc_set_output_data(&made->call, "y", random_bits(QC_F32, made->call.m, made->call.n).data);
}

static void *execute(void *argument) {
    attempt *planned = argument;
    planned->status = qc_prepared_run(planned->prepared, &planned->call, NULL);
    qc_host_device()->release(qc_host_device(), planned->call.workspace);
    return NULL;
}

static void expect_same_bits(const attempt *a, const attempt *b) {
    ck_assert(a->status == QC_OK && b->status == QC_OK);
    const qc_tensor *y = qc_output(&a->call, "y");
    ck_assert(memcmp(y->data, qc_output(&b->call, "y")->data, qc_tensor_bytes(y)) == 0);
}

static qc_call realistic_layer(bool w4a4) {
    qc_call layer = w4a4 ? int8_call("linear_int8", 1, N, K, QC_F32) : sym4_layer(N, K, 32, true);
    qc_set_input(&layer, "bias", gaussian(QC_F32, N, -1));
    return layer;
}

BACKEND_TEST(any_number_of_threads_gives_the_same_bits) {
    static const int64_t heights[] = {1, 17, 300};
    static attempt alone, shared;
    for (size_t i = 0; i < 2 * LENGTH(heights); i++) {
        qc_prepared *prepared = prepare(realistic_layer(i % 2), NULL);
        qc_tensor x = gaussian(QC_F32, heights[i / 2], K);
        plan(&alone, prepared, x, 1);
        execute(&alone);
        static const int counts[] = {0, 2, 1000};
        for (size_t j = 0; j < LENGTH(counts); j++) {
            plan(&shared, prepared, x, counts[j]);
            execute(&shared);
            expect_same_bits(&alone, &shared);
        }
        qc_prepared_free(prepared);
    }
}

BACKEND_TEST(callers_share_a_layer_and_openblas_keeps_its_threads) {
    static attempt attempts[4];
    pthread_t callers[LENGTH(attempts)];
    openblas_set_num_threads(2);
    int before = openblas_get_num_threads();
    qc_prepared *prepared = prepare(realistic_layer(false), NULL);
    qc_tensor x = gaussian(QC_F32, 60, K);
    for (size_t i = 0; i < LENGTH(attempts); i++) {
        plan(&attempts[i], prepared, x, 1 + (int)i % 2);
    }
    execute(&attempts[0]);
    for (size_t i = 1; i < LENGTH(attempts); i++) {
        ck_assert_int_eq(pthread_create(&callers[i], NULL, execute, &attempts[i]), 0);
    }
    for (size_t i = 1; i < LENGTH(attempts); i++) {
        pthread_join(callers[i], NULL);
        expect_same_bits(&attempts[0], &attempts[i]);
    }
    ck_assert_int_eq(openblas_get_num_threads(), before);
    qc_prepared_free(prepared);
}

static int allocations_left, allocations_held;
static size_t bytes_allocated;

static qc_status scarce_allocate(const qc_device *self, size_t bytes, void **memory,
                                 qc_error *error) {
    if (allocations_left-- <= 0) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "no more");
    }
    allocations_held++;
    bytes_allocated += bytes;
    return qc_host_device()->allocate(self, bytes, memory, error);
}

static void scarce_release(const qc_device *self, void *memory) {
    allocations_held -= memory != NULL;
    qc_host_device()->release(self, memory);
}

BACKEND_TEST(state_comes_from_the_device_and_goes_back_to_it) {
    qc_device device = *qc_host_device();
    device.allocate = scarce_allocate;
    device.release = scarce_release;
    for (int w4a4 = 0; w4a4 < 2; w4a4++) {
        qc_call layer = realistic_layer(w4a4);
        qc_set_input(&layer, "x", matrix_view(NULL, QC_F32, 1, K));
        qc_status status = QC_ERROR_MEMORY;
        for (int allowed = 0; status == QC_ERROR_MEMORY; allowed++) {
            qc_prepared *prepared;
            allocations_left = allowed;
            bytes_allocated = 0;
            status = qc_prepare(backend, &device, &layer, &prepared, NULL);
            qc_prepared_free(prepared);
            ck_assert_int_eq(allocations_held, 0);
        }
        ck_assert_int_eq(status, QC_OK);
        ck_assert_uint_ge(bytes_allocated, N * K / 2);
    }
}

/* The layer's data is never read, so it need not exist. */
BACKEND_TEST(the_workspace_is_far_smaller_than_a_dense_layer) {
    const int64_t n = 14336;
    const int64_t k = 4096;
    for (int64_t m = 1; m <= 1 << 20; m *= 32) {
        qc_error error;
        qc_call call = {.format = "sym4", .op = "gemm"};
        qc_set_input(&call, "x", matrix_view(NULL, QC_F32, m, k));
        qc_set_input(&call, "q_weight", matrix_view(NULL, QC_I32, n, k / 8));
        qc_set_input(&call, "scales", matrix_view(NULL, QC_F32, n, k / 128));
        ASSERT_OK(qc_plan(&call, &error));
        const qc_kernel *kernel = qc_kernel_find(backend, &call);
        call.context = kernel->context;
        ck_assert_uint_lt(kernel->workspace_bytes(&call), n * k * sizeof(float) / 2);
    }
}

static bool has_complete_kernel(const char *format, const char *op) {
    for (size_t row = 0; row < backend->kernel_count; row++) {
        const qc_kernel *kernel = &backend->kernels[row];
        if (strcmp(kernel->format, format) == 0 && strcmp(kernel->op, op) == 0) {
            return kernel->contract.complete;
        }
    }
    return false;
}

/* A groupwise format's own quantizer and packers are optional. */
static bool needs_kernel(const char *name, const qc_op_info *op) {
    const weight_format *format = format_find(name);
    if (op->kind == QC_OP_SETUP) {
        return false;
    }
    return !format_is_groupwise(format) || format_underlying_product(format, op->name) ||
           strcmp(op->name, "dequantize") == 0;
}

BACKEND_TEST(every_product_and_dequantizer_has_a_complete_kernel) {
    for (size_t i = 0; qc_format_at(i); i++) {
        const char *format = qc_format_at(i)->family;
        for (size_t j = 0; qc_op_at(format, j); j++) {
            const qc_op_info *op = qc_op_at(format, j);
            ck_assert_msg(has_complete_kernel(format, op->name) || !needs_kernel(format, op),
                          "%s %s", format, op->name);
        }
    }
}

int main(void) {
    /* More than a small machine has, so that tasks really are shared unevenly. */
    omp_set_num_threads(MOST_THREADS);
    return RUN_TESTS(ON_EACH(any_number_of_threads_gives_the_same_bits),
                     ON_EACH(callers_share_a_layer_and_openblas_keeps_its_threads),
                     ON_EACH(state_comes_from_the_device_and_goes_back_to_it),
                     ON_EACH(the_workspace_is_far_smaller_than_a_dense_layer),
                     ON_EACH(every_product_and_dequantizer_has_a_complete_kernel));
}
