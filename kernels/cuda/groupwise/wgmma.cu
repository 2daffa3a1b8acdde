// Sizes and launches the Hopper kernel.
#include "kernels/cuda/groupwise/wgmma_kernel.cuh"

namespace {

// Deeper rings let a block that is alone take bandwidth from those that share a multiprocessor.
constexpr int LEAST_STAGES = 3, SHARING_STAGES = 4, MOST_STAGES = 6;
constexpr int SHORT_PART = 8, LONG_PART = 32, PREFETCHED_BLOCKS = 5; // blocks of K

// The costs are microseconds, fitted to timings of every shape on a Hopper GPU. Only their ratios
// matter. A step is one block of K for each of the 1, 2 or 3 tiles on a multiprocessor.
struct TileKind {
    int rows, panels;
    float step[MOST_RESIDENT];
};

constexpr TileKind KINDS[] = {{16, 1, {0.356f, 0.588f, 0.829f}},
                              {32, 1, {0.527f, 0.810f, 1.047f}},
                              {64, 1, {0.586f, 0.841f}},
                              {96, 1, {0.661f}},
                              {96, 2, {1.084f}},
                              {128, 1, {0.744f}},
                              {128, 2, {1.287f}},
                              {160, 1, {0.853f}},
                              {160, 2, {1.562f}}};
// Writing a row of a panel; then joining a split tile: for each such row, and once.
constexpr float WRITE_ROW = 0.0065f, JOIN_ROW = 0.0121f, JOIN = 1.37f;

struct Schedule {
    WgmmaShape shape;
    int resident, least_shared_bytes;
    float cost;
};

int stage_bytes(const Tiles &tiles, int rows, int panels) {
    return x_stage_bytes(rows) + panels * STRIPS_PER_PANEL * tiles.record_bytes;
}

float wave_cost(const TileKind &kind, int resident, int part, int split) {
    const float rows = static_cast<float>(resident * kind.rows * kind.panels);
    const float join = split > 1 ? JOIN + JOIN_ROW * rows : 0.0f;
    return part * kind.step[resident - 1] + WRITE_ROW * rows + join;
}

Schedule schedule(const Tiles &tiles, const Gpu &gpu, int64_t m, const TileKind &kind, int split) {
    const int stage = stage_bytes(tiles, kind.rows, kind.panels) + 2 * BARRIER_BYTES;
    int most = most_resident(kind.rows);
    while (most > 1 && gpu.shared_bytes_for_each(most) < LEAST_STAGES * stage) {
        most--;
    }
    const int64_t count = ceil_div(m, kind.rows) * ceil_div(tiles.panels, kind.panels);
    const int wave = gpu.clusters[most][split], part = ceil_div(tiles.blocks, split);
    if (wave == 0 || gpu.shared_bytes < LEAST_STAGES * stage) {
        return {{}, 0, 0, INFINITY};
    }
    const int64_t full_waves = (count - 1) / wave;
    int last = 1;
    while (gpu.clusters[last][split] < count - full_waves * wave) {
        last++;
    }
    const int resident = full_waves ? most : last;
    // A short kernel leaves room for the next one to start fetching. A long one claims its whole
    // share, or the next one's blocks would crowd onto the multiprocessors that come free first.
    const bool is_short = resident > 1 && part <= SHORT_PART;
    const int share = gpu.shared_bytes_for_each(resident);
    const int deepest_if_long = resident > 1 ? SHARING_STAGES : MOST_STAGES;
    const int deepest = is_short ? LEAST_STAGES : deepest_if_long;
    const bool memory_bound = kind.rows == KINDS[0].rows && m <= kind.rows && part >= LONG_PART;
    return {{kind.rows, kind.panels, split, min(share / stage, deepest),
             memory_bound ? PREFETCHED_BLOCKS : 0},
            resident,
            is_short ? 0 : share,
            full_waves * wave_cost(kind, most, part, split) + wave_cost(kind, last, part, split)};
}

Schedule best_schedule(const Layer &layer, const Gpu &gpu, int64_t m) {
    Schedule best = {{}, 0, 0, INFINITY};
    for (const TileKind &kind : KINDS) {
        const int splits =
            wgmma_kernel(layer, kind.rows) ? min(LARGEST_CLUSTER, layer.tiles.blocks) : 0;
        for (int split = 1; split <= splits; split++) {
            const Schedule other = schedule(layer.tiles, gpu, m, kind, split);
            best = other.cost < best.cost ? other : best;
        }
    }
    return best;
}

} // namespace

qc_status multiply_wgmma(const Layer &layer, const Rows &x, void *y, void *stream,
                         qc_error *error) {
    const Gpu gpu = current_gpu();
    const Schedule chosen = best_schedule(layer, gpu, x.count);
    const WgmmaShape &shape = chosen.shape;
    WgmmaJob job = {{}, {}, layer.tiles, layer.bias, y, layer.n, static_cast<int>(x.count)};
    TRY(make_tensor_map({x.data, x.count, x.width, x.pitch, shape.rows}, &job.x, error));
    TRY(make_tensor_map({x.data, x.count, x.width, x.pitch, (job.m - 1) % shape.rows + 1},
                        &job.last_x, error));
    job.row_tiles = ceil_div(job.m, shape.rows);
    job.column_tiles = static_cast<int>(ceil_div(layer.tiles.panels, shape.panels));
    job.shape = shape;
    job.boost = layer.boost;
    job.unit = 1.0f / layer.boost;
    // Sums go straight from registers to y only if they are whole, and y's rows are aligned.
    job.joins = shape.split > 1 || layer.n % LANE_COLUMNS != 0;
    const int sum_bytes = job.joins ? shape.rows * shape.panels * PANEL * sizeof(float) : 0;
    job.barrier_start =
        max(shape.stages * stage_bytes(layer.tiles, shape.rows, shape.panels), sum_bytes);
    const int used_bytes = job.barrier_start + 2 * shape.stages * BARRIER_BYTES;
    const int tiles = job.row_tiles * job.column_tiles;
    const int slots = chosen.resident * gpu.multiprocessors;
    const Launch grid = {static_cast<unsigned>(job.joins ? tiles * shape.split : min(tiles, slots)),
                         static_cast<unsigned>(block_threads(shape.rows, shape.panels)),
                         static_cast<size_t>(max(used_bytes, chosen.least_shared_bytes)),
                         static_cast<unsigned>(shape.split), true};
    return launch(wgmma_kernel(layer, shape.rows), grid, stream, error, job);
}
