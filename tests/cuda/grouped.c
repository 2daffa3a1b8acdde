/* Each path of the CUDA products against the reference, on inputs where nothing rounds. */
#include "base/random.h"
#include "base/status.h"
#include "base/tensor.h"
#include "tests/cuda/gpu.h"

static qc_error error;
static rng generator;
static const qc_backend *cuda;

static void open_cuda(void) {
    generator = rng_seeded(test_seed(), 0);
    require_gpu();
    ASSERT_OK(qc_backend_open("cuda", &cuda, &error));
}

static qc_tensor add_input(qc_call *call, const char *name, qc_tensor tensor) {
    ASSERT_OK(qc_tensor_allocate(&tensor, &error));
    memset(tensor.data, 0, qc_tensor_bytes(&tensor));
    qc_set_input(call, name, tensor);
    return tensor;
}

static void add_words(qc_call *call, const char *name, qc_tensor shape) {
    qc_tensor tensor = add_input(call, name, shape);
    for (int64_t i = 0; i < qc_tensor_count(&tensor); i++) {
        ((uint32_t *)tensor.data)[i] = (uint32_t)rng_next(&generator);
    }
}

/* Whole numbers from 1 to `most`. */
static void add_numbers(qc_call *call, const char *name, qc_tensor shape, int most) {
    qc_tensor tensor = add_input(call, name, shape);
    for (int64_t i = 0; i < qc_tensor_count(&tensor); i++) {
        tensor_set_float(&tensor, i, (float)rng_between(&generator, 1, most));
    }
}

typedef struct layer_case {
    const char *op;
    qc_dtype dtype;
    int bits;
    int64_t m, n, k, group_size;
    bool shuffled;
    const char *paths; /* that may take it, on one GPU or another */
} layer_case;

static qc_call product_of(const char *format, const layer_case *c) {
    qc_call call = {.format = format, .op = c->op};
    qc_set_int(&call, "group_size", c->group_size);
    add_numbers(&call, "x", matrix_view(NULL, c->dtype, c->m, c->k), 3);
    return call;
}

static qc_call gptq_call(const layer_case *c) {
    qc_call call = product_of("gptq", c);
    int64_t groups = (c->k + c->group_size - 1) / c->group_size;
    qc_set_int(&call, "bits", c->bits);
    add_words(&call, "qweight", matrix_view(NULL, QC_I32, c->k * c->bits / 32, c->n));
    add_words(&call, "qzeros", matrix_view(NULL, QC_I32, groups, c->n * c->bits / 32));
    add_numbers(&call, "scales", matrix_view(NULL, c->dtype, groups, c->n), 2);
    int32_t *g_idx = add_input(&call, "g_idx", vector_view(NULL, QC_I32, c->k)).data;
    for (int64_t i = 0; i < c->k; i++) {
        int64_t other = c->shuffled ? rng_below(&generator, i + 1) : i;
        g_idx[i] = g_idx[other];
        g_idx[other] = (int32_t)(i / c->group_size);
    }
    return call;
}

static qc_call dashq_call(const layer_case *c) {
    qc_call call = product_of("dashq", c);
    int64_t count = c->n * c->k, per_word = 32 / c->bits;
    qc_set_int(&call, "nbits", c->bits);
    qc_set_int(&call, "out_features", c->n);
    qc_set_int(&call, "quant_in_features", c->k);
    add_words(&call, "W_q_packed", vector_view(NULL, QC_I32, (count + per_word - 1) / per_word));
    add_numbers(&call, "scale", matrix_view(NULL, QC_F16, count / c->group_size, 1), 2);
    add_numbers(&call, "zero", matrix_view(NULL, QC_F16, count / c->group_size, 1), 1 << c->bits);
    return call;
}

static void assert_matches_reference(qc_call call, const char *paths) {
    qc_call expected = call;
    qc_route route;
    ASSERT_OK(qc_run(qc_reference(), &expected, NULL, &error));
    ASSERT_OK(qc_run(cuda, &call, &route, &error));
    ck_assert_str_eq(route.backend, "cuda");
    ASSERT_CONTAINS(paths, route.path);
    const qc_tensor *y = qc_output(&call, "y"), *wanted = qc_output(&expected, "y");
    int64_t wrong = 0;
    for (int64_t i = 0; i < qc_tensor_count(y); i++) {
        wrong += tensor_float(y, i) != tensor_float(wanted, i);
    }
    ck_assert_msg(wrong == 0, "%s, %d bits, m = %d, k = %d: %d outputs differ", route.path,
                  call.bits, (int)call.m, (int)call.k, (int)wrong);
    qc_free_outputs(&expected);
    qc_free_outputs(&call);
    free_inputs(&call);
}

START_TEST(each_kind_of_gptq_layer_takes_its_path) {
    const layer_case cases[] = {
        {"gemm", QC_F16, 4, 1, 136, 1152, 128, false, "gemv-mma"},
        {"gemm", QC_BF16, 3, 13, 160, 576, 128, true, "wgmma gemv-mma"},
        {"gemm", QC_F32, 2, 3, 48, 336, 48, false, "gemv-f32"},
        {"gemm", QC_BF16, 4, 40, 264, 1160, 64, true, "wgmma gemv-mma"},
        {"gemm", QC_F16, 4, 300, 136, 256, 32, false, "wgmma expand-cublas"},
        {"gemm", QC_F16, 4, 16, 8, 8192, 128, false, "wgmma gemv-mma"}, /* refills its ring */
        {"gemm", QC_BF16, 4, 310, 8448, 128, 128, false, "wgmma expand-cublas"}, /* 160 rows */
        {"gemm", QC_F16, 8, 300, 36, 100, 100, false, "expand-cublas"},
        {"gemm", QC_F16, 4, 5, 40, 200, 8, true, "general"},
        {"gemm", QC_F32, 4, 70, 40, 200, 8, true, "expand-cublas"}};
    open_cuda();
    for (size_t i = 0; i < LENGTH(cases); i++) {
        assert_matches_reference(gptq_call(&cases[i]), cases[i].paths);
    }
}
END_TEST

START_TEST(dashq_groups_may_cross_rows_at_every_width) {
    open_cuda();
    for (int bits = 1; bits <= 8; bits++) {
        const layer_case cases[] = {{"gemm", QC_BF16, bits, 2, 66, 576, 128, false, "gemv-mma"},
                                    {"gemm", QC_F32, bits, 2, 66, 576, 128, false, "gemv-f32"},
                                    {"gemm", QC_F16, bits, 2, 64, 37, 64, false, "general"}};
        for (size_t i = 0; i < LENGTH(cases); i++) {
            assert_matches_reference(dashq_call(&cases[i]), cases[i].paths);
        }
    }
}
END_TEST

/* Every weight is code * scale, and every row of x has one value. */
static qc_call uniform_sym4_call(int64_t m, int64_t group_size, int code, float scale, float x) {
    const int64_t n = 128, k = 256;
    qc_call call = {.format = "sym4", .op = "linear"};
    qc_set_int(&call, "group_size", group_size);
    qc_tensor inputs = add_input(&call, "x", matrix_view(NULL, QC_F16, m, k));
    qc_tensor codes = add_input(&call, "q_weight", matrix_view(NULL, QC_I32, n, k / 8));
    qc_tensor scales = add_input(&call, "scales", matrix_view(NULL, QC_F32, n, k / group_size));
    memset(codes.data, (code & 0xf) * 0x11, qc_tensor_bytes(&codes));
    for (int64_t i = 0; i < qc_tensor_count(&scales); i++) {
        tensor_set_float(&scales, i, scale);
    }
    for (int64_t row = 0; row < m; row++) {
        tensor_set_float(&inputs, row * k + row % k, x);
    }
    return call;
}

START_TEST(weights_beyond_the_range_of_f16_survive_on_every_path) {
    const char *paths = "gemv-mma wgmma general expand-cublas";
    open_cuda();
    for (int64_t m = 1; m <= 1000; m *= 10) {
        for (int64_t group_size = 8; group_size <= 128; group_size *= 16) {
            assert_matches_reference(uniform_sym4_call(m, group_size, -8, 10000, 0x1p-10f), paths);
            assert_matches_reference(uniform_sym4_call(m, group_size, 1, 0x1p-30f, 0x1p15f), paths);
        }
    }
}
END_TEST

START_TEST(a_bias_brings_an_overflowing_sum_back) {
    open_cuda();
    for (int64_t group_size = 8; group_size <= 128; group_size *= 16) {
        qc_call call = uniform_sym4_call(300, group_size, 7, 1000, 10);
        qc_tensor bias = add_input(&call, "bias", vector_view(NULL, QC_F32, 128));
        for (int64_t i = 0; i < qc_tensor_count(&bias); i++) {
            tensor_set_float(&bias, i, (float)(-10000 - 32 * i));
        }
        assert_matches_reference(call, "wgmma expand-cublas");
    }
}
END_TEST

static qc_call exllama_call(int64_t m, int64_t temp_state_rows, bool fused_remap) {
    const layer_case c = {"exllama", QC_F16, 4, m, 72, 256, 64, true, NULL};
    qc_call call = gptq_call(&c);
    qc_set_bool(&call, "matmul_fused_remap", fused_remap);
    add_input(&call, "temp_dq", matrix_view(NULL, QC_F16, c.k, c.n));
    if (temp_state_rows) {
        add_input(&call, "temp_state", matrix_view(NULL, QC_F16, temp_state_rows, c.k));
    }
    return call;
}

START_TEST(exllama_changes_path_at_its_threshold) {
    open_cuda();
    assert_matches_reference(exllama_call(7, 7, false), "gemv-mma");
    assert_matches_reference(exllama_call(8, 8, false), "expand-cublas");
}
END_TEST

START_TEST(only_a_fused_remap_needs_no_temp_state) {
    open_cuda();
    assert_matches_reference(exllama_call(7, 0, true), "gemv-mma");
    qc_call refused[] = {exllama_call(7, 0, false), exllama_call(7, 6, false),
                         exllama_call(8, 0, true)};
    for (size_t i = 0; i < LENGTH(refused); i++) {
        ASSERT_STATUS(qc_run(cuda, &refused[i], NULL, &error), QC_ERROR_STATE);
        ASSERT_CONTAINS(error.message, "temp_state");
        free_inputs(&refused[i]);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(each_kind_of_gptq_layer_takes_its_path,
                     dashq_groups_may_cross_rows_at_every_width,
                     weights_beyond_the_range_of_f16_survive_on_every_path,
                     a_bias_brings_an_overflowing_sum_back, exllama_changes_path_at_its_threshold,
                     only_a_fused_remap_needs_no_temp_state);
}
