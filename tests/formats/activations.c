/* Holds the description of quantized activations to the reference, which reads the words itself. */
#include "formats/activations.h"
#include "tests/support/tensors.h"

enum {
    ROWS = 3,
    K = 256
};

static const char *const WORDS[] = {
    "int8/32", "int8/row", "int8/tensor", "uint8/100", "uint8/row", "uint8/tensor", "e4m3/128",
    "e4m3/7",  "mxfp8",    "mxfp4",       "nvfp4",     "q8_0",      "q8_1",         "q8_k"};

static qc_status plan_quantizer(const char *word, qc_tensor x, qc_call *call) {
    *call = (qc_call){.format = "dense", .op = "quantize_activations"};
    qc_set_text(call, "activations", word);
    qc_set_input(call, "x", x);
    return qc_plan(call, NULL);
}

START_TEST(both_refuse_the_same_words) {
    static const char *const wrong[] = {"",          "int8",
                                        "int8/",     "int8/1",
                                        "int8/032",  "int8/+32",
                                        "int8/32 ",  "int8/65537",
                                        "INT8/32",   "int4/32",
                                        "e5m2/row",  "q8_0/32",
                                        "int8/rows", "int8/99999999999999999999"};
    for (size_t i = 0; i < LENGTH(wrong); i++) {
        activation_scheme scheme;
        qc_call call;
        ck_assert_int_eq(activation_scheme_parse(wrong[i], &scheme, NULL), QC_ERROR_VALUE);
        ck_assert_int_eq(plan_quantizer(wrong[i], zero_matrix(QC_F32, 1, K), &call),
                         QC_ERROR_VALUE);
    }
}
END_TEST

/* Its weights are the identity, so y is x as the reference reads it. */
static qc_call product_with_identity(const char *word) {
    qc_tensor codes = zero_matrix(QC_E4M3, K, K);
    qc_tensor scales = zero_matrix(QC_F32, 1, 1);
    tensor_set_float(&scales, 0, 1);
    for (int64_t k = 0; k < K; k++) {
        ((uint8_t *)codes.data)[k * K + k] = f32_to_e4m3(1);
    }
    qc_call call = {.format = "fp8", .op = "gemm_quantized"};
    qc_set_int(&call, "block_n", -1);
    qc_set_int(&call, "block_k", -1);
    qc_set_text(&call, "activations", word);
    qc_set_input(&call, "codes", codes);
    qc_set_input(&call, "scales", scales);
    return call;
}

START_TEST(both_give_x_the_same_tensors_and_values) {
    rng generator = rng_seeded(test_seed(), 0);
    for (size_t i = 0; i < LENGTH(WORDS); i++) {
        qc_call quantizer;
        ck_assert_int_eq(plan_quantizer(WORDS[i],
                                        fill_gaussian(zero_matrix(QC_F32, ROWS, K), &generator),
                                        &quantizer),
                         QC_OK);
        run_on_reference(&quantizer);
        qc_call product = product_with_identity(WORDS[i]);
        qc_set_input(&product, "x", *qc_output(&quantizer, "x_codes"));
        PASS_ON(&quantizer, &product, "x_scales", "x_zeros", "x_tensor_scale");
        run_on_reference(&product);

        quantized_x x;
        activation_scheme scheme;
        ck_assert_int_eq(quantized_x_of(&product, &x, NULL), QC_OK);
        ck_assert_int_eq(activation_scheme_parse(WORDS[i], &scheme, NULL), QC_OK);
        ck_assert_double_eq(scheme.divisor, qc_parameter(&quantizer, "divisor")->real);
        quantized_x described = quantized_x_lay_out(&scheme, ROWS, K);
        const qc_tensor *pairs[][2] = {{&x.codes, &described.codes},
                                       {&x.scales, &described.scales},
                                       {&x.zeros, &described.zeros},
                                       {&x.tensor_scale, &described.tensor_scale}};
        for (size_t j = 0; j < LENGTH(pairs); j++) {
            ck_assert_int_eq(pairs[j][0]->dtype, pairs[j][1]->dtype);
            ck_assert(tensor_same_shape(pairs[j][0], pairs[j][1]));
        }
        for (int64_t m = 0; m < ROWS; m++) {
            float row[K];
            quantized_x_read_row(&x, m, row);
            for (int64_t k = 0; k < K; k++) {
                ck_assert_float_eq(row[k], tensor_float(qc_output(&product, "y"), m * K + k));
            }
        }
    }
}
END_TEST

/* Under a scale of 1, the reference's code of a value is the nearest one. */
START_TEST(both_round_every_short_value_to_the_same_code) {
    static const char *const words[] = {"int8/tensor", "uint8/tensor", "e4m3/tensor"};
    enum {
        FINITE_F16 = 0x7c00
    };
    qc_tensor x = zero_matrix(QC_F32, 2, FINITE_F16);
    qc_tensor one = zero_matrix(QC_F32, 1, 1);
    tensor_set_float(&one, 0, 1);
    for (int64_t bits = 0; bits < FINITE_F16; bits++) {
        tensor_set_float(&x, bits, f16_to_f32((uint16_t)bits));
        tensor_set_float(&x, FINITE_F16 + bits, -f16_to_f32((uint16_t)bits));
    }
    for (size_t i = 0; i < 2 * LENGTH(words); i++) {
        activation_scheme scheme;
        qc_call call;
        tie_rule ties = i % 2 ? TIES_AWAY : TIES_EVEN;
        ck_assert_int_eq(activation_scheme_parse(words[i / 2], &scheme, NULL), QC_OK);
        ck_assert_int_eq(plan_quantizer(words[i / 2], x, &call), QC_OK);
        qc_set_text(&call, "ties", ties == TIES_AWAY ? "away" : "even");
        qc_set_input(&call, "x_scales", one);
        if (activation_has_zeros(&scheme)) {
            qc_set_input(&call, "x_zeros", zero_matrix(QC_U8, 1, 1));
        }
        run_on_reference(&call);
        const uint8_t *codes = qc_output(&call, "x_codes")->data;
        int64_t differences = 0;
        for (int64_t j = 0; j < qc_tensor_count(&x); j++) {
            differences += codes[j] != activation_nearest_code(&scheme, tensor_float(&x, j), ties);
        }
        ck_assert_int_eq(differences, 0);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(both_refuse_the_same_words, both_give_x_the_same_tensors_and_values,
                     both_round_every_short_value_to_the_same_code);
}
