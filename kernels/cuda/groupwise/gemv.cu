// Sizes and launches the GEMV.
#include "kernels/cuda/groupwise/gemv_f32.cuh"
#include "kernels/cuda/groupwise/gemv_mma.cuh"

#include <algorithm>

namespace {

constexpr int64_t MOST_GRID_HEIGHT = 65535;

struct Rings {
    int warps, stages;
};

// A multiprocessor is fastest with some 32 records in flight. With many more, all its warps wait
// for memory at once, and then all compute at once. A long K makes up for that, since its last wave
// of blocks is then shorter with more warps in each.
Rings size_rings(const GemvKernel &kernel, int64_t blocks, int k_blocks, int stage_bytes) {
    constexpr int few_warps = 4, long_ring = 3, long_turns = 6, long_k = 64;
    const Gpu &gpu = current_gpu();
    const int64_t load = ceil_div(blocks, gpu.multiprocessors);
    const int fitting = (gpu.shared_bytes - kernel.table_bytes) / stage_bytes;
    const int warps = std::min(
        {load > 2 && k_blocks < long_k ? few_warps : MOST_GEMV_WARPS, k_blocks, fitting / 2});
    const bool wants_depth = k_blocks > long_turns * warps || kernel.rows > OCTET;
    return {warps, load == 1 && wants_depth && fitting >= long_ring * warps ? long_ring : 2};
}

// One kernel for each width takes anything. Common layers get one that does less work.
template <typename T> GemvKernel mma_gemv_of(const Tiles &tiles, int64_t m) {
    return with_bits(tiles.bits, [&](auto width) {
        constexpr int BITS = width.value;
        if constexpr (BITS == NIBBLE) {
            if (m > OCTET && tiles.one_segment() && !tiles.fractional) {
                return gemv_with<MmaSums<T, BITS, MMA_GEMV_ROWS / OCTET, QUARTERS, false>>();
            }
        }
        if constexpr (is_common_width(BITS)) {
            if (m <= OCTET && !tiles.one_segment()) {
                return tiles.fractional ? gemv_with<MmaSums<T, BITS, 1, 1, true>>()
                                        : gemv_with<MmaSums<T, BITS, 1, 1, BITS != NIBBLE>>();
            }
            if (m <= OCTET) {
                return tiles.fractional ? gemv_with<MmaSums<T, BITS, 1, QUARTERS, true>>()
                                        : gemv_with<MmaSums<T, BITS, 1, QUARTERS, false>>();
            }
        }
        return gemv_with<MmaSums<T, BITS, MMA_GEMV_ROWS / OCTET, 1, true>>();
    });
}

GemvKernel mma_gemv(const Layer &layer, int64_t m) {
    return with_half_type(layer.dtype,
                          [&](auto type) { return mma_gemv_of<decltype(type)>(layer.tiles, m); });
}

GemvKernel f32_gemv(const Layer &layer, int64_t m) {
    const Tiles &tiles = layer.tiles;
    if (tiles.bits == 4 && m == 1) {
        return gemv_with<FloatSums<4, 1>>();
    }
    return with_bits(tiles.bits,
                     [](auto bits) { return gemv_with<FloatSums<bits.value, F32_GEMV_ROWS>>(); });
}

GemvKernel choose_kernel(const Layer &layer, int64_t m) {
    if (layer.tiles.coded) {
        return coded_gemv(layer, m);
    }
    return layer.dtype == QC_F32 ? f32_gemv(layer, m) : mma_gemv(layer, m);
}

} // namespace

qc_status multiply_gemv(const Layer &layer, const Batch &batch, void *stream, qc_error *error) {
    const Tiles &tiles = layer.tiles;
    const int64_t m = batch.is_routed() ? batch.tile_rows : batch.x.count;
    const GemvKernel kernel = choose_kernel(layer, m);
    const int64_t row_tiles = batch.count_tiles(kernel.rows), strips = ceil_div(layer.n, STRIP);
    const int rows = min(m, int64_t{kernel.rows});
    GemvJob job = {layer.bias, layer.n, static_cast<uint32_t>(strips)};
    job.batch = batch;
    job.tiles = tiles;
    job.last_rows = static_cast<int>(batch.x.count - (row_tiles - 1) * kernel.rows);
    // Copies to a stage that starts within a line of shared memory are slower.
    constexpr int line_bytes = 128;
    job.stage_bytes = round_up(
        tiles.record_bytes + rows * staged_row_bytes(element_bytes(layer.dtype)), line_bytes);
    const int64_t busy_tiles = batch.is_routed() ? batch.usual_tiles : row_tiles;
    const Rings rings = size_rings(kernel, strips * busy_tiles, tiles.blocks, job.stage_bytes);
    job.stages = rings.stages;
    job.turns = tiles.blocks / rings.warps;
    job.longer_warps = tiles.blocks % rings.warps;
    const int64_t layers = ceil_div(strips, MOST_GRID_HEIGHT);
    const Launch shape = {
        dim3(row_tiles, ceil_div(strips, layers), layers),
        static_cast<unsigned>(rings.warps * WARP),
        static_cast<size_t>(rings.warps * rings.stages * job.stage_bytes + kernel.table_bytes), 1,
        true};
    return launch(kernel.function, shape, stream, error, job);
}
