// rotate, its inverse, and dequantize, which ends with the inverse in the original basis.
#include "kernels/cuda/codec/dequantize.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/coded_rows.cuh"
#include "kernels/cuda/orbit/hadamard.cuh"

namespace {

struct Rotation {
    const int32_t *perm;
    const int8_t *signs;
    Hadamard hadamard;
    bool inverse;
    int64_t rows;
    FloatRows to;

    __device__ float with_sign(float value, int64_t i) const {
        return signs[i] < 0 ? -value : value;
    }
};

// The input of the forward rotation: x, permuted and with its signs.
struct GatheredRows {
    const float *x;
    Rotation rotation;

    __device__ void load(int64_t row, int64_t first, float (&values)[8]) const {
        const int64_t k = rotation.to.columns;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int64_t column = min(first + i, k - 1);
            values[i] = rotation.with_sign(x[row * k + rotation.perm[column]], column);
        }
    }
};

template <typename Rows>
__global__ void __launch_bounds__(ROW_THREADS) rotate_in_registers(Rows from, Rotation rotation) {
    extern __shared__ __align__(128) float4 shared[];
    const int warp_start = threadIdx.x / WARP * WARP_SPAN, k = int(rotation.to.columns);
#pragma unroll
    for (int i = 0; i < HELD / 8; i++) {
        const int first = warp_start + (i * WARP + threadIdx.x % WARP) * 8;
        float run[8] = {};
        from.load(blockIdx.x, first, run);
        shared[Hadamard::swizzled(first / HELD, first % HELD / 4)] = Hadamard::pack(run);
        shared[Hadamard::swizzled(first / HELD, first % HELD / 4 + 1)] = Hadamard::pack(run + 4);
    }
    __syncwarp();
    float values[HELD];
#pragma unroll
    for (int quad = 0; quad < HELD / 4; quad++) {
        Hadamard::unpack(shared[Hadamard::swizzled(threadIdx.x, quad)], values + 4 * quad);
    }
    rotation.hadamard.apply(values, shared);
    rotation.hadamard.normalize(values);
    __syncthreads();
    float *row = reinterpret_cast<float *>(shared);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const int place = rotation.hadamard.place_of(i, threadIdx.x), known = min(place, k - 1);
        const int target = rotation.inverse ? rotation.perm[known] : place;
        const float value = rotation.inverse ? rotation.with_sign(values[i], known) : values[i];
        row[place < k ? target : place] = value;
    }
    __syncthreads();
    rotation.to.store(blockIdx.x, [&](int64_t i) { return row[i]; });
}

template <typename Rows>
__global__ void __launch_bounds__(ROW_THREADS)
    rotate_in_memory(Rows from, Rotation rotation, float *scratch, int64_t padded_k) {
    const FloatRows &to = rotation.to;
    float *values = scratch + blockIdx.x * padded_k;
    for (int64_t row = blockIdx.x; row < rotation.rows; row += gridDim.x) {
        __syncthreads();
        for (int64_t first = 8 * threadIdx.x; first < to.columns; first += 8 * blockDim.x) {
            float run[8] = {};
            from.load(row, first, run);
            store_floats(values, QC_F32, first, run);
        }
        rotation.hadamard.apply_in_memory(values, to.columns);
        for (int64_t i = threadIdx.x; i < to.columns; i += blockDim.x) {
            store_float(to.data, to.dtype,
                        row * to.columns + (rotation.inverse ? rotation.perm[i] : i),
                        rotation.inverse ? rotation.with_sign(values[i], i) : values[i]);
        }
    }
}

RowPlan plan_of(const qc_call *call) {
    const qc_tensor &to = call->outputs[0].tensor;
    return {to.shape[0], to.shape[1], sizeof(float)};
}

Rotation rotation_of(const qc_call *call, bool inverse) {
    const qc_tensor &to = call->outputs[0].tensor;
    return {input_data<int32_t>(call, "perm"),
            input_data<int8_t>(call, "signs"),
            Hadamard::of(call),
            inverse,
            to.shape[0],
            FloatRows(to)};
}

template <typename Rows>
qc_status rotate_rows(const qc_call *call, const Rows &from, const Rotation &rotation,
                      qc_error *error) {
    const RowPlan plan = plan_of(call);
    if (plan.in_registers) {
        return launch(rotate_in_registers<Rows>, plan.shape, call->stream, error, from, rotation);
    }
    return launch(rotate_in_memory<Rows>, plan.shape, call->stream, error, from, rotation,
                  static_cast<float *>(call->workspace), plan.padded_k);
}

qc_status rotate(const qc_call *call, qc_error *error) {
    const Rotation rotation = rotation_of(call, qc_parameter(call, "inverse")->integer != 0);
    if (rotation.inverse) {
        return rotate_rows(call, FloatRows(*qc_input(call, "x")), rotation, error);
    }
    return rotate_rows(call, GatheredRows{input_data<float>(call, "x"), rotation}, rotation, error);
}

struct Decoder {
    using Group = float;
    const float *centroids;
    const bf16 *norms;

    template <typename T> __device__ float group(int64_t row) const {
        return widen(norms[row]);
    }

    template <typename T> __device__ float weight(float norm, uint2 codes, int i) const {
        return __fmul_rn(norm, __ldg(centroids + code_at(codes, i)));
    }
};

bool unrotates(const qc_call *call) {
    return strcmp(qc_parameter(call, "basis")->text, "original") == 0;
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    const CodedRows weights = CodedRows::weights_of(call);
    if (unrotates(call)) {
        return rotate_rows(call, weights, rotation_of(call, true), error);
    }
    return dequantize_groups(call, weights.codes, Decoder{weights.centroids, weights.norms},
                             call->k, 0, error);
}

} // namespace

void add_orbit_rotations(KernelTable &table) {
    table.add("orbit", "rotate", rotate, [](const qc_call *call) { return plan_of(call).path(); })
        .workspace_bytes = [](const qc_call *call) { return plan_of(call).workspace_bytes; };
    qc_kernel &row = table.add("orbit", "dequantize", dequantize, [](const qc_call *call) {
        return unrotates(call) ? plan_of(call).path() : "stream";
    });
    row.workspace_bytes = [](const qc_call *call) {
        return unrotates(call) ? plan_of(call).workspace_bytes : 0;
    };
}
