/* The 4-bit layers of bitsandbytes. */
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

#define DOWN "model.layers.0.mlp.down_proj.weight"
#define STATE DOWN ".quant_state.bitsandbytes__nf4"
/* The new text must be as long as the old, since it is a tensor's data. */
#define IN_STATE(old, with) REPLACE(MODEL, old, with)
#define RENAME(suffix) REPLACE(MODEL, DOWN suffix, "other" suffix "_")

static const char foreign[] = "unsupported-format";

START_TEST(a_layer_is_held_to_its_own_json) {
    const verdict cases[] = {
        {"nf4-nested", {POKE(MODEL, STATE, "5b")}, "bad-json", STATE},
        {"nf4-nested", {IN_STATE("[128, 192]", "[2,64,192]")}, foreign, "[2,64,192]"},
        {"nf4-nested", {IN_STATE("[128, 192]", "[128, 190]")}, "bad-tensor", "12288 bytes"},
        {"nf4-nested", {IN_STATE("[128, 192]", "[128, -92]")}, "bad-setting", "shape"},
        {"nf4-nested", {IN_STATE("\"blocksize\"", "\"blocksiz_\"")}, "bad-setting", "blocksize"},
        {"nf4-nested", {IN_STATE("size\": 64", "size\": 48")}, "bad-tensor", "groups of 48"},
        {"nf4-nested", {IN_STATE("size\": 64", "size\": 32")}, "bad-tensor", "absmax"},
        {"nf4-nested", {IN_STATE("size\": 256", "size\":   0")}, "bad-setting", "positive"},
        {"nf4-nested", {IN_STATE("\"float32\"", "\"float16\"")}, foreign, "nested_dtype"},
        {"nf4-nested", {IN_STATE("nested_offset", "nested_offse_")}, "bad-setting", "finite"},
        {"nf4-nested", {IN_STATE(": \"nf4\"", ": \"fp4\"")}, "config-mismatch", "name says nf4"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define CONFIG(members) WRITE("config.json", "{'quantization_config':{" members "}}")

START_TEST(faults_of_the_tensors_and_the_config_are_named) {
    const verdict cases[] = {
        {"nf4-nested", {RENAME(".nested_absmax")}, "incomplete-layer", "nested_absmax"},
        {"nf4-bf16-storage", {RENAME(".quant_state")}, "incomplete-layer", "quant_state"},
        {"nf4-fp4", {POKE(MODEL, DOWN ".quant_map", "0000803f")}, foreign, "code 0 the value 1"},
        {"nf4-fp4", {POKE(MODEL, DOWN ".absmax", "0000c07f")}, "not-finite", "index 0"},
        {"nf4-fp4", {POKE(MODEL, DOWN ".absmax", "000080bf")}, "negative-scales", NULL},
        {"nf4-fp4", {POKE(MODEL, DOWN, "00*")}, "zero-weights", NULL},
        {"nf4-nested", {POKE(MODEL, DOWN ".nested_absmax", "0000807f")}, "not-finite", NULL},
        {"nf4-bf16-storage", {POKE(MODEL, DOWN, "ffff")}, "", NULL},
        {"nf4-fp4", {CONFIG("'load_in_4bit':true")}, "", NULL},
        {"nf4-fp4", {CONFIG("'quant_method':'bitsandbytes','load_in_8bit':true")}, foreign, "int8"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(codes_labelled_as_floats_are_never_a_dense_layer) {
    static const verdict cases[] = {
        {"nf4-bf16-storage", {REMOVE("config.json")}, foreign, "bitsandbytes (4-bit)"},
        {"nf4-bf16-storage",
         {TENSORS(MODEL, "a.weight BF16 [8,1] ~")},
         "incomplete-layer",
         "codes"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        sample made = sample_make(cases[i].fixture, cases[i].edits);
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, cases[i].codes, cases[i].text, i);
        const qc_stored_layer *layer = NULL;
        for (size_t index = 0; (layer = qc_checkpoint_layer_at(checkpoint, index)); index++) {
            ck_assert_str_eq(layer->name, "lm_head");
        }
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

START_TEST(what_is_written_describes_itself_as_bitsandbytes_does) {
    write_input(NULL, (edit[MAX_EDITS]){WRITE("config.json", "{'model_type':'whisper'}"),
                                        TENSORS(MODEL, "layers.0.fc.weight BF16 [5,21] ~;"
                                                       "layers.1.fc.weight BF16 [5,21] ~")});
    qc_conversion_free(quantize_input((qc_quantize_options){.format = "nf4",
                                                            .group_size = 32,
                                                            .quant_type = "fp4",
                                                            .skip = &(const char *){"*.1.fc"},
                                                            .skip_count = 1}));
    expect_config("out/config.json",
                  "{'model_type':'whisper','quantization_config':{'quant_method':'bitsandbytes',"
                  "'load_in_4bit':true,'load_in_8bit':false,'bnb_4bit_quant_type':'fp4',"
                  "'bnb_4bit_compute_dtype':'bfloat16','bnb_4bit_quant_storage':'uint8',"
                  "'bnb_4bit_use_double_quant':false,"
                  "'llm_int8_skip_modules':['layers.1.fc','lm_head','proj_out']}}");
    static const char expected[] =
        "{\"quant_type\": \"fp4\", \"blocksize\": 32, \"dtype\": \"bfloat16\", \"shape\": [5, 21]}";
    qc_tensor state = tensor_in("out", "layers.0.fc.weight.quant_state.bitsandbytes__fp4");
    ck_assert_int_eq(qc_tensor_count(&state), strlen(expected));
    ck_assert_mem_eq(state.data, expected, strlen(expected));
    qc_tensor_free(&state);
    dequantize_to_back((qc_dequantize_options){0}, NULL);
    double distance = relative_distance("in", "back", "layers.0.fc.weight");
    ck_assert(distance > 0 && distance < 0.25);
}
END_TEST

int main(void) {
    return RUN_TESTS(a_layer_is_held_to_its_own_json,
                     faults_of_the_tensors_and_the_config_are_named,
                     codes_labelled_as_floats_are_never_a_dense_layer,
                     what_is_written_describes_itself_as_bitsandbytes_does);
}
