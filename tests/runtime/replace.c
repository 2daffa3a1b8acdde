/* Replacing layers: sym4's quantizing of dense ones, and DASH-Q's swap and kernel build. */
#include "tests/runtime/support.h"

enum {
    M = 3,
    N = 8,
    K = 128
};

static qc_tensor dashq_product(const qc_call *dashq, qc_tensor x) {
    qc_call call = call_with(dashq, "dashq", "gemm", "nbits", "group_size", "out_features",
                             "quant_in_features", "W_q_packed", "scale", "zero", "bias", NULL);
    qc_set_input(&call, "x", x);
    return reference_output(&call, "y");
}

START_TEST(replaced_layers_run_as_sym4_in_a_quarter_of_the_memory) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    qc_module *layer = add_layer(&w, "mlp.up", dense);
    qc_module *head = add_layer(&w, "head", dense_description(N, 96));
    int64_t count = -1;
    ASSERT_REFUSED(qc_replace_linear_layers(w.model, NULL, 0, &count, &error), QC_ERROR_SHAPE,
                   "\"head\"");
    ck_assert_str_eq(qc_module_describe(layer).format, "dense");
    ASSERT_OK(
        qc_replace_linear_layers(w.model, (const char *[]){"mlp", "head"}, 2, &count, &error));
    ck_assert_int_eq(count, 1);
    ck_assert_str_eq(qc_module_describe(head).format, "dense");
    ck_assert_uint_eq(qc_module_describe(layer).host_bytes, N * K / 2 + 2 * N * 4);

    qc_call quantize = call_with(&dense, "sym4", "quantize", "weight", NULL);
    qc_call linear = {.format = "sym4", .op = "linear"};
    qc_tensor x = random_matrix(QC_BF16, M, K);
    qc_set_input(&linear, "x", x);
    qc_set_input(&linear, "q_weight", reference_output(&quantize, "q_weight"));
    qc_set_input(&linear, "scales", *qc_output(&quantize, "scales"));
    qc_set_input(&linear, "bias", converted(*qc_input(&dense, "bias"), QC_F32));
    ASSERT_SAME(forward(layer, x, NULL), reference_output(&linear, "y"));
    world_free(&w);
}
END_TEST

START_TEST(a_sym4_layer_that_could_not_run_is_not_added) {
    world w = world_create(NULL);
    uint32_t codes[N * K / 8] = {0};
    qc_call sym4 = {.format = "sym4",
                    .inputs = {{"q_weight", matrix_view(codes, QC_I32, N, K / 8)},
                               {"scales", random_matrix(QC_F16, N, 1)}}};
    ASSERT_REFUSED(qc_model_add_layer(w.model, "fc", &sym4, NULL, &error), QC_ERROR_DTYPE,
                   "scales is f16; expected f32");
    world_free(&w);
}
END_TEST

START_TEST(swapped_modules_give_their_bias_until_their_tensors_are_set) {
    world w = world_create(NULL);
    qc_call dense = dense_description(N, K);
    qc_module *biased = add_layer(&w, "biased", dense);
    qc_tensor bias = converted(*qc_input(&dense, "bias"), QC_F16);
    qc_set_input(&dense, "bias", (qc_tensor){0});
    qc_module *bare = add_layer(&w, "bare", dense);
    qc_dashq_module modules[] = {{"biased", 100, N, K, 3, 32, QC_NONE},
                                 {"absent", K, N, 0, 3, 32, QC_NONE},
                                 {"biased", K, N, 0, 8, 32, QC_NONE},
                                 {"bare", K, N, 0, 9, 32, QC_BF16}};
    int64_t count = 0;
    ASSERT_REFUSED(qc_swap_dashq_modules(w.model, modules, 4, &count, &error), QC_ERROR_VALUE,
                   "\"bare\"");
    modules[3] = (qc_dashq_module){"bare", K, N, 0, 4, 48, QC_BF16};
    ASSERT_STATUS(qc_swap_dashq_modules(w.model, modules, 4, &count, &error), QC_ERROR_SHAPE);
    modules[3] = (qc_dashq_module){"bare", K, N, 0, 4, 32, QC_I8};
    ASSERT_STATUS(qc_swap_dashq_modules(w.model, modules, 4, &count, &error), QC_ERROR_DTYPE);
    ck_assert_str_eq(qc_module_describe(biased).format, "dense");
    modules[3].linear_dtype = QC_BF16;
    for (int64_t expected = 2; expected >= 0; expected -= 2) {
        ASSERT_OK(qc_swap_dashq_modules(w.model, modules, 4, &count, &error));
        ck_assert_int_eq(count, expected);
    }
    ck_assert(qc_module_tensor(biased, "bias") && !qc_module_tensor(bare, "bias"));
    qc_tensor x = random_matrix(QC_F32, M, K);
    float only_bias[M * N];
    for (int i = 0; i < M * N; i++) {
        only_bias[i] = tensor_float(&bias, i % N);
    }
    ASSERT_SAME(forward(biased, x, NULL), matrix_view(only_bias, QC_F32, M, N));

    qc_call dashq = dashq_description(N, K, 32);
    for (int i = 0; dashq.inputs[i].name; i++) {
        ASSERT_OK(
            qc_module_set_tensor(biased, dashq.inputs[i].name, &dashq.inputs[i].tensor, &error));
    }
    ASSERT_SAME(forward(biased, x, NULL), dashq_product(&dashq, x));
    world_free(&w);
}
END_TEST

START_TEST(a_built_kernel_releases_the_tensors_and_cannot_be_saved_or_moved) {
    world w = world_create(NULL);
    ASSERT_OK(qc_model_add_placement(w.model, NULL, &error));
    qc_call dashq = dashq_description(N, K, 32);
    qc_module *layer = add_layer(&w, "mlp.up", dashq);
    qc_tensor x = random_matrix(QC_F32, M, K);
    ASSERT_SAME(forward(layer, x, NULL), dashq_product(&dashq, x));
    ck_assert(spy_runs("dashq", "dequantize") == 1 && spy_runs("dashq", "gemm") == 0);
    ck_assert_uint_eq(w.probe->bytes, 0);

    for (int again = 0; again < 2; again++) {
        bool built = false;
        ASSERT_OK(qc_build_dashq_kernel(layer, &built, &error));
        ck_assert(built);
    }
    ck_assert_ptr_null(qc_module_tensor(layer, "W_q_packed"));
    ck_assert_uint_eq(qc_module_describe(layer).host_bytes, N * 2);
    qc_module *root = qc_model_find(w.model, "");
    qc_module_release(root);
    ASSERT_REFUSED(qc_model_save(w.model, "unwritten", &error), QC_ERROR_STATE, "\"mlp.up\"");
    ASSERT_REFUSED(qc_module_move(root, "cpu", &error), QC_ERROR_STATE, "\"mlp.up\"");
    ASSERT_STATUS(qc_module_set_hook(root, &(qc_hook){.offload = true}, &error), QC_ERROR_STATE);
    ASSERT_STATUS(qc_module_set_tensor(layer, "bias", qc_input(&dashq, "bias"), &error),
                  QC_ERROR_STATE);
    add_layer(&w, "mlp", orbit_description(N, K, 2));
    ASSERT_STATUS(qc_disable_dequantized_weight_cache(w.model, "gpu", NULL, &error),
                  QC_ERROR_STATE);
    ASSERT_SAME(forward(layer, x, NULL), dashq_product(&dashq, converted(x, QC_F16)));
    ck_assert_int_eq(spy_runs("dashq", "gemm"), 1);
    world_free(&w);
}
END_TEST

START_TEST(building_passes_over_layers_that_cannot_have_a_kernel) {
    for (int64_t has_kernel = 0; has_kernel < 2; has_kernel++) {
        world w = world_create(has_kernel ? NULL : "gemm");
        ASSERT_OK(qc_model_add_placement(w.model, NULL, &error));
        qc_call fit = dashq_description(N, K, 32);
        add_layer(&w, "fit", fit);
        add_layer(&w, "odd_group", dashq_description(N, 15, 5));
        add_layer(&w, "group_spans_rows", dashq_description(N, K, 2 * K));
        ASSERT_OK(qc_module_move(add_layer(&w, "on_reference", fit), "cpu", &error));
        qc_module *offloaded = add_layer(&w, "offloaded", fit);
        ASSERT_OK(qc_module_set_hook(offloaded, &(qc_hook){.offload = true}, &error));
        bool done = false;
        ASSERT_STATUS(
            qc_build_dashq_kernel(add_layer(&w, "dense", dense_description(N, K)), &done, &error),
            QC_ERROR_STATE);
        int64_t built = 0;
        int64_t total = 0;
        ASSERT_OK(qc_build_dashq_kernels(w.model, &built, &total, &error));
        ck_assert(built == has_kernel && total == 5);
        ck_assert_int_eq(!qc_module_tensor(qc_model_find(w.model, "fit"), "scale"), has_kernel);
        world_free(&w);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(replaced_layers_run_as_sym4_in_a_quarter_of_the_memory,
                     a_sym4_layer_that_could_not_run_is_not_added,
                     swapped_modules_give_their_bias_until_their_tensors_are_set,
                     a_built_kernel_releases_the_tensors_and_cannot_be_saved_or_moved,
                     building_passes_over_layers_that_cannot_have_a_kernel);
}
