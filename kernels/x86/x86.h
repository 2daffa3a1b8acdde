/* The x86-64 backend: fused kernels that read packed codes, at the best level that the processor
 * has. The environment variable QUANTCHECK_X86_LEVEL caps the level. */
#ifndef KERNELS_X86_X86_H
#define KERNELS_X86_X86_H

#include <quantcheck/kernel.h>

/* QC_ERROR_UNAVAILABLE if the processor lacks AVX2; QC_ERROR_VALUE for an unknown cap. */
qc_status x86_backend_open(const qc_backend **backend, qc_error *error);

/* Exactly that level: "avx2", "avx512" or "avx512vnni". It ignores the cap. */
qc_status x86_level_open(const char *name, const qc_backend **backend, qc_error *error);

#endif
