/* The integers of compressed-tensors, and that library's config. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#define CONFIG(members)                                                                            \
    WRITE("config.json",                                                                           \
          "{'quantization_config':{'quant_method':'compressed-tensors'," members "}}")
#define GROUP(name, targets, weights) "'" name "':{'targets':[" targets "],'weights':{" weights "}}"
#define GROUPS(format, groups) "'format':'" format "','config_groups':{" groups "}"
#define ONE_GROUP(format, weights) GROUPS(format, GROUP("g", "'Linear'", weights))
#define PACKED_AS(weights) CONFIG(ONE_GROUP("pack-quantized", weights))
#define BYTES_AS(weights) CONFIG(ONE_GROUP("int-quantized", weights))

/* N = 2 and K = 4 at 4 bits, so half of each word is padding. The codes are -8, -7, 0 and 7. */
#define W4 "'num_bits':4,'group_size':2"
#define CODES "m.a.weight_packed I32 [2,1] 10f8ffff;"
#define SIZES "m.a.weight_shape I64 [2] 02000000000000000400000000000000;"
#define SCALES "m.a.weight_scale F16 [2,2] 003c0040;" /* 1, 2 */
#define PACKED TENSORS(MODEL, CODES SIZES SCALES)
#define PACKED_WITH(more) TENSORS(MODEL, CODES SIZES SCALES more)
#define BYTES "m.a.weight I8 [2,4] f8f90007;"
#define G_IDX(hex) "m.a.weight_g_idx I32 [4] " hex

START_TEST(every_way_to_store_a_layer_gives_its_weights) {
    static const struct {
        edit edits[MAX_EDITS];
        float weights[8];
    } cases[] = {
        {{PACKED, PACKED_AS(W4)}, {-8, -7, 0, 14, -8, -7, 0, 14}},
        {{TENSORS(MODEL, BYTES SCALES), BYTES_AS(W4)}, {-8, -7, 0, 14, -8, -7, 0, 14}},
        {{TENSORS(MODEL, BYTES SCALES), CONFIG(ONE_GROUP("naive-quantized", "'group_size':2"))},
         {-8, -7, 0, 14, -8, -7, 0, 14}},
        /* The zero points are 1 and -2 in the first row, and 0 and 7 in the second. */
        {{PACKED_WITH("m.a.weight_zero_point I32 [1,2] 89000000f6000000"),
          PACKED_AS(W4 ",'symmetric':false")},
         {-9, -8, 4, 18, -8, -7, -14, 0}},
        {{PACKED_WITH("m.a.weight_zero_point I8 [2,2] 01fe0007"),
          PACKED_AS(W4 ",'symmetric':false")},
         {-9, -8, 4, 18, -8, -7, -14, 0}},
        {{TENSORS(MODEL, BYTES "m.a.weight_scale F32 [] 00000040; m.a.weight_zero_point I8 [1] ff"),
          BYTES_AS("'symmetric':false")},
         {-14, -12, 2, 16, -14, -12, 2, 16}},
        {{PACKED_WITH(G_IDX("0100000000000000")), PACKED_AS(W4 ",'actorder':true")},
         {-16, -7, 0, 7, -16, -7, 0, 7}},
        {{PACKED_WITH(G_IDX("ff")), PACKED_AS(W4 ",'actorder':'group'")},
         {-8, -7, 0, 14, -8, -7, 0, 14}}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        expect_first_weight(cases[i].edits, cases[i].weights, LENGTH(cases[i].weights));
    }
}
END_TEST

#define RIGHT(targets) GROUP("right", targets, W4)
#define WRONG(targets) GROUP("wrong", targets, "'num_bits':4,'group_size':4")
#define TWO_GROUPS(first, second) CONFIG(GROUPS("pack-quantized", first "," second))
#define IGNORING(targets) CONFIG(ONE_GROUP("pack-quantized", W4) ",'ignore':[" targets "]")

START_TEST(a_name_wins_over_sorted_patterns_and_those_over_a_class) {
    static const verdict cases[] = {
        {NULL, {PACKED, TWO_GROUPS(WRONG("'re:m'"), RIGHT("'m.a'"))}, "", NULL},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'re:m'"), RIGHT("'re:.*a'"))}, "", NULL},
        {NULL, {PACKED, TWO_GROUPS(RIGHT("'re:m'"), WRONG("'re:.*a'"))}, "config-mismatch", NULL},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'Linear'"), RIGHT("'re:m'"))}, "", NULL},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'re:a','m','a'"), RIGHT("'Linear'"))}, "", NULL},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'Embedding'"), RIGHT("'FalconLinear'"))}, "", NULL},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'m.a'"), RIGHT("'m.a'"))}, "duplicate-name", "right"},
        {NULL, {PACKED, TWO_GROUPS(WRONG("'b'"), RIGHT("'c'"))}, "config-mismatch", "no group"},
        {NULL, {PACKED, IGNORING("'re:.*a$'")}, "config-mismatch", "`ignore` has re:.*a$"},
        {NULL, {PACKED, IGNORING("'m','re:a'")}, "", NULL},
        {NULL, {PACKED, IGNORING("'re:('")}, "bad-pattern", NULL},
        {NULL, {PACKED, IGNORING("3")}, "bad-setting", "list of strings"},
        {NULL, {PACKED_WITH("m.b.weight F16 [2,4] ~"), PACKED_AS(W4)}, "", NULL},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define WITH(members) CONFIG(ONE_GROUP("pack-quantized", W4) "," members)

START_TEST(what_is_not_read_is_refused_by_name) {
    static const char *const foreign = "unsupported-format";
    const verdict cases[] = {
        {NULL, {PACKED, CONFIG(ONE_GROUP("marlin-24", W4))}, foreign, "marlin-24"},
        {NULL, {PACKED, PACKED_AS("'num_bits':3")}, foreign, "num_bits is 3"},
        {NULL, {PACKED, PACKED_AS("'strategy':'block'")}, foreign, "block"},
        {NULL, {PACKED, PACKED_AS("'strategy':'token'")}, foreign, "token"},
        {NULL, {PACKED, PACKED_AS("'type':'codebook'")}, foreign, "codebook"},
        {NULL, {PACKED, CONFIG(GROUPS("pack-quantized", "'W4A16':['Linear']"))}, foreign, "W4A16"},
        {NULL, {PACKED, WITH("'sparsity_config':{'format':'sparse-bitmask'}")}, foreign, "bitmask"},
        {NULL, {PACKED, WITH("'sparsity_config':{'format':'dense'}")}, "", NULL},
        {NULL, {PACKED, WITH("'transform_config':{'config_groups':{}}")}, "rotated-weights", NULL},
        {NULL,
         {TENSORS(MODEL, "m.a.weight F16 [2,4] ~;" SCALES), CONFIG(ONE_GROUP("dense", W4))},
         foreign,
         "\"dense\""},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(the_config_is_held_to_the_tensors) {
    static const char *const incomplete = "incomplete-layer";
    const verdict cases[] = {
        {NULL, {PACKED}, "missing-file", "quantization_config is missing"},
        {NULL, {PACKED, WRITE("config.json", "{")}, "bad-json", NULL},
        {NULL, {TENSORS(MODEL, CODES SCALES), PACKED_AS(W4)}, incomplete, "weight_shape"},
        {NULL, {TENSORS(MODEL, SIZES SCALES), PACKED_AS(W4)}, incomplete, "weight_packed"},
        {NULL, {TENSORS(MODEL, BYTES), BYTES_AS(W4)}, incomplete, "weight_scale"},
        {NULL, {PACKED, PACKED_AS(W4 ",'actorder':'dynamic'")}, incomplete, "weight_g_idx"},
        {NULL, {PACKED, PACKED_AS(W4 ",'actorder':'static'")}, "", NULL},
        {NULL, {PACKED, PACKED_AS(W4 ",'actorder':'rows'")}, "bad-setting", "rows"},
        {NULL, {PACKED, PACKED_AS(W4 ",'symmetric':false")}, "", NULL},
        {NULL,
         {PACKED, CONFIG(ONE_GROUP("pack-quantized", W4 ",'symmetric':false") ",'version':'0.13'")},
         incomplete,
         "weight_zero_point"},
        {NULL, {PACKED, PACKED_AS("'num_bits':4,'group_size':-1")}, "config-mismatch", "[2, 1]"},
        {NULL, {PACKED, PACKED_AS("'num_bits':4,'group_size':3")}, "config-mismatch", "K is 4"},
        {NULL, {PACKED, PACKED_AS("'num_bits':4")}, "config-mismatch", "one value"},
        {NULL, {PACKED, PACKED_AS("'strategy':'group'")}, "bad-setting", "needs a positive"},
        {NULL, {PACKED, PACKED_AS(W4 ",'type':'float'")}, "bad-setting", "cannot hold"},
        {NULL,
         {PACKED, POKE(MODEL, "m.a.weight_shape", "ff*"), PACKED_AS(W4)},
         "config-mismatch",
         "N = -1"},
        {NULL, {PACKED_WITH("m.a.weight F16 [2,4] ~"), PACKED_AS(W4)}, "mixed-layer", NULL},
        {NULL, {PACKED_WITH(G_IDX("00")), PACKED_AS(W4)}, "bad-g-idx", "more than its 2"},
        {NULL, {PACKED_WITH(G_IDX("02000000")), PACKED_AS(W4)}, "bad-g-idx", "out of range"},
        {NULL,
         {TENSORS(MODEL, "m.a.weight I8 [2,4] 0008;" SCALES), BYTES_AS(W4)},
         "config-mismatch",
         "holds 8 at index 1"},
        {NULL,
         {PACKED, POKE(MODEL, "m.a.weight_scale", "007c"), PACKED_AS(W4)},
         "not-finite",
         NULL},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(a_dense_copy_has_no_scales_of_activations) {
    enter_scratch_folder();
    sample made = sample_make(
        NULL, (edit[MAX_EDITS]){TENSORS(MODEL, BYTES SCALES "m.a.input_scale F16 [1] 003c;"
                                                            "m.a.input_zero_point I8 [1] 00"),
                                BYTES_AS(W4)});
    sample_save(&made, "out");
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    qc_checkpoint *dense = open_sound("back");
    ck_assert_uint_eq(qc_checkpoint_summarize(dense).tensors, 1);
    qc_checkpoint_close(dense);
    pool_free(&made.memory);
}
END_TEST

START_TEST(the_written_config_names_quantized_and_dense_layers) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'llava'}"),
                                        TENSORS(MODEL, "model.layers.0.up.weight BF16 [8,64] ~;"
                                                       "model.layers.1.up.weight BF16 [8,64] ~;"
                                                       "model.layers.0.fc.weight BF16 [8,192] ~;"
                                                       "model.layers.1.fc.weight BF16 [8,192] ~;"
                                                       "tower.blocks.0.up.weight BF16 [8,64] ~")});
    const char *skip = "*.1.fc";
    qc_conversion_free(quantize_input((qc_quantize_options){
        .format = "int", .bits = 8, .asymmetric = true, .skip = &skip, .skip_count = 1}));
    expect_config("out/config.json",
                  "{'model_type':'llava','quantization_config':{"
                  "'quant_method':'compressed-tensors','format':'pack-quantized',"
                  "'quantization_status':'compressed','config_groups':{'group_0':{"
                  "'format':'pack-quantized','targets':["
                  "'re:(.*\\\\.)?fc$','re:(.*\\\\.)?up$'],"
                  "'weights':{'type':'int','num_bits':8,'symmetric':false,'strategy':'group',"
                  "'group_size':64}}},'ignore':['lm_head','re:(.*\\\\.)?blocks\\\\.\\\\d+\\\\.up$',"
                  "'re:(.*\\\\.)?layers\\\\.1\\\\.fc$']}}");
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    double distance = relative_distance("in", "back", "model.layers.0.fc.weight");
    ck_assert(distance > 0 && distance < 0.02);
}
END_TEST

START_TEST(a_model_without_a_config_gets_one) {
    write_input(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F32 [3,5] ~;"
                                                       "b.a.weight F32 [3,7] ~")});
    qc_conversion *report =
        quantize_input((qc_quantize_options){.format = "int", .group_size = -1});
    /* A word and a scale for each row, and two sizes. */
    ck_assert_int_eq(reported(report, "a")->info.bytes, 3 * 4 + 3 * 4 + 2 * 8);
    qc_conversion_free(report);
    pool memory = {0};
    ASSERT_CONTAINS(text_of(&memory, "out/config.json"), "\"strategy\": \"channel\"");
    pool_free(&memory);
}
END_TEST

START_TEST(conv1d_stays_dense_unless_it_is_asked_for) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'gpt2'}"),
                                        TENSORS(MODEL, "h.0.c_fc.weight F32 [32,64] ~;"
                                                       "h.0.adapter.weight F32 [8,32] ~")});
    qc_conversion *report = quantize_input((qc_quantize_options){.format = "int"});
    ASSERT_CONTAINS(reported(report, "h.0.c_fc")->kept, "Conv1D");
    qc_conversion_free(report);
    const char *include = "*.c_*";
    qc_conversion_free(quantize_input(
        (qc_quantize_options){.format = "int", .include = &include, .include_count = 1}));
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    double distance = relative_distance("in", "back", "h.0.c_fc.weight");
    ck_assert(distance > 0 && distance < 0.2);
}
END_TEST

START_TEST(experts_are_converted_as_transformers_expects) {
    write_input(NULL,
                (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'mixtral'}"),
                                  TENSORS(MODEL, "layers.0.experts.0.w1.weight F32 [8,32] ~")});
    for (int asymmetric = 0; asymmetric < 2; asymmetric++) {
        qc_conversion *report =
            quantize_input((qc_quantize_options){.format = "int", .asymmetric = asymmetric});
        ck_assert_ptr_null(report->layers[0].kept);
        ck_assert_uint_eq(report->warning_count, asymmetric);
        qc_conversion_free(report);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        every_way_to_store_a_layer_gives_its_weights,
        a_name_wins_over_sorted_patterns_and_those_over_a_class,
        what_is_not_read_is_refused_by_name, the_config_is_held_to_the_tensors,
        a_dense_copy_has_no_scales_of_activations,
        the_written_config_names_quantized_and_dense_layers, a_model_without_a_config_gets_one,
        experts_are_converted_as_transformers_expects, conv1d_stays_dense_unless_it_is_asked_for);
}
