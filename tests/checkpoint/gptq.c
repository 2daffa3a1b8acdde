/* GPTQ's configs and values. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <ctype.h>
#include <unistd.h>

#define CONFIG(text) WRITE("quantize_config.json", text)
/* 4 bits, K = 16, N = 16, two groups, symmetric zeros as v1 stores them. */
#define QWEIGHT "m.0.a.qweight I32 [2,16] 98;"
#define QZEROS "m.0.a.qzeros I32 [2,2] 77;"
#define SCALES "m.0.a.scales F16 [2,16] 003c;"
#define G_IDX "m.0.a.g_idx I32 [16] 0000000001000000;"
#define LAYER TENSORS(MODEL, QWEIGHT QZEROS SCALES)
#define SHUFFLED TENSORS(MODEL, QWEIGHT QZEROS SCALES G_IDX)
#define ZEROS(hex) POKE(MODEL, "m.0.a.qzeros", hex)

START_TEST(key_spellings_mean_the_same) {
    static const verdict cases[] = {
        {NULL, {LAYER}, "", NULL},
        {NULL,
         {LAYER, CONFIG("{'Bits':4.0,'GROUPSIZE':8,'Method':'GPTQ','format':null}")},
         "",
         NULL},
        {NULL, {LAYER, CONFIG("{'w_bit':8}")}, "config-mismatch", "bits is 8"},
        {NULL, {LAYER, CONFIG("{'WBITS':2}")}, "config-mismatch", "hold 4"},
        {NULL,
         {LAYER, WRITE("quant_config.json", "{'q_group_size':4}")},
         "config-mismatch",
         "means 8"},
        {NULL,
         {LAYER, WRITE("config.json", "{'quantization_config':{'bits':3}}")},
         "config-mismatch",
         "config.json"},
        {NULL, {LAYER, WRITE("config.json", "{'quantization_config':3}")}, "bad-setting", NULL},
        {NULL, {LAYER, CONFIG("{'group_size':9}")}, "", NULL},
        {NULL, {LAYER, CONFIG("{'group_size':-1}")}, "config-mismatch", NULL},
        {NULL, {LAYER, CONFIG("{'group_size':0}")}, "bad-setting", "positive"},
        {NULL, {LAYER, CONFIG("{'bits':4294967300}")}, "config-mismatch", NULL},
        {NULL, {LAYER, CONFIG("{'bits':'4'}")}, "bad-setting", "whole number"},
        {NULL, {LAYER, CONFIG("{'bits':4.7}")}, "bad-setting", "4.7"},
        {NULL, {LAYER, CONFIG("{'bits':NaN}")}, "bad-setting", "not NaN"},
        {NULL, {LAYER, CONFIG("{'sym':1}")}, "bad-setting", "true or false"},
        {NULL, {LAYER, CONFIG("{'bits':8,'bits':4}")}, "duplicate-name", NULL},
        {NULL, {LAYER, CONFIG("{'bits':8,'bits':null}")}, "", NULL},
        {NULL, {LAYER, CONFIG("{'w_bit':8,'bits':4}")}, "bad-setting", "differ"},
        {NULL, {LAYER, CONFIG("{'bits\\u0000x':8,'p':'\\udc80\xe9'}")}, "", NULL},
        {NULL, {LAYER, WRITE("config.json", "{'a':[Infinity,-Infinity,NaN],'b':'NaN'}")}, "", NULL},
        {NULL, {LAYER, CONFIG("{'bits':4} x")}, "bad-json", "column 12"},
        {NULL, {LAYER, CONFIG("\xff\xfe{")}, "bad-json", "column 1"},
        {NULL, {LAYER, CONFIG("[]")}, "bad-json", "object"},
        {NULL, {LAYER, CONFIG("<!DOCTYPE html>")}, "web-page", NULL},
        {NULL,
         {LAYER, CONFIG("{'bits':4}"), WRITE("config.json", "{'quantization_config':{'bits':8}}")},
         "configs-differ",
         "8 in config.json"},
        {NULL,
         {LAYER, CONFIG("{'method':'gptq'}"),
          WRITE("config.json", "{'quantization_config':{'quant_method':'hqq'}}")},
         "configs-differ",
         "hqq"},
        {NULL,
         {LAYER, WRITE("config.json", "{'text_config':{'quantization_config':{'bits':3}}}")},
         "config-mismatch",
         "bits is 3"},
        {NULL,
         {TENSORS("x.safetensors", QWEIGHT QZEROS SCALES), TENSORS(MODEL, ""),
          CONFIG("{'model_file_base_name':'x'}")},
         "stray-file",
         "those of x.safetensors"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(other_formats_are_refused_by_name) {
    static const char *const foreign = "unsupported-format";
    const verdict cases[] = {
        {NULL, {LAYER, CONFIG("{'checkpoint_format':'bitblas'}")}, foreign, "bitblas"},
        {NULL, {LAYER, CONFIG("{'quant_method':'hqq'}")}, foreign, "hqq"},
        {NULL, {LAYER, CONFIG("{'version':'GEMV'}")}, foreign, "GEMV"},
        {NULL, {LAYER, CONFIG("{'pack_dtype':'int16'}")}, foreign, "int16"},
        {NULL, {LAYER, CONFIG("{'per_channel':true}")}, foreign, "ONNX"},
        {"dense-bf16", {CONFIG("{'per_channel':true}")}, "ignored-config", "ONNX"},
        {"dense-bf16", {CONFIG("{'bits':4}")}, "nothing-quantized", NULL},
        {NULL,
         {LAYER, CONFIG("{'format':'gptq','checkpoint_format':'gptq_v2'}")},
         "bad-setting",
         "gptq_v2"},
        {NULL, {LAYER, CONFIG("{'is_marlin_format':true}")}, "layout-mismatch", "ordinary GPTQ"},
        {NULL, {TENSORS(MODEL, ""), CONFIG("{'is_marlin_format':true}")}, foreign, "marlin"},
        {NULL, {TENSORS(MODEL, "a.B I32 [1,2] 00; a.s F16 [1,2] 00")}, foreign, "marlin"},
        {NULL, {TENSORS(MODEL, "a.weight U32 [1,2] 00; a.biases F16 [1,2] 00")}, foreign, "MLX"},
        {NULL,
         {TENSORS(MODEL, "a.qweight I32 [2,8] 98; a.scales F16 [8,1] ~; a.zeros F16 [8,1] ~")},
         foreign,
         "GPTQ from before groups"},
        {NULL, {TENSORS(MODEL, "a.weight_scale F32 [1,2] 00")}, foreign, "scaled FP8"},
        {NULL, {TENSORS(MODEL, "a.weight.absmax F32 [2] 00")}, foreign, "bitsandbytes"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(missing_and_misshapen_tensors_are_errors) {
    static const verdict cases[] = {
        {NULL, {TENSORS(MODEL, QWEIGHT SCALES)}, "incomplete-layer", "m.0.a.qzeros is missing"},
        {NULL, {TENSORS(MODEL, QWEIGHT QZEROS)}, "incomplete-layer", "m.0.a.scales is missing"},
        {NULL, {TENSORS(MODEL, QZEROS SCALES)}, "incomplete-layer", "m.0.a.qweight is missing"},
        {NULL, {TENSORS(MODEL, SCALES)}, "incomplete-layer", "packed weights"},
        {NULL, {LAYER, CONFIG("{'desc_act':true}")}, "incomplete-layer", "g_idx"},
        {NULL, {LAYER, CONFIG("{'desc_act':true,'static_groups':true}")}, "", NULL},
        {NULL,
         {TENSORS(MODEL, QWEIGHT QZEROS SCALES "m.0.a.weight F16 [16,16] 00")},
         "mixed-layer",
         NULL},
        {NULL,
         {TENSORS(MODEL, QWEIGHT QZEROS SCALES "m.0.a.bias F16 [8] 00")},
         "bad-tensor",
         "[16]"},
        {NULL,
         {TENSORS(MODEL, QWEIGHT QZEROS SCALES "m.0.a.g_idx I32 [8] 00")},
         "bad-tensor",
         "[16]"},
        {NULL, {TENSORS(MODEL, QWEIGHT QZEROS "m.0.a.scales I16 [2,16] 01")}, "bad-tensor", "I16"},
        {NULL, {TENSORS(MODEL, QWEIGHT QZEROS "m.0.a.scales F16 [32] 01")}, "bad-tensor", "rank 2"},
        {NULL,
         {TENSORS(MODEL, QWEIGHT QZEROS "m.0.a.scales F16 [1,16] 01")},
         "bad-tensor",
         "[2, 16]"},
        {NULL,
         {TENSORS(MODEL, QWEIGHT SCALES "m.0.a.qzeros I32 [2,3] 77")},
         "bad-tensor",
         "3 columns"},
        {NULL,
         {TENSORS(MODEL, "a.qweight I32 [2,32] 00; a.qzeros I32 [1,3] 00; a.scales F16 [1,32] 01")},
         "bad-tensor",
         "3-bit"},
        {NULL,
         {TENSORS(MODEL, QWEIGHT "m.0.a.qzeros I32 [3,2] 77; m.0.a.scales F16 [3,16] 01")},
         "config-mismatch",
         "no config"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(values_are_judged) {
    static const verdict cases[] = {
        {NULL,
         {LAYER, POKE(MODEL, "m.0.a.scales", "00bc007c00fe")},
         "not-finite",
         "2 of its values are not finite (NaN or infinity), the first at index 1"},
        {NULL, {LAYER, POKE(MODEL, "m.0.a.scales", "00*")}, "zero-scales", NULL},
        {NULL, {SHUFFLED, CONFIG("{'desc_act':true}")}, "", NULL},
        {NULL, {SHUFFLED, CONFIG("{'desc_act':false}")}, "undeclared-act-order", NULL},
        {NULL, {SHUFFLED, POKE(MODEL, "m.0.a.g_idx", "02")}, "bad-g-idx", "g_idx[0] is 2"},
        {NULL, {SHUFFLED, POKE(MODEL, "m.0.a.g_idx", "ffffffff")}, "bad-g-idx", "-1"},
        {NULL, {SHUFFLED, POKE(MODEL, "m.0.a.g_idx", "00*")}, "placeholder-g-idx", NULL},
        {NULL,
         {SHUFFLED, POKE(MODEL, "m.0.a.g_idx", "00*"), CONFIG("{'desc_act':true}")},
         "bad-g-idx",
         "lost"},
        {NULL, {LAYER, ZEROS("88*"), CONFIG("{'sym':true}")}, "zero-convention", "is 8"},
        {NULL, {LAYER, ZEROS("88*"), CONFIG("{'zero_point':true}")}, "", NULL},
        {NULL, {LAYER, ZEROS("88*"), CONFIG("{'sym':true,'format':'GPTQ_V2'}")}, "", NULL},
        {NULL, {LAYER, CONFIG("{'sym':true,'format':'gptq_v2'}")}, "zero-convention", "is 7"},
        {NULL, {LAYER, ZEROS("73"), CONFIG("{'zero_point':false}")}, "not-symmetric", "1 of 32"},
        {NULL, {LAYER, ZEROS("88*"), CONFIG("{'format':'gptq_v2',}")}, "bad-json", NULL},
        {NULL, {LAYER, ZEROS("ff0f"), CONFIG("{}")}, "ambiguous-zeros", "3 zero point"},
        {NULL,
         {LAYER, ZEROS("f7"), CONFIG("{'meta':{'quantizer':['x','gptqmodel:4']}}")},
         "ambiguous-zeros",
         "v1_word"},
        {NULL, {LAYER, ZEROS("f7"), CONFIG("{'format':'gptq_v2'}")}, "", NULL},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(placeholder_g_idx_loads_as_absent_and_a_bad_one_not_at_all) {
    sample made = sample_make(NULL, (edit[MAX_EDITS]){SHUFFLED, POKE(MODEL, "m.0.a.g_idx", "00*")});
    qc_checkpoint *checkpoint = sample_inspect(&made);
    qc_loaded_layer layer;
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, 0, &layer, &error));
    ck_assert(!tensor_present(qc_loaded_tensor(&layer, "g_idx")));
    qc_loaded_layer_free(&layer);
    edit_poke(&made, MODEL, "m.0.a.g_idx", "09");
    ASSERT_STATUS(qc_checkpoint_load_layer(checkpoint, 0, &layer, &error), QC_ERROR_CORRUPT);
    ASSERT_STATUS(qc_checkpoint_load_layer(checkpoint, 1, &layer, &error), QC_ERROR_VALUE);
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}
END_TEST

#define WITH_DENSE TENSORS(MODEL, QWEIGHT QZEROS SCALES "m.1.a.weight F16 [16,16] ~")

START_TEST(dynamic_rules_apply_in_order) {
    static const verdict cases[] = {
        {NULL,
         {LAYER, CONFIG("{'bits':8,'dynamic':{'+:m\\\\.\\\\d':{'bits':4},'.*':{'bits':2}}}")},
         "",
         NULL},
        {NULL,
         {LAYER, CONFIG("{'bits':8,'dynamic':{'0':{'bits':4}}}")},
         "config-mismatch",
         "bits is 8"},
        {NULL,
         {LAYER, CONFIG("{'dynamic':{'m':{'bits':4},'-:m':{}}}")},
         "config-mismatch",
         "excludes"},
        {NULL,
         {LAYER, CONFIG("{'dynamic':{'m':{'bits':2},'m':{'bits':4}}}")},
         "duplicate-name",
         NULL},
        {NULL,
         {LAYER, CONFIG("{'dynamic':{'.*a':{'bits':2},'m':{'bits':4}}}")},
         "config-mismatch",
         "to match is \".*a\""},
        {NULL, {LAYER, CONFIG("{'dynamic':{'m':4}}")}, "bad-setting", "object"},
        {NULL, {LAYER, CONFIG("{'dynamic':{'(m':{}}}")}, "bad-pattern", "(m"},
        {NULL, {LAYER, CONFIG("{'dynamic':{'-:(?!m)':{}}}")}, "", NULL},
        {NULL, {WITH_DENSE, CONFIG("{'bits':4}")}, "dense-among-quantized", "m.1.a"},
        {NULL, {WITH_DENSE, CONFIG("{'dynamic':{'-:m.1':{}}}")}, "", NULL},
    };
    EXPECT_VERDICTS(cases);
    pool memory = {0};
    const char *long_named = pool_print(&memory,
                                        "%0300d.qweight I32 [2,16] 98; %0300d.qzeros I32 "
                                        "[2,2] 77; %0300d.scales F16 [2,16] 003c",
                                        0, 0, 0);
    const verdict unchecked[] = {
        {NULL,
         {TENSORS(MODEL, long_named), CONFIG("{'bits':8,'dynamic':{'0':{'bits':4}}}")},
         "costly-patterns",
         NULL}};
    EXPECT_VERDICTS(unchecked);
    pool_free(&memory);
}
END_TEST

static void capitalize_keys(sample *made, const char *file) {
    char *text = (char *)sample_file(made, file)->bytes;
    for (char *end = text; (end = strstr(end, "\":")); end++) {
        for (char *at = end - 1; *at != '"'; at--) {
            *at = (char)toupper(*at);
        }
    }
}

START_TEST(real_configs_are_understood_or_refused_by_name) {
    static const struct {
        const char *folder, *file, *codes, *text;
    } real[] = {
        {"gptq-minimal", "quantize_config.json", "", NULL},
        {"gptq-crlf", "quantize_config.json", "", NULL},
        {"gptq-optimum", "quantize_config.json", "", NULL},
        {"gptq-static-groups", "config.json", "", NULL},
        {"gptq-gptqmodel", "config.json", "incomplete-layer", "desc_act is true"},
        {"gptq-transformers", "config.json", "incomplete-layer", "desc_act is true"},
        {"gptq-3bit", "quantize_config.json", "config-mismatch", "bits is 3"},
        {"gptq-3bit", "config.json", "config-mismatch", "bits is 3"},
        {"gptq-8bit-one-group", "quantize_config.json", "config-mismatch", "bits is 8"},
        {"gptq-dynamic", "quantize_config.json", "unsupported-format", "gptq_marlin_hybrid_fp8"},
        {"auto-round", "config.json", "unsupported-format", "auto-round"},
        {"onnx", "quantize_config.json", "unsupported-format", "ONNX"}};
    for (size_t i = 0; i < 3 * LENGTH(real); i++) {
        const char *file = real[i / 3].file;
        sample made = sample_make(
            NULL,
            (edit[MAX_EDITS]){TENSORS(
                MODEL, "a.qweight I32 [32,8] 98; a.qzeros I32 [2,1] 77; a.scales F16 [2,8] 01")});
        const char *text = real_config(&made.memory, real[i / 3].folder, file);
        if (!text) {
            pool_free(&made.memory);
            SKIP_TEST("the third-party configs are not beside the source tree");
        }
        sample_set(&made, file, text, strlen(text));
        if (i % 3 == 1) {
            edit_resave(&made, file, NULL, NULL);
        } else if (i % 3 == 2) {
            capitalize_keys(&made, file);
        }
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, real[i / 3].codes, real[i / 3].text, i);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(key_spellings_mean_the_same, other_formats_are_refused_by_name,
                     missing_and_misshapen_tensors_are_errors, values_are_judged,
                     placeholder_g_idx_loads_as_absent_and_a_bad_one_not_at_all,
                     dynamic_rules_apply_in_order, real_configs_are_understood_or_refused_by_name);
}
