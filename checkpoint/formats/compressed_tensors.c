/* Reads the config of compressed-tensors, and finds each module's scheme in it. */
#include "checkpoint/formats/compressed_tensors.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/names.h"
#include "checkpoint/roles.h"
#include "formats/mx.h"

#include <ctype.h>
#include <inttypes.h>
#include <strings.h>

#define PATTERN_PREFIX "re:"

static const problem_kind rotated_weights = {
    QC_PROBLEM_WARNING, "rotated-weights",
    "Use the layers to test kernels. For a dense model that runs, use compressed-tensors itself."};

static const char *const strategy_names[STRATEGY_COUNT] = {[STRATEGY_TENSOR] = "tensor",
                                                           [STRATEGY_CHANNEL] = "channel",
                                                           [STRATEGY_GROUP] = "group",
                                                           [STRATEGY_TENSOR_GROUP] = "tensor_group",
                                                           [STRATEGY_BLOCK] = "block"};

/* The library's formats, and ours for them. In "dense", nothing has been rounded yet. */
static const struct {
    const char *storage, *format;
    bool holds_integers;
} storages[] = {{PACK_QUANTIZED, "int", true},
                {INT_QUANTIZED, "int", true},
                {"float-quantized", "fp8", false},
                {"mxfp8-quantized", "mxfp8", false},
                {"mxfp4-pack-quantized", "mxfp4", false},
                {"nvfp4-pack-quantized", "nvfp4", false}};

const char *strategy_name(scale_strategy strategy) {
    return strategy_names[strategy];
}

const char *compressed_storage(const char *format) {
    size_t i = 0;
    while (strcmp(storages[i].format, format) != 0) {
        i++;
    }
    return storages[i].storage;
}

static bool is_word(const char *text, const char *word) {
    return text && strcasecmp(text, word) == 0;
}

static bool refuse(const settings *from, const char *key, const char *value) {
    return log_problem(from->log, &unsupported_format, from->file, from->layer,
                       "the %s \"%.200s\" of " COMPRESSED_TENSORS " is not supported", key, value);
}

static settings member_settings(const settings *from, const char *key) {
    return (settings){from->log, from->file, from->layer, setting_object(from, key)};
}

static scale_strategy implied_strategy(int64_t group_size) {
    if (group_size == ABSENT) {
        return STRATEGY_TENSOR;
    }
    return group_size == -1 ? STRATEGY_CHANNEL : STRATEGY_GROUP;
}

static void read_strategy(const settings *weights, weight_scheme *scheme) {
    scheme->group_size = setting_integer(weights, "group_size", ABSENT);
    const char *name =
        setting_text(weights, "strategy", strategy_name(implied_strategy(scheme->group_size)));
    scale_strategy found = STRATEGY_TENSOR;
    while (found < STRATEGY_COUNT && !is_word(name, strategy_name(found))) {
        found++;
    }
    if (found == STRATEGY_COUNT) {
        refuse(weights, "strategy", name);
        return;
    }
    scheme->strategy = found;
    bool has_groups = found == STRATEGY_GROUP || found == STRATEGY_TENSOR_GROUP;
    if (has_groups != (scheme->group_size > 0)) {
        log_problem(weights->log, &bad_setting, weights->file, weights->layer,
                    "the strategy %s %s a positive group_size", strategy_name(found),
                    has_groups ? "needs" : "cannot have");
    }
}

/* Under "weight", the inputs were sorted only while the layer was being quantized. */
static bool reorders_groups(const settings *weights) {
    const cJSON *value = setting(weights, "actorder");
    const char *word = cJSON_GetStringValue(value);
    if (cJSON_IsTrue(value) || is_word(word, "group") || is_word(word, "dynamic")) {
        return true;
    }
    if (value && !cJSON_IsFalse(value) && !is_word(word, "weight") && !is_word(word, "static")) {
        log_problem(weights->log, &bad_setting, weights->file, weights->layer,
                    "actorder must be group or weight, not %s", config_value_text(value).text);
    }
    return false;
}

/* Older configs of mixed precision do not give each group's format. MXFP8 then passes as FP8, which
 * reads E8M0 scales too. */
static const char *implied_float_format(const weight_scheme *scheme) {
    if (scheme->bits != NIBBLE_BITS) {
        return "fp8";
    }
    return scheme->group_size == MX_GROUP_SIZE ? "mxfp4" : "nvfp4";
}

/* `storage` may be NULL. */
static void find_format(const settings *group, const char *storage, bool holds_integers,
                        weight_scheme *scheme) {
    if (!storage || is_word(storage, "mixed-precision")) {
        scheme->format = holds_integers ? "int" : implied_float_format(scheme);
        return;
    }
    /* Such a group is refused only if the file has scales for it. */
    if (is_word(storage, "dense")) {
        scheme->format = scheme->storage = "dense";
        return;
    }
    if (is_word(storage, "naive-quantized")) {
        storage = holds_integers ? INT_QUANTIZED : "float-quantized";
    }
    size_t i = 0;
    while (i < LENGTH(storages) && !is_word(storage, storages[i].storage)) {
        i++;
    }
    if (i == LENGTH(storages)) {
        refuse(group, "format", storage);
    } else if (storages[i].holds_integers != holds_integers) {
        log_problem(group->log, &bad_setting, group->file, group->layer,
                    "the format %s cannot hold weights of the type %s", storages[i].storage,
                    holds_integers ? "int" : "float");
    } else {
        scheme->storage = storages[i].storage;
        scheme->format = storages[i].format;
    }
}

static void check_integers(const settings *weights, const weight_scheme *scheme) {
    if (!format_has_width("int", scheme->bits)) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "num_bits is %" PRId64 ", but only integers of 4 and 8 bits are supported",
                    scheme->bits);
    }
    if (scheme->strategy == STRATEGY_BLOCK || scheme->strategy == STRATEGY_TENSOR_GROUP) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "the strategy %s is not supported for integers",
                    strategy_name(scheme->strategy));
    }
}

static block_shape read_block(const settings *weights, const weight_scheme *scheme) {
    if (scheme->strategy == STRATEGY_TENSOR) {
        return (block_shape){WHOLE, WHOLE};
    }
    if (scheme->strategy != STRATEGY_BLOCK) {
        return (block_shape){1, scheme->strategy == STRATEGY_CHANNEL ? WHOLE : scheme->group_size};
    }
    if (!setting_quietly(weights->object, "block_structure")) {
        log_problem(weights->log, &bad_setting, weights->file, weights->layer,
                    "the strategy block needs a block_structure");
    }
    return setting_block(weights, "block_structure", (block_shape){0});
}

static void check_floats(const settings *weights, const weight_scheme *scheme) {
    const weight_format *format = format_find(scheme->format);
    bool has_blocks = format_param_name(format, DIM_BLOCK_ROWS) != NULL;
    if (!format_has_width(format->name, scheme->bits)) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "num_bits is %" PRId64 ", which is not supported for floats stored as %s",
                    scheme->bits, format->name);
    } else if (!scheme->is_symmetric || scheme->has_group_index) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "%s is not supported for floats",
                    scheme->is_symmetric ? "the actorder group" : "a symmetric of false");
    } else if (has_blocks && scheme->strategy == STRATEGY_TENSOR_GROUP) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "the strategy tensor_group is not supported for fp8");
    } else if (!has_blocks && scheme->group_size != format_usual_group_size(format)) {
        log_problem(weights->log, &unsupported_format, weights->file, weights->layer,
                    "%s is supported only with a group_size of %" PRId64, format->name,
                    format_usual_group_size(format));
    }
}

static void read_scheme(const settings *group, const char *outer_storage, weight_scheme *scheme) {
    settings weights = member_settings(group, "weights");
    scheme->name = group->layer;
    if (!weights.object) {
        return;
    }
    const char *type = setting_text(&weights, "type", "int");
    bool holds_integers = is_word(type, "int");
    if (!holds_integers && !is_word(type, "float")) {
        refuse(&weights, "type", type);
        return;
    }
    scheme->bits = setting_integer(&weights, "num_bits", 8);
    scheme->is_symmetric = setting_flag(&weights, "symmetric") != QC_NEVER;
    scheme->has_group_index = reorders_groups(&weights);
    read_strategy(&weights, scheme);
    find_format(group, setting_text(group, "format", outer_storage), holds_integers, scheme);
    if (holds_integers) {
        check_integers(&weights, scheme);
    } else if (format_is_groupwise(format_find(scheme->format))) {
        scheme->block = read_block(&weights, scheme);
        check_floats(&weights, scheme);
    }
}

static void add_targets(const settings *from, const char *key, weight_scheme *scheme,
                        module_targets *targets) {
    const cJSON *list = setting(from, key);
    bool is_sound = !list || cJSON_IsArray(list);
    for (const cJSON *item = list ? list->child : NULL; is_sound && item; item = item->next) {
        is_sound = cJSON_IsString(item);
        if (is_sound) {
            module_target target = {item->valuestring, scheme, targets->all.count};
            LIST_ADD(&from->log->memory, targets->all, target);
        }
    }
    if (!is_sound) {
        log_problem(from->log, &bad_setting, from->file, from->layer,
                    "%s must be a list of strings", key);
    }
}

static int by_text_then_place(const void *left, const void *right) {
    const module_target *a = left;
    const module_target *b = right;
    int order = strcmp(a->text, b->text);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

/* Of two groups that have one target, the library keeps the later. */
static void sort_targets(const settings *file, module_targets *targets) {
    LIST_SORT(targets->all, by_text_then_place);
    module_target *items = targets->all.items;
    size_t kept = 0;
    for (size_t i = 0; i < targets->all.count; i++) {
        if (kept > 0 && strcmp(items[kept - 1].text, items[i].text) == 0) {
            kept--;
            if (items[kept].scheme != items[i].scheme) {
                log_problem(file->log, &duplicate_name, file->file, items[i].text,
                            "it is a target of %.100s and of %.100s, which is used",
                            items[kept].scheme->name, items[i].scheme->name);
            }
        }
        items[kept++] = items[i];
    }
    targets->all.count = kept;
}

static void compile_patterns(compressed_config *config, module_targets *targets) {
    problem_log *log = config->file.log;
    sort_targets(&config->file, targets);
    size_t bytes = 0;
    for (size_t i = 0; i < targets->all.count; i++) {
        const char *text = targets->all.items[i].text;
        if (!has_prefix(text, PATTERN_PREFIX)) {
            continue;
        }
        bytes += strlen(text) + 1;
        if (bytes > MAX_PATTERN_BYTES) {
            log_problem(log, &past_limit, config->file.file, "",
                        "its patterns have over %d bytes, the limit", MAX_PATTERN_BYTES);
            return;
        }
        targets->first_pattern = i - targets->patterns.count;
        pattern_add(config->matcher, &targets->patterns, config->file.file,
                    text + strlen(PATTERN_PREFIX));
    }
}

static void read_groups(compressed_config *config) {
    const settings *file = &config->file;
    const char *storage = setting_text(file, "format", NULL);
    const cJSON *groups = setting_object(file, "config_groups");
    for (const cJSON *member = groups ? groups->child : NULL; member; member = member->next) {
        settings group = {file->log, file->file, member->string, member};
        weight_scheme *scheme = pool_allocate(&file->log->memory, 1, sizeof *scheme);
        if (cJSON_IsArray(member)) {
            refuse(file, "preset scheme", member->string);
        } else if (!cJSON_IsObject(member) && !cJSON_IsNull(member)) {
            log_problem(file->log, &bad_setting, file->file, member->string,
                        "a group must be an object");
        } else if (scheme) {
            read_scheme(&group, storage, scheme);
            add_targets(&group, "targets", scheme, &config->targets);
            LIST_ADD(&file->log->memory, config->formats, scheme->format ? scheme->format : "");
        }
    }
    sort_distinct(&config->formats);
}

static void check_other_compression(const settings *file) {
    settings sparsity = member_settings(file, "sparsity_config");
    const char *storage = setting_text(&sparsity, "format", "dense");
    if (!is_word(storage, "dense")) {
        refuse(file, "sparse format", storage);
    }
    const cJSON *transforms = setting_object(file, "transform_config");
    if (transforms && transforms->child) {
        log_problem(file->log, &rotated_weights, file->file, "",
                    "it has a transform_config, so W is in a rotated basis, and the model may "
                    "rotate x as it runs");
    }
}

static void *read_config(qc_checkpoint *checkpoint) {
    problem_log *log = &checkpoint->log;
    settings file = config_of_method(checkpoint, COMPRESSED_TENSORS);
    compressed_config *config = file.object ? pool_allocate(&log->memory, 1, sizeof *config) : NULL;
    if (!config) {
        return NULL;
    }
    size_t errors = log->errors;
    *config = (compressed_config){.file = file,
                                  .version = setting_text(&file, "version", ""),
                                  .matcher = &checkpoint->patterns};
    read_groups(config);
    add_targets(&file, "ignore", NULL, &config->ignored);
    check_other_compression(&file);
    compile_patterns(config, &config->ignored);
    compile_patterns(config, &config->targets);
    config->broken = log->errors > errors || log_stopped(log);
    return config;
}

/* The module's own name wins over the patterns, which are tried in sorted order. */
static const module_target *target_by_name(const compressed_config *config,
                                           const module_targets *targets, const char *module) {
    const module_target *exact = LIST_FIND(targets->all, module);
    if (exact) {
        return exact;
    }
    size_t found = pattern_first_match(config->matcher, targets->patterns, module);
    return found < targets->patterns.count ? &targets->all.items[targets->first_pattern + found]
                                           : NULL;
}

static bool is_class_name(const char *target) {
    return isupper((unsigned char)*target) && !strchr(target, '.');
}

/* A file does not show classes, so an embedding is told by its name. A model's own class, such as
 * FalconLinear, is taken for the module's if no other group has a class. */
static weight_scheme *scheme_by_class(const module_targets *targets, const char *module) {
    const module_target *usual = LIST_FIND(targets->all, "Embedding");
    if (!usual || !has_table_name(module)) {
        usual = LIST_FIND(targets->all, "Linear");
    }
    if (usual) {
        return usual->scheme;
    }
    weight_scheme *found = NULL;
    const module_target *end = LIST_END(targets->all);
    for (const module_target *target = targets->all.items; target < end; target++) {
        if (!is_class_name(target->text) || strcmp(target->text, "Embedding") == 0) {
            continue;
        }
        if (found && found != target->scheme) {
            return NULL;
        }
        found = target->scheme;
    }
    return found;
}

static weight_scheme *find_scheme(compressed_config *config, const char *module) {
    if (target_by_name(config, &config->ignored, module)) {
        return NULL;
    }
    const module_target *target = target_by_name(config, &config->targets, module);
    weight_scheme *scheme = target ? target->scheme : scheme_by_class(&config->targets, module);
    if (!config->matcher->has_stopped) {
        return scheme && scheme->format ? scheme : NULL;
    }
    config->broken = true;
    if (!config->matcher->has_failed) {
        log_problem(config->file.log, &past_limit, config->file.file, module,
                    "matching the patterns passes the limit on steps or on a name's length");
    }
    return NULL;
}

weight_scheme *compressed_scheme_for(compressed_config *config, const char *module) {
    if (!config->last_module || strcmp(config->last_module, module) != 0) {
        config->last_module = module;
        config->last_scheme = config->broken ? NULL : find_scheme(config, module);
    }
    return config->last_scheme;
}

bool compressed_gives_format(compressed_config *config, const char *module, const char *format) {
    const weight_scheme *scheme = compressed_scheme_for(config, module);
    return scheme && strcmp(scheme->format, format) == 0;
}

static bool may_have_format(const void *config, const char *format) {
    return LIST_FIND(((const compressed_config *)config)->formats, format) != NULL;
}

static void refuse_layer(compressed_config *config, const char *module) {
    const settings *file = &config->file;
    weight_scheme *scheme = compressed_scheme_for(config, module);
    if (scheme && !scheme->was_refused) {
        scheme->was_refused = true;
        log_problem(
            file->log, &unsupported_format, file->file, module,
            "it and the other layers of %.100s are %s (the format \"%s\" of " COMPRESSED_TENSORS
            "), which is not supported",
            scheme->name, scheme->format, scheme->storage ? scheme->storage : "");
    } else if (!scheme && !config->broken) {
        const module_target *ignoring = target_by_name(config, &config->ignored, module);
        log_problem(file->log, &config_mismatch, file->file, module,
                    "it is quantized, but %s%.300s",
                    ignoring ? "`ignore` has " : "no group that has `weights` targets it",
                    ignoring ? ignoring->text : "");
    }
}

/* Refuses each quantized layer that no format has claimed. */
static void check_unclaimed(qc_checkpoint *checkpoint, void *context) {
    static const char *const of_weights[] = {"weight", "weight_packed", "weight_scale", NULL};
    /* Some versions save these for floats too, where they say nothing. */
    static const char *const needless[] = {"weight_zero_point", "weight_shape", NULL};
    compressed_config *config = context;
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        const stored_tensor *tensor = &checkpoint->header.tensors.items[i];
        if (!has_suffix(tensor->info.name, ".weight_packed") &&
            !has_suffix(tensor->info.name, ".weight_scale")) {
            continue;
        }
        const char *module = module_of(checkpoint, tensor);
        if (!tensor->info.in_layer) {
            refuse_layer(config, module);
            claim_tensors(checkpoint, module, of_weights);
        }
        claim_tensors(checkpoint, module, needless);
    }
    claim_scales_of_activations(checkpoint, config->file.object);
}

const stored_method compressed_tensors_method = {
    .name = COMPRESSED_TENSORS,
    .read_config = read_config,
    .print_config = compressed_print_config,
    .may_have_format = may_have_format,
    .check_unclaimed = check_unclaimed,
    .note_layer = compressed_note_layer,
};
