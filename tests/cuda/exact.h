/* Products in which nothing rounds but the output, so that the GPU must give the reference's bits.
 */
#ifndef TESTS_CUDA_EXACT_H
#define TESTS_CUDA_EXACT_H

#include "formats/planes.h"
#include "tests/cuda/gpu.h"
#include "tests/cuda/layers.h"

extern qc_error error;
extern rng generator;
extern const qc_backend *cuda;

/* Each test starts with it. It skips the test where there is no GPU. */
void open_cuda(void);

typedef struct layer_case {
    qc_dtype dtype;
    int64_t m, n, k, group_size;
    const char *paths; /* that may take it, at one width or another and on one GPU or another */
} layer_case;

layer_dims dims_of(const layer_case *c, int32_t bits);

/* Four bits if the format has them. */
int32_t usual_width(const weight_format *format);
/* Whether W is (code - zero) * scale, in groups of any size. */
bool is_plainly_affine(const weight_format *format);

/* Allocates the tensor, filled with zeros. The call owns it. */
qc_tensor add_input(qc_call *call, const char *name, qc_tensor tensor);
/* Likewise, with whole numbers from 1 to 3 of either sign. */
qc_tensor add_whole_input(qc_call *call, const char *name, qc_tensor tensor);

/* Scales of 1 or 2, and levels, zero points and minima that are small whole numbers. */
packed_layer exact_layer(const weight_format *format, layer_dims dims);
/* Such a layer, and x of whole numbers. */
qc_call exact_call(const weight_format *format, const char *op, int64_t m, layer_dims dims);

/* Frees the call's inputs. The padding rows of `gemm_experts` are not compared. */
void assert_matches_reference(qc_call call, const char *paths);
/* The same for a call that would take the reference too long. */
void assert_matches_blas(qc_call call, const char *paths);

#endif
