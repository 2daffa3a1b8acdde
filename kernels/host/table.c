#include "kernels/host/table.h"

#include "base/status.h"

#include <quantcheck/device.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef struct host_table_row {
    host_op op;
    host_context context;
} host_table_row;

struct host_table {
    host_table_row *rows;
    size_t count;
    qc_kernel *kernels; /* one for each row, made when the rows are complete */
    qc_backend backend;
};

static host_loop loop_of(const qc_call *call) {
    return ((const host_context *)call->context)->loop(call);
}

static size_t loop_workspace_bytes(const qc_call *call) {
    return host_loop_bytes(loop_of(call));
}

static qc_status loop_run(const qc_call *call, qc_error *error) {
    return host_loop_run(loop_of(call), call, NULL, call->workspace, error);
}

static const char *primitives_name(const qc_call *call) {
    return host_primitives_of(call)->name;
}

static qc_kernel kernel_of(host_table_row *row) {
    const host_op *op = &row->op;
    void (*release)(void *) = op->release ? op->release : host_state_release;
    return (qc_kernel){
        .format = op->format,
        .op = op->op,
        .contract = {.alignment = 1,
                     .strided = true,
                     .owns_weights = op->owns_weights,
                     .complete = true},
        .supports = op->supports,
        .prepare = op->prepare,
        .workspace_bytes = op->loop ? loop_workspace_bytes : op->workspace_bytes,
        .run = op->loop ? loop_run : op->run,
        .release = op->prepare ? release : NULL,
        .path = op->path ? op->path : primitives_name,
        .context = &row->context,
    };
}

static qc_status append(host_table *table, host_op op, qc_error *error) {
    host_table_row *rows = realloc(table->rows, (table->count + 1) * sizeof *rows);
    if (!rows) {
        return OUT_OF_MEMORY(error);
    }
    table->rows = rows;
    rows[table->count++] = (host_table_row){op};
    return QC_OK;
}

qc_status host_table_add(host_table *table, host_op op, qc_error *error) {
    for (size_t i = 0; i < table->count; i++) {
        host_op replaced = table->rows[i].op;
        if (strcmp(replaced.format, op.format) == 0 && strcmp(replaced.op, op.op) == 0) {
            table->rows[i].op = op;
            /* A call goes to the first kernel that takes it, so the fallback moves to the end. */
            return op.partial ? append(table, replaced, error) : QC_OK;
        }
    }
    return append(table, op, error);
}

qc_status host_table_add_list(host_table *table, const host_op *ops, qc_error *error) {
    for (const host_op *op = ops; op->format; op++) {
        TRY(host_table_add(table, *op, error));
    }
    return QC_OK;
}

static qc_status fill_table(const host_backend *host, host_table *table, qc_error *error) {
    TRY(host->add_operations(table, error));
    table->kernels = calloc(table->count, sizeof *table->kernels);
    if (!table->kernels) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < table->count; i++) {
        host_table_row *row = &table->rows[i];
        row->context = (host_context){host->primitives, row->op.loop, row->op.ordinary};
        table->kernels[i] = kernel_of(row);
    }
    table->backend = (qc_backend){QC_ABI_VERSION, host->name, "cpu", table->kernels, table->count};
    return QC_OK;
}

/* Threads that race here each build a table, and the first one to finish is kept. There is no lock,
 * which a fork could leave held. */
static qc_status publish_table(host_backend *host, qc_error *error) {
    host_table *table = calloc(1, sizeof *table);
    if (!table) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = fill_table(host, table, error);
    host_table *none = NULL;
    if (status != QC_OK || !atomic_compare_exchange_strong(&host->table, &none, table)) {
        free(table->rows);
        free(table->kernels);
        free(table);
    }
    return status;
}

qc_status host_backend_open(host_backend *host, const qc_backend **backend, qc_error *error) {
    if (!atomic_load(&host->table)) {
        TRY(publish_table(host, error));
    }
    *backend = &atomic_load(&host->table)->backend;
    return QC_OK;
}

/* `release` is given only the state, so the cache line before it remembers the device. */
qc_status host_state_allocate(const qc_call *call, size_t bytes, void **state, qc_error *error) {
    void *block;
    TRY(call->device->allocate(call->device, CACHE_LINE + bytes, &block, error));
    *(const qc_device **)block = call->device;
    *state = (uint8_t *)block + CACHE_LINE;
    return QC_OK;
}

void host_state_release(void *state) {
    if (state) {
        void *block = (uint8_t *)state - CACHE_LINE;
        const qc_device *device = *(const qc_device **)block;
        device->release(device, block);
    }
}
