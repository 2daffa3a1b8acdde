// The Hopper kernel's arithmetic for FP8 x and FP8 weights. The tensor cores read both from shared
// memory. They keep only 14 bits of a sum, so each block's sums are scaled and added up in f32.
#include "kernels/cuda/groupwise/wgmma_kernel.cuh"

namespace {

#if HOPPER_CODE

#define DEFINE_E4M3_PRODUCT(name, use, adds, rows, count, operands)                                \
    __device__ void name(float(&d)[count], uint64_t a, uint64_t b) {                               \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k32.f32.e4m3.e4m3"                 \
                     " {" WGMMA_NAMES_##count "}, " operands ", " adds ", 1, 1;"                   \
                     : WGMMA_OPERANDS_##count(use, d, 0)                                           \
                     : "l"(a), "l"(b));                                                            \
    }

#define DEFINE_FP8_WGMMA(...)                                                                      \
    DEFINE_E4M3_PRODUCT(set_e4m3_product, "=f", "0", __VA_ARGS__)                                  \
    DEFINE_E4M3_PRODUCT(add_e4m3_product, "+f", "1", __VA_ARGS__)

DEFINE_FP8_WGMMA(16, 8, "%8, %9")
DEFINE_FP8_WGMMA(32, 16, "%16, %17")
DEFINE_FP8_WGMMA(64, 32, "%32, %33")
DEFINE_FP8_WGMMA(96, 48, "%48, %49")

constexpr int PANEL_BYTES = PANEL * BLOCK;

// A tile's weights, block after block, from the format's own matrix.
struct MatrixStream {
    const Share &share;
    uint64_t policy;
    int position, first_panel;

    __device__ MatrixStream(const Share &share, const Tile &tile)
        : share(share), policy(cache_policy(share.job.reads_weights_once)),
          position(share.first_block * BLOCK), first_panel(tile.first_panel) {}

    __device__ void fetch(const Ring &ring) {
#pragma unroll 1
        for (int i = 0; i < share.job.shape.panels; i++) {
            const int strip = (first_panel + i) * STRIPS_PER_PANEL;
            tile_load_5d(share.record(ring.stage, 0) + i * PANEL_BYTES, &share.job.weights,
                         {position, 0, 0, strip, 0}, ring.filled(), policy);
        }
        position += BLOCK;
    }
};

// Walks along K through the scales of COUNT rows of one operand.
template <int COUNT> struct ScaleWalk {
    const BlockScales &scales;
    const float *next;
    uint32_t offsets[COUNT];
    int blocks_left;
    float values[COUNT];

    // Rows past the last repeat it.
    template <typename RowOf>
    __device__ ScaleWalk(const BlockScales &scales, int first_block, int64_t last_row, RowOf row_of)
        : scales(scales), blocks_left(scales.blocks - first_block % scales.blocks) {
        const float *first = scales.of_row(min(row_of(0), last_row));
        next = first + first_block / scales.blocks * scales.block_step;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            offsets[i] = scales.of_row(min(row_of(i), last_row)) - first;
        }
    }

    __device__ void load_next() {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i] = __ldca(next + offsets[i]);
        }
        if (--blocks_left == 0) {
            blocks_left = scales.blocks;
            next += scales.block_step;
        }
    }
};

#endif

} // namespace

template <typename T> struct Fp8 {
    template <int HEIGHT> struct Math {
        using Element = T;
        static constexpr int ROWS = HEIGHT, X_BYTES = 1;
#if HOPPER_CODE
        using Stream = MatrixStream;

        __device__ static float multiply(const Share &share, const Tile &tile, Cursor &cursor,
                                         int lane, TileSums<ROWS> &sums) {
            const WgmmaJob &job = share.job;
            const int64_t first_column =
                int64_t{tile.first_panel} * PANEL + threadIdx.x / 4 * LANE_COLUMNS;
            ScaleWalk<LANE_COLUMNS> of_weights(job.weight_scales, share.first_block, job.n - 1,
                                               [&](int i) { return first_column + i; });
            // Each lane loads the scales of a few rows for the whole warp, which saves registers.
            ScaleWalk<ceil_div(ROWS, WARP)> of_x(
                job.x_scales, share.first_block, job.batch.x.count - 1,
                [&](int i) { return int64_t{tile.first_row} + i * WARP + lane; });
            const uint32_t into_panel =
                kept_for_warp(threadIdx.x % WARPGROUP / WARP * STRIP * BLOCK);
            wait_for_previous_kernel();
#pragma unroll 1
            for (int left = cursor.blocks; left > 0; left--) {
                of_weights.load_next();
                of_x.load_next();
                cursor.enter();
                const uint64_t weights = swizzled_descriptor(cursor.record_address - into_panel);
#pragma unroll
                for (int first = 0; first < 2; first += TILES) {
                    float parts[TILES][ROWS / 2];
                    multiply_block(weights + first * TILE_STEP, cursor.x, parts);
                    if (first + TILES == 2) {
                        cursor.leave();
                        cursor.hand_back();
                    }
                    add_scaled(parts, of_weights.values + 2 * first, of_x.values, lane,
                               sums.tiles + first);
                }
            }
            return 1;
        }

        // Taller tiles have registers for the block's sums of only half a panel at a time.
        static constexpr int TILES = ROWS <= 32 ? 2 : 1;
        static constexpr int TILE_STEP = PANEL_BYTES / 2 / DESCRIPTOR_UNIT;

        __device__ static void multiply_block(uint64_t weights, uint64_t x,
                                              float (&parts)[TILES][ROWS / 2]) {
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < TILES * QUARTERS; i++) {
                const int tile = i % TILES, along = i / TILES * QUARTER / DESCRIPTOR_UNIT;
                if (along > 0) {
                    add_e4m3_product(parts[tile], weights + tile * TILE_STEP + along, x + along);
                } else {
                    set_e4m3_product(parts[tile], weights + tile * TILE_STEP, x);
                }
            }
            wgmma_commit();
            wgmma_wait<0>();
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                pin_registers(parts[tile]);
            }
        }

        __device__ static void add_scaled(const float (&parts)[TILES][ROWS / 2],
                                          const float *weight_scales, const float *x_scales,
                                          int lane, float (*sums)[ROWS / 2]) {
#pragma unroll
            for (int slot = 0; slot < TileSums<ROWS>::SLOTS; slot++) {
                const float x_scale = __shfl_sync(ALL_LANES, x_scales[slot_row(slot, 0) / WARP],
                                                  slot_row(slot, lane));
#pragma unroll
                for (int column = 0; column < 2 * TILES; column++) {
                    const int tile = column / 2, at = sum_index(slot, column);
                    sums[tile][at] =
                        fmaf(parts[tile][at], weight_scales[column] * x_scale, sums[tile][at]);
                }
            }
        }
#endif
    };
};

WgmmaKernel fp8_wgmma_kernel(const Layer &layer, int rows) {
    return with_half_type(layer.dtype, [&](auto type) {
        return kernel_of_height<Fp8<decltype(type)>::template Math, 16, 32, 64, 96>(rows);
    });
}
