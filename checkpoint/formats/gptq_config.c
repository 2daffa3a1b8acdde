/* GPTQ's config, under the three file names and many key spellings that its writers have used. */
#include "checkpoint/formats/gptq.h"

#include "base/file.h"
#include "base/status.h"

#include <inttypes.h>
#include <strings.h>

#define BITS_KEYS "bits|w_bit|wbits"
#define GROUP_KEYS "group_size|q_group_size|groupsize"
#define FORMAT_KEYS "checkpoint_format|format"

static const problem_kind costly_patterns = {
    QC_PROBLEM_WARNING, "costly-patterns", "Use fewer or simpler patterns, to have them checked."};
static const problem_kind ignored_config = {QC_PROBLEM_WARNING, "ignored-config",
                                            "Nothing needs doing unless you expected GPTQ."};
static const problem_kind layout_mismatch = {QC_PROBLEM_ERROR, "layout-mismatch",
                                             "Set is_marlin_format to false, or remove it."};
static const problem_kind configs_differ = {
    QC_PROBLEM_WARNING, "configs-differ",
    "Make them agree: AutoGPTQ reads the first, transformers and vLLM the second."};
static const problem_kind labels_conflict = {
    QC_PROBLEM_ERROR, "labels-conflict",
    "Correct the wrong one, or say which is right with --checkpoint-format gptq or "
    "--checkpoint-format gptq_v2."};
static const problem_kind label_overridden = {
    QC_PROBLEM_WARNING, "label-overridden",
    "Correct checkpoint_format there, because other programs go by it."};

void gptq_base_names(qc_checkpoint *checkpoint, name_list *names) {
    pool *memory = &checkpoint->log.memory;
    const cJSON *config = quantization_config(checkpoint).object;
    const char *base = cJSON_GetStringValue(setting_quietly(config, "model_file_base_name"));
    int64_t bits = 0;
    int64_t group_size = 0;
    if (base) {
        LIST_ADD(memory, *names, base);
    }
    if (json_integer(setting_quietly(config, BITS_KEYS), &bits) &&
        json_integer(setting_quietly(config, GROUP_KEYS), &group_size)) {
        LIST_ADD(memory, *names,
                 pool_print(memory, "gptq_model-%" PRId64 "bit-%" PRId64 "g", bits, group_size));
    }
}

static bool has_qweight(const qc_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        if (has_suffix(checkpoint->header.tensors.items[i].info.name, ".qweight")) {
            return true;
        }
    }
    return false;
}

static bool refuse(const settings *config, const char *what, const char *value) {
    return log_problem(config->log, &unsupported_format, config->file, "",
                       "%s \"%.200s\" is not supported", what, value);
}

static gptq_version version_named(const char *format) {
    if (strcasecmp(format, "gptq") == 0) {
        return GPTQ_VERSION_1;
    }
    return strcasecmp(format, "gptq_v2") == 0 ? GPTQ_VERSION_2 : GPTQ_VERSION_UNKNOWN;
}

/* Whether the config is GPTQ's. If it is another format's that we do not read, it logs that. */
static bool is_gptq(qc_checkpoint *checkpoint, const settings *config) {
    if (checkpoint->method && !method_is(checkpoint, "gptq")) {
        return false;
    }
    /* A version that names a kernel stands for that kernel's own packing. */
    const char *version = cJSON_GetStringValue(setting(config, "version"));
    if (version && (strncasecmp(version, "gem", 3) == 0 || strcasecmp(version, "marlin") == 0)) {
        return refuse(config, "the version", version);
    }
    if (setting(config, "per_model_config") || setting(config, "per_channel")) {
        return log_problem(config->log,
                           has_qweight(checkpoint) ? &unsupported_format : &ignored_config,
                           config->file, "", "these settings are for ONNX Runtime, not for GPTQ");
    }
    if (setting_flag(config, "is_marlin_format") == QC_ALWAYS) {
        return has_qweight(checkpoint)
                   ? log_problem(config->log, &layout_mismatch, config->file, "",
                                 "is_marlin_format is true, but the tensors are ordinary GPTQ "
                                 "(qweight), not marlin's (B, s)")
                   : refuse(config, "the checkpoint_format", "marlin");
    }
    const char *packing = setting_text(config, "pack_dtype", "int32");
    if (strcasecmp(packing, "int32") != 0 && strcasecmp(packing, "torch.int32") != 0) {
        return refuse(config, "the pack_dtype", packing);
    }
    const char *format = setting_text(config, FORMAT_KEYS, "gptq");
    return version_named(format) != GPTQ_VERSION_UNKNOWN ||
           refuse(config, "the checkpoint_format", format);
}

static gptq_claims read_claims(const settings *from, gptq_claims claims) {
    claims.bits = setting_integer(from, BITS_KEYS, claims.bits);
    claims.group_size = setting_integer(from, GROUP_KEYS, claims.group_size);
    qc_choice sym = setting_flag(from, "sym");
    qc_choice zero_point = setting_flag(from, "zero_point");
    qc_choice desc_act = setting_flag(from, "desc_act");
    if (sym == QC_EITHER && zero_point != QC_EITHER) {
        sym = zero_point == QC_ALWAYS ? QC_NEVER : QC_ALWAYS;
    }
    claims.sym = sym != QC_EITHER ? sym : claims.sym;
    claims.desc_act = desc_act != QC_EITHER ? desc_act : claims.desc_act;
    return claims;
}

static void add_rule(gptq_config *config, const cJSON *member, bool excludes) {
    problem_log *log = config->file.log;
    const char *text = member->string;
    text += excludes || strncmp(text, "+:", 2) == 0 ? 2 : 0;
    settings overrides = {log, config->file.file, member->string, member};
    gptq_claims claims = read_claims(&overrides, config->defaults);
    claims.excluded = excludes;
    claims.origin = pool_print(&log->memory, " (the first dynamic pattern to match is \"%.300s\")",
                               member->string);
    if (!excludes && !cJSON_IsObject(member)) {
        log_problem(log, &bad_setting, overrides.file, "",
                    "the dynamic pattern \"%.300s\" must have an object of settings", text);
    } else if (pattern_add(config->matcher, &config->patterns, overrides.file, text)) {
        LIST_ADD(&log->memory, config->claims, claims);
    }
}

static void read_rules(gptq_config *config) {
    const cJSON *dynamic = setting_object(&config->file, "dynamic");
    const cJSON *first = dynamic ? dynamic->child : NULL;
    size_t bytes = 0;
    for (const cJSON *member = first; member; member = member->next) {
        bytes += strlen(member->string) + 1;
    }
    if (bytes > MAX_PATTERN_BYTES) {
        log_problem(config->file.log, &past_limit, config->file.file, "",
                    "the dynamic patterns have %zu bytes; the limit is %d", bytes,
                    MAX_PATTERN_BYTES);
        return;
    }
    /* A repeated pattern keeps its first place and takes its last value, as in a Python dict. */
    config_map latest = config_map_of(&config->file, dynamic);
    for (int excludes = 1; excludes >= 0; excludes--) {
        for (const cJSON *member = first; member; member = member->next) {
            const config_entry *entry = LIST_FIND(latest, member->string);
            if (entry && (strncmp(member->string, "-:", 2) == 0) == excludes) {
                add_rule(config, entry->value, excludes);
            }
        }
    }
}

static bool mentions_gptqmodel(const cJSON *name) {
    return cJSON_IsString(name) && strcasestr(name->valuestring, "gptqmodel");
}

static bool names_gptqmodel(const settings *config) {
    const cJSON *names = setting_quietly(setting(config, "meta"), "quantizer");
    bool found = mentions_gptqmodel(names);
    for (const cJSON *name = cJSON_IsArray(names) ? names->child : NULL; name; name = name->next) {
        found |= mentions_gptqmodel(name);
    }
    return found;
}

static void compare_configs(const settings *first, settings second) {
    static const char *const keys[] = {METHOD_KEYS, BITS_KEYS, GROUP_KEYS, "desc_act", "sym"};
    if (!first->object || !second.object || second.object == first->object) {
        return;
    }
    for (size_t i = 0; i < LENGTH(keys); i++) {
        const cJSON *a = setting_quietly(first->object, keys[i]);
        const cJSON *b = setting_quietly(second.object, keys[i]);
        if (a && b && !same_setting(a, b)) {
            log_problem(first->log, &configs_differ, first->file, "",
                        "%s is %s here, which is used, but %s in config.json", a->string,
                        config_value_text(a).text, config_value_text(b).text);
        }
    }
}

typedef LIST(settings) settings_list;

/* Every place in which a loader may find GPTQ's settings, the first config first. */
static settings_list all_configs(qc_checkpoint *checkpoint) {
    settings top = embedded_config(checkpoint);
    settings text = checkpoint_config(checkpoint, "config.json");
    text.object =
        setting_quietly(setting_quietly(text.object, "text_config"), "quantization_config");
    text.object = text.object == top.object ? NULL : text.object;
    const settings places[] = {checkpoint_config(checkpoint, quantization_config_files[0]),
                               checkpoint_config(checkpoint, quantization_config_files[1]), top,
                               text};
    settings_list found = {0};
    for (size_t i = 0; i < LENGTH(places); i++) {
        if (places[i].object) {
            LIST_ADD(&checkpoint->log.memory, found, places[i]);
        }
    }
    return found;
}

/* A label counts wherever it is; configs with none mean version 1. `chosen` is the user's word. */
static void read_version(gptq_config *config, settings_list configs, const char *chosen) {
    problem_log *log = config->file.log;
    const char *label = chosen;
    const settings *labelled = NULL;
    const settings *unlabelled = NULL;
    for (size_t i = 0; i < configs.count; i++) {
        const settings *place = &configs.items[i];
        /* is_gptq has already reported the faults of the first config's label. */
        const char *stated = i == 0
                                 ? cJSON_GetStringValue(setting_quietly(place->object, FORMAT_KEYS))
                                 : setting_text(place, FORMAT_KEYS, NULL);
        config->from_gptqmodel |= names_gptqmodel(place);
        if (!stated) {
            unlabelled = place;
        } else if (!label) {
            label = stated;
            labelled = place;
        } else if (strcasecmp(stated, label) != 0) {
            log_problem(log, labelled ? &labels_conflict : &label_overridden, place->file, "",
                        "checkpoint_format is \"%.200s\" here, but \"%.200s\" in %s", stated, label,
                        labelled ? labelled->file : "--checkpoint-format, which is used");
        }
    }
    config->version = label ? version_named(label) : GPTQ_VERSION_1;
    if (labelled && config->version == GPTQ_VERSION_UNKNOWN) {
        refuse(labelled, "the checkpoint_format", label);
    } else if (labelled && unlabelled && config->version == GPTQ_VERSION_2) {
        log_problem(log, &configs_differ, labelled->file, "",
                    "checkpoint_format is gptq_v2 here, which is used, but absent from %s, whose "
                    "readers take it for gptq",
                    unlabelled->file);
    }
}

void *gptq_read_config(qc_checkpoint *checkpoint) {
    gptq_config *config = pool_allocate(&checkpoint->log.memory, 1, sizeof *config);
    if (!config) {
        return NULL;
    }
    size_t errors = checkpoint->log.errors;
    config->file = quantization_config(checkpoint);
    config->unknown =
        (gptq_claims){.bits = ABSENT, .group_size = ABSENT, .origin = "", .config = config};
    config->matcher = &checkpoint->patterns;
    if (!is_gptq(checkpoint, &config->file)) {
        config->file.object = NULL;
    }
    const settings *file = &config->file;
    const char *chosen = checkpoint->options.checkpoint_format;
    if (chosen && version_named(chosen) == GPTQ_VERSION_UNKNOWN) {
        log_status(file->log,
                   QC_FAIL(&file->log->error, QC_ERROR_VALUE,
                           "--checkpoint-format takes gptq or gptq_v2, not '%.200s'", chosen));
    } else if (file->object || chosen) {
        read_version(config, file->object ? all_configs(checkpoint) : (settings_list){0}, chosen);
    }
    config->static_groups = setting_flag(file, "static_groups") == QC_ALWAYS;
    config->defaults = read_claims(file, config->unknown);
    read_rules(config);
    config->broken = checkpoint->log.errors > errors || checkpoint->config_is_broken;
    if (config->broken) {
        config->version = GPTQ_VERSION_UNKNOWN;
    } else {
        compare_configs(file, embedded_config(checkpoint));
    }
    return config;
}

const gptq_claims *gptq_claims_for(gptq_config *config, const char *layer) {
    const pattern_matcher *matcher = config->matcher;
    bool had_stopped = matcher->has_stopped;
    size_t found = pattern_first_match(config->matcher, config->patterns, layer);
    if (found < config->claims.count) {
        return &config->claims.items[found];
    }
    if (matcher->has_stopped && !had_stopped && !matcher->has_failed) {
        log_problem(config->file.log, &costly_patterns, config->file.file, layer,
                    "matching the dynamic patterns passes the limit on steps or on a name's "
                    "length, so from here on widths and groups are taken from the tensors");
    }
    return matcher->has_stopped ? &config->unknown : &config->defaults;
}
