// `gemm_quantized` on Hopper's 8-bit tensor cores, for FP8 x and FP8 weights.
#ifndef KERNELS_CUDA_GROUPWISE_FP8_PRODUCT_CUH
#define KERNELS_CUDA_GROUPWISE_FP8_PRODUCT_CUH

#include "kernels/cuda/groupwise/wgmma_job.cuh"
#include "kernels/cuda/prepared.cuh"

// Whether each block of 128 inputs has one scale in a row of x and one in a row of W, and the
// current GPU has the instructions. It is asked when the layer is prepared.
bool suits_fp8_product(const qc_call *call);

// The codes stay in the format's own order, which is the one that cuBLAS takes.
struct Fp8Layer {
    Layer layer = {}; // only its sizes and its bias
    Rows codes = {};  // with zeros up to whole panels
    BlockScales scales = {};
    CUtensorMap map = {};

    qc_status build(const qc_call *call, DeviceArrays *arrays, qc_error *error);
    const char *path(const qc_call *call) const;
    size_t workspace_bytes(const qc_call *call) const;
    qc_status run(const qc_call *call, qc_error *error) const;
};

#endif
