/* The operands of the products that have codebooks in place of a groupwise layout. */
#ifndef VERIFY_OPERATIONS_CODEBOOK_PRODUCTS_H
#define VERIFY_OPERATIONS_CODEBOOK_PRODUCTS_H

#include <quantcheck/ops.h>

/* In each of these, `call` is a planned product in host memory. */

/* Allocates the weights' codes, u8 [N, K]. It leaves `codes` alone if the call has none. */
qc_status unpack_codebook_weights(const qc_call *call, qc_tensor *codes, qc_error *error);

/* Whether both x and W are codes into f32 codebooks. */
bool multiplies_two_codebooks(const qc_call *call);

typedef struct codebook_term {
    double x;            /* with its row's norm */
    double level, scale; /* of the weight */
} codebook_term;

/* Term k of y[m, n] in such a product. */
codebook_term codebook_term_at(const qc_call *call, int64_t m, int64_t n, int64_t k);

#endif
