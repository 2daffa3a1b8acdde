// Chooses the Hopper kernel's tile, its split of K and its stages, by a model of their cost.
#ifndef KERNELS_CUDA_GROUPWISE_WGMMA_SCHEDULE_CUH
#define KERNELS_CUDA_GROUPWISE_WGMMA_SCHEDULE_CUH

#include "kernels/cuda/groupwise/wgmma_job.cuh"

#include <algorithm>

// One launch, which serves some of the layer's panels.
struct Schedule {
    WgmmaShape shape;
    int panels;
    int resident; // blocks on a multiprocessor
    int least_shared_bytes;
    float cost = INFINITY;
};

// If the last wave of tiles would leave much of the GPU idle, its panels get a launch of their own,
// with smaller tiles. `second` has no panels otherwise.
struct Schedules {
    Schedule first, second;
};

inline int stage_bytes(const WgmmaProduct &product, const WgmmaShape &shape) {
    return shape.rows * BLOCK * product.x_bytes +
           shape.panels * STRIPS_PER_PANEL * product.layer.tiles.record_bytes;
}

// Sums go straight from registers to y only if they are whole, and y has aligned rows of x's type.
inline bool must_join(const WgmmaProduct &product, const WgmmaShape &shape) {
    return shape.split > 1 || product.layer.n % LANE_COLUMNS != 0 || product.batch.wants_sums;
}

// A block cannot go on to another tile once its sums have overwritten the stages.
inline bool has_one_tile(const WgmmaProduct &product, const WgmmaShape &shape) {
    return must_join(product, shape) || shape.ways > 1 || product.batch.is_routed();
}

// The bytes before WgmmaJob::tail_start.
inline int main_bytes(const WgmmaProduct &product, const WgmmaShape &shape) {
    const int rows = shape.ways > 1 ? rows_of_a_way(shape.rows) : shape.rows;
    const int octets = round_up(rows / OCTET, shape.split);
    const int sum_bytes = octets * OCTET_SUMS * shape.warpgroups() * WARPGROUP * sizeof(float);
    const bool passes_sums = must_join(product, shape) || shape.ways > 1;
    return max(shape.stages * stage_bytes(product, shape), passes_sums ? sum_bytes : 0);
}

class Scheduler {
  public:
    Scheduler(const WgmmaProduct &product, const Gpu &gpu) : product(product), gpu(gpu) {
        const Batch &batch = product.batch;
        for (int rows = HEIGHT_STEP; rows <= TALLEST_TILE; rows += HEIGHT_STEP) {
            const bool has_taller = height_count > 0 && heights[height_count - 1] >= batch.x.count;
            const bool is_too_short = rows < min(batch.x.count, int64_t{LEAST_REPEATED_ROWS});
            const bool is_useful =
                batch.is_routed() ? rows == batch.tile_rows : !has_taller && !is_too_short;
            if (is_useful && product.kernel(product.layer, rows)) {
                heights[height_count++] = rows;
            }
        }
    }

    Schedules fastest() const {
        const int panels = static_cast<int>(product.layer.tiles.panels);
        Schedules best = {fastest_launch(panels), {}};
        float least = best.first.cost;
        for (int i = 0; i < height_count; i++) {
            const WgmmaShape shape = {heights[i], 2, 1, 1};
            const int64_t down = row_tiles(shape);
            const int64_t waves = down * (panels / shape.panels) / gpu.multiprocessors;
            const int first = static_cast<int>(waves * gpu.multiprocessors / down * shape.panels);
            if (!is_tall(shape.rows) || has_one_tile(product, shape) || first == 0 ||
                first == panels) {
                continue;
            }
            const Schedules other = {launch_of(shape, first), fastest_launch(panels - first)};
            const float cost = other.first.cost + other.second.cost + SECOND_LAUNCH;
            if (cost < least) {
                best = other;
                least = cost;
            }
        }
        return best;
    }

  private:
    // Deeper rings only hold up the first x, and let a block that is alone on its multiprocessor
    // take bandwidth from those that share one.
    static constexpr int LEAST_STAGES = 3, ONE_WAY_STAGES = 4, TWO_WAY_STAGES = 6;
    static constexpr int LEAST_REPEATED_ROWS = 48; // shorter tiles would decode too often
    static constexpr int SHORT_PART = 8;           // blocks of K

    // The costs are microseconds, fitted to 2,700 timings of GPTQ on an H200. Only their ratios
    // matter. A step is one warpgroup's work on a block of K: decoding it, and then for each row.
    // It is slowest alone, where nothing hides its latencies, and no faster than the tensor cores.
    struct Step {
        float decode, row, least_row;

        float cost(float decoding, float rows) const {
            return fmaxf(decode * decoding + row * rows, least_row * rows);
        }
    };
    static constexpr Step ALONE = {0.294f, 0.00255f, 0.00445f},
                          SHARED = {0.198f, 0.00262f, 0.00413f};
    static constexpr float BUSY_SLOWDOWN = 0.2f; // the clock falls when the whole GPU works
    // For each row of a panel: writing it, and joining it across a cluster.
    static constexpr float WRITE_ROW = 0.0093f, JOIN_ROW = 0.0097f;
    static constexpr float JOIN = 0.63f, JOIN_WAYS = 0.64f, NEW_BLOCK = 2.1f, SECOND_LAUNCH = 4;
    static constexpr float BYTES_PER_MICROSECOND = 4e6f;

    struct Cost {
        float steps, ends;
    };

    const WgmmaProduct &product;
    const Gpu &gpu;
    int heights[TALLEST_TILE / HEIGHT_STEP], height_count = 0;

    int64_t row_tiles(const WgmmaShape &shape) const {
        const Batch &batch = product.batch;
        return batch.is_routed() ? batch.usual_tiles : batch.count_tiles(shape.rows);
    }

    int longest_part(const WgmmaShape &shape) const {
        return ceil_div(product.layer.tiles.blocks, shape.split);
    }

    // `busy` is the share of the GPU's room that the wave fills.
    Cost wave_cost(const WgmmaShape &shape, int resident, float busy) const {
        const float rows = shape.rows, decoding = product.decoding_cost;
        const float step = fmaxf(ALONE.cost(decoding, rows),
                                 resident * shape.warpgroups() * SHARED.cost(decoding, rows));
        const float written = resident * shape.panels * rows;
        const float join = shape.split > 1 ? JOIN + JOIN_ROW * written : 0;
        return {ceil_div(longest_part(shape), shape.ways) * step * (1 + BUSY_SLOWDOWN * busy),
                WRITE_ROW * written + join + (shape.ways - 1) * JOIN_WAYS};
    }

    // With as many stages as fit beside `resident` - 1 other blocks; 0 if too few do.
    int fitting_stages(WgmmaShape shape, int resident) const {
        const int most = shape.ways > 1 ? TWO_WAY_STAGES : ONE_WAY_STAGES;
        for (shape.stages = most; shape.stages >= LEAST_STAGES; shape.stages--) {
            if (main_bytes(product, shape) + tail_bytes(shape.stages) <=
                gpu.shared_bytes_for_each(resident)) {
                return shape.stages;
            }
        }
        return 0;
    }

    // It counts waves by how many clusters the driver says fit at once.
    Schedule launch_of(WgmmaShape shape, int panels) const {
        int most = is_tall(shape.rows) ? 1 : most_threads(shape.rows) / block_threads(shape);
        while (most > 0 && !fitting_stages(shape, most)) {
            most--;
        }
        const int wave = gpu.clusters[most][shape.split];
        if (wave == 0) {
            return {};
        }
        const int64_t count = row_tiles(shape) * ceil_div(panels, shape.panels);
        const int64_t full_waves = (count - 1) / wave, rest = count - full_waves * wave;
        int last = 1;
        while (gpu.clusters[last][shape.split] < rest) {
            last++;
        }
        const Cost full = wave_cost(shape, most, 1);
        const Cost partial = wave_cost(
            shape, last, static_cast<float>(rest * shape.split) / (last * gpu.multiprocessors));
        const Tiles &tiles = product.layer.tiles;
        const float bytes =
            static_cast<float>(panels) * tiles.blocks * STRIPS_PER_PANEL * tiles.record_bytes;
        const float between = full.ends + (has_one_tile(product, shape) ? NEW_BLOCK : 0);
        const float cost = fmaxf(full_waves * (full.steps + between) + partial.steps,
                                 bytes / BYTES_PER_MICROSECOND) +
                           partial.ends;

        // A short kernel leaves room for the next one to start fetching. A long one claims its
        // whole share, or the next one's blocks would crowd onto the multiprocessors that come free
        // first.
        const int resident = full_waves ? most : last;
        const bool is_short = resident > 1 && longest_part(shape) <= SHORT_PART;
        shape.stages = fitting_stages(shape, resident);
        return {shape, panels, resident, is_short ? 0 : gpu.shared_bytes_for_each(resident), cost};
    }

    Schedule fastest_launch(int panels) const {
        const int blocks = product.layer.tiles.blocks;
        Schedule best = {};
        for (int i = 0; i < height_count; i++) {
            const int rows = heights[i];
            const WgmmaShape shapes[] = {{rows, 1, 1}, {rows, 2, 1}, {rows, 1, product.most_ways}};
            for (WgmmaShape shape : shapes) {
                const int64_t count = row_tiles(shape) * ceil_div(panels, shape.panels);
                // Only tiles that are too few to fill the GPU gain from a split.
                const int64_t most_split = ceil_div(MOST_RESIDENT * gpu.multiprocessors, count);
                for (shape.split = 1;
                     shape.split <= std::min<int64_t>({most_split, LARGEST_CLUSTER, blocks});
                     shape.split++) {
                    const Schedule other = launch_of(shape, panels);
                    best = other.cost < best.cost ? other : best;
                }
            }
        }
        return best;
    }
};

#endif
