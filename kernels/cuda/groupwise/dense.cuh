// Products through cuBLASLt. The dense ones keep every partial sum in f32, and use no TF32.
#ifndef KERNELS_CUDA_GROUPWISE_DENSE_CUH
#define KERNELS_CUDA_GROUPWISE_DENSE_CUH

#include "kernels/cuda/groupwise/layer.cuh"

struct DenseProduct {
    qc_dtype dtype;
    Rows x;
    const void *weights;
    int64_t weight_pitch;
    bool by_position; // the weights are [K, N] rather than [N, K]
    int64_t n;
    float unit;       // multiplies the sums
    const void *bias; // may be NULL; in `dtype`
    void *y;
    int64_t y_pitch;
    bool has_f32_y; // there is then no bias

    __host__ __device__ qc_dtype y_dtype() const {
        return has_f32_y ? QC_F32 : dtype;
    }
};

// Loads cuBLASLt for the current GPU, which a capture would not allow.
qc_status prepare_dense(qc_error *error);

size_t dense_workspace_bytes(int64_t m, int64_t n);

// K is not 0. The workspace has dense_workspace_bytes.
qc_status multiply_dense(const DenseProduct &product, void *workspace, void *stream,
                         qc_error *error);

constexpr int64_t CUBLAS_SCALE_MULTIPLE = 4;

// The scales that cuBLAS takes for FP8 x and FP8 weights.
enum class Fp8Scaling {
    NONE,    // of the others
    TENSORS, // one for each operand
    ROWS,    // one for each row of each
    // One for each 128 inputs of x, as [block][row], and one for each 128 x 128 weights. x's rows
    // are a multiple of CUBLAS_SCALE_MULTIPLE, and so is the pitch of the weights' scales.
    BLOCKS
};

// Its sums go to f32 after every 128 terms.
struct Fp8Product {
    Fp8Scaling scaling;
    qc_dtype y_dtype;
    Rows x, weights;
    const float *x_scales, *weight_scales;
    const void *bias; // may be NULL; in y's type
    void *y;
    void *workspace; // of dense_workspace_bytes
};

// False if this cuBLAS has no kernel for it.
bool cublas_takes(const Fp8Product &product);
qc_status multiply_fp8(const Fp8Product &product, void *stream, qc_error *error);

struct Outputs {
    void *data;
    qc_dtype dtype;
    int64_t m, n;
};

// Adds a bias of any float type to each row of y, or writes it there if `y_is_zero`.
qc_status add_bias(const void *bias, qc_dtype bias_dtype, bool y_is_zero, const Outputs &y,
                   void *stream, qc_error *error);

// The call's x as a matrix.
Rows rows_of_x(const qc_call *call);

#endif
