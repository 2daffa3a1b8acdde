/* Chooses a folder's weights files, and merges their headers as the index says. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/format.h"

#include <fnmatch.h>
#include <stdlib.h>

#define SHARD_PATTERN "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]" WEIGHTS_SUFFIX
#define SHARD_ENDING "-00001-of-00002" WEIGHTS_SUFFIX

static const problem_kind no_weights = {
    QC_PROBLEM_ERROR, "no-weights",
    "Download the safetensors files too, or give the path of the one file or folder to read."};
static const problem_kind index_mismatch = {
    QC_PROBLEM_ERROR, "index-mismatch",
    "The index and the shards come from different saves; download them all again."};
static const problem_kind unlisted_tensor = {
    QC_PROBLEM_WARNING, "unlisted-tensor",
    "Save the model again, because loaders differ on tensors that the index does not list."};
static const problem_kind stray_file = {
    QC_PROBLEM_WARNING, "stray-file",
    "Move it out of the folder, because some loaders prefer it or merge it with the weights."};
static const problem_kind stale_index = {
    QC_PROBLEM_WARNING, "stale-index",
    "Delete the index, because some loaders prefer it and then fail."};
static const problem_kind one_shard = {QC_PROBLEM_WARNING, "one-shard",
                                       "Give the folder, to read the whole model."};

static bool is_weights_file(const char *name) {
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        for (const char *const *table = (*format)->table_files; *table; table++) {
            if (strcmp(*table, name) == 0) {
                return false;
            }
        }
    }
    return has_suffix(name, WEIGHTS_SUFFIX);
}

static bool is_index_file(const char *name) {
    return has_suffix(name, INDEX_SUFFIX);
}

static bool is_one_of_several(const char *name) {
    return fnmatch(SHARD_PATTERN, name, 0) == 0 && !has_suffix(name, "-of-00001" WEIGHTS_SUFFIX);
}

static name_list select_names(qc_checkpoint *self, name_list names, bool (*wanted)(const char *)) {
    name_list selected = {0};
    for (size_t i = 0; i < names.count; i++) {
        if (wanted(names.items[i])) {
            LIST_ADD(&self->log.memory, selected, names.items[i]);
        }
    }
    return selected;
}

static const char *weights_by_convention(qc_checkpoint *self, name_list listing) {
    pool *memory = &self->log.memory;
    name_list bases = {0};
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->base_names) {
            (*format)->base_names(self, &bases);
        }
    }
    /* A quantized diffusers model has transformers' name, and then no file of diffusers' own. */
    bool by_diffusers = self->model.by_diffusers;
    LIST_ADD(memory, bases, by_diffusers ? DIFFUSERS_BASE : TRANSFORMERS_BASE);
    LIST_ADD(memory, bases, by_diffusers ? TRANSFORMERS_BASE : DIFFUSERS_BASE);
    for (size_t i = 0; i < 2 * bases.count; i++) {
        const char *name =
            pool_print(memory, "%s%s", bases.items[i / 2], i % 2 ? WEIGHTS_SUFFIX : INDEX_SUFFIX);
        if (LIST_FIND(listing, name)) {
            return name;
        }
    }
    return NULL;
}

static void explain_empty_folder(qc_checkpoint *self, name_list listing) {
    problem_log *log = &self->log;
    name_list others = select_names(self, listing, has_container_suffix);
    for (size_t i = 0; i < others.count; i++) {
        if (strcmp(others.items[i], "training_args.bin") != 0) {
            log_problem(log, &unsupported_container, others.items[i], "",
                        "the only weights here are in a %s file, not in safetensors",
                        strrchr(others.items[i], '.'));
            return;
        }
    }
    bool has_config = false;
    for (size_t i = 0; i < listing.count; i++) {
        has_config |= has_suffix(listing.items[i], "config.json");
    }
    if (has_config || !self->files.path) {
        log_problem(log, &no_weights, "", "", "the folder has no .safetensors file");
        return;
    }
    log_status(log, QC_FAIL(&log->error, QC_ERROR_IO,
                            "%s holds no checkpoint: it has no .safetensors file and no config. %s",
                            self->files.path,
                            LIST_FIND(listing, "model_index.json")
                                ? "It is a pipeline; give one of its folders, such as transformer/"
                                : "Give the folder that has them"));
}

static const char *choose_weights(qc_checkpoint *self, name_list listing) {
    const cJSON *config = checkpoint_config(self, "config.json").object;
    const char *stated = json_text(config, WEIGHTS_NAME_KEY);
    if (stated && folder_has(&self->files, stated)) {
        return folder_admits(&self->files, "config.json", stated) ? stated : NULL;
    }
    const char *usual = weights_by_convention(self, listing);
    name_list indexes = select_names(self, listing, is_index_file);
    name_list files = select_names(self, listing, is_weights_file);
    if (usual || indexes.count == 1) {
        return usual ? usual : indexes.items[0];
    }
    if (files.count == 0) {
        explain_empty_folder(self, listing);
    } else if (indexes.count == 0 && is_one_of_several(files.items[0])) {
        log_problem(&self->log, &missing_file, files.items[0], "",
                    "this is a shard, but the index (model" INDEX_SUFFIX ") is missing");
    } else if (files.count > 1) {
        log_problem(&self->log, &no_weights, "", "",
                    "the folder has %zu .safetensors files (%s, %s%s) and nothing says which is "
                    "the model",
                    files.count, files.items[0], files.items[1], files.count > 2 ? ", ..." : "");
    } else {
        return files.items[0];
    }
    return NULL;
}

static bool read_index(qc_checkpoint *self, const char *name) {
    size_t size = 0;
    char *text = folder_read_text(&self->files, name, &size);
    bool sound = text && shard_index_parse(&self->log, name, text, size, &self->index);
    free(text);
    if (!sound) {
        self->index = (shard_index){0};
    }
    return sound;
}

/* A tensor that the index lists is noted there; the others go straight to the checkpoint. */
static void place_tensors(qc_checkpoint *self, const char *file, tensor_list tensors) {
    for (size_t i = 0; i < tensors.count; i++) {
        const stored_tensor *tensor = &tensors.items[i];
        index_entry *entry = LIST_FIND(self->index.entries, tensor->info.name);
        if (!entry) {
            log_problem(&self->log, &unlisted_tensor, file, tensor->info.name,
                        "the index does not list this tensor");
            LIST_ADD(&self->log.memory, self->header.tensors, *tensor);
        } else if (strcmp(entry->file, file) != 0) {
            log_problem(&self->log, &unlisted_tensor, file, tensor->info.name,
                        "the index puts this tensor in %s, so this copy is ignored", entry->file);
        } else {
            entry->found = tensor;
        }
    }
}

static bool read_shard(qc_checkpoint *self, const char *file, safetensors_header *shard) {
    if (!folder_admits(&self->files, self->weights_name, file)) {
        return false;
    }
    if (!folder_has(&self->files, file)) {
        return log_problem(&self->log, &missing_shard, file, "",
                           "%s names this shard, but it is missing", self->weights_name);
    }
    return folder_read_header(&self->files, file, shard);
}

/* Only tensors that the index does not list can be in the list twice. */
static void sort_merged_tensors(qc_checkpoint *self) {
    tensor_list *tensors = &self->header.tensors;
    LIST_SORT(*tensors, compare_names);
    size_t kept = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const qc_stored_tensor *next = &tensors->items[i].info;
        if (kept > 0 && strcmp(tensors->items[kept - 1].info.name, next->name) == 0) {
            log_problem(&self->log, &index_mismatch, next->file, next->name,
                        "%s has it too, and the index does not say which to use",
                        tensors->items[kept - 1].info.file);
        } else {
            tensors->items[kept++] = tensors->items[i];
        }
    }
    tensors->count = kept;
}

static void merge_listed_tensors(qc_checkpoint *self, name_list files_read) {
    bool sorted = self->header.tensors.count == 0; /* as the index's entries are */
    for (size_t i = 0; i < self->index.entries.count; i++) {
        const index_entry *entry = &self->index.entries.items[i];
        if (entry->found) {
            LIST_ADD(&self->log.memory, self->header.tensors, *entry->found);
        } else if (LIST_FIND(files_read, entry->file)) {
            log_problem(&self->log, &index_mismatch, entry->file, entry->tensor,
                        "the index puts this tensor here, but it is missing from the file");
        }
    }
    if (!sorted) {
        sort_merged_tensors(self);
    }
}

static void read_shards(qc_checkpoint *self) {
    const name_list *files = &self->index.files;
    name_list files_read = {0};
    size_t tensor_count = 0;
    LIST_RESERVE(&self->log.memory, self->header.tensors, self->index.entries.count);
    for (size_t i = 0; i < files->count && !log_stopped(&self->log); i++) {
        safetensors_header shard = {0};
        if (!read_shard(self, files->items[i], &shard)) {
            continue;
        }
        tensor_count += shard.tensors.count;
        if (tensor_count > MAX_TENSORS) {
            log_problem(&self->log, &past_limit, self->weights_name, "",
                        "the shards pass the limit of %d tensors", MAX_TENSORS);
            break;
        }
        if (self->file_count++ == 0) {
            self->header.metadata = shard.metadata;
        }
        place_tensors(self, files->items[i], shard.tensors);
        LIST_ADD(&self->log.memory, files_read, files->items[i]);
    }
    merge_listed_tensors(self, files_read);
}

/* A shard that is read alone may hold half a layer, whose other half its index lists. */
static void read_sibling_index(qc_checkpoint *self) {
    const char *name = self->weights_name;
    if (!is_one_of_several(name)) {
        return;
    }
    const char *index = pool_print(&self->log.memory, "%.*s" INDEX_SUFFIX,
                                   (int)(strlen(name) - strlen(SHARD_ENDING)), name);
    bool indexed = folder_has(&self->files, index) && read_index(self, index);
    self->one_shard = true;
    log_problem(&self->log, &one_shard, name, "", "this is one shard of several%s",
                indexed ? "; layers that continue in the others are left out"
                        : ", and no index says what the others hold");
}

static void report_strays(qc_checkpoint *self, name_list listing) {
    name_list files = select_names(self, listing, is_weights_file);
    for (size_t i = 0; i < files.count; i++) {
        const char *name = files.items[i];
        if (strcmp(name, self->weights_name) != 0 && !LIST_FIND(self->index.files, name)) {
            log_problem(&self->log, &stray_file, name, "",
                        "this stray file is ignored, because the weights are those of %s",
                        self->weights_name);
        }
    }
}

/* Saving a model over an older one can leave both an index and a single file of the same base name.
 * transformers then loads the file, and diffusers the index. False if nothing says which is meant.
 */
static bool settle_index_or_file(qc_checkpoint *self, name_list listing) {
    const char *index = self->weights_name;
    const char *single = pool_print(&self->log.memory, "%.*s" WEIGHTS_SUFFIX,
                                    (int)(strlen(index) - strlen(INDEX_SUFFIX)), index);
    if (!LIST_FIND(listing, single) || LIST_FIND(self->index.files, single)) {
        return true;
    }
    shard_index shards = self->index;
    self->index = (shard_index){0};
    for (size_t i = 0; i < shards.files.count; i++) {
        if (folder_has(&self->files, shards.files.items[i])) {
            return log_problem(&self->log, &ambiguous_weights, single, "",
                               "the folder holds two sets of weights, and loaders differ on which "
                               "they take: this file, and %s with its shards",
                               index);
        }
    }
    log_problem(&self->log, &stale_index, index, "",
                "its shards are gone, so the weights are those of %s", single);
    self->weights_name = single;
    return true;
}

/* Reads the index if the weights have one, and otherwise the header of their one file. */
static bool read_first_file(qc_checkpoint *self, name_list listing) {
    if (has_suffix(self->weights_name, ".json") &&
        (!read_index(self, self->weights_name) ||
         (is_index_file(self->weights_name) && !settle_index_or_file(self, listing)))) {
        return false;
    }
    return self->index.files.count > 0 ||
           folder_read_header(&self->files, self->weights_name, &self->header);
}

void read_weights(qc_checkpoint *self) {
    name_list listing =
        self->weights_name ? (name_list){0} : folder_list(&self->files, &self->log.memory);
    if (!self->weights_name) {
        self->weights_name = choose_weights(self, listing);
    }
    self->damaged = !self->weights_name || !read_first_file(self, listing);
    if (self->damaged) {
        self->header = (safetensors_header){0};
        return;
    }
    if (self->index.files.count > 0) {
        read_shards(self);
    } else {
        self->file_count = 1;
    }
    if (self->one_file) {
        read_sibling_index(self);
    }
    report_strays(self, listing);
}
