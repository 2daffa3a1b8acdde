#include "kernels/blas/products.h"

#include "base/status.h"
#include "kernels/blas/exllama.h"
#include "kernels/host/codecs.h"

extern const host_op blas_orbit_ops[], blas_dense_ops[];

qc_status blas_add_operations(host_table *table, qc_error *error) {
    TRY(host_add_codecs(table, error));
    TRY(blas_add_groupwise_products(table, error));
    TRY(host_table_add_list(table, blas_exllama_ops, error));
    TRY(host_table_add_list(table, blas_orbit_ops, error));
    return host_table_add_list(table, blas_dense_ops, error);
}
