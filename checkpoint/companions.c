/* The files that travel with the weights: configs, tokenizers, remote code and licences. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/output.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#define MAX_COMPANION_BYTES ((size_t)1 << 30)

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

/* What to copy for an entry of the folder, or NULL. sentence-transformers keeps a config in a
 * folder for each of its modules, such as 1_Pooling. */
static const char *companion_for(output *to, const char *name) {
    const folder *files = &to->source->files;
    if (fnmatch("[0-9]_*", name, 0) == 0) {
        const char *config = pool_print(&to->memory, "%s/config.json", name);
        return folder_has(files, config) ? config : NULL;
    }
    for (size_t i = 0; i < LENGTH(companion_names); i++) {
        struct stat facts;
        if (fnmatch(companion_names[i], name, 0) == 0) {
            const char *path = pool_print(&to->memory, "%s/%s", files->path, name);
            return stat(path, &facts) != 0 || !S_ISDIR(facts.st_mode) ? name : NULL;
        }
    }
    return NULL;
}

static bool describes_quantization(span key) {
    bool found = span_is(key, "quantization_config");
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        for (const char *const *name = (*format)->config_keys; *name; name++) {
            found |= span_is(key, *name);
        }
    }
    return found;
}

/* Members are copied as text, because cJSON would print 1.0 as 1 and Infinity as null. */
static void print_edited_config(FILE *stream, output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    const char *separator = "\n  ";
    span key;
    fputc('{', stream);
    scan_open(&json, '{');
    while (scan_member(&json, &key) && scan_value(&json)) {
        if (describes_quantization(key)) {
            continue;
        }
        fputs(separator, stream);
        separator = ",\n  ";
        if (to->dtype != QC_NONE && (span_is(key, "dtype") || span_is(key, "torch_dtype"))) {
            fprintf(stream, "\"%.*s\": \"%s\"", (int)key.size, key.text,
                    torch_dtype_name(to->dtype));
        } else {
            fwrite(key.text - 1, 1, (size_t)(json.at - key.text) + 1, stream);
        }
    }
    if (to->format && to->format->print_config) {
        fprintf(stream, "%s\"quantization_config\": ", separator);
        to->format->print_config(stream, to);
    }
    fputs("\n}\n", stream);
}

static bool needs_editing(const output *to) {
    scanner json = scan_leniently(to->model_config.text, to->model_config.size, NULL);
    /* Python's json refuses a BOM. */
    bool needs =
        to->dtype != QC_NONE || (to->format && to->format->print_config) || json.at != json.start;
    span key;
    scan_open(&json, '{');
    while (scan_member(&json, &key) && scan_value(&json)) {
        needs |= describes_quantization(key);
    }
    return needs;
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
        const char *name = companion_for(to, names.items[i]);
        if (name) {
            TRY(copy_file(to, name, error));
        }
    }
    return QC_OK;
}
