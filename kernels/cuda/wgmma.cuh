// What all wgmma kernels share: ordering, descriptors, and the operand lists of accumulators.
#ifndef KERNELS_CUDA_WGMMA_CUH
#define KERNELS_CUDA_WGMMA_CUH

#include "kernels/cuda/async.cuh"

constexpr int WARPGROUP = 128;

#if HOPPER_CODE

// Precedes a wgmma whose registers other instructions have touched.
__device__ inline void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> __device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of these registers across a wait or a fence.
template <int COUNT> __device__ inline void pin_registers(float (&values)[COUNT]) {
#pragma unroll
    for (float &value : values) {
        asm volatile("" : "+f"(value)::"memory");
    }
}

template <typename Word, int COUNT> __device__ inline void pin_registers(Word (&values)[COUNT]) {
#pragma unroll
    for (Word &value : values) {
        asm volatile("" : "+r"(value)::"memory");
    }
}

template <int REGISTERS> __device__ inline void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ inline void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

constexpr int DESCRIPTOR_UNIT = 16; // adding 1 to a descriptor moves it on by that many bytes

// A K-major operand with rows of 128 bytes, in which 16-byte chunk c of row r lies at c ^ (r % 8).
// The tile is aligned to 1024 bytes.
__device__ inline uint64_t swizzled_descriptor(uint32_t address) {
    constexpr uint64_t unused_leading_offset = 1, eight_rows = 1024 >> 4, swizzle_128 = 1;
    return (address & 0x3ffff) >> 4 | unused_leading_offset << 16 | eight_rows << 32 |
           swizzle_128 << 62;
}

// An m64nN instruction has N / 2 accumulators in each thread. They are its first asm operands:
// "{" WGMMA_NAMES_16 "}" in the text, and WGMMA_OPERANDS_16("+f", d, 0) in the outputs.
#define WGMMA_NAMES_4 "%0, %1, %2, %3"
#define WGMMA_NAMES_8 WGMMA_NAMES_4 ", %4, %5, %6, %7"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_24 WGMMA_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_NAMES_32 WGMMA_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_40 WGMMA_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_NAMES_48 WGMMA_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES_52 WGMMA_NAMES_48 ", %48, %49, %50, %51"
#define WGMMA_NAMES_56 WGMMA_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_NAMES_64 WGMMA_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_68 WGMMA_NAMES_64 ", %64, %65, %66, %67"
#define WGMMA_NAMES_72 WGMMA_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_NAMES_80 WGMMA_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_NAMES_88 WGMMA_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WGMMA_NAMES_96 WGMMA_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_NAMES_104 WGMMA_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WGMMA_NAMES_112 WGMMA_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_NAMES_120 WGMMA_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WGMMA_NAMES_128 WGMMA_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA_OPERANDS_4(c, d, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define WGMMA_OPERANDS_8(c, d, i) WGMMA_OPERANDS_4(c, d, i), WGMMA_OPERANDS_4(c, d, (i) + 4)
#define WGMMA_OPERANDS_16(c, d, i) WGMMA_OPERANDS_8(c, d, i), WGMMA_OPERANDS_8(c, d, (i) + 8)
#define WGMMA_OPERANDS_24(c, d, i) WGMMA_OPERANDS_16(c, d, i), WGMMA_OPERANDS_8(c, d, (i) + 16)
#define WGMMA_OPERANDS_32(c, d, i) WGMMA_OPERANDS_16(c, d, i), WGMMA_OPERANDS_16(c, d, (i) + 16)
#define WGMMA_OPERANDS_48(c, d, i) WGMMA_OPERANDS_32(c, d, i), WGMMA_OPERANDS_16(c, d, (i) + 32)
#define WGMMA_OPERANDS_52(c, d, i) WGMMA_OPERANDS_48(c, d, i), WGMMA_OPERANDS_4(c, d, (i) + 48)
#define WGMMA_OPERANDS_56(c, d, i) WGMMA_OPERANDS_48(c, d, i), WGMMA_OPERANDS_8(c, d, (i) + 48)
#define WGMMA_OPERANDS_64(c, d, i) WGMMA_OPERANDS_32(c, d, i), WGMMA_OPERANDS_32(c, d, (i) + 32)
#define WGMMA_OPERANDS_68(c, d, i) WGMMA_OPERANDS_64(c, d, i), WGMMA_OPERANDS_4(c, d, (i) + 64)
#define WGMMA_OPERANDS_72(c, d, i) WGMMA_OPERANDS_64(c, d, i), WGMMA_OPERANDS_8(c, d, (i) + 64)
#define WGMMA_OPERANDS_80(c, d, i) WGMMA_OPERANDS_64(c, d, i), WGMMA_OPERANDS_16(c, d, (i) + 64)
#define WGMMA_OPERANDS_88(c, d, i) WGMMA_OPERANDS_80(c, d, i), WGMMA_OPERANDS_8(c, d, (i) + 80)
#define WGMMA_OPERANDS_96(c, d, i) WGMMA_OPERANDS_64(c, d, i), WGMMA_OPERANDS_32(c, d, (i) + 64)
#define WGMMA_OPERANDS_128(c, d, i) WGMMA_OPERANDS_64(c, d, i), WGMMA_OPERANDS_64(c, d, (i) + 64)

#endif
#endif
