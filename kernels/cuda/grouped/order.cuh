// Puts a layer's inputs in an order in which every segment lies within one group.
#ifndef KERNELS_CUDA_GROUPED_ORDER_CUH
#define KERNELS_CUDA_GROUPED_ORDER_CUH

#include "kernels/cuda/grouped/source.cuh"
#include "kernels/cuda/grouped/tiles.cuh"

#include <numeric>

// An array in host memory, of zeros at first.
template <typename T> struct HostArray {
    T *items = nullptr;

    HostArray() = default;
    HostArray(const HostArray &) = delete;
    ~HostArray() {
        free(items);
    }

    qc_status allocate(int64_t count, qc_error *error) {
        items = static_cast<T *>(calloc(count + 1, sizeof(T)));
        return items ? QC_OK : OUT_OF_MEMORY(error);
    }
};

struct Order {
    int64_t length;
    int segment;                 // 32, 64 or 128 positions; 0 if the groups fit none
    HostArray<int32_t> input_at; // as in Layer

    int64_t listed() const {
        return round_up(length, QUARTER);
    }
};

// The tiled kernels count positions and records in 32 bits; byte offsets have 64.
inline bool can_be_tiled(const Source &source) {
    const int64_t most_padded = 2 * source.k;
    return most_padded < INT32_MAX / 2 &&
           ceil_div(source.n, PANEL) * STRIPS_PER_PANEL * ceil_div(most_padded, BLOCK) < INT32_MAX;
}

// The group of each input: from `g_idx` if the layer has one, else by runs of equal length.
struct InputGroups {
    int64_t count, run;
    HostArray<int32_t> g_idx;
    HostArray<int64_t> sizes;

    int64_t of(int64_t input) const {
        return g_idx.items ? g_idx.items[input] : input / run;
    }
};

inline qc_status find_groups(const qc_call *call, const Source &source, InputGroups *groups,
                             qc_error *error) {
    // A DASH-Q group may cross rows, but not within a run that divides both it and the row.
    groups->run =
        source.format == Format::DASHQ ? std::gcd(source.k, source.group_size) : source.group_size;
    groups->count = ceil_div(source.k, groups->run);
    if (source.g_idx) {
        groups->count = qc_input(call, "scales")->shape[0];
        TRY(groups->g_idx.allocate(source.k, error));
        TRY(call->device->copy(call->device, groups->g_idx.items, source.g_idx,
                               source.k * sizeof(int32_t), call->stream, error));
    }
    TRY(groups->sizes.allocate(groups->count, error));
    for (int64_t input = 0; input < source.k; input++) {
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

inline int choose_segment(const InputGroups &groups, int64_t k, bool may_pad) {
    for (int segment = BLOCK; segment >= QUARTER; segment /= 2) {
        if (padded_length(groups, segment) == k) {
            return segment;
        }
    }
    return may_pad && padded_length(groups, QUARTER) <= 2 * k ? QUARTER : 0;
}

// A stable counting sort. It turns each group's size into its next free position.
inline void sort_inputs(InputGroups *groups, int64_t k, int step, const Order &order) {
    int64_t *next = groups->sizes.items, end = 0;
    for (int64_t group = 0; group < groups->count; group++) {
        const int64_t start = round_up(end, step);
        end = start + next[group];
        next[group] = start;
    }
    memset(order.input_at.items, 0xff, order.listed() * sizeof(int32_t));
    for (int64_t input = 0; input < k; input++) {
        order.input_at.items[next[groups->of(input)]++] = static_cast<int32_t>(input);
    }
}

inline qc_status order_inputs(const qc_call *call, const Source &source, bool may_pad, Order *order,
                              qc_error *error) {
    order->length = source.k;
    order->segment = 0;
    if (source.k == 0 || source.n == 0) {
        return QC_OK;
    }
    InputGroups groups;
    TRY(find_groups(call, source, &groups, error));
    order->segment = can_be_tiled(source) ? choose_segment(groups, source.k, may_pad) : 0;
    const int step = order->segment ? order->segment : 1;
    order->length = padded_length(groups, step);
    if (order->length != source.k || !in_order(groups, source.k)) {
        TRY(order->input_at.allocate(order->listed(), error));
        sort_inputs(&groups, source.k, step, *order);
    }
    return QC_OK;
}

#endif
