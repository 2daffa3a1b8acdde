/* FP8, MXFP4, MXFP8 and NVFP4, under each method that stores them. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <unistd.h>

#define CONFIG(members) WRITE("config.json", "{'quantization_config':{" members "}}")
#define FP8(members) CONFIG("'quant_method':'fp8'" members)
#define BLOCKS(size) FP8(",'weight_block_size':" size)
#define MODELOPT(members) CONFIG("'quant_method':'modelopt'," members)
#define OWN_FILE(members) WRITE("hf_quant_config.json", "{'quantization':{" members "}}")
#define COMPRESSED(format, weights)                                                                \
    CONFIG("'quant_method':'compressed-tensors','format':'" format "','config_groups':{'g':{"      \
           "'targets':['Linear'],'weights':{'type':'float'," weights "}}}")
#define FLOATS(weights) COMPRESSED("float-quantized", weights)

/* Each row is 1, 2, -1. */
#define CODES "a.weight F8_E4M3 [3,3] 3840b8;"
#define LAYER(more) TENSORS(MODEL, CODES more)
#define TWO "00000040"
#define LONE_SCALE "a.weight_scale F32 [] " TWO ";"
#define FOUR_SCALES " BF16 [2,2] 803f004080400041;" /* 1, 2, 4, 8 */

/* The codes are 0.5 and 1 in turn, their scale is 2, and the tensor's is 2. */
#define NVFP4_SCALES " U8 [1,8] 21; a.weight_scale F8_E4M3 [1,1] 40;"
#define NVFP4(more) TENSORS(MODEL, "a.weight" NVFP4_SCALES "a.weight_scale_2 F32 [] " TWO ";" more)
#define PACKED_NVFP4(divisor)                                                                      \
    TENSORS(MODEL, "a.weight_packed" NVFP4_SCALES "a.weight_global_scale F32 [1] " divisor)
#define W4_16 "'num_bits':4,'strategy':'tensor_group','group_size':16"
#define MXFP4(scale)                                                                               \
    TENSORS(MODEL, "a.weight_packed U8 [1,16] 21; a.weight_scale " scale),                         \
        COMPRESSED("mxfp4-pack-quantized", "'num_bits':4,'group_size':32")

static const char foreign[] = "unsupported-format";

START_TEST(only_the_config_gives_the_blocks_of_fp8) {
    static const struct {
        edit edits[MAX_EDITS];
        float weights[9];
    } cases[] = {
        {{LAYER("a.weight_scale_inv" FOUR_SCALES), BLOCKS("[2,2]")},
         {1, 2, -2, 1, 2, -2, 4, 8, -8}},
        {{LAYER("a.weight_scale" FOUR_SCALES),
          FLOATS("'strategy':'block','block_structure':'2x2'")},
         {1, 2, -2, 1, 2, -2, 4, 8, -8}},
        {{LAYER("a.weight_scale_inv U8 [2,2] 7f808182"), BLOCKS("[2,2]")},
         {1, 2, -2, 1, 2, -2, 4, 8, -8}},
        {{LAYER("a.weight_scale F16 [3,2] 003c0040"), FLOATS("'group_size':2")},
         {1, 2, -2, 1, 2, -2, 1, 2, -2}},
        {{LAYER("a.weight_scale F16 [3] 003c0040"), FLOATS("'strategy':'channel'")},
         {1, 2, -1, 2, 4, -2, 1, 2, -1}},
        {{LAYER("a.scale F8_E8M0 [2,2] 7f808182; norm.scale F32 [3] ~"), BLOCKS("[2,2]")},
         {1, 2, -2, 1, 2, -2, 4, 8, -8}},
        {{LAYER("a.qscale_weight BF16 [] 0040"), FP8("")}, {2, 4, -2, 2, 4, -2, 2, 4, -2}},
        {{LAYER(LONE_SCALE), FP8("")}, {2, 4, -2, 2, 4, -2, 2, 4, -2}},
        {{LAYER("a.weight_scale_inv F8_E8M0 [1,1] 80"), BLOCKS("null")},
         {2, 4, -2, 2, 4, -2, 2, 4, -2}},
        {{LAYER(LONE_SCALE), OWN_FILE("'quant_algo':'fp8'")}, {2, 4, -2, 2, 4, -2, 2, 4, -2}},
        {{LAYER(LONE_SCALE), CONFIG("'producer':{'name':'modelopt'},'quant_algo':'FP8'")},
         {2, 4, -2, 2, 4, -2, 2, 4, -2}}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        expect_first_weight(cases[i].edits, cases[i].weights, LENGTH(cases[i].weights));
    }
}
END_TEST

START_TEST(one_tool_multiplies_by_the_tensor_scale_and_the_other_divides) {
    static const float times[] = {2, 4, 2, 4, 2, 4, 2, 4, 2, 4, 2, 4, 2, 4, 2, 4};
    static const float over[] = {.5F, 1, .5F, 1, .5F, 1, .5F, 1, .5F, 1, .5F, 1, .5F, 1, .5F, 1};
    expect_first_weight((edit[MAX_EDITS]){NVFP4(""), MODELOPT("'quant_algo':'W4A16_NVFP4'")}, times,
                        LENGTH(times));
    expect_first_weight((edit[MAX_EDITS]){PACKED_NVFP4(TWO), COMPRESSED("mixed-precision", W4_16)},
                        over, LENGTH(over));
}
END_TEST

#define MIXED(layers) OWN_FILE("'quant_algo':'MIXED_PRECISION','quantized_layers':{" layers "}")
#define EXPERT "b.experts.0.w.weight F8_E4M3 [1,1] 38; b.experts.0.w.weight_scale F32 [] " TWO
#define A_IS_NVFP4 "'a':{'quant_algo':'NVFP4','group_size':16}"

START_TEST(modelopt_is_read_from_either_config) {
    const verdict cases[] = {
        {"nvfp4-modelopt", {REMOVE("config.json")}, "", NULL},
        {"nvfp4-modelopt", {REMOVE("hf_quant_config.json")}, "", NULL},
        {"nvfp4-modelopt",
         {REPLACE("config.json", "\"NVFP4\"", "\"FP8\"")},
         "config-mismatch",
         "in config.json it is \"FP8\""},
        {"nvfp4-modelopt", {WRITE("hf_quant_config.json", "{")}, "bad-json", NULL},
        {NULL, {NVFP4(""), MODELOPT("'quantization':{'quant_algo':'NVFP4'}")}, "", NULL},
        {NULL,
         {NVFP4(""), MODELOPT("'quantization':{'quant_algo':'FP8'}"),
          OWN_FILE("'quant_algo':'NVFP4'")},
         "config-mismatch",
         "in config.json it is \"FP8\""},
        {NULL, {NVFP4(EXPERT), MIXED(A_IS_NVFP4 ",'b.experts':{'quant_algo':'FP8'}")}, "", NULL},
        {NULL, {NVFP4(EXPERT), MIXED(A_IS_NVFP4)}, "config-mismatch", "b.experts.0.w: it is"},
        {NULL, {NVFP4(""), MIXED("'a':{'quant_algo':'INT4_AWQ'}")}, foreign, "INT4_AWQ"},
        {NULL, {NVFP4(""), MODELOPT("'quant_algo':'NVFP4_AWQ'")}, foreign, "NVFP4_AWQ"},
        {NULL, {NVFP4(""), MODELOPT("'quant_algo':'NVFP4','group_size':32")}, foreign, "is 32"},
        {NULL, {NVFP4(""), MODELOPT("'quant_algo':'FP8'")}, "bad-tensor", "must be F8_E4M3"},
        {NULL,
         {NVFP4("a.pre_quant_scale F16 [16] 003c"), MODELOPT("'quant_algo':'NVFP4'")},
         foreign,
         "with a pre_quant_scale"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define OF_DTYPE(dtype) TENSORS(MODEL, "a.weight " dtype " [2,2] 38;" LONE_SCALE)

START_TEST(what_is_not_read_is_refused_by_name) {
    const verdict cases[] = {
        {NULL, {OF_DTYPE("F8_E5M2"), FP8("")}, foreign, "F8_E5M2"},
        {NULL, {OF_DTYPE("F8_E4M3FNUZ"), FLOATS("'num_bits':8")}, foreign, "F8_E4M3FNUZ"},
        {NULL, {OF_DTYPE("F8_E5M2")}, foreign, "F8_E5M2"},
        {NULL, {OF_DTYPE("I8"), BLOCKS("[2,2]")}, foreign, "expert_dtype fp4"},
        {NULL, {LAYER(LONE_SCALE), FP8(",'fmt':'e5m2'")}, foreign, "e5m2"},
        {NULL, {LAYER("")}, foreign, "FP8 (F8_E4M3), but no config"},
        {NULL, {LAYER(LONE_SCALE)}, foreign, "FP8"},
        {"mxfp4-compressed", {REMOVE("config.json")}, foreign, "FP4, but no config"},
        {NULL, {LAYER(LONE_SCALE), CONFIG("'quant_method':'fbgemm_fp8'")}, foreign, "fbgemm_fp8"},
        {NULL, {LAYER(LONE_SCALE), CONFIG("'quant_method':'mxfp4'")}, foreign, "FP8"},
        {NULL,
         {LAYER("a.weight_scale_inv" FOUR_SCALES), CONFIG("'quant_method':'gptq','bits':4")},
         foreign,
         "block-scaled FP8"},
        {NULL, {LAYER(LONE_SCALE), FLOATS("'num_bits':4")}, foreign, "num_bits is 4"},
        {NULL, {LAYER(LONE_SCALE), FLOATS("'symmetric':false")}, foreign, "symmetric"},
        {NULL, {LAYER(LONE_SCALE), FLOATS("'actorder':true")}, foreign, "actorder"},
        {NULL,
         {LAYER(LONE_SCALE), FLOATS("'strategy':'tensor_group','group_size':3")},
         foreign,
         "tensor_group"},
        {NULL,
         {PACKED_NVFP4(TWO), COMPRESSED("nvfp4-pack-quantized", "'num_bits':4,'group_size':32")},
         foreign,
         "group_size of 16"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(the_config_is_held_to_the_tensors) {
    const verdict cases[] = {
        {NULL, {LAYER("b.weight BF16 [2,2] ~"), FP8("")}, "incomplete-layer", "weight_scale_inv"},
        {NULL, {TENSORS(MODEL, LONE_SCALE), FP8("")}, "incomplete-layer", "a.weight is missing"},
        {NULL, {OF_DTYPE("BF16"), FP8("")}, "bad-tensor", "must be F8_E4M3"},
        {NULL, {LAYER("a.weight_scale" FOUR_SCALES), FP8("")}, "config-mismatch", "one value"},
        {NULL, {LAYER("a.weight_scale" FOUR_SCALES), BLOCKS("[1,2]")}, "config-mismatch", "[3, 2]"},
        {NULL, {LAYER("a.weight_scale I32 [2,2] 01"), BLOCKS("[2,2]")}, "bad-tensor", "I32"},
        {NULL, {LAYER(LONE_SCALE), BLOCKS("[128]")}, "bad-setting", "two positive"},
        {NULL, {LAYER(LONE_SCALE), BLOCKS("[0,1]")}, "bad-setting", "two positive"},
        {NULL, {LAYER(LONE_SCALE), FLOATS("'strategy':'block'")}, "bad-setting", "block_structure"},
        {NULL,
         {TENSORS(MODEL, "a.weight F8_E4M3 [1,32] 38; a.weight_scale_inv U8 [1,1] 80"),
          CONFIG("'quant_method':'mxfp8'")},
         "",
         NULL},
        {NULL, {MXFP4("F8_E8M0 [1,1] 7f")}, "", NULL},
        {NULL, {MXFP4("F8_E4M3 [1,1] 38")}, "bad-tensor", "must be F8_E8M0"},
        {NULL, {MXFP4("U8 [1,2] 7f")}, "bad-tensor", "calls for [1, 1]"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define DOWN "model.layers.0.mlp.down_proj."

START_TEST(bad_values_are_named_with_their_place) {
    const verdict cases[] = {
        {NULL,
         {LAYER(LONE_SCALE), POKE(MODEL, "a.weight", "7efe000000ff7f"), FP8("")},
         "not-finite",
         "a.weight: 2 of its values are NaN, the first at index 5 (row 1, column 2)"},
        {"mxfp8-compressed", {POKE(MODEL, DOWN "weight", "007f")}, "not-finite", "column 1"},
        {"mxfp4-compressed",
         {POKE(MODEL, DOWN "weight_scale", "7f7f7f7ffeff")},
         "not-finite",
         "1 of its values is NaN, the first at index 5 (row 1, column 1)"},
        {"nvfp4-modelopt", {POKE(MODEL, DOWN "weight_scale", "387f")}, "not-finite", "index 1"},
        {"nvfp4-modelopt",
         {POKE(MODEL, DOWN "weight_scale", "80b8")},
         "negative-scales",
         "1 of its values is negative, the first at index 1"},
        {"nvfp4-modelopt", {POKE(MODEL, DOWN "weight_scale_2", "00*")}, "zero-scales", NULL},
        {"nvfp4-compressed",
         {POKE(MODEL, DOWN "weight_global_scale", "00*")},
         "not-finite",
         "divides every weight"},
        {"nvfp4-compressed", {POKE(MODEL, DOWN "weight_packed", "00*")}, "zero-weights", NULL},
        {"mxfp4-compressed", {POKE(MODEL, DOWN "weight_scale", "00*")}, "zero-scales", "byte 0"},
        {"fp8-tensor", {POKE(MODEL, DOWN "weight_scale_inv", "000080bf")}, "negative-scales", NULL},
        {"fp8-blocks", {POKE(MODEL, DOWN "weight_scale_inv", "0000807f")}, "not-finite", NULL},
        {"fp8-blocks", {POKE(MODEL, DOWN "weight", "80*")}, "zero-weights", "decodes to zero"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define INDEX                                                                                      \
    WRITE("model.safetensors.index.json",                                                          \
          "{'weight_map':{'a.weight':'1.safetensors','a.weight_scale':'2.safetensors'}}")

START_TEST(a_layer_may_lie_in_two_shards) {
    static const float weights[] = {2, 4, -2, 2, 4, -2, 2, 4, -2};
    verdict split = {.edits = {INDEX, FP8(""), TENSORS("1.safetensors", CODES),
                               TENSORS("2.safetensors", LONE_SCALE)}};
    expect_first_weight(split.edits, weights, LENGTH(weights));
    split.edits[3] = (edit){0};
    split.codes = "missing-shard";
    expect_verdicts(&split, 1);
}
END_TEST

START_TEST(the_older_key_of_compressed_tensors_is_read_and_then_removed) {
    enter_scratch_folder();
    sample made = sample_make(
        "fp8-compressed",
        (edit[MAX_EDITS]){REPLACE("config.json", "quantization_config", "compression_config")});
    sample_save(&made, "out");
    qc_checkpoint *checkpoint = open_sound("out");
    expect_fixture_weights(checkpoint, "fp8-compressed");
    qc_checkpoint_close(checkpoint);
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    ck_assert_ptr_null(strstr(text_of(&made.memory, "back/config.json"), "compression_config"));

    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F32 [8,32] ~"),
                                        WRITE("config.json", "{'compression_config':{'n':4}}")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "fp8"}));
    ASSERT_CONTAINS(text_of(&made.memory, "out/config.json"), "compression_config");
    pool_free(&made.memory);
}
END_TEST

START_TEST(a_dense_copy_has_only_what_the_dense_model_has) {
    enter_scratch_folder();
    sample made = sample_make(
        NULL, (edit[MAX_EDITS]){NVFP4("a.input_scale F32 [] " TWO "; a.k_scale F32 [] " TWO
                                      "; v_scale F32 [1] " TWO "; b.q_scale F32 [4] " TWO
                                      "; c.input_scale F32 [] " TWO),
                                OWN_FILE("'quant_algo':'NVFP4'")});
    sample_save(&made, "out");
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    qc_checkpoint *dense = open_sound("back");
    static const char *const kept[] = {"a.weight", "b.q_scale", "c.input_scale"};
    ck_assert_uint_eq(qc_checkpoint_summarize(dense).tensors, LENGTH(kept));
    for (size_t i = 0; i < LENGTH(kept); i++) {
        ck_assert_str_eq(qc_checkpoint_tensor_at(dense, i)->name, kept[i]);
    }
    ck_assert_int_ne(access("back/hf_quant_config.json", F_OK), 0);
    qc_checkpoint_close(dense);
    pool_free(&made.memory);
}
END_TEST

START_TEST(real_configs_are_understood_or_refused_by_name) {
    static const struct {
        const char *folder, *tensors, *codes, *format;
    } real[] = {
        {"fp8-deepseek", CODES "a.weight_scale_inv F32 [1,1] " TWO, "", "fp8"},
        {"fp8-ue8m0", CODES "a.weight_scale_inv F32 [1,1] " TWO, "", "fp8"},
        {"fp8-fp4-experts", CODES "a.weight_scale_inv F8_E8M0 [1,1] 80", "", "fp8"},
        {"fp8-fp4-experts", "a.weight I8 [1,16] 21; a.scale F8_E8M0 [1,1] 80", foreign, NULL},
        {"fp8-tensor", CODES "a.weight_scale_inv BF16 [] 0040", "", "fp8"},
        {"fp8-modelopt", CODES LONE_SCALE, "", "fp8"},
        {"fp8-compressed", CODES "a.weight_scale BF16 [3,1] 0040", "", "fp8"},
        {"nvfp4-compressed", "a.weight_packed" NVFP4_SCALES "a.weight_global_scale F32 [1] " TWO,
         "", "nvfp4"},
        {"mxfp4-gpt-oss", "a_blocks U8 [1,1,1,16] 21; a_scales U8 [1,1,1] 80", "", "mxfp4"},
        {"nf4-nested", "a.weight F32 [2,2] ~", "", "dense"},
        {"nf4-fp4", "a.weight U8 [2,1] 21", "incomplete-layer", NULL},
        {"auto-round", CODES "a.weight_scale_inv F32 [1,1] " TWO, foreign, NULL}};
    for (size_t i = 0; i < LENGTH(real); i++) {
        sample made = sample_make(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, real[i].tensors)});
        const char *text = real_config(&made.memory, real[i].folder, "config.json");
        if (!text) {
            pool_free(&made.memory);
            SKIP_TEST("the third-party configs are not beside the source tree");
        }
        sample_set(&made, "config.json", text, strlen(text));
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, real[i].codes, NULL, i);
        const qc_stored_layer *layer = qc_checkpoint_layer_at(checkpoint, 0);
        ck_assert_pstr_eq(layer ? layer->format : NULL, real[i].format);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

static void write_llama(const char *tensors) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'llama'}"),
                                        TENSORS(MODEL, tensors)});
}

START_TEST(each_written_scheme_is_the_one_that_compressed_tensors_defines) {
    static const struct {
        qc_quantize_options options;
        const char *format, *weights;
        double error;
    } cases[] = {
        {{.format = "fp8"}, "float-quantized", "8,'strategy':'channel'", 0.04},
        {{.format = "fp8", .block_rows = -1}, "float-quantized", "8,'strategy':'tensor'", 0.04},
        {{.format = "fp8", .group_size = 32},
         "float-quantized",
         "8,'strategy':'group','group_size':32",
         0.04},
        {{.format = "fp8", .block_rows = 32},
         "float-quantized",
         "8,'strategy':'block','block_structure':[32,32]",
         0.04},
        {{.format = "mxfp8", .scale_rule = "up"},
         "mxfp8-quantized",
         "8,'strategy':'group','group_size':32,'scale_dtype':'torch.uint8'",
         0.04},
        {{.format = "mxfp4", .scale_rule = "even"},
         "mxfp4-pack-quantized",
         "4,'strategy':'group','group_size':32,'scale_dtype':'torch.uint8'",
         0.15},
        {{.format = "nvfp4"},
         "nvfp4-pack-quantized",
         "4,'strategy':'tensor_group','group_size':16,'scale_dtype':'torch.float8_e4m3fn'",
         0.15}};
    write_llama("layers.0.a.weight BF16 [32,32] ~; layers.1.a.weight BF16 [64,96] ~");
    pool memory = {0};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        qc_conversion_free(quantize_input(cases[i].options));
        expect_config("out/config.json",
                      pool_print(&memory,
                                 "{'model_type':'llama','quantization_config':{'format':'%s',"
                                 "'quant_method':'compressed-tensors','ignore':['lm_head'],"
                                 "'quantization_status':'compressed','config_groups':{'group_0':{"
                                 "'format':'%s','targets':['re:(.*\\\\.)?a$'],"
                                 "'weights':{'type':'float','symmetric':true,'num_bits':%s}}}}}",
                                 cases[i].format, cases[i].format, cases[i].weights));
        dequantize_to_back((qc_dequantize_options){0}, NULL);
        double distance = relative_distance("in", "back", "layers.1.a.weight");
        ck_assert(distance > 0 && distance < cases[i].error);
    }
    pool_free(&memory);
}
END_TEST

START_TEST(a_short_block_of_fp8_gets_a_warning) {
    write_llama("layers.0.a.weight F32 [16,64] ~; layers.0.b.weight F32 [48,64] ~");
    qc_conversion *report =
        quantize_input((qc_quantize_options){.format = "fp8", .block_rows = 32});
    ck_assert_uint_eq(report->warning_count, 1);
    ASSERT_CONTAINS(report->warnings[0], "layers.0.b is short");
    qc_conversion_free(report);
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    double distance = relative_distance("in", "back", "layers.0.b.weight");
    ck_assert(distance > 0 && distance < 0.04);
}
END_TEST

START_TEST(experts_stay_dense_where_transformers_would_misread_them) {
    static const struct {
        qc_quantize_options options;
        bool is_kept;
    } cases[] = {{{.format = "fp8"}, false},
                 {{.format = "fp8", .block_rows = 32}, true},
                 {{.format = "mxfp4"}, false},
                 {{.format = "mxfp8"}, true},
                 {{.format = "nvfp4"}, true}};
    write_llama("layers.0.a.weight F32 [32,32] ~; layers.0.experts.0.w1.weight F32 [32,32] ~");
    pool memory = {0};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        qc_conversion *report = quantize_input(cases[i].options);
        ck_assert((reported(report, "layers.0.experts.0.w1")->kept != NULL) == cases[i].is_kept);
        ck_assert((strstr(text_of(&memory, "out/config.json"), "dense_experts") != NULL) ==
                  cases[i].is_kept);
        qc_conversion_free(report);
    }
    qc_conversion *report = quantize_input((qc_quantize_options){
        .format = "nvfp4", .include = &(const char *){"*"}, .include_count = 1});
    ASSERT_CONTAINS(report->warnings[0], "do not load this with transformers");
    qc_conversion_free(report);
    pool_free(&memory);
}
END_TEST

START_TEST(layers_that_are_fused_share_a_tensor_scale) {
    write_llama(
        "layers.0.q_proj.weight F16 [1,16] 003c; layers.0.k_proj.weight F16 [1,16] 00c4;"
        "layers.0.v_proj.weight F16 [1,16] 0048; layers.0.o_proj.weight F16 [1,16] 0040;"
        "layers.0.gate_proj.weight F16 [1,16] 0040; layers.0.up_proj.weight F16 [1,16] 003c;"
        "layers.1.q_proj.weight F16 [1,16] 003c");
    qc_conversion_free(quantize_input((qc_quantize_options){
        .format = "nvfp4", .skip = &(const char *){"*.v_proj"}, .skip_count = 1}));
    static const struct {
        const char *layer;
        float largest;
    } expected[] = {{"0.q_proj", 4},    {"0.k_proj", 4},  {"0.o_proj", 2},
                    {"0.gate_proj", 2}, {"0.up_proj", 2}, {"1.q_proj", 1}};
    for (size_t i = 0; i < LENGTH(expected); i++) {
        char name[64];
        snprintf(name, sizeof name, "layers.%s.weight_global_scale", expected[i].layer);
        qc_tensor divisor = tensor_in("out", name);
        ck_assert_float_eq_tol(tensor_float(&divisor, 0), 6 * 448 / expected[i].largest, 1e-3F);
        qc_tensor_free(&divisor);
    }
}
END_TEST

/* compressed-tensors stores the reciprocal, so it cannot hold such a scale. */
START_TEST(saving_keeps_a_tensor_scale_that_has_no_reciprocal) {
    volatile float scale = 0x1.fffffep0F;
    while (1 / (1 / scale) == scale) {
        scale = nextafterf(scale, 0);
    }
    write_input(NULL, (edit[MAX_EDITS]){NVFP4(EXPERT),
                                        MIXED(A_IS_NVFP4 ",'b.experts':{'quant_algo':'FP8'}")});
    qc_checkpoint *original = open_sound("in");
    qc_loaded_layer layers[2];
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(original, 0, &layers[0], &error));
    ASSERT_OK(qc_checkpoint_load_layer(original, 1, &layers[1], &error));
    tensor_set_float(qc_loaded_tensor(&layers[0], "tensor_scale"), 0, scale);
    for (size_t count = 1; count <= LENGTH(layers); count++) {
        ASSERT_OK(qc_checkpoint_save(&(qc_save_contents){.layers = layers, .layer_count = count},
                                     &(qc_destination){.path = "out", .replace = true}, &error));
        qc_checkpoint *saved = open_sound("out");
        ck_assert_uint_eq(qc_checkpoint_summarize(saved).layers, count);
        qc_checkpoint_close(saved);
        qc_tensor stored = tensor_in("out", "a.weight_scale_2");
        ck_assert_float_eq(tensor_float(&stored, 0), scale);
        qc_tensor_free(&stored);
    }
    qc_loaded_layer_free(&layers[0]);
    qc_loaded_layer_free(&layers[1]);
    qc_checkpoint_close(original);
}
END_TEST

START_TEST(options_that_cannot_apply_are_refused) {
    static const struct {
        qc_quantize_options options;
        const char *text;
    } cases[] = {{{.format = "q4_k"}, "llama.cpp"},
                 {{.format = "Q4_K_M"}, "llama.cpp"},
                 {{.format = "gguf_mxfp4"}, "llama.cpp"},
                 {{.format = "fp8", .bits = 4}, "which has 8"},
                 {{.format = "fp8", .block_rows = -2}, "--block-rows"},
                 {{.format = "mxfp8", .scale_rule = "even"}, "floor or up"},
                 {{.format = "mxfp4", .block_rows = 2}, "--block-rows does not apply"},
                 {{.format = "nvfp4", .group_size = 32}, "groups of 16"},
                 {{.format = "nf4", .group_size = 48}, "power of two"},
                 {{.format = "nf4", .quant_type = "e2m1"}, "nf4 or fp4"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        qc_conversion *report = NULL;
        qc_error error;
        ASSERT_STATUS(qc_checkpoint_quantize("in", &cases[i].options,
                                             &(qc_destination){.path = "out"}, &report, &error),
                      QC_ERROR_VALUE);
        ASSERT_CONTAINS(error.message, cases[i].text);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(only_the_config_gives_the_blocks_of_fp8,
                     one_tool_multiplies_by_the_tensor_scale_and_the_other_divides,
                     modelopt_is_read_from_either_config, what_is_not_read_is_refused_by_name,
                     the_config_is_held_to_the_tensors, bad_values_are_named_with_their_place,
                     a_layer_may_lie_in_two_shards, a_dense_copy_has_only_what_the_dense_model_has,
                     real_configs_are_understood_or_refused_by_name,
                     the_older_key_of_compressed_tensors_is_read_and_then_removed,
                     each_written_scheme_is_the_one_that_compressed_tensors_defines,
                     a_short_block_of_fp8_gets_a_warning,
                     experts_stay_dense_where_transformers_would_misread_them,
                     layers_that_are_fused_share_a_tensor_scale,
                     saving_keeps_a_tensor_scale_that_has_no_reciprocal,
                     options_that_cannot_apply_are_refused);
}
