// Chooses a layer's layout, and builds it in one allocation of device memory.
#include "kernels/cuda/grouped/order.cuh"
#include "kernels/cuda/grouped/pack.cuh"
#include "kernels/cuda/grouped/source_tensors.cuh"

namespace {

// A record that starts within one of the cache's sectors slows the GEMV by up to a quarter.
constexpr int SECTOR_BYTES = 32;

// Facts about a whole layer, as words that start from 0 and can only grow.
struct Survey {
    uint32_t largest_scale; // the bits of a finite magnitude
    uint32_t off_centre;    // some zero is not 2^(bits - 1)
    uint32_t wide_bias;     // x's type cannot hold some bias
};

__global__ void survey_layer(Source source, Survey *survey) {
    uint32_t largest = 0;
    bool off_centre = false, wide_bias = false;
    FOR_EACH(column, source.n) {
        wide_bias |= round_to(source.dtype, source.bias_of(column)) != source.bias_of(column);
    }
    FOR_EACH(group, source.groups) {
        const float scale = fabsf(source.scale(group));
        largest = max(largest, isfinite(scale) ? __float_as_uint(scale) : 0);
        off_centre |= source.zero(group) != 1 << (source.bits - 1);
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    off_centre = __any_sync(ALL_LANES, off_centre);
    wide_bias = __any_sync(ALL_LANES, wide_bias);
    if (threadIdx.x % WARP == 0) {
        atomicMax(&survey->wide_bias, wide_bias);
        atomicMax(&survey->largest_scale, largest);
        atomicMax(&survey->off_centre, off_centre);
    }
}

__global__ void copy_bias(Source source, int64_t padded, float *wide, void *narrow) {
    FOR_EACH(column, padded) {
        wide[column] = column < source.n ? source.bias_of(column) : 0.0f;
        if (narrow) {
            store_float(narrow, source.dtype, column, wide[column]);
        }
    }
}

qc_status take_survey(const qc_call *call, const Source &source, Survey *survey, qc_error *error) {
    const qc_device *device = call->device;
    DeviceArrays scratch;
    Survey *found = nullptr;
    TRY(scratch.allocate(
        call, [&] { found = scratch.take<Survey>(1); }, error));
    TRY(device->fill(device, found, 0, sizeof *found, call->stream, error));
    TRY(launch(survey_layer, each_of(max(source.groups, source.n)), call->stream, error, source,
               found));
    return device->copy(device, survey, found, sizeof *found, call->stream, error);
}

// Brings the largest weight that the scales allow to just under f16's top: then none overflows, and
// small ones keep their precision.
float f16_boost(const Survey &survey, int bits) {
    constexpr int top_exponent = 15, most_shift = 64;
    float largest;
    memcpy(&largest, &survey.largest_scale, sizeof largest);
    int exponent;
    frexpf(largest, &exponent);
    return ldexpf(1.0f, min(top_exponent - bits - exponent, most_shift));
}

Tiles plan_tiles(const Source &source, const Order &order, const Survey &survey) {
    const int x_bytes = element_bytes(source.dtype);
    const bool nibbles =
        source.format == Format::GPTQ && source.bits == NIBBLE && survey.off_centre;
    Tiles tiles = {};
    tiles.panels = ceil_div(source.n, PANEL);
    tiles.blocks = static_cast<int>(ceil_div(order.length, BLOCK));
    tiles.bits = source.bits;
    tiles.segment_shift = __builtin_ctz(order.segment / QUARTER);
    tiles.scale_bytes = source.weight_dtype() == source.dtype ? x_bytes : sizeof(float);
    tiles.zero_bits = nibbles ? NIBBLE : survey.off_centre ? 8 * x_bytes : 0;
    tiles.segment_bytes = STRIP * tiles.scale_bytes + STRIP * tiles.zero_bits / 8;
    tiles.record_bytes = round_up(
        code_bytes(source.bits) + BLOCK / order.segment * tiles.segment_bytes, SECTOR_BYTES);
    tiles.zero = static_cast<float>(nibbles ? source.zero_rule.least() : 1 << (source.bits - 1));
    tiles.fractional = source.format == Format::DASHQ;
    return tiles;
}

qc_status fill_layer(const qc_call *call, const Source &source, const Order &order,
                     const Survey &survey, DeviceArrays *memory, Layer *layer, qc_error *error) {
    Tiles &tiles = layer->tiles;
    const int64_t columns = round_up(source.n, PANEL);
    const int64_t listed = order.input_at.items ? order.listed() : 0;
    int32_t *input_at = nullptr;
    uint8_t *weights = nullptr;
    const auto place = [&] {
        layer->bias = memory->take<float>(columns);
        if (layer->has_bias && !survey.wide_bias) {
            layer->narrow_bias = memory->take<uint8_t>(columns * element_bytes(source.dtype));
        }
        input_at = memory->take<int32_t>(listed);
        weights =
            memory->take<uint8_t>(layer->tiled ? columns / STRIP * tiles.blocks * tiles.record_bytes
                                               : source_bytes(call));
    };
    TRY(memory->allocate(call, place, error));
    TRY(launch(copy_bias, each_of(columns), call->stream, error, source, columns, layer->bias,
               layer->narrow_bias));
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
    Survey survey;
    TRY(take_survey(call, source, &survey, error));
    const bool narrows = source.dtype == QC_F16 && source.weight_dtype() != QC_F16;
    layer->boost = narrows ? f16_boost(survey, source.bits) : 1.0f;
    layer->dtype = source.dtype;
    layer->n = source.n;
    layer->length = order.length;
    layer->has_bias = source.bias != nullptr;
    layer->tiled = order.segment != 0;
    if (layer->tiled) {
        layer->tiles = plan_tiles(source, order, survey);
    } else {
        layer->source = source;
    }
    return fill_layer(call, source, order, survey, memory, layer, error);
}
