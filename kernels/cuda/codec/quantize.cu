// The second pass of a two-pass quantizer, which is the same for every format.
#include "kernels/cuda/codec/quantize.cuh"

namespace {

struct Coder {
    Groups groups;
    const Fit *fits;
    IndexDivisor by_row, by_group;

    __device__ uint32_t code(int64_t index) const {
        const int64_t row = by_row.quotient(index), column = index - row * groups.coded_columns;
        if (row >= groups.rows) {
            return 0;
        }
        const Fit fit = fits[row * groups.per_row + by_group.quotient(column)];
        const float weight = column < groups.columns ? load_float(groups.weights, groups.dtype,
                                                                  row * groups.columns + column)
                                                     : 0.0f;
        return code_of(__fdiv_rn(weight, fit.scale), fit) ^ fit.flip;
    }

    __device__ uint4 run(int64_t first) const {
        const int64_t row = by_row.quotient(first), column = first - row * groups.coded_columns;
        const int64_t group = by_group.quotient(column), source = row * groups.columns + column;
        if (row < groups.rows && source % 8 == 0 && column + WRITE_RUN <= groups.columns &&
            column - group * groups.size + WRITE_RUN <= groups.size) {
            float weights[WRITE_RUN];
            load_floats(groups.weights, groups.dtype, source, weights);
            return codes_of(weights, fits[row * groups.per_row + group]);
        }
        uint4 codes = {};
#pragma unroll 1
        for (int i = 0; i < WRITE_RUN; i++) {
            codes = {__funnelshift_r(codes.x, codes.y, 8), __funnelshift_r(codes.y, codes.z, 8),
                     __funnelshift_r(codes.z, codes.w, 8),
                     __funnelshift_r(codes.w, code(first + i), 8)};
        }
        return codes;
    }
};

__global__ void __launch_bounds__(WRITER_THREADS) code_chunks(Coder coder, CodeStream to) {
    to.write(blockIdx.x, coder.run(int64_t{blockIdx.x} * WRITER_CODES + threadIdx.x * WRITE_RUN));
}

} // namespace

qc_status code_groups(const qc_call *call, const Groups &groups, const Fit *fits,
                      const CodeStream &to, qc_error *error) {
    const Coder coder = {groups, fits, IndexDivisor(groups.coded_columns),
                         IndexDivisor(groups.size)};
    const unsigned chunks = ceil_div(groups.rows * groups.coded_columns, WRITER_CODES);
    return launch(code_chunks, {chunks, WRITER_THREADS}, call->stream, error, coder, to);
}
