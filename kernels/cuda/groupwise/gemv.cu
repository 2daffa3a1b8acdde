// Sizes and launches the GEMV.
#include "kernels/cuda/groupwise/gemv_f32.cuh"
#include "kernels/cuda/groupwise/gemv_mma.cuh"

namespace {

constexpr int MOST_SHARING = 4;
constexpr int64_t MOST_GRID_HEIGHT = 65535;

struct Rings {
    int warps, stages;
};

// As many warps as let a multiprocessor hold all of its blocks at once. A third stage is worth the
// loss of one warp, but no more.
Rings size_rings(const GemvKernel &kernel, int64_t blocks, int k_blocks, int stage_bytes) {
    const Gpu &gpu = current_gpu();
    const int64_t load = ceil_div(blocks, gpu.multiprocessors);
    // Blocks that cannot all be resident are better few and large: the last wave is then short.
    const int sharing = load > MOST_SHARING ? 2 : static_cast<int>(load);
    const int stages = gpu.shared_bytes_for_each(sharing) / stage_bytes;
    const int by_registers = (kernel.lean ? 2 : 1) * MOST_GEMV_WARPS / (sharing == 3 ? 4 : sharing);
    const int warps = min(min(by_registers, MOST_GEMV_WARPS), k_blocks);
    const bool deep = k_blocks > 2 * warps && stages / 3 >= max(warps - 1, 1);
    return {max(min(warps, stages / (deep ? 3 : 2)), 1), deep ? 3 : 2};
}

// One kernel for each width takes anything. Common layers get one that does less work.
template <typename T> GemvKernel mma_gemv_of(const Tiles &tiles, int64_t m) {
    return with_bits(tiles.bits, [&](auto width) {
        constexpr int BITS = width.value;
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
    const int64_t m = batch.row_tiles ? batch.tile_rows : batch.x.count;
    const GemvKernel kernel = choose_kernel(layer, m);
    const int64_t row_tiles = batch.count_tiles(kernel.rows), strips = ceil_div(layer.n, STRIP);
    const int rows = min(m, int64_t{kernel.rows});
    GemvJob job = {layer.bias, layer.n, static_cast<uint32_t>(strips)};
    job.batch = batch;
    job.tiles = tiles;
    job.last_rows = static_cast<int>(batch.x.count - (row_tiles - 1) * kernel.rows);
    job.stage_bytes = tiles.record_bytes + rows * staged_row_bytes(element_bytes(layer.dtype));
    const Rings rings = size_rings(kernel, strips * row_tiles, tiles.blocks, job.stage_bytes);
    job.stages = rings.stages;
    job.turns = tiles.blocks / rings.warps;
    job.longer_warps = tiles.blocks % rings.warps;
    const int64_t layers = ceil_div(strips, MOST_GRID_HEIGHT);
    const Launch shape = {dim3(row_tiles, ceil_div(strips, layers), layers),
                          static_cast<unsigned>(rings.warps * WARP),
                          static_cast<size_t>(rings.warps * rings.stages * job.stage_bytes), 1,
                          true};
    return launch(kernel.function, shape, stream, error, job);
}
