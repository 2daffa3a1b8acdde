#include "verify/grouped/layer.h"

#include "base/status.h"
#include "base/tensor.h"
#include "verify/grouped/format.h"

#include <stdlib.h>

static const grouped_format *const formats[] = {&grouped_sym4, &grouped_gptq, &grouped_dashq};

qc_status grouped_layer_create(const qc_call *call, grouped_layer *layer, qc_error *error) {
    *layer = (grouped_layer){.n = call->n,
                             .k = call->k,
                             .bits = call->bits,
                             .group_size = call->group_size,
                             .dtype = call->dtype};
    for (size_t i = 0; i < LENGTH(formats); i++) {
        if (strcmp(formats[i]->family, call->format) == 0) {
            layer->format = formats[i];
        }
    }
    if (!layer->format) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s is not a grouped format", call->format);
    }
    layer->format->measure(call, layer);
    bool has_bias = tensor_present(qc_input(call, "bias"));
    layer->codes = calloc((size_t)layer->n, (size_t)layer->k);
    layer->zeros = calloc((size_t)layer->group_count, sizeof *layer->zeros);
    layer->scales = calloc((size_t)layer->group_count, sizeof *layer->scales);
    layer->group_of = calloc((size_t)layer->k, sizeof *layer->group_of);
    layer->bias = has_bias ? calloc((size_t)layer->n, sizeof *layer->bias) : NULL;
    if (!layer->codes || !layer->zeros || !layer->scales || !layer->group_of ||
        (has_bias && !layer->bias)) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t k = 0; k < layer->k; k++) {
        layer->group_of[k] = (int32_t)(k / layer->group_size);
    }
    return QC_OK;
}

qc_status grouped_layer_read(const qc_call *call, grouped_layer *layer, qc_error *error) {
    TRY(grouped_layer_create(call, layer, error));
    const qc_tensor *bias = qc_input(call, "bias");
    for (int64_t n = 0; layer->bias && n < layer->n; n++) {
        layer->bias[n] = tensor_float(bias, n);
        if (layer->format->fractional_zeros) {
            layer->bias[n] = round_float(layer->dtype, layer->bias[n]);
        }
    }
    return layer->format->read(call, layer, error);
}

qc_status grouped_layer_write(const grouped_layer *layer, const qc_call *call, qc_error *error) {
    const qc_tensor *bias = qc_input(call, "bias");
    for (int64_t n = 0; bias->data && n < layer->n; n++) {
        tensor_set_float(bias, n, layer->bias ? layer->bias[n] : 0.0f);
    }
    return layer->format->write(layer, call, error);
}

void grouped_layer_free(grouped_layer *layer) {
    free(layer->codes);
    free(layer->zeros);
    free(layer->scales);
    free(layer->group_of);
    free(layer->bias);
    *layer = (grouped_layer){0};
}

void grouped_layer_row(const void *context, int64_t n, float *weights, float *parts) {
    const grouped_layer *layer = context;
    const uint8_t *codes = layer->codes + n * layer->k;
    bool stepwise = layer->format->fractional_zeros;
    qc_dtype difference_dtype = stepwise ? layer->dtype : QC_F32;
    qc_dtype weight_dtype = stepwise ? layer->dtype : layer->scale_dtype;
    float middle = (float)(1 << (layer->bits - 1));
    /* Below this, an error of converting the scale no longer shrinks with it. */
    float least_scale = layer->dtype == QC_F16 && layer->scale_dtype != QC_F16 ? 0x1p-14f : 0;
    for (int64_t k = 0; k < layer->k;) {
        int64_t group = grouped_index(layer, n, k);
        float zero = round_float(difference_dtype, layer->zeros[group]);
        float scale = round_float(difference_dtype, layer->scales[group]);
        float size = fabsf(scale) > least_scale ? fabsf(scale) : least_scale;
        float zero_part = fabsf(zero) > middle ? fabsf(zero) : middle;
        for (int64_t end = grouped_run_end(layer, n, k); k < end; k++) {
            float code = (float)codes[k];
            weights[k] =
                round_float(weight_dtype, round_float(difference_dtype, code - zero) * scale);
            if (parts) {
                parts[k] = size * ((code > middle ? code : middle) + zero_part);
            }
        }
    }
}

void pack_row(const grouped_layer *layer, int64_t n, uint32_t *words, int64_t stride) {
    const uint8_t *codes = layer->codes + n * layer->k;
    int bits = layer->bits;
    uint64_t pending = 0;
    int held = 0;
    /* Whole words mean that 4 divides K, at any width. */
    for (int64_t k = 0, count = layer->k; k < count; k += 4) {
        uint32_t four;
        memcpy(&four, codes + k, sizeof four);
        four = (four & 0x00ff00ff) | (four & 0xff00ff00) >> (8 - bits);
        four = (four & 0x0000ffff) | (four & 0xffff0000) >> (16 - 2 * bits);
        pending |= (uint64_t)four << held;
        held += 4 * bits;
        if (held >= 32) {
            *words = (uint32_t)pending;
            words += k + 4 < count ? stride : 0;
            pending >>= 32;
            held -= 32;
        }
    }
}

void unpack_row(const grouped_layer *layer, int64_t n, const uint32_t *words, int64_t stride) {
    uint8_t *codes = layer->codes + n * layer->k;
    int bits = layer->bits;
    uint64_t pending = 0;
    int held = 0;
    for (int64_t k = 0, word = 0, count = layer->k; k < count; k++) {
        if (held < bits) {
            pending |= (uint64_t)words[word++ * stride] << held;
            held += 32;
        }
        codes[k] = (uint8_t)(pending & ((1u << bits) - 1));
        pending >>= bits;
        held -= bits;
    }
}
