// gemm_lut and gemm_packed. Both decode their operands as they go, and sum in f32 in a fixed order.
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/coded_rows.cuh"
#include "kernels/cuda/orbit/layout.cuh"
#include "kernels/cuda/prepared.cuh"

namespace {

constexpr int THREADS = 256, GEMV_ROWS = 4, MOST_GEMV_ROWS = 32, TILE = 128;
constexpr int MMA_ROWS = 64, MMA_COLUMNS = 32, MMA_WARPS = 16;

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
        const float shift = bias ? load_float(bias, bias_type, column) : 0.0f;
        value += round_to(bias_rounding, shift);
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
    gemv(Rows x, CodedRows w, const __grid_constant__ Output out) {
    const int64_t column = int64_t{blockIdx.x} * (THREADS / WARP) + threadIdx.x / WARP;
    const int first_row = blockIdx.y * GEMV_ROWS, lane = threadIdx.x % WARP;
    float sums[GEMV_ROWS] = {};
    for (int64_t k = lane * READ_RUN; k < w.columns && column < out.n; k += WARP * READ_RUN) {
        float weights[READ_RUN];
        w.load(column, k, weights);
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
        float sum = sums[row];
        for (int step = 1; step < WARP; step *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, step);
        }
        if (lane == 0) {
            out.store(first_row + row, column, sum);
        }
    }
}

struct Corner {
    int64_t row, column;

    __device__ Corner(const Output &out, int rows, int columns) {
        const unsigned across = ceil_div(out.n, columns);
        row = int64_t{blockIdx.x / across} * rows;
        column = int64_t{blockIdx.x % across} * columns;
    }
};

// f32 arithmetic. A thread has 8 x 8 sums: two fours of rows by two fours of columns.
template <typename Rows>
__global__ void __launch_bounds__(THREADS, 2)
    gemm_f32(Rows x, CodedRows w, const __grid_constant__ Output out) {
    constexpr int DEPTH = THREADS / TILE * READ_RUN;
    __shared__ __align__(16) float xs[DEPTH][TILE], ws[DEPTH][TILE];
    const Corner corner(out, TILE, TILE);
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

// Eight 16-bit values as they are stored, from a row at any alignment.
__device__ uint4 gather_piece(const FloatRows &x, int64_t row, int64_t first) {
    uint4 piece = {};
#pragma unroll 1
    for (int64_t i = min(first + READ_RUN, x.columns) - 1; i >= first; i--) {
        const uint32_t element = static_cast<const uint16_t *>(x.data)[row * x.columns + i];
        piece = {piece.x << 16 | element, __funnelshift_l(piece.x, piece.y, 16),
                 __funnelshift_l(piece.y, piece.z, 16), __funnelshift_l(piece.z, piece.w, 16)};
    }
    return piece;
}

// The same columns of every eighth row; zeros outside the matrix.
__device__ void load_pieces(const FloatRows &x, int64_t row, int64_t rows, int64_t first,
                            uint4 (&pieces)[4]) {
    if (x.columns % READ_RUN != 0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pieces[i] = row + 8 * i < rows ? gather_piece(x, row + 8 * i, first) : uint4{};
        }
        return;
    }
    const uint4 *from = static_cast<const uint4 *>(x.data) + (row * x.columns + first) / READ_RUN;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pieces[i] = row + 8 * i < rows && first < x.columns ? from[i * x.columns] : uint4{};
    }
}

// Tensor cores, on the transposed product. A block takes 32 columns of 64 rows, and its warps split
// K. A lane brings the same run of 8 inputs of both operands, so neither needs shared memory.
template <typename T>
__global__ void __launch_bounds__(MMA_WARPS *WARP)
    gemm_mma(FloatRows x, CodedRows w, const __grid_constant__ Output out) {
    const Corner corner(out, MMA_ROWS, MMA_COLUMNS);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int rows = int(min(out.m - corner.row, int64_t{MMA_ROWS}));
    float sums[MMA_ROWS / 8][2][4] = {};
    const auto column_of = [&](int i) { return min(corner.column + 8 * i + lane / 4, out.n - 1); };
    constexpr int STEP = MMA_WARPS * 4 * READ_RUN;
    const int own_k = lane % 4 * READ_RUN;
    RunWords words[4];
    float norms[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        words[i] = w.fetch(column_of(i), warp * 4 * READ_RUN + own_k);
        norms[i] = w.norm_of(column_of(i));
    }
#pragma unroll 1
    for (int64_t start = warp * 4 * READ_RUN; start < w.columns; start += STEP) {
        const int64_t k = start + own_k;
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float values[READ_RUN];
            w.decode(words[i], norms[i], k, values);
            weights[i] = narrow_piece<T>(values);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            words[i] = w.fetch(column_of(i), k + STEP);
        }
#pragma unroll
        for (int top = 0; top < MMA_ROWS && top < rows; top += 32) {
            uint4 pieces[4];
            load_pieces(x, corner.row + top + lane / 4, out.m, k, pieces);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const uint4 &upper = weights[i % 2 * 2], &lower = weights[i % 2 * 2 + 1],
                            &piece = pieces[i / 2];
                const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y,
                                      upper.z, lower.z, upper.w, lower.w};
                const uint32_t b[] = {piece.x, piece.y, piece.z, piece.w};
                mma(T{}, sums[top / 8 + i / 2][i % 2], a, b);
                mma(T{}, sums[top / 8 + i / 2][i % 2], a + 4, b + 2);
            }
        }
    }
    __shared__ float parts[MMA_WARPS][16][MMA_COLUMNS + 4];
#pragma unroll
    for (int row = 0; row < MMA_ROWS && row < rows; row += 16) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 16; i++) {
            parts[warp][i / 8 * 8 + lane % 4 * 2 + i % 2][i / 2 % 4 * 8 + lane / 4] =
                sums[row / 8 + i / 8][i / 4 % 2][i % 4];
        }
        __syncthreads();
        float sum = 0;
        for (const auto &part : parts) {
            sum += part[warp][lane];
        }
        out.store(corner.row + row + warp, corner.column + lane, sum);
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

unsigned tiles_of(const qc_call *call, int rows, int columns) {
    return ceil_div(call->m, rows) * ceil_div(call->n, columns);
}

const char *f32_path(const qc_call *call) {
    return call->m <= MOST_GEMV_ROWS ? "gemv" : "f32-tiles";
}

template <typename Rows>
qc_status multiply_in_f32(const qc_call *call, const Rows &x, const CodedRows &w, qc_error *error) {
    const Output out = output_of(call, QC_F32);
    if (call->m <= MOST_GEMV_ROWS) {
        const dim3 grid(ceil_div(call->n, THREADS / WARP), ceil_div(call->m, GEMV_ROWS));
        return launch(gemv<Rows>, {grid, THREADS}, call->stream, error, x, w, out);
    }
    return launch(gemm_f32<Rows>, {tiles_of(call, TILE, TILE), THREADS}, call->stream, error, x, w,
                  out);
}

qc_status gemm_packed(const qc_call *call, qc_error *error) {
    const FloatRows x(*qc_input(call, "x"));
    const CodedRows w = CodedRows::weights_of(call);
    if (x.dtype == QC_F32) {
        return multiply_in_f32(call, x, w, error);
    }
    return launch(x.dtype == QC_F16 ? gemm_mma<f16> : gemm_mma<bf16>,
                  {tiles_of(call, MMA_ROWS, MMA_COLUMNS), MMA_WARPS * WARP}, call->stream, error, x,
                  w, output_of(call, x.dtype));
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
    return multiply_in_f32(call, x, w, error);
}

} // namespace

void add_orbit_float_products(KernelTable &table) {
    table.add("orbit", "gemm_packed", gemm_packed,
              [](const qc_call *call) { return call->dtype == QC_F32 ? f32_path(call) : "mma"; });
    add_prepared<Transposed, gemm_lut>(table, "orbit", "gemm_lut", f32_path);
}
