// Floats in 16-byte pieces, the widest access that a thread has.
#ifndef KERNELS_CUDA_CODEC_FLOATS_CUH
#define KERNELS_CUDA_CODEC_FLOATS_CUH

#include "kernels/cuda/codec/divide.cuh"
#include "kernels/cuda/dtype.cuh"

#include <type_traits>

template <typename T> constexpr int PER_PIECE = 16 / sizeof(T);

template <typename T> __device__ inline void widen_piece(uint4 piece, float *values) {
    const T *elements = reinterpret_cast<const T *>(&piece);
#pragma unroll
    for (int i = 0; i < PER_PIECE<T>; i++) {
        if constexpr (std::is_same_v<T, bf16>) { // one instruction, where `widen` can take two
            const uint32_t pair = (&piece.x)[i / 2];
            values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
        } else {
            values[i] = widen(elements[i]);
        }
    }
}

template <typename T> __device__ inline uint4 narrow_piece(const float *values) {
    if constexpr (sizeof(T) == 4) {
        return {__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]),
                __float_as_uint(values[3])};
    } else {
        return {narrow_pair<T>(values[0], values[1]), narrow_pair<T>(values[2], values[3]),
                narrow_pair<T>(values[4], values[5]), narrow_pair<T>(values[6], values[7])};
    }
}

template <typename T, int COUNT>
__device__ inline void load_pieces(const void *data, int64_t first, float (&values)[COUNT]) {
    const uint4 *pieces = reinterpret_cast<const uint4 *>(static_cast<const T *>(data) + first);
#pragma unroll
    for (int i = 0; i < COUNT / PER_PIECE<T>; i++) {
        widen_piece<T>(pieces[i], values + i * PER_PIECE<T>);
    }
}

// `first` is a multiple of 8.
template <int COUNT>
__device__ inline void load_floats(const void *data, qc_dtype dtype, int64_t first,
                                   float (&values)[COUNT]) {
    if (dtype == QC_F32) {
        load_pieces<float>(data, first, values);
    } else if (dtype == QC_F16) {
        load_pieces<f16>(data, first, values);
    } else {
        load_pieces<bf16>(data, first, values);
    }
}

__device__ inline void store_floats(void *data, qc_dtype dtype, int64_t first,
                                    const float (&values)[8]) {
    uint4 *pieces = static_cast<uint4 *>(data);
    if (dtype == QC_F32) {
        pieces[first / 4] = narrow_piece<float>(values);
        pieces[first / 4 + 1] = narrow_piece<float>(values + 4);
    } else {
        pieces[first / 8] =
            dtype == QC_F16 ? narrow_piece<f16>(values) : narrow_piece<bf16>(values);
    }
}

// A row-major matrix of any width, in runs of 8. Columns past the end read as zeros.
struct FloatRows {
    void *data;
    qc_dtype dtype;
    int64_t columns;

    explicit FloatRows(const qc_tensor &tensor)
        : data(tensor.data), dtype(tensor.dtype), columns(tensor.shape[1]) {}

    // Of a row that fits in shared memory.
    __device__ int row_bytes() const {
        return int(columns) * (dtype == QC_F32 ? 4 : 2);
    }

    __device__ void load(int64_t row, int64_t first, float (&values)[8]) const {
        if (columns % 8 == 0 && first < columns) {
            load_floats(data, dtype, row * columns + first, values);
            return;
        }
#pragma unroll 1
        for (int64_t column = first; column < first + 8; column++) {
            values[0] = column < columns ? load_float(data, dtype, row * columns + column) : 0.0f;
            cycle<1>(values);
        }
    }

    // The whole block writes a row.
    template <typename ValueAt> __device__ void store(int64_t row, ValueAt value_at) const {
        if (columns % 8 != 0) {
            for (int64_t i = threadIdx.x; i < columns; i += blockDim.x) {
                store_float(data, dtype, row * columns + i, value_at(i));
            }
            return;
        }
        for (int64_t first = 8 * threadIdx.x; first < columns; first += 8 * blockDim.x) {
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                values[i] = value_at(first + i);
            }
            store_floats(data, dtype, row * columns + first, values);
        }
    }
};

template <typename T> __device__ inline float round_to(float value) {
    if constexpr (sizeof(T) == 2) {
        // The packed conversion runs at full rate; the single one does not.
        const uint32_t pair = narrow_pair<T>(value, 0);
        return widen(reinterpret_cast<const T &>(pair));
    } else {
        return value;
    }
}

#endif
