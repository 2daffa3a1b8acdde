#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/codebook_products.h"
#include "verify/operations/orbit.h"

enum {
    STRIP_COLUMNS = 64
};

/* A byte holds two codes of one row, and neighbouring bytes are of neighbouring rows. A strip of
 * all the rows is read together, so that each cache line is fetched once. */
static void read_native_codes(const uint8_t *native, int64_t rows, int64_t columns,
                              uint8_t *codes) {
    for (int64_t first = 0; first < columns; first += STRIP_COLUMNS) {
        int64_t end = min_i64(first + STRIP_COLUMNS, columns);
        for (int64_t n = 0; n < rows; n++) {
            for (int64_t k = first; k < end; k += 2) {
                uint8_t pair = native[k / 2 * rows + n];
                codes[n * columns + k] = pair % W4A4_LEVELS;
                codes[n * columns + k + 1] = pair / W4A4_LEVELS;
            }
        }
    }
}

void read_weight_codes(const qc_call *call, uint8_t *codes) {
    code_matrix packed = weight_codes(call);
    if (packed.packing == PACKED_TRANSPOSED) {
        read_native_codes(packed.data, packed.rows, packed.columns, codes);
        return;
    }
    for (int64_t i = 0; i < packed.rows * packed.columns; i++) {
        codes[i] = (uint8_t)code_get(&packed, 0, i);
    }
}

qc_status unpack_codebook_weights(const qc_call *call, qc_tensor *codes, qc_error *error) {
    if (weight_codes(call).data) {
        *codes = matrix_view(NULL, QC_U8, call->n, call->k);
        TRY(qc_tensor_allocate(codes, error));
        read_weight_codes(call, codes->data);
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
