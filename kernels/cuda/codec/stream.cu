#include "kernels/cuda/codec/stream.cuh"

namespace {

constexpr int PACK_CHUNKS = 2, UNPACK_RUNS = 4, UNPACK_THREADS = 256;

__global__ void __launch_bounds__(WRITER_THREADS)
    pack(const uint8_t *codes, int64_t count, CodeStream to, int32_t *refused) {
    const int64_t first_chunk = int64_t{blockIdx.x} * PACK_CHUNKS;
    uint4 runs[PACK_CHUNKS];
#pragma unroll
    for (int i = 0; i < PACK_CHUNKS; i++) {
        runs[i] =
            load_bytes(codes, (first_chunk + i) * WRITER_CODES + threadIdx.x * WRITE_RUN, count);
    }
#pragma unroll
    for (int i = 0; i < PACK_CHUNKS; i++) {
        if (!codes_fit(runs[i], to.bits)) {
            refuse(refused);
        }
        if (i > 0) {
            __syncthreads();
        }
        to.write(first_chunk + i, runs[i]);
    }
}

__global__ void __launch_bounds__(UNPACK_THREADS)
    unpack(CodeStream from, uint8_t *codes, int64_t count) {
    const auto first_of = [](int run) {
        return ((int64_t{blockIdx.x} * UNPACK_RUNS + run) * UNPACK_THREADS + threadIdx.x) *
               READ_RUN;
    };
    RunWords runs[UNPACK_RUNS];
#pragma unroll
    for (int i = 0; i < UNPACK_RUNS; i++) {
        runs[i] = from.fetch(first_of(i));
    }
#pragma unroll
    for (int i = 0; i < UNPACK_RUNS; i++) {
        const int64_t first = first_of(i);
        const uint2 run = from.decode(runs[i]);
        if (first + READ_RUN <= count) {
            *reinterpret_cast<uint2 *>(codes + first) = run;
            continue;
        }
#pragma unroll 1
        for (int j = 0; first + j < count; j++) {
            codes[first + j] = static_cast<uint8_t>(code_at(run, j));
        }
    }
}

} // namespace

qc_status pack_codes(const qc_call *call, const uint8_t *codes, int64_t count, const CodeStream &to,
                     qc_error *error) {
    const unsigned blocks = ceil_div(count, PACK_CHUNKS * WRITER_CODES);
    return launch(pack, {blocks, WRITER_THREADS}, call->stream, error, codes, count, to,
                  call->refused);
}

qc_status unpack_codes(const qc_call *call, const CodeStream &from, qc_error *error) {
    const qc_tensor *codes = qc_output(call, "codes");
    const unsigned blocks = ceil_div(codes->shape[0], UNPACK_RUNS * UNPACK_THREADS * READ_RUN);
    return launch(unpack, {blocks, UNPACK_THREADS}, call->stream, error, from,
                  static_cast<uint8_t *>(codes->data), codes->shape[0]);
}
