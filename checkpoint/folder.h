/* The files of a checkpoint, on disk or in memory. Nothing else in the reader touches the disk. */
#ifndef CHECKPOINT_FOLDER_H
#define CHECKPOINT_FOLDER_H

#include "base/file.h"
#include "checkpoint/safetensors.h"

typedef struct source {
    const char *name;
    const char *path; /* NULL in memory */
    const char *bytes;
    int descriptor; /* -1 if the file is opened for each read */
    int64_t size;
    file_stamp stamp;             /* when it was opened */
    bool is_stamped;              /* false in memory, and if it could not be opened */
    const struct source *earlier; /* opened from the same folder */
} source;

typedef struct folder {
    problem_log *log;
    const char *path; /* NULL in memory */
    const qc_memory_file *memory;
    size_t memory_count;
    const source *last_opened;
    size_t opened_count;
    source *held; /* by folder_hold_open */
} folder;

/* A dangling link counts, so that opening it can say what is wrong. */
bool folder_has(const folder *self, const char *name);
/* Sorted, and without what is hidden. */
name_list folder_list(const folder *self, pool *memory);
/* The entries of a folder on disk: sorted, and with the hidden ones. */
qc_status list_entries(pool *memory, const char *path, name_list *names, qc_error *error);
/* Logs why it cannot, and returns NULL. The source lasts until folder_close. */
const source *folder_open(folder *self, const char *name);
/* Saves reopening a file for each of a run of reads. Only while no other thread reads. */
void folder_hold_open(folder *self, const source *file);
void folder_close(folder *self);
/* The source under which `name` was last opened, or NULL. */
const source *folder_opened(const folder *self, const char *name);
/* Fails unless every file that was opened is still at its path, as it was then. */
qc_status folder_check_unchanged(const folder *self, qc_error *error);

/* A whole text file, terminated, for free(); or NULL after logging why. */
char *folder_read_text(folder *self, const char *name, size_t *size);
bool folder_read_header(folder *self, const char *name, safetensors_header *header);

/* Whether a path that a file gave stays inside the folder. If not, it logs that. */
bool folder_admits(folder *self, const char *given_by, const char *name);

/* A file outside any folder. On success the caller closes its descriptor. */
qc_status source_open(source *file, const char *path, qc_error *error);
/* Fails unless the file is still at its path, as it was when it was opened. */
qc_status source_check_unchanged(const source *file, qc_error *error);
/* The range must lie within the source. It fails if the file has changed since it was opened. */
qc_status source_read(const source *from, int64_t offset, void *buffer, size_t bytes,
                      qc_error *error);

#endif
