#include "base/file.h"
#include "base/float_mode.h"
#include "base/status.h"
#include "checkpoint/gguf/gguf.h"

#include <stdlib.h>

settings checkpoint_config(qc_checkpoint *self, const char *name) {
    settings config = {&self->log, name, "", NULL};
    for (size_t i = 0; i < self->configs.count; i++) {
        if (strcmp(self->configs.items[i].name, name) == 0) {
            config.object = self->configs.items[i].root;
            return config;
        }
    }
    size_t place = self->configs.count;
    LIST_ADD(&self->log.memory, self->configs, ((config_file){name, NULL}));
    if (self->configs.count > place && folder_has(&self->files, name)) {
        size_t size = 0;
        char *text = folder_read_text(&self->files, name, &size);
        self->configs.items[place].root = text ? config_parse(&self->log, name, text, size) : NULL;
        config.object = self->configs.items[place].root;
        free(text);
    }
    return config;
}

/* Each library writes its version into a config, but a transformers model in a diffusers pipeline
 * may have both, and some diffusers models have a model_type. */
static bool is_diffusers_config(const cJSON *config) {
    return setting_quietly(config, "_diffusers_version|_class_name") &&
           !setting_quietly(config, "transformers_version|architectures");
}

bool is_diffusers_model(const qc_checkpoint *self) {
    return self->model.by_diffusers ||
           (self->weights_name &&
            strncmp(self->weights_name, DIFFUSERS_BASE, strlen(DIFFUSERS_BASE)) == 0);
}

/* These only help to tell layers apart, so a value of an odd type is no problem. */
static void read_model_config(qc_checkpoint *self) {
    settings config = checkpoint_config(self, "config.json");
    const char *type = cJSON_GetStringValue(setting_quietly(config.object, "model_type"));
    const cJSON *tied = setting_quietly(config.object, "tie_word_embeddings");
    self->model.type = type ? type : "";
    self->model.by_diffusers = is_diffusers_config(config.object);
    json_integer(setting_quietly(config.object, "vocab_size"), &self->model.vocabulary);
    self->model.has_vision = setting_quietly(config.object, "vision_config") != NULL;
    /* Other programs give that key other meanings, so it counts only if it names a method. */
    const cJSON *older = setting_quietly(config.object, OLDER_CONFIG_KEY);
    self->model.has_older_config = cJSON_IsString(setting_quietly(older, "quant_method"));
    if (cJSON_IsBool(tied)) {
        self->model.tied = cJSON_IsTrue(tied) ? QC_ALWAYS : QC_NEVER;
    }
}

typedef struct open_request {
    const char *path; /* NULL for files in memory */
    const qc_memory_file *files;
    size_t file_count;
    qc_inspect_options options;
    bool checks_values, refuses_errors, trusts_labels;
} open_request;

static void read_safetensors(qc_checkpoint *self) {
    read_model_config(self);
    read_weights(self);
    choose_method(self);
    self->patterns.log = &self->log;
    find_layers(self);
    pattern_matcher_free(&self->patterns);
}

static qc_status read_checkpoint(qc_checkpoint *self, const open_request *asked, qc_error *error) {
    self->options = asked->options;
    self->trusts_labels = asked->trusts_labels;
    self->files =
        (folder){.log = &self->log, .memory = asked->files, .memory_count = asked->file_count};
    if (asked->path) {
        TRY(locate_folder(self, asked->path, error));
    }
    self->is_gguf = holds_gguf(self);
    if (self->is_gguf) {
        read_gguf_files(self);
        find_gguf_layers(self);
    } else {
        read_safetensors(self);
    }
    if (asked->checks_values && !(asked->refuses_errors && self->log.errors > 0)) {
        (self->is_gguf ? check_gguf_values : check_stored_values)(self);
    }
    /* What seems wrong with a file that was being rewritten is not worth reporting. */
    if (!log_stopped(&self->log)) {
        TRY(folder_check_unchanged(&self->files, error));
    }
    return log_verdict(&self->log, asked->refuses_errors, error);
}

static qc_status open_checkpoint(open_request asked, qc_checkpoint **checkpoint, qc_error *error) {
    *checkpoint = calloc(1, sizeof **checkpoint);
    qc_status status =
        *checkpoint ? read_checkpoint(*checkpoint, &asked, error) : OUT_OF_MEMORY(error);
    if (status != QC_OK) {
        qc_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}

qc_status qc_checkpoint_open(const char *path, qc_checkpoint **checkpoint, qc_error *error) {
    return qc_checkpoint_open_as(path, NULL, checkpoint, error);
}

qc_status qc_checkpoint_open_as(const char *path, const char *format, qc_checkpoint **checkpoint,
                                qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    open_request asked = {
        .path = path, .options.checkpoint_format = format, .refuses_errors = true};
    return open_checkpoint(asked, checkpoint, error);
}

qc_status qc_checkpoint_inspect(const char *path, const qc_inspect_options *options,
                                qc_checkpoint **checkpoint, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    open_request asked = {.path = path, .checks_values = true};
    if (options) {
        asked.options = *options;
    }
    return open_checkpoint(asked, checkpoint, error);
}

qc_status qc_checkpoint_inspect_memory(const qc_memory_file *files, size_t count,
                                       qc_checkpoint **checkpoint, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    open_request asked = {.files = files, .file_count = count, .checks_values = true};
    return open_checkpoint(asked, checkpoint, error);
}

qc_status checkpoint_open_whole(const char *path, const qc_inspect_options *options,
                                qc_checkpoint **checkpoint, qc_error *error) {
    open_request asked = {
        .path = path, .options = *options, .checks_values = true, .refuses_errors = true};
    TRY(open_checkpoint(asked, checkpoint, error));
    if ((*checkpoint)->one_shard) {
        qc_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
        return QC_FAIL(error, QC_ERROR_VALUE, "%s is one shard of a model; give its folder", path);
    }
    return QC_OK;
}

static bool has_gptq_layer(const qc_checkpoint *self) {
    bool found = false;
    for (size_t i = 0; i < self->layers.count && !found; i++) {
        found = has_prefix(self->layers.items[i].info.format, "gptq");
    }
    return found;
}

qc_status checkpoint_open_to_compare(const char *path, const char *format,
                                     qc_checkpoint **checkpoint, qc_error *error) {
    open_request asked = {.path = path, .trusts_labels = true};
    TRY(open_checkpoint(asked, checkpoint, error));
    if (format && has_gptq_layer(*checkpoint)) {
        qc_checkpoint_close(*checkpoint);
        asked.options.checkpoint_format = format;
        TRY(open_checkpoint(asked, checkpoint, error));
    }
    const qc_checkpoint *opened = *checkpoint;
    qc_status status = log_verdict(&opened->log, opened->damaged || opened->log.foreign, error);
    if (status != QC_OK) {
        qc_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}

qc_status qc_checkpoint_check_unchanged(const qc_checkpoint *checkpoint, qc_error *error) {
    return folder_check_unchanged(&checkpoint->files, error);
}

void qc_checkpoint_close(qc_checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    for (size_t i = 0; i < checkpoint->configs.count; i++) {
        cJSON_Delete(checkpoint->configs.items[i].root);
    }
    folder_close(&checkpoint->files);
    pool_free(&checkpoint->log.memory);
    free(checkpoint);
}

const qc_stored_layer *qc_checkpoint_layer_at(const qc_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->layers.count ? &checkpoint->layers.items[index].info : NULL;
}

const qc_stored_tensor *qc_checkpoint_tensor_at(const qc_checkpoint *checkpoint, size_t index) {
    const tensor_list *tensors = &checkpoint->header.tensors;
    return index < tensors->count ? &tensors->items[index].info : NULL;
}

const qc_problem *qc_checkpoint_problem_at(const qc_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->log.found.count ? &checkpoint->log.found.items[index] : NULL;
}

qc_checkpoint_summary qc_checkpoint_summarize(const qc_checkpoint *checkpoint) {
    qc_checkpoint_summary summary = {.files = checkpoint->file_count,
                                     .tensors = checkpoint->header.tensors.count,
                                     .layers = checkpoint->layers.count,
                                     .errors = checkpoint->log.errors,
                                     .warnings =
                                         checkpoint->log.found.count - checkpoint->log.errors};
    for (size_t i = 0; i < summary.tensors; i++) {
        summary.bytes += checkpoint->header.tensors.items[i].info.bytes;
    }
    return summary;
}

const char *qc_checkpoint_metadata(const qc_checkpoint *checkpoint, const char *key) {
    for (size_t i = checkpoint->header.metadata.count; i-- > 0;) {
        if (strcmp(checkpoint->header.metadata.items[i].key, key) == 0) {
            return checkpoint->header.metadata.items[i].value;
        }
    }
    return NULL;
}
