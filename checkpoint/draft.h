/* Makes a folder appear whole or not at all. It is built in .NAME.partial beside it, from files
 * named *.partial, and renamed at the end. What a killed run leaves there, the next one removes. */
#ifndef CHECKPOINT_DRAFT_H
#define CHECKPOINT_DRAFT_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/writer.h"

typedef struct draft {
    pool *memory;
    const char *shown;  /* the destination as the caller gave it */
    const char *target; /* ... and with links resolved */
    const char *scratch;
    int lock; /* on `scratch`; -1 while that is not ours */
    bool replaces;
    name_list files;
} draft;

/* `input`, which may be NULL, is never replaced. draft_end must follow, whatever the result. */
qc_status draft_begin(draft *self, pool *memory, const qc_destination *destination,
                      const qc_checkpoint *input, qc_error *error);
/* `name` may be FOLDER/FILE. */
qc_status draft_create(draft *self, const char *name, sink *file, qc_error *error);
/* Where a file that was created can be read until the commit. */
const char *draft_path(draft *self, const char *name);
qc_status draft_commit(draft *self, qc_error *error);
void draft_end(draft *self);

#endif
