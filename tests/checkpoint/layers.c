/* Layers of every format: what they decode to, and what is wrong with broken ones. */
#include "base/file.h"
#include "base/tensor.h"
#include "tests/checkpoint/sample.h"

START_TEST(fixtures_decode_to_their_hashes_also_with_bom_and_crlf) {
    for (size_t i = 0; i < 2 * LENGTH(fixtures); i++) {
        sample made = sample_make(fixtures[i / 2], NULL);
        for (size_t file = 0; i % 2 && file < made.count; file++) {
            if (!has_suffix(made.files[file].name, ".safetensors")) {
                edit_resave(&made, made.files[file].name, NULL, NULL);
            }
        }
        qc_checkpoint *checkpoint = sample_inspect(&made);
        bool has_checksums = sample_file(&made, "SHA256SUMS") != NULL;
        expect_problems(checkpoint, i % 2 && has_checksums ? "resaved-text" : "", NULL, i);
        expect_fixture_weights(checkpoint, fixtures[i / 2]);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}
END_TEST

START_TEST(a_product_that_would_drop_the_bias_is_refused) {
    qc_error error;
    qc_call call;
    qc_loaded_layer layer = {.info = {.format = "sym4", .product = "linear", .group_size = 8}};
    ASSERT_OK(qc_loaded_layer_call(&layer, "gemm", &call, &error));
    layer.tensors[0] = (qc_argument){"bias", vector_view(&(float){1}, QC_F32, 1)};
    ASSERT_STATUS(qc_loaded_layer_call(&layer, "gemm", &call, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "use linear");
    ASSERT_OK(qc_loaded_layer_call(&layer, "dequantize", &call, &error));
}
END_TEST

START_TEST(every_layer_plans_its_product) {
    for (size_t i = 0; i < LENGTH(fixtures); i++) {
        qc_checkpoint *checkpoint = NULL;
        qc_error error;
        ASSERT_OK(qc_checkpoint_open(fixture_path(fixtures[i]), &checkpoint, &error));
        const qc_stored_layer *info = NULL;
        for (size_t index = 0; (info = qc_checkpoint_layer_at(checkpoint, index)); index++) {
            qc_loaded_layer layer;
            qc_call call;
            ASSERT_OK(qc_checkpoint_load_layer(checkpoint, index, &layer, &error));
            if (info->product) {
                ASSERT_OK(qc_loaded_layer_call(&layer, info->product, &call, &error));
                qc_set_input(&call, "x", matrix_view(NULL, info->dtype, 1, info->in_features));
                ASSERT_OK(qc_plan(&call, &error));
                ck_assert_int_eq(call.n, info->out_features);
                ck_assert(tensor_present(qc_input(&call, "bias")) == info->has_bias);
            }
            qc_loaded_layer_free(&layer);
        }
        qc_checkpoint_close(checkpoint);
    }
}
END_TEST

START_TEST(sym4_and_dense_faults_are_named) {
    static const verdict cases[] = {
        {NULL, {TENSORS(MODEL, "a.q_weight I32 [2,1] 00")}, "incomplete-layer", "a.scales"},
        {NULL,
         {TENSORS(MODEL, "a.q_weight I32 [2,1] 00; a.scales F32 [2,3] 01")},
         "bad-tensor",
         "3 groups"},
        {NULL,
         {TENSORS(MODEL, "a.q_weight I32 [2,1] 00; a.scales F16 [2,1] 01")},
         "bad-tensor",
         "F32"},
        {NULL,
         {TENSORS(MODEL, "a.q_weight I32 [2,1] 01; a.scales F32 [2,1] 01; a.g_idx I32 [8] 00")},
         "incomplete-layer mixed-layer",
         "two formats"},
        {"sym4",
         {POKE(MODEL, "model.layers.0.self_attn.q_proj.bias", "0000c07f")},
         "not-finite",
         "q_proj.bias"},
        {"sym4",
         {POKE(MODEL, "model.norm.weight", "807f")},
         "dense-not-finite",
         "model.norm.weight"},
        {"dense-bf16",
         {POKE(MODEL, "model.norm.weight", "0000c0ff")},
         "dense-not-finite",
         "index 1"},
        {NULL,
         {TENSORS(MODEL, "a.zero F16 [2,1] 00; norm.scale F16 [2] 00")},
         "orphan-scales",
         "a:"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

#define DASHQ_LAYER                                                                                \
    TENSORS(MODEL, "a.W_q_packed I32 [1] 10325476; a.scale F16 [2,1] 003c; a.zero F16 [2,1] 00")
#define SIZES "'in_features':4,'out_features':2,'group_size':4"
#define MODULE(text) WRITE("dashq_config.json", "{'quantized_modules':{'a':{" text "}}}")

START_TEST(dashq_config_is_held_to_the_tensors) {
    static const verdict cases[] = {
        {NULL,
         {DASHQ_LAYER,
          MODULE(SIZES ",'nbits':4,'quant_in_features':0,'linear_dtype':'Torch.BF16'")},
         "",
         NULL},
        {NULL,
         {DASHQ_LAYER,
          MODULE(
              "'in_features':3,'quant_in_features':4,'out_features':2,'group_size':4,'nbits':4")},
         "",
         NULL},
        {NULL,
         {DASHQ_LAYER, MODULE(SIZES ",'nbits':8"),
          WRITE("config.json", "{'dashq_modules':{'a':{" SIZES ",'nbits':4}}}")},
         "",
         NULL},
        {NULL,
         {DASHQ_LAYER, MODULE(SIZES ",'nbits':8"), WRITE("config.json", "{'dashq_modules':{}}")},
         "config-mismatch",
         "8 bits and groups of 4 calls for [2]"},
        {NULL, {DASHQ_LAYER, MODULE(SIZES)}, "bad-setting", "nbits is missing"},
        {NULL, {DASHQ_LAYER, MODULE(SIZES ",'nbits':9")}, "bad-setting", "1 to 8"},
        {NULL,
         {DASHQ_LAYER, MODULE(SIZES ",'nbits':4,'num_groups':3")},
         "config-mismatch",
         "num_groups"},
        {NULL,
         {DASHQ_LAYER, MODULE(SIZES ",'nbits':4,'linear_dtype':'int8'")},
         "bad-setting",
         "int8"},
        {NULL,
         {DASHQ_LAYER, MODULE(SIZES ",'nbits':4,'quant_in_features':3")},
         "bad-setting",
         "whole groups"},
        {NULL,
         {DASHQ_LAYER, MODULE("'in_features':9e15,'out_features':9e15,'group_size':4,'nbits':4")},
         "bad-setting",
         NULL},
        {NULL, {DASHQ_LAYER}, "missing-file", "dashq_config.json"},
        {NULL,
         {DASHQ_LAYER, WRITE("dashq_config.json", "{'format':'dashq-2'}")},
         "unsupported-format",
         "dashq-2"},
        {"dashq-mixed",
         {REPLACE("dashq_config.json", "q_proj", "x_proj")},
         "config-mismatch",
         "x_proj.W_q_packed is missing"},
        {"dashq-mixed",
         {POKE(MODEL, "model.layers.0.mlp.up_proj.zero", "007e")},
         "not-finite",
         "zero"},
        {NULL,
         {TENSORS(MODEL,
                  "a.W_q_packed I32 [1] 01; a.scale F8_E4M3 [2,1] 387f; a.zero F16 [2,1] 00"),
          MODULE(SIZES ",'nbits':4")},
         "not-finite",
         "index 1"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(dashq_takes_8_bit_floats) {
    /* Scales of 448 and 2^-9 in E4M3; zero points of 1 and -0.5 in E5M2. */
    static const float expected[] = {-448,       0,          448,        896,
                                     4.5F / 512, 5.5F / 512, 6.5F / 512, 7.5F / 512};
    expect_first_weight(
        (edit[MAX_EDITS]){TENSORS(MODEL, "a.W_q_packed I32 [1] 10325476; a.scale F8_E4M3 [2,1] "
                                         "7e01; a.zero F8_E5M2 [2,1] 3cb8"),
                          MODULE(SIZES ",'nbits':4")},
        expected, LENGTH(expected));
}
END_TEST

#define ORBIT "orbit-w4a4"
#define CONFIG "quantization_config.json"
#define MANIFEST "orbitquant_manifest.json"
#define ROTATIONS "orbitquant_rotations.safetensors"
#define CODEBOOKS "orbitquant_codebooks.safetensors"
#define SWAP "0100000000000000000000000000000002000000000000000300000000000000" /* 1, 0, 2, 3 */
#define BOTH(old, with) REPLACE(CONFIG, old, with), REPLACE(MANIFEST, old, with)

START_TEST(orbit_tables_and_checksums_are_judged) {
    static const verdict cases[] = {
        {ORBIT, {POKE(MODEL, "blocks.0.mlp.up.packed_weight_indices", "ffff")}, "checksum", MODEL},
        {ORBIT, {REPLACE("README.md", "Random", "Other")}, "checksum", "SHA256SUMS says"},
        {ORBIT, {WRITE("SHA256SUMS", "nonsense")}, "checksum", "nonsense"},
        {ORBIT, {REPLACE("SHA256SUMS", "  README", "  ../README")}, "outside-folder", NULL},
        {ORBIT,
         {REMOVE("prompts.json"), REMOVE("SHA256SUMS")},
         "incomplete-artifact",
         "prompts.json"},
        {ORBIT, {REMOVE(ROTATIONS)}, "missing-file", ROTATIONS},
        {ORBIT, {REMOVE(MANIFEST)}, "missing-file", MANIFEST},
        {ORBIT, {REMOVE(MANIFEST), REMOVE(ROTATIONS), REMOVE(CONFIG)}, "missing-file", "needs it"},
        {ORBIT,
         {POKE(MODEL, "blocks.0.mlp.up.row_norms", "807f")},
         "not-finite checksum",
         "row_norms"},
        {ORBIT,
         {POKE(ROTATIONS, "dim64_seed0_block64.permutation", "00*")},
         "bad-rotation checksum",
         "not a permutation"},
        {ORBIT,
         {POKE(ROTATIONS, "dim64_seed0_block64.permutation", "40")},
         "bad-rotation checksum",
         "is 64"},
        {ORBIT,
         {POKE(ROTATIONS, "dim64_seed0_block64.signs", "00")},
         "bad-rotation checksum",
         "signs[0]"},
        {ORBIT,
         {POKE(ROTATIONS, "dim64_seed0_block64.normalization", "0000803f")},
         "bad-rotation checksum",
         "normalization"},
        {ORBIT,
         {POKE(ROTATIONS, "dim64_seed0_block64.signs", "01*")},
         "unseeded-rotation checksum",
         NULL},
        /* Another program's codebook may differ from ours in its last bits. */
        {ORBIT, {POKE(CODEBOOKS, "dim96_bits4.centroids", "00")}, "checksum", CODEBOOKS},
        {ORBIT,
         {POKE(CODEBOOKS, "dim96_bits4.boundaries", "00000000")},
         "bad-codebook checksum",
         "dim96"},
        {ORBIT,
         {REPLACE(CODEBOOKS, "dim96_bits4.centroids", "x")},
         "incomplete-layer checksum",
         "dim96_bits4.centroids"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(renamed_orbit_weights_do_not_escape_their_checksum) {
    sample made = sample_make(ORBIT, NULL);
    made.files[sample_file(&made, MODEL) - made.files].name = "renamed.safetensors";
    qc_checkpoint *checkpoint = sample_inspect(&made);
    expect_problems(checkpoint, "missing-file", MODEL, 0);
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}
END_TEST

START_TEST(orbit_config_manifest_and_tensors_must_agree) {
    static const char *const mismatch = "config-mismatch checksum";
    static const char *const bad = "bad-setting checksum";
    const verdict cases[] = {
        {ORBIT,
         {REPLACE(CONFIG, "'weight_bits': 4", "'weight_bits': 3")},
         mismatch,
         "weight_bits differs"},
        {ORBIT, {REPLACE(CONFIG, "'codebook_version': 2,", "")}, mismatch, "codebook_version"},
        {ORBIT, {BOTH("'rotation_seed': 0", "'rotation_seed': 1")}, mismatch, "no rotation"},
        {ORBIT, {BOTH("'weight_bits': 4", "'weight_bits': 5")}, bad, "weight_bits"},
        {ORBIT, {BOTH("'block_size': 'paper'", "'block_size': 3")}, bad, "power of two"},
        {ORBIT, {BOTH("1e-10", "Infinity")}, bad, "activation_eps"},
        {ORBIT,
         {BOTH("'adaln_group_size': 64", "'adaln_group_size': 32")},
         "bad-tensor checksum",
         "[4096]"},
        {ORBIT, {REPLACE(CONFIG, "rpbh", "dense")}, "unsupported-format", "dense"},
        {ORBIT, {REPLACE(CONFIG, "auto_fused", "magic")}, "unsupported-format", "magic"},
        {ORBIT,
         {REPLACE(CONFIG, "{", "{'fused_layout':{},")},
         "unsupported-format",
         "fused_layout"},
        {ORBIT, {REPLACE(MANIFEST, "orbitquant-v1", "orbitquant-v2")}, "unsupported-format", "v2"},
        {ORBIT,
         {REPLACE(MANIFEST, "blocks.0.mlp.up'", "gone'")},
         mismatch,
         "gone.packed_weight_indices"},
        {ORBIT, {REPLACE(MANIFEST, "x_embedder.bias", "gone")}, mismatch, "does not list it"},
        {ORBIT, {REPLACE(MANIFEST, "8192", "1")}, mismatch, "[8192]"},
        {ORBIT,
         {REPLACE(MANIFEST, "{", "{'module_bits':{'blocks.0.mlp.up':7},")},
         bad,
         "module_bits"},
        {ORBIT,
         {REPLACE(MANIFEST, "{", "{'module_bits':{'blocks.0.mlp.up':2},")},
         mismatch,
         "2 bits"},
        {NULL,
         {TENSORS(MODEL, ""),
          WRITE("config.json", "{'Quantization_Config':{'quant_method':'orbitquant'}}")},
         "unsupported-format",
         "save_pretrained"},
        {NULL,
         {TENSORS(MODEL, ""), WRITE(CONFIG, "{'quant_method':'exl3'}")},
         "unsupported-format",
         "exl3"},
    };
    EXPECT_VERDICTS(cases);
}
END_TEST

START_TEST(orbit_debug_weight_is_unrotated) {
    /* H(1, 0, 0, 0) is 0.5 throughout, and x[perm[j]] = 0.5 * signs[j]. */
    static const float expected[] = {-0.5F, 0.5F, 0.5F, 0.5F};
    expect_first_weight(
        (edit[MAX_EDITS]){
            TENSORS(MODEL, "a.debug_weight F32 [1,4] 0000803f000000000000000000000000"),
            WRITE(CONFIG, "{'runtime_mode':'debug_no_quant'}"),
            WRITE(MANIFEST, "{'quantized_modules':['a']}"),
            TENSORS(ROTATIONS, "dim4_seed0_block4.permutation I64 [4] " SWAP ";"
                               "dim4_seed0_block4.inverse_permutation I64 [4] " SWAP ";"
                               "dim4_seed0_block4.signs I8 [4] 01ff0101;"
                               "dim4_seed0_block4.normalization F32 [1] 0000003f"),
            TENSORS(CODEBOOKS, "")},
        expected, LENGTH(expected));
}
END_TEST

START_TEST(linear_layers_are_told_from_tables_and_norms) {
    sample made = sample_make(
        NULL,
        (edit[MAX_EDITS]){
            WRITE("config.json", "{'vocab_size':7}"),
            TENSORS(
                MODEL,
                "embeddings.word_embeddings.weight F32 [5,4] ~; embed_tokens.0.weight F32 [5,4] ~;"
                "wpe.weight F32 [5,4] ~; shared.weight F32 [5,4] ~; w.weight F32 [7,4] ~;"
                "b.0.relative_attention_bias.weight F32 [5,4] ~; b.0.q_norm.weight F32 [2,4] ~;"
                "b.0.attn.bias F32 [1,1,4,4] ~; conv.weight F32 [2,2,2] ~; ids.weight I32 [2,2] 00;"
                "odd.weight F32 [2,2] ~; odd.bias F32 [2,2] ~;"
                "b.2.q.weight F32 [7,4] ~; b.10.norm1.linear.weight F32 [5,4] ~;"
                "embed_out.weight F32 [7,4] ~; x_embedder.weight F32 [5,4] ~; x_embedder.bias F32 "
                "[5] ~")});
    static const char *const linear[] = {"b.2.q", "b.10.norm1.linear", "embed_out", "x_embedder"};
    qc_checkpoint *checkpoint = sample_inspect(&made);
    for (size_t i = 0; i < LENGTH(linear); i++) {
        ck_assert_str_eq(qc_checkpoint_layer_at(checkpoint, i)->name, linear[i]);
    }
    ck_assert_uint_eq(qc_checkpoint_summarize(checkpoint).layers, LENGTH(linear));
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}
END_TEST

START_TEST(conv1d_is_told_from_linear_by_shape_then_by_model) {
    static const struct {
        const char *tensors, *config;
        bool transposed;
    } cases[] = {{"h.c_proj.weight F32 [4,4] ~; h.c_attn.weight F32 [4,12] ~", "{}", true},
                 {"h.c_proj.weight F32 [4,4] ~; h.c_attn.weight F32 [12,4] ~",
                  "{'model_type':'gpt2'}", false},
                 {"h.c_proj.weight F32 [8,4] ~; h.c_proj.bias F32 [4] ~", "{}", true},
                 {"h.c_proj.weight F32 [4,8] ~; h.c_proj.bias F32 [4] ~", "{}", false},
                 {"h.c_proj.weight F32 [4,4] ~", "{'model_type':'gpt2'}", true},
                 {"h.c_proj.weight F32 [4,4] ~", "{'model_type':'gpt_bigcode'}", false}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        sample made = sample_make(NULL, (edit[MAX_EDITS]){TENSORS(MODEL, cases[i].tensors),
                                                          WRITE("config.json", cases[i].config)});
        qc_checkpoint *checkpoint = sample_inspect(&made);
        const qc_stored_layer *layer =
            qc_checkpoint_layer_at(checkpoint, layer_named(checkpoint, "h.c_proj"));
        ck_assert_msg(layer->transposed == cases[i].transposed && layer->out_features == 4,
                      "case %zu", i);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
    static const float expected[] = {1, 4, 2, 1, 4, 2};
    expect_first_weight(
        (edit[MAX_EDITS]){TENSORS(MODEL, "c_fc.weight BF16 [2,3] 803f004080408040803f0040")},
        expected, LENGTH(expected));
}
END_TEST

int main(void) {
    return RUN_TESTS(fixtures_decode_to_their_hashes_also_with_bom_and_crlf,
                     every_layer_plans_its_product, a_product_that_would_drop_the_bias_is_refused,
                     sym4_and_dense_faults_are_named, dashq_config_is_held_to_the_tensors,
                     dashq_takes_8_bit_floats, orbit_tables_and_checksums_are_judged,
                     renamed_orbit_weights_do_not_escape_their_checksum,
                     orbit_config_manifest_and_tensors_must_agree, orbit_debug_weight_is_unrotated,
                     linear_layers_are_told_from_tables_and_norms,
                     conv1d_is_told_from_linear_by_shape_then_by_model);
}
