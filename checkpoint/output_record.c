#include "checkpoint/output_record.h"

#include "base/status.h"
#include "checkpoint/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define UNFINISHED_MARK "- "

typedef struct recorded_file {
    const char *name;
    bool unfinished;
    uint64_t fingerprint;
    int64_t size;
} recorded_file;

typedef LIST(recorded_file) record;

static qc_status fingerprint_path(const char *path, const qc_progress *progress, source *file,
                                  uint64_t *fingerprint, qc_error *error) {
    TRY(source_open(file, path, error));
    qc_status status = source_fingerprint(file, progress, fingerprint, error);
    close(file->descriptor);
    return status;
}

qc_status record_line(pool *memory, const char *path, const char *name, const qc_progress *progress,
                      const char **line, qc_error *error) {
    source file;
    uint64_t fingerprint = 0;
    TRY(fingerprint_path(path, progress, &file, &fingerprint, error));
    *line = pool_print(memory, "%016" PRIx64 " %" PRId64 " %s\n", fingerprint, file.size, name);
    return QC_OK;
}

const char *record_unfinished_line(pool *memory, const char *name) {
    return pool_print(memory, UNFINISHED_MARK "%s\n", name);
}

/* A line that does not parse vouches for no file. */
static void parse_line(pool *memory, char *line, record *entries) {
    recorded_file entry = {.unfinished =
                               strncmp(line, UNFINISHED_MARK, strlen(UNFINISHED_MARK)) == 0};
    char *rest = line + 1;
    if (!entry.unfinished) {
        entry.fingerprint = strtoull(line, &rest, 16);
        entry.size = strtoll(rest, &rest, 10);
    }
    if (*rest == ' ') {
        entry.name = pool_print(memory, "%s", rest + 1);
        LIST_ADD(memory, *entries, entry);
    }
}

/* An empty record counts, because a run can be killed before it writes the first line. */
static qc_status read_record(pool *memory, const char *root, record *entries, bool *is_record,
                             qc_error *error) {
    const char *path = pool_print(memory, "%s/" RECORD_NAME, root);
    struct stat facts;
    if (lstat(path, &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_size > MAX_HEADER_BYTES) {
        return QC_OK;
    }
    char *text = NULL;
    size_t size = 0;
    TRY(file_read(path, MAX_HEADER_BYTES, &text, &size, error));
    char *rest = text;
    const char *first = strtok_r(rest, "\r\n", &rest);
    *is_record =
        size == 0 || (first && strcmp(pool_print(memory, "%s\n", first), RECORD_FIRST_LINE) == 0);
    for (char *line = NULL; *is_record && (line = strtok_r(rest, "\r\n", &rest));) {
        parse_line(memory, line, entries);
    }
    free(text);
    LIST_SORT(*entries, compare_names);
    return QC_OK;
}

static int compare_with_start(const void *prefix, const void *name) {
    return strncmp(prefix, *(const char *const *)name, strlen(prefix));
}

static bool any_starts_with(name_list sorted, const char *prefix) {
    return sorted.count > 0 &&
           bsearch(prefix, sorted.items, sorted.count, sizeof *sorted.items, compare_with_start);
}

/* Lists the regular files of the known folders under `files`, and the rest under `others`. A folder
 * is known if a path in `known` begins with it.
 * `prefix` is empty, or a folder's name and a slash. */
static qc_status walk(pool *memory, const char *root, const char *prefix, name_list known,
                      bool is_known, inventory *found, qc_error *error) {
    name_list names = {0};
    TRY(list_entries(memory, pool_print(memory, "%s/%s", root, prefix), &names, error));
    if (!is_known && names.count == 0) {
        LIST_ADD(memory, found->others, prefix);
    }
    for (size_t i = 0; i < names.count && (is_known || i == 0) && !memory->exhausted; i++) {
        const char *name = pool_print(memory, "%s%s", prefix, names.items[i]);
        struct stat facts = {0};
        lstat(pool_print(memory, "%s/%s", root, name), &facts);
        if (S_ISDIR(facts.st_mode)) {
            name = pool_print(memory, "%s/", name);
            bool is_ours = any_starts_with(known, name);
            if (is_ours) {
                LIST_ADD(memory, found->folders, name);
            }
            TRY(walk(memory, root, name, known, is_ours, found, error));
        } else if (S_ISREG(facts.st_mode) && is_known) {
            LIST_ADD(memory, found->files, ((owned_file){name, file_stamp_of(&facts)}));
        } else {
            LIST_ADD(memory, found->others, name);
        }
    }
    return memory->exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

static qc_status list_tree(pool *memory, const char *root, name_list known, inventory *found,
                           qc_error *error) {
    struct stat facts = {0};
    if (lstat(root, &facts) != 0 && errno == ENOENT) {
        return QC_OK;
    }
    if (!S_ISDIR(facts.st_mode)) {
        return QC_FAIL(error, QC_ERROR_STATE, "%s is not a folder; move it away", root);
    }
    TRY(walk(memory, root, "", known, true, found, error));
    LIST_SORT(found->files, compare_names);
    LIST_SORT(found->folders, compare_names);
    return QC_OK;
}

static qc_status matches_record(const char *path, const owned_file *file,
                                const recorded_file *entry, const qc_progress *progress,
                                bool *matches, qc_error *error) {
    *matches = entry && entry->unfinished;
    if (entry && !entry->unfinished && entry->size == file->stamp.size) {
        source opened;
        uint64_t fingerprint = 0;
        TRY(fingerprint_path(path, progress, &opened, &fingerprint, error));
        *matches = fingerprint == entry->fingerprint;
    }
    return QC_OK;
}

qc_status inventory_take(pool *memory, const char *root, const qc_progress *progress,
                         inventory *found, qc_error *error) {
    *found = (inventory){0};
    record entries = {0};
    TRY(read_record(memory, root, &entries, &found->has_record, error));
    name_list names = {0};
    for (size_t i = 0; i < entries.count; i++) {
        LIST_ADD(memory, names, entries.items[i].name);
    }
    TRY(list_tree(memory, root, names, found, error));
    size_t kept = 0;
    for (size_t i = 0; i < found->files.count; i++) {
        owned_file file = found->files.items[i];
        bool is_ours = found->has_record;
        if (strcmp(file.name, RECORD_NAME) != 0) {
            TRY(matches_record(pool_print(memory, "%s/%s", root, file.name), &file,
                               LIST_FIND(entries, file.name), progress, &is_ours, error));
        }
        if (is_ours) {
            found->files.items[kept++] = file;
        } else {
            LIST_ADD(memory, found->others, file.name);
        }
    }
    found->files.count = kept;
    LIST_SORT(found->others, compare_names);
    return memory->exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

qc_status inventory_changes(pool *memory, const char *root, const inventory *earlier,
                            name_list *changes, qc_error *error) {
    inventory now = {0};
    TRY(list_tree(memory, root, earlier->folders, &now, error));
    *changes = now.others;
    for (size_t i = 0; i < now.files.count; i++) {
        const owned_file *file = &now.files.items[i];
        const owned_file *before = LIST_FIND(earlier->files, file->name);
        if (!before || file_changed(&before->stamp, &file->stamp)) {
            LIST_ADD(memory, *changes, file->name);
        }
    }
    return memory->exhausted ? OUT_OF_MEMORY(error) : QC_OK;
}

static void remove_if_unchanged(int root, const owned_file *file) {
    struct stat facts;
    if (fstatat(root, file->name, &facts, AT_SYMLINK_NOFOLLOW) == 0) {
        file_stamp now = file_stamp_of(&facts);
        if (!file_changed(&file->stamp, &now)) {
            unlinkat(root, file->name, 0);
        }
    }
}

void inventory_remove(const char *root, const inventory *owned) {
    int directory = open(root, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (directory < 0) {
        return;
    }
    const owned_file *record_file = LIST_FIND(owned->files, RECORD_NAME);
    for (size_t i = 0; i < owned->files.count; i++) {
        if (&owned->files.items[i] != record_file) {
            remove_if_unchanged(directory, &owned->files.items[i]);
        }
    }
    for (size_t i = owned->folders.count; i-- > 0;) {
        unlinkat(directory, owned->folders.items[i], AT_REMOVEDIR);
    }
    /* The record goes last, so that the next run can finish the job if this one is killed. */
    if (record_file) {
        remove_if_unchanged(directory, record_file);
    }
    close(directory);
    rmdir(root);
}
