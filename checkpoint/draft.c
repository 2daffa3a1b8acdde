#include "checkpoint/draft.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/companions.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static qc_status cannot(const char *action, const char *path, qc_error *error) {
    return QC_FAIL(error, QC_ERROR_IO,
                   "cannot %s %s: %s; choose an output in a folder that you can write to", action,
                   path, strerror(errno));
}

static const char *in_scratch(draft *self, const char *name) {
    return pool_print(self->memory, "%s/%s", self->scratch, name);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static bool lies_within(const char *path, const char *folder_path) {
    char real[PATH_MAX];
    size_t size = strlen(folder_path);
    return path && realpath(path, real) && strncmp(real, folder_path, size) == 0 &&
           (real[size] == '/' || !real[size] || size == 1);
}

static bool holds_input(const char *path, const qc_checkpoint *input) {
    if (!input) {
        return false;
    }
    bool holds = lies_within(input->files.path, path);
    for (const source *file = input->files.last_opened; file; file = file->earlier) {
        holds |= lies_within(file->path, path);
    }
    return holds;
}

static qc_status make_parents(pool *memory, const char *path, qc_error *error) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *parent = pool_text(memory, path, (size_t)(slash - path));
        if (access(parent, F_OK) != 0 && mkdir(parent, 0777) != 0 && errno != EEXIST) {
            return cannot("create", parent, error);
        }
    }
    return QC_OK;
}

static qc_status resolve_target(draft *self, qc_error *error) {
    char real[PATH_MAX];
    size_t size = strlen(self->shown);
    while (size > 1 && self->shown[size - 1] == '/') {
        size--;
    }
    const char *path = pool_text(self->memory, self->shown, size);
    if (!*path) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the output's path is empty; name a folder");
    }
    TRY(make_parents(self->memory, path, error));
    if (realpath(path, real)) {
        self->target = pool_print(self->memory, "%s", real);
        return QC_OK;
    }
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (errno != ENOENT ||
        !realpath(pool_print(self->memory, "%.*s.", (int)(name - path), path), real)) {
        return cannot("create", self->shown, error);
    }
    self->target = pool_print(self->memory, "%s/%s", real[1] ? real : "", name);
    return QC_OK;
}

static bool belongs_to_a_checkpoint(const char *name) {
    static const char *const others[] = {"README.md", "SHA256SUMS", "benchmark", ".gitattributes"};
    bool belongs =
        has_suffix(name, WEIGHTS_SUFFIX) || has_suffix(name, ".json") || is_companion(name);
    for (size_t i = 0; i < LENGTH(others); i++) {
        belongs |= strcmp(name, others[i]) == 0;
    }
    return belongs;
}

/* Replacing deletes the whole folder, so it must be a checkpoint and nothing else. */
static qc_status check_contents(draft *self, bool replace, qc_error *error) {
    DIR *directory = opendir(self->target);
    if (!directory) {
        return cannot("open", self->shown, error);
    }
    bool has_weights = false;
    const char *stranger = NULL;
    for (const struct dirent *entry = NULL; !stranger && (entry = readdir(directory));) {
        const char *name = entry->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0) {
            self->replaces = true;
            has_weights |= has_suffix(name, WEIGHTS_SUFFIX);
            stranger = belongs_to_a_checkpoint(name) ? NULL : pool_print(self->memory, "%s", name);
        }
    }
    closedir(directory);
    if (self->replaces && (stranger || !has_weights)) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "%s already exists, and holds files that are no checkpoint%s%s; choose a "
                       "new folder",
                       self->shown, stranger ? ", such as " : "", stranger ? stranger : "");
    }
    return !self->replaces || replace
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_STATE,
                         "%s already exists; choose a new folder, or replace it with --force",
                         self->shown);
}

static qc_status check_existing(draft *self, const struct stat *facts, bool replace,
                                const qc_checkpoint *input, qc_error *error) {
    struct stat parent;
    const char *refusal = NULL;
    if (!S_ISDIR(facts->st_mode)) {
        refusal = "already exists, and is not a folder; choose another name";
    } else if (holds_input(self->target, input)) {
        refusal = "holds the input; choose another folder";
    } else if (lies_within(".", self->target) ||
               stat(pool_print(self->memory, "%s/..", self->target), &parent) != 0 ||
               parent.st_dev != facts->st_dev) {
        refusal = "is the current folder or a mount point, which cannot be swapped for a finished "
                  "one; name a new folder inside it";
    }
    return refusal ? QC_FAIL(error, QC_ERROR_STATE, "%s %s", self->shown, refusal)
                   : check_contents(self, replace, error);
}

static qc_status take_scratch(draft *self, qc_error *error) {
    if (mkdir(self->scratch, 0700) != 0 && errno != EEXIST) {
        return cannot("create", self->shown, error);
    }
    int lock = open(self->scratch, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (lock < 0) {
        return cannot("open", self->scratch, error);
    }
    /* Any other error means a file system without locks, which must still be usable. */
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        close(lock);
        return QC_FAIL(error, QC_ERROR_STATE,
                       "another run is writing %s; wait for it, or choose another folder",
                       self->shown);
    }
    self->lock = lock;
    remove_tree(in_scratch(self, "old"));
    remove_tree(in_scratch(self, "new"));
    return mkdir(in_scratch(self, "new"), 0777) == 0 ? QC_OK : cannot("create", self->shown, error);
}

qc_status draft_begin(draft *self, pool *memory, const qc_destination *destination,
                      const qc_checkpoint *input, qc_error *error) {
    *self = (draft){.memory = memory, .shown = destination->path, .lock = -1};
    TRY(resolve_target(self, error));
    struct stat facts;
    if (lstat(self->target, &facts) == 0) {
        TRY(check_existing(self, &facts, destination->replace, input, error));
    }
    const char *slash = strrchr(self->target, '/');
    if (!slash || memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    self->scratch = pool_print(memory, "%.*s/.%.200s.partial", (int)(slash - self->target),
                               self->target, slash + 1);
    if (holds_input(self->scratch, input)) {
        return QC_FAIL(error, QC_ERROR_STATE, "the input lies in %s; move it out first",
                       self->scratch);
    }
    return take_scratch(self, error);
}

const char *draft_path(draft *self, const char *name) {
    return pool_print(self->memory, "%s/new/%s.partial", self->scratch, name);
}

qc_status draft_create(draft *self, const char *name, sink *file, qc_error *error) {
    const char *path = draft_path(self, name);
    const char *shown = pool_print(self->memory, "%s/%s", self->shown, name);
    LIST_ADD(self->memory, self->files, name);
    file->descriptor = -1;
    if (self->memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    TRY(make_parents(self->memory, path, error));
    return sink_create(file, path, shown, error);
}

qc_status draft_commit(draft *self, qc_error *error) {
    const char *built = in_scratch(self, "new");
    const char *old = in_scratch(self, "old");
    if (self->memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    /* The weights were created first, and get their names last. */
    for (size_t i = self->files.count; i-- > 0;) {
        const char *name = self->files.items[i];
        if (rename(draft_path(self, name), pool_print(self->memory, "%s/%s", built, name)) != 0) {
            return cannot("write", self->shown, error);
        }
    }
    if (self->replaces && rename(self->target, old) != 0) {
        return cannot("replace", self->shown, error);
    }
    /* This fails, rather than overwrite, if something has filled the target meanwhile. */
    if (rename(built, self->target) == 0) {
        return QC_OK;
    }
    qc_status status = cannot("create", self->shown, error);
    if (self->replaces) {
        rename(old, self->target);
    }
    return status;
}

void draft_end(draft *self) {
    if (self->lock >= 0) {
        remove_tree(self->scratch);
        close(self->lock);
    }
}
