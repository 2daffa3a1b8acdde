// Builds a layer, or a stack of experts, in one allocation of device memory.
#include "kernels/cuda/groupwise/prepare.cuh"

#include "kernels/cuda/groupwise/dense.cuh"
#include "kernels/cuda/groupwise/pack_coded.cuh"
#include "kernels/cuda/groupwise/plan.cuh"

namespace {

// One expert as the call stores it. An ordinary layer counts as the only expert.
struct Expert {
    packed_layer stored;
    Source source;
    Bias bias;
};

qc_status find_expert(const qc_call *call, int64_t index, Expert *expert, qc_error *error) {
    const qc_call own = layer_call(call, index);
    TRY(find_layer(&own, &expert->stored, error));
    expert->source = source_of(expert->stored);
    expert->bias = bias_of(&own, expert->stored.layout);
    return QC_OK;
}

template <typename Body>
qc_status for_each_expert(const qc_call *call, qc_error *error, Body body) {
    for (int64_t index = 0; index < layer_count(call); index++) {
        Expert expert;
        TRY(find_expert(call, index, &expert, error));
        TRY(body(index, expert));
    }
    return QC_OK;
}

// Each expert with a group index gets a list of its own. The stack is tiled only if they all agree
// on the length and the segment, and is otherwise left in the order of its inputs.
qc_status order_experts(const qc_call *call, const Source &first, Order *order, qc_error *error) {
    TRY(order_inputs(call, first, true, order, error));
    bool is_tiled = order->segment != 0, is_reordered = order->input_at.items != nullptr;
    if (is_tiled && first.group_index) {
        order->lists = call->experts;
        TRY(order->input_at.allocate(order->lists * order->listed(), error));
        TRY(for_each_expert(call, error, [&](int64_t index, const Expert &expert) {
            Order own;
            TRY(order_inputs(call, expert.source, true, &own, error));
            is_tiled = is_tiled && own.length == order->length && own.segment == order->segment;
            is_reordered = is_reordered || own.input_at.items;
            for (int64_t i = 0; is_tiled && i < own.listed(); i++) {
                order->input_at.items[index * own.listed() + i] = own.input_of(i);
            }
            return QC_OK;
        }));
    }
    if (!is_tiled) {
        order->segment = 0;
        order->length = call->k;
    }
    if (!is_tiled || !is_reordered) {
        order->input_at.clear();
    }
    return QC_OK;
}

qc_status take_survey(const qc_call *call, Survey *survey, qc_error *error) {
    const qc_device *device = call->device;
    DeviceArrays scratch;
    Survey *found = nullptr;
    TRY(scratch.allocate(
        call, [&] { found = scratch.take<Survey>(1); }, error));
    TRY(device->fill(device, found, 0, sizeof *found, call->stream, error));
    TRY(for_each_expert(call, error, [&](int64_t, const Expert &expert) {
        return add_to_survey(expert.source, expert.bias, found, call->stream, error);
    }));
    return device->copy(device, survey, found, sizeof *found, call->stream, error);
}

__global__ void write_bias(Layer layer, Bias bias) {
    FOR_EACH(column, layer.padded_columns()) {
        layer.bias[column] = column < layer.n ? bias.of(column) : 0.0f;
        if (layer.narrow_bias) {
            store_float(layer.narrow_bias, layer.dtype, column, layer.bias[column]);
        }
    }
}

// One expert's part of the stack's arrays. `weights` is its own.
Layer part_of(Layer layer, int64_t expert, uint8_t *weights) {
    layer.bias += expert * layer.padded_columns();
    layer.input_at += expert * layer.order_step;
    layer.tiles.records = weights;
    return layer;
}

// Copies the tensors of a layer that is not tiled. `listed` may be NULL.
qc_status keep_source(const qc_call *call, packed_layer stored, uint8_t *weights, Source *source,
                      AnyReader *listed, qc_error *error) {
    TRY(copy_tensors(call, weights, &stored, error));
    *source = source_of(stored);
    const AnyReader reader(*source);
    return listed ? call->device->copy(call->device, listed, &reader, sizeof reader, call->stream,
                                       error)
                  : QC_OK;
}

} // namespace

Bias bias_of(const qc_call *call, const layer_layout &layout) {
    return {input_data(call, "bias"), qc_input(call, "bias")->dtype, layout.step_dtype};
}

qc_status copy_bias(const Layer &layer, const Bias &bias, void *stream, qc_error *error) {
    return launch(write_bias, each_of(layer.padded_columns()), stream, error, layer, bias);
}

qc_status PreparedLayer::build(const qc_call *call, Gaps gaps, qc_error *error) {
    TRY(prepare_dense(error));
    Expert first;
    TRY(find_expert(call, 0, &first, error));
    Order order;
    TRY(call->experts ? order_experts(call, first.source, &order, error)
                      : order_inputs(call, first.source, gaps == Gaps::ALLOWED, &order, error));
    Survey survey;
    TRY(take_survey(call, &survey, error));
    layer = plan_layer(first.source, first.bias, order, survey);

    const int64_t count = layer_count(call), columns = layer.padded_columns();
    const int64_t listed = order.input_at.items ? order.lists * order.listed() : 0;
    const size_t weight_bytes =
        layer.tiled ? columns / STRIP * layer.tiles.blocks * layer.tiles.record_bytes
                    : bytes_to_copy(first.stored);
    int32_t *input_at = nullptr;
    uint8_t *weights = nullptr;
    AnyReader *readers = nullptr;
    const auto place = [&] {
        layer.bias = arrays.take<float>(count * columns);
        if (layer.has_bias && !survey.has_wide_bias && !call->experts) {
            layer.narrow_bias = arrays.take<uint8_t>(columns * element_bytes(layer.dtype));
        }
        if (call->experts && !layer.tiled) {
            readers = arrays.take<AnyReader>(count);
        }
        input_at = arrays.take<int32_t>(listed);
        weights = arrays.take<uint8_t>(count * weight_bytes);
    };
    TRY(arrays.allocate(call, place, error));

    layer.tiles.records = weights;
    layer.readers = readers;
    if (listed) {
        layer.input_at = input_at;
        layer.order_step = order.lists > 1 ? order.listed() : 0;
        TRY(call->device->copy(call->device, input_at, order.input_at.items,
                               listed * sizeof *input_at, call->stream, error));
    }
    return for_each_expert(call, error, [&](int64_t index, const Expert &expert) {
        const Layer part = part_of(layer, index, weights + index * weight_bytes);
        TRY(copy_bias(part, expert.bias, call->stream, error));
        if (!layer.tiled) {
            return keep_source(call, expert.stored, part.tiles.records, &source,
                               readers ? readers + index : nullptr, error);
        }
        return layer.tiles.coded ? pack_coded_tiles(part, expert.source, call->stream, error)
                                 : pack_tiles(part, expert.source, call->stream, error);
    });
}
