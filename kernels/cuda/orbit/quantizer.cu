// Prepares a Quantizer's tables.
#include "kernels/cuda/orbit/quantize.cuh"

namespace {

constexpr int MOST_LEVELS = 256;

// Padding reads the zero that follows the row.
__global__ void make_gather_table(const int32_t *perm, const int8_t *signs, int64_t k,
                                  uint32_t *table) {
    FOR_EACH(place, round_up(k, WARP_SPAN)) {
        table[gather_slot(place)] = place < k ? perm[place] | (signs[place] < 0 ? SIGN_BIT : 0) : k;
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

} // namespace

Cells Cells::of(const float *boundaries, int count, float scale, const int8_t *levels,
                Cell (&table)[WARP]) {
    Cells cells = {};
    const float lowest = unscaled(boundaries[0], scale);
    cells.slope = 1 / (unscaled(boundaries[count - 1], scale) - lowest);
    cells.intercept = -lowest * cells.slope;
    int code = 0;
    for (int cell = 0; cell < WARP; cell++) {
        const float next = code < count ? unscaled(boundaries[code], scale) : INFINITY;
        const bool inside = code < count && cells.cell_of(next) == 0x1p23f + cell;
        table[cell] = {inside ? next : INFINITY, levels ? levels[code] : code};
        code += inside;
    }
    cells.usable = code == count && cells.slope > 0 && isfinite(cells.slope + cells.intercept);
    return cells;
}

void Quantizer::place(const qc_call *call, DeviceArrays &arrays) {
    gather = arrays.take<uint32_t>(round_up(call->k, WARP_SPAN));
    cell_table = arrays.take<Cell>(WARP);
    boundaries = arrays.take<float>((1 << call->bits) - 1);
    levels = input_data(call, "a_table") ? arrays.take<int8_t>(1 << call->bits) : nullptr;
}

qc_status Quantizer::fill(const qc_call *call, qc_error *error) {
    const int count = (1 << call->bits) - 1;
    float own_boundaries[MOST_LEVELS];
    int8_t own_levels[MOST_LEVELS];
    TRY(copy_input(call, "boundaries", boundaries, count * sizeof(float), error));
    TRY(copy_input(call, "boundaries", own_boundaries, count * sizeof(float), error));
    if (levels) {
        TRY(copy_input(call, "a_table", levels, count + 1, error));
        TRY(copy_input(call, "a_table", own_levels, count + 1, error));
    }
    hadamard = Hadamard::of(call);
    eps = static_cast<float>(qc_parameter(call, "eps")->real);
    bits = call->bits;
    divides_last = strcmp(call->op, "quantize_weight") == 0;
    Cell table[WARP];
    cells = Cells::of(own_boundaries, count, divides_last ? 1 : hadamard.scale,
                      levels ? own_levels : nullptr, table);
    TRY(call->device->copy(call->device, cell_table, table, sizeof table, call->stream, error));
    in_thread_order = levels && cells.usable && call->k % WARP_SPAN == 0;
    return launch(make_gather_table, each_of(round_up(call->k, WARP_SPAN)), call->stream, error,
                  input_data<int32_t>(call, "perm"), input_data<int8_t>(call, "signs"), call->k,
                  gather);
}
