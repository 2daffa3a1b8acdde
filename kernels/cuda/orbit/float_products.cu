// gemm_lut and gemm_packed. Both decode their operands as they go, and sum in f32 in a fixed order.
#include "kernels/cuda/async.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/coded_rows.cuh"
#include "kernels/cuda/orbit/layout.cuh"
#include "kernels/cuda/prepared.cuh"

#include <type_traits>

namespace {

constexpr int THREADS = 256, GEMV_ROWS = 4, MOST_GEMV_ROWS = 16, TILE = 128;

struct Output {
    void *y;
    qc_dtype dtype;
    int64_t m, n;
    const float *token_norms, *row_scale; // both NULL, or neither
    const void *bias;
    qc_dtype bias_type, bias_rounding;

    // In f64, so that the scales cannot overflow on the way and the result is rounded once.
    __device__ __noinline__ void store(int64_t row, int64_t column, float sum) const {
        if (row >= m || column >= n) {
            return;
        }
        double value = token_norms ? double{token_norms[row]} * row_scale[column] * sum : sum;
        float shift[] = {bias ? load_float(bias, bias_type, column) : 0.0f};
        round_all_as(bias_rounding, shift);
        value += shift[0];
        if (dtype == QC_F32) {
            static_cast<float *>(y)[row * n + column] = static_cast<float>(value);
        } else if (dtype == QC_F16) {
            static_cast<f16 *>(y)[row * n + column] = __double2half(value);
        } else {
            static_cast<bf16 *>(y)[row * n + column] = __double2bfloat16(value);
        }
    }
};

// A warp takes one output and up to GEMV_ROWS rows, its lanes spread along K.
template <typename Rows>
__global__ void __launch_bounds__(THREADS)
    gemv(Rows x, CodedRows w, qc_dtype weight_type, const __grid_constant__ Output out) {
    const int64_t column = int64_t{blockIdx.x} * (THREADS / WARP) + threadIdx.x / WARP;
    const int first_row = blockIdx.y * GEMV_ROWS, lane = threadIdx.x % WARP;
    float sums[GEMV_ROWS] = {};
    for (int64_t k = lane * READ_RUN; k < w.columns && column < out.n; k += WARP * READ_RUN) {
        float weights[READ_RUN];
        w.load(column, k, weights);
        round_all_as(weight_type, weights);
#pragma unroll
        for (int row = 0; row < GEMV_ROWS && first_row + row < out.m; row++) {
            float values[READ_RUN] = {};
            x.load(first_row + row, k, values);
#pragma unroll
            for (int i = 0; i < READ_RUN; i++) {
                sums[row] = fmaf(values[i], weights[i], sums[row]);
            }
        }
    }
#pragma unroll
    for (int row = 0; row < GEMV_ROWS; row++) {
        const float sum = warp_sum(sums[row]);
        if (lane == 0) {
            out.store(first_row + row, column, sum);
        }
    }
}

struct Corner {
    int64_t row, column;

    __device__ explicit Corner(const Output &out) {
        const unsigned across = ceil_div(out.n, TILE);
        row = int64_t{blockIdx.x / across} * TILE;
        column = int64_t{blockIdx.x % across} * TILE;
    }
};

// f32 arithmetic. A thread has 8 x 8 sums: two fours of rows by two fours of columns.
template <typename Rows>
__global__ void __launch_bounds__(THREADS, 2)
    gemm_f32(Rows x, CodedRows w, const __grid_constant__ Output out) {
    constexpr int DEPTH = THREADS / TILE * READ_RUN;
    __shared__ __align__(16) float xs[DEPTH][TILE], ws[DEPTH][TILE];
    const Corner corner(out);
    const int line = threadIdx.x % TILE, depth = threadIdx.x / TILE * READ_RUN;
    const auto row_of = [](int i) { return threadIdx.x / 16 * 4 + i / 4 * (TILE / 2) + i % 4; };
    const auto column_of = [](int i) { return threadIdx.x % 16 * 4 + i / 4 * (TILE / 2) + i % 4; };
    float sums[8][8] = {};
    for (int64_t k = 0; k < w.columns; k += DEPTH) {
        float values[READ_RUN] = {}, weights[READ_RUN];
        x.load(min(corner.row + line, out.m - 1), k + depth, values);
        w.load(min(corner.column + line, out.n - 1), k + depth, weights);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < READ_RUN; i++) {
            xs[depth + i][line] = values[i];
            ws[depth + i][line] = weights[i];
        }
        __syncthreads();
#pragma unroll 2
        for (int d = 0; d < DEPTH; d++) {
#pragma unroll
            for (int i = 0; i < 64; i++) {
                sums[i / 8][i % 8] =
                    fmaf(xs[d][row_of(i / 8)], ws[d][column_of(i % 8)], sums[i / 8][i % 8]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 64; i++) {
        out.store(corner.row + row_of(i / 8), corner.column + column_of(i % 8), sums[i / 8][i % 8]);
    }
}

#define MMA(TYPE)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, "           \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(w[0]), "r"(w[1]))

template <typename T> __device__ void mma(float (&sums)[4], const uint32_t *x, const uint32_t *w) {
    if constexpr (std::is_same_v<T, f16>) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
}

// Tensor cores. A warp has 64 rows x 32 columns.
template <typename T>
__global__ void __launch_bounds__(THREADS, 2)
    gemm_mma(FloatRows x, CodedRows w, const __grid_constant__ Output out) {
    constexpr int PIECES = 4;
    __shared__ uint4 xs[TILE][PIECES + 1], ws[TILE][PIECES + 1];
    const Corner corner(out);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int top = warp / 4 * 64, left = warp % 4 * 32;
    float sums[4][4][4] = {};
    for (int64_t k = 0; k < w.columns; k += PIECES * READ_RUN) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILE * PIECES; i += THREADS) {
            const int line = (i + threadIdx.x) / PIECES, piece = threadIdx.x % PIECES;
            float values[READ_RUN] = {}, weights[READ_RUN];
            x.load(min(corner.row + line, out.m - 1), k + piece * READ_RUN, values);
            w.load(min(corner.column + line, out.n - 1), k + piece * READ_RUN, weights);
            xs[line][piece] = narrow_piece<T>(values);
            ws[line][piece] = narrow_piece<T>(weights);
        }
        __syncthreads();
        uint32_t weights[4][4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            load_matrices(weights[j], shared_address(&ws[left + 8 * j + lane % 8][lane / 8]));
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t values[4];
            load_matrices(values,
                          shared_address(&xs[top + i / 2 * 16 + lane % 16][i % 2 * 2 + lane / 16]));
#pragma unroll
            for (int j = 0; j < 4; j++) {
                mma<T>(sums[i / 2][j], values, weights[j] + i % 2 * 2);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 64; i++) {
        out.store(corner.row + top + i / 16 * 16 + i / 2 % 2 * 8 + lane / 4,
                  corner.column + left + i / 4 % 4 * 8 + lane % 4 * 2 + i % 2,
                  sums[i / 16][i / 4 % 4][i % 4]);
    }
}

Output output_of(const qc_call *call, qc_dtype bias_rounding) {
    const qc_tensor *y = qc_output(call, "y"), *bias = qc_input(call, "bias");
    return {y->data,
            y->dtype,
            call->m,
            call->n,
            input_data<float>(call, "token_norms"),
            input_data<float>(call, "row_scale"),
            bias->data,
            bias->dtype,
            bias_rounding};
}

Launch tiles_of(const qc_call *call) {
    return {unsigned(ceil_div(call->m, TILE) * ceil_div(call->n, TILE)), THREADS};
}

const char *path_for(const qc_call *call, qc_dtype operands) {
    return call->m <= MOST_GEMV_ROWS ? "gemv" : operands == QC_F32 ? "f32-tiles" : "mma";
}

// `operands` is the type to which weights and bias are rounded.
template <typename Rows>
qc_status multiply(const qc_call *call, const Rows &x, const CodedRows &w, qc_dtype operands,
                   qc_error *error) {
    const Output out = output_of(call, operands);
    if (call->m <= MOST_GEMV_ROWS) {
        const dim3 grid(ceil_div(call->n, THREADS / WARP), ceil_div(call->m, GEMV_ROWS));
        return launch(gemv<Rows>, {grid, THREADS}, call->stream, error, x, w, operands, out);
    }
    if constexpr (std::is_same_v<Rows, FloatRows>) {
        if (operands != QC_F32) {
            return launch(operands == QC_F16 ? gemm_mma<f16> : gemm_mma<bf16>, tiles_of(call),
                          call->stream, error, x, w, out);
        }
    }
    return launch(gemm_f32<Rows>, tiles_of(call), call->stream, error, x, w, out);
}

qc_status gemm_packed(const qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    return multiply(call, FloatRows(*x), CodedRows::weights_of(call), x->dtype, error);
}

// gemm_lut's weights, with K contiguous like every other operand.
struct Transposed {
    DeviceArrays arrays;
    uint8_t *codes;

    qc_status fill(const qc_call *call, qc_error *error) {
        TRY(arrays.allocate(
            call, [&] { codes = arrays.take<uint8_t>(call->n * (call->k / 2)); }, error));
        return native_to_stream(call, codes, error);
    }
};

qc_status gemm_lut(const qc_call *call, qc_error *error) {
    const qc_tensor weights = {
        static_cast<const Transposed *>(call->state)->codes, QC_U8, 2, {call->n, call->k / 2}, 0};
    const CodedRows x = {
        {*qc_input(call, "a_packed"), 4}, call->k, input_data<float>(call, "a_centroids"), nullptr};
    const CodedRows w = {{weights, 4}, call->k, input_data<float>(call, "w_centroids"), nullptr};
    return multiply(call, x, w, QC_F32, error);
}

} // namespace

void add_orbit_float_products(KernelTable &table) {
    table.add("orbit", "gemm_packed", gemm_packed,
              [](const qc_call *call) { return path_for(call, qc_input(call, "x")->dtype); });
    set_state_type<Transposed>(table.add(
        "orbit", "gemm_lut", gemm_lut, [](const qc_call *call) { return path_for(call, QC_F32); }));
}
