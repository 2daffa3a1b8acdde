/* Device memory for a kernel's tensors, each between poisoned margins or guard pages.
 *
 * A margin cannot show a stray write that leaves the same bytes, as `y[i] += v` does to a NaN on a
 * CPU. Only a guard page shows that. */
#ifndef VERIFY_REGION_H
#define VERIFY_REGION_H

#include "verify/subject.h"

enum {
    GUARD_BYTES = 1 << 16,
    /* Two calls' tensors, a staged copy of one's inputs, a workspace and a flag. */
    MAX_REGIONS = 3 * QC_MAX_INPUTS + 2 * QC_MAX_OUTPUTS + 2
};

/* Which of a host region's sides get guard pages, which cost four system calls a pair. */
typedef enum guarding {
    GUARD_NONE,
    GUARD_PLACED_SIDE, /* the one that the placement names */
    GUARD_BOTH
} guarding;

typedef struct region {
    char name[24];
    uint8_t *block; /* from the device; NULL if the region lies in the arena */
    uint8_t *start; /* the margins lie in [start, data) and [data + bytes, end) */
    uint8_t *data;
    size_t bytes;
    uint8_t *end;
    /* GUARD_BYTES before `start`, and after `end`, cannot be touched. */
    bool start_guarded, end_guarded;
} region;

typedef struct region_set {
    const qc_device *device;
    void *stream;
    guarding guards;
    placement placement;
    uint8_t margin_fill;
    /* On a GPU each allocation and each wait costs more than a small case, so small regions share
     * one block that outlives the set. Its owner releases `*arena`, which starts as NULL. */
    void **arena;
    size_t arena_used;
    uint8_t *snapshot; /* NULL, or the arena as it was, in host memory */
    region regions[MAX_REGIONS];
    int32_t count;
} region_set;

/* Adds a region, of no more than a tensor may have, and fills its margins. */
qc_status region_add(region_set *set, const char *name, size_t bytes, size_t alignment,
                     const region **added, qc_error *error);
void region_set_release(region_set *set);

/* These three need a stream that has no work left. */

/* Fetches the arena in one copy. The other two then look at that, so nothing may run after it. */
qc_status region_set_snapshot(region_set *set, qc_error *error);

/* The offset of the first byte of the data that differs from `expected`, or else -1. */
qc_status region_compare(const region_set *set, const region *r, const void *expected,
                         int64_t *offset, qc_error *error);
/* Describes the first margin that was written, if one was. */
qc_status region_check_margins(const region_set *set, bool *written, qc_error *description,
                               qc_error *error);

/* Appends "8 bytes before the start of y" or the like, if the address is near a region. */
bool region_locate(const region *regions, int32_t count, uintptr_t address, qc_error *description);

#endif
