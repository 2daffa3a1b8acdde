/* The one parallel loop of the CPU backends. */
#ifndef KERNELS_HOST_LOOP_H
#define KERNELS_HOST_LOOP_H

#include "kernels/host/primitives.h"

typedef struct host_task {
    const qc_call *call;
    const host_primitives *use;
    const void *job;      /* what host_loop_run was given */
    int64_t first, count; /* this task's items */
    float *values;        /* the thread's scratch, both aligned to a cache line */
    uint8_t *bytes;
    qc_error *error;
} host_task;

typedef struct host_loop {
    qc_status (*run)(const host_task *task);
    int64_t items;
    int64_t grain;         /* items to a task */
    int64_t values, bytes; /* the lengths of a thread's scratch arrays */
} host_loop;

/* The `context` of every CPU kernel. */
typedef struct host_context {
    const host_primitives *primitives;
    host_loop (*loop)(const qc_call *call); /* NULL unless one loop is the whole operation */
    const struct host_op *ordinary;         /* see derived.h */
} host_context;

static inline const host_primitives *host_primitives_of(const qc_call *call) {
    return ((const host_context *)call->context)->primitives;
}

enum {
    CACHE_LINE = 64
};

/* The most threads that a loop uses. A workspace is sized before the caller chooses `threads`, so
 * it has room for this many. */
int host_thread_limit(void);

/* How many of them the call asks for. */
int host_threads(const qc_call *call);

/* A grain that makes a task worth handing out, for items of `item_size` elements. Tasks then start
 * at multiples of `multiple`. */
int64_t host_grain(int64_t items, int64_t item_size, int64_t multiple);

/* A loop over the elements of `codes`, without scratch. */
host_loop host_code_loop(qc_status (*run)(const host_task *), const qc_tensor *codes,
                         int64_t multiple);

size_t host_loop_bytes(host_loop loop);

/* `scratch` has host_loop_bytes. If tasks fail, the first of them gives the status. */
qc_status host_loop_run(host_loop loop, const qc_call *call, const void *job, void *scratch,
                        qc_error *error);

/* Lays out arrays in one block. Without a `base` it only adds up their sizes. */
typedef struct host_arena {
    uint8_t *base;
    size_t used;
} host_arena;

void *host_take(host_arena *arena, int64_t count, size_t size);
/* Takes an array, and fills it if the arena has a base. */
void *host_copy(host_arena *arena, const void *from, int64_t count, size_t size);

#endif
