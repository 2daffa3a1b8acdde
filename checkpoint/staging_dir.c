#include "checkpoint/staging_dir.h"

#include "base/file.h"
#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNFINISHED ".partial"

enum {
    NAMES_SHOWN = 5
};

static qc_status cannot(const char *action, const char *path, qc_error *error) {
    return QC_FAIL(error, QC_ERROR_IO,
                   "cannot %s %s: %s; choose an output in a folder that you can write to", action,
                   path, strerror(errno));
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

static qc_status resolve_target(staging_dir *self, qc_error *error) {
    char real[PATH_MAX];
    size_t size = strlen(self->destination->path);
    while (size > 1 && self->destination->path[size - 1] == '/') {
        size--;
    }
    const char *path = pool_text(self->memory, self->destination->path, size);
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
        return cannot("create", self->destination->path, error);
    }
    self->target = pool_print(self->memory, "%s/%s", real[1] ? real : "", name);
    return QC_OK;
}

/* "a, b and 3 more". */
static const char *some_names(pool *memory, name_list names) {
    const char *text = "";
    for (size_t i = 0; i < names.count && i < NAMES_SHOWN; i++) {
        text = pool_print(memory, "%s%s%.100s", text, i ? ", " : "", names.items[i]);
    }
    return names.count > NAMES_SHOWN
               ? pool_print(memory, "%s and %zu more", text, names.count - NAMES_SHOWN)
               : text;
}

static qc_status refuse_others(staging_dir *self, const char *shown, const inventory *found,
                               qc_error *error) {
    if (found->others.count == 0) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_STATE, "%s already holds %s, %s, or choose a new folder", shown,
                   some_names(self->memory, found->others),
                   found->has_record
                       ? "which quantcheck did not write, or which changed since. Move that away"
                       : "and no record (" RECORD_NAME
                         ") that quantcheck wrote it. Move or delete that folder yourself");
}

static qc_status check_target(staging_dir *self, const qc_checkpoint *input, qc_error *error) {
    const char *shown = self->destination->path;
    struct stat facts;
    struct stat parent;
    if (lstat(self->target, &facts) != 0) {
        return QC_OK;
    }
    const char *refusal = NULL;
    if (!S_ISDIR(facts.st_mode)) {
        refusal = "already exists, and is not a folder; choose another name";
    } else if (holds_input(self->target, input)) {
        refusal = "holds the input; choose another folder";
    } else if (lies_within(".", self->target) ||
               stat(pool_print(self->memory, "%s/..", self->target), &parent) != 0 ||
               parent.st_dev != facts.st_dev) {
        refusal = "is the current folder or a mount point, which cannot be swapped for a finished "
                  "one; name a new folder inside it";
    } else if (!self->destination->replace &&
               access(pool_print(self->memory, "%s/" RECORD_NAME, self->target), F_OK) == 0) {
        refusal = "already exists; choose a new folder, or replace it with --force";
    }
    return refusal ? QC_FAIL(error, QC_ERROR_STATE, "%s %s", shown, refusal) : QC_OK;
}

static qc_status take_lock(staging_dir *self, qc_error *error) {
    if (mkdir(self->path, S_IRWXU) != 0 && errno != EEXIST) {
        return cannot("create", self->destination->path, error);
    }
    int lock = open(self->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (lock < 0) {
        return cannot("open", self->path, error);
    }
    /* Any other error means a file system without locks, which must still be usable. */
    bool busy = flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    /* A run that ended just now has removed the folder that we locked. */
    struct stat locked;
    struct stat named;
    if (busy || fstat(lock, &locked) != 0 || lstat(self->path, &named) != 0 ||
        locked.st_ino != named.st_ino) {
        close(lock);
        return QC_FAIL(error, QC_ERROR_STATE,
                       "another run is writing %s; wait for it, or choose another folder",
                       self->destination->path);
    }
    self->lock = lock;
    return QC_OK;
}

static qc_status clear_killed_run(staging_dir *self, qc_error *error) {
    inventory found;
    TRY(inventory_take(self->memory, self->built, &self->destination->progress, &found, error));
    TRY(refuse_others(self, self->built, &found, error));
    inventory_remove(self->built, &found);
    return QC_OK;
}

static bool exchange(const char *one, const char *other) {
    return renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) == 0;
}

/* Some file systems, such as NFS, cannot exchange. Trying it now wastes no conversion on them. */
static qc_status check_can_exchange(staging_dir *self, qc_error *error) {
    const char *probe = pool_print(self->memory, "%s/probe", self->path);
    mkdir(probe, 0777);
    qc_status status = QC_OK;
    if (self->replaced.has_record && !exchange(probe, self->built)) {
        status = QC_FAIL(error, QC_ERROR_IO,
                         "this file system cannot replace %s in one step (%s); delete it "
                         "yourself, or choose a new folder",
                         self->destination->path, strerror(errno));
    }
    rmdir(probe);
    return status;
}

static qc_status journal_add(staging_dir *self, const char *line, qc_error *error) {
    TRY(sink_write(&self->journal, self->journal_bytes, line, strlen(line), error));
    self->journal_bytes += (int64_t)strlen(line);
    return QC_OK;
}

qc_status staging_dir_begin(staging_dir *self, pool *memory, const qc_destination *destination,
                            const qc_checkpoint *input, qc_error *error) {
    *self = (staging_dir){
        .memory = memory, .destination = destination, .lock = -1, .journal.descriptor = -1};
    TRY(resolve_target(self, error));
    TRY(check_target(self, input, error));
    const char *slash = strrchr(self->target, '/');
    if (!slash) {
        return OUT_OF_MEMORY(error);
    }
    self->path = pool_print(memory, "%.*s/.%.200s" UNFINISHED, (int)(slash - self->target),
                            self->target, slash + 1);
    self->built = pool_print(memory, "%s/new", self->path);
    const char *journal = pool_print(memory, "%s/" RECORD_NAME, self->built);
    if (memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    if (holds_input(self->path, input)) {
        return QC_FAIL(error, QC_ERROR_STATE, "the input lies in %s; move it out first",
                       self->path);
    }
    TRY(take_lock(self, error));
    TRY(inventory_take(memory, self->target, &destination->progress, &self->replaced, error));
    TRY(refuse_others(self, destination->path, &self->replaced, error));
    TRY(clear_killed_run(self, error));
    if (mkdir(self->built, 0777) != 0) {
        return cannot("create", self->built, error);
    }
    self->owns_built = true;
    TRY(check_can_exchange(self, error));
    TRY(sink_create(&self->journal, journal, destination->path, error));
    return journal_add(self, RECORD_FIRST_LINE, error);
}

const char *staging_dir_path(staging_dir *self, const char *name) {
    return pool_print(self->memory, "%s/%s" UNFINISHED, self->built, name);
}

qc_status staging_dir_create(staging_dir *self, const char *name, sink *file, qc_error *error) {
    pool *memory = self->memory;
    const char *path = staging_dir_path(self, name);
    const char *shown = pool_print(memory, "%s/%s", self->destination->path, name);
    const char *line = record_unfinished_line(memory, pool_print(memory, "%s" UNFINISHED, name));
    LIST_ADD(memory, self->files, name);
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        LIST_ADD(memory, self->written.folders,
                 pool_text(memory, name, (size_t)(slash - name) + 1));
    }
    file->descriptor = -1;
    if (memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    TRY(journal_add(self, line, error));
    TRY(make_parents(memory, path, error));
    return sink_create(file, path, shown, error);
}

/* Each line also goes to the journal, which must know a file by both names while it is renamed. */
static qc_status write_record(staging_dir *self, size_t count, const sink *record,
                              qc_error *error) {
    int64_t at = (int64_t)strlen(RECORD_FIRST_LINE);
    TRY(sink_write(record, 0, RECORD_FIRST_LINE, (size_t)at, error));
    for (size_t i = 0; i < count; i++) {
        const char *name = self->files.items[i];
        const char *line = NULL;
        TRY(record_line(self->memory, staging_dir_path(self, name), name,
                        &self->destination->progress, &line, error));
        TRY(journal_add(self, line, error));
        TRY(sink_write(record, at, line, strlen(line), error));
        at += (int64_t)strlen(line);
    }
    return QC_OK;
}

static qc_status give_final_name(staging_dir *self, const char *name, qc_error *error) {
    const char *from = staging_dir_path(self, name);
    const char *to = pool_print(self->memory, "%s/%s", self->built, name);
    struct stat facts;
    if (rename(from, to) != 0 || lstat(to, &facts) != 0) {
        return cannot("write", self->destination->path, error);
    }
    LIST_ADD(self->memory, self->written.files, ((owned_file){name, file_stamp_of(&facts)}));
    return QC_OK;
}

/* Some file systems cannot sync a folder, and the files themselves have been synced. */
static void sync_folder(const char *path) {
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory >= 0) {
        fsync(directory);
        close(directory);
    }
}

qc_status staging_dir_seal(staging_dir *self, qc_error *error) {
    size_t count = self->files.count;
    sink record;
    TRY(staging_dir_create(self, RECORD_NAME, &record, error));
    TRY(sink_finish(&record, write_record(self, count, &record, error), error));
    TRY(sink_finish(&self->journal, QC_OK, error));
    LIST_RESERVE(self->memory, self->written.files, self->files.count);
    if (self->memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    /* The weights were created first, and get their names last. */
    for (size_t i = count; i-- > 0;) {
        TRY(give_final_name(self, self->files.items[i], error));
    }
    TRY(give_final_name(self, RECORD_NAME, error));
    sort_distinct(&self->written.folders);
    for (size_t i = 0; i < self->written.folders.count; i++) {
        sync_folder(pool_print(self->memory, "%s/%s", self->built, self->written.folders.items[i]));
    }
    sync_folder(self->built);
    return QC_OK;
}

/* `root` is where the old folder is at the moment. */
static qc_status check_nothing_was_saved(staging_dir *self, const char *root, qc_error *error) {
    name_list changes = {0};
    TRY(inventory_changes(self->memory, root, &self->replaced, &changes, error));
    if (changes.count == 0) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_STATE,
                   "%s was saved in %s during the run, so that folder was left as it is. Move "
                   "that away, or choose a new folder",
                   some_names(self->memory, changes), self->destination->path);
}

/* A folder that was private, or shared with a group, stays so. */
static void inherit_access(const staging_dir *self) {
    struct stat facts;
    if (lstat(self->target, &facts) == 0) {
        bool same_group = chown(self->built, (uid_t)-1, facts.st_gid) == 0;
        mode_t mode = facts.st_mode & (same_group ? ALLPERMS : ALLPERMS & ~S_IRWXG);
        chmod(self->built, mode | S_IRWXU);
    }
}

qc_status staging_dir_commit(staging_dir *self, qc_error *error) {
    const char *parent = pool_print(self->memory, "%s/..", self->path);
    TRY(check_nothing_was_saved(self, self->target, error));
    if (self->memory->exhausted) {
        return OUT_OF_MEMORY(error);
    }
    inherit_access(self);
    if (!self->replaced.has_record) {
        /* This fails, rather than overwrite, if something has filled the target just now. */
        if (rename(self->built, self->target) != 0) {
            return cannot("create", self->destination->path, error);
        }
        sync_folder(parent);
        return QC_OK;
    }
    if (!exchange(self->built, self->target)) {
        return cannot("replace", self->destination->path, error);
    }
    /* A file saved between the last check and the exchange has moved with the old folder. */
    qc_status status = check_nothing_was_saved(self, self->built, error);
    self->exchanged = status == QC_OK || !exchange(self->built, self->target);
    if (status != QC_OK && self->exchanged) {
        status = QC_OK; /* The new folder is in place, and staging_dir_end keeps that file. */
    }
    sync_folder(parent);
    return status;
}

/* Like inventory_remove, this allocates nothing. */
static void remove_written(staging_dir *self) {
    char path[PATH_MAX];
    for (size_t i = 0; i < self->files.count; i++) {
        if (snprintf(path, sizeof path, "%s/%s" UNFINISHED, self->built, self->files.items[i]) <
            (int)sizeof path) {
            unlink(path);
        }
    }
    LIST_SORT(self->written.files, compare_names);
    sort_distinct(&self->written.folders);
    inventory_remove(self->built, &self->written);
    if (snprintf(path, sizeof path, "%s/" RECORD_NAME, self->built) < (int)sizeof path) {
        unlink(path); /* the journal */
    }
    rmdir(self->built);
}

bool staging_dir_end(staging_dir *self) {
    if (self->lock < 0) {
        return false;
    }
    if (self->journal.descriptor >= 0) {
        close(self->journal.descriptor);
    }
    if (self->exchanged) {
        inventory_remove(self->built, &self->replaced);
    } else if (self->owns_built) {
        remove_written(self);
    }
    bool remains = rmdir(self->path) != 0;
    close(self->lock);
    return remains;
}
