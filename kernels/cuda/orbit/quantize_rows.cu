// One block quantizes one row, which it reads from global memory once.
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/orbit/int8.cuh"
#include "kernels/cuda/orbit/norm.cuh"
#include "kernels/cuda/orbit/quantize.cuh"

namespace {

constexpr uint32_t SIGN_BIT = 1u << 31;

// An entry is an index into the row, with the sign on top. Lanes read their entries by fours.
__device__ int64_t gather_slot(int64_t place) {
    return place - place % WARP_SPAN + place % HELD / 4 * 4 * WARP + place / HELD % WARP * 4 +
           place % 4;
}

// Padding reads the zero that follows the row.
__global__ void make_gather_table(const int32_t *perm, const int8_t *signs, int64_t k,
                                  uint32_t *table, int64_t entries) {
    FOR_EACH(place, entries) {
        table[gather_slot(place)] = place < k ? perm[place] | (signs[place] < 0 ? SIGN_BIT : 0) : k;
    }
}

// The levels of COUNT values, by binary search.
template <int COUNT>
__device__ void search(const RowQuantizer &job, const float *values, int (&found)[COUNT]) {
    int codes[COUNT] = {};
#pragma unroll 1
    for (int step = 1 << (job.bits - 1); step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            codes[i] += job.boundaries[codes[i] + step - 1] < values[i] ? step : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        found[i] = job.levels ? job.levels[codes[i]] : codes[i];
    }
}

// Finds a code in two shuffles. The boundaries' span is cut into 31 cells, one for each lane. The
// cell never falls as the value grows, so only a boundary in the value's own cell needs comparing.
// That is exact whenever no cell has two boundaries, as in every Lloyd-Max table up to 4 bits.
class Cells {
  public:
    __device__ explicit Cells(const RowQuantizer &job) {
        const int count = (1 << job.bits) - 1, lane = threadIdx.x % WARP;
        const float own = job.boundaries[min(lane, count - 1)];
        const int own_level = job.levels ? job.levels[min(lane, count)] : lane;
        const float lowest = __shfl_sync(ALL_LANES, own, 0);
        slope = __fdividef(1, __shfl_sync(ALL_LANES, own, WARP - 1) - lowest);
        intercept = -lowest * slope;
        const unsigned taken = __reduce_or_sync(ALL_LANES, 1u << cell_of(own) % WARP);
        usable = __popc(taken) == count && isfinite(slope) && isfinite(intercept);
        const int code = __popc(taken & ((1u << lane) - 1));
        // Adding zero turns a boundary of -0 into +0.
        const float next = __fadd_rn(__shfl_sync(ALL_LANES, own, code), 0.0f);
        boundary = taken >> lane & 1 ? next : INFINITY;
        level = __shfl_sync(ALL_LANES, own_level, code);
    }

    __device__ uint32_t level_of(float value) const {
        const uint32_t cell = cell_of(value);
        const float room = __fsub_rn(from_lane(boundary, cell), value);
        return __float_as_uint(
            from_lane(__int_as_float(level), cell + (__float_as_uint(room) >> 31)));
    }

    bool usable;

  private:
    // In the low five bits.
    __device__ uint32_t cell_of(float value) const {
        return __float_as_uint(
            __fmaf_rn(__saturatef(__fmaf_rn(value, slope, intercept)), WARP - 2, 0x1p23f));
    }

    __device__ static float from_lane(float value, uint32_t lane) {
        return __shfl_sync(ALL_LANES, value, lane);
    }

    float slope, intercept, boundary;
    int level;
};

__device__ float divisor_of(const RowQuantizer &job, float norm) {
    return job.divides_last ? fmaxf(norm, job.eps) : __fadd_rn(norm, job.eps);
}

// The sign of a zero may differ from a true division's, which no comparison sees.
__device__ void divide(float (&values)[HELD], float divisor) {
    uint32_t least = UINT32_MAX; // of the sizes, with zero wrapped round to the top
#pragma unroll
    for (float value : values) {
        least = min(least, __float_as_uint(value) * 2 - 1);
    }
    divide_all(values, divisor,
               is_moderate(divisor) && least >= __float_as_uint(DIVIDEND_FLOOR) * 2);
}

// Starts to copy the block's row to shared memory.
template <typename T> __device__ void stage_row(const FloatRows &from, T *to) {
    const int k = static_cast<int>(from.columns);
    const T *source = static_cast<const T *>(from.data) + blockIdx.x * from.columns;
    if (k % PER_PIECE<T> == 0) {
#pragma unroll 1
        for (int i = threadIdx.x * PER_PIECE<T>; i < k; i += blockDim.x * PER_PIECE<T>) {
            copy_async(shared_address(to + i), source + i);
        }
        commit_copies();
    } else {
#pragma unroll 1
        for (int i = threadIdx.x; i < k; i += blockDim.x) {
            to[i] = source[i];
        }
    }
    if (threadIdx.x == 0 && k % WARP_SPAN != 0) {
        to[k] = 0;
    }
}

// Scaling an entry to an address drops its sign.
template <typename T>
__device__ void gather(const void *row, const uint4 (&entries)[HELD / 4], float (&values)[HELD]) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const uint32_t entry = (&entries[i / 4].x)[i % 4];
        const uint32_t address = shared_address(row) + entry * uint32_t{sizeof(T)};
        const T value = *static_cast<const T *>(__cvta_shared_to_generic(address));
        values[i] = __uint_as_float(__float_as_uint(widen(value)) ^ (entry & SIGN_BIT));
    }
}

__device__ void write_row(const RowQuantizer &job, int64_t row, const uint8_t *codes, float norm) {
    const int64_t k = job.from.columns;
    if (threadIdx.x == 0) {
        store_float(job.norms, job.norm_type, row, norm);
        if (!isfinite(norm)) {
            refuse(job.refused);
        }
    }
    if (job.tiles) {
#pragma unroll 1
        for (unsigned piece = threadIdx.x; piece < round_up(k, STEP_K) / 16; piece += blockDim.x) {
            job.tiles[activation_piece(job.rows, row, piece)] = load_bytes(codes, 16 * piece, k);
        }
        return;
    }
    if (job.codes && k % WRITE_RUN == 0) {
#pragma unroll 1
        for (int64_t run = threadIdx.x; run < k / WRITE_RUN; run += blockDim.x) {
            store_run(job.codes, row * (k / WRITE_RUN) + run,
                      reinterpret_cast<const uint4 *>(codes)[run], job.code_bits);
        }
    } else if (job.codes) {
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            job.codes[row * k + i] = codes[i];
        }
    }
    if (job.dequantized) {
        FloatRows to = job.from;
        to.data = job.dequantized;
        to.store(row, [&](int64_t i) { return __fmul_rn(job.centroids[codes[i]], norm); });
    }
}

__global__ void __launch_bounds__(ROW_THREADS)
    quantize_in_registers(const __grid_constant__ RowQuantizer job) {
    extern __shared__ float4 shared[];
    uint8_t *codes = reinterpret_cast<uint8_t *>(shared + blockDim.x * (HELD / 4));
    const uint4 *table = reinterpret_cast<const uint4 *>(job.gather) +
                         threadIdx.x / WARP * (WARP_SPAN / 4) + threadIdx.x % WARP;
    uint4 entries[HELD / 4];
#pragma unroll
    for (int quad = 0; quad < HELD / 4; quad++) {
        entries[quad] = table[quad * WARP];
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (job.from.dtype == QC_F32) {
        stage_row(job.from, reinterpret_cast<uint32_t *>(shared));
    } else {
        stage_row(job.from, reinterpret_cast<uint16_t *>(shared));
    }
    const Cells cells(job);
    wait_for_copies<0>();
    __syncthreads();

    float values[HELD];
    if (job.from.dtype == QC_F32) {
        gather<float>(shared, entries, values);
    } else if (job.from.dtype == QC_F16) {
        gather<f16>(shared, entries, values);
    } else {
        gather<bf16>(shared, entries, values);
    }
    const float norm = norm_from_shares(sum_of_squares(values), HELD, job.from, blockIdx.x);
    if (!job.divides_last) {
        divide(values, divisor_of(job, norm));
    }
    job.hadamard.apply(values, shared);
    if (job.divides_last) {
        divide(values, divisor_of(job, norm));
    }
    if (cells.usable) {
#pragma unroll
        for (int i = 0; i < HELD; i += 4) {
            uint8_t *first = codes + job.hadamard.place_of(i);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                first[j * WARP] = cells.level_of(values[i + j]);
            }
        }
    } else {
#pragma unroll 1
        for (int i = 0; i < HELD; i += 4, cycle<4>(values)) {
            int found[4];
            search(job, values, found);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                codes[job.hadamard.place_of(i) + j * WARP] = found[j];
            }
        }
    }
    __syncthreads();
    write_row(job, blockIdx.x, codes, norm);
}

__global__ void __launch_bounds__(ROW_THREADS)
    quantize_in_memory(RowQuantizer job, float *scratch, int64_t padded_k) {
    const int64_t k = job.from.columns;
    float *values = scratch + blockIdx.x * padded_k;
    uint8_t *codes =
        reinterpret_cast<uint8_t *>(scratch + gridDim.x * padded_k) + blockIdx.x * padded_k;
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        const float norm = norm_of_row(job.from, row), divisor = divisor_of(job, norm);
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            const uint32_t entry = job.gather[gather_slot(i)];
            const float value =
                load_float(job.from.data, job.from.dtype, row * k + entry % SIGN_BIT);
            const float unit = job.divides_last ? value : __fdiv_rn(value, divisor);
            values[i] = entry & SIGN_BIT ? -unit : unit;
        }
        job.hadamard.apply_in_memory(values, k);
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            const float unit = job.divides_last ? __fdiv_rn(values[i], divisor) : values[i];
            int found[1];
            search(job, &unit, found);
            codes[i] = found[0];
        }
        __syncthreads();
        write_row(job, row, codes, norm);
    }
}

} // namespace

qc_status fill_gather_table(const qc_call *call, uint32_t *table, qc_error *error) {
    const int64_t entries = gather_entries(call->k);
    return launch(make_gather_table, each_of(entries), call->stream, error,
                  input_data<int32_t>(call, "perm"), input_data<int8_t>(call, "signs"), call->k,
                  table, entries);
}

qc_status quantize_rows(const RowQuantizer &job, void *scratch, void *stream, qc_error *error) {
    RowPlan plan = quantizer_plan(job.rows, job.from.columns);
    if (!plan.in_registers) {
        return launch(quantize_in_memory, plan.shape, stream, error, job,
                      static_cast<float *>(scratch), plan.padded_k);
    }
    plan.shape.overlap = true;
    return launch(quantize_in_registers, plan.shape, stream, error, job);
}
