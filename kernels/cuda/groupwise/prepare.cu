// Chooses how a layer is kept, and builds it in one allocation of device memory.
#include "kernels/cuda/groupwise/prepare.cuh"

#include "kernels/cuda/groupwise/dense.cuh"
#include "kernels/cuda/groupwise/order.cuh"
#include "kernels/cuda/groupwise/pack.cuh"

namespace {

// A record that starts within one of the cache's sectors slows the GEMV by up to a quarter.
constexpr int SECTOR_BYTES = 32;
constexpr float LARGEST_F16 = 65504.0f;
// Every warp of the survey ends with atomics on the same three words, so there are few of them.
constexpr int64_t MOST_SURVEY_THREADS = 1 << 17;

struct Bias {
    const void *data; // may be NULL
    qc_dtype dtype, step_dtype;

    __device__ float of(int64_t column) const {
        return data ? round_to(step_dtype, load_float(data, dtype, column)) : 0.0f;
    }
};

// Facts about a whole layer, as words that start from 0 and can only grow.
struct Survey {
    uint32_t largest_scale_bits; // of the largest finite magnitude, as an f32
    uint32_t has_own_zeros;      // some zero point is not the usual one
    uint32_t has_wide_bias;      // x's type cannot hold some bias

    float largest_scale() const {
        float scale;
        memcpy(&scale, &largest_scale_bits, sizeof scale);
        return scale;
    }
};

// The zero point of a symmetric layer.
float usual_zero(const layer_layout &layout) {
    const layout_field &zero = layout.fields[ROLE_ZERO];
    return zero.kind == FIELD_CONSTANT ? zero.constant : ldexpf(1.0f, layout.dims.bits - 1);
}

template <typename Reader>
__global__ void survey_layer(const __grid_constant__ Reader reader, Bias bias, float usual_zero,
                             Survey *survey) {
    const layer_dims &dims = reader.layout.dims;
    const layout_field &scales = reader.layout.fields[ROLE_SCALE];
    uint32_t largest = 0;
    bool has_own_zeros = false, has_wide_bias = false;
    FOR_EACH(column, dims.n) {
        has_wide_bias |= round_to(dims.dtype, bias.of(column)) != bias.of(column);
    }
    FOR_EACH(index, scales.rows * scales.columns) {
        const Group group = reader.group({index % scales.rows, index / scales.rows});
        largest = max(largest, isfinite(group.scale) ? __float_as_uint(fabsf(group.scale)) : 0);
        has_own_zeros |= group.zero != usual_zero;
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    has_own_zeros = __any_sync(ALL_LANES, has_own_zeros);
    has_wide_bias = __any_sync(ALL_LANES, has_wide_bias);
    if (threadIdx.x % WARP == 0) {
        atomicMax(&survey->largest_scale_bits, largest);
        atomicMax(&survey->has_own_zeros, has_own_zeros);
        atomicMax(&survey->has_wide_bias, has_wide_bias);
    }
}

__global__ void copy_bias(Layer layer, Bias bias, int64_t padded_columns) {
    FOR_EACH(column, padded_columns) {
        layer.bias[column] = column < layer.n ? bias.of(column) : 0.0f;
        if (layer.narrow_bias) {
            store_float(layer.narrow_bias, layer.dtype, column, layer.bias[column]);
        }
    }
}

qc_status take_survey(const qc_call *call, const Source &source, const Bias &bias, Survey *survey,
                      qc_error *error) {
    const qc_device *device = call->device;
    const layout_field &scales = source.layout.fields[ROLE_SCALE];
    const int64_t threads = min(max(scales.rows * scales.columns, call->n), MOST_SURVEY_THREADS);
    DeviceArrays scratch;
    Survey *found = nullptr;
    TRY(scratch.allocate(
        call, [&] { found = scratch.take<Survey>(1); }, error));
    TRY(device->fill(device, found, 0, sizeof *found, call->stream, error));
    TRY(with_reader(source, error, [&](auto reader) {
        return launch(survey_layer<decltype(reader)>, each_of(threads), call->stream, error, reader,
                      bias, usual_zero(source.layout), found);
    }));
    return device->copy(device, survey, found, sizeof *found, call->stream, error);
}

// The fastest kernels take scales in x's type, and round each weight to it. That needs a type that
// holds the scales. In f16, it also must not overflow a weight that the format keeps finite.
bool needs_f32_scales(const Source &source, const Survey &survey) {
    const layer_layout &layout = source.layout;
    const bool narrows = layout.dims.dtype == QC_F16 && layout.weight_dtype != QC_F16;
    const bool may_overflow = ldexpf(survey.largest_scale(), layout.dims.bits) > LARGEST_F16;
    return source.scale_dtype() != layout.dims.dtype || (narrows && may_overflow);
}

// Brings the largest weight that the scales allow to just under f16's top: then none overflows, and
// small ones keep their precision.
float f16_boost(const Survey &survey, int bits) {
    constexpr int top_exponent = 15, most_shift = 64;
    int exponent;
    frexpf(survey.largest_scale(), &exponent);
    return ldexpf(1.0f, min(top_exponent - bits - exponent, most_shift));
}

void plan_zeros(const layer_layout &layout, const Survey &survey, Tiles *tiles) {
    const layout_field &zeros = layout.fields[ROLE_ZERO];
    tiles->fractional = zeros.kind == FIELD_FLOAT;
    tiles->zero = usual_zero(layout);
    if (!survey.has_own_zeros) {
        tiles->zero_bits = 0;
    } else if (zeros.kind == FIELD_INTEGER && layout.dims.bits == NIBBLE) {
        tiles->zero_bits = NIBBLE;
        tiles->zero = least_whole_zero(zeros);
    } else {
        tiles->zero_bits = BYTE_BITS * element_bytes(layout.dims.dtype);
    }
}

Tiles plan_tiles(const Source &source, const Order &order, const Survey &survey) {
    const layer_dims &dims = source.layout.dims;
    Tiles tiles = {};
    tiles.panels = ceil_div(dims.n, PANEL);
    tiles.blocks = static_cast<int>(ceil_div(order.length, BLOCK));
    tiles.bits = dims.bits;
    tiles.segment_shift = __builtin_ctz(order.segment / QUARTER);
    tiles.scale_bytes = element_bytes(needs_f32_scales(source, survey) ? QC_F32 : dims.dtype);
    plan_zeros(source.layout, survey, &tiles);
    tiles.segment_bytes = STRIP * tiles.scale_bytes + STRIP * tiles.zero_bits / BYTE_BITS;
    tiles.record_bytes =
        round_up(code_bytes(dims.bits) + BLOCK / order.segment * tiles.segment_bytes, SECTOR_BYTES);
    return tiles;
}

// All of the layer but its pointers.
Layer plan_layer(const Source &source, const Bias &bias, const Order &order, const Survey &survey) {
    const layer_dims &dims = source.layout.dims;
    Layer layer = {dims.dtype, dims.n, order.length};
    layer.has_bias = bias.data != nullptr;
    const bool boosts = dims.dtype == QC_F16 && needs_f32_scales(source, survey);
    layer.boost = boosts ? f16_boost(survey, dims.bits) : 1.0f;
    layer.tiled = order.segment != 0;
    if (layer.tiled) {
        layer.tiles = plan_tiles(source, order, survey);
    }
    return layer;
}

} // namespace

qc_status PreparedLayer::build(const qc_call *call, Gaps gaps, qc_error *error) {
    TRY(prepare_dense(error));
    packed_layer stored;
    TRY(find_layer(call, &stored, error));
    const Source given = source_of(stored);
    const Bias bias = {input_data(call, "bias"), qc_input(call, "bias")->dtype,
                       stored.layout.step_dtype};
    Order order;
    TRY(order_inputs(call, given, gaps == Gaps::ALLOWED, &order, error));
    Survey survey;
    TRY(take_survey(call, given, bias, &survey, error));
    layer = plan_layer(given, bias, order, survey);

    const int64_t columns = round_up(layer.n, PANEL);
    const int64_t listed = order.input_at.items ? order.listed() : 0;
    const size_t weight_bytes =
        layer.tiled ? columns / STRIP * layer.tiles.blocks * layer.tiles.record_bytes
                    : bytes_to_copy(stored);
    int32_t *input_at = nullptr;
    uint8_t *weights = nullptr;
    const auto place = [&] {
        layer.bias = arrays.take<float>(columns);
        if (layer.has_bias && !survey.has_wide_bias) {
            layer.narrow_bias = arrays.take<uint8_t>(columns * element_bytes(layer.dtype));
        }
        input_at = arrays.take<int32_t>(listed);
        weights = arrays.take<uint8_t>(weight_bytes);
    };
    TRY(arrays.allocate(call, place, error));

    TRY(launch(copy_bias, each_of(columns), call->stream, error, layer, bias, columns));
    if (listed) {
        layer.input_at = input_at;
        TRY(call->device->copy(call->device, input_at, order.input_at.items,
                               listed * sizeof *input_at, call->stream, error));
    }
    if (layer.tiled) {
        layer.tiles.records = weights;
        return pack_tiles(layer, given, call->stream, error);
    }
    TRY(copy_tensors(call, weights, &stored, error));
    source = source_of(stored);
    return QC_OK;
}
