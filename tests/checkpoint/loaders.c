/* What quantize and dequantize write is what each format's own loader takes. studies/loaders.py
 * checks the same against the loaders themselves. */
#include "base/file.h"
#include "base/json.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <stdlib.h>

#define LLAMA WRITE("config.json", "{'model_type':'llama'}")
#define SQUARE ".weight F16 [32,32] ~;"
#define TWO_BLOCKS                                                                                 \
    "model.layers.1.mlp.up" SQUARE "model.layers.1.mlp.down" SQUARE                                \
    "model.layers.11.mlp.up" SQUARE "model.layers.11.mlp.down" SQUARE

/* One of the settings that transformers reads, as compact JSON; "" if it is absent. */
static const char *written_setting(pool *memory, const char *key) {
    cJSON *config = cJSON_Parse(text_of(memory, "out/config.json"));
    char *text = cJSON_PrintUnformatted(
        cJSON_GetObjectItem(cJSON_GetObjectItem(config, "quantization_config"), key));
    const char *copy = pool_print(memory, "%s", text ? text : "");
    cJSON_free(text);
    cJSON_Delete(config);
    return copy;
}

static const char *converted_layers(pool *memory, const qc_conversion *report) {
    const char *names = "";
    for (size_t i = 0; i < report->layer_count; i++) {
        if (!report->layers[i].kept) {
            names = pool_print(memory, "%s%s ", names, report->layers[i].info.name);
        }
    }
    return names;
}

START_TEST(gptq_quantizes_exactly_what_transformers_converts) {
    static const struct {
        const char *tensors, *skip, *include;
        const char *converted, *modules, *block_name;
    } cases[] = {
        {"model.layers.0.up" SQUARE "lm_head" SQUARE "model.project_in" SQUARE
         "vision_tower.layers.0.up" SQUARE,
         NULL, NULL, "model.layers.0.up ", "", ""},
        {TWO_BLOCKS, "*.down", NULL, "model.layers.1.mlp.up model.layers.11.mlp.up ",
         "[[\"mlp.up\"]]", ""},
        {TWO_BLOCKS, "*.11.mlp.up", NULL,
         "model.layers.1.mlp.down model.layers.1.mlp.up model.layers.11.mlp.down ",
         "[[\"layers.1.mlp.up\",\"mlp.down\"]]", ""},
        {"h.0.up" SQUARE "h.0.gate_up" SQUARE, "*gate_up", NULL, "h.0.up ", "[[\"h.0.up\"]]", ""},
        {"h.0.up" SQUARE "h.0.conv.weight F16 [2,2,2,2] ~", NULL, NULL, "h.0.up ", "[[\"up\"]]",
         ""},
        {"layers.0.q" SQUARE "layers.0.mlp.gate" SQUARE "layers.0.mlp.experts.0.up" SQUARE
         "layers.0.mlp.shared_expert.up" SQUARE,
         NULL, NULL, "layers.0.mlp.shared_expert.up layers.0.q ",
         "[[\"mlp.shared_expert.up\",\"q\"]]", ""},
        {"layers.0.mlp.gate" SQUARE "layers.0.mlp.experts.0.up" SQUARE, NULL, "*.experts.*",
         "layers.0.mlp.experts.0.up ", "[[\"mlp.experts.0.up\"]]", ""},
        {"layers.0.q" SQUARE "layers.0.dt_proj" SQUARE "layers.0.a.out_proj" SQUARE
         "layers.0.a.in_proj_weight F16 [96,32] ~",
         NULL, NULL, "layers.0.q ", "[[\"q\"]]", ""},
        {"layers.0.q" SQUARE "layers.0.k.weight F16 [32,40] ~; layers.0.v.weight F16 [8,32] ~",
         NULL, NULL, "layers.0.q ", "[[\"q\"]]", ""},
        {"encoder.layer.0.dense" SQUARE "pooler.dense" SQUARE, NULL, NULL, "encoder.layer.0.dense ",
         "[[\"layer.0.dense\"]]", "\"\""},
        {"model.layers.0.up" SQUARE "lm_head" SQUARE, NULL, "lm_head", "lm_head model.layers.0.up ",
         "[[\"lm_head\",\"up\"]]", "\"\""}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        write_input(NULL, (edit[MAX_EDITS]){LLAMA, TENSORS(MODEL, cases[i].tensors)});
        qc_conversion *report =
            quantize_input((qc_quantize_options){.format = i % 2 ? "gptq" : "gptq_v2",
                                                 .skip = &cases[i].skip,
                                                 .skip_count = cases[i].skip != NULL,
                                                 .include = &cases[i].include,
                                                 .include_count = cases[i].include != NULL});
        pool memory = {0};
        ck_assert_str_eq(converted_layers(&memory, report), cases[i].converted);
        ck_assert_str_eq(written_setting(&memory, "modules_in_block_to_quantize"),
                         cases[i].modules);
        ck_assert_str_eq(written_setting(&memory, "block_name_to_quantize"), cases[i].block_name);
        pool_free(&memory);
        qc_conversion_free(report);
    }
}
END_TEST

START_TEST(gptq_groups_divide_every_layer_unless_a_size_is_given) {
    static const struct {
        int k;
        int64_t asked;
        const char *written;
    } cases[] = {
        {384, 0, "128"}, {576, 0, "64"}, {96, 0, "32"}, {576, 128, "128"}, {256, -1, "-1"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        pool memory = {0};
        const char *tensors = pool_print(
            &memory, "h.0.a.weight F16 [16,256] ~; h.0.b.weight F16 [16,%d] ~", cases[i].k);
        write_input(NULL, (edit[MAX_EDITS]){LLAMA, TENSORS(MODEL, tensors)});
        qc_conversion_free(
            quantize_input((qc_quantize_options){"gptq", .group_size = cases[i].asked}));
        ck_assert_str_eq(written_setting(&memory, "group_size"), cases[i].written);
        ck_assert_str_eq(written_setting(&memory, "dynamic"), "");
        pool_free(&memory);
    }
}
END_TEST

START_TEST(gptq_leaves_dense_what_one_model_cannot_load) {
    static const struct {
        const char *config, *converted;
    } cases[] = {{"{'model_type':'gpt2'}", "h.0.c_fc h.0.out_proj "},
                 {"{'model_type':'mamba2'}", "h.0.c_fc h.0.c_proj "},
                 {"{'model_type':'llama'}", "h.0.c_fc h.0.c_proj h.0.out_proj "},
                 {"{'model_type':'falcon'}", "h.0.c_fc "}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", cases[i].config),
                                            TENSORS(MODEL, "h.0.c_fc" SQUARE "h.0.c_proj" SQUARE
                                                           "h.0.out_proj" SQUARE)});
        qc_conversion *report = quantize_input((qc_quantize_options){
            "gptq", .include = (const char *[]){"*.c_fc"}, .include_count = 1});
        pool memory = {0};
        ck_assert_str_eq(converted_layers(&memory, report), cases[i].converted);
        pool_free(&memory);
        qc_conversion_free(report);
    }
}
END_TEST

START_TEST(a_tied_head_is_written_out_for_loaders_that_do_not_tie) {
    static const char *const formats[] = {"gptq", "sym4", "dashq", "orbit"};
    for (size_t i = 0; i < LENGTH(formats); i++) {
        write_input(
            NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'architectures':['LlamaForCausalLM']}"),
                                    TENSORS(MODEL, "model.layers.0.up.weight F16 [8,128] ~;"
                                                   "model.embed_tokens.weight F16 [5,128] ~")});
        qc_conversion_free(quantize_input((qc_quantize_options){.format = formats[i]}));
        qc_checkpoint *written = open_sound("out");
        qc_tensor head = {0};
        qc_tensor embedding = tensor_in("in", "model.embed_tokens.weight");
        bool has_head = qc_checkpoint_load_tensor(written, "lm_head.weight", &head, NULL) == QC_OK;
        ck_assert(has_head == (strcmp(formats[i], "gptq") != 0));
        if (has_head) {
            ck_assert(tensor_same_shape(&head, &embedding));
            ck_assert_mem_eq(head.data, embedding.data, qc_tensor_bytes(&embedding));
        }
        qc_tensor_free(&head);
        qc_tensor_free(&embedding);
        qc_checkpoint_close(written);
    }
}
END_TEST

START_TEST(dashq_names_the_class_of_a_model_with_images) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'vision_config':{}}"),
                                        TENSORS(MODEL, "a" SQUARE)});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "dashq"}));
    pool memory = {0};
    ASSERT_CONTAINS(text_of(&memory, "out/dashq_config.json"),
                    "\"model_class\": \"image_text_to_text\"");
    pool_free(&memory);
}
END_TEST

#define CONV1D(parent)                                                                             \
    parent ".c_attn.weight F32 [32,96] ~;" parent ".c_attn.bias F32 [96] ~;" parent ".c_"          \
           "proj" SQUARE
#define LINEAR(parent)                                                                             \
    parent ".c_attn.weight F32 [96,32] ~;" parent ".c_attn.bias F32 [96] ~;" parent ".c_"          \
           "proj" SQUARE

static const struct {
    const char *config, *tensors;
    bool config_tells; /* which layers are Conv1D */
} layouts[] = {{"{'model_type':'gpt2'}", CONV1D("h.0"), true},
               {"{'model_type':'gpt-sw3'}", CONV1D("h.0"), true},
               {"{'model_type':'openai-gpt'}", CONV1D("h.0"), true},
               {"{'model_type':'imagegpt'}", CONV1D("h.0"), true},
               {"{'model_type':'decision_transformer'}", CONV1D("encoder.h.0"), true},
               {"{'model_type':'clvp'}", CONV1D("speech_decoder_model.layers.0"), true},
               {"{'model_type':'gpt_bigcode'}", LINEAR("h.0"), true},
               {"{'model_type':'encoder-decoder','encoder':{'model_type':'gpt_bigcode'},"
                "'decoder':{'model_type':'gpt2'}}",
                LINEAR("encoder.h.0") CONV1D("decoder.transformer.h.0"), true},
               {"{'model_type':'x','a':{'text_config':{'model_type':'gpt2'}}}",
                CONV1D("lm.h.0") LINEAR("visual.blocks.0"), true},
               {"{'model_type':'remote'}", CONV1D("h.0"), false},
               {"{}", CONV1D("h.0"), false}};

static void expect_weights_near(const char *from, const char *to) {
    qc_checkpoint *original = NULL;
    qc_error error;
    ASSERT_OK(qc_checkpoint_open(from, &original, &error));
    const qc_stored_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = qc_checkpoint_tensor_at(original, i)); i++) {
        /* 4-bit codes move a matrix by about 12%, and a transpose by 141%. */
        double distance = relative_distance(from, to, tensor->name);
        ck_assert_msg(distance < 0.2, "%s moved by %g", tensor->name, distance);
    }
    qc_checkpoint_close(original);
}

START_TEST(a_round_trip_keeps_conv1d_and_linear_as_they_were) {
    static const char *const formats[] = {"gptq", "sym4", "dashq", "orbit"};
    static const char *const skips[] = {"*.c_attn", "*.c_proj"};
    for (size_t i = 0; i < 3 * LENGTH(layouts); i++) {
        write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", layouts[i / 3].config),
                                            TENSORS(MODEL, layouts[i / 3].tensors)});
        qc_conversion_free(
            quantize_input((qc_quantize_options){formats[i % LENGTH(formats)], .group_size = 32,
                                                 .skip = skips + i % 3, .skip_count = i % 3 < 2}));
        dequantize_to_back((qc_dequantize_options){0}, NULL);
        expect_weights_near("in", "back");
    }
}
END_TEST

/* As in another program's checkpoint, which has no list of Conv1D layers. */
static void hide_conv1d_list(void) {
    char *bytes = NULL;
    size_t size = 0;
    qc_error error;
    ASSERT_OK(file_read("out/" MODEL, 1 << 20, &bytes, &size, &error));
    char *key = memmem(bytes, size, "conv1d_layers", strlen("conv1d_layers"));
    if (key) {
        *key = '_';
    }
    sample made = {0};
    sample_set(&made, MODEL, bytes, size);
    sample_save(&made, "out");
    pool_free(&made.memory);
    free(bytes);
}

START_TEST(conv1d_is_known_from_the_config_or_else_from_the_option) {
    for (size_t i = 0; i < LENGTH(layouts); i++) {
        write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", layouts[i].config),
                                            TENSORS(MODEL, layouts[i].tensors)});
        qc_conversion_free(quantize_input((qc_quantize_options){.format = "dashq"}));
        hide_conv1d_list();
        if (strcmp(layouts[i].config, "{}") == 0) {
            dequantize_to_back((qc_dequantize_options){0}, "--conv1d");
        }
        dequantize_to_back((qc_dequantize_options){.conv1d = !layouts[i].config_tells}, NULL);
        expect_weights_near("in", "back");
    }
}
END_TEST

/* data/released/ holds a GPT-2 as the first release quantized it: with lm_head converted, no list
 * of modules or of Conv1D layers, and a skipped layer whose first weight is NaN. */
START_TEST(checkpoints_of_the_first_release_dequantize_whole) {
    static const char *const folders[] = {"released/gptq", "released/gptq_v2", "released/sym4",
                                          "released/dashq", "released/orbit"};
    static const char *const weights[] = {"lm_head.weight", "transformer.h.0.attn.c_attn.weight",
                                          "transformer.h.0.attn.c_proj.weight",
                                          "transformer.h.0.mlp.c_proj.weight"};
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(folders); i++) {
        qc_conversion *report = NULL;
        qc_error error;
        ASSERT_OK(qc_checkpoint_dequantize(fixture_path(folders[i]), &(qc_dequantize_options){0},
                                           &(qc_destination){"back", .replace = true}, &report,
                                           &error));
        qc_conversion_free(report);
        const char *dense = fixture_path("released/dense");
        for (size_t j = 0; j < LENGTH(weights); j++) {
            double distance = relative_distance(dense, "back", weights[j]);
            ck_assert_msg(distance > 0.05 && distance < 0.15, "%s: %g", weights[j], distance);
        }
        qc_tensor before = tensor_in(dense, "transformer.h.0.mlp.c_fc.weight");
        qc_tensor after = tensor_in("back", "transformer.h.0.mlp.c_fc.weight");
        ck_assert(tensor_same_shape(&before, &after) && isnan(tensor_float(&after, 0)));
        for (int64_t j = 1; j < qc_tensor_count(&before); j++) {
            ck_assert_float_eq(tensor_float(&after, j), tensor_float(&before, j));
        }
        qc_tensor_free(&before);
        qc_tensor_free(&after);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(gptq_quantizes_exactly_what_transformers_converts,
                     gptq_groups_divide_every_layer_unless_a_size_is_given,
                     gptq_leaves_dense_what_one_model_cannot_load,
                     a_tied_head_is_written_out_for_loaders_that_do_not_tie,
                     dashq_names_the_class_of_a_model_with_images,
                     a_round_trip_keeps_conv1d_and_linear_as_they_were,
                     conv1d_is_known_from_the_config_or_else_from_the_option,
                     checkpoints_of_the_first_release_dequantize_whole);
}
