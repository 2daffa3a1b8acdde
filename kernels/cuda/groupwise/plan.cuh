// Chooses the form of a layer's records, and how its weights are brought into the range of f16.
#ifndef KERNELS_CUDA_GROUPWISE_PLAN_CUH
#define KERNELS_CUDA_GROUPWISE_PLAN_CUH

#include "kernels/cuda/groupwise/layer.cuh"
#include "kernels/cuda/groupwise/order.cuh"
#include "kernels/cuda/groupwise/survey.cuh"

// The fastest kernels take scales in x's type, and round each weight to it. That needs a type that
// holds the scales. In f16, it also must not overflow a weight that the format keeps finite.
inline bool needs_f32_scales(const Source &source, const Survey &survey) {
    const layer_layout &layout = source.layout;
    const bool narrows = layout.dims.dtype == QC_F16 && layout.weight_dtype != QC_F16;
    const bool may_overflow = ldexpf(survey.scales.largest(), layout.dims.bits) > LARGEST_F16;
    return source.scale_dtype() != layout.dims.dtype || (narrows && may_overflow);
}

inline void plan_zeros(const layer_layout &layout, const Survey &survey, Tiles *tiles) {
    const layout_field &zeros = layout.fields[ROLE_ZERO];
    tiles->fractional = zeros.kind == FIELD_FLOAT;
    if (!survey.has_own_zeros) {
        tiles->zero_bits = 0;
    } else if (zeros.kind == FIELD_INTEGER && layout.dims.bits == NIBBLE) {
        tiles->zero_bits = NIBBLE;
        tiles->zero = least_whole_zero(zeros);
    } else {
        tiles->zero_bits = BYTE_BITS * element_bytes(layout.dims.dtype);
    }
}

// The number by which E2M1 multiplies to the layout's table; 0 if there is none.
inline float multiple_of_e2m1(const layer_layout &layout) {
    const float multiple = layout.table[2] / E2M1_LEVELS[2];
    for (int code = 0; code < TABLE_LEVELS; code++) {
        if (layout.levels != LEVELS_TABLE || layout.table[code] != multiple * E2M1_LEVELS[code]) {
            return 0;
        }
    }
    return multiple;
}

inline bool is_float_field(const layout_field &field, qc_dtype dtype) {
    return field.kind == FIELD_FLOAT && field.dtype == dtype;
}

// The narrowest storage that keeps the values of a role and of the super-scales that multiply it.
// Minima can share only F32, F16 and INTEGER with the scales.
inline ScaleStorage storage_of(const layout_field &field, const layout_field &supers,
                               const Order &order) {
    if (is_float_field(field, QC_F16) && (is_constant(supers, 1) || is_constant(supers, -1))) {
        return ScaleStorage::F16;
    }
    const bool one_super_in_a_record =
        supers.block_columns % BLOCK == 0 && order.input_at.items == nullptr;
    if (field.kind == FIELD_INTEGER && is_float_field(supers, QC_F16) && one_super_in_a_record) {
        return ScaleStorage::INTEGER;
    }
    return ScaleStorage::F32;
}

// Whether the scales, times the table's multiple of E2M1, are all finite values of E8M0.
inline bool scales_suit_e8m0(const layer_layout &layout, const Survey &survey) {
    int exponent;
    const float multiple = multiple_of_e2m1(layout);
    return layout.fields[ROLE_SCALE].kind == FIELD_POWER_OF_TWO &&
           is_constant(layout.fields[ROLE_SUPER_SCALE], 1) && frexpf(multiple, &exponent) == 0.5f &&
           !survey.has_odd_scales && survey.scales.least() * multiple >= e8m0_to_f32(0) &&
           isfinite(survey.scales.largest() * multiple);
}

inline ScaleStorage choose_storage(const layer_layout &layout, const Order &order,
                                   const Survey &survey) {
    const layout_field *fields = layout.fields;
    const layout_field &scales = fields[ROLE_SCALE], &supers = fields[ROLE_SUPER_SCALE];
    const ScaleStorage storage = storage_of(scales, supers, order);
    if (has_minima(layout)) {
        const bool alike = storage == storage_of(fields[ROLE_MIN], fields[ROLE_SUPER_MIN], order) &&
                           field_least(&scales) == field_least(&fields[ROLE_MIN]);
        return alike ? storage : ScaleStorage::F32;
    }
    if (is_float_field(scales, QC_E4M3) && supers.rows * supers.columns == 1 &&
        multiple_of_e2m1(layout) == 1 && !survey.has_odd_scales) {
        return ScaleStorage::E5M3;
    }
    return scales_suit_e8m0(layout, survey) ? ScaleStorage::E8M0 : storage;
}

inline Levels choose_levels(const layer_layout &layout, ScaleStorage storage) {
    if (layout.levels != LEVELS_TABLE) {
        return layout.levels == LEVELS_E4M3 ? Levels::E4M3 : Levels::WHOLE;
    }
    const bool is_e2m1 = storage == ScaleStorage::E8M0 || multiple_of_e2m1(layout) == 1;
    return is_e2m1 ? Levels::E2M1 : Levels::TABLE;
}

inline void plan_table(const layer_layout &layout, Tiles *tiles) {
    static_assert(TABLE_ENTRIES == TABLE_LEVELS);
    for (int code = 0; code < TABLE_ENTRIES; code++) {
        const float level = tiles->table[code] = layout.table[code];
        const uint16_t bits = layout.dims.dtype == QC_F16 ? __half_raw(f16(level)).x
                                                          : __nv_bfloat16_raw(bf16(level)).x;
        reinterpret_cast<uint8_t *>(tiles->table_bytes[0])[code] = bits & UINT8_MAX;
        reinterpret_cast<uint8_t *>(tiles->table_bytes[1])[code] = bits >> BYTE_BITS;
    }
}

// The scale of fp4.cuh is finite if the true one, times the boost, is below 4.
inline float boost_for_scales_below(int exponent) {
    return ldexpf(1, 2 - exponent);
}

// In bf16 the boost is the least at which the smallest weight is exact. In f16 it follows the
// layer's scales, and the smallest weight must be a multiple of f16's least value.
inline float boost_for_e8m0(qc_dtype dtype, float least, float largest) {
    constexpr int bf16_limit = 7, most_f16_shift = 100;
    constexpr float least_f16_scale = 0x1p-23f;
    const int limit = dtype == QC_BF16 ? bf16_limit : ilogbf(largest) + 1;
    const float boost = boost_for_scales_below(limit);
    if (dtype == QC_BF16) {
        return ilogbf(largest) < limit ? boost : 0;
    }
    return abs(limit) <= most_f16_shift && least * boost >= least_f16_scale ? boost : 0;
}

inline void plan_fp4(const layer_layout &layout, const Order &order, const Survey &survey,
                     Tiles *tiles) {
    constexpr int e4m3_limit = 9;
    const float multiple = multiple_of_e2m1(layout);
    tiles->padding_scale = survey.scales.largest() * multiple;
    if (layout.dims.dtype == QC_F32) {
        return;
    }
    if (tiles->coding.scales == ScaleStorage::E5M3 && order.segment == HALF_QUARTER) {
        tiles->fp4_boost = boost_for_scales_below(e4m3_limit);
    } else if (tiles->coding.scales == ScaleStorage::E8M0 && order.segment == QUARTER) {
        tiles->fp4_boost = boost_for_e8m0(layout.dims.dtype, survey.scales.least() * multiple,
                                          tiles->padding_scale);
    }
}

inline void plan_coding(const layer_layout &layout, const Order &order, const Survey &survey,
                        Tiles *tiles) {
    const ScaleStorage storage = choose_storage(layout, order, survey);
    tiles->coding = {layout.dims.bits, choose_levels(layout, storage), storage, has_minima(layout),
                     order.segment == HALF_QUARTER};
    plan_table(layout, tiles);
    plan_fp4(layout, order, survey, tiles);
    if (storage == ScaleStorage::INTEGER) {
        tiles->least_integer = field_least(&layout.fields[ROLE_SCALE]);
    }
}

inline Tiles plan_tiles(const Source &source, const Order &order, const Survey &survey) {
    // A record that starts within one of the cache's sectors slows the GEMV by up to a quarter.
    constexpr int sector_bytes = 32;
    const layer_dims &dims = source.layout.dims;
    const int segment = max(order.segment, QUARTER);
    Tiles tiles = {};
    tiles.panels = ceil_div(dims.n, PANEL);
    tiles.blocks = static_cast<int>(ceil_div(order.length, BLOCK));
    tiles.bits = dims.bits;
    tiles.segment_shift = __builtin_ctz(segment / QUARTER);
    tiles.zero = usual_zero(source.layout);
    tiles.coded = !is_affine(source.layout);
    if (tiles.coded) {
        plan_coding(source.layout, order, survey, &tiles);
        tiles.segment_bytes =
            segment / order.segment * tiles.coding.planes() * STRIP * tiles.coding.scale_bytes();
    } else {
        tiles.scale_bytes = element_bytes(needs_f32_scales(source, survey) ? QC_F32 : dims.dtype);
        plan_zeros(source.layout, survey, &tiles);
        tiles.segment_bytes = STRIP * tiles.scale_bytes + STRIP * tiles.zero_bits / BYTE_BITS;
    }
    tiles.super_offset = code_bytes(dims.bits) + BLOCK / segment * tiles.segment_bytes;
    tiles.record_bytes = round_up(tiles.super_offset + super_bytes(tiles.coding), sector_bytes);
    return tiles;
}

// Bounds on the magnitudes that are not 0.
struct Span {
    double least, largest;
};

inline Span span_of_levels(const layer_layout &layout) {
    if (layout.levels == LEVELS_WHOLE) {
        return {1, ldexp(1, layout.dims.bits)};
    }
    Span span = {INFINITY, 0};
    for (int code = 0; code < 1 << layout.dims.bits; code++) {
        const double level = fabs(level_of_code(&layout, code));
        if (level > 0) {
            span = {fmin(span.least, level), fmax(span.largest, level)};
        }
    }
    return span;
}

// The boost brings the largest weight that the scales allow to just under f16's top: then none
// overflows, and small ones keep their precision. The smallest may still become subnormal, and so
// may their scales, whose error the largest level multiplies. That is harmless only if the boost is
// so large that each weight loses under 2^-35.
inline void plan_f16_range(const layer_layout &layout, const Survey &survey, Layer *layer) {
    constexpr int top_exponent = 15, most_shift = 64, least_shift = -126;
    constexpr double least_normal = 0x1p-14, harmless_boost = 0x1p10;
    const Span levels = span_of_levels(layout);
    const double largest = levels.largest * survey.scales.largest() + survey.minima.largest();
    const double least = fmin(levels.least * survey.scales.least(), survey.minima.least());
    int exponent;
    frexp(largest, &exponent);
    layer->boost = ldexpf(1.0f, std::clamp(top_exponent - exponent, least_shift, most_shift));
    layer->may_round_weights = least * layer->boost >= least_normal ||
                               layer->boost >= harmless_boost * fmax(levels.largest, 1);
}

// All of the layer but its pointers.
inline Layer plan_layer(const Source &source, const Bias &bias, const Order &order,
                        const Survey &survey) {
    const layer_layout &layout = source.layout;
    Layer layer = {layout.dims.dtype, layout.dims.n, order.length};
    layer.has_bias = bias.data != nullptr;
    layer.boost = 1.0f;
    layer.may_round_weights = true;
    if (layer.dtype == QC_F16 && (!is_affine(layout) || needs_f32_scales(source, survey))) {
        plan_f16_range(layout, survey, &layer);
    }
    layer.tiled = order.segment != 0;
    if (layer.tiled) {
        layer.tiles = plan_tiles(source, order, survey);
    }
    return layer;
}

#endif
