#include "kernels/blas/blas.h"

#include "kernels/blas/products.h"

#include <cblas.h>
#include <pthread.h>
#include <stdlib.h>

static pthread_once_t table_once = PTHREAD_ONCE_INIT;
static host_table portable_table;

void blas_table_init(host_table *table, const char *name, const host_primitives *primitives) {
    host_table_init(table, name, primitives);
    host_table_add(table, blas_grouped_ops);
    host_table_add(table, blas_exllama_ops);
    host_table_add(table, blas_orbit_ops);
    host_table_add(table, blas_dense_ops);
}

static void build_table(void) {
    blas_table_init(&portable_table, "blas", &portable_primitives);
}

qc_status blas_backend_open(const qc_backend **backend, qc_error *error) {
    (void)error;
    pthread_once(&table_once, build_table);
    *backend = &portable_table.backend;
    return QC_OK;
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
