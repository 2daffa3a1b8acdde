/* Building a CPU backend's table of kernels from lists of operations and one set of primitives. */
#ifndef KERNELS_HOST_TABLE_H
#define KERNELS_HOST_TABLE_H

#include "formats/format.h"
#include "kernels/host/loop.h"

/* Either `loop` is the whole operation, or `run` and its companions are those of a qc_kernel. A
 * state is one allocation from host_state_allocate, unless there is a `release`. */
typedef struct host_op {
    const char *format, *op;
    host_loop (*loop)(const qc_call *call);
    bool (*supports)(const qc_call *call);
    qc_status (*prepare)(const qc_call *call, void **state, qc_error *error);
    void (*release)(void *state);
    size_t (*workspace_bytes)(const qc_call *call);
    qc_status (*run)(const qc_call *call, qc_error *error);
    const char *(*path)(const qc_call *call); /* by default the name of the primitives */
    const struct host_op *ordinary;           /* see derived.h */
    bool owns_weights;
    bool partial; /* what it declines goes to the kernel that it would otherwise replace */
} host_op;

typedef struct host_table host_table;

/* An operation that the table has already is replaced. */
qc_status host_table_add(host_table *table, host_op op, qc_error *error);
/* `ops` ends at a NULL format. */
qc_status host_table_add_list(host_table *table, const host_op *ops, qc_error *error);

/* One CPU backend at one level of instructions. */
typedef struct host_backend {
    const char *name;
    const host_primitives *primitives;
    qc_status (*add_operations)(host_table *table, qc_error *error);
    host_table *_Atomic table; /* NULL until it is first opened; then kept for good */
} host_backend;

/* Any thread may call it. If memory runs out, a later call tries again. */
qc_status host_backend_open(host_backend *host, const qc_backend **backend, qc_error *error);

/* Memory from the call's device, aligned to a cache line. */
qc_status host_state_allocate(const qc_call *call, size_t bytes, void **state, qc_error *error);
void host_state_release(void *state);

#endif
