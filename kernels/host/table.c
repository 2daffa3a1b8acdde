#include "kernels/host/table.h"

#include "base/status.h"

#include <assert.h>
#include <quantcheck/device.h>

static host_loop loop_of(const qc_call *call) {
    return ((const host_context *)call->context)->op->loop(call);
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

static void fill_slot(host_table *table, size_t slot, const host_op *op) {
    assert(slot < HOST_TABLE_SIZE);
    table->backend.kernel_count += slot == table->backend.kernel_count;
    table->contexts[slot] = (host_context){table->primitives, op};
    table->kernels[slot] = (qc_kernel){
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
        .release = op->prepare ? host_state_release : NULL,
        .path = op->path ? op->path : primitives_name,
        .context = &table->contexts[slot],
    };
}

/* The operation's own slot, or else the first free one. */
static size_t slot_for(const host_table *table, const host_op *op) {
    size_t slot = 0;
    while (slot < table->backend.kernel_count &&
           (strcmp(table->kernels[slot].format, op->format) != 0 ||
            strcmp(table->kernels[slot].op, op->op) != 0)) {
        slot++;
    }
    return slot;
}

void host_table_add(host_table *table, const host_op *ops) {
    for (const host_op *op = ops; op->format; op++) {
        size_t slot = slot_for(table, op);
        if (op->partial) {
            fill_slot(table, table->backend.kernel_count, table->contexts[slot].op);
        }
        fill_slot(table, slot, op);
    }
}

void host_table_init(host_table *table, const char *name, const host_primitives *primitives) {
    table->backend = (qc_backend){QC_ABI_VERSION, name, "cpu", table->kernels, 0};
    table->primitives = primitives;
    host_table_add(table, sym4_host_ops);
    host_table_add(table, gptq_host_ops);
    host_table_add(table, gptq_layout_host_ops);
    host_table_add(table, dashq_host_ops);
    host_table_add(table, orbit_host_ops);
    host_table_add(table, orbit_layout_host_ops);
    host_table_add(table, adaln_host_ops);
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
