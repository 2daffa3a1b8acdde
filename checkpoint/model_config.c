#include "checkpoint/model_config.h"

#include "base/status.h"

#include <stdlib.h>
#include <strings.h>

/* In any case, as settings are read. */
static bool is_key(span key, const char *word) {
    char text[64];
    if (key.size >= sizeof text) {
        return false;
    }
    span_decode(key, text);
    return strcasecmp(text, word) == 0;
}

/* Whether it says how the input's weights are stored, which is not true of the output's. */
static bool describes_storage(const output *to, span key) {
    bool found = is_key(key, "quantization_config") || is_key(key, WEIGHTS_NAME_KEY);
    found |= is_key(key, OLDER_CONFIG_KEY) && to->source && to->source->model.has_older_config;
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        for (const char *const *name = (*format)->config_keys; *name; name++) {
            found |= is_key(key, *name);
        }
    }
    return found;
}

static bool opens_text_config(scanner *json, span key) {
    return is_key(key, "text_config") && scan_peek(json) == '{';
}

/* Prints an object without its closing brace, and returns whether it has a member. They are copied
 * as text, because cJSON would print 1.0 as 1 and Infinity as null. */
static bool print_edited_members(FILE *stream, const output *to, scanner *json) {
    bool any = false;
    span key;
    fputc('{', stream);
    scan_open(json, '{');
    while (scan_member(json, &key)) {
        if (describes_storage(to, key)) {
            scan_value(json);
            continue;
        }
        fprintf(stream, "%s\n%*s\"%.*s\": ", any ? "," : "", 2 * json->depth, "", (int)key.size,
                key.text);
        any = true;
        if (opens_text_config(json, key)) {
            print_edited_members(stream, to, json);
            fprintf(stream, "\n%*s}", 2 * json->depth, "");
            continue;
        }
        scan_peek(json);
        const char *value = json->at;
        scan_value(json);
        if (to->dtype != QC_NONE && (is_key(key, "dtype") || is_key(key, "torch_dtype"))) {
            fprintf(stream, "\"%s\"", torch_dtype_name(to->dtype));
        } else {
            fwrite(value, 1, (size_t)(json->at - value), stream);
        }
    }
    return any;
}

/* What prints quantization_config; NULL if the output has none. */
static printer *config_printer(const output *to) {
    if (!to->format) {
        return NULL;
    }
    return to->method ? to->method->print_config : to->format->print_config;
}

static void print_edited_config(FILE *stream, output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    bool any = print_edited_members(stream, to, &json);
    if (config_printer(to)) {
        fprintf(stream, "%s\n  \"quantization_config\": ", any ? "," : "");
        config_printer(to)(stream, to);
    }
    fputs("\n}\n", stream);
}

static bool holds_storage_keys(const output *to, scanner *json) {
    bool found = false;
    span key;
    scan_open(json, '{');
    while (scan_member(json, &key)) {
        if (opens_text_config(json, key)) {
            found |= holds_storage_keys(to, json);
        } else {
            found |= describes_storage(to, key);
            scan_value(json);
        }
    }
    return found;
}

static bool needs_editing(const output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    bool has_bom = json.at != json.start; /* which Python's json refuses */
    return has_bom || to->dtype != QC_NONE || config_printer(to) || holds_storage_keys(to, &json);
}

static void print_model_config(FILE *stream, output *to) {
    if (needs_editing(to)) {
        print_edited_config(stream, to);
    } else {
        fwrite(to->model_config.text, 1, to->model_config.size, stream);
    }
}

/* It is read through the source that was checked, so that it cannot be another model's by now. */
qc_status output_model_config(output *to, qc_error *error) {
    const folder *files = to->source && !to->source->is_gguf ? &to->source->files : NULL;
    if (!files || !files->path || !folder_has(files, MODEL_CONFIG)) {
        to->model_config = (span){"{}", strlen("{}")};
        bool is_needed = to->format && to->format->lives_in_model_config;
        return is_needed ? output_text(to, MODEL_CONFIG, print_model_config, error) : QC_OK;
    }
    const source *file = folder_opened(files, MODEL_CONFIG);
    if (!file) {
        return QC_FAIL(error, QC_ERROR_IO,
                       "%s gained a " MODEL_CONFIG " while it was being read; try again",
                       files->path);
    }
    if (!file->is_stamped || file->size > MAX_HEADER_BYTES) {
        return QC_FAIL(error, QC_ERROR_CORRUPT, "%s cannot be read; `quantcheck inspect` says why",
                       file->path);
    }
    char *text = pool_allocate(&to->memory, (size_t)file->size + 1, 1);
    if (!text) {
        return OUT_OF_MEMORY(error);
    }
    TRY(source_read(file, 0, text, (size_t)file->size, error));
    to->model_config = (span){text, (size_t)file->size};
    return output_text(to, MODEL_CONFIG, print_model_config, error);
}
