/* The products against the reference. The data make every sum exact in f32, so any order agrees. */
#include "tests/cpu/calls.h"

static void expect_same_product(qc_call layer, qc_dtype dtype, int64_t m, int64_t n, int64_t k) {
    qc_tensor x = integers(dtype, m, k, -3, 3);
    qc_set_input(&layer, "x", rng_bool(&generator) ? strided(x) : x);
    if (rng_bool(&generator)) {
        qc_dtype bias_dtype =
            strcmp(layer.format, "sym4") == 0 ? QC_F32 : float_dtypes[rng_below(&generator, 3)];
        qc_set_input(&layer, "bias", integers(bias_dtype, n, -1, -999, 999));
    }
    expect_same(layer);
}

BACKEND_TEST(every_tile_of_rows_is_right) {
    for (int64_t m = 1; m <= 17; m++) {
        qc_dtype dtype = float_dtypes[m % 3];
        expect_same_product(sym4_layer(131, 152, 19, false), dtype, m, 131, 152);
        expect_same_product(gptq_layer(8, 132, 136, -1, dtype, false), dtype, m, 132, 136);
    }
}

BACKEND_TEST(tall_products_span_blocks) {
    static const int64_t heights[] = {32, 33, 101, 265, 1030};
    for (size_t i = 0; i < LENGTH(heights); i++) {
        int64_t n = heights[i] < 200 ? 72 : 8;
        expect_same_product(gptq_layer(i % 2 ? 4 : 8, n, 136, 48, QC_F16, i % 3), QC_F32,
                            heights[i], n, 136);
    }
}

BACKEND_TEST(wide_products_span_blocks) {
    expect_same_product(sym4_layer(4200, 16, 8, false), QC_F32, 2, 4200, 16);
    expect_same_product(sym4_layer(4200, 8, 8, false), QC_BF16, 70, 4200, 8);
}

BACKEND_TEST(gptq_takes_every_width_rule_and_order) {
    static const char *const rules[] = {"v1_wrap", "v1_add", "v1_word", "v2"};
    static const int widths[] = {2, 3, 4, 8};
    static const int64_t group_sizes[] = {1, 32, 100, -1, 1000};
    for (int i = 0; i < 20; i++) {
        qc_call layer =
            gptq_layer(widths[i % 4], 32, 288, group_sizes[i % 5], float_dtypes[i % 3], i / 4 % 2);
        qc_set_text(&layer, "zero_rule", rules[i / 5]);
        expect_same_product(layer, float_dtypes[i / 2 % 3], 2, 32, 288);
    }
}

BACKEND_TEST(a_row_shard_may_have_uneven_and_empty_groups) {
    for (int64_t m = 1; m < 100; m += 70) {
        qc_call layer = gptq_layer(4, 16, 200, 5, QC_F16, false);
        qc_set_int(&layer, "group_size", 128);
        qc_set_input(&layer, "g_idx", integers(QC_I32, 200, -1, 3, 35));
        expect_same_product(layer, QC_F16, m, 16, 200);
    }
}

BACKEND_TEST(dashq_groups_and_words_may_cross_rows) {
    static const int64_t shapes[][3] = {
        {20, 192, 128}, {35, 33, 7}, {18, 25, 90}, {18, 20, 72}, {5, 96, 32}};
    for (int i = 0; i < 40; i++) {
        const int64_t *shape = shapes[i % 5];
        expect_same_product(dashq_layer(i / 5 + 1, shape[0], shape[1], shape[2]),
                            float_dtypes[rng_below(&generator, 3)], i % 4 ? 3 : 50, shape[0],
                            shape[1]);
    }
}

BACKEND_TEST(activations_keep_all_their_bits) {
    enum {
        N = 40,
        K = 256
    };
    for (int64_t m = 1; m < 100; m += 59) {
        qc_error error;
        qc_call call = sym4_layer(N, K, K, true);
        qc_tensor x = gaussian(QC_F32, m, K);
        qc_set_input(&call, "x", x);
        qc_call truth = call;
        ASSERT_OK(qc_run(qc_reference(), &truth, NULL, &error));
        ASSERT_OK(run_on_backend(&call, &error));
        double squared_error = 0;
        double squared_size = 0;
        for (int64_t i = 0; i < m * N; i++) {
            double expected = tensor_value(qc_output(&truth, "y"), i);
            squared_error += pow(tensor_value(qc_output(&call, "y"), i) - expected, 2);
            squared_size += expected * expected;
        }
        /* K roundings of 2^-24, on sums that a zero point makes up to 4 times larger. */
        ck_assert_double_lt(sqrt(squared_error / squared_size), 4 * sqrt(K) * 0x1p-24);
        qc_free_outputs(&call);
        qc_free_outputs(&truth);
    }
}

/* Each output is one weight. x86 decodes a weight with one multiply-add only where that is exact,
 * which it is not for a long scale beside any zero point, or for the least scales. */
BACKEND_TEST(many_rows_meet_weights_with_all_their_bits) {
    enum {
        N = 72,
        K = 32
    };
    static const float least_scales[] = {1, 0x1p-126f};
    qc_tensor identity = integers(QC_F32, K, K, 0, 0);
    for (int64_t i = 0; i < K; i++) {
        tensor_set_float(&identity, i * K + i, 1);
    }
    for (size_t i = 0; i < 2 * LENGTH(least_scales); i++) {
        qc_call call = i % 2 ? sym4_layer(N, K, 16, false) : gptq_layer(4, N, K, 16, QC_F32, false);
        const qc_tensor *scales = qc_input(&call, "scales");
        for (int64_t j = 0; j < qc_tensor_count(scales); j++) {
            float significand = (float)rng_between(&generator, 1 << 23, (1 << 24) - 1) * 0x1p-23f;
            tensor_set_float(scales, j, significand * least_scales[i / 2]);
        }
        qc_set_input(&call, "x", identity);
        expect_same(call);
    }
}

BACKEND_TEST(huge_and_infinite_values_give_what_the_reference_gives) {
    static const float values[] = {INFINITY, NAN, 0x1p123f};
    for (size_t i = 0; i < LENGTH(values); i++) {
        qc_call call = sym4_layer(70, 32, 16, false);
        qc_tensor x = integers(QC_F32, 3, 32, 0, 0);
        tensor_set_float(&x, 32 + 5, values[i]);
        tensor_set_float(&x, 7, 1);
        qc_set_input(&call, "x", x);
        expect_same(call);
    }
    qc_call call = sym4_layer(70, 8, 8, false);
    for (int64_t n = 0; n < 70; n += 2) {
        tensor_set_float(qc_input(&call, "scales"), n, INFINITY);
    }
    qc_set_input(&call, "x", integers(QC_F32, 2, 8, 1, 3));
    expect_same(call);
}

static qc_call exllama_call(int64_t m, bool act_order, bool fused_remap) {
    qc_call call = gptq_layer(4, 72, 160, 32, QC_F16, act_order);
    call.op = "exllama";
    qc_set_bool(&call, "matmul_fused_remap", fused_remap);
    qc_set_input(&call, "x", integers(QC_F16, m, 160, -3, 3));
    qc_set_input(&call, "bias", integers(QC_F16, 72, -1, -9, 9));
    qc_set_input(&call, "temp_dq", integers(QC_F16, 160 * 72, -1, 77, 77));
    return call;
}

/* Runs the kernel on the caller's own tensors, and returns the one named. */
static qc_tensor scratch_after(const qc_backend *runner, qc_call call, const char *name) {
    qc_error error;
    qc_prepared *prepared;
    size_t bytes;
    qc_tensor scratch = integers(QC_F16, qc_tensor_count(qc_input(&call, name)), -1, 77, 77);
    qc_set_input(&call, name, scratch);
    ASSERT_OK(qc_prepare(runner, NULL, &call, &prepared, &error));
    ASSERT_OK(qc_prepared_plan(prepared, &call, &bytes, NULL, &error));
    ASSERT_OK(qc_host_device()->allocate(qc_host_device(), bytes, &call.workspace, &error));
    qc_set_output_data(&call, "y", new_tensor(QC_F16, call.m, call.n).data);
    ASSERT_OK(qc_prepared_run(prepared, &call, &error));
    qc_host_device()->release(qc_host_device(), call.workspace);
    qc_prepared_free(prepared);
    return scratch;
}

BACKEND_TEST(exllama_fills_the_scratch_as_the_reference_does) {
    for (int i = 0; i < 8; i++) {
        int64_t m = i & 1 ? 8 : 7;
        qc_call call = exllama_call(m, i & 2, i & 4);
        qc_set_input(&call, "temp_state", new_tensor(QC_F16, m * 160, -1));
        expect_same(call);
        for (int j = 0; j < 2; j++) {
            const char *name = j ? "temp_dq" : "temp_state";
            qc_tensor expected = scratch_after(qc_reference(), call, name);
            ck_assert_mem_eq(scratch_after(backend, call, name).data, expected.data,
                             qc_tensor_bytes(&expected));
        }
    }
}

BACKEND_TEST(exllama_needs_temp_state_only_to_gather) {
    expect_same(exllama_call(9, false, false));
    expect_same(exllama_call(2, true, true));
    expect_refusal(exllama_call(2, true, false), QC_ERROR_STATE, "temp_state");
    qc_call call = exllama_call(9, true, true);
    qc_set_input(&call, "temp_state", new_tensor(QC_F16, 9 * 160 - 1, -1));
    expect_refusal(call, QC_ERROR_STATE, "has 1439");
}

BACKEND_TEST(int8_products_match_bit_for_bit) {
    static const int64_t shapes[][3] = {{1, 1, 2}, {2, 33, 1090}, {270, 9, 70}, {3, 4200, 6}};
    for (size_t i = 0; i < LENGTH(shapes) + 13; i++) {
        const int64_t *shape = i < LENGTH(shapes) ? shapes[i] : (int64_t[]){(int64_t)i - 3, 35, 96};
        for (int j = 0; j < 2; j++) {
            qc_call call = int8_call(j ? "linear_int8" : "gemm_int8", shape[0], shape[1], shape[2],
                                     float_dtypes[i % 3]);
            if (rng_bool(&generator)) {
                qc_set_input(&call, "bias", gaussian(float_dtypes[i % 3], shape[1], -1));
            }
            expect_same(call);
        }
    }
    qc_call call = int8_call("linear_int8", 3, 4, 8, QC_F16);
    tensor_set_float(qc_input(&call, "x"), 9, NAN);
    expect_refusal(call, QC_ERROR_VALUE, "row 1 of x");
}

BACKEND_TEST(int8_sums_reach_the_limit_of_i32) {
    for (int value = -127; value <= 127; value += 254) {
        qc_call call = int8_call("gemm_int8", 1, 2, 133144, QC_F32);
        qc_set_input(&call, "a_table", integers(QC_I8, 16, -1, value, value));
        qc_set_input(&call, "w_table", integers(QC_I8, 16, -1, 127, 127));
        expect_same(call);
    }
}

BACKEND_TEST(centroid_and_dense_products_are_right) {
    static const int widths[] = {2, 3, 4, 6, 8};
    for (int i = 0; i < 6; i++) {
        qc_dtype dtype = float_dtypes[i % 3];
        int64_t m = i % 2 ? 1 : 9;
        int bits = widths[i % 5];
        qc_call call = {.format = "orbit", .op = "gemm_packed"};
        qc_set_int(&call, "bits", bits);
        qc_set_input(&call, "packed", random_bits(QC_U8, ceil_div(45 * 67 * bits, 8), -1));
        qc_set_input(&call, "row_norms", integers(QC_BF16, 45, -1, 1, 31));
        qc_set_input(&call, "centroids", integers(QC_F32, 1 << bits, -1, -127, 127));
        expect_same_product(call, dtype, m, 45, 67);

        call = (qc_call){.format = "dense", .op = "gemm"};
        qc_set_input(&call, "weight", integers(dtype, 450, 167, -9, 9));
        expect_same_product(call, dtype, m, 450, 167);

        call = (qc_call){.format = "orbit", .op = "gemm_lut"};
        qc_set_text(&call, "dtype", qc_dtype_name(dtype));
        qc_set_input(&call, "a_packed", random_bits(QC_U8, m, 35));
        qc_set_input(&call, "token_norms", integers(QC_F32, m, -1, 1, 5));
        qc_set_input(&call, "w_native", random_bits(QC_U8, 35, 45));
        qc_set_input(&call, "row_scale", integers(QC_F32, 45, -1, 1, 5));
        qc_set_input(&call, "bias", integers(dtype, 45, -1, -9, 9));
        qc_set_input(&call, "a_centroids", integers(QC_F32, 16, -1, -9, 9));
        qc_set_input(&call, "w_centroids", integers(QC_F32, 16, -1, -9, 9));
        expect_same(call);
    }
}

int main(void) {
    return RUN_TESTS(
        ON_EACH(every_tile_of_rows_is_right), ON_EACH(tall_products_span_blocks),
        ON_EACH(wide_products_span_blocks), ON_EACH(gptq_takes_every_width_rule_and_order),
        ON_EACH(a_row_shard_may_have_uneven_and_empty_groups),
        ON_EACH(dashq_groups_and_words_may_cross_rows), ON_EACH(activations_keep_all_their_bits),
        ON_EACH(many_rows_meet_weights_with_all_their_bits),
        ON_EACH(huge_and_infinite_values_give_what_the_reference_gives),
        ON_EACH(exllama_fills_the_scratch_as_the_reference_does),
        ON_EACH(exllama_needs_temp_state_only_to_gather), ON_EACH(int8_products_match_bit_for_bit),
        ON_EACH(int8_sums_reach_the_limit_of_i32), ON_EACH(centroid_and_dense_products_are_right));
}
