/* From the path that a user gives to a folder and, if the path names one, a file in it. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* The Hub cache's models--OWNER--NAME holds snapshots/COMMIT, and refs/main names the newest. */
static qc_status enter_snapshot(qc_checkpoint *self, qc_error *error) {
    pool *memory = &self->log.memory;
    const char *model = self->files.path;
    folder snapshots = {.path = pool_print(memory, "%s/snapshots", model)};
    name_list commits = folder_list(&snapshots, memory);
    const char *const *chosen = commits.count == 1 ? commits.items : NULL;
    char *main = NULL;
    size_t size = 0;
    if (!chosen &&
        file_read(pool_print(memory, "%s/refs/main", model), 256, &main, &size, NULL) == QC_OK) {
        main[strcspn(main, " \r\n")] = '\0';
        chosen = LIST_FIND(commits, main);
        free(main);
    }
    if (!chosen) {
        return QC_FAIL(error, QC_ERROR_IO,
                       "%s has %zu snapshots, and refs/main names none of them; give the folder of "
                       "the one that you mean",
                       model, commits.count);
    }
    self->files.path = pool_print(memory, "%s/%s", snapshots.path, *chosen);
    return QC_OK;
}

/* The file's siblings are those of the path as given: in the Hub cache it links to a bare blob. */
static void split_file_path(qc_checkpoint *self, const char *path) {
    pool *memory = &self->log.memory;
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    self->files.path =
        slash ? pool_text(memory, path, (size_t)(slash - path) + (slash == path)) : ".";
    bool is_config = has_suffix(name, "config.json") || has_suffix(name, "manifest.json");
    if (!is_config) {
        self->weights_name = pool_print(memory, "%s", name);
        self->one_file = !has_suffix(name, ".json");
    }
}

static qc_status find_folder(qc_checkpoint *self, const char *path, qc_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0) {
        const char *reason = strerror(errno);
        if (errno == EACCES || lstat(path, &facts) != 0) {
            return QC_FAIL(error, QC_ERROR_IO,
                           "cannot open %s: %s. Give the path of a checkpoint's folder or file",
                           path, reason);
        }
    } else if (!S_ISREG(facts.st_mode) && !S_ISDIR(facts.st_mode)) {
        return QC_FAIL(error, QC_ERROR_IO,
                       "%s is a pipe or a device; save its contents as a regular file first", path);
    }
    if (!S_ISDIR(facts.st_mode)) {
        split_file_path(self, path);
        return QC_OK;
    }
    if (access(path, R_OK | X_OK) != 0) {
        return QC_FAIL(error, QC_ERROR_IO, "cannot open %s: %s. Check its permissions", path,
                       strerror(errno));
    }
    self->files.path = pool_print(&self->log.memory, "%s", path);
    bool is_cache_entry = folder_has(&self->files, "snapshots") &&
                          (folder_has(&self->files, "refs") || folder_has(&self->files, "blobs"));
    return is_cache_entry ? enter_snapshot(self, error) : QC_OK;
}

/* Files are opened by name long after this, by when the caller may have changed its directory. */
qc_status locate_folder(qc_checkpoint *self, const char *path, qc_error *error) {
    TRY(find_folder(self, path, error));
    char real[PATH_MAX];
    if (realpath(self->files.path, real) && access(real, X_OK) == 0) {
        self->files.path = pool_print(&self->log.memory, "%s", real);
    }
    return QC_OK;
}
