/* Makes a folder appear whole or not at all. It is built in .NAME.partial/new beside it, from files
 * named *.partial, and takes the old folder's place in one step. A file is removed, from the old
 * folder or from what a killed run left, only if the record beside it shows that we wrote it. */
#ifndef CHECKPOINT_STAGING_DIR_H
#define CHECKPOINT_STAGING_DIR_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/output_record.h"
#include "checkpoint/writer.h"

typedef struct staging_dir {
    pool *memory;
    const qc_destination *destination;
    const char *target; /* the destination, with links resolved */
    const char *path;   /* .NAME.partial */
    const char *built;  /* .NAME.partial/new */
    int lock;           /* on `path`; -1 while that is not ours */
    name_list files;    /* in the order of their creation */

    sink journal; /* the record in `built`, which names each file before it exists */
    int64_t journal_bytes;
    inventory written;  /* the files that have their final names */
    inventory replaced; /* the old folder's */
    bool owns_built, exchanged;
} staging_dir;

/* `input`, which may be NULL, is never replaced. staging_dir_end must follow, whatever the result.
 */
qc_status staging_dir_begin(staging_dir *self, pool *memory, const qc_destination *destination,
                            const qc_checkpoint *input, qc_error *error);
/* `name` may be FOLDER/FILE. It has no line break, and does not end in .partial. */
qc_status staging_dir_create(staging_dir *self, const char *name, sink *file, qc_error *error);
/* Where a file that was created can be read until it is sealed. */
const char *staging_dir_path(staging_dir *self, const char *name);
/* Records the files, and gives them their names. */
qc_status staging_dir_seal(staging_dir *self, qc_error *error);
/* Puts the sealed folder in place, unless something was saved in the old one meanwhile. */
qc_status staging_dir_commit(staging_dir *self, qc_error *error);
/* Returns whether something had to be left in `path`. */
bool staging_dir_end(staging_dir *self);

#endif
