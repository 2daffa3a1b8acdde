#include "kernels/cuda/module.cuh"

#include <algorithm>

bool KernelTable::has(const char *format, const char *op) const {
    return std::any_of(rows.begin(), rows.end(), [&](const qc_kernel &row) {
        return strcmp(row.format, format) == 0 && strcmp(row.op, op) == 0;
    });
}

qc_kernel &KernelTable::add(const char *format, const char *op, decltype(qc_kernel::run) run,
                            decltype(qc_kernel::path) path) {
    qc_kernel &row = rows.emplace_back();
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
    add_activation_quantizer(table);
    add_groupwise_dequantizers(table);
    add_groupwise_products(table);
    add_quantized_products(table);
    add_expert_products(table);
    add_exllama_product(table);
    add_dense_product(table);
    return table;
}

const qc_backend *qc_plugin(void) {
    try {
        // It is never destroyed, because a layer may still be freed while the process exits.
        static const KernelTable *const table = new KernelTable(all_kernels());
        static const qc_backend backend = {QC_ABI_VERSION, "cuda", "cuda", table->rows.data(),
                                           table->rows.size()};
        return &backend;
    } catch (const std::bad_alloc &) {
        return nullptr;
    }
}
