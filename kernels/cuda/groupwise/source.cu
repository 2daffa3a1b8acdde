// Finds a layer's tensors in a call, and copies them for a layer that is not tiled.
#include "kernels/cuda/groupwise/source.cuh"

#include "formats/experts.h"

namespace {

constexpr size_t COPY_ALIGNMENT = 16;

bool is_loadable_float(const layout_field &field) {
    return field.kind == FIELD_FLOAT &&
           (field.dtype == QC_F32 || field.dtype == QC_F16 || field.dtype == QC_BF16);
}

bool has_blocks_of(const layout_field &field, const layout_field &scales) {
    return field.kind == FIELD_CONSTANT ||
           (field.block_rows == scales.block_rows && field.block_columns == scales.block_columns);
}

bool spans_blocks_of(const layout_field &field, const layout_field &scales) {
    return field.kind == FIELD_CONSTANT || (field.block_rows % scales.block_rows == 0 &&
                                            field.block_columns % scales.block_columns == 0);
}

// The kernels take a group to be the weights that share a scale, and to share everything else.
bool is_decoded(const layer_layout &layout) {
    const layout_field *fields = layout.fields;
    const layout_field &scales = fields[ROLE_SCALE];
    const bool is_grid = !layout.groups_cross_rows && !layout.dims.has_group_index;
    const auto supers_fit = is_grid ? spans_blocks_of : has_blocks_of;
    return has_blocks_of(fields[ROLE_ZERO], scales) && has_blocks_of(fields[ROLE_MIN], scales) &&
           supers_fit(fields[ROLE_SUPER_SCALE], scales) &&
           supers_fit(fields[ROLE_SUPER_MIN], scales);
}

size_t tensor_bytes(const qc_tensor &tensor) {
    return element_count(&tensor) * element_bytes(tensor.dtype);
}

} // namespace

bool is_affine(const layer_layout &layout) {
    const layout_field &scale = layout.fields[ROLE_SCALE], &zero = layout.fields[ROLE_ZERO];
    const bool has_plain_zeros =
        zero.kind == FIELD_CONSTANT || zero.kind == FIELD_INTEGER || is_loadable_float(zero);
    return layout.levels == LEVELS_WHOLE && is_constant(layout.fields[ROLE_SUPER_SCALE], 1) &&
           !has_minima(layout) && is_loadable_float(scale) && scale.block_rows == 1 &&
           has_plain_zeros;
}

qc_call layer_call(const qc_call *call, int64_t index) {
    return call->experts ? expert_call(call, index, 0, 0) : *call;
}

qc_status find_layer(const qc_call *call, packed_layer *layer, qc_error *error) {
    TRY(packed_layer_of(call, layer, error));
    if (!is_decoded(layer->layout)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "the cuda backend needs the weights that share a scale to share all their "
                       "other factors, and in %s they do not; use another backend",
                       call->format);
    }
    return QC_OK;
}

bool supports_layer(const qc_call *call) {
    // A prepared layer is asked again for each call, and `prepare` has already accepted it.
    if (call->state) {
        return true;
    }
    const qc_call first = layer_call(call, 0);
    packed_layer layer;
    return find_layer(&first, &layer, nullptr) == QC_OK;
}

Source source_of(const packed_layer &layer) {
    Source source = {layer.format, layer.layout};
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        source.tensors[i] = layer.tensors[i].data;
    }
    source.group_index = static_cast<const int32_t *>(packed_layer_group_index(&layer)->data);
    return source;
}

size_t bytes_to_copy(const packed_layer &layer) {
    size_t bytes = 0;
    for (const qc_tensor &tensor : layer.tensors) {
        bytes += round_up(tensor_bytes(tensor), COPY_ALIGNMENT);
    }
    return bytes;
}

qc_status copy_tensors(const qc_call *call, uint8_t *memory, packed_layer *layer, qc_error *error) {
    for (qc_tensor &tensor : layer->tensors) {
        const size_t bytes = tensor_bytes(tensor);
        if (bytes > 0) {
            TRY(call->device->copy(call->device, memory, tensor.data, bytes, call->stream, error));
            tensor.data = memory;
            memory += round_up(bytes, COPY_ALIGNMENT);
        }
    }
    return QC_OK;
}
