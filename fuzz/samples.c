/* The smallest checkpoints that still have every kind of tensor and file. */
#include "fuzz/files.h"

#include <sha2.h>

enum {
    K = 32
};

static void add_all(tensor_file *file, const char *const *descriptions) {
    for (; *descriptions; descriptions++) {
        tensor_file_add(file, *descriptions, NULL);
    }
}

#define ADD(file, ...) add_all(file, (const char *const[]){__VA_ARGS__, NULL})

static void add_gptq(tensor_file *first, tensor_file *second) {
    int32_t g_idx[K];
    for (int i = 0; i < K; i++) {
        g_idx[i] = i % 2;
    }
    ADD(first, "h.0.q.qweight I32 4 8", "h.0.q.qzeros I32 2 1", "h.0.q.bias F16 8");
    tensor_file_add(second, "h.0.q.g_idx I32 32", g_idx);
    ADD(second, "h.0.q.scales F16 2 8", "h.1.up.qweight I32 4 8", "h.1.up.qzeros I32 2 1",
        "h.1.up.scales BF16 2 8");
}

static void add_shards(file_set *files) {
    static const char *const names[] = {"model-00001-of-00002.safetensors",
                                        "model-00002-of-00002.safetensors"};
    tensor_file shards[2] = {{0}};
    add_gptq(&shards[0], &shards[1]);
    cJSON *index = cJSON_Parse("{\"metadata\": {\"total_size\": 480}}");
    cJSON *map = cJSON_AddObjectToObject(index, "weight_map");
    for (int i = 0; i < 2; i++) {
        for (const cJSON *entry = shards[i].header->child; entry; entry = entry->next) {
            cJSON_AddStringToObject(map, entry->string, names[i]);
        }
        file_set_put(files, names[i], tensor_file_finish(&shards[i]));
    }
    file_set_put(files, "model.safetensors.index.json", bytes_of_json(index));
}

static void add_orbit_tables(file_set *files) {
    qc_call rotation = {.format = "orbit", .op = "rotation_from_seed"};
    qc_set_int(&rotation, "dim", K);
    REQUIRE(run_everywhere(&rotation), "no rotation");
    int64_t perm[K];
    int64_t inverse[K];
    for (int i = 0; i < K; i++) {
        perm[i] = ((const int32_t *)qc_output(&rotation, "perm")->data)[i];
        inverse[perm[i]] = i;
    }
    tensor_file file = {0};
    tensor_file_add(&file, "dim32_seed0_block32.permutation I64 32", perm);
    tensor_file_add(&file, "dim32_seed0_block32.inverse_permutation I64 32", inverse);
    tensor_file_add(&file, "dim32_seed0_block32.signs I8 32", qc_output(&rotation, "signs")->data);
    tensor_file_add(&file, "dim32_seed0_block32.normalization F32 1",
                    qc_output(&rotation, "scale")->data);
    file_set_put(files, "orbitquant_rotations.safetensors", tensor_file_finish(&file));
    qc_free_outputs(&rotation);

    tensor_file_add(&file, "dim32_bits2.centroids F32 4",
                    (float[]){-0.25f, -0.125f, 0.125f, 0.25f});
    tensor_file_add(&file, "dim32_bits2.boundaries F32 3", (float[]){-0.1875f, 0, 0.1875f});
    file_set_put(files, "orbitquant_codebooks.safetensors", tensor_file_finish(&file));
}

#define ORBIT_SETTINGS                                                                             \
    "'quant_method':'orbitquant','weight_bits':2,'activation_bits':2,'rotation':'rpbh',"           \
    "'rotation_seed':0,'block_size':'paper','codebook':'lloyd_max','codebook_version':2,"          \
    "'activation_eps':1e-10,'adaln_group_size':8,'runtime_mode':'auto_fused'"

static void add_orbit(file_set *files, tensor_file *weights) {
    ADD(weights, "h.0.q.packed_weight_indices U8 24", "h.0.q.row_norms BF16 3", "h.0.q.bias F32 3",
        "h.0.k.debug_weight F32 1 32", "h.0.adaln.packed_weight U8 16",
        "h.0.adaln.scales BF16 2 2");
    add_orbit_tables(files);
    file_set_put(files, "quantization_config.json",
                 bytes_quoted("{" ORBIT_SETTINGS ",'adaln_policy':'int4_rtn'}"));

    /* Only the README has a checksum, so that a change to another file is judged on its merits. */
    static const char readme[] = "# Model\nSmall.\n";
    char sum[SHA256_DIGEST_STRING_LENGTH];
    char text[1024];
    SHA256Data((const uint8_t *)readme, strlen(readme), sum);
    file_set_put(files, "README.md", bytes_quoted(readme));
    snprintf(text, sizeof text, "%s  README.md\n", sum);
    file_set_put(files, "SHA256SUMS", bytes_quoted(text));
    snprintf(text, sizeof text,
             "{'artifact_format':'orbitquant-v1'," ORBIT_SETTINGS
             ",'quantized_modules':['h.0.q','h.0.k'],'adaln_modules':['h.0.adaln'],"
             "'skipped_modules':[],'module_bits':{'h.0.q':2},'checksums':{'README.md':'%s'},"
             "'module_shapes':{'h.0.q.packed_weight_indices':[24],'h.0.q.row_norms':[3],"
             "'h.0.q.bias':[3],'h.0.k.debug_weight':[1,32],'h.0.adaln.packed_weight':[16],"
             "'h.0.adaln.scales':[2,2]}}",
             sum);
    file_set_put(files, "orbitquant_manifest.json", bytes_quoted(text));
}

static void add_dashq(file_set *files, tensor_file *weights) {
    ADD(weights, "h.0.q.W_q_packed I32 7", "h.0.q.scale F16 4 1", "h.0.q.zero F16 4 1",
        "h.0.q.bias BF16 2", "h.1.up.W_q_packed I32 2", "h.1.up.scale F8_E4M3 2 1",
        "h.1.up.zero F8_E5M2 2 1");
    file_set_put(files, "dashq_config.json",
                 bytes_quoted("{'format':'dashq-packed-linear','quantized_modules':{"
                              "'h.0.q':{'in_features':30,'quant_in_features':32,'out_features':2,"
                              "'nbits':3,'group_size':16,'num_groups':4,"
                              "'linear_dtype':'torch.bfloat16','scale_zero_dtype':'float16'},"
                              "'h.1.up':{'in_features':8,'out_features':2,'nbits':4,"
                              "'group_size':8}}}"));
}

file_set sample_checkpoint(sample which) {
    file_set files = {0};
    tensor_file weights = {0};
    switch (which) {
    case SAMPLE_DENSE:
        ADD(&weights, "wte.weight F16 6 4", "h.0.ln_1.weight F32 4", "h.0.c_attn.weight BF16 4 12",
            "h.0.c_attn.bias BF16 12", "h.0.c_proj.weight F32 4 4", "lm_head.weight F16 6 4");
        file_set_put(
            &files, "config.json",
            bytes_quoted("{'model_type':'gpt2','vocab_size':6,'tie_word_embeddings':false}"));
        break;
    case SAMPLE_SYM4:
        ADD(&weights, "h.0.q.q_weight I32 2 4", "h.0.q.scales F32 2 2", "h.0.q.bias F32 2",
            "h.1.q.weight F16 2 32");
        break;
    case SAMPLE_GPTQ:
        file_set_put(&files, "quantize_config.json",
                     bytes_quoted("{'bits':4,'group_size':16,'desc_act':true,'static_groups':true,"
                                  "'sym':false,'checkpoint_format':'gptq'}"));
        file_set_put(&files, "config.json",
                     bytes_quoted("{'quantization_config':{'quant_method':'gptq','bits':4}}"));
        add_gptq(&weights, &weights);
        break;
    case SAMPLE_GPTQ_BARE:
        add_gptq(&weights, &weights);
        break;
    case SAMPLE_SHARDED:
        add_shards(&files);
        return files;
    case SAMPLE_DASHQ:
        add_dashq(&files, &weights);
        break;
    default:
        add_orbit(&files, &weights);
    }
    file_set_put(&files, "model.safetensors", tensor_file_finish(&weights));
    return files;
}
