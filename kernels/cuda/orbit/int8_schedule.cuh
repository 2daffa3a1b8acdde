// How the wgmma kernel's work is cut up; int8_sm90.cu describes its two modes.
#ifndef KERNELS_CUDA_ORBIT_INT8_SCHEDULE_CUH
#define KERNELS_CUDA_ORBIT_INT8_SCHEDULE_CUH

#include "kernels/cuda/orbit/int8.cuh"

#include <math.h>

constexpr int FEWEST_TOKENS = 16, FEWEST_STREAMING_TOKENS = 112, MOST_TOKENS = 256;

constexpr int TILE_TOKENS[] = {256, 192, 128, 112, 64, 32, 16};

// The tokens of the next smaller tile; 0 after the smallest.
constexpr int narrower(int tokens) {
    for (const int tile : TILE_TOKENS) {
        if (tile < tokens) {
            return tile;
        }
    }
    return 0;
}

struct Schedule {
    int tokens; // in a tile
    bool streams;
    unsigned splits; // of K, and the size of a cluster; 1 when streaming
    unsigned token_tiles, output_tiles;

    Schedule(const Int8Product &product, int tile_tokens, bool streaming, unsigned k_splits)
        : tokens(tile_tokens), streams(streaming), splits(k_splits),
          token_tiles(ceil_div(product.m, tokens)),
          output_tiles(ceil_div(product.n, TILE_OUTPUTS)) {}

    __host__ __device__ unsigned tiles() const {
        return token_tiles * output_tiles;
    }

    unsigned blocks(const Gpu &gpu) const {
        return streams && tiles() > unsigned(gpu.multiprocessors) ? gpu.multiprocessors
                                                                  : tiles() * splits;
    }

    // Fitted to timings on Hopper. Look-ups bound the step of a narrow tile, and the tensor cores
    // that of a wide one.
    double microseconds(int steps, const Gpu &gpu) const {
        constexpr double start = 2.5;
        const double waves = ceil(double(tiles()) / gpu.clusters[1][splits]);
        const double loop = ceil_div(steps, splits) * fmax(0.21 + 0.001 * tokens, 0.0021 * tokens);
        return streams ? start + waves * (loop + 0.007 * tokens)
                       : waves * (start + loop + 0.025 * tokens);
    }
};

inline Schedule fastest_schedule(const Int8Product &product, const Gpu &gpu) {
    const bool tma_can_store = product.dtype != QC_F32 && !product.acc && product.n % 8 == 0 &&
                               product.m <= INT32_MAX && product.n <= INT32_MAX;
    Schedule best(product, MOST_TOKENS, false, 1);
    const auto consider = [&](const Schedule &other) {
        if (other.microseconds(product.steps, gpu) < best.microseconds(product.steps, gpu)) {
            best = other;
        }
    };
    for (int tokens = MOST_TOKENS; tokens >= FEWEST_TOKENS; tokens = narrower(tokens)) {
        if (tma_can_store && tokens >= FEWEST_STREAMING_TOKENS) {
            consider({product, tokens, true, 1});
        }
        for (unsigned splits = 1; splits <= LARGEST_CLUSTER && int(splits) <= product.steps;
             splits++) {
            consider({product, tokens, false, splits});
        }
    }
    return best;
}

// A block's part of a tile.
struct Work {
    int64_t first_token;
    int output_tile, tokens, first_step, last_step;
    unsigned tile;

    __device__ Work(const Int8Product &product, const Schedule &schedule)
        : tile(blockIdx.x / schedule.splits) {
        const unsigned split = blockIdx.x % schedule.splits;
        first_step = product.steps * split / schedule.splits;
        last_step = product.steps * (split + 1) / schedule.splits;
        locate(product, schedule);
    }

    // False if the block has no more tiles.
    __device__ bool advance(const Int8Product &product, const Schedule &schedule) {
        tile += gridDim.x;
        if (tile >= schedule.tiles()) {
            return false;
        }
        locate(product, schedule);
        return true;
    }

    // Tiles run down bands of a few token tiles, so that those in flight share much of their data.
    __device__ void locate(const Int8Product &product, const Schedule &schedule) {
        constexpr unsigned band = 8;
        const unsigned top = tile / (band * schedule.output_tiles) * band;
        const unsigned inside = tile - top * schedule.output_tiles;
        const unsigned height = min(band, schedule.token_tiles - top);
        first_token = int64_t{top + inside % height} * schedule.tokens;
        tokens = int(min(product.m - first_token, int64_t{schedule.tokens}));
        output_tile = inside / height;
    }
};

#endif
