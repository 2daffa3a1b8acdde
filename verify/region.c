#include "verify/region.h"

#include "base/sizes.h"
#include "base/status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MARGIN_BYTES = 4096,
    DEVICE_ALIGNMENT = 256,
    ARENA_BYTES = 1 << 23,
    ARENA_REGION_BYTES = 1 << 20,
    COMPARED_BYTES = 1 << 24
};

static uint8_t *align_down(uint8_t *address, size_t alignment) {
    return address - (uintptr_t)address % alignment;
}

static uint8_t *align_up(uint8_t *address, size_t alignment) {
    return align_down(address + alignment - 1, alignment);
}

static void set_guards(const region *r, int protection) {
    /* Should the system refuse, the margins still stand. */
    if (r->start_guarded) {
        mprotect(r->start - GUARD_BYTES, GUARD_BYTES, protection);
    }
    if (r->end_guarded) {
        mprotect(r->end, GUARD_BYTES, protection);
    }
}

static bool is_guarded(const region_set *set, placement side) {
    return set->device->is_host && set->guards != GUARD_NONE &&
           (set->guards == GUARD_BOTH || set->placement == side);
}

static uint8_t *place_data(const region *r, placement where, size_t alignment) {
    if (where == PLACEMENT_MARGINS) {
        return align_up(r->start + MARGIN_BYTES, 2 * alignment) + alignment;
    }
    if (!r->start_guarded && !r->end_guarded) {
        return r->start + MARGIN_BYTES;
    }
    return where == PLACEMENT_GUARD_END ? align_down(r->end - r->bytes, alignment) : r->start;
}

/* Sets `*memory`, and the region's `block` if that is its own. */
static qc_status allocate(region_set *set, size_t bytes, region *r, uint8_t **memory,
                          qc_error *error) {
    const qc_device *device = set->device;
    if (device->is_host || bytes > ARENA_REGION_BYTES || set->arena_used + bytes > ARENA_BYTES) {
        void *block = NULL;
        TRY(device->allocate(device, bytes, &block, error));
        *memory = r->block = block;
        return QC_OK;
    }
    if (!*set->arena) {
        TRY(device->allocate(device, ARENA_BYTES, set->arena, error));
    }
    *memory = (uint8_t *)*set->arena + set->arena_used;
    set->arena_used += bytes;
    return QC_OK;
}

qc_status region_add(region_set *set, const char *name, size_t bytes, size_t alignment,
                     const region **added, qc_error *error) {
    const qc_device *device = set->device;
    region *r = &set->regions[set->count];
    *r = (region){.bytes = bytes,
                  .start_guarded = is_guarded(set, PLACEMENT_GUARD_START),
                  .end_guarded = is_guarded(set, PLACEMENT_GUARD_END)};
    bool guarded = r->start_guarded || r->end_guarded;
    snprintf(r->name, sizeof r->name, "%s", name);
    size_t unit = guarded ? (size_t)sysconf(_SC_PAGESIZE) : DEVICE_ALIGNMENT;
    size_t guard = guarded ? GUARD_BYTES : 0;
    size_t inner =
        (size_t)round_up((int64_t)(bytes + 2 * (MARGIN_BYTES + alignment)), (int64_t)unit);
    uint8_t *memory = NULL;
    TRY(allocate(set, inner + 2 * guard + unit, r, &memory, error));
    set->count++;
    r->start = align_up(memory + guard, unit);
    r->end = r->start + inner;
    r->data = place_data(r, set->placement, alignment);
    set_guards(r, PROT_NONE);
    *added = r;
    uint8_t *after = r->data + bytes;
    TRY(device->fill(device, r->start, set->margin_fill, (size_t)(r->data - r->start), set->stream,
                     error));
    return device->fill(device, after, set->margin_fill, (size_t)(r->end - after), set->stream,
                        error);
}

void region_set_release(region_set *set) {
    while (set->count > 0) {
        const region *r = &set->regions[--set->count];
        set_guards(r, PROT_READ | PROT_WRITE);
        if (r->block) {
            set->device->release(set->device, r->block);
        }
    }
    free(set->snapshot);
    set->snapshot = NULL;
    set->arena_used = 0;
}

qc_status region_set_snapshot(region_set *set, qc_error *error) {
    if (set->arena_used == 0) {
        return QC_OK;
    }
    set->snapshot = malloc(set->arena_used);
    return set->snapshot ? set->device->copy(set->device, set->snapshot, *set->arena,
                                             set->arena_used, set->stream, error)
                         : OUT_OF_MEMORY(error);
}

/* Against `expected` or, if that is NULL, against a run of `fill`. */
static int64_t first_difference(const uint8_t *seen, size_t bytes, const uint8_t *expected,
                                uint8_t fill) {
    if (bytes == 0 || (expected ? memcmp(seen, expected, bytes) == 0
                                : seen[0] == fill && memcmp(seen, seen + 1, bytes - 1) == 0)) {
        return -1;
    }
    size_t i = 0;
    while (i + 1 < bytes && seen[i] == (expected ? expected[i] : fill)) {
        i++;
    }
    return (int64_t)i;
}

static qc_status compare(const region_set *set, const uint8_t *memory, size_t bytes,
                         const uint8_t *expected, int64_t *offset, qc_error *error) {
    *offset = -1;
    if (set->device->is_host || bytes == 0) {
        *offset = first_difference(memory, bytes, expected, set->margin_fill);
        return QC_OK;
    }
    size_t place = (uintptr_t)memory - (uintptr_t)*set->arena;
    if (set->snapshot && place < set->arena_used) {
        *offset = first_difference(set->snapshot + place, bytes, expected, set->margin_fill);
        return QC_OK;
    }
    size_t step = bytes < COMPARED_BYTES ? bytes : COMPARED_BYTES;
    uint8_t *seen = malloc(step);
    qc_status status = seen ? QC_OK : OUT_OF_MEMORY(error);
    for (size_t done = 0; status == QC_OK && done < bytes && *offset < 0; done += step) {
        size_t count = bytes - done < step ? bytes - done : step;
        status = set->device->copy(set->device, seen, memory + done, count, set->stream, error);
        if (status == QC_OK) {
            int64_t found =
                first_difference(seen, count, expected ? expected + done : NULL, set->margin_fill);
            *offset = found < 0 ? -1 : (int64_t)done + found;
        }
    }
    free(seen);
    return status;
}

qc_status region_compare(const region_set *set, const region *r, const void *expected,
                         int64_t *offset, qc_error *error) {
    return compare(set, r->data, r->bytes, expected, offset, error);
}

qc_status region_check_margins(const region_set *set, bool *written, qc_error *description,
                               qc_error *error) {
    *written = false;
    for (int32_t i = 0; i < 2 * set->count && !*written; i++) {
        const region *r = &set->regions[i / 2];
        const uint8_t *from = i % 2 ? r->start : r->data + r->bytes;
        const uint8_t *to = i % 2 ? r->data : r->end;
        int64_t offset = -1;
        TRY(compare(set, from, (size_t)(to - from), NULL, &offset, error));
        if (offset >= 0) {
            *written = true;
            qc_describe(description, "it wrote ");
            region_locate(r, 1, (uintptr_t)(from + offset), description);
        }
    }
    return QC_OK;
}

bool region_locate(const region *regions, int32_t count, uintptr_t address, qc_error *description) {
    for (const region *r = regions; r < regions + count; r++) {
        uintptr_t data = (uintptr_t)r->data;
        if (address + GUARD_BYTES < (uintptr_t)r->start ||
            address >= (uintptr_t)r->end + GUARD_BYTES) {
            continue;
        }
        if (address < data) {
            error_append(description, "%" PRIuPTR " bytes before the start of %s", data - address,
                         r->name);
        } else {
            error_append(description, "past the end of %s, at byte %" PRIuPTR " of its %zu",
                         r->name, address - data, r->bytes);
        }
        return true;
    }
    return false;
}
