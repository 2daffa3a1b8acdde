#include "kernels/cuda/module.cuh"

#include <assert.h>

qc_kernel &KernelTable::add(const char *format, const char *op, decltype(qc_kernel::run) run,
                            decltype(qc_kernel::path) path) {
    assert(count < CAPACITY);
    qc_kernel &row = rows[count++];
    row.format = format;
    row.op = op;
    row.contract.complete = true;
    row.run = run;
    row.path = path;
    return row;
}

static KernelTable all_kernels() {
    KernelTable table = {};
    if (add_grouped_kernels) {
        add_grouped_kernels(table);
    }
    return table;
}

const qc_backend *qc_plugin(void) {
    static const KernelTable table = all_kernels();
    static const qc_backend backend = {QC_ABI_VERSION, "cuda", "cuda", table.rows, table.count};
    return &backend;
}
