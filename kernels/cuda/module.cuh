// The parts of the module's kernel table. Where two rows take a call, the earlier one runs.
#ifndef KERNELS_CUDA_MODULE_CUH
#define KERNELS_CUDA_MODULE_CUH

#include <quantcheck/kernel.h>
#include <vector>

struct KernelTable {
    std::vector<qc_kernel> rows;

    bool has(const char *format, const char *op) const;

    // Adds a row with `contract.complete` set. The caller may fill it further until the next one
    // is added.
    qc_kernel &add(const char *format, const char *op, decltype(qc_kernel::run) run,
                   decltype(qc_kernel::path) path);
};

// A `path` function for a kernel with one path.
#define ONLY_PATH(name) [](const qc_call *) { return name; }

void add_sym4_codecs(KernelTable &table);
void add_gptq_quantizer(KernelTable &table);
void add_gptq_writers(KernelTable &table);
void add_gptq_readers(KernelTable &table);
void add_dashq_codecs(KernelTable &table);
void add_orbit_rotations(KernelTable &table);
void add_orbit_quantizers(KernelTable &table);
void add_orbit_layouts(KernelTable &table);
void add_orbit_int8_products(KernelTable &table);
void add_orbit_float_products(KernelTable &table);
void add_adaln_codecs(KernelTable &table);
void add_activation_quantizer(KernelTable &table);
void add_groupwise_products(KernelTable &table);
void add_quantized_products(KernelTable &table);
void add_expert_products(KernelTable &table);
void add_exllama_product(KernelTable &table);
void add_dense_product(KernelTable &table);
// For each groupwise format that has no `dequantize` in the table yet.
void add_groupwise_dequantizers(KernelTable &table);

#endif
