/* AutoAWQ's checkpoints, and how they are told from GPTQ's. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#define OLD_CONFIG(text) WRITE("quant_config.json", text)
#define CONFIG(members)                                                                            \
    WRITE("config.json", "{'quantization_config':{'quant_method':'awq'" members "}}")

/* N = 8 and K = 2. Output n has the code n for the first input, and 8 for the second. */
#define QWEIGHT "m.a.qweight I32 [2,1] 2064317588888888;"
#define QZEROS "m.a.qzeros I32 [1,1] 11;"
#define SCALES "m.a.scales F16 [1,8] 0040;"
#define LAYER TENSORS(MODEL, QWEIGHT QZEROS SCALES)
#define GPTQ_LAYER TENSORS(MODEL, "m.a.qweight I32 [1,8] 98; m.a.qzeros I32 [1,1] 77;" SCALES)

START_TEST(the_method_the_version_or_the_shapes_tell_it_from_gptq) {
    static const float weights[] = {-2, 14, 0, 14, 2, 14, 4, 14, 6, 14, 8, 14, 10, 14, 12, 14};
    static const edit cases[][MAX_EDITS] = {
        {LAYER, CONFIG("")},
        {LAYER, OLD_CONFIG("{'version':'GEMM','w_bit':4,'q_group_size':-1}")},
        {LAYER, OLD_CONFIG("{'zero_point':true,'w_bit':4,'q_group_size':2}")},
        {LAYER}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        expect_first_weight(cases[i], weights, LENGTH(weights));
    }
}
END_TEST

START_TEST(faults_and_other_layouts_are_named) {
    static const char *const foreign = "unsupported-format";
    const verdict cases[] = {
        {NULL, {LAYER, CONFIG(",'version':'gemv'")}, foreign, "AWQ version \"gemv\""},
        {NULL, {LAYER, CONFIG(",'version':'ipex'")}, foreign, "ipex"},
        {NULL, {LAYER, CONFIG(",'format':'marlin'")}, foreign, "marlin"},
        {NULL, {GPTQ_LAYER, OLD_CONFIG("{'version':'GEMV_FAST'}")}, foreign, "AWQ version"},
        {NULL, {LAYER, CONFIG(",'bits':8")}, foreign, "bits is 8"},
        {NULL, {LAYER, CONFIG(",'zero_point':false")}, foreign, "zero_point"},
        {NULL, {LAYER, CONFIG(",'group_size':1")}, "config-mismatch", "which means 2"},
        {NULL, {LAYER, CONFIG(",'group_size':0")}, "bad-setting", "positive"},
        {NULL, {LAYER, OLD_CONFIG("{'quant_method':'gptq'}")}, "config-mismatch", "shapes of awq"},
        {NULL, {GPTQ_LAYER, CONFIG("")}, "config-mismatch", "shapes of GPTQ"},
        {NULL, {GPTQ_LAYER, OLD_CONFIG("{'w_bit':4}")}, "", NULL},
        {NULL, {TENSORS(MODEL, QWEIGHT SCALES)}, "incomplete-layer", "qzeros"},
        {NULL, {TENSORS(MODEL, QWEIGHT SCALES "m.a.qzeros I32 [2,1] 11")}, "bad-tensor", "[1, 1]"},
        {NULL,
         {TENSORS(MODEL, QWEIGHT QZEROS "m.a.scales F16 [3,8] 0040")},
         "bad-tensor",
         "3 groups"},
        {NULL, {LAYER, POKE(MODEL, "m.a.scales", "007e")}, "not-finite", "scales"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(the_written_config_lists_dense_layers_by_names_that_no_other_contains) {
    write_input(NULL,
                (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'llama'}"),
                                  TENSORS(MODEL, "model.layers.0.up.weight BF16 [4,64] ~;"
                                                 "model.layers.0.up_proj.weight BF16 [8,64] ~;"
                                                 "model.layers.0.odd.weight BF16 [8,40] ~;"
                                                 "lm_head.weight BF16 [8,64] ~")});
    qc_conversion *report = quantize_input((qc_quantize_options){.format = "awq"});
    ASSERT_CONTAINS(reported(report, "model.layers.0.up")->kept, "N = 4");
    qc_conversion_free(report);
    expect_config("out/config.json",
                  "{'model_type':'llama','quantization_config':{'quant_method':'awq',"
                  "'version':'gemm','bits':4,'group_size':64,'zero_point':true,"
                  "'modules_to_not_convert':['lm_head','model.layers.0.up','odd']}}");
}
END_TEST

/* AutoAWQ's own rounding would turn weights of 1 and 2 into 1, and likewise -1 and -2. */
START_TEST(a_group_of_one_sign_is_not_clipped) {
    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F16 [8,2] 003c004000bc00c0")});
    qc_conversion *report = quantize_input((qc_quantize_options){.format = "awq", .group_size = 2});
    ck_assert_double_le(reported(report, "a")->max_error, 1.01 * (2.0 / 15) / 2);
    qc_conversion_free(report);
}
END_TEST

#define MPT WRITE("config.json", "{'model_type':'mpt'}")

START_TEST(an_activation_that_loaders_scale_gets_scales_of_one) {
    write_input(NULL,
                (edit[MAX_EDITS]){MPT, TENSORS(MODEL, "b.0.ffn.down_proj.weight F16 [8,32] ~")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "awq"}));
    qc_tensor scales = tensor_in("out", "b.0.ffn.act.scales");
    ck_assert(qc_tensor_count(&scales) == 32 && tensor_float(&scales, 31) == 1);
    qc_tensor_free(&scales);
}
END_TEST

/* The first row of W is -2 and 14, and the activation is divided by 4 and by 0.5. */
START_TEST(a_dense_copy_has_the_scales_of_activations_folded_in) {
    enter_scratch_folder();
    sample made = sample_make(
        NULL, (edit[MAX_EDITS]){MPT, TENSORS(MODEL, "ffn.down_proj.qweight I32 [2,1] "
                                                    "2064317588888888;"
                                                    "ffn.down_proj.qzeros I32 [1,1] 11;"
                                                    "ffn.down_proj.scales F16 [1,8] 0040;"
                                                    "ffn.act.scales F16 [2] 00440038")});
    sample_save(&made, "out");
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    qc_tensor weight = tensor_in("back", "ffn.down_proj.weight");
    ck_assert(tensor_float(&weight, 0) == -0.5F && tensor_float(&weight, 1) == 28);
    qc_checkpoint *dense = open_sound("back");
    ck_assert_uint_eq(qc_checkpoint_summarize(dense).tensors, 1);
    qc_checkpoint_close(dense);
    qc_tensor_free(&weight);
    pool_free(&made.memory);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        the_method_the_version_or_the_shapes_tell_it_from_gptq, faults_and_other_layouts_are_named,
        the_written_config_lists_dense_layers_by_names_that_no_other_contains,
        a_group_of_one_sign_is_not_clipped, an_activation_that_loaders_scale_gets_scales_of_one,
        a_dense_copy_has_the_scales_of_activations_folded_in);
}
