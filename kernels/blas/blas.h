/* The portable CPU backend: products decode panels of the weight and hand them to OpenBLAS. */
#ifndef KERNELS_BLAS_BLAS_H
#define KERNELS_BLAS_BLAS_H

#include <quantcheck/kernel.h>

qc_status blas_backend_open(const qc_backend **backend, qc_error *error);

/* The kernels that OpenBLAS chose when it was loaded: "Zen", "SkylakeX". */
const char *blas_core_name(void);

/* On an x86 processor newer than itself, OpenBLAS falls back to its SSE3 kernels, which are several
 * times slower. If that has happened, and OPENBLAS_CORETYPE is not set, this is the value to set it
 * to before the process starts. Otherwise NULL. */
const char *blas_better_core(void);

#endif
