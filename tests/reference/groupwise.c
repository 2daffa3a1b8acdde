/* Round trips and properties of sym4, GPTQ and DASH-Q. */
#include "tests/support/tensors.h"

static const int gptq_widths[] = {2, 3, 4, 8};
static const char *const zero_rules[] = {"v1_wrap", "v1_add", "v1_word", "v2"};

static qc_call gptq_call(const char *op, int bits) {
    qc_call call = {.format = "gptq_v2", .op = op};
    qc_set_int(&call, "bits", bits);
    return call;
}

START_TEST(gptq_pack_restores_any_words_that_were_unpacked) {
    rng generator = rng_seeded(test_seed(), 0);
    for (int trial = 0; trial < 16; trial++) {
        int bits = gptq_widths[trial % 4];
        qc_call unpack = gptq_call("unpack", bits);
        qc_set_text(&unpack, "zero_rule", zero_rules[trial / 4]);
        qc_call pack = unpack;
        pack.op = "pack";
        qc_set_input(
            &unpack, "qweight",
            fill_integers(zero_matrix(QC_I32, 2 * bits, 64), &generator, INT32_MIN, INT32_MAX));
        qc_set_input(
            &unpack, "qzeros",
            fill_integers(zero_matrix(QC_I32, 40, 2 * bits), &generator, INT32_MIN, INT32_MAX));
        run_on_reference(&unpack);
        PASS_ON(&unpack, &pack, "q", "zeros");
        run_on_reference(&pack);
        ASSERT_SAME(qc_output(&pack, "qweight"), qc_input(&unpack, "qweight"));
        ASSERT_SAME(qc_output(&pack, "qzeros"), qc_input(&unpack, "qzeros"));
    }
}
END_TEST

START_TEST(dashq_unpack_restores_codes_of_every_width_and_count) {
    rng generator = rng_seeded(test_seed(), 1);
    for (int trial = 0; trial < 8 * 70; trial++) {
        int bits = trial % 8 + 1;
        qc_call pack = {.format = "dashq", .op = "pack"};
        qc_set_int(&pack, "nbits", bits);
        qc_call unpack = pack;
        unpack.op = "unpack";
        qc_set_int(&unpack, "numel", trial / 8);
        qc_set_input(&pack, "codes",
                     fill_integers(zero_vector(QC_U8, trial / 8), &generator, 0, (1 << bits) - 1));
        run_on_reference(&pack);
        PASS_ON(&pack, &unpack, "W_q_packed");
        run_on_reference(&unpack);
        ASSERT_SAME(qc_output(&unpack, "codes"), qc_input(&pack, "codes"));
    }
}
END_TEST

static void assert_restored(const qc_tensor *weight, const qc_call *dequantize, int64_t i,
                            double limit) {
    double gap = fabsf(tensor_float(weight, i) - tensor_float(qc_output(dequantize, "weight"), i));
    ck_assert_double_le(gap, limit);
}

START_TEST(sym4_restores_each_weight_within_half_a_step) {
    rng generator = rng_seeded(test_seed(), 2);
    qc_tensor weight = fill_gaussian(zero_matrix(QC_F32, 3, 256), &generator);
    qc_call quantize = {.format = "sym4", .op = "quantize"};
    qc_call dequantize = {.format = "sym4", .op = "dequantize"};
    qc_set_input(&quantize, "weight", weight);
    run_on_reference(&quantize);
    PASS_ON(&quantize, &dequantize, "q_weight", "scales");
    run_on_reference(&dequantize);
    for (int i = 0; i < 3 * 256; i++) {
        assert_restored(&weight, &dequantize, i,
                        0.5001 * tensor_float(qc_output(&quantize, "scales"), i / 128));
    }
}
END_TEST

START_TEST(gptq_restores_each_weight_within_half_a_step) {
    rng generator = rng_seeded(test_seed(), 3);
    qc_tensor weight = fill_gaussian(zero_matrix(QC_F32, 32, 160), &generator);
    for (int trial = 0; trial < 8; trial++) {
        qc_call quantize = gptq_call("quantize", gptq_widths[trial % 4]);
        qc_call pack = gptq_call("pack", gptq_widths[trial % 4]);
        qc_call dequantize = gptq_call("dequantize", gptq_widths[trial % 4]);
        qc_set_bool(&quantize, "sym", trial < 4);
        qc_set_input(&quantize, "weight", weight);
        run_on_reference(&quantize);
        PASS_ON(&quantize, &pack, "q", "zeros");
        run_on_reference(&pack);
        PASS_ON(&pack, &dequantize, "qweight", "qzeros");
        PASS_ON(&quantize, &dequantize, "scales");
        run_on_reference(&dequantize);
        for (int i = 0; i < 32 * 160; i++) {
            float scale =
                tensor_float(qc_output(&quantize, "scales"), i % 160 / 128 * 32 + i / 160);
            assert_restored(&weight, &dequantize, i, 0.5001 * scale);
        }
    }
}
END_TEST

START_TEST(dashq_restores_each_weight_within_half_a_step) {
    rng generator = rng_seeded(test_seed(), 4);
    qc_tensor weight = fill_gaussian(zero_matrix(QC_BF16, 4, 96), &generator);
    for (int bits = 1; bits <= 8; bits++) {
        qc_call quantize = {.format = "dashq", .op = "quantize"};
        qc_set_int(&quantize, "nbits", bits);
        qc_call dequantize = quantize;
        dequantize.op = "dequantize";
        qc_set_int(&dequantize, "out_features", 4);
        qc_set_int(&dequantize, "quant_in_features", 96);
        qc_set_input(&quantize, "weight", weight);
        run_on_reference(&quantize);
        PASS_ON(&quantize, &dequantize, "W_q_packed", "scale", "zero");
        run_on_reference(&dequantize);
        for (int i = 0; i < 4 * 96; i++) {
            assert_restored(&weight, &dequantize, i,
                            0.5001 * tensor_float(qc_output(&quantize, "scale"), i / 128));
        }
    }
}
END_TEST

enum {
    M = 8,
    N = 16,
    K = 64,
    GROUP = 16
};

/* Small integers throughout, so that sums of parts are exact. */
static qc_call integer_layer(rng *generator, bool act_order) {
    qc_call call = gptq_call("gemm", 4);
    qc_set_int(&call, "group_size", GROUP);
    qc_set_input(&call, "qweight",
                 fill_integers(zero_matrix(QC_I32, K / 8, N), generator, INT32_MIN, INT32_MAX));
    qc_set_input(
        &call, "qzeros",
        fill_integers(zero_matrix(QC_I32, K / GROUP, N / 8), generator, INT32_MIN, INT32_MAX));
    qc_set_input(&call, "scales",
                 fill_integers(zero_matrix(QC_F16, K / GROUP, N), generator, 1, 2));
    qc_set_input(&call, "bias", fill_integers(zero_vector(QC_F16, N), generator, -9, 9));
    qc_tensor g_idx = zero_vector(QC_I32, K);
    for (int k = 0; k < K; k++) {
        ((int32_t *)g_idx.data)[k] = (act_order ? (k * 27 + 5) % K : k) / GROUP;
    }
    qc_set_input(&call, "g_idx", g_idx);
    return call;
}

static qc_call product_of_part(const qc_call *layer, qc_tensor x, const char *axis, int rank) {
    qc_call shard = *layer;
    shard.op = "shard";
    qc_set_text(&shard, "axis", axis);
    qc_set_int(&shard, "parts", 2);
    qc_set_int(&shard, "rank", rank);
    run_on_reference(&shard);
    qc_call part = *layer;
    PASS_ON(&shard, &part, "qweight", "qzeros", "scales", "g_idx", "bias");
    qc_set_input(&part, "x", x);
    run_on_reference(&part);
    return part;
}

START_TEST(row_shards_add_up_and_column_shards_line_up) {
    rng generator = rng_seeded(test_seed(), 5);
    for (int act_order = 0; act_order < 2; act_order++) {
        qc_call layer = integer_layer(&generator, act_order);
        qc_tensor x = fill_integers(zero_matrix(QC_F16, M, K), &generator, -1, 1);
        qc_call whole = layer;
        qc_set_input(&whole, "x", x);
        run_on_reference(&whole);
        qc_call rows[2];
        qc_call columns[2];
        for (int rank = 0; rank < 2; rank++) {
            qc_tensor half = matrix_view((uint16_t *)x.data + rank * K / 2, QC_F16, M, K / 2);
            half.row_stride = K;
            rows[rank] = product_of_part(&layer, half, "row", rank);
            columns[rank] = product_of_part(&layer, x, "column", rank);
        }
        for (int i = 0; i < M * N; i++) {
            float y = tensor_float(qc_output(&whole, "y"), i);
            ck_assert(y == tensor_float(qc_output(&rows[0], "y"), i) +
                               tensor_float(qc_output(&rows[1], "y"), i));
            ck_assert(y == tensor_float(qc_output(&columns[i % N / 8], "y"), i / N * 8 + i % 8));
        }
    }
}
END_TEST

static qc_call exllama_call(rng *generator, bool act_order, int64_t m) {
    qc_call call = integer_layer(generator, act_order);
    call.op = "exllama";
    qc_set_input(&call, "x", fill_integers(zero_matrix(QC_F16, m, K), generator, 1, 3));
    qc_set_input(&call, "temp_dq", zero_matrix(QC_F16, K, N));
    qc_set_input(&call, "temp_state", zero_matrix(QC_F16, m, K));
    return call;
}

static bool was_written(const qc_call *call, const char *name) {
    const qc_tensor *scratch = qc_input(call, name);
    qc_tensor untouched = zero_matrix(QC_F16, scratch->shape[0], scratch->shape[1]);
    return !tensors_identical(scratch, &untouched);
}

START_TEST(exllama_uses_each_scratch_tensor_only_on_its_paths) {
    static const struct {
        int m, threshold;
        bool act_order, fused_remap, reconstructs, gathers;
    } paths[] = {{7, 8, false, false, false, false}, {8, 8, false, false, true, false},
                 {7, 8, true, false, false, true},   {7, 8, true, true, false, false},
                 {8, 8, true, true, true, true},     {9, 0, true, false, false, true},
                 {1, 1, false, false, true, false}};
    rng generator = rng_seeded(test_seed(), 6);
    for (size_t i = 0; i < LENGTH(paths); i++) {
        qc_call call = exllama_call(&generator, paths[i].act_order, paths[i].m);
        qc_set_int(&call, "matmul_recons_thd", paths[i].threshold);
        qc_set_bool(&call, "matmul_fused_remap", paths[i].fused_remap);
        run_on_reference(&call);
        ck_assert_int_eq(was_written(&call, "temp_dq"), paths[i].reconstructs);
        ck_assert_int_eq(was_written(&call, "temp_state"), paths[i].gathers);
    }
}
END_TEST

START_TEST(exllama_scratch_holds_the_operands_of_its_result) {
    rng generator = rng_seeded(test_seed(), 7);
    qc_call call = exllama_call(&generator, true, M);
    run_on_reference(&call);
    for (int i = 0; i < M * N; i++) {
        float sum = tensor_float(qc_input(&call, "bias"), i % N);
        for (int k = 0; k < K; k++) {
            sum += tensor_float(qc_input(&call, "temp_state"), i / N * K + k) *
                   tensor_float(qc_input(&call, "temp_dq"), k * N + i % N);
        }
        ck_assert(round_float(QC_F16, sum) == tensor_float(qc_output(&call, "y"), i));
    }
}
END_TEST

START_TEST(exllama_refuses_what_it_cannot_run) {
    rng generator = rng_seeded(test_seed(), 8);
    qc_call call = exllama_call(&generator, true, M);
    ASSERT_REFUSED(with_input(call, "temp_dq", zero_vector(QC_F16, K * N - 1)), QC_ERROR_STATE,
                   "temp_dq");
    ASSERT_REFUSED(with_input(call, "temp_dq", (qc_tensor){0}), QC_ERROR_STATE, "temp_dq");
    ASSERT_REFUSED(with_input(call, "temp_state", zero_vector(QC_F16, M * K - 1)), QC_ERROR_STATE,
                   "temp_state");
    ASSERT_REFUSED(with_input(call, "temp_state", zero_vector(QC_F32, M * K)), QC_ERROR_DTYPE,
                   "temp_state");
    ASSERT_REFUSED(with_input(call, "x", zero_matrix(QC_BF16, M, K)), QC_ERROR_DTYPE,
                   "x is bf16; expected f16");
    ASSERT_REFUSED(with_input(call, "g_idx", zero_vector(QC_I32, K)), QC_ERROR_VALUE,
                   "too many inputs in group 0");
    ASSERT_REFUSED(with_int(call, "group_size", 32), QC_ERROR_VALUE, "too many inputs");
    ASSERT_REFUSED(with_int(call, "group_size", 20), QC_ERROR_VALUE, "too many inputs in group 3");
    ASSERT_REFUSED(with_int(call, "bits", 8), QC_ERROR_VALUE, "bits is 8");
    ASSERT_REFUSED(with_int(call, "matmul_recons_thd", -1), QC_ERROR_VALUE, "matmul_recons_thd");
}
END_TEST

START_TEST(exllama_takes_a_strided_x_and_no_g_idx) {
    rng generator = rng_seeded(test_seed(), 10);
    qc_call plain = exllama_call(&generator, false, M);
    qc_tensor x = *qc_input(&plain, "x");
    x.shape[0] = M / 2;
    x.row_stride = 2 * K;
    qc_call call = with_input(with_input(plain, "x", x), "g_idx", (qc_tensor){0});
    run_on_reference(&plain);
    run_on_reference(&call);
    for (int i = 0; i < M / 2 * N; i++) {
        ck_assert(tensor_float(qc_output(&call, "y"), i) ==
                  tensor_float(qc_output(&plain, "y"), i / N * 2 * N + i % N));
    }
}
END_TEST

START_TEST(a_refused_shard_says_which_side_does_not_split) {
    rng generator = rng_seeded(test_seed(), 11);
    qc_call shard = with_int(with_int(integer_layer(&generator, false), "rank", 0), "parts", 4);
    shard.op = "shard";
    ASSERT_REFUSED(with_text(shard, "axis", "column"), QC_ERROR_SHAPE, "N = 16 does not split");
    qc_set_text(&shard, "axis", "row");
    ASSERT_REFUSED(with_int(shard, "parts", 3), QC_ERROR_SHAPE, "K = 64 does not split");
    qc_set_input(&shard, "g_idx", (qc_tensor){0});
    qc_set_input(&shard, "scales", zero_matrix(QC_F16, 2, N));
    qc_set_input(&shard, "qzeros", zero_matrix(QC_I32, 2, N / 8));
    ASSERT_REFUSED(with_int(shard, "group_size", 32), QC_ERROR_SHAPE, "would cut a group of 32");
}
END_TEST

START_TEST(a_refusal_says_what_would_fit) {
    qc_call pack = with_input(gptq_call("pack", 3), "q", zero_matrix(QC_U8, 32, 6));
    qc_set_input(&pack, "zeros", zero_matrix(QC_I32, 1, 32));
    ASSERT_REFUSED(pack, QC_ERROR_SHAPE, "a multiple of 32");
    ASSERT_REFUSED(with_int(pack, "bits", 4), QC_ERROR_SHAPE, "a multiple of 8");
    ASSERT_REFUSED(with_int(pack, "bits", 5), QC_ERROR_VALUE, "one of 2 3 4 8");
    qc_call unpack = with_int((qc_call){.format = "dashq", .op = "unpack"}, "numel", 0);
    ASSERT_REFUSED(with_input(unpack, "W_q_packed", zero_vector(QC_I32, 1)), QC_ERROR_SHAPE,
                   "expected [0]");
}
END_TEST

/* The range is 0 to 15, so the scale is 1 and the zero point 0. */
START_TEST(dashq_ties_round_to_even) {
    float weight[] = {0, 15, 0.5f, 1.5f, 2.5f, 3.5f, 12.5f, 13.5f};
    qc_call call = with_int((qc_call){.format = "dashq", .op = "quantize"}, "group_size", 8);
    qc_set_input(&call, "weight", matrix_view(weight, QC_F32, 1, 8));
    run_on_reference(&call);
    ck_assert_uint_eq(tensor_element_bits(qc_output(&call, "W_q_packed"), 0), 0xec4220f0);
}
END_TEST

START_TEST(a_refusal_names_the_place_of_the_bad_value) {
    qc_tensor weight = zero_matrix(QC_F16, 3, 128);
    tensor_set_float(&weight, 2 * 128 + 5, INFINITY);
    const char *const formats[] = {"sym4", "gptq", "dashq"};
    for (size_t i = 0; i < LENGTH(formats); i++) {
        qc_call call = {.format = formats[i], .op = "quantize"};
        ASSERT_REFUSED(with_input(call, "weight", weight), QC_ERROR_VALUE,
                       "weight[2, 5] is infinite");
        ASSERT_REFUSED(with_input(call, "weight", zero_matrix(QC_F16, 0, 128)), QC_ERROR_SHAPE,
                       "expected [1 or more, 1 or more]");
    }
}
END_TEST

START_TEST(a_zero_point_that_cannot_be_stored_is_named_with_its_place) {
    qc_tensor zeros = zero_matrix(QC_I32, 3, 8);
    ((int32_t *)zeros.data)[2 * 8 + 5] = 16;
    qc_call pack = with_input(gptq_call("pack", 4), "q", zero_matrix(QC_U8, 8, 24));
    ASSERT_REFUSED(with_input(pack, "zeros", zeros), QC_ERROR_VALUE, "zeros[2, 5] is 16");
}
END_TEST

/* An asymmetric grid for these weights would have its zero point at 0. */
START_TEST(gptq_quantizes_symmetrically_by_default) {
    float weight[] = {0, 1, 2, 3, 4, 5, 6, 7};
    qc_call call =
        with_input(gptq_call("quantize", 4), "weight", matrix_view(weight, QC_F32, 1, 8));
    run_on_reference(&call);
    ck_assert_double_eq(tensor_value(qc_output(&call, "zeros"), 0), 8);
}
END_TEST

START_TEST(a_planned_sym4_call_has_4_bits) {
    qc_call call = {.format = "sym4", .op = "quantize"};
    qc_set_input(&call, "weight", zero_matrix(QC_F32, 1, 128));
    qc_error error;
    ASSERT_OK(qc_plan(&call, &error));
    ck_assert_int_eq(call.bits, 4);
}
END_TEST

START_TEST(dashq_gemm_takes_a_strided_x) {
    uint32_t codes = 0x21; /* 1 and 2 */
    uint16_t one = 0x3c00;
    float rows[] = {1, 10, NAN, 100, 1000};
    qc_tensor x = matrix_view(rows, QC_F32, 2, 2);
    x.row_stride = 3;
    qc_call call = with_input((qc_call){.format = "dashq", .op = "gemm"}, "x", x);
    qc_set_int(&call, "nbits", 4);
    qc_set_int(&call, "group_size", 2);
    qc_set_int(&call, "out_features", 1);
    qc_set_int(&call, "quant_in_features", 2);
    qc_set_input(&call, "W_q_packed", vector_view(&codes, QC_I32, 1));
    qc_set_input(&call, "scale", matrix_view(&one, QC_F16, 1, 1));
    qc_set_input(&call, "zero", zero_matrix(QC_F16, 1, 1));
    run_on_reference(&call);
    ck_assert_float_eq(tensor_float(qc_output(&call, "y"), 0), 21);
    ck_assert_float_eq(tensor_float(qc_output(&call, "y"), 1), 2100);
}
END_TEST

START_TEST(sizes_that_overflow_are_refused) {
    qc_call call = {.format = "dashq", .op = "dequantize"};
    qc_set_input(&call, "W_q_packed", zero_vector(QC_I32, 0));
    qc_call unpack = call;
    unpack.op = "unpack";
    qc_set_input(&call, "scale", zero_matrix(QC_F16, 0, 1));
    qc_set_input(&call, "zero", zero_matrix(QC_F16, 0, 1));
    qc_set_int(&call, "out_features", INT64_C(1) << 32);
    ASSERT_REFUSED(with_int(call, "quant_in_features", INT64_C(1) << 32), QC_ERROR_SHAPE, "2^56");
    ASSERT_REFUSED(with_int(call, "quant_in_features", 0), QC_ERROR_SHAPE, "positive");
    ASSERT_REFUSED(with_int(with_int(call, "quant_in_features", 1), "out_features", 0),
                   QC_ERROR_SHAPE, "positive");
    ASSERT_REFUSED(with_int(unpack, "numel", -1), QC_ERROR_SHAPE, "numel is -1");
    qc_call quantize = with_input(gptq_call("quantize", 4), "weight", zero_matrix(QC_F32, 1, 8));
    ASSERT_REFUSED(with_int(quantize, "group_size", INT64_MAX), QC_ERROR_VALUE, "-1 for one group");
}
END_TEST

START_TEST(no_rows_give_an_empty_result) {
    rng generator = rng_seeded(test_seed(), 9);
    qc_call call = with_input(integer_layer(&generator, false), "x", zero_matrix(QC_F16, 0, K));
    run_on_reference(&call);
    ck_assert_str_eq(tensor_shape_text(qc_output(&call, "y")).text, "[0, 16]");
}
END_TEST

int main(void) {
    return RUN_TESTS(
        exllama_takes_a_strided_x_and_no_g_idx, a_refused_shard_says_which_side_does_not_split,
        a_refusal_says_what_would_fit, dashq_ties_round_to_even,
        gptq_pack_restores_any_words_that_were_unpacked,
        dashq_unpack_restores_codes_of_every_width_and_count,
        sym4_restores_each_weight_within_half_a_step, gptq_restores_each_weight_within_half_a_step,
        dashq_restores_each_weight_within_half_a_step, row_shards_add_up_and_column_shards_line_up,
        exllama_uses_each_scratch_tensor_only_on_its_paths,
        exllama_scratch_holds_the_operands_of_its_result, exllama_refuses_what_it_cannot_run,
        a_refusal_names_the_place_of_the_bad_value, sizes_that_overflow_are_refused,
        no_rows_give_an_empty_result, a_zero_point_that_cannot_be_stored_is_named_with_its_place,
        gptq_quantizes_symmetrically_by_default, a_planned_sym4_call_has_4_bits,
        dashq_gemm_takes_a_strided_x);
}
