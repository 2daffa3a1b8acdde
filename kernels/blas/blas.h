/* The portable CPU backend: products decode panels of the weight and hand them to OpenBLAS. */
#ifndef KERNELS_BLAS_BLAS_H
#define KERNELS_BLAS_BLAS_H

#include <quantcheck/kernel.h>

qc_status blas_backend_open(const qc_backend **backend, qc_error *error);

#endif
