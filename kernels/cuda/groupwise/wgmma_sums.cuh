// A tile's f32 sums in the registers of the Hopper kernel, and the instructions that add to them.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_SUMS_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_SUMS_CUH

#include "kernels/cuda/groupwise/wgmma_job.cuh"

#if HOPPER_CODE

#define DEFINE_WGMMA(T, type, rows, count, a_names, b_and_adds)                                    \
    template <bool ADDS>                                                                           \
    __device__ void wgmma(T, float(&d)[count], const uint32_t *a, uint64_t b) {                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type            \
                     " {" WGMMA_NAMES_##count "}, {" a_names "}, " b_and_adds ", 1, 1, 0;"         \
                     : WGMMA_OPERANDS_##count("+f", d, 0)                                          \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADDS}));        \
    }

#define DEFINE_WGMMAS(...)                                                                         \
    DEFINE_WGMMA(f16, "f16", __VA_ARGS__)                                                          \
    DEFINE_WGMMA(bf16, "bf16", __VA_ARGS__)

DEFINE_WGMMAS(16, 8, "%8, %9, %10, %11", "%12, %13")
DEFINE_WGMMAS(32, 16, "%16, %17, %18, %19", "%20, %21")
DEFINE_WGMMAS(48, 24, "%24, %25, %26, %27", "%28, %29")
DEFINE_WGMMAS(64, 32, "%32, %33, %34, %35", "%36, %37")
DEFINE_WGMMAS(96, 48, "%48, %49, %50, %51", "%52, %53")
DEFINE_WGMMAS(104, 52, "%52, %53, %54, %55", "%56, %57")
DEFINE_WGMMAS(112, 56, "%56, %57, %58, %59", "%60, %61")
DEFINE_WGMMAS(128, 64, "%64, %65, %66, %67", "%68, %69")
DEFINE_WGMMAS(136, 68, "%68, %69, %70, %71", "%72, %73")
DEFINE_WGMMAS(144, 72, "%72, %73, %74, %75", "%76, %77")
DEFINE_WGMMAS(160, 80, "%80, %81, %82, %83", "%84, %85")
DEFINE_WGMMAS(176, 88, "%88, %89, %90, %91", "%92, %93")
DEFINE_WGMMAS(192, 96, "%96, %97, %98, %99", "%100, %101")

constexpr int OPERAND_PAIRS = 4; // of weights, in one instruction

// A slot is the lane's four columns in one row of x.
__device__ inline int slot_row(int slot, int lane) {
    return slot / 2 * OCTET + lane % 4 * 2 + slot % 2;
}

// Among the sums of the instruction that has the column, which is number column / 2.
__device__ inline int sum_index(int slot, int column) {
    return slot / 2 * 4 + column % 2 * 2 + slot % 2;
}

template <int ROWS> struct TileSums {
    static constexpr int SLOTS = 2 * ROWS / OCTET;
    float tiles[2][ROWS / 2] = {};

    __device__ void pin() {
        pin_registers(tiles[0]);
        pin_registers(tiles[1]);
    }

    // Starts the products of a block's pairs from `first_pair` on. `x` describes the stage. Unless
    // it ADDS, the block's first products replace the sums.
    template <typename T, bool ADDS = true, int COUNT>
    __device__ void start(uint32_t (&weights)[COUNT], uint64_t x, int first_pair) {
        pin_registers(weights);
        pin();
        wgmma_fence();
#pragma unroll
        for (int pair = 0; pair < COUNT; pair += OPERAND_PAIRS) {
            const int operand = (first_pair + pair) / OPERAND_PAIRS;
            const int position = operand / 2 * HALF_QUARTER;
            const uint64_t inputs =
                x + (position / BOX * ROWS * BOX + position % BOX) * sizeof(T) / DESCRIPTOR_UNIT;
            if (ADDS || position > 0) {
                wgmma<true>(T{}, tiles[operand % 2], weights + pair, inputs);
            } else {
                wgmma<false>(T{}, tiles[operand % 2], weights + pair, inputs);
            }
        }
        wgmma_commit();
    }

    __device__ void finish() {
        wgmma_wait<0>();
        pin();
    }

    __device__ float &at(int slot, int column) {
        return tiles[column / 2][sum_index(slot, column)];
    }

    // Calls body(slot, column) for each sum.
    template <typename Body> __device__ static void for_each(Body body) {
#pragma unroll
        for (int i = 0; i < SLOTS * LANE_COLUMNS; i++) {
            body(i / LANE_COLUMNS, i % LANE_COLUMNS);
        }
    }

    // Four neighbouring registers: two columns, each in two rows. Zeros past the last octet.
    __device__ float4 four(int tile, int octet) const {
        if (octet >= ROWS / OCTET) {
            return {};
        }
        const float *first = tiles[tile] + 4 * octet;
        return {first[0], first[1], first[2], first[3]};
    }

    __device__ void set_four(int tile, int octet, float4 values) {
        float *first = tiles[tile] + 4 * octet;
        first[0] = values.x, first[1] = values.y, first[2] = values.z, first[3] = values.w;
    }

    __device__ float4 slot(int index) {
        return {at(index, 0), at(index, 1), at(index, 2), at(index, 3)};
    }
};

#endif
#endif
