#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/codebook_products.h"
#include "verify/operations/orbit.h"

enum {
    STRIP_COLUMNS = 64
};

qc_status unpack_codebook_weights(const qc_call *call, qc_tensor *codes, qc_error *error) {
    code_matrix packed = weight_codes(call);
    if (!packed.data) {
        return QC_OK;
    }
    *codes = matrix_view(NULL, QC_U8, call->n, call->k);
    TRY(qc_tensor_allocate(codes, error));
    uint8_t *plain = codes->data;
    /* A transposed layout has neighbouring rows in one cache line, so they are read together. */
    for (int64_t first = 0; first < packed.columns; first += STRIP_COLUMNS) {
        int64_t end = min_i64(first + STRIP_COLUMNS, packed.columns);
        for (int64_t n = 0; n < packed.rows; n++) {
            for (int64_t k = first; k < end; k++) {
                plain[n * packed.columns + k] = (uint8_t)code_get(&packed, n, k);
            }
        }
    }
    return QC_OK;
}

bool multiplies_two_codebooks(const qc_call *call) {
    return tensor_present(qc_input(call, "a_centroids")) &&
           tensor_present(qc_input(call, "w_centroids"));
}

codebook_term codebook_term_at(const qc_call *call, int64_t m, int64_t n, int64_t k) {
    code_matrix x = activation_codes(call);
    code_matrix w = weight_codes(call);
    const float *x_levels = qc_input(call, "a_centroids")->data;
    const float *w_levels = qc_input(call, "w_centroids")->data;
    double norm = tensor_float(qc_input(call, "token_norms"), m);
    double scale = tensor_float(qc_input(call, "row_scale"), n);
    return (codebook_term){norm * x_levels[code_get(&x, m, k)], w_levels[code_get(&w, n, k)],
                           scale};
}
