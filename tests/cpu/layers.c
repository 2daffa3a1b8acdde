#include "tests/cpu/layers.h"

#include "formats/call.h"
#include "formats/packing.h"
#include "formats/planes.h"

const weight_format *groupwise_format_at(size_t index) {
    for (size_t i = 0; format_at(i); i++) {
        if (format_is_groupwise(format_at(i)) && index-- == 0) {
            return format_at(i);
        }
    }
    return NULL;
}

layer_dims draw_dims(const weight_format *format, qc_dtype dtype) {
    static const int64_t group_sizes[] = {1, 3, 8, 20, 32, 160};
    layer_dims dims = {.dtype = dtype};
    dims.n = rng_between(&generator, 1, rng_bool(&generator) ? 5 : 150);
    dims.k = rng_between(&generator, 1, dims.n > 5 ? 200 : 700);
    dims.block_rows = PICK(group_sizes);
    dims.group_size = PICK(group_sizes);
    while (!(format->widths & QC_BIT(dims.bits))) {
        dims.bits = (int32_t)rng_between(&generator, 1, BYTE_BITS);
    }
    do {
        dims.variant = (int32_t)rng_below(&generator, MAX_FORMAT_VARIANTS);
    } while (dims.variant && !format->variants[dims.variant].name);
    dims.scale_dtype = format_products_fix_scale_dtype(format) ? QC_NONE : PICK(float_dtypes);
    dims.has_zeros = rng_bool(&generator);
    dims.has_group_index = rng_bool(&generator);
    format_fit(format, &dims);
    return dims;
}

packed_layer random_layer(const weight_format *format, layer_dims dims) {
    qc_error error;
    packed_layer layer;
    ASSERT_OK(format_lay_out(format, &dims, &layer, &error));
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        qc_tensor *tensor = &layer.tensors[i];
        if (tensor_present(tensor)) {
            tensor->data = random_bits(tensor->dtype, qc_tensor_count(tensor), -1).data;
        }
    }
    int32_t *group_index = packed_layer_group_index(&layer)->data;
    const int32_t *order = permutation(dims.k).data;
    for (int64_t k = 0; group_index && k < dims.k; k++) {
        group_index[k] = order[k] / (int32_t)dims.group_size;
    }
    return layer;
}

static void make_values_whole(const packed_layer *layer, plane_role role, int64_t most) {
    const layout_field *field = &layer->layout.fields[role];
    bool is_float = field->kind == FIELD_FLOAT || field->kind == FIELD_POWER_OF_TWO;
    for (int64_t i = 0; is_float && i < field->rows * field->columns; i++) {
        write_plane_value(layer, role, i / field->columns, i % field->columns,
                          (float)rng_between(&generator, 1, most));
    }
}

static void keep_short_levels(const packed_layer *layer) {
    qc_error error;
    planes unpacked;
    const layer_layout *layout = &layer->layout;
    ASSERT_OK(planes_read(layer, &unpacked, &error));
    for (int64_t i = 0; i < layout->dims.n * layout->dims.k; i++) {
        while (fmodf(level_of_code(layout, unpacked.codes[i]), 0.25f) != 0) {
            unpacked.codes[i] = (uint8_t)rng_below(&generator, 1 << layout->dims.bits);
        }
    }
    ASSERT_OK(planes_write(&unpacked, layer, true, &error));
    planes_free(&unpacked);
}

void make_weights_whole(const packed_layer *layer) {
    for (int role = ROLE_ZERO; role < ROLE_COUNT; role++) {
        make_values_whole(layer, (plane_role)role,
                          role == ROLE_ZERO ? 1 << layer->layout.dims.bits : 2);
    }
    if (layer->layout.levels != LEVELS_WHOLE) {
        keep_short_levels(layer);
    }
}

qc_call call_on(const packed_layer *layer, const char *name) {
    qc_error error;
    const qc_op_info *op = NULL;
    ASSERT_OK(qc_op_find(layer->format->name, name, &op, &error));
    qc_call call = {.format = layer->format->name, .op = op->name};
    packed_layer_set_call(layer, op, &call);
    return call;
}
