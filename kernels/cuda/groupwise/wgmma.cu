// Launches the Hopper kernel.
#include "kernels/cuda/groupwise/wgmma_schedule.cuh"

namespace {

constexpr float FP4_DECODING = 0.85f, SLOW_DECODING = 2.2f;

WgmmaKernel wgmma_kernel(const Layer &layer, int rows) {
    if (!layer.tiles.coded) {
        return affine_wgmma_kernel(layer, rows);
    }
    return (layer.tiles.fp4_boost ? fp4_wgmma_kernel : coded_wgmma_kernel)(layer, rows);
}

float decoding_cost(const Tiles &tiles) {
    if (tiles.fp4_boost) {
        return FP4_DECODING;
    }
    return tiles.coded || tiles.bits != NIBBLE ? SLOW_DECODING : 1;
}

qc_status describe_x(const WgmmaProduct &product, int height, WgmmaJob *job, qc_error *error) {
    const Batch &batch = product.batch;
    const Rows &x = batch.x;
    job->short_rows = batch.is_routed() ? min(round_up(batch.usual_rows + 1, OCTET), height)
                                        : static_cast<int>((x.count - 1) % height + 1);
    TiledMatrix matrix = {x.data, x.count, x.width, x.pitch, height, product.x_bytes};
    TRY(make_tensor_map(matrix, &job->x, error));
    matrix.box_rows = job->short_rows;
    return make_tensor_map(matrix, &job->short_x, error);
}

// Each tile of an expert's rows is a band of its own.
TileOrder order_tiles(const Batch &batch, const Schedule &schedule, int first_panel) {
    constexpr int usual_band = 8;
    const int band = batch.is_routed() ? 1 : usual_band;
    const int down = static_cast<int>(batch.count_tiles(schedule.shape.rows));
    const int across = ceil_div(schedule.panels, schedule.shape.panels);
    return {down * across,      down / band,
            first_panel,        SmallDivisor(min(band, down) * across),
            SmallDivisor(band), SmallDivisor(max(down % band, 1))};
}

qc_status launch_panels(const WgmmaProduct &product, const Schedule &schedule, int first_panel,
                        WgmmaJob job, void *stream, qc_error *error) {
    const WgmmaShape &shape = job.shape = schedule.shape;
    const Batch &batch = product.batch;
    TRY(describe_x(product, shape.rows, &job, error));
    job.order = order_tiles(batch, schedule, first_panel);
    job.part = job.tiles.blocks / shape.split;
    job.longer_parts = job.tiles.blocks % shape.split;
    job.by_split = SmallDivisor(shape.split);
    job.reads_weights_once = batch.is_routed() || batch.x.count <= shape.rows;
    job.x_is_ready = first_panel > 0;
    job.joins = must_join(product, shape);
    job.tail_start = main_bytes(product, shape);
    const int slots = schedule.resident * current_gpu().multiprocessors, tiles = job.order.count;
    const int blocks = has_one_tile(product, shape) ? tiles * shape.split : min(tiles, slots);
    const int bytes = max(job.tail_start + tail_bytes(shape.stages), schedule.least_shared_bytes);
    const Launch grid = {static_cast<unsigned>(blocks), static_cast<unsigned>(block_threads(shape)),
                         static_cast<size_t>(bytes), static_cast<unsigned>(shape.split), true};
    return launch(product.kernel(product.layer, shape.rows), grid, stream, error, job);
}

} // namespace

int wgmma_height(const Layer &layer, int64_t rows) {
    int height = 0;
    for (int other = HEIGHT_STEP; other <= TALLEST_TILE && height < rows; other += HEIGHT_STEP) {
        height = wgmma_kernel(layer, other) ? other : height;
    }
    return height;
}

qc_status launch_wgmma(const WgmmaProduct &product, WgmmaJob job, void *stream, qc_error *error) {
    const Layer &layer = product.layer;
    job.boost = layer.boost;
    job.bias = layer.bias;
    job.n = layer.n;
    job.batch = product.batch;
    job.tiles = layer.tiles;
    const Gpu gpu = current_gpu();
    const auto [first, second] = Scheduler(product, gpu).fastest();
    TRY(launch_panels(product, first, 0, job, stream, error));
    return second.panels ? launch_panels(product, second, first.panels, job, stream, error) : QC_OK;
}

qc_status multiply_wgmma(const Layer &layer, const Batch &batch, void *stream, qc_error *error) {
    const WgmmaProduct product = {
        layer, batch, wgmma_kernel, element_bytes(layer.dtype), 2, decoding_cost(layer.tiles)};
    return launch_wgmma(product, {}, stream, error);
}
