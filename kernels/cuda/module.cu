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
    add_sym4_codecs(table);
    add_gptq_quantizer(table);
    add_gptq_writers(table);
    add_gptq_readers(table);
    add_dashq_codecs(table);
    add_orbit_rotations(table);
    add_orbit_quantizers(table);
    add_orbit_layouts(table);
    add_orbit_int8_products(table);
    add_orbit_float_products(table);
    add_adaln_codecs(table);
    add_grouped_kernels(table);
    return table;
}

const qc_backend *qc_plugin(void) {
    static const KernelTable table = all_kernels();
    static const qc_backend backend = {QC_ABI_VERSION, "cuda", "cuda", table.rows, table.count};
    return &backend;
}
