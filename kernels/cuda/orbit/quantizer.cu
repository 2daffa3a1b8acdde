// Prepares a Quantizer's tables.
#include "kernels/cuda/orbit/quantize.cuh"

#include <float.h>

namespace {

constexpr int MOST_LEVELS = 256;

// Padding reads the zero that follows the row.
__global__ void make_gather_table(const int32_t *perm, const int8_t *signs, int64_t k,
                                  uint32_t *table) {
    FOR_EACH(place, round_up(k, WARP_SPAN)) {
        uint32_t entry = k;
        if (place < k) {
            entry = perm[place] | (signs[place] < 0 ? SIGN_BIT : 0);
        }
        table[gather_slot(place)] = entry;
    }
}

// The floats in ascending order, with +0 at rank 0.
float float_of_rank(int64_t rank) {
    const uint32_t bits = rank < 0 ? SIGN_BIT - rank : rank;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The largest value whose rounded product with `scale` is not above the boundary.
float unscaled(float boundary, float scale) {
    constexpr int64_t infinity = 0x7f800000;
    int64_t low = -infinity, high = infinity;
    while (low < high) {
        const int64_t middle = high - (high - low) / 2;
        if (float_of_rank(middle) * scale <= boundary) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return float_of_rank(low);
}

// Centres the cells on the middle boundary, and takes a width in the middle of those that work.
// It asks for a margin, far above rounding errors, so the device agrees on each boundary's cell.
Cells cut_into_cells(const Boundary *boundaries, int count) {
    constexpr double half_cell = 0.49;
    const int middle = count / 2;
    const double centre = boundaries[middle].value;
    double least = 0, most = INFINITY; // cells to a unit
    for (int j = 0; j < count; j++) {
        const int cells = abs(j - middle);
        const double distance = fabs(boundaries[j].value - centre);
        least = cells > 0 ? fmax(least, (cells - half_cell) / distance) : least;
        most = cells > 0 && cells < middle ? fmin(most, (cells + half_cell) / distance) : most;
    }
    const float slope = static_cast<float>((least + fmin(most, 3 * least)) / 2 / (count - 1));
    const float intercept = static_cast<float>(0.5 - centre * slope);
    const bool works = least <= most && isnormal(slope) && fabsf(intercept) < 16;
    return {works ? count : 0, slope, intercept};
}

// Fills `table` so that its cells give the codes of f32(value * scale).
Cells tabulate(const float *boundaries, int count, float scale, Boundary (&table)[WARP]) {
    bool ordinary = count <= MOST_CELLS;
    for (int lane = 0; lane < WARP; lane++) {
        const float given = boundaries[min(lane, count - 1)], value = unscaled(given, scale);
        table[lane] = {(double{value} + nextafterf(value, INFINITY)) / 2, value};
        // A quotient can lie exactly on the midpoint of two subnormals.
        ordinary &= given == 0 || (isnormal(given) && fabsf(given) > FLT_MIN);
    }
    return ordinary ? cut_into_cells(table, count) : Cells{};
}

} // namespace

void Quantizer::place(const qc_call *call, DeviceArrays &arrays) {
    gather = arrays.take<uint32_t>(round_up(call->k, WARP_SPAN));
    lane_boundaries = arrays.take<Boundary>(WARP);
    boundaries = arrays.take<float>((1 << call->bits) - 1);
}

qc_status Quantizer::fill(const qc_call *call, qc_error *error) {
    const int count = (1 << call->bits) - 1;
    float own_boundaries[MOST_LEVELS];
    TRY(copy_input(call, "boundaries", boundaries, count * sizeof(float), error));
    TRY(copy_input(call, "boundaries", own_boundaries, count * sizeof(float), error));
    writes_levels = input_data(call, "a_table") != nullptr;
    if (writes_levels) {
        TRY(copy_input(call, "a_table", &levels, sizeof levels, error));
    }
    hadamard = Hadamard::of(call);
    eps = static_cast<float>(qc_parameter(call, "eps")->real);
    bits = call->bits;
    divides_last = strcmp(call->op, "quantize_weight") == 0;
    Boundary table[WARP] = {};
    cells = tabulate(own_boundaries, count, divides_last ? 1 : hadamard.scale, table);
    TRY(call->device->copy(call->device, lane_boundaries, table, sizeof table, call->stream,
                           error));
    in_thread_order = writes_levels && cells.count && call->k % WARP_SPAN == 0;
    return launch(make_gather_table, each_of(round_up(call->k, WARP_SPAN)), call->stream, error,
                  input_data<int32_t>(call, "perm"), input_data<int8_t>(call, "signs"), call->k,
                  gather);
}
