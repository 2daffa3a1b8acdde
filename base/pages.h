#ifndef BASE_PAGES_H
#define BASE_PAGES_H

#include <stdint.h>
#include <sys/mman.h>

enum {
    HUGE_PAGE_BYTES = 1 << 21
};

/* Filling a large new buffer costs more in faults on small pages than in writing. It is only
 * advice, so a refusal changes nothing. */
static inline void advise_huge_pages(void *memory, size_t bytes) {
    size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
    if (bytes >= skipped + HUGE_PAGE_BYTES) {
        madvise((char *)memory + skipped, (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
                MADV_HUGEPAGE);
    }
}

#endif
