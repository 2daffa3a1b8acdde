#include "base/file.h"

#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

qc_status file_open(const char *path, int *descriptor, int64_t *size, qc_error *error) {
    int opened = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (opened < 0) {
        const char *reason = strerror(errno);
        return QC_FAIL(error, QC_ERROR_IO, "cannot open %s: %s", escaped(path).text, reason);
    }
    struct stat facts;
    if (fstat(opened, &facts) != 0 || !S_ISREG(facts.st_mode)) {
        close(opened);
        return QC_FAIL(error, QC_ERROR_IO, "%s is not a regular file", escaped(path).text);
    }
    *descriptor = opened;
    *size = facts.st_size;
    return QC_OK;
}

qc_status file_read_at(int descriptor, const char *path, int64_t offset, void *buffer, size_t bytes,
                       qc_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = TEMP_FAILURE_RETRY(
            pread(descriptor, (char *)buffer + done, bytes - done, offset + (int64_t)done));
        if (got <= 0) {
            const char *reason = got < 0 ? strerror(errno) : "it shrank while it was being read";
            return QC_FAIL(error, QC_ERROR_IO, "cannot read %s: %s", escaped(path).text, reason);
        }
        done += (size_t)got;
    }
    return QC_OK;
}

qc_status file_read(const char *path, size_t limit, char **bytes, size_t *size, qc_error *error) {
    int descriptor = -1;
    int64_t length = 0;
    TRY(file_open(path, &descriptor, &length, error));
    if ((uint64_t)length > limit) {
        close(descriptor);
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "%s has %" PRId64 " bytes; the limit is %zu",
                       escaped(path).text, length, limit);
    }
    char *buffer = malloc(length + 1);
    qc_status status =
        buffer ? file_read_at(descriptor, path, 0, buffer, length, error) : OUT_OF_MEMORY(error);
    close(descriptor);
    if (status != QC_OK) {
        free(buffer);
        return status;
    }
    buffer[length] = '\0';
    *bytes = buffer;
    *size = length;
    return QC_OK;
}

file_stamp file_stamp_of(const struct stat *facts) {
    return (file_stamp){facts->st_dev,  facts->st_ino,  facts->st_nlink,
                        facts->st_size, facts->st_mtim, facts->st_ctim};
}

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A writer can set the modification time back, as `cp -p` does, but not the status change time.
 * Adding or removing a hard link moves the latter too, and leaves the contents alone. */
bool file_changed(const file_stamp *before, const file_stamp *now) {
    return before->device != now->device || before->inode != now->inode ||
           before->size != now->size || !same_time(before->modified, now->modified) ||
           (before->links == now->links && !same_time(before->status_changed, now->status_changed));
}

char *path_join(const char *folder, const char *name) {
    char *path = NULL;
    const char *separator = has_suffix(folder, "/") ? "" : "/";
    return asprintf(&path, "%s%s%s", folder, separator, name) < 0 ? NULL : path;
}

bool has_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool has_suffix(const char *text, const char *suffix) {
    size_t length = strlen(text);
    size_t suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}
