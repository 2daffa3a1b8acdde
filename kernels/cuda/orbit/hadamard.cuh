// The Hadamard transform of one row by one block, in the format's order of additions.
//
// A thread holds 32 values, and a warp 1024. Five stages run in registers, the warp transposes,
// and five more follow. Wider blocks then trade values between warps. Rows too wide for that
// stay in global memory, where each stage is a pass.
#ifndef KERNELS_CUDA_ORBIT_HADAMARD_CUH
#define KERNELS_CUDA_ORBIT_HADAMARD_CUH

#include "kernels/cuda/async.cuh"
#include "kernels/cuda/dtype.cuh"

#include <math.h>

constexpr int HELD = 32, WARP_SPAN = HELD * WARP, LINE = 4 * WARP, ROW_THREADS = 1024;

// How a kernel that transforms `rows` rows of width `k` is launched. It needs `bytes_each` for
// each value of a row: in shared memory if that fits, else in the workspace.
struct RowPlan {
    int64_t padded_k;
    bool in_registers;
    Launch shape;
    size_t workspace_bytes;

    RowPlan(int64_t rows, int64_t k, int bytes_each) : padded_k(round_up(k, WARP_SPAN)) {
        constexpr int64_t static_bytes = 1024, most_blocks = 256;
        const size_t bytes = padded_k * bytes_each;
        in_registers = padded_k <= HELD * ROW_THREADS && rows <= INT32_MAX &&
                       int64_t(bytes) + static_bytes <= current_gpu().shared_bytes;
        shape = in_registers ? Launch{unsigned(rows), unsigned(padded_k / HELD), bytes}
                             : Launch{unsigned(min(rows, int64_t{most_blocks})), ROW_THREADS};
        workspace_bytes = in_registers ? 0 : shape.grid.x * bytes;
    }

    // Gives each block the same number of rows: as few as lets all be resident, or else `most`.
    template <typename Kernel> void share_rows(Kernel kernel, int64_t most = INT64_MAX) {
        const int64_t rows = shape.grid.x;
        const int64_t resident = resident_blocks(reinterpret_cast<const void *>(kernel), shape);
        shape.grid = rows ? ceil_div(rows, min(ceil_div(rows, resident), most)) : 0;
    }

    const char *path() const {
        return in_registers ? "registers" : "memory";
    }
};

struct Hadamard {
    int stages;
    float scale;
    int traded; // stages that the trade between warps serves
    // A line is 128 consecutive values: a quad of each lane. After the trade, the low bits of a
    // quad's number choose among the warps that traded.
    unsigned quad_places[HELD / 4];

    static Hadamard of(const qc_call *call) {
        const int64_t block = qc_parameter(call, "block")->integer;
        const int stages = __builtin_ctzll(block);
        const int traded = min(max(stages - 10, 0), 3);
        Hadamard made = {
            stages, static_cast<float>(1 / sqrt(static_cast<double>(block))), traded, {}};
        for (int quad = 0; quad < HELD / 4; quad++) {
            made.quad_places[quad] = (quad % (1 << traded) * 8 + (quad >> traded)) * LINE;
        }
        return made;
    }

    // Thread t brings values 32t to 32t + 31, and leaves with those that `place_of` names.
    // `shared` has a float for each value, and is aligned to 128 bytes.
    // No other warp may still be using this warp's part.
    __device__ void apply(float (&values)[HELD], float4 *shared) const {
        butterflies<0>(values, stages);
        transpose(values, shared + threadIdx.x / WARP * (WARP_SPAN / 4));
        butterflies<0>(values, stages - 5);
        if (stages > 10) {
            __syncwarp();
            publish(values, shared);
            const uint32_t first =
                shared_address(shared + threadIdx.x % WARP) + 4 * first_place(threadIdx.x / WARP);
#pragma unroll
            for (int quad = 0; quad < HELD / 4; quad++) {
                unpack(*shared_pointer<float4>(first + 4 * quad_places[quad]), values + 4 * quad);
            }
            if (traded == 2) {
                stage_on_bit(values, 2);
                stage_on_bit(values, 3);
            } else {
                butterflies<2>(values, traded);
            }
        }
#pragma unroll 1
        for (int stage = 13; stage < stages; stage++) {
            butterfly_with_warp(values, shared, 1 << (stage - 10));
        }
    }

    // The step that `apply` leaves out.
    __device__ void normalize(float (&values)[HELD]) const {
#pragma unroll
        for (float &value : values) {
            value = __fmul_rn(value, scale);
        }
    }

    __device__ int place_of(int held, unsigned thread) const {
        return first_place(thread / WARP) + quad_places[held / 4] + held % 4 * WARP + thread % WARP;
    }

    // After `turn`, the first of the thread's four neighbouring places, less `quad_places`.
    __device__ unsigned turned_place() const {
        const unsigned lane = threadIdx.x % WARP;
        return first_place(threadIdx.x / WARP) + lane % 4 * WARP + lane / 4 * 4;
    }

    // From a byte for each value of a quad, which lie 32 places apart, to four neighbours' bytes.
    __device__ static uint32_t turn(uint32_t bytes) {
        bytes = pick_bytes(bytes, __shfl_xor_sync(ALL_LANES, bytes, 1),
                           threadIdx.x & 1 ? 0x3715 : 0x6240);
        return pick_bytes(bytes, __shfl_xor_sync(ALL_LANES, bytes, 2),
                          threadIdx.x & 2 ? 0x3276 : 0x5410);
    }

    // In place, with the block synchronized before and after.
    __device__ void apply_in_memory(float *values, int64_t count) const {
        for (int64_t half = 1; half < int64_t{1} << stages; half *= 2) {
            __syncthreads();
            for (int64_t pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
                const int64_t low = 2 * pair - (pair & (half - 1));
                butterfly(values[low], values[low + half]);
            }
        }
        __syncthreads();
        for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
            values[i] = __fmul_rn(values[i], scale);
        }
        __syncthreads();
    }

    // Where quad `quad` of thread `thread` lies so that neither rows nor columns share a bank.
    __device__ static int swizzled(int thread, int quad) {
        return thread * (HELD / 4) + (quad ^ thread % 8);
    }

    __device__ static void unpack(float4 quad, float *values) {
        values[0] = quad.x, values[1] = quad.y, values[2] = quad.z, values[3] = quad.w;
    }

    __device__ static float4 pack(const float *values) {
        return {values[0], values[1], values[2], values[3]};
    }

  private:
    __device__ static void butterfly(float &low, float &high) {
        const float sum = __fadd_rn(low, high);
        high = __fsub_rn(low, high);
        low = sum;
    }

    __device__ static void stage_on_bit(float (&values)[HELD], int bit) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            if ((i >> bit & 1) == 0) {
                butterfly(values[i], values[i | 1 << bit]);
            }
        }
    }

    // Up to `count` stages, on the bits of the register's number from FIRST_BIT up. The usual case
    // comes first, because a branch between stages costs a move for each butterfly.
    template <int FIRST_BIT> __device__ static void butterflies(float (&values)[HELD], int count) {
        if (count >= 5 - FIRST_BIT) {
#pragma unroll
            for (int bit = FIRST_BIT; bit < 5; bit++) {
                stage_on_bit(values, bit);
            }
            return;
        }
#pragma unroll
        for (int bit = FIRST_BIT; bit < 4; bit++) {
            if (bit - FIRST_BIT < count) {
                stage_on_bit(values, bit);
            }
        }
    }

    // The addresses are those of `swizzled`, in the form that takes the fewest instructions.
    __device__ static void transpose(float (&values)[HELD], float4 *square) {
        const unsigned lane = threadIdx.x % WARP;
        const uint32_t row = shared_address(square + swizzled(lane, 0));
#pragma unroll
        for (int quad = 0; quad < HELD / 4; quad++) {
            *shared_pointer<float4>(row ^ 16 * quad) = pack(values + 4 * quad);
        }
        __syncwarp();
        const uint32_t column = shared_address(square + swizzled(lane / 8, lane % 8));
#pragma unroll
        for (int i = 0; i < HELD; i += 4) {
            uint32_t words[4];
            load_matrices(words, (column ^ 16 * (i % 8)) + i * HELD * sizeof(float));
#pragma unroll
            for (int j = 0; j < 4; j++) {
                values[i + j] = __uint_as_float(words[j]);
            }
        }
    }

    __device__ static float4 &own_quad(float4 *shared, unsigned warp, int quad) {
        return shared[(warp * (HELD / 4) + quad) * WARP + threadIdx.x % WARP];
    }

    __device__ static void publish(const float (&values)[HELD], float4 *shared) {
#pragma unroll
        for (int quad = 0; quad < HELD / 4; quad++) {
            own_quad(shared, threadIdx.x / WARP, quad) = pack(values + 4 * quad);
        }
        __syncthreads();
    }

    __device__ static void butterfly_with_warp(float (&values)[HELD], float4 *shared,
                                               int distance) {
        const unsigned warp = threadIdx.x / WARP;
        __syncthreads();
        publish(values, shared);
#pragma unroll
        for (int quad = 0; quad < HELD / 4; quad++) {
            float other[4];
            unpack(own_quad(shared, warp ^ distance, quad), other);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float &value = values[4 * quad + i];
                value = __fmaf_rn(value, warp & distance ? -1.0f : 1.0f, other[i]);
            }
        }
    }

    __device__ int first_place(unsigned warp) const {
        const int rank = warp & ((1 << traded) - 1);
        return (warp - rank) * WARP_SPAN + rank * (WARP_SPAN >> traded);
    }
};

#endif
