#include "checkpoint/sidecar_files.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"
#include "checkpoint/model_config.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_ENTRIES = 50000,
    PIECE_BYTES = 1 << 16
};

#define HIDDEN "hidden"
#define TRAINING "training state"
#define WEIGHTS "other weights"
#define OUTDATED "describes the input's weights"
#define TEMPORARY "temporary"

typedef struct name_rule {
    const char *pattern; /* for an entry's own name, in any case; @(a|b) is a or b */
    const char *reason;
} name_rule;

static const name_rule left_files[] = {
    {"@(optimizer|scheduler|scaler|sampler|rng_state|random_states)*.@(pt|pth|bin|pkl|safetensors)",
     TRAINING},
    {"@(trainer_state.json|training_args.bin|*.tfevents.*|*_optim_states.pt|*.distcp)", TRAINING},
    {"@(quantize|quant|quantization|hf_quant)_config.json", OUTDATED},
    {"@(@(sha+([0-9])|md5|b2|check)sum?(s)?(.txt|.json)|*.@(sha256|md5)|checklist.chk|model.sig)",
     OUTDATED},
    {"*.@(partial|incomplete|crdownload)", TEMPORARY}};

static const name_rule left_folders[] = {
    {"@(checkpoint-+([0-9])|global_step+([0-9])|wandb)", TRAINING},
    {"@(__pycache__|lost+found|*.partial)", TEMPORARY},
    {"*.@(safetensors|mlpackage|mlmodelc)", WEIGHTS}};

/* Beside those that has_container_suffix knows. With adapter_config.json, transformers would look
 * for the adapter's weights. */
static const char *const weights_patterns[] = {
    "*.@(safetensors|msgpack|ot|tflite|pb|keras|nemo|ggml|llamafile|mlmodel|pdparams|engine)",
    "*.@(onnx_data|onnx.data|ckpt.index|ckpt.meta|ckpt.data-*|data-+([0-9])-of-+([0-9]))",
    "*.@(safetensors|bin|h5|msgpack).index*.json", "@(model|weights).npz", "adapter_config.json"};

/* Paths that the model needs though they may look like weights. sentence-transformers has a folder
 * for each module, such as 2_Dense. */
static const char *const needed_paths[] = {"*tokenizer*", "vocab.*", "[0-9]_*/*"};

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool matches_any(const char *const *patterns, size_t count, const char *name) {
    bool found = false;
    for (size_t i = 0; i < count; i++) {
        found |= matches(patterns[i], name);
    }
    return found;
}

static const char *reason_by_rules(const name_rule *rules, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++) {
        if (matches(rules[i].pattern, name)) {
            return rules[i].reason;
        }
    }
    return NULL;
}

typedef struct folder_entry {
    const char *base; /* its own name */
    const char *name; /* relative to the source's folder */
    const char *path;
    const char *real; /* with links resolved; NULL if it leads nowhere */
    mode_t type;      /* of what it leads to */
} folder_entry;

typedef struct search {
    output *to;
    const char *root;
    const char *real_weights; /* the first tensor's file, with links resolved */
    bool is_lone_file;        /* the source may be one file in ~/Downloads */
    size_t entries;
    name_list chosen;
} search;

/* Whether `path` is the first `size` bytes of `folder_path`, or lies below them. */
static bool is_under(const char *path, const char *folder_path, size_t size) {
    return strncmp(path, folder_path, size) == 0 && (path[size] == '/' || !path[size]);
}

/* A link must not bring along ../.env or ~/.ssh/id_rsa. But the Hub cache, git-annex and DVC keep
 * all of a model's files in a hidden folder, which then holds the weights too. */
static bool leads_to_hidden(const search *self, const char *real) {
    const char *hidden = NULL;
    for (const char *at = real; (at = strstr(at, "/.")); at++) {
        hidden = at + 1;
    }
    if (!hidden || matches("*/models--*/@(blobs|snapshots)/*", real)) {
        return false;
    }
    size_t size = (size_t)(hidden - real) + strcspn(hidden, "/");
    return !is_under(self->root, real, size) && !is_under(self->real_weights, real, size);
}

static const char *reason_to_leave_file(const search *self, const folder_entry *entry) {
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->owns_file && (*format)->owns_file(self->to, entry->name)) {
            return "the format has its own";
        }
        if ((*format)->config_file && matches((*format)->config_file, entry->base)) {
            return OUTDATED;
        }
    }
    bool is_needed = matches_any(needed_paths, LENGTH(needed_paths), entry->name);
    const char *reason = reason_by_rules(left_files, LENGTH(left_files), entry->base);
    if (reason || is_needed) {
        return reason;
    }
    bool is_weights = has_container_suffix(entry->base) ||
                      matches_any(weights_patterns, LENGTH(weights_patterns), entry->base);
    return is_weights ? WEIGHTS : NULL;
}

/* The folders that the search is inside, innermost first, with links resolved. */
typedef struct ancestor {
    const char *real;
    const struct ancestor *outer;
} ancestor;

static const char *reason_to_leave_folder(const search *self, const folder_entry *entry,
                                          const ancestor *inside) {
    for (; inside; inside = inside->outer) {
        if (strcmp(entry->real, "/") == 0 ||
            is_under(inside->real, entry->real, strlen(entry->real))) {
            return "a link to a folder that holds it";
        }
    }
    const char *prefix = pool_print(&self->to->memory, "%s/", entry->name);
    if (!is_under(entry->real, self->root, strlen(self->root)) &&
        !matches_any(needed_paths, LENGTH(needed_paths), prefix)) {
        return "a link to a folder outside the input";
    }
    if (access(pool_print(&self->to->memory, "%s/" RECORD_NAME, entry->path), F_OK) == 0) {
        return "another output";
    }
    return reason_by_rules(left_folders, LENGTH(left_folders), entry->base);
}

static const char *reason_to_leave(const search *self, const folder_entry *entry,
                                   const ancestor *inside) {
    if (entry->base[0] == '.') {
        return HIDDEN;
    }
    if (self->is_lone_file) {
        return "beside a lone file; give the folder to copy these";
    }
    /* The record and OrbitQuant's checksums give each name a line of UTF-8. */
    if (strcmp(escaped(entry->base).text, entry->base) != 0) {
        return "the name is not plain text";
    }
    if (!entry->real) {
        return "a link that leads nowhere";
    }
    if (leads_to_hidden(self, entry->real)) {
        return "a link to something hidden";
    }
    if (S_ISDIR(entry->type)) {
        return reason_to_leave_folder(self, entry, inside);
    }
    return S_ISREG(entry->type) ? reason_to_leave_file(self, entry) : "a pipe, socket or device";
}

/* These are neither copied nor left: the output has its own in their place. */
static bool is_converted(const qc_checkpoint *input, const char *name) {
    return strcmp(name, MODEL_CONFIG) == 0 || strcmp(name, RECORD_NAME) == 0 ||
           (input->weights_name && strcmp(name, input->weights_name) == 0) ||
           LIST_FIND(input->index.files, name);
}

static const char *resolve(pool *memory, const char *path) {
    char real[PATH_MAX];
    return realpath(path, real) ? pool_print(memory, "%s", real) : NULL;
}

static qc_status look_up(const search *self, const char *prefix, folder_entry *entry,
                         qc_error *error) {
    pool *memory = &self->to->memory;
    entry->name = pool_print(memory, "%s%s", prefix, entry->base);
    entry->path = pool_print(memory, "%s/%s", self->root, entry->name);
    struct stat facts;
    if (stat(entry->path, &facts) == 0) {
        entry->type = facts.st_mode;
        entry->real = resolve(memory, entry->path);
    } else if (lstat(entry->path, &facts) != 0 && errno != ENOENT) {
        return QC_FAIL(error, QC_ERROR_IO, "cannot open %s: %s", entry->path, strerror(errno));
    }
    return memory->exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

/* `prefix` is empty, or a folder's name and a slash. */
static qc_status search_folder(search *self, const char *prefix, const ancestor *inside,
                               qc_error *error) {
    output *to = self->to;
    name_list names = {0};
    TRY(list_entries(&to->memory, inside->real, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        folder_entry entry = {.base = names.items[i]};
        TRY(look_up(self, prefix, &entry, error));
        if (is_converted(to->source, entry.name) ||
            (entry.real && strcmp(entry.real, to->staging.path) == 0)) {
            continue;
        }
        if (!self->is_lone_file && ++self->entries > MAX_ENTRIES) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "%s holds more than %d files and folders beside the weights; put the "
                           "model in a folder of its own",
                           self->root, MAX_ENTRIES);
        }
        const char *reason = reason_to_leave(self, &entry, inside);
        bool is_folder = S_ISDIR(entry.type);
        const char *name = is_folder ? pool_print(&to->memory, "%s/", entry.name) : entry.name;
        if (reason) {
            LIST_ADD(&to->memory, to->sidecars.left, ((qc_left_file){name, reason}));
        } else if (is_folder) {
            TRY(search_folder(self, name, &(ancestor){entry.real, inside}, error));
        } else {
            LIST_ADD(&to->memory, self->chosen, name);
        }
    }
    return QC_OK;
}

static qc_status copy_contents(output *to, const source *from, const sink *file, qc_error *error) {
    /* A copy is no more readable than its original, and a script stays executable. */
    struct stat original;
    struct stat copy;
    if (fstat(from->descriptor, &original) == 0 && fstat(file->descriptor, &copy) == 0) {
        mode_t executable = original.st_mode & S_IXUSR;
        fchmod(file->descriptor,
               (copy.st_mode & (original.st_mode | S_IRWXU) & ACCESSPERMS) | executable);
    }
    char piece[PIECE_BYTES];
    for (int64_t at = 0; at < from->size; at += PIECE_BYTES) {
        size_t size = (size_t)min_i64(from->size - at, PIECE_BYTES);
        TRY(output_progress(to, from->name, error));
        TRY(source_read(from, at, piece, size, error));
        TRY(sink_write(file, at, piece, size, error));
    }
    return QC_OK;
}

static qc_status copy_file(output *to, const char *root, const char *name, qc_error *error) {
    source from;
    TRY(source_open(&from, pool_print(&to->memory, "%s/%s", root, name), error));
    from.name = name;
    sink file;
    qc_status status = staging_dir_create(&to->staging, name, &file, error);
    if (status == QC_OK) {
        status = copy_contents(to, &from, &file, error);
    }
    close(from.descriptor);
    from.descriptor = -1;
    LIST_ADD(&to->memory, to->sidecars.copied, from);
    return sink_finish(&file, status, error);
}

static int by_reason_then_name(const void *left, const void *right) {
    int order = strcmp(((const qc_left_file *)left)->reason, ((const qc_left_file *)right)->reason);
    return order ? order : compare_names(left, right);
}

qc_status sidecars_copy(output *to, qc_error *error) {
    const qc_checkpoint *input = to->source;
    /* A GGUF file stands alone: what lies beside it describes a model with other names. */
    if (!input || !input->files.path || input->is_gguf) {
        return QC_OK;
    }
    const tensor_list *tensors = &input->header.tensors;
    const char *weights =
        tensors->count ? resolve(&to->memory, tensors->items->source->path) : NULL;
    search self = {.to = to,
                   .root = input->files.path,
                   .real_weights = weights ? weights : "",
                   .is_lone_file = input->one_file && !folder_has(&input->files, MODEL_CONFIG)};
    TRY(search_folder(&self, "", &(ancestor){self.root, NULL}, error));
    LIST_SORT(self.chosen, compare_names);
    LIST_SORT(to->sidecars.left, by_reason_then_name);
    for (size_t i = 0; i < self.chosen.count; i++) {
        TRY(copy_file(to, self.root, self.chosen.items[i], error));
    }
    return QC_OK;
}
