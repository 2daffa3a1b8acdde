/* Round trips and properties of OrbitQuant, and the operations that have no golden vectors. */
#include "reference/beta.h"
#include "tests/support/tensors.h"

enum {
    M = 3,
    N = 5,
    K = 96
};

static qc_call orbit(const char *op) {
    return (qc_call){.format = "orbit", .op = op};
}

static qc_call ran(qc_call call) {
    run_on_reference(&call);
    return call;
}

/* A weight, quantized at 4 bits, with everything that its products need. */
typedef struct layer {
    qc_tensor weight, x, row_scale, bias;
    qc_call rotation, codebook, surrogate, quantized, layout;
} layer;

static layer make_layer(uint64_t stream) {
    rng generator = rng_seeded(test_seed(), stream);
    layer l = {.weight = fill_gaussian(zero_matrix(QC_F32, N, K), &generator),
               .x = fill_gaussian(zero_matrix(QC_BF16, M, K), &generator),
               .row_scale = zero_vector(QC_F32, N),
               .bias = fill_gaussian(zero_vector(QC_F32, N), &generator),
               .rotation = ran(with_int(orbit("rotation_from_seed"), "dim", K)),
               .codebook = ran(with_int(orbit("codebook"), "dim", K)),
               .quantized = orbit("quantize_weight")};
    l.surrogate =
        ran(with_input(orbit("int8_surrogate"), "centroids", *qc_output(&l.codebook, "centroids")));
    PASS_ON(&l.rotation, &l.quantized, "perm", "signs");
    PASS_ON(&l.codebook, &l.quantized, "boundaries");
    l.quantized = ran(with_input(l.quantized, "weight", l.weight));
    l.layout = with_int(with_int(orbit("to_gemm_layout"), "n", N), "k", K);
    l.layout = ran(with_input(l.layout, "packed", *qc_output(&l.quantized, "packed")));
    for (int n = 0; n < N; n++) {
        tensor_set_float(&l.row_scale, n, tensor_float(qc_output(&l.quantized, "row_norms"), n));
    }
    return l;
}

static qc_call dequantize_call(const layer *l) {
    qc_call call = with_int(with_int(orbit("dequantize"), "n", N), "k", K);
    PASS_ON(&l->quantized, &call, "packed", "row_norms");
    PASS_ON(&l->codebook, &call, "centroids");
    return call;
}

static qc_call int8_call(const layer *l, const char *op) {
    qc_call call = orbit(op);
    qc_set_input(&call, "w_native", *qc_output(&l->layout, "native"));
    qc_set_input(&call, "row_scale", l->row_scale);
    qc_set_input(&call, "bias", l->bias);
    qc_set_input(&call, "a_table", *qc_output(&l->surrogate, "codes"));
    qc_set_input(&call, "w_table", *qc_output(&l->surrogate, "codes"));
    qc_set_input(&call, "a_scale", *qc_output(&l->surrogate, "scale"));
    qc_set_input(&call, "w_scale", *qc_output(&l->surrogate, "scale"));
    return call;
}

static qc_call linear_call(const layer *l) {
    qc_call call = with_input(int8_call(l, "linear_int8"), "x", l->x);
    PASS_ON(&l->rotation, &call, "perm", "signs");
    PASS_ON(&l->codebook, &call, "boundaries");
    return call;
}

static double relative_distance(const qc_tensor *a, const qc_tensor *b) {
    double gap = 0;
    double size = 0;
    for (int64_t i = 0; i < qc_tensor_count(a); i++) {
        gap += pow(tensor_value(a, i) - tensor_value(b, i), 2);
        size += pow(tensor_value(b, i), 2);
    }
    return sqrt(gap / size);
}

START_TEST(unpack_restores_codes_of_every_width_and_count) {
    static const int widths[] = {2, 3, 4, 6, 8};
    rng generator = rng_seeded(test_seed(), 0);
    for (int trial = 0; trial < 5 * 30; trial++) {
        int bits = widths[trial % 5];
        qc_tensor codes =
            fill_integers(zero_vector(QC_U8, trial / 5), &generator, 0, (1 << bits) - 1);
        qc_call pack = ran(with_input(with_int(orbit("pack"), "bits", bits), "codes", codes));
        qc_call unpack = with_int(with_int(orbit("unpack"), "bits", bits), "count", trial / 5);
        unpack = ran(with_input(unpack, "packed", *qc_output(&pack, "packed")));
        ASSERT_SAME(qc_output(&unpack, "codes"), &codes);
    }
}
END_TEST

/* With blocks of 64 the scale is 1/8, so integers pass through exactly. */
START_TEST(unrotate_undoes_rotate) {
    rng generator = rng_seeded(test_seed(), 1);
    qc_call rotation = ran(with_int(orbit("rotation_from_seed"), "dim", 192));
    qc_tensor x = fill_integers(zero_matrix(QC_F32, 2, 192), &generator, 1, 100);
    qc_call there = orbit("rotate");
    PASS_ON(&rotation, &there, "perm", "signs");
    qc_call back = with_int(there, "inverse", true);
    there = ran(with_input(there, "x", x));
    back = ran(with_input(back, "x", *qc_output(&there, "y")));
    ck_assert_double_gt(relative_distance(qc_output(&there, "y"), &x), 1);
    ASSERT_SAME(qc_output(&back, "y"), &x);
}
END_TEST

/* Max (1960) gives a mean squared error of 0.009497 for 16 levels on a unit Gaussian. */
START_TEST(a_weight_comes_back_with_the_lloyd_max_error) {
    layer l = make_layer(2);
    qc_call call = with_text(dequantize_call(&l), "basis", "original");
    PASS_ON(&l.rotation, &call, "perm", "signs");
    run_on_reference(&call);
    ck_assert_double_eq_tol(relative_distance(qc_output(&call, "weight"), &l.weight),
                            sqrt(0.009497), 0.025);
}
END_TEST

/* In three dimensions a coordinate is uniform, so the best cells are equal. */
START_TEST(the_codebook_of_a_uniform_coordinate_is_uniform_at_8_bits) {
    qc_call call = ran(with_int(with_int(orbit("codebook"), "dim", 3), "bits", 8));
    for (int i = 0; i < 256; i++) {
        ck_assert(tensor_float(qc_output(&call, "centroids"), i) == (i - 127.5) / 128);
    }
}
END_TEST

/* From OrbitQuant 0.9.0. With libm's lgamma each entry comes out one ulp away. */
START_TEST(codebook_entries_beside_a_tie_round_as_orbitquants_do) {
    static const struct {
        int dim, bits;
        const char *table;
        int index;
        float value;
    } rows[] = {{25600, 3, "centroids", 5, 0x1.35a77ep-8f},
                {16384, 4, "centroids", 11, 0x1.e2751p-8f},
                {18944, 4, "boundaries", 12, 0x1.56210ep-7f}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        qc_call call = with_int(orbit("codebook"), "dim", rows[i].dim);
        call = ran(with_int(call, "bits", rows[i].bits));
        ck_assert_float_eq(tensor_float(qc_output(&call, rows[i].table), rows[i].index),
                           rows[i].value);
    }
}
END_TEST

/* From Python 3.11, on both sides of the change of formula at 5. */
START_TEST(log_gamma_has_the_bits_of_pythons) {
    static const double pairs[][2] = {
        {0.5, 0x1.250d048e7a1c0p-1},  {1, 0},
        {1.5, -0x1.eeb95b094c1a0p-4}, {2, 0},
        {4.5, 0x1.3a140a3a623ccp+1},  {5, 0x1.96ca77c922cf7p+1},
        {5.5, 0x1.fa99a5e94985ap+1},  {8191.5, 0x1.00514f6ab6515p+16}};
    for (size_t i = 0; i < LENGTH(pairs); i++) {
        ck_assert_double_eq(log_gamma(pairs[i][0]), pairs[i][1]);
    }
}
END_TEST

START_TEST(linear_int8_is_the_quantizer_followed_by_gemm_int8) {
    layer l = make_layer(3);
    qc_call tokens = with_input(orbit("quantize_activation"), "x", l.x);
    PASS_ON(&l.rotation, &tokens, "perm", "signs");
    PASS_ON(&l.codebook, &tokens, "centroids", "boundaries");
    run_on_reference(&tokens);
    qc_call pack = ran(with_input(orbit("pack"), "codes",
                                  vector_view(qc_output(&tokens, "codes")->data, QC_U8, M * K)));
    qc_call product = with_text(int8_call(&l, "gemm_int8"), "dtype", "bf16");
    qc_set_input(&product, "a_packed",
                 matrix_view(qc_output(&pack, "packed")->data, QC_U8, M, K / 2));
    product = ran(with_input(product, "token_norms", *qc_output(&tokens, "norms")));
    qc_call linear = ran(linear_call(&l));
    ASSERT_SAME(qc_output(&linear, "y"), qc_output(&product, "y"));
}
END_TEST

START_TEST(the_int8_cache_replaces_the_codes_and_keeps_the_result) {
    layer l = make_layer(4);
    qc_call plain = ran(linear_call(&l));
    qc_call expand = with_input(orbit("expand_int8"), "w_native", *qc_input(&plain, "w_native"));
    expand = ran(with_input(expand, "w_table", *qc_input(&plain, "w_table")));
    qc_call cached = with_input(linear_call(&l), "w_native", zero_matrix(QC_U8, K / 2, N));
    cached = ran(with_input(cached, "w_int8", *qc_output(&expand, "w_int8")));
    ASSERT_SAME(qc_output(&cached, "y"), qc_output(&plain, "y"));
}
END_TEST

START_TEST(gemm_packed_is_the_dense_product_of_the_rounded_weight_and_bias) {
    layer l = make_layer(5);
    qc_call weight = ran(with_text(dequantize_call(&l), "dtype", "bf16"));
    qc_tensor rounded_bias = zero_vector(QC_BF16, N);
    for (int n = 0; n < N; n++) {
        tensor_set_float(&l.bias, n, 100 * tensor_float(&l.bias, n));
        tensor_set_float(&rounded_bias, n, tensor_float(&l.bias, n));
    }
    qc_call dense = with_input((qc_call){.format = "dense", .op = "gemm"}, "x", l.x);
    PASS_ON(&weight, &dense, "weight");
    dense = ran(with_input(dense, "bias", rounded_bias));
    qc_call packed = with_input(with_input(orbit("gemm_packed"), "x", l.x), "bias", l.bias);
    PASS_ON(&l.quantized, &packed, "packed", "row_norms");
    PASS_ON(&l.codebook, &packed, "centroids");
    run_on_reference(&packed);
    ASSERT_SAME(qc_output(&packed, "y"), qc_output(&dense, "y"));
}
END_TEST

START_TEST(the_dense_product_rounds_once_after_the_bias) {
    uint16_t ones[] = {0x3c00, 0x3c00};
    uint16_t weight[] = {0x6800, 0x3c00}; /* 2048 and 1, whose sum is a tie in f16 */
    float bias = 0x1p-30f;
    qc_call call = with_input((qc_call){.format = "dense", .op = "gemm"}, "x",
                              matrix_view(ones, QC_F16, 1, 2));
    qc_set_input(&call, "weight", matrix_view(weight, QC_F16, 1, 2));
    call = ran(with_input(call, "bias", vector_view(&bias, QC_F32, 1)));
    ck_assert(tensor_float(qc_output(&call, "y"), 0) == 2050);
    ASSERT_REFUSED(with_input(call, "x", zero_matrix(QC_F32, 1, 2)), QC_ERROR_DTYPE,
                   "expected f16");
}
END_TEST

START_TEST(the_default_seed_is_0) {
    qc_call call = with_int(orbit("rotation_from_seed"), "dim", K);
    qc_call seeded = ran(with_int(call, "seed", 0));
    run_on_reference(&call);
    ASSERT_SAME(qc_output(&call, "perm"), qc_output(&seeded, "perm"));
}
END_TEST

START_TEST(the_longest_rotation_can_be_planned) {
    qc_call call = with_int(orbit("rotation_from_seed"), "dim", INT32_MAX);
    qc_error error;
    ASSERT_OK(qc_plan(&call, &error));
    ck_assert_int_eq(qc_output(&call, "perm")->shape[0], INT32_MAX);
}
END_TEST

START_TEST(linear_int8_leaves_the_row_after_its_last_alone) {
    layer l = make_layer(8);
    qc_call call = with_input(linear_call(&l), "x", matrix_view(l.x.data, QC_BF16, M - 1, K));
    qc_tensor y = zero_matrix(QC_BF16, M, N);
    qc_error error;
    ASSERT_OK(qc_plan(&call, &error));
    qc_set_output_data(&call, "y", y.data);
    ASSERT_OK(qc_kernel_find(qc_reference(), &call)->run(&call, &error));
    for (int i = 0; i < M * N; i++) {
        ck_assert_int_eq(tensor_float(&y, i) == 0, i >= (M - 1) * N);
    }
}
END_TEST

START_TEST(bad_parameters_are_refused_by_name) {
    layer l = make_layer(6);
    qc_call original = with_text(dequantize_call(&l), "basis", "original");
    ASSERT_REFUSED(original, QC_ERROR_VALUE, "needs perm and signs");
    ASSERT_REFUSED(with_input(original, "perm", zero_vector(QC_I32, K)), QC_ERROR_VALUE,
                   "needs perm and signs");
    PASS_ON(&l.rotation, &original, "signs");
    ASSERT_REFUSED(with_input(original, "perm", zero_vector(QC_I32, K)), QC_ERROR_VALUE,
                   "perm[1] is 0");
    qc_tensor one_too_far = zero_vector(QC_I32, K);
    *(int32_t *)one_too_far.data = K;
    ASSERT_REFUSED(with_input(original, "perm", one_too_far), QC_ERROR_VALUE, "perm[0] is 96");
    ASSERT_REFUSED(with_text(original, "basis", "other"), QC_ERROR_VALUE, "rotated original");
    ASSERT_REFUSED(with_text(dequantize_call(&l), "dtype", "i8"), QC_ERROR_DTYPE, "'i8'");
    ASSERT_REFUSED(with_int(l.quantized, "eps", 0), QC_ERROR_VALUE, "eps is 0");
    qc_set_real(&l.quantized, "eps", 1e39);
    ASSERT_REFUSED(l.quantized, QC_ERROR_VALUE, "eps is 1e+39");
    qc_call unpack = with_input(orbit("unpack"), "packed", zero_vector(QC_U8, 0));
    ASSERT_REFUSED(with_int(unpack, "count", -1), QC_ERROR_SHAPE, "count is -1");
    ASSERT_REFUSED(with_int(unpack, "count", INT64_C(1) << 62), QC_ERROR_SHAPE, "2^56");
    ASSERT_REFUSED(with_int(l.codebook, "dim", INT64_C(1) << 31), QC_ERROR_SHAPE, "2^31");
    ASSERT_REFUSED(with_int(l.rotation, "dim", INT64_C(1) << 31), QC_ERROR_SHAPE, "2^31");
    tensor_set_float(qc_input(&l.surrogate, "centroids"), 3, NAN);
    ASSERT_REFUSED(l.surrogate, QC_ERROR_VALUE, "NaN");
}
END_TEST

START_TEST(the_longest_int8_sum_is_exact_and_a_longer_one_is_refused) {
    enum {
        LONGEST = 133144
    };
    layer l = make_layer(7);
    int8_t table[16] = {127};
    qc_call call = with_input(int8_call(&l, "gemm_int8"), "token_norms", zero_vector(QC_F32, 1));
    qc_set_input(&call, "a_table", vector_view(table, QC_I8, 16));
    qc_set_input(&call, "w_table", vector_view(table, QC_I8, 16));
    qc_set_input(&call, "a_packed", zero_matrix(QC_U8, 1, LONGEST / 2));
    call = ran(with_input(call, "w_native", zero_matrix(QC_U8, LONGEST / 2, N)));
    ck_assert(tensor_value(qc_output(&call, "acc"), 0) == 127.0 * 127 * LONGEST);
    qc_set_input(&call, "a_packed", zero_matrix(QC_U8, 1, LONGEST / 2 + 1));
    ASSERT_REFUSED(with_input(call, "w_native", zero_matrix(QC_U8, LONGEST / 2 + 1, N)),
                   QC_ERROR_SHAPE, "133144");
}
END_TEST

int main(void) {
    return RUN_TESTS(
        the_default_seed_is_0, the_longest_rotation_can_be_planned,
        linear_int8_leaves_the_row_after_its_last_alone,
        unpack_restores_codes_of_every_width_and_count, unrotate_undoes_rotate,
        a_weight_comes_back_with_the_lloyd_max_error,
        the_codebook_of_a_uniform_coordinate_is_uniform_at_8_bits,
        codebook_entries_beside_a_tie_round_as_orbitquants_do, log_gamma_has_the_bits_of_pythons,
        linear_int8_is_the_quantizer_followed_by_gemm_int8,
        the_int8_cache_replaces_the_codes_and_keeps_the_result,
        gemm_packed_is_the_dense_product_of_the_rounded_weight_and_bias,
        the_dense_product_rounds_once_after_the_bias, bad_parameters_are_refused_by_name,
        the_longest_int8_sum_is_exact_and_a_longer_one_is_refused);
}
