// The tensor-core product of sm_80 for 16-bit floats: d += a * b, with a 16 x 16 and b 16 x 8.
#ifndef KERNELS_CUDA_MMA_CUH
#define KERNELS_CUDA_MMA_CUH

#include "kernels/cuda/dtype.cuh"

#define DEFINE_MMA(T, type)                                                                        \
    __device__ inline void mma(T, float(&d)[4], const uint32_t *a, const uint32_t *b) {            \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "       \
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                   \
    }

DEFINE_MMA(f16, "f16")
DEFINE_MMA(bf16, "bf16")

#endif
