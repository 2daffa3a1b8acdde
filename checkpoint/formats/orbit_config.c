/* OrbitQuant's config and manifest, which must agree with each other and with the tensors. */
#include "checkpoint/formats/orbit.h"

#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"

#include <float.h>
#include <strings.h>

static const char *const runtime_modes[] = {ORBIT_DEFAULT_MODE,          "native_packed_matmul",
                                            "triton_packed_matmul",      "dequant_bf16",
                                            "debug_no_activation_quant", "debug_no_quant"};

static void expect_name(const settings *from, const char *key, const char *supported) {
    const char *name = setting_text(from, key, supported);
    if (strcasecmp(name, supported) != 0) {
        log_problem(from->log, &unsupported_format, from->file, "",
                    "the %s \"%.200s\" is not supported; only %s is", key, name, supported);
    }
}

static void require(const settings *from, bool holds, const char *rule) {
    if (!holds) {
        log_problem(from->log, &bad_setting, from->file, "", "%s", rule);
    }
}

static int64_t read_block(const settings *from, int64_t absent) {
    const cJSON *value = setting(from, "block_size");
    int64_t block = value ? 0 : absent;
    require(from,
            !value || (cJSON_IsString(value) && strcasecmp(value->valuestring, "paper") == 0) ||
                (json_integer(value, &block) && is_power_of_two(block)),
            "block_size must be \"paper\" or a power of two");
    return block;
}

/* The result is static, so that a loaded layer may outlive its checkpoint. */
static const char *read_mode(const settings *from, const char *absent) {
    const char *mode = setting_text(from, "runtime_mode", absent);
    for (size_t i = 0; i < LENGTH(runtime_modes); i++) {
        if (strcasecmp(mode, runtime_modes[i]) == 0) {
            return runtime_modes[i];
        }
    }
    log_problem(from->log, &unsupported_format, from->file, "",
                "the runtime_mode \"%.200s\" is not supported", mode);
    return absent;
}

static orbit_settings read_settings(const settings *from, orbit_settings absent) {
    const cJSON *eps = setting(from, "activation_eps");
    orbit_settings read = {
        .weight_bits = setting_integer(from, "weight_bits", absent.weight_bits),
        .activation_bits = setting_integer(from, "activation_bits", absent.activation_bits),
        .seed = setting_integer(from, "rotation_seed", absent.seed),
        .codebook_version = setting_integer(from, "codebook_version", absent.codebook_version),
        .adaln_group_size = setting_integer(from, "adaln_group_size", absent.adaln_group_size),
        .block = read_block(from, absent.block),
        .eps = eps ? cJSON_GetNumberValue(eps) : absent.eps,
        .runtime_mode = read_mode(from, absent.runtime_mode)};
    expect_name(from, "quant_method", "orbitquant");
    expect_name(from, "rotation", "rpbh");
    expect_name(from, "codebook", "lloyd_max");
    return read;
}

static void check_settings(const settings *from, const orbit_settings *read) {
    require(from, format_has_width("orbit", read->weight_bits),
            "weight_bits must be 2, 3, 4, 6 or 8");
    require(from, format_has_width("orbit", read->activation_bits),
            "activation_bits must be 2, 3, 4, 6 or 8");
    require(from, read->codebook_version == 1 || read->codebook_version == 2,
            "codebook_version must be 1 or 2");
    require(from, read->adaln_group_size > 0, "adaln_group_size must be positive");
    require(from, read->eps >= 0 && read->eps <= FLT_MAX,
            "activation_eps must be a finite number that is not negative");
    expect_name(from, "adaln_policy", "int4_rtn");
    if (setting(from, "fused_layout")) {
        log_problem(from->log, &unsupported_format, from->file, "",
                    "OrbitQuant's fused_layout is not supported");
    }
}

static void compare_settings(problem_log *log, const orbit_settings *a, const orbit_settings *b) {
    const struct {
        const char *key;
        bool same;
    } keys[] = {{"weight_bits", a->weight_bits == b->weight_bits},
                {"activation_bits", a->activation_bits == b->activation_bits},
                {"rotation_seed", a->seed == b->seed},
                {"codebook_version", a->codebook_version == b->codebook_version},
                {"adaln_group_size", a->adaln_group_size == b->adaln_group_size},
                {"block_size", a->block == b->block},
                {"activation_eps", a->eps == b->eps},
                {"runtime_mode", strcmp(a->runtime_mode, b->runtime_mode) == 0}};
    for (size_t i = 0; i < LENGTH(keys); i++) {
        if (!keys[i].same) {
            log_problem(log, &config_mismatch, ORBIT_MANIFEST, "",
                        "its %s differs from that in " ORBIT_CONFIG, keys[i].key);
        }
    }
}

static settings required_config(qc_checkpoint *checkpoint, const char *name) {
    if (!folder_has(&checkpoint->files, name)) {
        log_problem(&checkpoint->log, &missing_file, name, "",
                    "the file is missing, and an OrbitQuant artifact cannot be read without it");
    }
    return checkpoint_config(checkpoint, name);
}

static config_map read_names(const settings *manifest, const char *key) {
    const cJSON *list = setting(manifest, key);
    if (list && !cJSON_IsArray(list)) {
        log_problem(manifest->log, &bad_setting, manifest->file, "", "%s must be a list", key);
    }
    return config_map_of(manifest, cJSON_IsArray(list) ? list : NULL);
}

static void read_artifact(qc_checkpoint *checkpoint, orbit_config *config) {
    static const orbit_settings defaults = {.weight_bits = 4,
                                            .activation_bits = 4,
                                            .codebook_version = 1,
                                            .adaln_group_size = ORBIT_DEFAULT_ADALN_GROUP,
                                            .eps = ORBIT_DEFAULT_EPS,
                                            .runtime_mode = ORBIT_DEFAULT_MODE};
    problem_log *log = &checkpoint->log;
    size_t errors = log->errors;
    settings file = required_config(checkpoint, ORBIT_CONFIG);
    config->manifest = required_config(checkpoint, ORBIT_MANIFEST);
    if (!file.object || !config->manifest.object) {
        return;
    }
    config->settings = read_settings(&file, defaults);
    check_settings(&file, &config->settings);
    expect_name(&config->manifest, "artifact_format", "orbitquant-v1");
    if (log->errors == errors) {
        orbit_settings repeated = read_settings(&config->manifest, config->settings);
        compare_settings(log, &config->settings, &repeated);
    }
    config->rotated = read_names(&config->manifest, "quantized_modules");
    config->adaln = read_names(&config->manifest, "adaln_modules");
    config->module_bits =
        config_map_of(&config->manifest, setting_object(&config->manifest, "module_bits"));
    folder_read_header(&checkpoint->files, ORBIT_CODEBOOKS, &config->codebooks);
    folder_read_header(&checkpoint->files, ORBIT_ROTATIONS, &config->rotations);
    config->usable = log->errors == errors && !log_stopped(log);
}

/* Other tools write a quantization_config.json too. Returns whether it is OrbitQuant's. */
static bool claims_config_file(qc_checkpoint *checkpoint) {
    settings file = checkpoint_config(checkpoint, ORBIT_CONFIG);
    const char *method = cJSON_GetStringValue(setting_quietly(file.object, "quant_method"));
    if (method && !checkpoint->log.foreign &&
        !folder_has(&checkpoint->files, "quantize_config.json")) {
        refuse_foreign_method(&file, method);
    }
    return method && strcasecmp(method, "orbitquant") == 0;
}

void *orbit_read_config(qc_checkpoint *checkpoint) {
    orbit_config *config = pool_allocate(&checkpoint->log.memory, 1, sizeof *config);
    const char *method =
        cJSON_GetStringValue(setting_quietly(embedded_config(checkpoint).object, "quant_method"));
    if (!config) {
        return NULL;
    }
    if (folder_has(&checkpoint->files, ORBIT_MANIFEST) ||
        folder_has(&checkpoint->files, ORBIT_ROTATIONS) || claims_config_file(checkpoint)) {
        config->present = true;
        read_artifact(checkpoint, config);
    } else if (method && strcasecmp(method, "orbitquant") == 0) {
        log_problem(&checkpoint->log, &unsupported_format, "config.json", "",
                    "this orbitquant model was saved by save_pretrained, without the manifest and "
                    "tables of an artifact, and is not supported");
    }
    return config;
}

static bool has_shape(const stored_tensor *tensor, const cJSON *shape) {
    int rank = 0;
    bool same = cJSON_IsArray(shape);
    for (const cJSON *item = shape->child; same && item; item = item->next, rank++) {
        int64_t size = 0;
        same = rank < tensor->info.rank && json_integer(item, &size) &&
               size == tensor->info.shape[rank];
    }
    return same && rank == tensor->info.rank;
}

static void check_shapes(qc_checkpoint *checkpoint, const settings *manifest) {
    const cJSON *listed = setting_object(manifest, "module_shapes");
    config_map shapes = config_map_of(manifest, listed);
    for (size_t i = 0; i < shapes.count; i++) {
        const config_entry *entry = &shapes.items[i];
        const stored_tensor *tensor = LIST_FIND(checkpoint->header.tensors, entry->name);
        if (!tensor) {
            log_problem(manifest->log, &config_mismatch, manifest->file, entry->name,
                        "module_shapes lists this tensor, but it is missing from the weights");
        } else if (!has_shape(tensor, entry->value)) {
            qc_tensor actual = stored_view(tensor);
            log_problem(manifest->log, &config_mismatch, manifest->file, entry->name,
                        "module_shapes gives %s, but its shape is %s",
                        config_value_text(entry->value).text, tensor_shape_text(&actual).text);
        }
    }
    for (size_t i = 0; shapes.count > 0 && i < checkpoint->header.tensors.count; i++) {
        const char *name = checkpoint->header.tensors.items[i].info.name;
        if (!LIST_FIND(shapes, name)) {
            log_problem(manifest->log, &config_mismatch, manifest->file, name,
                        "the weights have this tensor, but module_shapes does not list it");
        }
    }
}

void orbit_check_manifest(qc_checkpoint *checkpoint, void *context) {
    const orbit_config *config = context;
    if (!config->usable || checkpoint->damaged ||
        (checkpoint->one_file && checkpoint->quantized_count == 0)) {
        return;
    }
    for (size_t i = 0; i < config->rotated.count; i++) {
        const char *name = config->rotated.items[i].name;
        if (!find_tensor(checkpoint, name, "debug_weight")) {
            expect_listed_layer(checkpoint, ORBIT_MANIFEST, name, "packed_weight_indices");
        }
    }
    for (size_t i = 0; i < config->adaln.count; i++) {
        expect_listed_layer(checkpoint, ORBIT_MANIFEST, config->adaln.items[i].name,
                            "packed_weight");
    }
    check_shapes(checkpoint, &config->manifest);
}
