/* OrbitQuant's modes, caches, compute dtype and offloading. */
#include "tests/runtime/support.h"

enum {
    M = 3,
    N = 16,
    K = 64
};

static qc_tensor dequantized_weight(const qc_call *orbit, qc_dtype dtype) {
    qc_call call =
        call_with(orbit, "orbit", "dequantize", "bits", "packed", "row_norms", "centroids", NULL);
    qc_set_int(&call, "n", N);
    qc_set_int(&call, "k", qc_input(orbit, "perm")->shape[0]);
    qc_set_text(&call, "dtype", qc_dtype_name(dtype));
    return reference_output(&call, "weight");
}

static qc_tensor with_weight(const qc_call *orbit, qc_tensor rotated_x) {
    return dense_product(rotated_x, dequantized_weight(orbit, rotated_x.dtype),
                         qc_input(orbit, "bias"));
}

static qc_tensor fallback_product(const qc_call *orbit, qc_tensor x) {
    qc_call quantized = activation_call(orbit, x);
    return with_weight(orbit, *qc_output(&quantized, "dequantized"));
}

static qc_tensor rotated(const qc_call *orbit, qc_tensor x) {
    qc_call call = call_with(orbit, "orbit", "rotate", "perm", "signs", NULL);
    qc_set_input(&call, "x", converted(x, QC_F32));
    return converted(reference_output(&call, "y"), x.dtype);
}

static void set_mode(const world *w, const char *mode) {
    ASSERT_OK(qc_set_quantized_runtime_mode(w->model, mode, NULL, &error));
}

START_TEST(each_mode_runs_its_own_kernel) {
    static const struct {
        const char *mode;
        int64_t bits, k;
        qc_dtype dtype;
        const char *format, *op;
    } rows[] = {{"auto_fused", 4, K, QC_BF16, "orbit", "linear_int8"},
                {"native_packed_matmul", 4, K, QC_F16, "orbit", "linear_int8"},
                {"native_packed_matmul", 4, K, QC_F32, "orbit", "gemm_packed"},
                {"native_packed_matmul", 4, 96, QC_F16, "orbit", "gemm_packed"},
                {"native_packed_matmul", 3, K, QC_F16, "orbit", "gemm_packed"},
                {"triton_packed_matmul", 4, K, QC_BF16, "orbit", "gemm_packed"},
                {"dequant_bf16", 4, K, QC_F16, "dense", "gemm"},
                {"dequant_bf16", 2, K, QC_F32, "dense", "gemm"}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        world w = world_create(NULL);
        qc_call orbit = orbit_description(N, rows[i].k, rows[i].bits);
        qc_module *layer = add_layer(&w, "fc", orbit);
        qc_tensor x = random_matrix(rows[i].dtype, M, rows[i].k);
        qc_trace trace;
        set_mode(&w, rows[i].mode);
        bool int8 = strcmp(rows[i].op, "linear_int8") == 0;
        ASSERT_SAME(forward(layer, x, &trace),
                    int8 ? w4a4_product(&orbit, x, true) : fallback_product(&orbit, x));
        ck_assert_str_eq(trace.op, rows[i].op);
        ck_assert_int_eq(spy_runs(rows[i].format, rows[i].op), 1);
        ck_assert_int_eq(spy_runs("orbit", "linear_int8") + spy_runs("orbit", "gemm_packed") +
                             spy_runs("dense", "gemm"),
                         1);
        world_free(&w);
    }
}
END_TEST

START_TEST(auto_fused_falls_back_on_the_reference) {
    world w = world_create(NULL);
    ASSERT_OK(qc_model_add_placement(w.model, NULL, &error));
    qc_call orbit = orbit_description(N, K, 4);
    qc_module *layer = add_layer(&w, "fc", orbit);
    ASSERT_OK(qc_module_move(layer, "cpu", &error));
    qc_tensor x = random_matrix(QC_BF16, M, K);
    ASSERT_SAME(forward(layer, x, NULL), fallback_product(&orbit, x));
    ck_assert(qc_module_describe(layer).dequantized_cache_filled);
    world_free(&w);
}
END_TEST

START_TEST(the_debug_modes_leave_out_one_quantizer_and_then_both) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(N, K, 4);
    qc_module *layer = add_layer(&w, "fc", orbit);
    qc_tensor x = random_matrix(QC_F32, M, K);
    set_mode(&w, "debug_no_quant");
    qc_tensor plain = with_weight(&orbit, rotated(&orbit, x));
    ASSERT_SAME(forward(layer, x, NULL), plain);

    qc_tensor weight = random_matrix(QC_F32, N, K);
    qc_tensor rotated_weight = rotated(&orbit, weight);
    ASSERT_OK(qc_module_set_tensor(layer, "weight", &rotated_weight, &error));
    ck_assert_double_lt(
        distance(forward(layer, x, NULL), dense_product(x, weight, qc_input(&orbit, "bias"))),
        1e-6);

    /* Going through unit rows only adds roundings. */
    set_mode(&w, "debug_no_activation_quant");
    double gap = distance(forward(layer, x, NULL), plain);
    ck_assert(gap > 0 && gap < 1e-6);
    ck_assert_int_eq(spy_runs("orbit", "quantize_activation"), 0);
    ASSERT_REFUSED(qc_module_set_tensor(layer, "weight", &x, &error), QC_ERROR_SHAPE, "[16, 64]");
    weight.dtype = QC_F16;
    ASSERT_REFUSED(qc_module_set_tensor(layer, "weight", &weight, &error), QC_ERROR_DTYPE, "f32");
    world_free(&w);
}
END_TEST

START_TEST(a_layer_without_activation_bits_quantizes_only_its_weights) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(N, K, 4);
    qc_set_input(&orbit, "a_centroids", (qc_tensor){0});
    qc_set_input(&orbit, "a_boundaries", (qc_tensor){0});
    qc_tensor x = random_matrix(QC_F16, M, K);
    ASSERT_REFUSED(qc_module_prepare(add_layer(&w, "no_codebook", orbit), QC_F16, &error),
                   QC_ERROR_STATE, "a_centroids");
    qc_set_int(&orbit, "activation_bits", 0);
    ASSERT_SAME(forward(add_layer(&w, "fc", orbit), x, NULL),
                with_weight(&orbit, rotated(&orbit, x)));
    world_free(&w);
}
END_TEST

START_TEST(a_bad_codebook_is_refused_before_it_is_run_or_saved) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "fc", orbit_description(N, K, 4));
    qc_tensor too_short = random_vector(QC_F32, 7);
    ASSERT_REFUSED(qc_module_set_tensor(layer, "boundaries", &too_short, &error), QC_ERROR_SHAPE,
                   "boundaries has shape [7]; expected [15]");
    ASSERT_REFUSED(qc_module_set_tensor(layer, "a_boundaries", &too_short, &error), QC_ERROR_SHAPE,
                   "a_boundaries");
    world_free(&w);
}
END_TEST

START_TEST(an_unknown_mode_changes_nothing) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "block.fc", orbit_description(N, K, 4));
    ASSERT_REFUSED(qc_set_quantized_runtime_mode(w.model, "fast", NULL, &error), QC_ERROR_VALUE,
                   "triton_packed_matmul");
    ASSERT_REFUSED(
        qc_module_set_runtime_mode(qc_model_find(w.model, "block"), "auto_fused", &error),
        QC_ERROR_STATE, "\"block\"");
    ck_assert_str_eq(qc_module_describe(layer).runtime_mode, "auto_fused");
    world_free(&w);
}
END_TEST

START_TEST(the_int8_cache_holds_a_byte_a_weight_and_changes_no_bit) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "fc", orbit_description(N, K, 4));
    add_layer(&w, "three_bits", orbit_description(N, K, 3));
    qc_tensor x = random_matrix(QC_BF16, M, K);
    qc_tensor y = forward(layer, x, NULL);
    size_t packed = w.probe->bytes;
    int64_t count = 0;
    for (int again = 0; again < 2; again++) {
        ASSERT_OK(qc_enable_w4a4_int8_weight_cache(w.model, &count, &error));
        ck_assert_int_eq(count, 1);
        ck_assert_uint_eq(w.probe->bytes, packed + N * K);
        ASSERT_SAME(forward(layer, x, NULL), y);
    }
    ck_assert_int_eq(spy_runs("orbit", "expand_int8"), 1);
    ck_assert_int_eq(spy_runs_with_int8_weights, 2);
    ck_assert_int_eq(qc_disable_w4a4_int8_weight_cache(w.model), 1);
    ASSERT_SAME(forward(layer, x, NULL), y);
    ck_assert_uint_eq(w.probe->bytes, packed);
    world_free(&w);
}
END_TEST

START_TEST(the_dequantized_cache_is_filled_once_and_freed_by_offloading) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "fc", orbit_description(N, K, 4));
    qc_tensor x = random_matrix(QC_F32, M, K);
    set_mode(&w, "dequant_bf16");
    qc_tensor y = forward(layer, x, NULL);
    forward(layer, x, NULL);
    ck_assert_int_eq(spy_runs("orbit", "dequantize"), 1);
    ck_assert_uint_ge(w.probe->bytes, N * K * 4);

    ASSERT_OK(qc_disable_dequantized_weight_cache(w.model, "gpu", NULL, &error));
    ck_assert_uint_eq(w.probe->bytes, 0);
    for (int call = 2; call <= 3; call++) {
        w.probe->peak_bytes = 0;
        ASSERT_SAME(forward(layer, x, NULL), y);
        ck_assert_int_eq(spy_runs("orbit", "dequantize"), call);
        ck_assert(w.probe->peak_bytes >= N * K * 4 && w.probe->bytes == 0);
    }
    world_free(&w);
}
END_TEST

START_TEST(a_layer_without_a_dequantized_cache_keeps_none) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(N, K, 4);
    qc_set_bool(&orbit, "dequantized_cache", false);
    qc_set_text(&orbit, "runtime_mode", "dequant_bf16");
    qc_tensor x = random_matrix(QC_F32, M, K);
    ASSERT_SAME(forward(add_layer(&w, "fc", orbit), x, NULL), fallback_product(&orbit, x));
    ck_assert_uint_lt(w.probe->bytes, N * K * 4);
    world_free(&w);
}
END_TEST

START_TEST(under_a_parent_that_offloads_no_mode_holds_device_memory) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "block.fc", orbit_description(N, K, 4));
    qc_module *block = qc_model_find(w.model, "block");
    qc_tensor x = random_matrix(QC_BF16, M, K);
    qc_hook children[] = {{.offload = false}, {.offload = true}};
    qc_hook chain = {.children = children, .child_count = 2};
    ASSERT_OK(qc_enable_w4a4_int8_weight_cache(w.model, NULL, &error));
    for (size_t i = 0; qc_runtime_mode_at(i); i++) {
        set_mode(&w, qc_runtime_mode_at(i));
        ASSERT_OK(qc_module_set_hook(block, NULL, &error));
        qc_tensor y = forward(layer, x, NULL);
        ck_assert_uint_ge(w.probe->bytes, N * K / 2);
        ASSERT_OK(qc_module_set_hook(block, &chain, &error));
        ck_assert(w.probe->bytes == 0 || qc_module_describe(layer).dequantized_cache_filled);
        ASSERT_SAME(forward(layer, x, NULL), y);
        ASSERT_OK(qc_module_prepare(layer, QC_BF16, &error));
        ASSERT_OK(qc_enable_w4a4_int8_weight_cache(w.model, NULL, &error));
        ck_assert_uint_eq(w.probe->bytes, 0);
    }
    world_free(&w);
}
END_TEST

START_TEST(a_hook_that_does_not_offload_refuses_the_whole_model) {
    world w = world_create(NULL);
    qc_call orbit = orbit_description(N, K, 4);
    qc_set_text(&orbit, "runtime_mode", "dequant_bf16");
    qc_module *first = add_layer(&w, "first", orbit);
    ASSERT_OK(qc_module_set_hook(add_layer(&w, "second", orbit), &(qc_hook){0}, &error));
    ASSERT_OK(qc_module_prepare(first, QC_F16, &error));
    size_t held = w.probe->bytes;
    ASSERT_REFUSED(qc_disable_dequantized_weight_cache(w.model, "gpu", NULL, &error),
                   QC_ERROR_STATE, "\"second\"");
    ASSERT_REFUSED(qc_disable_dequantized_weight_cache(w.model, "tpu", NULL, &error),
                   QC_ERROR_VALUE, "\"tpu\"");
    ck_assert_ptr_null(qc_module_hook(first));
    ck_assert_uint_eq(w.probe->bytes, held);
    world_free(&w);
}
END_TEST

START_TEST(a_native_mode_in_an_f32_model_is_refused_by_name) {
    world w = world_create(NULL);
    add_layer(&w, "attn.q", orbit_description(N, K, 4));
    qc_compute_report report;
    ASSERT_OK(qc_model_set_dtype(w.model, QC_F32, &error));
    ASSERT_REFUSED(qc_validate_native_w4_compute_dtype(w.model, &report, &error), QC_ERROR_DTYPE,
                   "\"attn.q\": the mode auto_fused");
    world_free(&w);
}
END_TEST

START_TEST(a_nan_in_x_is_refused_and_leaves_nothing_behind) {
    world w = world_create(NULL);
    qc_module *layer = add_layer(&w, "fc", orbit_description(N, K, 4));
    qc_tensor x = random_matrix(QC_F16, M, K);
    qc_tensor y;
    tensor_set_float(&x, K + 1, NAN);
    const char *modes[] = {"native_packed_matmul", "dequant_bf16"};
    for (size_t i = 0; i < LENGTH(modes); i++) {
        set_mode(&w, modes[i]);
        ASSERT_REFUSED(try_forward(layer, array_of(NULL, x), &y, NULL), QC_ERROR_VALUE, "NaN");
        ck_assert_uint_eq(w.probe->bytes, 0);
    }
    world_free(&w);
}
END_TEST

int main(void) {
    return RUN_TESTS(each_mode_runs_its_own_kernel, auto_fused_falls_back_on_the_reference,
                     the_debug_modes_leave_out_one_quantizer_and_then_both,
                     a_layer_without_activation_bits_quantizes_only_its_weights,
                     a_bad_codebook_is_refused_before_it_is_run_or_saved,
                     an_unknown_mode_changes_nothing,
                     the_int8_cache_holds_a_byte_a_weight_and_changes_no_bit,
                     the_dequantized_cache_is_filled_once_and_freed_by_offloading,
                     a_layer_without_a_dequantized_cache_keeps_none,
                     under_a_parent_that_offloads_no_mode_holds_device_memory,
                     a_hook_that_does_not_offload_refuses_the_whole_model,
                     a_native_mode_in_an_f32_model_is_refused_by_name,
                     a_nan_in_x_is_refused_and_leaves_nothing_behind);
}
