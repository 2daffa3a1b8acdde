// Puts a layer's inputs in an order in which every segment lies within one group.
#ifndef KERNELS_CUDA_GROUPWISE_ORDER_CUH
#define KERNELS_CUDA_GROUPWISE_ORDER_CUH

#include "kernels/cuda/groupwise/source.cuh"
#include "kernels/cuda/groupwise/tiles.cuh"

#include <algorithm>
#include <numeric>

// Gaps may make a layer up to this many times as long. Past that, it is not tiled.
constexpr int MOST_PADDING = 2;

// An array in host memory, of zeros at first.
template <typename T> struct HostArray {
    T *items = nullptr;

    HostArray() = default;
    HostArray(const HostArray &) = delete;
    ~HostArray() {
        free(items);
    }

    void clear() {
        free(items);
        items = nullptr;
    }

    qc_status allocate(int64_t count, qc_error *error) {
        clear();
        items = static_cast<T *>(calloc(count + 1, sizeof(T)));
        return items ? QC_OK : OUT_OF_MEMORY(error);
    }
};

struct Order {
    int64_t length;
    int segment;                 // 32, 64 or 128 positions, or 16 if coded; 0 if not tiled
    HostArray<int32_t> input_at; // as in Layer
    int64_t lists = 1;           // in `input_at`, each of `listed` items

    int64_t listed() const {
        return round_up(length, QUARTER);
    }

    int32_t input_of(int64_t position) const {
        if (input_at.items) {
            return input_at.items[position];
        }
        return position < length ? static_cast<int32_t>(position) : -1;
    }
};

// Of a field of integers, or of a constant.
inline float least_whole_zero(const layout_field &zeros) {
    if (zeros.kind == FIELD_CONSTANT) {
        return zeros.constant;
    }
    return zeros.wraps ? 0 : zeros.addend;
}

// The tiled kernels subtract zero points in x's type. That is exact for whole ones from 0 to
// 2^bits. For any others, it is right only if the format rounds each step to that type too.
inline bool zeros_suit_tiles(const layer_layout &layout) {
    const layout_field &zeros = layout.fields[ROLE_ZERO];
    if (zeros.kind == FIELD_FLOAT) {
        return layout.step_dtype == layout.dims.dtype && layout.weight_dtype == layout.dims.dtype;
    }
    const float least = least_whole_zero(zeros);
    const float most = zeros.kind == FIELD_CONSTANT ? least : least + (1 << zeros.bits) - 1;
    return least == floorf(least) && least >= 0 && most <= 1 << layout.dims.bits;
}

// The kernels for coded layers round no step, and subtract a zero point only if it is one whole
// number for all the codes.
inline bool layout_suits_tiles(const layer_layout &layout) {
    const layout_field &zeros = layout.fields[ROLE_ZERO];
    const bool has_one_zero =
        layout.levels == LEVELS_WHOLE ? zeros.kind == FIELD_CONSTANT : is_constant(zeros, 0);
    const bool is_unrounded = layout.step_dtype == QC_F32 && layout.weight_dtype == QC_F32;
    return zeros_suit_tiles(layout) && (is_affine(layout) || (has_one_zero && is_unrounded));
}

// The tiled kernels count positions and records in 32 bits; byte offsets have 64.
inline bool size_suits_tiles(const layer_dims &dims, int64_t experts) {
    const int64_t most_padded = MOST_PADDING * dims.k;
    return most_padded < INT32_MAX / 2 &&
           ceil_div(dims.n, PANEL) * STRIPS_PER_PANEL * ceil_div(most_padded, BLOCK) <
               INT32_MAX / experts;
}

// The group of each input: from the group index if the layer has one, else by runs of equal length.
struct InputGroups {
    int64_t count, run;
    HostArray<int32_t> index;
    HostArray<int64_t> sizes;

    int64_t of(int64_t input) const {
        return index.items ? index.items[input] : input / run;
    }
};

inline qc_status find_groups(const qc_call *call, const Source &source, InputGroups *groups,
                             qc_error *error) {
    const layer_layout &layout = source.layout;
    const int64_t k = layout.dims.k;
    // Groups that cross rows begin at other inputs in each row, but never within a run whose length
    // divides both the group size and K.
    groups->run = layout.groups_cross_rows ? std::gcd(k, source.group_size()) : source.group_size();
    groups->count = ceil_div(k, groups->run);
    if (source.group_index) {
        groups->count = layout.fields[ROLE_SCALE].columns;
        TRY(groups->index.allocate(k, error));
        TRY(call->device->copy(call->device, groups->index.items, source.group_index,
                               k * sizeof(int32_t), call->stream, error));
    }
    TRY(groups->sizes.allocate(groups->count, error));
    for (int64_t input = 0; input < k; input++) {
        groups->sizes.items[groups->of(input)]++;
    }
    return QC_OK;
}

inline bool in_order(const InputGroups &groups, int64_t k) {
    int64_t input = 1;
    while (input < k && groups.of(input - 1) <= groups.of(input)) {
        input++;
    }
    return input >= k;
}

// The number of positions if each group starts on a multiple of `step`.
inline int64_t padded_length(const InputGroups &groups, int step) {
    int64_t length = 0;
    for (int64_t group = 0; group < groups.count; group++) {
        if (groups.sizes.items[group] > 0) {
            length = round_up(length, step) + groups.sizes.items[group];
        }
    }
    return length;
}

inline int choose_segment(const InputGroups &groups, int64_t k, int shortest, bool may_pad) {
    for (int segment = BLOCK; segment >= shortest; segment /= 2) {
        if (padded_length(groups, segment) == k) {
            return segment;
        }
    }
    return may_pad && padded_length(groups, QUARTER) <= MOST_PADDING * k ? QUARTER : 0;
}

// A stable counting sort. It turns each group's size into its next free position.
inline void sort_inputs(InputGroups *groups, int64_t k, int step, const Order &order) {
    int64_t *next = groups->sizes.items, end = 0;
    for (int64_t group = 0; group < groups->count; group++) {
        const int64_t start = round_up(end, step);
        end = start + next[group];
        next[group] = start;
    }
    std::fill_n(order.input_at.items, order.listed(), -1);
    for (int64_t input = 0; input < k; input++) {
        order.input_at.items[next[groups->of(input)]++] = static_cast<int32_t>(input);
    }
}

inline qc_status order_inputs(const qc_call *call, const Source &source, bool may_pad, Order *order,
                              qc_error *error) {
    const layer_dims &dims = source.layout.dims;
    order->segment = 0;
    InputGroups groups;
    TRY(find_groups(call, source, &groups, error));
    if (layout_suits_tiles(source.layout) && size_suits_tiles(dims, layer_count(call))) {
        const int shortest = is_affine(source.layout) ? QUARTER : HALF_QUARTER;
        order->segment = choose_segment(groups, dims.k, shortest, may_pad);
    }
    const int step = order->segment ? order->segment : 1;
    order->length = padded_length(groups, step);
    if (order->length != dims.k || !in_order(groups, dims.k)) {
        TRY(order->input_at.allocate(order->listed(), error));
        sort_inputs(&groups, dims.k, step, *order);
    }
    return QC_OK;
}

#endif
