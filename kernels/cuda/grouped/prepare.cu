// Chooses a layer's layout, and builds it in one allocation of device memory.
#include "kernels/cuda/grouped/order.cuh"
#include "kernels/cuda/grouped/pack.cuh"
#include "kernels/cuda/grouped/source_tensors.cuh"

namespace {

// Facts about all the groups of a layer, as words that start from 0 and can only grow.
struct Survey {
    uint32_t largest_scale; // the bits of a finite magnitude
    uint32_t off_centre;    // some zero is not 2^(bits - 1)
};

__global__ void survey_groups(Source source, Survey *survey) {
    uint32_t largest = 0;
    bool off_centre = false;
    FOR_EACH(group, source.groups) {
        const float scale = fabsf(source.scale(group));
        largest = max(largest, isfinite(scale) ? __float_as_uint(scale) : 0);
        off_centre |= source.zero(group) != 1 << (source.bits - 1);
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    off_centre = __any_sync(ALL_LANES, off_centre);
    if (threadIdx.x % WARP == 0) {
        atomicMax(&survey->largest_scale, largest);
        atomicMax(&survey->off_centre, off_centre);
    }
}

__global__ void widen_bias(Source source, int64_t padded, float *bias) {
    FOR_EACH(column, padded) {
        bias[column] = column < source.n ? source.bias_of(column) : 0.0f;
    }
}

qc_status take_survey(const qc_call *call, const Source &source, Survey *survey, qc_error *error) {
    const qc_device *device = call->device;
    DeviceArrays scratch;
    Survey *found = nullptr;
    TRY(scratch.allocate(
        call, [&] { found = scratch.take<Survey>(1); }, error));
    TRY(device->fill(device, found, 0, sizeof *found, call->stream, error));
    TRY(launch(survey_groups, each_of(source.groups), call->stream, error, source, found));
    return device->copy(device, survey, found, sizeof *found, call->stream, error);
}

// Lifts the largest weight to just under f16's top, so that small scales keep their precision.
// It lowers scales only when f16 could not hold them at all.
float f16_boost(const Survey &survey, int bits) {
    constexpr int top_exponent = 15, most_shift = 64;
    constexpr float f16_max = 65504.0f;
    float largest;
    memcpy(&largest, &survey.largest_scale, sizeof largest);
    int exponent;
    frexpf(largest, &exponent);
    const int shift = min(top_exponent - bits - exponent, most_shift);
    return ldexpf(1.0f, largest > f16_max ? shift : max(shift, 0));
}

Tiles plan_tiles(const Source &source, const Order &order, const Survey &survey) {
    const int x_bytes = element_bytes(source.dtype);
    const bool own_scales = source.weight_dtype() == source.dtype;
    Tiles tiles = {};
    tiles.panels = ceil_div(source.n, PANEL);
    tiles.blocks = static_cast<int>(ceil_div(order.length, BLOCK));
    tiles.bits = source.bits;
    tiles.segment_shift = __builtin_ctz(order.segment / QUARTER);
    tiles.scale_bytes = own_scales ? x_bytes : sizeof(float);
    tiles.zero_bytes = survey.off_centre ? x_bytes : 0;
    tiles.segment_bytes = STRIP * (tiles.scale_bytes + tiles.zero_bytes);
    tiles.record_bytes = code_bytes(source.bits) + BLOCK / order.segment * tiles.segment_bytes;
    tiles.zero = static_cast<float>(1 << (source.bits - 1));
    tiles.fractional = source.format == Format::DASHQ;
    tiles.boost = source.dtype == QC_F16 && !own_scales ? f16_boost(survey, source.bits) : 1.0f;
    return tiles;
}

qc_status fill_layer(const qc_call *call, const Source &source, const Order &order,
                     DeviceArrays *memory, Layer *layer, qc_error *error) {
    Tiles &tiles = layer->tiles;
    const int64_t columns = round_up(source.n, PANEL);
    const int64_t listed = order.input_at.items ? order.length : 0;
    int32_t *input_at = nullptr;
    uint8_t *weights = nullptr;
    const auto place = [&] {
        layer->bias = memory->take<float>(columns);
        input_at = memory->take<int32_t>(listed);
        weights =
            memory->take<uint8_t>(layer->tiled ? columns / STRIP * tiles.blocks * tiles.record_bytes
                                               : source_bytes(call));
    };
    TRY(memory->allocate(call, place, error));
    TRY(launch(widen_bias, each_of(columns), call->stream, error, source, columns, layer->bias));
    if (listed) {
        layer->input_at = input_at;
        TRY(call->device->copy(call->device, input_at, order.input_at.items,
                               listed * sizeof *input_at, call->stream, error));
    }
    if (!layer->tiled) {
        return keep_source(call, weights, &layer->source, error);
    }
    tiles.records = weights;
    return pack_tiles(*layer, source, call->stream, error);
}

} // namespace

qc_status build_layer(const qc_call *call, bool may_pad, DeviceArrays *memory, Layer *layer,
                      qc_error *error) {
    const Source source = source_of(call);
    Order order;
    TRY(order_inputs(call, source, may_pad, &order, error));
    layer->dtype = source.dtype;
    layer->n = source.n;
    layer->length = order.length;
    layer->has_bias = source.bias != nullptr;
    layer->tiled = order.segment != 0;
    if (layer->tiled) {
        Survey survey;
        TRY(take_survey(call, source, &survey, error));
        layer->tiles = plan_tiles(source, order, survey);
    } else {
        layer->source = source;
    }
    return fill_layer(call, source, order, memory, layer, error);
}
