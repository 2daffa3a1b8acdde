// What `prepare` has to know of a layer's values before it can choose how to keep them.
#ifndef KERNELS_CUDA_GROUPWISE_SURVEY_CUH
#define KERNELS_CUDA_GROUPWISE_SURVEY_CUH

#include "kernels/cuda/groupwise/reader.cuh"

struct Bias {
    const void *data; // may be NULL
    qc_dtype dtype, step_dtype;

    __device__ float of(int64_t column) const {
        return data ? round_to(step_dtype, load_float(data, dtype, column)) : 0.0f;
    }
};

// The range of some finite magnitudes that are not 0, in two words that start from 0 and only grow.
struct Magnitudes {
    uint32_t largest_bits, inverted_least_bits;

    __device__ void add(float value) {
        if (isfinite(value) && value != 0) {
            const uint32_t bits = __float_as_uint(fabsf(value));
            largest_bits = max(largest_bits, bits);
            inverted_least_bits = max(inverted_least_bits, ~bits);
        }
    }

    float largest() const {
        return float_of(largest_bits);
    }

    float least() const {
        return largest_bits ? float_of(~inverted_least_bits) : INFINITY;
    }

  private:
    static float float_of(uint32_t bits) {
        float value;
        memcpy(&value, &bits, sizeof value);
        return value;
    }
};

// Every member is made of words that start from 0 and only grow.
struct Survey {
    Magnitudes scales, minima;
    uint32_t has_odd_scales; // some scale is not finite
    uint32_t has_own_zeros;  // some zero point is not the usual one
    uint32_t has_wide_bias;  // x's type cannot hold some bias
};

// The zero point of a symmetric layer.
inline float usual_zero(const layer_layout &layout) {
    const layout_field &zero = layout.fields[ROLE_ZERO];
    return zero.kind == FIELD_CONSTANT ? zero.constant : ldexpf(1.0f, layout.dims.bits - 1);
}

template <typename Reader>
__global__ void survey_layer(const __grid_constant__ Reader reader, Bias bias, float usual_zero,
                             Survey *survey) {
    const layer_dims &dims = reader.layout.dims;
    const layout_field &scales = reader.layout.fields[ROLE_SCALE];
    Survey own = {};
    FOR_EACH(column, dims.n) {
        own.has_wide_bias |= round_to(dims.dtype, bias.of(column)) != bias.of(column);
    }
    FOR_EACH(index, scales.rows * scales.columns) {
        const Group group = reader.group({index % scales.rows, index / scales.rows});
        own.scales.add(group.scale);
        own.minima.add(group.minimum);
        own.has_odd_scales |= !isfinite(group.scale);
        own.has_own_zeros |= group.zero != usual_zero;
    }
    uint32_t words[sizeof own / sizeof(uint32_t)];
    memcpy(words, &own, sizeof own);
    uint32_t *total = reinterpret_cast<uint32_t *>(survey);
#pragma unroll
    for (const uint32_t word : words) {
        const uint32_t most = __reduce_max_sync(ALL_LANES, word);
        if (threadIdx.x % WARP == 0 && most > 0) {
            atomicMax(total, most);
        }
        total++;
    }
}

// Adds a layer to a survey in device memory.
inline qc_status add_to_survey(const Source &source, const Bias &bias, Survey *survey, void *stream,
                               qc_error *error) {
    // Every warp ends with atomics on the same few words, so there are few warps.
    constexpr int64_t most_threads = 1 << 17;
    const layout_field &scales = source.layout.fields[ROLE_SCALE];
    const int64_t work = max(scales.rows * scales.columns, source.layout.dims.n);
    return with_reader(source, [&](auto reader) {
        return launch(survey_layer<decltype(reader)>, each_of(min(work, most_threads)), stream,
                      error, reader, bias, usual_zero(source.layout), survey);
    });
}

#endif
