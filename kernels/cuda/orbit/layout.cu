// The operations that move codes without arithmetic: pack, unpack, to_gemm_layout, expand_int8.
#include "kernels/cuda/codec/stream.cuh"
#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/module.cuh"
#include "kernels/cuda/orbit/layout.cuh"

namespace {

constexpr int TILE = 128, THREADS = 256, PIECES_PER_ROW = TILE / 16;
constexpr int PASSES = TILE * PIECES_PER_ROW / THREADS;

// Stores the bytes that lie before `count`.
__device__ void store_bytes(uint8_t *row, int64_t first, int64_t count, uint4 bytes) {
    if (first + 16 <= count && reinterpret_cast<uintptr_t>(row + first) % 16 == 0) {
        *reinterpret_cast<uint4 *>(row + first) = bytes;
        return;
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
        if (first + i < count) {
            row[first + i] = static_cast<uint8_t>((&bytes.x)[i / 4] >> i % 4 * 8);
        }
    }
}

// Transposes a matrix of bytes. Given a table, it writes the entries of each byte's two codes.
template <bool EXPANDS>
__global__ void __launch_bounds__(THREADS)
    transpose(const uint8_t *from, int64_t rows, int64_t columns, const uint4 *table, uint8_t *to) {
    constexpr int RUN = EXPANDS ? 8 : 16; // rows that fill one store
    __shared__ __align__(16) uint32_t tile[TILE][TILE / 4];
    const unsigned tiles_across = ceil_div(columns, TILE);
    const int64_t first_row = int64_t{blockIdx.x / tiles_across} * TILE;
    const int64_t first_column = int64_t{blockIdx.x % tiles_across} * TILE;
    const int piece = threadIdx.x % PIECES_PER_ROW, line = threadIdx.x / PIECES_PER_ROW;
    const uint4 entries = EXPANDS ? *table : uint4{};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int row = pass * (TILE / PASSES) + line;
        reinterpret_cast<uint4 *>(tile[row])[piece ^ row / RUN % PIECES_PER_ROW] = load_bytes(
            from + min(first_row + row, rows - 1) * columns, first_column + 16 * piece, columns);
    }
    __syncthreads();
    // A thread turns 16 rows of 4 columns, in runs that put neighbours' stores side by side.
    const auto row_of = [&](int i) { return (i / RUN * PIECES_PER_ROW + piece) * RUN + i % RUN; };
    uint32_t words[16];
#pragma unroll
    for (int i = 0; i < 16; i++) {
        words[i] = tile[row_of(i)][line ^ 4 * piece];
    }
#pragma unroll 1
    for (int byte = 0; byte < 4 && first_column + 4 * line + byte < columns; byte++) {
        const auto four = [&](int i) {
            return __byte_perm(__byte_perm(words[i], words[i + 1], 0x40 + 0x11 * byte),
                               __byte_perm(words[i + 2], words[i + 3], 0x40 + 0x11 * byte), 0x5410);
        };
        const int64_t column = first_column + 4 * line + byte;
#pragma unroll
        for (int i = 0; i < 16; i += RUN) {
            const int64_t first = first_row + row_of(i);
            if constexpr (EXPANDS) {
                const uint2 low = look_up(entries, four(i)), high = look_up(entries, four(i + 4));
                store_bytes(to + column * 2 * rows, 2 * first, 2 * rows,
                            {low.x, low.y, high.x, high.y});
            } else {
                store_bytes(to + column * rows, first, rows, {four(0), four(4), four(8), four(12)});
            }
        }
    }
}

template <bool EXPANDS>
qc_status launch_transpose(const qc_call *call, const char *input, int64_t rows, int64_t columns,
                           uint8_t *to, qc_error *error) {
    const unsigned tiles = ceil_div(rows, TILE) * ceil_div(columns, TILE);
    return launch(transpose<EXPANDS>, {tiles, THREADS}, call->stream, error,
                  input_data<uint8_t>(call, input), rows, columns,
                  input_data<uint4>(call, "w_table"), to);
}

qc_status to_gemm_layout(const qc_call *call, qc_error *error) {
    return launch_transpose<false>(call, "packed", call->n, call->k / 2,
                                   output_data<uint8_t>(call, "native"), error);
}

qc_status expand_int8(const qc_call *call, qc_error *error) {
    return launch_transpose<true>(call, "w_native", call->k / 2, call->n,
                                  output_data<uint8_t>(call, "w_int8"), error);
}

qc_status pack(const qc_call *call, qc_error *error) {
    return pack_codes(call, input_data<uint8_t>(call, "codes"), qc_input(call, "codes")->shape[0],
                      {*qc_output(call, "packed"), call->bits}, error);
}

qc_status unpack(const qc_call *call, qc_error *error) {
    return unpack_codes(call, {*qc_input(call, "packed"), call->bits}, error);
}

} // namespace

qc_status native_to_stream(const qc_call *call, uint8_t *stream, qc_error *error) {
    return launch_transpose<false>(call, "w_native", call->k / 2, call->n, stream, error);
}

void add_orbit_layouts(KernelTable &table) {
    table.add("orbit", "pack", pack, ONLY_PATH("stream"));
    table.add("orbit", "unpack", unpack, ONLY_PATH("stream"));
    table.add("orbit", "to_gemm_layout", to_gemm_layout, ONLY_PATH("tiles"));
    table.add("orbit", "expand_int8", expand_int8, ONLY_PATH("tiles"));
}
