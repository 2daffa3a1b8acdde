/* The checkpoints from which the targets take their seeds, their words and their files' names. */
#include "fuzz/files.h"

#include "base/file.h"
#include "formats/format.h"
#include "formats/list.h"

#include <ftw.h>

enum {
    SAMPLE_GROUP_SIZE = 32,
    OPEN_FOLDERS = 4
};

static sample_file *files;
static size_t file_count;

static void add_file(file_set *folder, const char *name, const char *path) {
    files = realloc(files, (file_count + 1) * sizeof *files);
    REQUIRE(files, "out of memory");
    sample_file *file = &files[file_count++];
    size_t length = strcspn(name, "~");
    *file = (sample_file){.contents = bytes_of_file(path), .is_alternative = name[length] != '\0'};
    snprintf(file->name, sizeof file->name, "%.*s", (int)length, name);
    if (!file->is_alternative) {
        REQUIRE(folder->count < MAX_FILES, "%s is one file too many for a sample", path);
        file_set_put(folder, file->name, bytes_copy(file->contents.data, file->contents.size));
    }
}

/* Appends what matches FOLDER/PATTERN to `found`, and returns how many paths that is. */
static size_t find_more(const char *folder, const char *pattern, glob_t *found) {
    char *whole = path_join(folder, pattern);
    REQUIRE(whole, "out of memory");
    size_t before = found->gl_pathc;
    (void)glob(whole, GLOB_MARK | (before ? GLOB_APPEND : 0), NULL, found);
    free(whole);
    return found->gl_pathc - before;
}

static bool holds_weights(const char *folder) {
    glob_t found = {0};
    bool holds = find_more(folder, "*.safetensors", &found) > 0;
    globfree(&found);
    return holds;
}

/* Returns whether it is a sound checkpoint. `path` ends in a slash. */
static bool add_folder(const char *path) {
    file_set *folder = calloc(1, sizeof *folder);
    REQUIRE(folder, "out of memory");
    size_t first = file_count;
    glob_t found = {0};
    find_more(path, "*", &found);
    find_more(path, "*/*", &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *name = found.gl_pathv[i] + strlen(path);
        if (!has_suffix(name, "/")) {
            add_file(folder, name + strspn(name, "/"), found.gl_pathv[i]);
        }
    }
    globfree(&found);
    bool sound = is_sound(folder, (qc_memory_file){0});
    REQUIRE(file_count > first, "%s has no file that can be read", path);
    for (size_t i = first; i < file_count; i++) {
        files[i].folder = folder;
        files[i].folder_is_sound = sound;
    }
    return sound;
}

static void add_folders(const char *pattern) {
    glob_t found = find_in_source_tree(pattern);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        if (holds_weights(found.gl_pathv[i])) {
            add_folder(found.gl_pathv[i]);
        }
    }
    globfree(&found);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static qc_status add_quantized(const char *input, const qc_quantize_options *options,
                               qc_error *error) {
    const char *parent = getenv("TMPDIR");
    char *scratch = path_join(parent && parent[0] ? parent : P_tmpdir, "quantcheck-sample-XXXXXX");
    REQUIRE(scratch && mkdtemp(scratch), "no temporary folder can be made");
    char *output = path_join(scratch, "model/");
    REQUIRE(output, "out of memory");
    qc_conversion *report = NULL;
    qc_status status =
        qc_checkpoint_quantize(input, options, &(qc_destination){.path = output}, &report, error);
    bool sound = status != QC_OK || add_folder(output);
    qc_conversion_free(report);
    nftw(scratch, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    free(output);
    free(scratch);
    REQUIRE(sound, "what quantize wrote as %s does not pass inspection", options->format);
    return status;
}

/* The defaults, and then the widest codes with zero points, which not every format offers. */
static void add_quantized_samples(const char *input, const qc_format_info *format) {
    qc_error error;
    int64_t group_size = format_fit_group_size(format_find(format->name), SAMPLE_GROUP_SIZE);
    qc_quantize_options options = {.format = format->name, .group_size = group_size};
    REQUIRE(add_quantized(input, &options, &error) == QC_OK, "no %s sample: %s", format->name,
            error.message);
    while (format->bits >> (options.bits + 1)) {
        options.bits++;
    }
    options.asymmetric = true;
    (void)add_quantized(input, &options, &error);
}

#define IS_FAMILY(family) strcmp(format_find(name)->name, #family) == 0 ||

static bool is_written(const char *name) {
    return FOR_EACH_SAFETENSORS_FORMAT(IS_FAMILY) false;
}

static void load_samples(void) {
    add_folders("tests/fuzz/samples/*/");
    glob_t input = find_in_source_tree("tests/fuzz/samples/to-quantize");
    for (size_t i = 0; qc_format_at(i); i++) {
        if (qc_format_at(i)->groupwise && is_written(qc_format_at(i)->name)) {
            add_quantized_samples(input.gl_pathv[0], qc_format_at(i));
        }
    }
    globfree(&input);
    add_folders("tests/checkpoint/data/*/");
    add_folders("tests/checkpoint/data/*/*/");
}

size_t sample_file_count(void) {
    if (file_count == 0) {
        load_samples();
    }
    return file_count;
}

const sample_file *sample_file_at(size_t index) {
    return index < sample_file_count() ? &files[index] : NULL;
}
