#include "tests/cuda/layers.h"

#include "base/tensor.h"
#include "formats/call.h"
#include "tests/support/suite.h"

const weight_format *next_groupwise(const weight_format *previous) {
    bool passed = previous == NULL;
    for (size_t i = 0; format_at(i); i++) {
        if (passed && format_is_groupwise(format_at(i))) {
            return format_at(i);
        }
        passed = passed || format_at(i) == previous;
    }
    return NULL;
}

packed_layer random_layer(const weight_format *format, layer_dims dims, rng *generator) {
    qc_error error;
    packed_layer layer;
    format_fit(format, &dims);
    ASSERT_OK(format_lay_out(format, &dims, &layer, &error));
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        qc_tensor *tensor = &layer.tensors[i];
        if (tensor_present(tensor)) {
            ASSERT_OK(qc_tensor_allocate(tensor, &error));
            for (size_t j = 0, count = qc_tensor_bytes(tensor); j < count; j++) {
                ((uint8_t *)tensor->data)[j] = (uint8_t)rng_next(generator);
            }
        }
    }
    int32_t *groups = packed_layer_group_index(&layer)->data;
    for (int64_t k = 0; groups && k < dims.k; k++) {
        int64_t other = rng_below(generator, k + 1);
        groups[k] = groups[other];
        groups[other] = (int32_t)(k / dims.group_size);
    }
    return layer;
}

qc_call call_with_layer(const packed_layer *layer, const char *op) {
    qc_error error;
    const qc_op_info *info = NULL;
    ASSERT_OK(qc_op_find(layer->format->name, op, &info, &error));
    qc_call call = {.format = layer->format->name, .op = op};
    packed_layer_set_call(layer, info, &call);
    return call;
}
