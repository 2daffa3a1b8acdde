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

// Gives thread t values 32t to 32t + 31. Lanes read neighbouring runs, and trade them in `shared`.
template <typename Rows>
__device__ void load_traded(const Rows &from, int64_t row, float4 *shared, float (&values)[HELD]) {
    const int warp_start = threadIdx.x / WARP * WARP_SPAN;
#pragma unroll
    for (int i = 0; i < HELD / 8; i++) {
        const int first = warp_start + (i * WARP + threadIdx.x % WARP) * 8;
        float run[8] = {};
        from.load(row, first, run);
        shared[Hadamard::swizzled(first / HELD, first % HELD / 4)] = Hadamard::pack(run);
        shared[Hadamard::swizzled(first / HELD, first % HELD / 4 + 1)] = Hadamard::pack(run + 4);
    }
    __syncwarp();
#pragma unroll
    for (int quad = 0; quad < HELD / 4; quad++) {
        Hadamard::unpack(shared[Hadamard::swizzled(threadIdx.x, quad)], values + 4 * quad);
    }
}

__device__ void load_held(const FloatRows &from, int64_t row, float4 *shared,
                          float (&values)[HELD]) {
    load_traded(from, row, shared, values);
}

// At 4 bits a thread's codes are one load, and each lane keeps the value of one code.
__device__ void load_held(const CodedRows &from, int64_t row, float4 *shared,
                          float (&values)[HELD]) {
    if (from.codes.bits != 4 || from.columns % HELD != 0) {
        return load_traded(from, row, shared, values);
    }
    const int64_t pieces = from.columns / HELD;
    const uint4 *piece = reinterpret_cast<const uint4 *>(from.codes.words) + row * pieces +
                         min(int64_t{threadIdx.x}, pieces - 1);
    const uint4 codes = *piece;
    const float own = __fmul_rn(from.norm_of(row), from.centroids[threadIdx.x % 16]);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        values[i] = __shfl_sync(ALL_LANES, own, (&codes.x)[i / 8] >> i % 8 * 4);
    }
}

// Where each of a thread's results of the inverse goes: 15 bits of column, and the sign on top. The
// table lies in shared memory, since a block serves many rows.
struct Targets {
    static constexpr uint32_t SIGN = 0x8000, SIGNS = SIGN * 0x10001;
    uint4 *own;

    __device__ Targets(const Rotation &rotation, uint4 *table) : own(table + threadIdx.x) {
        const int k = int(rotation.to.columns);
#pragma unroll 8
        for (int i = 0; i < HELD; i++) {
            const int place = rotation.hadamard.place_of(i, threadIdx.x), known = min(place, k - 1);
            const uint32_t moved = rotation.perm[known] | (rotation.signs[known] < 0 ? SIGN : 0);
            reinterpret_cast<uint16_t *>(own + i / 8 * blockDim.x)[i % 8] =
                place < k ? moved : place;
        }
    }

    template <typename T> __device__ void scatter(const float (&values)[HELD], void *row) const {
#pragma unroll
        for (int i = 0; i < HELD; i += 8) {
            const uint4 eight = own[i / 8 * blockDim.x];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                scatter_pair<T>(values[i + 2 * j], values[i + 2 * j + 1], (&eight.x)[j], row);
            }
        }
    }

  private:
    template <typename T>
    __device__ static void scatter_pair(float first, float second, uint32_t targets, void *row) {
        const auto address = [&](int half) {
            return __dp2a_lo(targets & ~SIGNS, unsigned{sizeof(T)} << 8 * half,
                             shared_address(row));
        };
        if constexpr (sizeof(T) == sizeof(float)) {
            *shared_pointer<float>(address(0)) = targets & SIGN ? -first : first;
            *shared_pointer<float>(address(1)) = targets >> 16 & SIGN ? -second : second;
        } else {
            const uint32_t pair = narrow_pair<T>(first, second) ^ (targets & SIGNS);
            *shared_pointer<uint16_t>(address(0)) = pair;
            *shared_pointer<uint16_t>(address(1)) = pair >> 16;
        }
    }
};

__device__ void copy_row(const FloatRows &to, int64_t row, const void *from) {
    const int bytes = to.row_bytes();
    const auto copy_as = [&](auto *elements) {
        using Element = std::remove_pointer_t<decltype(elements)>;
        const int count = bytes / sizeof(Element);
#pragma unroll 4
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            elements[row * count + i] = static_cast<const Element *>(from)[i];
        }
    };
    if (bytes % sizeof(uint4) == 0) {
        copy_as(static_cast<uint4 *>(to.data));
    } else {
        copy_as(static_cast<uint16_t *>(to.data));
    }
}

__global__ void __launch_bounds__(ROW_THREADS)
    rotate_in_registers(const __grid_constant__ GatheredRows from) {
    extern __shared__ __align__(128) float4 shared[];
    const Rotation &rotation = from.rotation;
    float values[HELD];
    load_traded(from, blockIdx.x, shared, values);
    rotation.hadamard.apply(values, shared);
    rotation.hadamard.normalize(values);
    float *row = static_cast<float *>(rotation.to.data) + blockIdx.x * rotation.to.columns;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const int place = rotation.hadamard.place_of(i, threadIdx.x);
        if (place < rotation.to.columns) {
            row[place] = values[i];
        }
    }
}

template <typename Rows>
__global__ void __launch_bounds__(ROW_THREADS)
    unrotate_in_registers(const __grid_constant__ Rows from,
                          const __grid_constant__ Rotation rotation) {
    extern __shared__ __align__(128) float4 shared[];
    const Targets targets(rotation, reinterpret_cast<uint4 *>(shared + blockDim.x * (HELD / 4)));
    for (int64_t row = blockIdx.x; row < rotation.rows; row += gridDim.x) {
        float values[HELD];
        load_held(from, row, shared, values);
        rotation.hadamard.apply(values, shared);
        rotation.hadamard.normalize(values);
        __syncthreads();
        if (rotation.to.dtype == QC_F32) {
            targets.scatter<float>(values, shared);
        } else if (rotation.to.dtype == QC_F16) {
            targets.scatter<f16>(values, shared);
        } else {
            targets.scatter<bf16>(values, shared);
        }
        __syncthreads();
        copy_row(rotation.to, row, shared);
        __syncthreads();
    }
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

bool is_inverse(const qc_call *call) {
    return strcmp(call->op, "dequantize") == 0 || qc_parameter(call, "inverse")->integer != 0;
}

// Each value takes a float, and in the inverse an entry of Targets.
RowPlan plan_of(const qc_call *call) {
    const qc_tensor &to = call->outputs[0].tensor;
    return {to.shape[0], to.shape[1], is_inverse(call) ? 6 : 4};
}

Rotation rotation_of(const qc_call *call) {
    const qc_tensor &to = call->outputs[0].tensor;
    return {input_data<int32_t>(call, "perm"),
            input_data<int8_t>(call, "signs"),
            Hadamard::of(call),
            is_inverse(call),
            to.shape[0],
            FloatRows(to)};
}

template <typename Rows>
qc_status rotate_rows(const qc_call *call, const Rows &from, const Rotation &rotation,
                      qc_error *error) {
    RowPlan plan = plan_of(call);
    if (!plan.in_registers) {
        return launch(rotate_in_memory<Rows>, plan.shape, call->stream, error, from, rotation,
                      static_cast<float *>(call->workspace), plan.padded_k);
    }
    if constexpr (std::is_same_v<Rows, GatheredRows>) {
        return launch(rotate_in_registers, plan.shape, call->stream, error, from);
    } else {
        plan.share_rows(unrotate_in_registers<Rows>);
        return launch(unrotate_in_registers<Rows>, plan.shape, call->stream, error, from, rotation);
    }
}

qc_status rotate(const qc_call *call, qc_error *error) {
    const Rotation rotation = rotation_of(call);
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
        return rotate_rows(call, weights, rotation_of(call), error);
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
