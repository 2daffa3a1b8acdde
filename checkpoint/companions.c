#include "checkpoint/companions.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/output.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#define MAX_COMPANION_BYTES ((size_t)1 << 30)
#define MODULE_FOLDER "[0-9]_*" /* sentence-transformers has one for each module: 1_Pooling */

/* A list of what to take, not of what to leave: the input may be one file in ~/Downloads. */
static const char *const companion_names[] = {"generation_config.json",
                                              "tokenizer*",
                                              "special_tokens_map.json",
                                              "added_tokens.json",
                                              "vocab.*",
                                              "merges.txt",
                                              "*.model",
                                              "*.spm",
                                              "*.tiktoken",
                                              "tekken.json",
                                              "chat_template.*",
                                              "*processor_config.json",
                                              "modules.json",
                                              "sentence_*.json",
                                              MODULE_FOLDER,
                                              "config_sentence_transformers.json",
                                              "configuration_*.py",
                                              "modeling_*.py",
                                              "tokenization_*.py",
                                              "*processing_*.py",
                                              "LICEN[CS]E*",
                                              "NOTICE*"};

static qc_status copy_file(output *to, const char *name, qc_error *error) {
    const char *path = pool_print(&to->memory, "%s/%s", to->source->files.path, name);
    char *bytes = NULL;
    size_t size = 0;
    TRY(file_read(path, MAX_COMPANION_BYTES, &bytes, &size, error));
    sink file;
    qc_status status = draft_create(&to->draft, name, &file, error);
    if (status == QC_OK) {
        status = sink_write(&file, 0, bytes, size, error);
    }
    free(bytes);
    return sink_finish(&file, status, error);
}

bool is_companion(const char *name) {
    bool found = false;
    for (size_t i = 0; i < LENGTH(companion_names); i++) {
        found |= fnmatch(companion_names[i], name, 0) == 0;
    }
    return found;
}

static qc_status copy_companion(output *to, const char *name, qc_error *error) {
    static const char *const module_files[] = {"config.json", "model" WEIGHTS_SUFFIX};
    const folder *files = &to->source->files;
    struct stat facts;
    if (fnmatch(MODULE_FOLDER, name, 0) != 0) {
        const char *path = pool_print(&to->memory, "%s/%s", files->path, name);
        return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode) ? QC_OK
                                                                 : copy_file(to, name, error);
    }
    for (size_t i = 0; i < LENGTH(module_files); i++) {
        const char *inner = pool_print(&to->memory, "%s/%s", name, module_files[i]);
        if (folder_has(files, inner)) {
            TRY(copy_file(to, inner, error));
        }
    }
    return QC_OK;
}

/* In any case, as settings are read. */
static bool is_key(span key, const char *word) {
    char text[64];
    if (key.size >= sizeof text) {
        return false;
    }
    span_decode(key, text);
    return strcasecmp(text, word) == 0;
}

static bool describes_quantization(span key) {
    bool found = is_key(key, "quantization_config");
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
        if (describes_quantization(key)) {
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

static void print_edited_config(FILE *stream, output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    bool any = print_edited_members(stream, to, &json);
    if (to->format && to->format->print_config) {
        fprintf(stream, "%s\n  \"quantization_config\": ", any ? "," : "");
        to->format->print_config(stream, to);
    }
    fputs("\n}\n", stream);
}

static bool holds_quantization(scanner *json) {
    bool found = false;
    span key;
    scan_open(json, '{');
    while (scan_member(json, &key)) {
        if (opens_text_config(json, key)) {
            found |= holds_quantization(json);
        } else {
            found |= describes_quantization(key);
            scan_value(json);
        }
    }
    return found;
}

static bool needs_editing(const output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    bool has_bom = json.at != json.start; /* which Python's json refuses */
    return has_bom || to->dtype != QC_NONE || (to->format && to->format->print_config) ||
           holds_quantization(&json);
}

qc_status output_model_config(output *to, qc_error *error) {
    if (!to->source || !to->source->files.path || !folder_has(&to->source->files, "config.json")) {
        return QC_OK;
    }
    const char *path = pool_print(&to->memory, "%s/config.json", to->source->files.path);
    char *text = NULL;
    TRY(file_read(path, MAX_HEADER_BYTES, &text, &to->model_config.size, error));
    to->model_config.text = text;
    qc_status status = needs_editing(to)
                           ? output_text(to, "config.json", print_edited_config, error)
                           : copy_file(to, "config.json", error);
    free(text);
    return status;
}

qc_status output_companions(output *to, qc_error *error) {
    if (!to->source || !to->source->files.path) {
        return QC_OK;
    }
    name_list names = folder_list(&to->source->files, &to->memory);
    for (size_t i = 0; i < names.count; i++) {
        if (is_companion(names.items[i])) {
            TRY(copy_companion(to, names.items[i], error));
        }
    }
    return QC_OK;
}
