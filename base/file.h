#ifndef BASE_FILE_H
#define BASE_FILE_H

#include <quantcheck/base.h>

#include <sys/stat.h>

/* Opens a regular file for reading, following links. It refuses a pipe or a device without
 * waiting on it. Messages name the path. */
qc_status file_open(const char *path, int *descriptor, int64_t *size, qc_error *error);

/* Reads exactly `bytes` at `offset`. `path` is for the message. */
qc_status file_read_at(int descriptor, const char *path, int64_t offset, void *buffer, size_t bytes,
                       qc_error *error);

/* Reads a whole file into memory for free(), with a NUL after it. A file of more than `limit`
 * bytes is QC_ERROR_UNSUPPORTED. */
qc_status file_read(const char *path, size_t limit, char **bytes, size_t *size, qc_error *error);

/* Enough of a file's status to tell that it was later written to or replaced. */
typedef struct file_stamp {
    dev_t device;
    ino_t inode;
    nlink_t links;
    int64_t size;
    struct timespec modified, status_changed;
} file_stamp;

file_stamp file_stamp_of(const struct stat *facts);
bool file_changed(const file_stamp *before, const file_stamp *now);

/* "FOLDER/NAME", for free(); NULL if memory ran out. */
char *path_join(const char *folder, const char *name);

bool has_prefix(const char *text, const char *prefix);
bool has_suffix(const char *text, const char *suffix);

#endif
