#include "checkpoint/formats/modelopt.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/formats/floats.h"
#include "formats/nvfp4.h"

#include <inttypes.h>
#include <strings.h>

static const struct {
    const char *name, *format;
} algorithms[] = {{"FP8", "fp8"}, {"W4A16_NVFP4", "nvfp4"}, {"NVFP4", "nvfp4"}};

typedef struct listed_module {
    const char *name, *format;
} listed_module;

typedef struct modelopt_config {
    settings file;
    const char *format;          /* NULL if only the listed modules are quantized */
    LIST(listed_module) modules; /* sorted */
    bool broken;                 /* and already reported */
} modelopt_config;

/* Older configs have no quant_method, and may be in ModelOpt's own file alone. */
static bool recognizes(qc_checkpoint *checkpoint, const cJSON *config) {
    const cJSON *producer = setting_quietly(config, "producer");
    const char *name = cJSON_GetStringValue(setting_quietly(producer, "name"));
    return (name && strcasecmp(name, MODELOPT) == 0) || setting_quietly(config, "quant_algo") ||
           folder_has(&checkpoint->files, MODELOPT_CONFIG);
}

/* NULL if the settings name no algorithm, or one that is refused. */
static const char *read_format(const settings *from) {
    const char *algorithm = setting_text(from, "quant_algo", NULL);
    if (!algorithm) {
        return NULL;
    }
    size_t i = 0;
    while (i < LENGTH(algorithms) && strcasecmp(algorithm, algorithms[i].name) != 0) {
        i++;
    }
    if (i == LENGTH(algorithms)) {
        log_problem(from->log, &unsupported_format, from->file, from->layer,
                    "ModelOpt's quant_algo \"%.200s\" is not supported", algorithm);
        return NULL;
    }
    int64_t group_size = setting_integer(from, "group_size", NVFP4_GROUP_SIZE);
    if (strcmp(algorithms[i].format, "nvfp4") == 0 && group_size != NVFP4_GROUP_SIZE) {
        log_problem(from->log, &unsupported_format, from->file, from->layer,
                    "group_size is %" PRId64 ", but NVFP4 is supported only with groups of %d",
                    group_size, NVFP4_GROUP_SIZE);
    }
    return algorithms[i].format;
}

static void read_listed_modules(modelopt_config *config) {
    const settings *file = &config->file;
    config_map listed = config_map_of(file, setting_object(file, "quantized_layers"));
    for (size_t i = 0; i < listed.count && !file->log->foreign; i++) {
        settings module = {file->log, file->file, listed.items[i].name, listed.items[i].value};
        LIST_ADD(&file->log->memory, config->modules,
                 ((listed_module){module.layer, read_format(&module)}));
    }
}

/* Either file may have the settings at its top or under "quantization", and vLLM takes both. */
static settings unwrap(settings file) {
    const cJSON *nested = setting_object(&file, "quantization");
    file.object = nested ? nested : file.object;
    return file;
}

/* ModelOpt's own file, or else the copy in config.json. */
static settings find_settings(qc_checkpoint *checkpoint) {
    bool has_own_file = folder_has(&checkpoint->files, MODELOPT_CONFIG);
    return unwrap(has_own_file ? checkpoint_config(checkpoint, MODELOPT_CONFIG)
                               : quantization_config(checkpoint));
}

static void *read_config(qc_checkpoint *checkpoint) {
    problem_log *log = &checkpoint->log;
    modelopt_config *config =
        method_is(checkpoint, MODELOPT) ? pool_allocate(&log->memory, 1, sizeof *config) : NULL;
    if (!config) {
        return NULL;
    }
    size_t errors = log->errors;
    config->file = find_settings(checkpoint);
    const cJSON *algorithm = setting_quietly(config->file.object, "quant_algo");
    const cJSON *copy = setting_quietly(unwrap(embedded_config(checkpoint)).object, "quant_algo");
    if (algorithm && copy && algorithm != copy && !same_setting(algorithm, copy)) {
        log_problem(log, &config_mismatch, config->file.file, "",
                    "quant_algo is %s, but in config.json it is %s",
                    config_value_text(algorithm).text, config_value_text(copy).text);
    } else if (algorithm && cJSON_IsString(algorithm) &&
               strcasecmp(algorithm->valuestring, MIXED_PRECISION) == 0) {
        read_listed_modules(config);
    } else {
        config->format = read_format(&config->file);
    }
    config->broken = log->errors > errors;
    return config;
}

/* A list of experts may be named as a whole. */
static const char *format_of(qc_checkpoint *checkpoint, const modelopt_config *config,
                             const char *module) {
    if (config->modules.count == 0) {
        return config->format;
    }
    const listed_module *listed = LIST_FIND(config->modules, module);
    const char *experts = strstr(module, "experts.");
    if (!listed && experts) {
        size_t size = (size_t)(experts - module) + strlen("experts");
        listed = LIST_FIND(config->modules, pool_text(&checkpoint->log.memory, module, size));
    }
    return listed ? listed->format : NULL;
}

bool modelopt_gives_format(qc_checkpoint *checkpoint, const void *config, const char *module,
                           const char *format) {
    const char *given = format_of(checkpoint, config, module);
    return given && strcmp(given, format) == 0;
}

static void check_unclaimed(qc_checkpoint *checkpoint, void *context) {
    const modelopt_config *config = context;
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        stored_tensor *tensor = &checkpoint->header.tensors.items[i];
        if (tensor->info.in_layer || !has_suffix(tensor->info.name, ".weight_scale")) {
            continue;
        }
        const char *module = module_of(checkpoint, tensor);
        if (!config->broken) {
            log_problem(&checkpoint->log, &config_mismatch, config->file.file, module,
                        "it is quantized, but the config gives it no quant_algo");
        }
        claim_tensors(checkpoint, module, (const char *const[]){"weight", "weight_scale", NULL});
    }
    claim_scales_of_activations(checkpoint, config->file.object);
}

const stored_method modelopt_method = {
    .name = MODELOPT,
    .recognizes = recognizes,
    .read_config = read_config,
    .check_unclaimed = check_unclaimed,
    .print_config = modelopt_print_config,
};
