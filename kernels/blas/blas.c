#include "kernels/blas/blas.h"

#include "kernels/blas/products.h"

#include <pthread.h>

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
