// The float types on the device: conversion, and the step from a qc_dtype to a C++ type.
#ifndef KERNELS_CUDA_DTYPE_CUH
#define KERNELS_CUDA_DTYPE_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <quantcheck/kernel.h>

using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr float LARGEST_F16 = 65504.0f;

__device__ inline float widen(float value) {
    return value;
}

__device__ inline float widen(f16 value) {
    return __half2float(value);
}

__device__ inline float widen(bf16 value) {
    return __bfloat162float(value);
}

// To nearest, ties to even, subnormals kept.
template <typename T> __device__ inline T narrow(float value) {
    return T(value);
}

// Two 16-bit values in one word, the first lowest.
template <typename T> __device__ inline uint32_t narrow_pair(float low, float high);

template <> __device__ inline uint32_t narrow_pair<f16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <> __device__ inline uint32_t narrow_pair<bf16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// __byte_perm without its masking: a selector with its top bit set gives that byte's sign.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// For tensors off the hot path, whose type is then no reason for another instantiation.
__device__ inline float load_float(const void *data, qc_dtype dtype, int64_t index) {
    if (dtype == QC_F32) {
        return static_cast<const float *>(data)[index];
    }
    return dtype == QC_F16 ? widen(static_cast<const f16 *>(data)[index])
                           : widen(static_cast<const bf16 *>(data)[index]);
}

__device__ inline void store_float(void *data, qc_dtype dtype, int64_t index, float value) {
    if (dtype == QC_F32) {
        static_cast<float *>(data)[index] = value;
    } else if (dtype == QC_F16) {
        static_cast<f16 *>(data)[index] = narrow<f16>(value);
    } else {
        static_cast<bf16 *>(data)[index] = narrow<bf16>(value);
    }
}

__device__ inline float round_to(qc_dtype dtype, float value) {
    if (dtype == QC_F32) {
        return value;
    }
    return dtype == QC_F16 ? widen(narrow<f16>(value)) : widen(narrow<bf16>(value));
}

// The module does not link the library, so it cannot call qc_dtype_bytes.
inline int element_bytes(qc_dtype dtype) {
    switch (dtype) {
    case QC_U8:
    case QC_I8:
    case QC_E4M3:
    case QC_E8M0:
        return sizeof(uint8_t);
    case QC_F16:
    case QC_BF16:
        return sizeof(f16);
    case QC_F32:
    case QC_I32:
        return sizeof(float);
    case QC_F64:
    case QC_I64:
        return sizeof(double);
    case QC_NONE:
        break;
    }
    return 0;
}

// 0 for an absent tensor.
inline int64_t element_count(const qc_tensor *tensor) {
    int64_t count = tensor->dtype != QC_NONE;
    for (int axis = 0; axis < tensor->rank; axis++) {
        count *= tensor->shape[axis];
    }
    return count;
}

// Calls `body` with a value of the type: with_float_type(dtype, [&](auto t) { f<decltype(t)>(); })
template <typename Body> auto with_half_type(qc_dtype dtype, Body body) {
    return dtype == QC_F16 ? body(f16{}) : body(bf16{});
}

template <typename Body> auto with_float_type(qc_dtype dtype, Body body) {
    return dtype == QC_F32 ? body(float{}) : with_half_type(dtype, body);
}

template <typename T = void> const T *input_data(const qc_call *call, const char *name) {
    return static_cast<const T *>(qc_input(call, name)->data);
}

template <typename T = void> T *output_data(const qc_call *call, const char *name) {
    return static_cast<T *>(qc_output(call, name)->data);
}

#endif
