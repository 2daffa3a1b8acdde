/* Allocations that are freed together. A failed one sets `exhausted`, so that a long job can check
 * once, at its end; until then lists just stay short and text stays empty. */
#ifndef CHECKPOINT_POOL_H
#define CHECKPOINT_POOL_H

#include <stdbool.h>
#include <stddef.h>

typedef struct pool {
    union pool_block *blocks;
    bool exhausted;
} pool;

/* Zeroed memory, or NULL. */
void *pool_allocate(pool *owner, size_t count, size_t size);
/* A terminated copy of `size` bytes. Never NULL. */
const char *pool_text(pool *owner, const char *text, size_t size);
/* Never NULL. */
__attribute__((format(printf, 2, 3))) const char *pool_print(pool *owner, const char *format, ...);
void pool_free(pool *owner);

/* Returns `items`, moved if that made room for one more. */
void *pool_grow(pool *owner, void *items, size_t count, size_t *capacity, size_t size);

#define LIST(type)                                                                                 \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

#define LIST_ADD(owner, list, item)                                                                \
    ((list).items =                                                                                \
         pool_grow(owner, (list).items, (list).count, &(list).capacity, sizeof *(list).items),     \
     (list).count < (list).capacity ? (void)((list).items[(list).count++] = (item)) : (void)0)

/* Makes room in an empty list, which saves the smaller copies that growing leaves in the pool. */
#define LIST_RESERVE(owner, list, room)                                                            \
    ((list).items = pool_allocate(owner, room, sizeof *(list).items),                              \
     (list).capacity = (list).items ? (room) : 0)

/* An empty list may have no array, and C does not allow adding even 0 to NULL. */
#define LIST_END(list) ((list).count ? (list).items + (list).count : (list).items)

#define LIST_SORT(list, compare)                                                                   \
    sort_items((list).items, (list).count, sizeof *(list).items, compare)

/* For items whose first member is their name, sorted by `compare_names`. NULL if absent. */
#define LIST_FIND(list, name) find_named((list).items, (list).count, sizeof *(list).items, name)

typedef LIST(const char *) name_list;

void sort_items(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));
void sort_distinct(name_list *names);
int compare_names(const void *left, const void *right);
void *find_named(const void *items, size_t count, size_t size, const char *name);

#endif
