#include "verify/vectors/file_list.h"

#include "base/file.h"
#include "base/status.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <sys/stat.h>

typedef struct walk {
    file_list *list;
    size_t capacity;
    void *seen; /* a tsearch tree of resolved paths */
} walk;

static qc_status cannot_read(const char *path, qc_error *error) {
    const char *reason = strerror(errno);
    return QC_FAIL(error, QC_ERROR_IO, "cannot read %s: %s; name vector files, or their folder",
                   escaped(path).text, reason);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(a, b);
}

static qc_status mark_seen(walk *w, const char *path, bool *is_new, qc_error *error) {
    char *resolved = realpath(path, NULL);
    if (!resolved) {
        return cannot_read(path, error);
    }
    char **entry = tsearch(resolved, &w->seen, compare_paths);
    *is_new = entry && *entry == resolved;
    if (!*is_new) {
        free(resolved);
    }
    return entry ? QC_OK : OUT_OF_MEMORY(error);
}

static qc_status add_file(walk *w, const char *path, qc_error *error) {
    file_list *list = w->list;
    if (list->count == w->capacity) {
        w->capacity = 2 * w->capacity + 16;
        char **grown = reallocarray(list->paths, w->capacity, sizeof *grown);
        if (!grown) {
            return OUT_OF_MEMORY(error);
        }
        list->paths = grown;
    }
    list->paths[list->count] = strdup(path);
    return list->paths[list->count++] ? QC_OK : OUT_OF_MEMORY(error);
}

static qc_status visit(walk *w, const char *path, bool was_named, qc_error *error);

static qc_status visit_folder(walk *w, const char *folder, qc_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    qc_status status = count < 0 ? cannot_read(folder, error) : QC_OK;
    for (int i = 0; i < count; i++) {
        if (status == QC_OK && entries[i]->d_name[0] != '.') {
            char *path = path_join(folder, entries[i]->d_name);
            status = path ? visit(w, path, false, error) : OUT_OF_MEMORY(error);
            free(path);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

static qc_status visit(walk *w, const char *path, bool was_named, qc_error *error) {
    struct stat facts;
    bool is_folder = stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
    if (!is_folder && !was_named && !has_suffix(path, ".json")) {
        return QC_OK;
    }
    bool is_new = false;
    TRY(mark_seen(w, path, &is_new, error));
    if (!is_new) {
        return QC_OK;
    }
    return is_folder ? visit_folder(w, path, error) : add_file(w, path, error);
}

qc_status file_list_collect(const char *const *roots, size_t root_count, file_list *list,
                            qc_error *error) {
    *list = (file_list){0};
    walk w = {.list = list};
    qc_status status = QC_OK;
    for (size_t i = 0; status == QC_OK && i < root_count; i++) {
        status = visit(&w, roots[i], true, error);
    }
    tdestroy(w.seen, free);
    if (status == QC_OK && list->count == 0) {
        return QC_FAIL(error, QC_ERROR_IO,
                       "there is no .json file in %s; name vector files, or their folder",
                       escaped(roots[0]).text);
    }
    return status;
}

void file_list_free(file_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->paths[i]);
    }
    free(list->paths);
}
