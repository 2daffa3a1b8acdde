/* The exact operations against the reference, on sizes that leave tails and span several tasks. */
#include "tests/cpu/calls.h"

#include <float.h>

static const char *const zero_rules[] = {"v1_wrap", "v1_add", "v1_word", "v2"};
static const int gptq_widths[] = {2, 3, 4, 8};
static const int orbit_widths[] = {2, 3, 4, 6, 8};

static qc_call quantizer(const char *format, const char *op, qc_tensor weight, int64_t group_size) {
    qc_call call = {.format = format, .op = op};
    qc_set_input(&call, "weight", weight);
    qc_set_int(&call, "group_size", group_size);
    return call;
}

static void expect_same_quantizers(qc_tensor weight, int64_t group_size) {
    qc_call call = quantizer("sym4", "quantize", weight, group_size);
    qc_set_text(&call, "scale_rule", rng_bool(&generator) ? "divide" : "reciprocal");
    expect_same(call);
    call = quantizer("gptq", "quantize", weight, group_size + rng_below(&generator, 2));
    qc_set_int(&call, "bits", gptq_widths[rng_below(&generator, 4)]);
    for (int symmetric = 0; symmetric < 2; symmetric++) {
        qc_set_bool(&call, "sym", symmetric);
        expect_same(call);
    }
    call = quantizer("dashq", "quantize", weight, group_size);
    qc_set_int(&call, "nbits", rng_between(&generator, 1, 8));
    expect_same(call);
    expect_same(quantizer("orbit", "adaln_quantize", weight, group_size + 1));
}

BACKEND_TEST(group_quantizers_match) {
    static const int64_t shapes[][3] = {{1, 8, 1}, {5, 120, 20}, {3, 1200, 600}, {70, 512, 128}};
    for (size_t i = 0; i < LENGTH(shapes) * 3; i++) {
        const int64_t *shape = shapes[i / 3];
        expect_same_quantizers(gaussian(float_dtypes[i % 3], shape[0], shape[1]), shape[2]);
    }
}

/* With a largest value of 14 or 30, half of these lie midway between two codes. */
BACKEND_TEST(ties_zeros_and_one_sided_groups_quantize_alike) {
    static const int64_t ranges[][2] = {{-14, 14}, {0, 30}, {-30, 0}, {0, 0}};
    for (size_t i = 0; i < LENGTH(ranges) * 3; i++) {
        expect_same_quantizers(
            integers(float_dtypes[i % 3], 4, 256, ranges[i / 3][0], ranges[i / 3][1]), 128);
    }
}

static qc_call float_quantizer(const char *format, qc_tensor weight) {
    qc_call call = {.format = format, .op = "quantize"};
    qc_set_input(&call, "weight", weight);
    return call;
}

static void expect_same_flat_quantizers(qc_tensor weight) {
    static const int64_t lengths[] = {-1, 1, 5, 128, INT64_C(1) << 56};
    qc_call call = float_quantizer("fp8", weight);
    qc_set_int(&call, "block_n", lengths[rng_below(&generator, LENGTH(lengths))]);
    qc_set_int(&call, "block_k", lengths[rng_below(&generator, LENGTH(lengths))]);
    expect_same(call);
    call = float_quantizer("nf4", weight);
    qc_set_int(&call, "block_size", 32 << rng_below(&generator, 8));
    qc_set_text(&call, "quant_type", rng_bool(&generator) ? "nf4" : "fp4");
    expect_same(call);
}

static void expect_same_block_quantizers(qc_tensor weight) {
    static const char *const rules[] = {"floor", "up", "even"};
    for (int i = 0; i < 5; i++) {
        qc_call call = float_quantizer(i < 3 ? "mxfp4" : "mxfp8", weight);
        qc_set_text(&call, "scale_rule", rules[i % 3]);
        expect_same(call);
    }
    qc_call call = float_quantizer("nvfp4", weight);
    expect_same(call);
    qc_set_input(&call, "given_scale", integers(QC_F32, 1, -1, 1, 4));
    expect_same(call);
}

/* Small whole numbers make ties, and each row has a binade of its own, subnormal ones included. */
static qc_tensor weights_of_every_size(void) {
    qc_tensor weight = integers(QC_F32, 68, 64, -28, 28);
    for (int64_t i = 0; i < qc_tensor_count(&weight); i++) {
        tensor_set_float(&weight, i, ldexpf(-tensor_float(&weight, i), (int)(i / 64 * 4 - 154)));
    }
    return weight;
}

BACKEND_TEST(float_quantizers_match) {
    static const int64_t shapes[][2] = {{1, 1}, {7, 33}, {3, 96}, {9, 32}, {1, 64}, {131, 288}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        qc_tensor weight = gaussian(float_dtypes[i % 3], shapes[i][0], shapes[i][1]);
        expect_same_flat_quantizers(weight);
        if (shapes[i][1] % 32 == 0) {
            expect_same_block_quantizers(weight);
        }
    }
    const qc_tensor edges[] = {weights_of_every_size(), integers(QC_BF16, 2, 64, 0, 0),
                               integers(QC_F16, 8, 64, -448, 448)};
    for (size_t i = 0; i < LENGTH(edges); i++) {
        expect_same_flat_quantizers(edges[i]);
        expect_same_flat_quantizers(edges[i]);
        expect_same_block_quantizers(edges[i]);
    }
    qc_call call = float_quantizer("nvfp4", edges[1]);
    qc_set_input(&call, "given_scale", integers(QC_F32, 1, -1, 0, 0));
    expect_refusal(call, QC_ERROR_VALUE, "2^-117");
}

BACKEND_TEST(the_first_unusable_weight_is_named) {
    static const float faults[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < LENGTH(faults); i++) {
        qc_tensor weight = gaussian(float_dtypes[i % 3], 300, 256);
        tensor_set_float(&weight, 130 * 256 + 77, faults[i]);
        tensor_set_float(&weight, 299 * 256, faults[i]);
        static const char *const ops[][2] = {{"sym4", "quantize"},
                                             {"gptq", "quantize"},
                                             {"dashq", "quantize"},
                                             {"orbit", "adaln_quantize"}};
        for (size_t j = 0; j < LENGTH(ops); j++) {
            expect_refusal(quantizer(ops[j][0], ops[j][1], weight, 64), QC_ERROR_VALUE,
                           "weight[130, 77]");
        }
        static const char *const formats[] = {"fp8", "mxfp4", "nvfp4", "nf4"};
        expect_refusal(float_quantizer(formats[i], weight), QC_ERROR_VALUE, "weight[130, 77]");
        qc_call call = {.format = "orbit", .op = "norm"};
        qc_set_input(&call, "x", weight);
        expect_refusal(call, QC_ERROR_VALUE, "row 130 of x");
    }
}

BACKEND_TEST(scales_and_norms_out_of_range_are_refused) {
    qc_tensor weight = integers(QC_F32, 1, 32, 0, 0);
    tensor_set_float(&weight, 0, FLT_MIN);
    expect_refusal(quantizer("gptq", "quantize", weight, 32), QC_ERROR_VALUE, "normal");
    tensor_set_float(&weight, 1, FLT_MAX);
    tensor_set_float(&weight, 2, -FLT_MAX);
    expect_refusal(quantizer("gptq", "quantize", weight, 32), QC_ERROR_VALUE, "normal");
    expect_refusal(quantizer("dashq", "quantize", weight, 32), QC_ERROR_VALUE, "overflows f16");
    qc_call call = {.format = "orbit", .op = "norm"};
    qc_set_input(&call, "x", weight);
    expect_refusal(call, QC_ERROR_VALUE, "overflows f32");
}

static qc_call flat_packer(const char *format, const char *op, int bits) {
    qc_call call = {.format = format, .op = op};
    qc_set_int(&call, strcmp(format, "dashq") == 0 ? "nbits" : "bits", bits);
    return call;
}

static void expect_same_streams(int bits, int64_t count) {
    qc_tensor codes = integers(QC_U8, count, -1, 0, (1 << bits) - 1);
    qc_call call = flat_packer("dashq", "pack", bits);
    qc_set_input(&call, "codes", codes);
    expect_same(call);
    call = flat_packer("dashq", "unpack", bits);
    qc_set_int(&call, "numel", count);
    qc_set_input(&call, "W_q_packed", random_bits(QC_I32, ceil_div(count, 32 / bits), -1));
    expect_same(call);
    if (bits == 1 || bits == 5 || bits == 7) {
        return;
    }
    call = flat_packer("orbit", "pack", bits);
    qc_set_input(&call, "codes", codes);
    expect_same(call);
    call = flat_packer("orbit", "unpack", bits);
    qc_set_int(&call, "count", count);
    qc_set_input(&call, "packed", random_bits(QC_U8, ceil_div(count * bits, 8), -1));
    expect_same(call);
}

BACKEND_TEST(streams_of_every_width_and_length_match) {
    for (int bits = 1; bits <= 8; bits++) {
        for (int64_t count = 1; count < 200; count += 7) {
            expect_same_streams(bits, count);
        }
        expect_same_streams(bits, 33001);
    }
}

static qc_call gptq_packer(int bits, const char *rule, int64_t n, int64_t k) {
    int least = strcmp(rule, "v1_add") == 0;
    int top = (1 << bits) - 1;
    qc_call call = flat_packer("gptq", "pack", bits);
    qc_set_text(&call, "zero_rule", rule);
    qc_set_input(&call, "q", integers(QC_U8, n, k, 0, top));
    qc_set_input(&call, "zeros", integers(QC_I32, 3, n, least, least + top));
    return call;
}

BACKEND_TEST(gptq_layouts_match_under_every_rule) {
    for (int i = 0; i < 16; i++) {
        int bits = gptq_widths[i / 4];
        int64_t unit = bits == 3 ? 32 : 32 / bits;
        int64_t n = unit * rng_between(&generator, 1, 11);
        int64_t k = unit * rng_between(&generator, 1, 11);
        expect_same(gptq_packer(bits, zero_rules[i % 4], n, k));
        qc_call call = flat_packer("gptq", "unpack", bits);
        qc_set_text(&call, "zero_rule", zero_rules[i % 4]);
        qc_set_input(&call, "qweight", random_bits(QC_I32, k * bits / 32, n));
        qc_set_input(&call, "qzeros", random_bits(QC_I32, 3, n * bits / 32));
        expect_same(call);

        qc_call layer = gptq_layer(bits, n, k, 12, QC_F16, true);
        call = flat_packer("gptq", "make_sequential", bits);
        qc_set_int(&call, "group_size", 12);
        qc_set_input(&call, "qweight", *qc_input(&layer, "qweight"));
        qc_set_input(&call, "g_idx", *qc_input(&layer, "g_idx"));
        qc_set_input(&call, "x", gaussian(QC_F16, 3, k));
        expect_same(call);
    }
}

BACKEND_TEST(what_does_not_fit_its_field_is_refused) {
    qc_call call = gptq_packer(4, "v1_add", 40, 16);
    ((int32_t *)qc_input(&call, "zeros")->data)[40 + 35] = 0;
    expect_refusal(call, QC_ERROR_VALUE, "zeros[1, 35] is 0");
    call = gptq_packer(4, "v2", 40, 16);
    ((int32_t *)qc_input(&call, "zeros")->data)[0] = 16;
    expect_refusal(call, QC_ERROR_VALUE, "zeros[0, 0] is 16");
    for (int place = 3; place < 20; place += 16) {
        qc_tensor codes = integers(QC_U8, 20, -1, 0, 7);
        ((uint8_t *)codes.data)[place] = 8;
        call = flat_packer(place == 3 ? "dashq" : "orbit", "pack", 3);
        qc_set_input(&call, "codes", codes);
        expect_refusal(call, QC_ERROR_VALUE, place == 3 ? "code 3 is 8" : "code 19 is 8");
    }
}

/* Random bits as scales reach subnormals, overflow, infinities and NaN. */
static void expect_same_weights(qc_call layer, const char *name, qc_dtype dtype) {
    const qc_tensor *scales = qc_input(&layer, name);
    qc_set_input(&layer, name, random_bits(dtype, scales->shape[0], scales->shape[1]));
    layer.op = "dequantize";
    expect_same(layer);
}

BACKEND_TEST(groupwise_weights_match_for_any_scale) {
    expect_same_weights(sym4_layer(150, 264, 24, true), "scales", QC_F32);
    for (int i = 0; i < 24; i++) {
        qc_dtype dtype = float_dtypes[i % 3];
        qc_call call = gptq_layer(gptq_widths[i / 6], 96, 96, i % 5 ? 20 : -1, dtype, i % 2);
        qc_set_text(&call, "zero_rule", zero_rules[i % 4]);
        expect_same_weights(call, "scales", dtype);
        call = dashq_layer(i / 3 + 1, 36, i % 2 ? 57 : 120, i % 2 ? 4 : 80);
        qc_set_text(&call, "dtype", qc_dtype_name(dtype));
        qc_set_input(&call, "zero", gaussian(QC_F32, qc_input(&call, "zero")->shape[0], 1));
        expect_same_weights(call, "scale", float_dtypes[rng_below(&generator, 3)]);
    }
}

static qc_call shaped(const char *op, int64_t n, int64_t k) {
    qc_call call = {.format = "orbit", .op = op};
    qc_set_int(&call, "n", n);
    qc_set_int(&call, "k", k);
    return call;
}

BACKEND_TEST(orbit_layouts_match) {
    static const int64_t shapes[][2] = {{1, 2}, {15, 70}, {37, 34}, {150, 602}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        int64_t n = shapes[i][0];
        int64_t k = shapes[i][1];
        qc_call call = shaped("to_gemm_layout", n, k);
        qc_set_input(&call, "packed", random_bits(QC_U8, n * k / 2, -1));
        expect_same(call);
        call = (qc_call){.format = "orbit", .op = "expand_int8"};
        qc_set_input(&call, "w_native", random_bits(QC_U8, k / 2, n));
        qc_set_input(&call, "w_table", random_bits(QC_I8, 16, -1));
        expect_same(call);
        call = shaped("adaln_dequantize", n, k);
        qc_set_int(&call, "group_size", 23);
        qc_set_text(&call, "dtype", qc_dtype_name(float_dtypes[i % 3]));
        qc_set_input(&call, "packed", random_bits(QC_U8, ceil_div(n * round_up(k, 23), 2), -1));
        qc_set_input(&call, "scales", random_bits(QC_BF16, n, ceil_div(k, 23)));
        expect_same(call);
    }
}

static void expect_same_rotated(int64_t rows, int64_t k, int bits, qc_dtype dtype) {
    qc_call call = {.format = "orbit", .op = "rotate"};
    add_rotation(&call, k, 0);
    qc_set_input(&call, "x", gaussian(QC_F32, rows, k));
    qc_set_bool(&call, "inverse", rng_bool(&generator));
    expect_same(call);

    qc_tensor values = gaussian(dtype, rows, k);
    memset(values.data, 0, (size_t)k * qc_dtype_bytes(dtype));
    qc_tensor centroids = gaussian(QC_F32, 1 << bits, -1);
    call = flat_packer("orbit", "quantize_weight", bits);
    add_rotation(&call, k, bits);
    qc_set_input(&call, "weight", values);
    expect_same(call);
    call = flat_packer("orbit", "quantize_activation", bits);
    add_rotation(&call, k, bits);
    qc_set_input(&call, "x", values);
    qc_set_input(&call, "centroids", centroids);
    expect_same(call);

    call = shaped("dequantize", rows, k);
    add_rotation(&call, k, 0);
    qc_set_int(&call, "bits", bits);
    qc_set_text(&call, "dtype", qc_dtype_name(dtype));
    qc_set_text(&call, "basis", rng_bool(&generator) ? "original" : "rotated");
    qc_set_input(&call, "packed", random_bits(QC_U8, ceil_div(rows * k * bits, 8), -1));
    qc_set_input(&call, "row_norms", gaussian(QC_BF16, rows, -1));
    qc_set_input(&call, "centroids", centroids);
    expect_same(call);
}

BACKEND_TEST(rotated_rows_match_for_every_block) {
    static const int64_t lengths[] = {1, 35, 38, 44, 56, 48, 96, 576, 1024};
    for (size_t i = 0; i < LENGTH(lengths) * 2; i++) {
        expect_same_rotated(3, lengths[i / 2], orbit_widths[i % 5], float_dtypes[i % 3]);
    }
    expect_same_rotated(100, 345, 3, QC_BF16);
}

/* The root of 1 + 2^-23 + 2^-48 is midway between two f32; a term too small for f64 decides. */
BACKEND_TEST(a_norm_beside_a_tie_is_rounded_once) {
    const float row[] = {1, 0x1p-12f, 0x1p-12f, 0x1p-24f, 0x1p-60f};
    for (int length = 4; length <= 5; length++) {
        qc_error error;
        qc_call call = {.format = "orbit", .op = "norm"};
        qc_set_input(&call, "x", matrix_view((void *)row, QC_F32, 1, length));
        ASSERT_OK(run_on_backend(&call, &error));
        ck_assert(tensor_float(qc_output(&call, "norms"), 0) == (length == 4 ? 1 : 1 + 0x1p-23f));
        qc_free_outputs(&call);
    }
}

int main(void) {
    return RUN_TESTS(
        ON_EACH(group_quantizers_match), ON_EACH(ties_zeros_and_one_sided_groups_quantize_alike),
        ON_EACH(float_quantizers_match), ON_EACH(the_first_unusable_weight_is_named),
        ON_EACH(scales_and_norms_out_of_range_are_refused),
        ON_EACH(streams_of_every_width_and_length_match),
        ON_EACH(gptq_layouts_match_under_every_rule),
        ON_EACH(what_does_not_fit_its_field_is_refused),
        ON_EACH(groupwise_weights_match_for_any_scale), ON_EACH(orbit_layouts_match),
        ON_EACH(rotated_rows_match_for_every_block), ON_EACH(a_norm_beside_a_tie_is_rounded_once));
}
