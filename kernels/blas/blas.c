#include "kernels/blas/blas.h"

#include "kernels/blas/products.h"
#include "kernels/host/portable.h"

#include <cblas.h>
#include <stdlib.h>

qc_status blas_backend_open(const qc_backend **backend, qc_error *error) {
    static host_backend blas = {"blas", &portable_primitives, blas_add_operations};
    return host_backend_open(&blas, backend, error);
}

const char *blas_core_name(void) {
    return openblas_get_corename();
}

const char *blas_better_core(void) {
#ifdef __x86_64__
    if (!getenv("OPENBLAS_CORETYPE") && strcmp(blas_core_name(), "Prescott") == 0 &&
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
        return has_avx512 ? "SkylakeX" : "Haswell";
    }
#endif
    return NULL;
}
