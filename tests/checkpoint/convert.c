/* quantize, dequantize and save, through the library. */

#include "base/file.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static const qc_destination out = {.path = "out", .replace = true};

START_TEST(dequantize_gives_the_expected_hashes) {
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(fixtures); i++) {
        qc_conversion *report = NULL;
        qc_error error;
        ASSERT_OK(qc_checkpoint_dequantize(fixture_path(fixtures[i]), &(qc_dequantize_options){0},
                                           &out, &report, &error));
        qc_conversion_free(report);
        qc_checkpoint *dense = open_sound("out");
        expect_fixture_weights(dense, fixtures[i]);
        const qc_stored_tensor *tensor = NULL;
        for (size_t index = 0; (tensor = qc_checkpoint_tensor_at(dense, index)); index++) {
            ck_assert_str_eq(tensor->dtype_name, "F32");
        }
        qc_checkpoint_close(dense);
    }
}
END_TEST

/* The others lose their scales of activations, or are saved in the form in which they load. */
static bool is_saved_as_stored(const char *fixture) {
    return !has_prefix(fixture, "nvfp4-") && !has_prefix(fixture, "fp8-") &&
           strcmp(fixture, "nf4-nested") != 0 && strcmp(fixture, "int-w8a8") != 0;
}

START_TEST(loaded_layers_save_as_an_equal_checkpoint) {
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(fixtures); i++) {
        qc_checkpoint *original = open_sound(fixture_path(fixtures[i]));
        qc_checkpoint_summary before = qc_checkpoint_summarize(original);
        qc_loaded_layer layers[20];
        qc_error error;
        for (size_t index = 0; index < before.layers; index++) {
            ASSERT_OK(qc_checkpoint_load_layer(original, index, &layers[index], &error));
        }
        float value = 3;
        qc_save_contents contents = {layers, before.layers,
                                     &(qc_argument){"extra", vector_view(&value, QC_F32, 1)}, 1,
                                     original};
        qc_destination sharded = {"out", .replace = true, .shard_bytes = 15000};
        ASSERT_OK(qc_checkpoint_save(&contents, &sharded, &error));
        qc_checkpoint *saved = open_sound("out");
        expect_fixture_weights(saved, fixtures[i]);
        qc_checkpoint_summary after = qc_checkpoint_summarize(saved);
        ck_assert_uint_eq(after.layers, before.layers);
        ck_assert(!is_saved_as_stored(fixtures[i]) ||
                  (after.tensors == before.tensors + 1 && after.bytes == before.bytes + 4));
        ck_assert((after.files == 1) == (strcmp(fixtures[i], "orbit-w4a4") == 0));
        for (size_t index = 0; index < before.layers; index++) {
            qc_loaded_layer_free(&layers[index]);
        }
        qc_checkpoint_close(saved);
        qc_checkpoint_close(original);
    }
}
END_TEST

START_TEST(save_refuses_layers_that_would_not_load) {
    enter_scratch_folder();
    qc_checkpoint *gptq = open_sound(fixture_path("gptq-4bit-actorder"));
    qc_checkpoint *sym4 = open_sound(fixture_path("sym4"));
    qc_loaded_layer layers[2];
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(gptq, 1, &layers[0], &error));
    ASSERT_OK(qc_checkpoint_load_layer(sym4, 1, &layers[1], &error));
    qc_save_contents contents = {.layers = layers, .layer_count = 2};
    ASSERT_STATUS(qc_checkpoint_save(&contents, &out, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "one format");
    contents.layer_count = 1;
    layers[0].info.out_features++;
    ASSERT_STATUS(qc_checkpoint_save(&contents, &out, &error), QC_ERROR_SHAPE);
    layers[0].info.out_features--;
    layers[0].info.group_size = -layers[0].info.group_size;
    ASSERT_STATUS(qc_checkpoint_save(&contents, &out, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "give in_features");
    layers[0].info.group_size = -layers[0].info.group_size;
    tensor_set_float(qc_loaded_tensor(&layers[0], "scales"), 0, NAN);
    ASSERT_STATUS(qc_checkpoint_save(&contents, &out, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "NaN");
    tensor_set_float(qc_loaded_tensor(&layers[0], "scales"), 0, 1);
    *(uint8_t *)qc_loaded_tensor(&layers[0], "qzeros")->data = 0x0f;
    ASSERT_STATUS(qc_checkpoint_save(&contents, &out, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "gptq_v2");
    ck_assert(access("out", F_OK) != 0 && access(".out.partial", F_OK) != 0);
    qc_loaded_layer_free(&layers[0]);
    qc_loaded_layer_free(&layers[1]);
    qc_checkpoint_close(gptq);
    qc_checkpoint_close(sym4);
}
END_TEST

START_TEST(reported_error_is_that_of_the_written_file) {
    static const qc_quantize_options cases[] = {
        {"sym4", .bits = 4, .group_size = -1, .scale_rule = "reciprocal"},
        {"gptq", .bits = 3, .group_size = 48},
        {"gptq", .bits = 8, .group_size = -1},
        {"gptq_v2", .bits = 2, .group_size = 16, .asymmetric = true},
        {"dashq", .bits = 5},
        {"orbit", .bits = 3, .activation_bits = 2}};
    write_input(NULL, (edit[MAX_EDITS]){
                          TENSORS(MODEL, "b.0.q.weight F16 [32,96] ~; b.0.q.bias F16 [32] ~; "
                                         "b.0.k.weight F32 [32,64] ~; embed.weight BF16 [3,8] ~")});
    for (size_t i = 0; i < LENGTH(cases); i++) {
        qc_conversion *report = quantize_input(cases[i]);
        dequantize_to_back((qc_dequantize_options){0}, NULL);
        double distance = relative_distance("in", "back", "b.0.q.weight");
        ck_assert_double_eq_tol(reported(report, "b.0.q")->relative_error, distance, 1e-9);
        /* A uniform grid over +-3 sigma errs by 6 / (2^bits - 1) / sqrt(12) sigma. */
        double grid = 6 / (pow(2, cases[i].bits) - 1) / sqrt(12);
        ck_assert_msg(distance > grid / 2 && distance < grid * 1.2, "case %zu: %g", i, distance);
        ck_assert_double_eq(relative_distance("in", "back", "b.0.q.bias"), 0);
        ck_assert_double_eq(relative_distance("in", "out", "embed.weight"), 0);
        qc_conversion_free(report);
    }
}
END_TEST

START_TEST(layers_that_do_not_fit_stay_dense_and_say_what_would) {
    static const struct {
        qc_quantize_options options;
        const char *layer, *advice;
    } cases[] = {
        {{.format = "sym4"}, "b.0.k576", "--group-size 64 would fit"},
        {{.format = "sym4"}, "b.0.odd", "multiple of 8"},
        {{.format = "gptq", .bits = 3},
         "b.0.k576",
         "N = 8 is not a multiple of 32, so 3-bit codes do not fill whole words; --bits 4"},
        {{.format = "gptq"}, "b.0.odd", "K = 1 "},
        {{.format = "gptq", .asymmetric = true}, "b.0.positive", "gptq_v2"},
        {{.format = "gptq_v2"}, "b.1.tiny", ""},
        {{.format = "dashq"}, "b.0.odd", "--group-size 1 would fit"},
        {{.format = "orbit"}, "b.0.odd", "at least 2"},
        {{.format = "orbit"}, "b.0.adaLN_modulation.1", "--group-size 32"}};
    write_input(
        NULL,
        (edit[MAX_EDITS]){TENSORS(
            MODEL, "b.0.fits.weight F16 [32,128] ~; b.0.k576.weight F16 [8,576] ~; b.0.odd.weight "
                   "F16 [3,1] ~;"
                   "b.0.positive.weight F16 [8,128] 003c; b.1.tiny.weight F32 [8,128] 00002000;"
                   "b.0.tiny.weight F16 [8,128] ~; b.0.adaLN_modulation.1.weight F16 [8,96] ~")});
    for (size_t i = 0; i < LENGTH(cases); i++) {
        qc_quantize_options options = cases[i].options;
        /* In the other formats, its weights round to zero. */
        options.skip = (const char *[]){"b.1.tiny"};
        options.skip_count = strcmp(cases[i].layer, "b.1.tiny") != 0;
        qc_conversion *report = quantize_input(options);
        const qc_converted_layer *layer = reported(report, cases[i].layer);
        ck_assert_msg(layer->does_not_fit && !reported(report, "b.0.fits")->kept, "case %zu", i);
        ASSERT_CONTAINS(layer->kept, cases[i].advice);
        ASSERT_CONTAINS(report->warnings[0], "dense");
        char name[64];
        snprintf(name, sizeof name, "%s.weight", cases[i].layer);
        ck_assert_double_eq(relative_distance("in", "out", name), 0);
        qc_conversion_free(report);
    }
}
END_TEST

START_TEST(tied_heads_routers_and_embedders_stay_dense) {
    write_input(
        NULL,
        (edit[MAX_EDITS]){TENSORS(
            MODEL, "wte.weight F16 [8,64] 0130; lm_head.weight F16 [8,64] 0130; "
                   "b.0.mlp.gate.weight F16 [8,64] ~;"
                   "b.0.mlp.experts.0.up.weight F16 [8,64] ~; b.1.mlp.gate.weight F16 [8,64] ~;"
                   "time_embed.linear_1.weight F16 [8,64] ~; b.0.norm1.linear.weight F16 [8,64] ~;"
                   "b.2.experts.down F16 [2,2,2] ~")});
    static const char *const skips[] = {"b.0", "wte", "up"};
    qc_conversion *report =
        quantize_input((qc_quantize_options){"orbit", .skip = skips, .skip_count = 3});
    ASSERT_CONTAINS(reported(report, "lm_head")->kept, "tied");
    ASSERT_CONTAINS(reported(report, "b.0.mlp.gate")->kept, "routes");
    ASSERT_CONTAINS(reported(report, "time_embed.linear_1")->kept, "embedding");
    ck_assert(!reported(report, "b.1.mlp.gate")->kept &&
              !reported(report, "b.0.mlp.experts.0.up")->kept);
    ck_assert_str_eq(reported(report, "b.0.norm1.linear")->info.variant, "adaln");
    static const char *const warnings[] = {"'b.0.*'", "no linear layer", "'*up*'", "stacked"};
    ck_assert_uint_eq(report->warning_count, LENGTH(warnings));
    for (size_t i = 0; i < LENGTH(warnings); i++) {
        ASSERT_CONTAINS(report->warnings[i], warnings[i]);
    }
    qc_conversion_free(report);

    sample untied =
        sample_make(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'tie_word_embeddings':false}")});
    sample_save(&untied, "in");
    report = quantize_input(
        (qc_quantize_options){"gptq", .skip = (const char *[]){"*.gate"}, .skip_count = 1,
                              .include = (const char *[]){"lm_head"}, .include_count = 1});
    ck_assert(!reported(report, "lm_head")->kept && reported(report, "b.1.mlp.gate")->kept);
    const char *config = text_of(&untied.memory, "out/quantize_config.json");
    ASSERT_CONTAINS(config, "\"lm_head\": true");
    ASSERT_CONTAINS(config, "\"-:b\\\\.\\\\d+\\\\.mlp\\\\.gate$\"");
    qc_conversion_free(report);
    pool_free(&untied.memory);
}
END_TEST

START_TEST(config_keeps_its_text_and_sidecar_files_travel) {
    write_input(
        NULL,
        (edit[MAX_EDITS]){
            TENSORS(MODEL, "a.weight F16 [8,8] ~; mask F32 [1] 0000004f; flags BOOL [3] 01"),
            WRITE("config.json",
                  "\xef\xbb\xbf{'theta': 1.0, 'limit': [0.0, Infinity], 'torch_dtype': 'float32'}"),
            WRITE("tokenizer.json", "tokens"), WRITE("1_Pooling/config.json", "pooling"),
            WRITE(".env", "mine")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "gptq_v2"}));
    pool memory = {0};
    ASSERT_CONTAINS(text_of(&memory, "out/config.json"), "\"checkpoint_format\": \"gptq_v2\"");
    dequantize_to_back((qc_dequantize_options){.dtype = QC_F16}, "mask has values too large");
    ck_assert_str_eq(
        text_of(&memory, "back/config.json"),
        "{\n  \"theta\": 1.0,\n  \"limit\": [0.0, Infinity],\n  \"torch_dtype\": \"float16\"\n}\n");
    ck_assert_str_eq(text_of(&memory, "back/tokenizer.json"), "tokens");
    ck_assert_str_eq(text_of(&memory, "back/1_Pooling/config.json"), "pooling");
    ck_assert(access("out/.env", F_OK) != 0 && access("back/quantize_config.json", F_OK) != 0);
    qc_checkpoint *back = open_sound("back");
    ck_assert_str_eq(qc_checkpoint_tensor_at(back, 1)->dtype_name, "BOOL");
    qc_checkpoint_close(back);
    pool_free(&memory);
}
END_TEST

START_TEST(stale_quantization_leaves_the_config_and_modules_keep_their_weights) {
    write_input(NULL, (edit[MAX_EDITS]){
                          TENSORS(MODEL, "a.weight F16 [8,128] ~"),
                          WRITE("config.json",
                                "{'text_config':{'Quantization_Config':{'bits':4},'n':[1]},'z':1}"),
                          WRITE("2_Dense/" MODEL, "weights")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "sym4"}));
    pool memory = {0};
    ck_assert_str_eq(text_of(&memory, "out/config.json"),
                     "{\n  \"text_config\": {\n    \"n\": [1]\n  },\n  \"z\": 1\n}\n");
    ck_assert_str_eq(text_of(&memory, "out/2_Dense/" MODEL), "weights");
    pool_free(&memory);
}
END_TEST

START_TEST(refusals_name_the_cause_and_write_nothing) {
    static const struct {
        const char *tensors;
        qc_quantize_options options;
        qc_status status;
        const char *text;
    } cases[] = {
        {"a.weight F16 [8,64] ~", {.format = "sym4"}, QC_ERROR_SHAPE, "--group-size 64 would fit"},
        {"norm.weight F16 [8] ~", {.format = "sym4"}, QC_ERROR_SHAPE, "no linear layer"},
        {"a.weight F16 [1,128] 0000007e", {.format = "sym4"}, QC_ERROR_CORRUPT, "row 0, column 1"},
        {"a.weight F16 [1,128] ~; a.bias F16 [1] 007e",
         {.format = "sym4"},
         QC_ERROR_CORRUPT,
         "bias[0]"},
        {"a.q_weight I32 [1,1] 00; a.scales F32 [1,1] 01",
         {.format = "gptq"},
         QC_ERROR_STATE,
         "already"},
        {"a.qweight I32 [1,1] 00", {.format = "gptq"}, QC_ERROR_CORRUPT, "qzeros is missing"},
        {"a.trellis I32 [1,1] 00", {.format = "gptq"}, QC_ERROR_UNSUPPORTED, "EXL3"},
        {"", {.format = "dense"}, QC_ERROR_VALUE, "the formats are sym4, gptq, gptq_v2, "},
        {"", {.format = "gptq", .bits = 5}, QC_ERROR_VALUE, "2, 3, 4, 8"},
        {"", {.format = "gptq", .group_size = -2}, QC_ERROR_VALUE, "positive"},
        {"", {.format = "sym4", .asymmetric = true}, QC_ERROR_VALUE, "--asymmetric"},
        {"", {.format = "sym4", .scale_rule = "x"}, QC_ERROR_VALUE, "reciprocal"},
        {"", {.format = "orbit", .activation_bits = 5}, QC_ERROR_VALUE, "--activation-bits"},
        {"", {.format = "orbit", .group_size = -1}, QC_ERROR_VALUE, "AdaLN"}};
    enter_scratch_folder();
    for (size_t i = 0; i < LENGTH(cases); i++) {
        sample made = sample_make(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, cases[i].tensors)});
        sample_save(&made, "in");
        qc_conversion *report = NULL;
        qc_error error;
        ASSERT_STATUS(qc_checkpoint_quantize("in", &cases[i].options, &out, &report, &error),
                      cases[i].status);
        ASSERT_CONTAINS(error.message, cases[i].text);
        ck_assert(!report && access("out", F_OK) != 0 && access(".out.partial", F_OK) != 0);
        pool_free(&made.memory);
    }
}
END_TEST

static bool count_down(void *context, int64_t done, int64_t total, const char *what) {
    ck_assert(done >= 0 && done <= total && what);
    return (*(int *)context)-- > 0;
}

START_TEST(cancelling_at_any_step_leaves_the_old_output) {
    write_input(NULL,
                (edit[MAX_EDITS]){TENSORS(MODEL, "a.weight F16 [8,8] ~; norm.weight F16 [8] ~")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "gptq"}));
    int steps = 0;
    for (qc_status status = QC_ERROR_CANCELLED; status == QC_ERROR_CANCELLED; steps++) {
        ck_assert(access("out/quantize_config.json", F_OK) == 0 &&
                  access(".out.partial", F_OK) != 0);
        int left = steps;
        qc_destination destination = {"out", .replace = true, .progress = {count_down, &left}};
        qc_conversion *report = NULL;
        status = qc_checkpoint_quantize(
            "in", &(qc_quantize_options){"orbit", .bits = 2, .activation_bits = 2}, &destination,
            &report, NULL);
        qc_conversion_free(report);
    }
    ck_assert_int_gt(steps, 10);
    ck_assert(access("out/SHA256SUMS", F_OK) == 0 && access("out/quantize_config.json", F_OK) != 0);
}
END_TEST

static bool die_while_writing(void *context, int64_t done, int64_t total, const char *what) {
    (void)context, (void)total;
    if (done > 0 && strstr(what, ".scales")) {
        raise(SIGKILL);
    }
    return true;
}

START_TEST(a_killed_run_leaves_no_result_and_is_cleared_by_the_next) {
    write_input("dense-bf16", NULL);
    pid_t child = fork();
    if (child == 0) {
        qc_conversion *report = NULL;
        qc_destination destination = {"out", .progress = {die_while_writing, NULL}};
        qc_checkpoint_quantize("in", &(qc_quantize_options){.format = "sym4"}, &destination,
                               &report, NULL);
        _exit(0);
    }
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    ck_assert(access("out", F_OK) != 0);
    qc_checkpoint *leftover = NULL;
    qc_error error;
    ASSERT_STATUS(qc_checkpoint_open(".out.partial/new/" MODEL ".partial", &leftover, &error),
                  QC_ERROR_CORRUPT);
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "sym4"}));
    ck_assert(access(".out.partial", F_OK) != 0);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        dequantize_gives_the_expected_hashes, loaded_layers_save_as_an_equal_checkpoint,
        save_refuses_layers_that_would_not_load, reported_error_is_that_of_the_written_file,
        layers_that_do_not_fit_stay_dense_and_say_what_would,
        tied_heads_routers_and_embedders_stay_dense, config_keeps_its_text_and_sidecar_files_travel,
        stale_quantization_leaves_the_config_and_modules_keep_their_weights,
        refusals_name_the_cause_and_write_nothing, cancelling_at_any_step_leaves_the_old_output,
        a_killed_run_leaves_no_result_and_is_cleared_by_the_next);
}
