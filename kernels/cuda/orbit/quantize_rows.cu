// A block quantizes one row at a time. It reads the row from global memory once, and fetches the
// next while it computes.
#include "kernels/cuda/orbit/norm.cuh"
#include "kernels/cuda/orbit/row_writers.cuh"

namespace {

// For a block. Those on one multiprocessor advance at uneven rates, so with more rows each, the
// slowest would finish alone.
constexpr int MOST_ROWS = 3;

__device__ float divisor_of(const Quantizer &quantizer, float norm) {
    return quantizer.divides_last ? fmaxf(norm, quantizer.eps) : __fadd_rn(norm, quantizer.eps);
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

// Brings one row after another to shared memory. With TMA, warps need not meet to wait for it.
struct Staging {
    const FloatRows &from;
    char *row;
    const int bytes = from.row_bytes();

#if HOPPER_CODE
    __device__ static uint32_t barrier() {
        __shared__ uint64_t arrived;
        return shared_address(&arrived);
    }
#endif

    __device__ Staging(const FloatRows &matrix, char *memory) : from(matrix), row(memory) {
        if (threadIdx.x == 0) {
            if (from.columns % WARP_SPAN != 0) {
                store_float(row, from.dtype, from.columns, 0); // what the padding gathers
            }
#if HOPPER_CODE
            barrier_init(barrier(), 1);
            publish_barriers();
#endif
        }
        __syncthreads();
    }

    __device__ void start(int64_t number) const {
        const char *source = static_cast<const char *>(from.data) + number * bytes;
        if (bytes % 16 != 0) {
#pragma unroll 1
            for (int i = threadIdx.x; i < bytes / 2; i += blockDim.x) {
                reinterpret_cast<uint16_t *>(row)[i] =
                    reinterpret_cast<const uint16_t *>(source)[i];
            }
            return;
        }
#if HOPPER_CODE
        if (threadIdx.x < WARP && elect_one()) {
            barrier_expect(barrier(), bytes);
            bulk_load(shared_address(row), source, bytes, barrier());
        }
#else
#pragma unroll 1
        for (int i = 16 * threadIdx.x; i < bytes; i += 16 * blockDim.x) {
            copy_async(shared_address(row + i), source + i);
        }
        commit_copies();
#endif
    }

    __device__ void wait(uint32_t parity) const {
#if HOPPER_CODE
        if (bytes % 16 == 0) {
            barrier_wait(barrier(), parity);
            return;
        }
#endif
        wait_for_copies<0>();
        __syncthreads();
    }
};

// Scaling an entry to an address drops its sign.
template <typename T>
__device__ void gather(const void *row, const uint4 (&entries)[HELD / 4], float (&values)[HELD]) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const uint32_t entry = (&entries[i / 4].x)[i % 4];
        const uint32_t address = shared_address(row) + entry * uint32_t{sizeof(T)};
        const T value = *shared_pointer<T>(address);
        values[i] = __uint_as_float(__float_as_uint(widen(value)) ^ (entry & SIGN_BIT));
    }
}

__device__ void write_norm(const QuantizerJob &job, int64_t row, float norm) {
    if (threadIdx.x == 0) {
        store_float(job.norms, job.norm_type, row, norm);
        if (!isfinite(norm)) {
            refuse(job.refused);
        }
    }
}

__device__ void gather_row(const QuantizerJob &job, const Staging &staging, uint32_t parity,
                           float (&values)[HELD]) {
    const uint4 *table = reinterpret_cast<const uint4 *>(job.quantizer.gather) +
                         threadIdx.x / WARP * (WARP_SPAN / 4) + threadIdx.x % WARP;
    uint4 entries[HELD / 4];
#pragma unroll
    for (int quad = 0; quad < HELD / 4; quad++) {
        entries[quad] = table[quad * WARP];
    }
    staging.wait(parity);
    if (job.from.dtype == QC_BF16) {
        gather<bf16>(staging.row, entries, values);
    } else if (job.from.dtype == QC_F16) {
        gather<f16>(staging.row, entries, values);
    } else {
        gather<float>(staging.row, entries, values);
    }
}

enum class Kind {
    LEVELS, // of activations, in thread order
    TOKENS,
    WEIGHTS,
    SEARCHED // either, with boundaries that have no cells
};

template <Kind KIND>
__global__ void __launch_bounds__(ROW_THREADS)
    quantize_in_registers(const __grid_constant__ QuantizerJob job) {
    extern __shared__ __align__(128) float4 shared[];
    const Quantizer &quantizer = job.quantizer;
    const bool divides_last =
        KIND == Kind::SEARCHED ? quantizer.divides_last : KIND == Kind::WEIGHTS;
    const Boundary &own = quantizer.lane_boundaries[threadIdx.x % WARP];
    const float boundary = own.value;
    if (blockIdx.x == 0) {
        prefetch(quantizer.gather + threadIdx.x * HELD);
    }
    const Staging staging(job.from, reinterpret_cast<char *>(shared + blockDim.x * (HELD / 4)));
    wait_for_previous_kernel();
    let_next_kernel_start();
    staging.start(blockIdx.x);
    uint32_t parity = 0;
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x, parity ^= 1) {
        float values[HELD];
        gather_row(job, staging, parity, values);
        const double total = block_sum(sum_of_squares(values), parity);
        if (row + gridDim.x < job.rows) {
            staging.start(row + gridDim.x);
        }
        const float norm = norm_from_sum(total, HELD, job.from, row);
        const float divisor = divisor_of(quantizer, norm);
        write_norm(job, row, norm);
        if (!divides_last) {
            divide(values, divisor);
        }
        const double midpoint = __ldg(&own.midpoint);
        quantizer.hadamard.apply(values, shared);
        if (divides_last || KIND == Kind::SEARCHED) {
            quantizer.hadamard.normalize(values);
        }
        CellCoder coder = {quantizer.cells, boundary};
        if (KIND == Kind::WEIGHTS && !coder.absorb_divisor(midpoint, divisor)) {
            divide_all(values, divisor, false);
        }
        uint8_t *codes = reinterpret_cast<uint8_t *>(shared);
        if constexpr (KIND == Kind::LEVELS) {
            write_in_thread_order(job, coder, row, values);
        } else if constexpr (KIND == Kind::SEARCHED) {
            if (divides_last) {
                divide(values, divisor);
            }
            search_and_write(job, row, values, codes, norm);
        } else {
            write_turned(job, row, {quantizer.hadamard, coder, values}, codes, norm);
        }
    }
}

__global__ void __launch_bounds__(ROW_THREADS)
    quantize_in_memory(const __grid_constant__ QuantizerJob job, float *scratch, int64_t padded_k) {
    const Quantizer &quantizer = job.quantizer;
    const int64_t k = job.from.columns;
    float *values = scratch + blockIdx.x * padded_k;
    uint8_t *codes =
        reinterpret_cast<uint8_t *>(scratch + gridDim.x * padded_k) + blockIdx.x * padded_k;
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        const float norm = norm_of_row(job.from, row), divisor = divisor_of(quantizer, norm);
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            const uint32_t entry = quantizer.gather[gather_slot(i)];
            const float value =
                load_float(job.from.data, job.from.dtype, row * k + entry % SIGN_BIT);
            const float unit = quantizer.divides_last ? value : __fdiv_rn(value, divisor);
            values[i] = entry & SIGN_BIT ? -unit : unit;
        }
        quantizer.hadamard.apply_in_memory(values, k);
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < k; i += blockDim.x) {
            const float value = values[quantizer.input_at(i)];
            const float unit = quantizer.divides_last ? __fdiv_rn(value, divisor) : value;
            int found[1];
            search(quantizer, &unit, found);
            codes[i] = found[0];
        }
        __syncthreads();
        write_norm(job, row, norm);
        write_codes(job, row, codes, norm);
    }
}

} // namespace

qc_status quantize_rows(const QuantizerJob &job, void *scratch, void *stream, qc_error *error) {
    RowPlan plan = quantizer_plan(job.rows, job.from.columns, job.from.dtype);
    if (!plan.in_registers) {
        return launch(quantize_in_memory, plan.shape, stream, error, job,
                      static_cast<float *>(scratch), plan.padded_k);
    }
    const Quantizer &quantizer = job.quantizer;
    auto kernel = quantize_in_registers<Kind::TOKENS>;
    if (!quantizer.cells.count) {
        kernel = quantize_in_registers<Kind::SEARCHED>;
    } else if (quantizer.in_thread_order) {
        kernel = quantize_in_registers<Kind::LEVELS>;
    } else if (quantizer.divides_last) {
        kernel = quantize_in_registers<Kind::WEIGHTS>;
    }
    plan.share_rows(kernel, MOST_ROWS);
    plan.shape.overlap = true;
    return launch(kernel, plan.shape, stream, error, job);
}
