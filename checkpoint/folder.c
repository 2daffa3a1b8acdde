#include "checkpoint/folder.h"

#include "base/file.h"
#include "base/sizes.h"
#include "base/status.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_DESCRIPTORS = 192 /* a model may have more shards than a process may have open files */
};

static const problem_kind dangling_link = {
    QC_PROBLEM_ERROR, "dangling-link",
    "A Hub cache snapshot links to ../../blobs: copy it with `cp -L`, or download it again."};
static const problem_kind not_a_file = {QC_PROBLEM_ERROR, "not-a-file",
                                        "Put the real file in its place."};
static const problem_kind outside_folder = {
    QC_PROBLEM_ERROR, "outside-folder",
    "Move the file into the checkpoint's folder and name it by a relative path."};

static const qc_memory_file *find_in_memory(const folder *self, const char *name) {
    for (size_t i = 0; i < self->memory_count; i++) {
        if (strcmp(self->memory[i].name, name) == 0) {
            return &self->memory[i];
        }
    }
    return NULL;
}

bool folder_has(const folder *self, const char *name) {
    if (!self->path) {
        return find_in_memory(self, name) != NULL;
    }
    char path[PATH_MAX];
    struct stat facts;
    return snprintf(path, sizeof path, "%s/%s", self->path, name) < (int)sizeof path &&
           (lstat(path, &facts) == 0 || errno == EACCES);
}

static bool read_entries(pool *memory, DIR *directory, name_list *names) {
    errno = 0;
    for (const struct dirent *entry = NULL; (entry = readdir(directory)); errno = 0) {
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            LIST_ADD(memory, *names, pool_print(memory, "%s", entry->d_name));
        }
    }
    return errno == 0;
}

qc_status list_entries(pool *memory, const char *path, name_list *names, qc_error *error) {
    DIR *directory = opendir(path);
    qc_status status = QC_OK;
    if (!directory || !read_entries(memory, directory, names)) {
        status = QC_FAIL(error, QC_ERROR_IO, "cannot list %s: %s", path, strerror(errno));
    }
    if (directory) {
        closedir(directory);
    }
    LIST_SORT(*names, compare_names);
    return memory->exhausted ? OUT_OF_MEMORY(error) : status;
}

name_list folder_list(const folder *self, pool *memory) {
    name_list names = {0};
    for (size_t i = 0; i < self->memory_count; i++) {
        LIST_ADD(memory, names, self->memory[i].name);
    }
    name_list entries = {0};
    if (self->path) {
        list_entries(memory, self->path, &entries, NULL); /* one that is absent has none */
    }
    for (size_t i = 0; i < entries.count; i++) {
        if (entries.items[i][0] != '.') {
            LIST_ADD(memory, names, entries.items[i]);
        }
    }
    LIST_SORT(names, compare_names);
    return names;
}

static qc_status open_and_stamp(source *file, qc_error *error) {
    TRY(file_open(file->path, &file->descriptor, &file->size, error));
    struct stat facts = {0};
    fstat(file->descriptor, &facts); /* after a failure, every read finds the file changed */
    file->stamp = file_stamp_of(&facts);
    file->size = file->stamp.size;
    file->is_stamped = true;
    return QC_OK;
}

qc_status source_open(source *file, const char *path, qc_error *error) {
    *file = (source){.name = path, .path = path, .descriptor = -1};
    return open_and_stamp(file, error);
}

/* `facts` is NULL if the file is gone. */
static qc_status check_stamp(const source *file, const struct stat *facts, qc_error *error) {
    file_stamp now = facts ? file_stamp_of(facts) : (file_stamp){0};
    if (!file_changed(&file->stamp, &now)) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_IO,
                   "%s %s while it was being read; try again once nothing else is writing to it",
                   file->path, facts ? "changed" : "was moved or removed");
}

qc_status source_check_unchanged(const source *file, qc_error *error) {
    if (!file->is_stamped) {
        return QC_OK;
    }
    struct stat facts;
    return check_stamp(file, stat(file->path, &facts) == 0 ? &facts : NULL, error);
}

qc_status folder_check_unchanged(const folder *self, qc_error *error) {
    for (const source *file = self->last_opened; file; file = file->earlier) {
        TRY(source_check_unchanged(file, error));
    }
    return QC_OK;
}

const source *folder_opened(const folder *self, const char *name) {
    const source *file = self->last_opened;
    while (file && strcmp(file->name, name) != 0) {
        file = file->earlier;
    }
    return file;
}

static bool open_on_disk(folder *self, source *file) {
    problem_log *log = self->log;
    file->path = pool_print(&log->memory, "%s/%s", self->path, file->name);
    struct stat facts;
    int refusal = stat(file->path, &facts) == 0 ? 0 : errno;
    if (refusal == ENOENT || refusal == ELOOP || refusal == ENOTDIR) {
        return log_problem(log, &dangling_link, file->name, "",
                           "this is a symbolic link whose target is missing");
    }
    if (!refusal && !S_ISREG(facts.st_mode)) {
        return log_problem(log, &not_a_file, file->name, "", "this is %s, not a regular file",
                           S_ISDIR(facts.st_mode) ? "a folder" : "a pipe, socket or device");
    }
    if (!log_status(log, open_and_stamp(file, &log->error))) {
        return false;
    }
    if (self->opened_count >= MAX_DESCRIPTORS) {
        close(file->descriptor);
        file->descriptor = -1;
    }
    return true;
}

const source *folder_open(folder *self, const char *name) {
    problem_log *log = self->log;
    if (!folder_has(self, name)) {
        log_problem(log, &missing_file, name, "", "the file is missing");
        return NULL;
    }
    source *file = pool_allocate(&log->memory, 1, sizeof *file);
    if (!file) {
        return NULL;
    }
    *file = (source){.name = pool_print(&log->memory, "%s", name),
                     .descriptor = -1,
                     .earlier = self->last_opened};
    self->last_opened = file;
    self->opened_count++;
    const qc_memory_file *held = find_in_memory(self, name);
    if (held) {
        file->bytes = held->bytes;
        file->size = (int64_t)held->size;
    }
    return !log_stopped(log) && (held || open_on_disk(self, file)) ? file : NULL;
}

void folder_hold_open(folder *self, const source *file) {
    if (!file->path || file->descriptor >= 0) {
        return;
    }
    if (self->held && self->held->descriptor >= 0) {
        close(self->held->descriptor);
        self->held->descriptor = -1;
    }
    int64_t size = 0;
    self->held = (source *)file;
    file_open(file->path, &self->held->descriptor, &size, NULL); /* the read reports a failure */
}

void folder_close(folder *self) {
    for (const source *file = self->last_opened; file; file = file->earlier) {
        if (file->descriptor >= 0) {
            close(file->descriptor);
        }
    }
}

/* The check follows the read, because a write moves the file's times before it moves any data. */
static qc_status read_unchanged(const source *from, int descriptor, int64_t offset, void *buffer,
                                size_t bytes, qc_error *error) {
    qc_status status = file_read_at(descriptor, from->path, offset, buffer, bytes, error);
    struct stat facts;
    TRY(check_stamp(from, fstat(descriptor, &facts) == 0 ? &facts : NULL, error));
    return status;
}

qc_status source_read(const source *from, int64_t offset, void *buffer, size_t bytes,
                      qc_error *error) {
    if (bytes == 0) {
        return QC_OK;
    }
    if (!from->path) {
        memcpy(buffer, from->bytes + offset, bytes);
        return QC_OK;
    }
    if (from->descriptor >= 0) {
        return read_unchanged(from, from->descriptor, offset, buffer, bytes, error);
    }
    int descriptor = -1;
    int64_t size = 0;
    TRY(file_open(from->path, &descriptor, &size, error));
    qc_status status = read_unchanged(from, descriptor, offset, buffer, bytes, error);
    close(descriptor);
    return status;
}

static char *read_terminated(problem_log *log, const source *from, int64_t offset, size_t size) {
    char *text = malloc(size + 1);
    if (!text) {
        log->memory.exhausted = true;
        return NULL;
    }
    if (!log_status(log, source_read(from, offset, text, size, &log->error))) {
        free(text);
        return NULL;
    }
    text[size] = '\0';
    return text;
}

char *folder_read_text(folder *self, const char *name, size_t *size) {
    const source *file = folder_open(self, name);
    if (!file) {
        return NULL;
    }
    if (file->size > MAX_HEADER_BYTES) {
        log_problem(self->log, &past_limit, name, "", "it has %" PRId64 " bytes; the limit is %d",
                    file->size, MAX_HEADER_BYTES);
        return NULL;
    }
    *size = (size_t)file->size;
    char *text = read_terminated(self->log, file, 0, *size);
    if (text && log_failed_download(self->log, name, text, *size)) {
        free(text);
        return NULL;
    }
    return text;
}

bool folder_read_header(folder *self, const char *name, safetensors_header *header) {
    problem_log *log = self->log;
    const source *file = folder_open(self, name);
    uint8_t prefix[PREFIX_BYTES];
    if (!file || !log_status(log, source_read(file, 0, prefix, min_i64(file->size, PREFIX_BYTES),
                                              &log->error))) {
        return false;
    }
    size_t size = safetensors_header_size(log, file->name, prefix, file->size);
    char *json = size ? read_terminated(log, file, 8, size) : NULL;
    bool sound = json && safetensors_parse(log, file->name, json, size, file->size, header);
    free(json);
    for (size_t i = 0; sound && i < header->tensors.count; i++) {
        header->tensors.items[i].source = file;
    }
    return sound;
}

bool folder_admits(folder *self, const char *given_by, const char *name) {
    for (const char *part = name;; part += strcspn(part, "/") + 1) {
        size_t size = strcspn(part, "/");
        if (size <= 2 && strspn(part, ".") >= size) { /* "", "." or ".." */
            return log_problem(self->log, &outside_folder, given_by, "",
                               "it names \"%.300s\", which is not a plain path inside the folder",
                               name);
        }
        if (!part[size]) {
            return true;
        }
    }
}
