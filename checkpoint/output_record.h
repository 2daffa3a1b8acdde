/* The record of the files that were written into a folder, kept in that folder. Only a file that
 * matches it may be replaced or removed. After a first line that names the version, it has a line
 * "FINGERPRINT SIZE NAME" for each file, or "- NAME" for one that is still being written. */
#ifndef CHECKPOINT_OUTPUT_RECORD_H
#define CHECKPOINT_OUTPUT_RECORD_H

#include "checkpoint/folder.h"

#define RECORD_NAME ".quantcheck-files"
#define RECORD_FIRST_LINE "quantcheck-files/1\n"

/* The line for a finished file, which is at `path` now and will be called `name`. */
qc_status record_line(pool *memory, const char *path, const char *name, const qc_progress *progress,
                      const char **line, qc_error *error);
const char *record_unfinished_line(pool *memory, const char *name);

typedef struct owned_file {
    const char *name;
    file_stamp stamp;
} owned_file;

/* What a folder holds, by paths relative to it. Links are not followed. */
typedef struct inventory {
    LIST(owned_file) files; /* those that we wrote, and that have not changed since; sorted */
    name_list folders;      /* those that we made, each with a final slash; sorted */
    name_list others;       /* everything else; of an unknown folder, only the first file */
    bool has_record;
} inventory;

/* Holds a folder to its record, which reads every recorded file. An absent folder is empty. */
qc_status inventory_take(pool *memory, const char *root, const qc_progress *progress,
                         inventory *found, qc_error *error);
/* Lists what is new or changed since an earlier inventory, without reading any file. The folder
 * may have been renamed to `root` meanwhile. */
qc_status inventory_changes(pool *memory, const char *root, const inventory *earlier,
                            name_list *changes, qc_error *error);
/* Removes the files that are still unchanged, and the folders that this empties, `root` included.
 * It allocates nothing, so that it works once memory has run out. */
void inventory_remove(const char *root, const inventory *owned);

#endif
