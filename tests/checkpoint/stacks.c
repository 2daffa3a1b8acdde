/* Experts that are stacked in one tensor. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <quantcheck/runtime.h>

#define GPT_OSS "mxfp4-gpt-oss"
#define DOWN "model.layers.0.mlp.experts.down_proj"
#define CONFIG(members) WRITE("config.json", "{'quantization_config':{" members "}}")
#define MXFP4 CONFIG("'quant_method':'mxfp4'")
#define BLOCKS "e.up_proj_blocks U8 [2,1,1,16] 21;"

static void expect_expert(const qc_checkpoint *checkpoint, size_t index, const qc_tensor *dense) {
    qc_loaded_layer layer;
    qc_tensor weight;
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, index, &layer, &error));
    ASSERT_OK(qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error));
    int64_t n = layer.info.out_features;
    int64_t k = layer.info.in_features;
    ck_assert(dense->rank == 3 && dense->shape[1] == k && dense->shape[2] == n);
    bool is_same = true;
    for (int64_t i = 0; i < n * k; i++) {
        int64_t transposed = (layer.info.expert * k + i % k) * n + i / k;
        is_same &= tensor_element_bits(&weight, i) == tensor_element_bits(dense, transposed);
    }
    qc_tensor biases = tensor_in("back", DOWN "_bias");
    for (int64_t i = 0; i < n; i++) {
        is_same &= tensor_float(qc_loaded_tensor(&layer, "bias"), i) ==
                   tensor_float(&biases, layer.info.expert * n + i);
    }
    ck_assert(is_same);
    qc_tensor_free(&biases);
    qc_tensor_free(&weight);
    qc_loaded_layer_free(&layer);
}

START_TEST(gpt_oss_decodes_to_its_hashes_and_is_written_transposed) {
    enter_scratch_folder();
    sample made = sample_make(GPT_OSS, NULL);
    sample_save(&made, "out");
    qc_checkpoint *checkpoint = open_sound("out");
    expect_fixture_weights(checkpoint, GPT_OSS);
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    qc_tensor dense = tensor_in("back", DOWN);
    for (int64_t expert = 0; expert < dense.shape[0]; expert++) {
        expect_expert(checkpoint, layer_named(checkpoint, DOWN ".0") + expert, &dense);
    }
    qc_tensor_free(&dense);
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}
END_TEST

static void load_and_save(const char *from, const char *to) {
    qc_model *model = NULL;
    qc_error error;
    ASSERT_OK(qc_model_load(from, NULL, &model, &error));
    ASSERT_OK(qc_model_save(model, to, &error));
    qc_model_free(model);
}

START_TEST(the_runtime_saves_each_float_format_as_it_loaded_it) {
    static const char *const names[] = {GPT_OSS,   "fp8-blocks", "fp8-compressed",
                                        "nf4-fp4", "nf4-nested", "nvfp4-modelopt"};
    for (size_t i = 0; i < LENGTH(names); i++) {
        write_input(names[i], NULL);
        load_and_save("in", "out");
        qc_checkpoint *saved = open_sound("out");
        expect_fixture_weights(saved, names[i]);
        qc_checkpoint_close(saved);
    }
}
END_TEST

/* Both experts are [[1, 2], [-1, 1]]. */
#define FP8_STACK(name) name " F8_E4M3 [2,2,2] 3840b838;"

START_TEST(stacks_of_fp8_are_dequantized_and_saved_under_their_own_names) {
    static const struct {
        edit edits[MAX_EDITS];
        const char *name;
        float weights[8];
    } cases[] = {
        {{TENSORS(MODEL,
                  FP8_STACK("experts.up") "experts.up_scale_inv F16 [2,1,2] 003c004000440048;"
                                          "experts.up_activation_scale F16 [2] 003c"),
          CONFIG("'quant_method':'fp8','weight_block_size':[2,1]")},
         "experts.up",
         {1, 4, -1, 2, 4, 16, -4, 8}},
        {{TENSORS(MODEL, FP8_STACK("experts.up") "experts.up_scale_inv F16 [2] 003c0040"),
          CONFIG("'quant_method':'fp8'")},
         "experts.up",
         {1, 2, -1, 1, 2, 4, -2, 2}},
        {{TENSORS(MODEL, FP8_STACK("experts.up") "experts.up_weight_scale F16 [] 0040"),
          CONFIG("'quant_method':'modelopt','quant_algo':'FP8'")},
         "experts.up",
         {2, 4, -2, 2, 2, 4, -2, 2}},
        {{TENSORS(MODEL, FP8_STACK("up.weight") "up.weight_scale F16 [2,2,1] 003c004000440048"),
          CONFIG("'quant_method':'compressed-tensors','config_groups':{'g':{'targets':['Linear'],"
                 "'weights':{'type':'float','strategy':'channel'}}}")},
         "up.weight",
         {1, 2, -2, 2, 4, 8, -8, 8}}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        write_input(NULL, cases[i].edits);
        load_and_save("in", "out");
        dequantize_to_back((qc_dequantize_options){.dtype = QC_BF16}, NULL);
        qc_checkpoint *back = open_sound("back");
        ck_assert_uint_eq(qc_checkpoint_summarize(back).tensors, 1);
        qc_checkpoint_close(back);
        qc_tensor dense = tensor_in("back", cases[i].name);
        ck_assert_int_eq(qc_tensor_count(&dense), LENGTH(cases[i].weights));
        for (size_t at = 0; at < LENGTH(cases[i].weights); at++) {
            ck_assert_float_eq(tensor_float(&dense, (int64_t)at), cases[i].weights[at]);
        }
        qc_tensor_free(&dense);
    }
}
END_TEST

START_TEST(faults_of_a_stack_are_named) {
    static const verdict cases[] = {
        {GPT_OSS, {REMOVE("config.json")}, "unsupported-format", "MXFP4"},
        {NULL, {TENSORS(MODEL, BLOCKS), MXFP4}, "incomplete-layer", "e.up_proj_scales is missing"},
        {NULL, {TENSORS(MODEL, "e.rope_scales F32 [2,2] ~"), MXFP4}, "", NULL},
        {NULL,
         {TENSORS(MODEL, BLOCKS "e.up_proj_scales U8 [3,1,1] 7f"), MXFP4},
         "bad-tensor",
         "each of 2 experts"},
        {NULL,
         {TENSORS(MODEL, "e.up_proj_blocks U8 [2,1,16] 21; e.up_proj_scales U8 [2,1,1] 7f"), MXFP4},
         "bad-tensor",
         "[N, K / 32, 16]"},
        {NULL,
         {TENSORS(MODEL, BLOCKS "e.up_proj_scales U8 [2,1,1] 7fff"), MXFP4},
         "not-finite",
         "e.up_proj_scales: 1 of its values is NaN, the first at index 1, in expert 1 (row 0"},
        {NULL,
         {TENSORS(MODEL, BLOCKS "e.up_proj_scales U8 [2,1,1] 7f00"), MXFP4},
         "zero-scales",
         "e.up_proj.1:"},
        {NULL,
         {TENSORS(MODEL, "e.up_proj U8 [2,8,1] 21; e.up_proj_weight_scale F8_E4M3 [2,1,1] 38"),
          CONFIG("'quant_method':'modelopt','quant_algo':'NVFP4'")},
         "unsupported-format",
         "ModelOpt's stacked experts"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(a_stack_is_saved_whole_or_refused) {
    write_input(GPT_OSS, NULL);
    qc_checkpoint *checkpoint = open_sound("in");
    qc_loaded_layer layers[2];
    qc_error error;
    for (size_t i = 0; i < LENGTH(layers); i++) {
        size_t index = layer_named(checkpoint, DOWN ".0") + i;
        ASSERT_OK(qc_checkpoint_load_layer(checkpoint, index, &layers[i], &error));
    }
    qc_save_contents contents = {.layers = layers, .layer_count = LENGTH(layers)};
    ASSERT_STATUS(qc_checkpoint_save(&contents, &(qc_destination){.path = "out"}, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "expert 2 of its stack is absent");
    layers[1].info.stack = NULL;
    ASSERT_STATUS(qc_checkpoint_save(&contents, &(qc_destination){.path = "out"}, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "no kind of checkpoint");
    qc_loaded_layer_free(&layers[0]);
    qc_loaded_layer_free(&layers[1]);
    qc_checkpoint_close(checkpoint);
}
END_TEST

START_TEST(experts_that_the_dtype_cannot_hold_are_refused) {
    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "experts.up_proj_blocks U8 [2,1,1,16] 21;"
                                                       "experts.up_proj_scales U8 [2,1,1] 7fa0"),
                                        MXFP4});
    qc_conversion *report = NULL;
    qc_error error;
    ASSERT_STATUS(qc_checkpoint_dequantize("in", &(qc_dequantize_options){.dtype = QC_F16},
                                           &(qc_destination){.path = "out"}, &report, &error),
                  QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "too large for f16");
}
END_TEST

int main(void) {
    return RUN_TESTS(gpt_oss_decodes_to_its_hashes_and_is_written_transposed,
                     the_runtime_saves_each_float_format_as_it_loaded_it,
                     stacks_of_fp8_are_dequantized_and_saved_under_their_own_names,
                     faults_of_a_stack_are_named, a_stack_is_saved_whole_or_refused,
                     experts_that_the_dtype_cannot_hold_are_refused);
}
