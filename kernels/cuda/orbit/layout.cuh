// What the W4A4 products share with the layout operations: the native layout and the look-up.
#ifndef KERNELS_CUDA_ORBIT_LAYOUT_CUH
#define KERNELS_CUDA_ORBIT_LAYOUT_CUH

#include "kernels/cuda/dtype.cuh"
#include "kernels/cuda/gpu.cuh"

// Turns the input "w_native", u8 [K/2,N], back into the 4-bit stream, u8 [N,K/2].
qc_status native_to_stream(const qc_call *call, uint8_t *stream, qc_error *error);

// prmt and shifts share one pipe, which bounds narrow tiles; a dot product uses another.
__device__ inline uint32_t upper_half(uint32_t word) {
    return __dp2a_lo(word, 0x100u, 0u);
}

// The table's entries for the eight 4-bit codes of a word. prmt picks among eight bytes, so each
// half of the table is asked by the codes' low three bits, and the top bit chooses between them.
__device__ inline uint2 look_up(const uint4 &table, uint32_t codes) {
    const auto four = [&](uint32_t entries, uint32_t halves) {
        return pick_bytes(pick_bytes(table.x, table.y, entries),
                          pick_bytes(table.z, table.w, entries), halves);
    };
    const uint32_t entries = codes & 0x77777777;
    uint32_t tops; // codes - entries, which the compiler would turn into another mask
    asm("sub.u32 %0, %1, %2;" : "=r"(tops) : "r"(codes), "r"(entries));
    const uint32_t halves = (tops >> 1) + 0x32103210;
    return {four(entries, halves), four(upper_half(entries), upper_half(halves))};
}

#endif
