// A sym4, GPTQ or DASH-Q layer in its checkpoint's own layout, read one weight at a time.
// All three are (code - zero) * scale, and the tiled kernels never tell them apart.
#ifndef KERNELS_CUDA_GROUPED_SOURCE_CUH
#define KERNELS_CUDA_GROUPED_SOURCE_CUH

#include "kernels/cuda/codec/gptq_zeros.cuh"
#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/gpu.cuh"

enum class Format {
    SYM4,
    GPTQ,
    DASHQ
};

inline int element_bytes(qc_dtype dtype) {
    return dtype == QC_F16 || dtype == QC_BF16 ? 2 : 4;
}

// 0 for an absent tensor.
inline int64_t element_count(const qc_tensor *tensor) {
    int64_t count = tensor->dtype != QC_NONE;
    for (int axis = 0; axis < tensor->rank; axis++) {
        count *= tensor->shape[axis];
    }
    return count;
}

__device__ inline float round_to(qc_dtype dtype, float value) {
    return dtype == QC_F32   ? value
           : dtype == QC_F16 ? widen(narrow<f16>(value))
                             : widen(narrow<bf16>(value));
}

struct Source {
    static constexpr int SYM4_ZERO = 8;

    Format format;
    ZeroRule zero_rule;
    int bits;
    int64_t n, k, group_size;
    qc_dtype dtype; // of x
    qc_dtype scale_dtype, zero_dtype, bias_dtype;
    int64_t groups;                                    // elements of `scales`
    const void *codes, *scales, *zeros, *g_idx, *bias; // the last three may be NULL

    // The type that the format rounds its scales and its weights to.
    __host__ __device__ qc_dtype weight_dtype() const {
        return format == Format::DASHQ ? dtype : scale_dtype;
    }

    // Unsigned in every format: sym4's is moved up by SYM4_ZERO.
    __device__ uint32_t code(int64_t column, int64_t input) const {
        const auto *words = static_cast<const uint32_t *>(codes);
        const uint32_t top = (1u << bits) - 1;
        if (format == Format::GPTQ) {
            const uint32_t *word = words + input * bits / 32 * n + column;
            const int shift = input * bits % 32;
            return __funnelshift_r(word[0], shift + bits > 32 ? word[n] : 0, shift) & top;
        }
        const int per_word = 32 / bits;
        const int64_t index = column * k + input;
        const uint32_t field = words[index / per_word] >> (index % per_word * bits) & top;
        return format == Format::SYM4 ? field ^ SYM4_ZERO : field;
    }

    // The index into `scales`.
    __device__ int64_t group(int64_t column, int64_t input) const {
        if (format != Format::GPTQ) {
            return (column * k + input) / group_size;
        }
        return (g_idx ? static_cast<const int32_t *>(g_idx)[input] : input / group_size) * n +
               column;
    }

    __device__ float scale(int64_t group) const {
        return round_to(weight_dtype(), load_float(scales, scale_dtype, group));
    }

    __device__ float zero(int64_t group) const {
        if (format == Format::GPTQ) {
            // Rows of qzeros end on a word, so together they are one stream.
            return zero_rule.read(static_cast<const uint32_t *>(zeros), group);
        }
        return format == Format::SYM4 ? SYM4_ZERO
                                      : round_to(dtype, load_float(zeros, zero_dtype, group));
    }

    // Bit for bit the reference's dequantized weight.
    __device__ float weight(int64_t column, int64_t input) const {
        const int64_t index = group(column, input);
        const float steps = round_to(weight_dtype(), code(column, input) - zero(index));
        return round_to(weight_dtype(), __fmul_rn(steps, scale(index)));
    }

    __device__ float bias_of(int64_t column) const {
        const float value = bias ? load_float(bias, bias_dtype, column) : 0.0f;
        return format == Format::DASHQ ? round_to(dtype, value) : value;
    }
};

#endif
