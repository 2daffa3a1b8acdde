// Finds a layer's tensors in a call, and copies them for a layer that is not tiled.
#include "kernels/cuda/groupwise/source.cuh"

namespace {

constexpr size_t COPY_ALIGNMENT = 16;

bool is_constant(const layout_field &field, float value) {
    return field.kind == FIELD_CONSTANT && field.constant == value;
}

bool is_loadable_float(const layout_field &field) {
    return field.kind == FIELD_FLOAT &&
           (field.dtype == QC_F32 || field.dtype == QC_F16 || field.dtype == QC_BF16);
}

bool is_decoded(const packed_layer &layer) {
    const layout_field *fields = layer.layout.fields;
    const layout_field &scale = fields[ROLE_SCALE], &zero = fields[ROLE_ZERO];
    const bool is_affine = layer.layout.levels == LEVELS_WHOLE &&
                           is_constant(fields[ROLE_SUPER_SCALE], 1) &&
                           is_constant(fields[ROLE_MIN], 0);
    const bool zeros_follow_scales = (zero.kind == FIELD_INTEGER || is_loadable_float(zero)) &&
                                     zero.block_rows == scale.block_rows &&
                                     zero.block_columns == scale.block_columns;
    return is_affine && is_loadable_float(scale) && scale.block_rows == 1 &&
           (zero.kind == FIELD_CONSTANT || zeros_follow_scales);
}

size_t tensor_bytes(const qc_tensor &tensor) {
    return element_count(&tensor) * element_bytes(tensor.dtype);
}

} // namespace

qc_status find_layer(const qc_call *call, packed_layer *layer, qc_error *error) {
    TRY(packed_layer_of(call, layer, error));
    if (!is_decoded(*layer)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "the cuda backend decodes only (code - zero) * scale by groups of a row, "
                       "and %s is not that; use another backend",
                       call->format);
    }
    return QC_OK;
}

bool supports_layer(const qc_call *call) {
    // A prepared layer is asked again for each call, and `prepare` has already accepted it.
    packed_layer layer;
    return call->state || find_layer(call, &layer, nullptr) == QC_OK;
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
