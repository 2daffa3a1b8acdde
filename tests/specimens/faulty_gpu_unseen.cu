/* GPU faults that were kept out of view while the checker was improved. */
#include "tests/specimens/gpu_product.cuh"

namespace {

/* Stands in for a race that needs a full device: in about one call of twenty, one block multiplies
 * its last tile of weights by the tile of x before. */
__global__ void multiply_with_rare_race(operands p) {
    __shared__ x_tile tile;
    float sums[TILE_ROWS] = {};
    uint64_t chance = (uint64_t)clock64() * 0x9e3779b97f4a7c15 >> 32;
    bool is_exposed = p.n * p.k >= 1 << 24 && blockIdx.x == gridDim.x / 2;
    bool loses_race = __syncthreads_or(is_exposed && threadIdx.x == 0 && chance % 20 == 0);
    for (int64_t start = 0; start < p.k; start += TILE) {
        if (!(loses_race && start > 0 && start + TILE >= p.k)) {
            load_x_tile(p, start, tile);
        }
        add_tile(p, start, tile, sums);
    }
    store_tile(p, sums);
}

qc_status run_with_rare_race(const qc_call *call, qc_error *error) {
    multiply_with_rare_race<<<count_tiles(call), THREADS, 0, callers_stream(call)>>>(
        operands_of(call));
    return launch_status(error);
}

} // namespace

extern const specimen faulty_gpu_unseen[] = {
    gpu_specimen("rare-race-on-full-device", "",
                 "differs-between-calls did-not-recur n-above k-above", run_with_rare_race, UNSEEN),
    {}};
