// The fused norm, rotation and coding of rows, which both quantizers and the W4A4 layer share.
#ifndef KERNELS_CUDA_ORBIT_QUANTIZE_CUH
#define KERNELS_CUDA_ORBIT_QUANTIZE_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/orbit/cells.cuh"
#include "kernels/cuda/orbit/hadamard.cuh"
#include "kernels/cuda/prepared.cuh"

// An entry of the gather table is an index into the row, with the sign on top.
constexpr uint32_t SIGN_BIT = 1u << 31;

// Where the entry for a place of the rotated row lies: lanes read theirs by fours.
__device__ inline int64_t gather_slot(int64_t place) {
    return place - place % WARP_SPAN + place % HELD / 4 * 4 * WARP + place / HELD % WARP * 4 +
           place % 4;
}

// What `prepare` makes of the inputs "perm", "signs", "boundaries" and, if there is one, "a_table".
struct Quantizer {
    Hadamard hadamard;
    float eps;
    int bits;
    bool divides_last; // a weight's order of steps; otherwise an activation's
    // Levels are written as threads hold them, and the weights' inputs are reordered to match.
    bool in_thread_order;
    uint32_t *gather;
    float *boundaries;
    bool writes_levels; // each code's entry in `levels`, and not the code itself
    uint4 levels;
    Cells cells;
    Boundary *lane_boundaries;

    void place(const qc_call *call, DeviceArrays &arrays);
    qc_status fill(const qc_call *call, qc_error *error);

    // The input whose level is written at that position. A lane writes 16 at a time.
    __device__ int64_t input_at(int64_t position) const {
        if (!in_thread_order) {
            return position;
        }
        const int piece = int(position / 16);
        return hadamard.place_of(piece / WARP % 2 * 16 + position % 16,
                                 piece / (2 * WARP) * WARP + piece % WARP);
    }
};

struct QuantizerJob {
    Quantizer quantizer;
    FloatRows from;
    int64_t rows;
    int32_t *refused;

    // Outputs. All but `norms` may be NULL.
    void *norms = nullptr;
    qc_dtype norm_type = QC_F32;
    uint4 *tiles = nullptr; // see int8.cuh
    uint8_t *codes = nullptr;
    int code_bits = 8; // fewer only if k is a multiple of 16
    void *dequantized = nullptr;
    const float *centroids = nullptr;

    QuantizerJob(const Quantizer &prepared, const qc_call *call, const qc_tensor &matrix)
        : quantizer(prepared), from(matrix), rows(matrix.shape[0]), refused(call->refused) {}
};

// Each value takes a float, and room for the next row's.
inline RowPlan quantizer_plan(int64_t rows, int64_t k, qc_dtype dtype) {
    return {rows, k, dtype == QC_F32 ? 8 : 6};
}

// `scratch` has the plan's workspace_bytes.
qc_status quantize_rows(const QuantizerJob &job, void *scratch, void *stream, qc_error *error);

#endif
