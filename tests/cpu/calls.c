#include "tests/cpu/calls.h"

#include "kernels/blas/blas.h"
#include "kernels/x86/x86.h"

#include <inttypes.h>
#include <stdlib.h>

const qc_backend *backend;
rng generator;
const qc_dtype float_dtypes[3] = {QC_F32, QC_F16, QC_BF16};

static void *allocations[8192];
static size_t allocation_count;

void begin_on(const char *name) {
    qc_error error = {"the x86 backend needs an x86-64 processor"};
    qc_status status = QC_ERROR_UNAVAILABLE;
    if (strcmp(name, "blas") == 0) {
        status = blas_backend_open(&backend, &error);
    } else {
#ifdef HAVE_X86
        status = x86_level_open(name, &backend, &error);
#endif
    }
    if (status == QC_ERROR_UNAVAILABLE) {
        SKIP_TEST(error.message);
    }
    ASSERT_OK(status);
    generator = rng_seeded(test_seed(), 0);
}

qc_tensor new_tensor(qc_dtype dtype, int64_t rows, int64_t columns) {
    qc_tensor tensor =
        columns < 0 ? vector_view(NULL, dtype, rows) : matrix_view(NULL, dtype, rows, columns);
    tensor.data = malloc(qc_tensor_bytes(&tensor));
    ck_assert(tensor.data && allocation_count < LENGTH(allocations));
    allocations[allocation_count++] = tensor.data;
    return tensor;
}

void free_tensors(void) {
    while (allocation_count) {
        free(allocations[--allocation_count]);
    }
}

qc_tensor gaussian(qc_dtype dtype, int64_t rows, int64_t columns) {
    qc_tensor tensor = new_tensor(dtype, rows, columns);
    for (int64_t i = 0, count = qc_tensor_count(&tensor); i < count; i++) {
        tensor_set_float(&tensor, i, rng_gaussian(&generator));
    }
    return tensor;
}

qc_tensor integers(qc_dtype dtype, int64_t rows, int64_t columns, int64_t low, int64_t high) {
    qc_tensor tensor = new_tensor(dtype, rows, columns);
    size_t size = qc_dtype_bytes(dtype);
    for (int64_t i = 0, count = qc_tensor_count(&tensor); i < count; i++) {
        int64_t value = rng_between(&generator, low, high);
        if (is_float_dtype(dtype)) {
            tensor_set_float(&tensor, i, (float)value);
        } else {
            memcpy((char *)tensor.data + i * size, &value, size);
        }
    }
    return tensor;
}

qc_tensor random_bits(qc_dtype dtype, int64_t rows, int64_t columns) {
    qc_tensor tensor = new_tensor(dtype, rows, columns);
    for (size_t i = 0, bytes = qc_tensor_bytes(&tensor); i < bytes; i++) {
        ((uint8_t *)tensor.data)[i] = (uint8_t)rng_next(&generator);
    }
    return tensor;
}

qc_tensor permutation(int64_t count) {
    qc_tensor tensor = new_tensor(QC_I32, count, -1);
    int32_t *order = tensor.data;
    for (int32_t i = 0; i < count; i++) {
        int64_t other = rng_between(&generator, 0, i);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    return tensor;
}

qc_tensor strided(qc_tensor matrix) {
    int64_t columns = matrix.shape[1];
    qc_tensor wide = new_tensor(matrix.dtype, matrix.shape[0], columns + 3);
    for (int64_t row = 0; row < matrix.shape[0]; row++) {
        for (int64_t i = 0; i < columns + 3; i++) {
            tensor_set_float(&wide, row * (columns + 3) + i,
                             i < columns ? tensor_float(&matrix, row * columns + i) : NAN);
        }
    }
    matrix.data = wide.data;
    matrix.row_stride = columns + 3;
    return matrix;
}

/* -2 to 2, in powers of two. */
static qc_tensor tidy_scales(qc_dtype dtype, int64_t rows, int64_t columns) {
    qc_tensor scales = new_tensor(dtype, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++) {
        float size = rng_bool(&generator) ? 1 : 2;
        tensor_set_float(&scales, i, rng_bool(&generator) ? size : -size);
    }
    return scales;
}

qc_call sym4_layer(int64_t n, int64_t k, int64_t group_size, bool realistic) {
    qc_call call = {.format = "sym4", .op = "linear"};
    qc_set_int(&call, "group_size", group_size);
    qc_set_input(&call, "q_weight", random_bits(QC_I32, n, k / 8));
    qc_set_input(&call, "scales", (realistic ? gaussian : tidy_scales)(QC_F32, n, k / group_size));
    return call;
}

qc_call gptq_layer(int bits, int64_t n, int64_t k, int64_t group_size, qc_dtype dtype,
                   bool act_order) {
    qc_call call = {.format = "gptq", .op = "gemm"};
    int64_t groups = group_size < 0 ? 1 : ceil_div(k, group_size);
    qc_set_int(&call, "bits", bits);
    qc_set_int(&call, "group_size", group_size);
    qc_set_input(&call, "qweight", random_bits(QC_I32, k * bits / 32, n));
    qc_set_input(&call, "qzeros", random_bits(QC_I32, groups, n * bits / 32));
    qc_set_input(&call, "scales", tidy_scales(dtype, groups, n));
    if (act_order) {
        qc_tensor g_idx = permutation(k);
        for (int64_t i = 0; i < k; i++) {
            ((int32_t *)g_idx.data)[i] /= (int32_t)(group_size < 0 ? k : group_size);
        }
        qc_set_input(&call, "g_idx", g_idx);
    }
    return call;
}

qc_call dashq_layer(int bits, int64_t n, int64_t k, int64_t group_size) {
    qc_call call = {.format = "dashq", .op = "gemm"};
    int64_t groups = n * k / group_size;
    /* Halves, except where bf16 could not hold a code's distance from one. */
    qc_tensor zeros = integers(QC_F16, groups, 1, 0, (2 << bits) - 2);
    for (int64_t i = 0; i < groups; i++) {
        float zero = tensor_float(&zeros, i) / 2;
        tensor_set_float(&zeros, i, bits < 8 ? zero : floorf(zero));
    }
    qc_set_int(&call, "nbits", bits);
    qc_set_int(&call, "group_size", group_size);
    qc_set_int(&call, "out_features", n);
    qc_set_int(&call, "quant_in_features", k);
    qc_set_input(&call, "W_q_packed", random_bits(QC_I32, ceil_div(n * k, 32 / bits), -1));
    qc_set_input(&call, "scale", tidy_scales(QC_F16, groups, 1));
    qc_set_input(&call, "zero", zeros);
    return call;
}

void add_rotation(qc_call *call, int64_t k, int bits) {
    qc_tensor signs = new_tensor(QC_I8, k, -1);
    for (int64_t i = 0; i < k; i++) {
        ((int8_t *)signs.data)[i] = rng_bool(&generator) ? 1 : -1;
    }
    qc_set_input(call, "perm", permutation(k));
    qc_set_input(call, "signs", signs);
    if (bits) {
        int middle = (1 << (bits - 1)) - 1;
        qc_tensor boundaries = new_tensor(QC_F32, 2 * middle + 1, -1);
        for (int i = -middle; i <= middle; i++) {
            tensor_set_float(&boundaries, middle + i,
                             2 * (float)i / (float)middle / sqrtf((float)k));
        }
        qc_set_input(call, "boundaries", boundaries);
    }
}

static qc_tensor table_scale(double value) {
    qc_tensor scale = new_tensor(QC_F64, 1, -1);
    *(double *)scale.data = value;
    return scale;
}

qc_call int8_call(const char *op, int64_t m, int64_t n, int64_t k, qc_dtype dtype) {
    qc_call call = {.format = "orbit", .op = op};
    if (strcmp(op, "linear_int8") == 0) {
        qc_set_input(&call, "x", gaussian(dtype, m, k));
        add_rotation(&call, k, 4);
    } else {
        qc_set_text(&call, "dtype", qc_dtype_name(dtype));
        qc_set_input(&call, "a_packed", random_bits(QC_U8, m, k / 2));
        qc_set_input(&call, "token_norms", gaussian(QC_F32, m, -1));
    }
    qc_set_input(&call, "w_native", random_bits(QC_U8, k / 2, n));
    qc_set_input(&call, "row_scale", gaussian(QC_F32, n, -1));
    qc_set_input(&call, "a_table", integers(QC_I8, 16, -1, -128, 127));
    qc_set_input(&call, "w_table", integers(QC_I8, 16, -1, -128, 127));
    qc_set_input(&call, "a_scale", table_scale(0.0013));
    qc_set_input(&call, "w_scale", table_scale(0.0007));
    return call;
}

qc_status run_on_backend(qc_call *call, qc_error *error) {
    qc_route route = {0};
    qc_status status = qc_run(backend, call, &route, error);
    if (status == QC_OK) {
        ck_assert_str_eq(route.backend, backend->name);
        ck_assert_str_ne(route.path, "");
    }
    return status;
}

static void expect_same_output(const qc_call *call, const qc_argument *output,
                               const qc_tensor *expected, bool is_sum) {
    const qc_tensor *actual = &output->tensor;
    for (int64_t i = 0, count = qc_tensor_count(expected); i < count; i++) {
        if (!tensor_elements_match(actual, expected, i) &&
            !(is_sum && tensor_value(actual, i) == 0 && tensor_value(expected, i) == 0)) {
            ck_abort_msg("%s %s, m %" PRId64 " n %" PRId64 " k %" PRId64 ", groups of %" PRId64
                         ", %d bits, %s: %s[%" PRId64 "] is %a, not %a",
                         call->format, call->op, call->m, call->n, call->k, call->group_size,
                         call->bits, qc_dtype_name(call->dtype), output->name, i,
                         tensor_value(actual, i), tensor_value(expected, i));
        }
    }
}

void expect_same(qc_call call) {
    qc_error error;
    qc_call truth = call;
    const qc_op_info *op;
    ASSERT_OK(qc_op_find(call.format, call.op, &op, &error));
    ASSERT_OK(qc_run(qc_reference(), &truth, NULL, &error));
    ASSERT_OK(run_on_backend(&call, &error));
    for (int i = 0; i < QC_MAX_OUTPUTS && call.outputs[i].name; i++) {
        expect_same_output(&call, &call.outputs[i], &truth.outputs[i].tensor,
                           op->kind == QC_OP_SUM);
    }
    qc_free_outputs(&call);
    qc_free_outputs(&truth);
}

void expect_refusal(qc_call call, qc_status status, const char *part) {
    qc_error error;
    qc_call truth = call;
    ASSERT_STATUS(qc_run(qc_reference(), &truth, NULL, &error), status);
    /* qc_run would replace the kernel's message with the reference's. */
    const qc_kernel *kernel = qc_kernel_find(backend, &truth);
    ASSERT_STATUS(qc_run_kernel(backend, kernel, NULL, &call, NULL, &error), status);
    ASSERT_CONTAINS(error.message, part);
}
