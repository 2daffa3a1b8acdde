#ifndef BASE_FILE_H
#define BASE_FILE_H

#include <quantcheck/base.h>

/* Opens a regular file for reading, following links. It refuses a pipe or a device without
 * waiting on it. Messages name the path. */
qc_status file_open(const char *path, int *descriptor, int64_t *size, qc_error *error);

/* Reads exactly `bytes` at `offset`. `path` is for the message. */
qc_status file_read_at(int descriptor, const char *path, int64_t offset, void *buffer, size_t bytes,
                       qc_error *error);

/* Reads a whole file into memory for free(), with a NUL after it. A file of more than `limit`
 * bytes is QC_ERROR_UNSUPPORTED. */
qc_status file_read(const char *path, size_t limit, char **bytes, size_t *size, qc_error *error);

/* "FOLDER/NAME", for free(); NULL if memory ran out. */
char *path_join(const char *folder, const char *name);

bool has_suffix(const char *text, const char *suffix);

#endif
