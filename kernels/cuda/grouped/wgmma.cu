// Sizes and launches the Hopper kernel.
#include "kernels/cuda/grouped/wgmma_kernel.cuh"

namespace {

constexpr int LEAST_STAGES = 3, MOST_STAGES = 6;
constexpr int SHORT_PART = 8; // blocks of K

// The costs are microseconds, fitted to timings of every shape on a Hopper GPU. Only their ratios
// matter. A step is one block of K for each of the 1, 2 or 3 tiles on a multiprocessor.
struct TileKind {
    int rows, panels;
    float step[MOST_RESIDENT];
};

constexpr TileKind KINDS[] = {{16, 1, {0.376f, 0.589f, 0.861f}},
                              {32, 1, {0.507f, 0.752f, 0.951f}},
                              {64, 1, {0.583f, 0.900f}},
                              {96, 1, {0.686f}},
                              {96, 2, {1.067f}},
                              {128, 1, {0.826f}},
                              {128, 2, {1.297f}}};
// Writing a row of a panel; then joining a split tile: for each such row, once, and for each part.
constexpr float WRITE_ROW = 0.009f, JOIN_ROW = 0.012f, JOIN = 1.77f, JOIN_PART = 0.01f;

struct Schedule {
    WgmmaShape shape;
    int resident;
    float cost;
};

// Never launched. The driver counts clusters only for a given kernel.
__global__ void placeholder() {}

int stage_bytes(const Tiles &tiles, int rows, int panels) {
    return x_stage_bytes(rows) + panels * STRIPS_PER_PANEL * tiles.record_bytes;
}

float wave_cost(const TileKind &kind, int resident, int part, int split) {
    const float rows = static_cast<float>(resident * kind.rows * kind.panels);
    const float join = split > 1 ? JOIN + JOIN_PART * split + JOIN_ROW * rows : 0.0f;
    return part * kind.step[resident - 1] + WRITE_ROW * rows + join;
}

Schedule schedule(const Tiles &tiles, const ClusterRoom &room, int64_t m, const TileKind &kind,
                  int split) {
    const int stage = stage_bytes(tiles, kind.rows, kind.panels) + 2 * BARRIER_BYTES;
    int most = most_resident(kind.rows);
    while (most > 1 && shared_bytes_for_each(most) < LEAST_STAGES * stage) {
        most--;
    }
    const int64_t count = ceil_div(m, kind.rows) * ceil_div(tiles.panels, kind.panels);
    const int wave = room.clusters[most - 1][split - 1], part = ceil_div(tiles.blocks, split);
    if (wave == 0) {
        return {{}, 0, INFINITY};
    }
    const int64_t full_waves = (count - 1) / wave;
    int last = 1;
    while (room.clusters[last - 1][split - 1] < count - full_waves * wave) {
        last++;
    }
    const int resident = full_waves ? most : last;
    // A short kernel leaves room for the next one to start fetching.
    const int stages = resident > 1 && part <= SHORT_PART
                           ? LEAST_STAGES
                           : min(shared_bytes_for_each(resident) / stage, MOST_STAGES);
    return {{kind.rows, kind.panels, split, stages},
            resident,
            full_waves * wave_cost(kind, most, part, split) + wave_cost(kind, last, part, split)};
}

Schedule best_schedule(const Layer &layer, const ClusterRoom &room, int64_t m) {
    Schedule best = {{}, 0, INFINITY};
    for (const TileKind &kind : KINDS) {
        const int splits =
            wgmma_kernel(layer, kind.rows) ? min(LARGEST_CLUSTER, layer.tiles.blocks) : 0;
        for (int split = 1; split <= splits; split++) {
            const Schedule other = schedule(layer.tiles, room, m, kind, split);
            best = other.cost < best.cost ? other : best;
        }
    }
    return best;
}

} // namespace

qc_status measure_cluster_room(ClusterRoom *room, qc_error *error) {
    CUDA_TRY(cudaFuncSetAttribute(placeholder, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shared_bytes_for_each(1)));
    for (int resident = 1; resident <= MOST_RESIDENT; resident++) {
        for (unsigned split = 1; split <= LARGEST_CLUSTER; split++) {
            cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
            cluster.val.clusterDim = {split, 1, 1};
            const size_t bytes = shared_bytes_for_each(resident);
            const cudaLaunchConfig_t config = {split, WARPGROUP, bytes, nullptr, &cluster, 1};
            CUDA_TRY(cudaOccupancyMaxActiveClusters(&room->clusters[resident - 1][split - 1],
                                                    placeholder, &config));
        }
    }
    return QC_OK;
}

qc_status multiply_wgmma(const Layer &layer, const ClusterRoom &room, const Rows &x, void *y,
                         void *stream, qc_error *error) {
    const Schedule chosen = best_schedule(layer, room, x.count);
    const WgmmaShape &shape = chosen.shape;
    WgmmaJob job = {{}, layer.tiles, layer.bias, y, layer.n, static_cast<int>(x.count)};
    TRY(make_tensor_map(
        {x.data, 2, x.count, x.width, x.pitch * 2, shape.rows, BOX, CU_TENSOR_MAP_SWIZZLE_128B},
        &job.x, error));
    job.row_tiles = ceil_div(job.m, shape.rows);
    job.column_tiles = static_cast<int>(ceil_div(layer.tiles.panels, shape.panels));
    job.shape = shape;
    job.unit = 1.0f / layer.tiles.boost;
    // Sums go straight from registers to y only if they are whole, and y's rows are aligned.
    job.joins = shape.split > 1 || layer.n % LANE_COLUMNS != 0;
    const int sum_bytes = job.joins ? shape.rows * shape.panels * PANEL * sizeof(float) : 0;
    job.barrier_start =
        max(shape.stages * stage_bytes(layer.tiles, shape.rows, shape.panels), sum_bytes);
    const int tiles = job.row_tiles * job.column_tiles;
    const int slots = chosen.resident * current_gpu().multiprocessors;
    const Launch grid = {static_cast<unsigned>(job.joins ? tiles * shape.split : min(tiles, slots)),
                         static_cast<unsigned>(block_threads(shape.rows, shape.panels)),
                         static_cast<size_t>(job.barrier_start + 2 * shape.stages * BARRIER_BYTES),
                         static_cast<unsigned>(shape.split), true};
    return launch(wgmma_kernel(layer, shape.rows), grid, stream, error, job);
}
