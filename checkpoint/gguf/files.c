/* Chooses a folder's GGUF file, and joins the parts of a split one. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/header.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <unistd.h>

#define GGUF_SUFFIX ".gguf"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define PART_PATTERN "*-" FIVE_DIGITS "-of-" FIVE_DIGITS GGUF_SUFFIX
#define PART_ENDING "-00001-of-00002" GGUF_SUFFIX

enum {
    NAMES_SHOWN = 8
};

static const problem_kind bad_split = {
    QC_PROBLEM_ERROR, "bad-split",
    "Give the first part of a split model, with all its parts beside it under their own names."};

static bool is_named(const char *name, const char *pattern) {
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

/* Ollama and the Hub cache keep their files under bare hashes. */
static bool begins_like_gguf(qc_checkpoint *self) {
    source file;
    char magic[GGUF_MAGIC_BYTES];
    const char *path = pool_print(&self->log.memory, "%s/%s", self->files.path, self->weights_name);
    if (source_open(&file, path, NULL) != QC_OK) {
        return false;
    }
    bool found = file.size >= GGUF_MAGIC_BYTES &&
                 source_read(&file, 0, magic, sizeof magic, NULL) == QC_OK && is_ggml_magic(magic);
    close(file.descriptor);
    return found;
}

bool holds_gguf(qc_checkpoint *self) {
    if (self->weights_name) {
        return is_named(self->weights_name, "*" GGUF_SUFFIX) ||
               (!is_named(self->weights_name, "*" WEIGHTS_SUFFIX) && begins_like_gguf(self));
    }
    name_list listing = folder_list(&self->files, &self->log.memory);
    bool found = false;
    for (size_t i = 0; i < listing.count; i++) {
        if (has_suffix(listing.items[i], WEIGHTS_SUFFIX)) {
            return false;
        }
        found |= is_named(listing.items[i], "*" GGUF_SUFFIX);
    }
    return found;
}

/* The name of another part than `name`, which matches PART_PATTERN. Parts count from 1. */
static const char *part_name(qc_checkpoint *self, const char *name, int64_t number) {
    size_t stem = strlen(name) - strlen(PART_ENDING);
    return pool_print(&self->log.memory, "%.*s-%05" PRId64 "%s", (int)stem, name, number,
                      name + stem + strlen("-00001"));
}

/* A later part stands for its first, so that it is the first that is missed. */
static name_list list_models(qc_checkpoint *self) {
    name_list listing = folder_list(&self->files, &self->log.memory);
    name_list models = {0};
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.items[i];
        if (is_named(name, "*" GGUF_SUFFIX)) {
            LIST_ADD(&self->log.memory, models,
                     is_named(name, PART_PATTERN) ? part_name(self, name, 1) : name);
        }
    }
    sort_distinct(&models);
    return models;
}

static bool choose_file(qc_checkpoint *self) {
    name_list models = list_models(self);
    if (models.count == 1) {
        self->weights_name = models.items[0];
        return true;
    }
    qc_error names = {""};
    for (size_t i = 0; i < models.count && i < NAMES_SHOWN; i++) {
        error_append(&names, "%s%.100s", i ? ", " : "", models.items[i]);
    }
    return log_problem(&self->log, &ambiguous_weights, "", "",
                       "the folder holds %zu GGUF models: %s%s", models.count, names.message,
                       models.count > NAMES_SHOWN ? ", ..." : "");
}

static bool read_file(qc_checkpoint *self, const char *name, gguf_header *header) {
    const source *file = folder_open(&self->files, name);
    if (!file) {
        return false;
    }
    folder_hold_open(&self->files, file);
    bool sound = gguf_read_header(&self->log, file, header);
    self->file_count += sound;
    return sound;
}

static bool check_first_part(qc_checkpoint *self, const gguf_header *first) {
    problem_log *log = &self->log;
    const char *name = self->weights_name;
    if (first->part == NO_SPLIT_KEY || first->total_tensors == NO_SPLIT_KEY) {
        return log_problem(log, &bad_split, name, "",
                           "it has split.count, but lacks split.no or split.tensors.count");
    }
    if (first->part != 0) {
        return log_problem(log, &bad_split, name, "",
                           "this is part %" PRId64 " of %" PRId64 ", not the first",
                           first->part + 1, first->part_count);
    }
    const char *ending =
        pool_print(&log->memory, "-00001-of-%05" PRId64 GGUF_SUFFIX, first->part_count);
    return has_suffix(name, ending) ||
           log_problem(log, &bad_split, name, "",
                       "this is the first of %" PRId64 " parts, so its name must end in %s",
                       first->part_count, ending);
}

static bool add_part(qc_checkpoint *self, int64_t number, int64_t count) {
    problem_log *log = &self->log;
    const char *name = part_name(self, self->weights_name, number);
    gguf_header header;
    if (!folder_has(&self->files, name)) {
        return log_problem(log, &missing_shard, name, "",
                           "%.300s is missing; it is part %" PRId64 " of %" PRId64, name, number,
                           count);
    }
    if (!read_file(self, name, &header)) {
        return false;
    }
    if (header.part != number - 1) {
        return log_problem(log, &bad_split, name, "",
                           "its split.no is not %" PRId64 ", so it is not part %" PRId64,
                           number - 1, number);
    }
    const tensor_list *tensors = &header.contents.tensors;
    if (self->header.tensors.count + tensors->count > MAX_TENSORS) {
        return log_problem(log, &past_limit, name, "", "the parts pass the limit of %d tensors",
                           MAX_TENSORS);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        LIST_ADD(&log->memory, self->header.tensors, tensors->items[i]);
    }
    return true;
}

static bool add_later_parts(qc_checkpoint *self, const gguf_header *first) {
    if (!check_first_part(self, first)) {
        return false;
    }
    for (int64_t number = 2; number <= first->part_count; number++) {
        if (log_stopped(&self->log) || !add_part(self, number, first->part_count)) {
            return false;
        }
    }
    size_t count = self->header.tensors.count;
    return (int64_t)count == first->total_tensors ||
           log_problem(&self->log, &bad_split, self->weights_name, "",
                       "the parts hold %zu tensors, not %" PRId64
                       ", so they come from different models",
                       count, first->total_tensors);
}

static bool sort_tensors(qc_checkpoint *self) {
    tensor_list *tensors = &self->header.tensors;
    LIST_SORT(*tensors, compare_names);
    for (size_t i = 1; i < tensors->count; i++) {
        const qc_stored_tensor *earlier = &tensors->items[i - 1].info;
        const qc_stored_tensor *tensor = &tensors->items[i].info;
        if (strcmp(earlier->name, tensor->name) == 0) {
            return log_problem(&self->log, &bad_header, tensor->file, tensor->name,
                               "duplicate tensor name; the other is in %s", earlier->file);
        }
    }
    return true;
}

void read_gguf_files(qc_checkpoint *self) {
    gguf_header first;
    self->damaged = true;
    if (self->options.checkpoint_format) {
        log_status(&self->log, QC_FAIL(&self->log.error, QC_ERROR_VALUE,
                                       "--checkpoint-format is for GPTQ, and this is GGUF"));
        return;
    }
    if ((self->weights_name || choose_file(self)) && read_file(self, self->weights_name, &first)) {
        self->header = first.contents;
        self->damaged =
            (first.part_count > 1 && !add_later_parts(self, &first)) || !sort_tensors(self);
    }
    if (self->damaged) {
        self->header = (safetensors_header){0};
    }
}
