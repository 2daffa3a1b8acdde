/* Targets for the checkpoint reader. Most put their input in place of one file of a valid folder,
 * so that their corpus is ordinary files of that kind. */
#include "fuzz/files.h"

#include "base/tensor.h"

#include <quantcheck/checkpoint.h>

static void check_tensor(const qc_checkpoint *checkpoint, const qc_stored_tensor *stored) {
    uint64_t bits = (uint64_t)element_bits(stored->dtype_name);
    for (int32_t axis = 0; axis < stored->rank; axis++) {
        REQUIRE(stored->shape[axis] >= 0, "%s has a negative length", stored->name);
        bits *= (uint64_t)stored->shape[axis];
    }
    REQUIRE(bits == 8 * (uint64_t)stored->bytes, "%s has the wrong size", stored->name);
    qc_tensor tensor;
    if (qc_checkpoint_load_tensor(checkpoint, stored->name, &tensor, NULL) == QC_OK) {
        REQUIRE(qc_tensor_bytes(&tensor) == (size_t)stored->bytes, "%s loads short", stored->name);
        qc_tensor_free(&tensor);
    }
}

/* Whatever inspection passes must load and dequantize, to the shape that it reported. */
static void check_layer(const qc_checkpoint *checkpoint, size_t index, bool sound) {
    const qc_stored_layer *info = qc_checkpoint_layer_at(checkpoint, index);
    qc_error error;
    qc_loaded_layer layer;
    qc_tensor weight;
    qc_status status = qc_checkpoint_load_layer(checkpoint, index, &layer, &error);
    if (status == QC_OK) {
        status = qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error);
        qc_loaded_layer_free(&layer);
    }
    REQUIRE(status == QC_OK || !sound, "%s passed inspection, but: %s", info->name, error.message);
    if (status == QC_OK) {
        qc_tensor reported = matrix_view(NULL, info->dtype, info->out_features, info->in_features);
        REQUIRE(tensor_same_shape(&weight, &reported), "%s has another shape", info->name);
        qc_tensor_free(&weight);
    }
}

static qc_checkpoint_summary inspect(const qc_memory_file *files, size_t count) {
    qc_error error;
    qc_checkpoint *checkpoint = NULL;
    REQUIRE(qc_checkpoint_inspect_memory(files, count, &checkpoint, &error) == QC_OK,
            "inspection gave up: %s", error.message);
    qc_checkpoint_summary summary = qc_checkpoint_summarize(checkpoint);
    bool decodes = summary.errors == 0;
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        REQUIRE(problem->code[0] && problem->cause[0] && problem->remedy[0] && problem->file &&
                    problem->tensor,
                "a problem is not explained");
        decodes &= strcmp(problem->code, "unknown-convention") != 0;
    }
    for (size_t i = 0; i < summary.tensors; i++) {
        check_tensor(checkpoint, qc_checkpoint_tensor_at(checkpoint, i));
    }
    for (size_t i = 0; i < summary.layers; i++) {
        check_layer(checkpoint, i, decodes);
    }
    (void)qc_checkpoint_metadata(checkpoint, "format");
    qc_checkpoint_close(checkpoint);
    return summary;
}

/* Inspects the files, with `extra`, unless its name is NULL, in place of any of that name. */
static bool is_sound(const file_set *files, qc_memory_file extra) {
    qc_memory_file views[MAX_FILES + 1] = {extra};
    size_t count = extra.name != NULL;
    for (size_t i = 0; i < files->count; i++) {
        if (!extra.name || strcmp(files->names[i], extra.name) != 0) {
            views[count++] =
                (qc_memory_file){files->names[i], files->contents[i].data, files->contents[i].size};
        }
    }
    return inspect(views, count).errors == 0;
}

static const file_set *kept_sample(sample which) {
    static file_set samples[SAMPLE_COUNT];
    if (samples[which].count == 0) {
        samples[which] = sample_checkpoint(which);
    }
    return &samples[which];
}

static bool is_sound_with(sample which, const char *name, const uint8_t *data, size_t size) {
    return is_sound(kept_sample(which), (qc_memory_file){name, data, size});
}

/* Adds every sample's file of that name, then the other texts, then the first as editors save it.
 */
static void add_seeds(bytes_list *seeds, const char *name, const char *const *texts) {
    for (sample which = 0; which < SAMPLE_COUNT; which++) {
        const file_set *files = kept_sample(which);
        for (size_t i = 0; i < files->count; i++) {
            if (strcmp(files->names[i], name) == 0) {
                list_add(seeds, bytes_copy(files->contents[i].data, files->contents[i].size));
            }
        }
    }
    for (; *texts; texts++) {
        list_add(seeds, bytes_quoted(*texts));
    }
    byte_string resaved = bytes_quoted("\xef\xbb\xbf\r\n");
    bytes_append(&resaved, seeds->items[0].data, seeds->items[0].size);
    list_add(seeds, resaved);
}

#define ADD_SEEDS(seeds, name, ...) add_seeds(seeds, name, (const char *const[]){__VA_ARGS__, NULL})

static bool run_safetensors(const uint8_t *data, size_t size) {
    qc_checkpoint_summary summary = inspect(&(qc_memory_file){"model.safetensors", data, size}, 1);
    if (summary.errors == 0) {
        uint64_t length = 0;
        REQUIRE(size >= sizeof length, "a file with no header passed");
        memcpy(&length, data, sizeof length);
        REQUIRE(sizeof length + length + (uint64_t)summary.bytes == size,
                "the tensors do not cover the file exactly");
    }
    return summary.errors == 0;
}

static byte_string with_header(const char *json) {
    byte_string header = bytes_quoted(json);
    byte_string file = bytes_copy(&(uint64_t){header.size}, sizeof(uint64_t));
    bytes_append(&file, header.data, header.size);
    free(header.data);
    return file;
}

static void seed_safetensors(bytes_list *seeds) {
    static const char *const others[] = {"a.weight_packed I32 1",
                                         "a.B I32 1",
                                         "a.s F16 1",
                                         "a.weight U32 1",
                                         "a.biases F16 1",
                                         "rank0 F64",
                                         "none I8 0",
                                         "flag BOOL 2",
                                         "fp4 F4 2",
                                         "fp6 F6_E2M3 4",
                                         "complex C64 1",
                                         "u16 U16 1",
                                         "e8 F8_E8M0 1",
                                         "gptq_bits I64 1"};
    ADD_SEEDS(seeds, "model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 9\n",
              "<!DOCTYPE html><html>", "PK\3\4 archive", "GGUF version", "\x80\2 a pickle");
    list_add(seeds, with_header(" {'__metadata__':{'format':'pt'},'\\u00e9\\ud83d\\ude00\\n\\u0000"
                                "\xc3\xa9':{'dtype':'U8','shape':[0],'data_offsets':[0,0],"
                                "'more':[1.5e-3,true,null,{}]}}  "));
    tensor_file file = {0};
    for (size_t i = 0; i < LENGTH(others); i++) {
        tensor_file_add(&file, others[i], NULL);
        if (i == 0 || i == 4 || i + 1 == LENGTH(others)) {
            list_add(seeds, tensor_file_finish(&file));
        }
    }
}

static bool run_shard_index(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_SHARDED, "model.safetensors.index.json", data, size);
}

static void seed_shard_index(bytes_list *seeds) {
    ADD_SEEDS(seeds, "model.safetensors.index.json",
              "{'weight_map':{'a':'./model-00001-of-00002.safetensors','a':'/b','c':'../d'}}");
}

static bool run_model_config(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_DENSE, "config.json", data, size) +
               is_sound_with(SAMPLE_GPTQ_BARE, "config.json", data, size) +
               is_sound_with(SAMPLE_DASHQ, "config.json", data, size) >
           0;
}

static void seed_model_config(bytes_list *seeds) {
    ADD_SEEDS(seeds, "config.json",
              "{'dashq_modules':{'h.1.up':{'in_features':8,'out_features':2,'nbits':4,"
              "'group_size':8,'linear_dtype':'fp32'}},'limit':Infinity,'mean':NaN}",
              "{'quantization_config':{'quant_method':'orbitquant'}}",
              "{'quantization_config':{'quant_method':'compressed-tensors'}}");
}

static bool run_gptq_config(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_GPTQ, "quantize_config.json", data, size);
}

static void seed_gptq_config(bytes_list *seeds) {
    ADD_SEEDS(seeds, "quantize_config.json",
              "{'w_bit':4,'wbits':4,'q_group_size':16,'groupsize':16,'zero_point':false,"
              "'method':'gptq','format':'gptq_v2','pack_dtype':'int32','is_marlin_format':false,"
              "'model_file_base_name':'model','meta':{'quantizer':['gptqmodel:2']},'lm_head':true,"
              "'modules_in_block_to_quantize':[['q'],['up','down']]}",
              "{'bits':8,'dynamic':{'-:lm_head':{},'+:h\\\\.(?:0|[1-9]\\\\d*)\\\\.(q|up)$':"
              "{'bits':4,'group_size':16,'sym':true},'^[^a-g]{1,2}.*?\\\\w+[[:alpha:]]':{}}}",
              "{'version':'GEMM','quant_method':'awq'}", "{'version':'marlin','per_channel':true}");
}

static bool run_dashq_config(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_DASHQ, "dashq_config.json", data, size);
}

static void seed_dashq_config(bytes_list *seeds) {
    ADD_SEEDS(seeds, "dashq_config.json",
              "{'quantized_modules':{'absent':{'linear_dtype':'half'}}}");
}

static bool run_orbit_config(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_ORBIT, "quantization_config.json", data, size);
}

static void seed_orbit_config(bytes_list *seeds) {
    ADD_SEEDS(seeds, "quantization_config.json",
              "{'block_size':32,'runtime_mode':'debug_no_quant','fused_layout':{}}");
}

static bool run_orbit_manifest(const uint8_t *data, size_t size) {
    return is_sound_with(SAMPLE_ORBIT, "orbitquant_manifest.json", data, size);
}

static void seed_orbit_manifest(bytes_list *seeds) {
    ADD_SEEDS(seeds, "orbitquant_manifest.json",
              "{'artifact_format':'orbitquant-v1','checksums':{'./model.safetensors':'00'}}");
}

static bool run_checkpoint(const uint8_t *data, size_t size) {
    file_set files = file_set_read(data, size);
    bool sound = is_sound(&files, (qc_memory_file){0});
    file_set_free(&files);
    return sound;
}

static void seed_checkpoint(bytes_list *seeds) {
    for (sample which = 0; which < SAMPLE_COUNT; which++) {
        file_set files = sample_checkpoint(which);
        REQUIRE(is_sound(&files, (qc_memory_file){0}), "sample %d is refused", (int)which);
        list_add(seeds, file_set_write(&files));
    }
    file_set resaved = sample_checkpoint(SAMPLE_ORBIT);
    file_set_put(&resaved, "README.md", bytes_quoted("\xef\xbb\xbf# Model\r\nSmall.\r\n"));
    list_add(seeds, file_set_write(&resaved));
}

#define TARGET(name, mutate)                                                                       \
    const fuzz_target name##_target = {#name, run_##name, seed_##name, mutate}

TARGET(safetensors, mutate_safetensors);
TARGET(shard_index, mutate_json);
TARGET(model_config, mutate_json);
TARGET(gptq_config, mutate_json);
TARGET(dashq_config, mutate_json);
TARGET(orbit_config, mutate_json);
TARGET(orbit_manifest, mutate_json);
TARGET(checkpoint, mutate_folder);
