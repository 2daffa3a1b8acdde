/* Decides which method of quantization a checkpoint's config stands for. */
#include "base/status.h"
#include "checkpoint/format.h"

#include <strings.h>

const char *const quantization_config_files[] = {"quantize_config.json", "quant_config.json"};

settings embedded_config(qc_checkpoint *self) {
    settings config = checkpoint_config(self, "config.json");
    const cJSON *model = config.object;
    config.object = setting_quietly(model, "quantization_config");
    if (!config.object) {
        config.object =
            setting_quietly(setting_quietly(model, "text_config"), "quantization_config");
    }
    if (!config.object && self->model.has_older_config) {
        config.object = setting_quietly(model, OLDER_CONFIG_KEY);
    }
    return config;
}

settings quantization_config(qc_checkpoint *self) {
    for (size_t i = 0; i < LENGTH(quantization_config_files); i++) {
        if (folder_has(&self->files, quantization_config_files[i])) {
            return checkpoint_config(self, quantization_config_files[i]);
        }
    }
    return embedded_config(self);
}

bool names_method(const settings *config, const char *method) {
    const char *named = cJSON_GetStringValue(setting_quietly(config->object, METHOD_KEYS));
    return named && strcasecmp(named, method) == 0;
}

bool method_is(const qc_checkpoint *self, const char *method) {
    return self->method && method && strcasecmp(self->method, method) == 0;
}

settings config_of_method(qc_checkpoint *self, const char *method) {
    settings config = embedded_config(self);
    if (!names_method(&config, method)) {
        config = quantization_config(self);
        config.object = method_is(self, method) ? config.object : NULL;
    }
    return config;
}

static const char *recognized_method(qc_checkpoint *self, const cJSON *config) {
    const stored_method *const *method = stored_methods;
    while (*method && !((*method)->recognizes && (*method)->recognizes(self, config))) {
        method++;
    }
    return *method ? (*method)->name : NULL;
}

static const checkpoint_format *recognized_format(qc_checkpoint *self, const cJSON *config) {
    const checkpoint_format *const *format = checkpoint_formats;
    while (*format && !((*format)->recognizes && (*format)->recognizes(self, config))) {
        format++;
    }
    return *format;
}

void choose_method(qc_checkpoint *self) {
    problem_log *log = &self->log;
    size_t errors = log->errors;
    settings config = quantization_config(self);
    if (config.object && !cJSON_IsObject(config.object)) {
        log_problem(log, &bad_setting, config.file, "", "quantization_config must be an object");
    }
    const char *named = self->method = setting_text(&config, METHOD_KEYS, NULL);
    if (named) {
        refuse_foreign_method(&config, named);
    } else {
        self->method = recognized_method(self, config.object);
    }
    /* Against a method that is named, only the tensors are evidence. */
    const checkpoint_format *found = recognized_format(self, named ? NULL : config.object);
    if (found && !log->foreign) {
        if (named && !method_is(self, found->method)) {
            log_problem(log, &config_mismatch, config.file, "",
                        "quant_method is \"%.200s\", but the tensors have the shapes of %s", named,
                        found->family);
        }
        self->method = found->method;
    }
    bool is_unreadable =
        folder_has(&self->files, config.file) && !checkpoint_config(self, config.file).object;
    self->config_is_broken = log->errors > errors || is_unreadable;
}
