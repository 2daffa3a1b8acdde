#include "checkpoint/pool.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each allocation is a block of its own, so that AddressSanitizer sees its edges. */
union pool_block {
    union pool_block *next;
    int64_t integer_alignment;
    double real_alignment;
};

void *pool_allocate(pool *owner, size_t count, size_t size) {
    size_t bytes = 0;
    bool fits = !__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2;
    union pool_block *block = fits ? calloc(1, sizeof *block + bytes) : NULL;
    if (!block) {
        owner->exhausted = true;
        return NULL;
    }
    block->next = owner->blocks;
    owner->blocks = block;
    return block + 1;
}

const char *pool_text(pool *owner, const char *text, size_t size) {
    char *copy = pool_allocate(owner, size + 1, 1);
    return copy ? memcpy(copy, text, size) : "";
}

const char *pool_print(pool *owner, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = size ? pool_allocate(owner, size, 1) : NULL;
    if (!text) {
        owner->exhausted = true;
        return "";
    }
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void pool_free(pool *owner) {
    while (owner->blocks) {
        union pool_block *next = owner->blocks->next;
        free(owner->blocks);
        owner->blocks = next;
    }
}

void *pool_grow(pool *owner, void *items, size_t count, size_t *capacity, size_t size) {
    if (count < *capacity) {
        return items;
    }
    size_t larger = count ? 2 * count : 4;
    void *moved = pool_allocate(owner, larger, size);
    if (!moved) {
        return items;
    }
    *capacity = larger;
    return count ? memcpy(moved, items, count * size) : moved;
}

void sort_items(void *items, size_t count, size_t size,
                int (*compare)(const void *, const void *)) {
    if (count > 1) {
        qsort(items, count, size, compare);
    }
}

int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

void sort_distinct(name_list *names) {
    LIST_SORT(*names, compare_names);
    size_t kept = 0;
    for (size_t i = 0; i < names->count; i++) {
        if (kept == 0 || strcmp(names->items[kept - 1], names->items[i]) != 0) {
            names->items[kept++] = names->items[i];
        }
    }
    names->count = kept;
}

void *find_named(const void *items, size_t count, size_t size, const char *name) {
    return count ? bsearch(&name, items, count, size, compare_names) : NULL;
}
