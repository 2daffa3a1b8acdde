#include "verify/output_file.h"

#include "base/descriptor.h"
#include "base/file.h"
#include "base/status.h"
#include "base/text.h"
#include "verify/report/report.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    LONGEST_SIGNATURE = 128,
    NO_STREAM = -1
};

/* Every release has begun its files of a kind with the same signature. */
typedef struct output_kind {
    const char *name;
    int64_t signature_offset;
    const char *signature;
    bool streams; /* it can go to a pipe, a terminal or a standard stream */
} output_kind;

static const output_kind JUNIT_REPORT = {"JUnit report", 0, JUNIT_OPENING, .streams = true};
static const output_kind SAVED_CASE = {"saved case", sizeof(uint64_t),
                                       "{\"__metadata__\":{\"quantcheck_case_version\":"};

typedef struct destination {
    char file[PATH_MAX]; /* to create or replace, with links followed; "" if written in place */
    int stream;          /* the standard stream that the path leads to, or NO_STREAM */
    bool exists;
    struct stat facts; /* if it exists */
} destination;

static qc_status cannot_write(const char *path, qc_error *error) {
    const char *reason = strerror(errno);
    return QC_FAIL(error, QC_ERROR_IO,
                   "cannot write %s: %s; name a file in a folder that exists "
                   "and that you can write to",
                   escaped(path).text, reason);
}

static qc_status refuse(const output_kind *kind, const char *path, const char *reason,
                        qc_error *error) {
    return QC_FAIL(error, QC_ERROR_STATE, "cannot write the %s to %s: %s; name another file",
                   kind->name, escaped(path).text, reason);
}

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static int standard_stream_to(const struct stat *file) {
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        struct stat facts;
        if (is_standard_output(stream) && fstat(stream, &facts) == 0 && same_file(&facts, file)) {
            return stream;
        }
    }
    return NO_STREAM;
}

static bool has_signature(const output_kind *kind, const char *path) {
    int descriptor = -1;
    int64_t size = 0;
    if (file_open(path, &descriptor, &size, NULL) != QC_OK) {
        return false;
    }
    char start[LONGEST_SIGNATURE];
    size_t length = strlen(kind->signature);
    qc_status status = file_read_at(descriptor, path, kind->signature_offset, start, length, NULL);
    close(descriptor);
    return status == QC_OK && memcmp(start, kind->signature, length) == 0;
}

/* Sets `file` to `path` with its folder resolved. False, with errno, unless files can be made
 * there. */
static bool place_in_folder(const char *path, char file[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    char copy[PATH_MAX];
    char folder[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    errno = ENOENT;
    if (!*name || !realpath(dirname(copy), folder) || access(folder, W_OK | X_OK) != 0) {
        return false;
    }
    errno = ENAMETOOLONG;
    return snprintf(file, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

static qc_status find_existing(const output_kind *kind, const char *path, destination *to,
                               qc_error *error) {
    mode_t mode = to->facts.st_mode;
    to->stream = standard_stream_to(&to->facts);
    bool is_stream = to->stream != NO_STREAM || S_ISFIFO(mode) || S_ISCHR(mode);
    if (is_stream && !kind->streams) {
        return refuse(kind, path, "it is a pipe, a device or a standard stream", error);
    }
    if (!is_stream && !S_ISREG(mode)) {
        return refuse(kind, path, S_ISDIR(mode) ? "it is a folder" : "it is not a file", error);
    }
    bool is_empty = to->facts.st_size == 0;
    if (!is_stream && !is_empty && !has_signature(kind, path)) {
        return refuse(kind, path, "the file exists, and is not an earlier one of quantcheck's",
                      error);
    }
    if (to->stream == NO_STREAM && access(path, W_OK) != 0) {
        return cannot_write(path, error);
    }
    /* Whoever made an empty file for us may be holding it open. */
    if (is_stream || (is_empty && kind->streams)) {
        return QC_OK;
    }
    char real[PATH_MAX];
    return realpath(path, real) && place_in_folder(real, to->file) ? QC_OK
                                                                   : cannot_write(path, error);
}

static qc_status find_destination(const output_kind *kind, const char *path, destination *to,
                                  qc_error *error) {
    *to = (destination){.stream = NO_STREAM};
    to->exists = stat(path, &to->facts) == 0;
    if (to->exists) {
        return find_existing(kind, path, to, error);
    }
    if (errno != ENOENT) {
        return cannot_write(path, error);
    }
    struct stat link;
    if (lstat(path, &link) == 0) {
        return refuse(kind, path, "it is a link that leads nowhere", error);
    }
    return place_in_folder(path, to->file) ? QC_OK : cannot_write(path, error);
}

/* An earlier output can be this run's input: a saved case opens as a checkpoint. */
static qc_status find_destination_of_run(const qc_verify_options *options, const output_kind *kind,
                                         const char *path, destination *to, qc_error *error) {
    const char *inputs[] = {options->plugin, options->checkpoint};
    for (size_t i = 0; i < LENGTH(inputs); i++) {
        struct stat input;
        struct stat output;
        if (inputs[i] && stat(inputs[i], &input) == 0 && stat(path, &output) == 0 &&
            same_file(&input, &output)) {
            return refuse(kind, path, "it is an input of this run", error);
        }
    }
    return find_destination(kind, path, to, error);
}

qc_status saved_case_destination(const qc_verify_options *options, const char *path, char **file,
                                 qc_error *error) {
    destination to;
    TRY(find_destination_of_run(options, &SAVED_CASE, path, &to, error));
    *file = strdup(to.file);
    return *file ? QC_OK : OUT_OF_MEMORY(error);
}

qc_status qc_verify_check_junit(const qc_verify_options *options, const char *path,
                                qc_error *error) {
    destination report;
    TRY(find_destination_of_run(options, &JUNIT_REPORT, path, &report, error));
    if (!options->save_case) {
        return QC_OK;
    }
    destination saved;
    TRY(find_destination_of_run(options, &SAVED_CASE, options->save_case, &saved, error));
    bool collide = report.exists && saved.exists ? same_file(&report.facts, &saved.facts)
                                                 : strcmp(report.file, saved.file) == 0;
    return collide ? refuse(&JUNIT_REPORT, path, "the saved case goes there too", error) : QC_OK;
}

/* Each of these three is false, with errno, on failure. */

static bool write_text(int descriptor, const char *text) {
    for (size_t left = strlen(text); left > 0;) {
        ssize_t written = TEMP_FAILURE_RETRY(write(descriptor, text, left));
        if (written < 0) {
            return false;
        }
        text += written;
        left -= (size_t)written;
    }
    return true;
}

static bool write_in_place(const char *path, const char *text) {
    int descriptor = above_standard_streams(open(path, O_WRONLY | O_APPEND | O_NOCTTY | O_CLOEXEC));
    if (descriptor < 0) {
        return false;
    }
    bool written = write_text(descriptor, text);
    return close(descriptor) == 0 && written;
}

/* The old file stays until the new one is whole. */
static bool replace_file(const destination *to, const char *text) {
    char partial[PATH_MAX + NAME_MAX];
    int folder_length = (int)(strrchr(to->file, '/') - to->file);
    int descriptor = -1;
    for (int serial = 0; descriptor < 0; serial++) {
        snprintf(partial, sizeof partial, "%.*s/.quantcheck-%d.partial", folder_length, to->file,
                 serial);
        descriptor = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
        if (descriptor < 0 && errno != EEXIST) {
            return false;
        }
    }
    descriptor = above_standard_streams(descriptor);
    if (to->exists) {
        fchmod(descriptor, to->facts.st_mode & ACCESSPERMS);
    }
    bool written = descriptor >= 0 && write_text(descriptor, text) && fsync(descriptor) == 0 &&
                   rename(partial, to->file) == 0;
    int cause = errno;
    close(descriptor);
    if (!written) {
        unlink(partial);
    }
    errno = cause;
    return written;
}

qc_status qc_report_write_junit(const qc_report *report, const char *path, qc_error *error) {
    destination to;
    TRY(find_destination(&JUNIT_REPORT, path, &to, error));
    char *text = qc_report_render(report, QC_REPORT_JUNIT);
    if (!text) {
        return OUT_OF_MEMORY(error);
    }
    bool written = false;
    if (to.stream != NO_STREAM) {
        written = write_text(to.stream, text);
    } else {
        written = *to.file ? replace_file(&to, text) : write_in_place(path, text);
    }
    qc_status status = written ? QC_OK
                               : QC_FAIL(error, QC_ERROR_IO, "cannot write %s: %s",
                                         escaped(path).text, strerror(errno));
    free(text);
    return status;
}
