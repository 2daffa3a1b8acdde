// The fused norm, rotation and coding of rows, which both quantizers and the W4A4 layer share.
#ifndef KERNELS_CUDA_ORBIT_QUANTIZE_CUH
#define KERNELS_CUDA_ORBIT_QUANTIZE_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/orbit/hadamard.cuh"

// `perm` and `signs`, in the order in which threads read them.
inline int64_t gather_entries(int64_t k) {
    return round_up(k, WARP_SPAN);
}
qc_status fill_gather_table(const qc_call *call, uint32_t *table, qc_error *error);

struct RowQuantizer {
    FloatRows from;
    int64_t rows;
    Hadamard hadamard;
    float eps;
    int32_t *refused;

    const uint32_t *gather = nullptr;
    const float *boundaries = nullptr;
    int bits = 4;
    bool divides_last = false;      // a weight's order of steps; otherwise an activation's
    const int8_t *levels = nullptr; // what to write for each code, if not the code itself

    // Outputs. All but `norms` may be NULL.
    void *norms = nullptr;
    qc_dtype norm_type = QC_F32;
    uint4 *tiles = nullptr; // see int8.cuh
    uint8_t *codes = nullptr;
    int code_bits = 8; // fewer only if k is a multiple of 16
    void *dequantized = nullptr;
    const float *centroids = nullptr;

    RowQuantizer(const qc_call *call, const qc_tensor &matrix)
        : from(matrix), rows(matrix.shape[0]), hadamard(call),
          eps(static_cast<float>(qc_parameter(call, "eps")->real)), refused(call->refused) {}
};

// Each value takes a float, and a byte for its code.
inline RowPlan quantizer_plan(int64_t rows, int64_t k) {
    return {rows, k, sizeof(float) + 1};
}

// `scratch` has the plan's workspace_bytes.
qc_status quantize_rows(const RowQuantizer &job, void *scratch, void *stream, qc_error *error);

#endif
