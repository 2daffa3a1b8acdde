// The parts of the module's kernel table. Where two rows take a call, the earlier one runs.
#ifndef KERNELS_CUDA_MODULE_CUH
#define KERNELS_CUDA_MODULE_CUH

#include <quantcheck/kernel.h>

struct KernelTable {
    static constexpr size_t CAPACITY = 64;
    qc_kernel rows[CAPACITY];
    size_t count;

    // Adds a row with `contract.complete` set, and returns it for the caller to fill further.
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
void add_grouped_kernels(KernelTable &table);

#endif
