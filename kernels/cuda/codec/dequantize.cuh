// Dequantization of a row-major stream of codes by groups. A format supplies a Decoder:
//
//     Group group<T>(int64_t number) const                      whatever a group's codes share
//     float weight<T>(Group, uint2 codes, int i) const          before the last rounding to T
#ifndef KERNELS_CUDA_CODEC_DEQUANTIZE_CUH
#define KERNELS_CUDA_CODEC_DEQUANTIZE_CUH

#include "kernels/cuda/codec/floats.cuh"
#include "kernels/cuda/codec/stream.cuh"

constexpr int DECODE_THREADS = 256, DECODE_PIECES = 4;

// For groups of whole pieces.
template <typename T, typename Decoder>
__global__ void __launch_bounds__(DECODE_THREADS)
    decode_pieces(CodeStream from, Decoder decoder, IndexDivisor by_group, uint4 *to,
                  int64_t pieces) {
    const int64_t start = int64_t{blockIdx.x} * DECODE_PIECES * DECODE_THREADS + threadIdx.x;
    RunWords runs[DECODE_PIECES];
    typename Decoder::Group groups[DECODE_PIECES];
#pragma unroll
    for (int i = 0; i < DECODE_PIECES; i++) {
        const int64_t first = min(start + i * DECODE_THREADS, pieces - 1) * PER_PIECE<T>;
        runs[i] = from.fetch(first, PER_PIECE<T>);
        groups[i] = decoder.template group<T>(by_group.quotient(first));
    }
#pragma unroll
    for (int i = 0; i < DECODE_PIECES; i++) {
        const uint2 codes = from.decode(runs[i]);
        float weights[PER_PIECE<T>];
#pragma unroll
        for (int j = 0; j < PER_PIECE<T>; j++) {
            weights[j] = decoder.template weight<T>(groups[i], codes, j);
        }
        if (start + i * DECODE_THREADS < pieces) {
            to[start + i * DECODE_THREADS] = narrow_piece<T>(weights);
        }
    }
}

// For the rest. Each row of the stream ends with `padding` codes that are dropped.
template <typename T, typename Decoder>
__global__ void decode_elements(CodeStream from, Decoder decoder, IndexDivisor by_group,
                                IndexDivisor by_row, int64_t padding, T *to, int64_t count) {
    FOR_EACH(i, count) {
        const int64_t index = i + by_row.quotient(i) * padding;
        to[i] = narrow<T>(
            decoder.template weight<T>(decoder.template group<T>(by_group.quotient(index)),
                                       from.decode(from.fetch(index, 1)), 0));
    }
}

// Writes the output "weight", of type T.
template <typename T, typename Decoder>
qc_status dequantize_as(const qc_call *call, const CodeStream &from, const Decoder &decoder,
                        int64_t group_size, int64_t padding, qc_error *error) {
    const qc_tensor *weight = qc_output(call, "weight");
    const int64_t count = weight->shape[0] * weight->shape[1];
    if (group_size % PER_PIECE<T> != 0 || padding != 0) {
        return launch(decode_elements<T, Decoder>, each_of(count), call->stream, error, from,
                      decoder, IndexDivisor(group_size), IndexDivisor(weight->shape[1]), padding,
                      static_cast<T *>(weight->data), count);
    }
    const int64_t pieces = count / PER_PIECE<T>;
    const unsigned blocks = ceil_div(pieces, DECODE_PIECES * DECODE_THREADS);
    return launch(decode_pieces<T, Decoder>, {blocks, DECODE_THREADS}, call->stream, error, from,
                  decoder, IndexDivisor(group_size), static_cast<uint4 *>(weight->data), pieces);
}

template <typename Decoder>
qc_status dequantize_groups(const qc_call *call, const CodeStream &from, const Decoder &decoder,
                            int64_t group_size, int64_t padding, qc_error *error) {
    return with_float_type(qc_output(call, "weight")->dtype, [&](auto type) {
        return dequantize_as<decltype(type)>(call, from, decoder, group_size, padding, error);
    });
}

#endif
