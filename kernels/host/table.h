/* Building a CPU backend's table of kernels from lists of operations and one set of primitives. */
#ifndef KERNELS_HOST_TABLE_H
#define KERNELS_HOST_TABLE_H

#include "kernels/host/loop.h"

/* Either `loop` is the whole operation, or `run` and its companions are those of a qc_kernel. A
 * state is one allocation from host_state_allocate. */
typedef struct host_op {
    const char *format, *op;
    host_loop (*loop)(const qc_call *call);
    bool (*supports)(const qc_call *call);
    qc_status (*prepare)(const qc_call *call, void **state, qc_error *error);
    size_t (*workspace_bytes)(const qc_call *call);
    qc_status (*run)(const qc_call *call, qc_error *error);
    const char *(*path)(const qc_call *call); /* by default the name of the primitives */
    bool owns_weights;
    bool partial; /* what it declines goes to the kernel that it would otherwise replace */
} host_op;

typedef struct host_context {
    const host_primitives *primitives;
    const host_op *op;
} host_context;

enum {
    HOST_TABLE_SIZE = 40
};

typedef struct host_table {
    qc_backend backend;
    const host_primitives *primitives;
    qc_kernel kernels[HOST_TABLE_SIZE];
    host_context contexts[HOST_TABLE_SIZE];
} host_table;

/* Starts the table with every operation that is not a product. */
void host_table_init(host_table *table, const char *name, const host_primitives *primitives);

/* `ops` ends at a NULL format. An operation that the table has already is replaced. */
void host_table_add(host_table *table, const host_op *ops);

static inline const host_primitives *host_primitives_of(const qc_call *call) {
    return ((const host_context *)call->context)->primitives;
}

/* Memory from the call's device, aligned to a cache line. */
qc_status host_state_allocate(const qc_call *call, size_t bytes, void **state, qc_error *error);
void host_state_release(void *state);

extern const host_op sym4_host_ops[], gptq_host_ops[], gptq_layout_host_ops[], dashq_host_ops[],
    orbit_host_ops[], orbit_layout_host_ops[], adaln_host_ops[];

#endif
