#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/grouped/format.h"

static void fit(check_case *c) {
    if (c->n * c->k % c->group_size != 0) {
        c->k = round_up(c->k, c->group_size);
    }
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    (void)t;
    int64_t count = c->n * c->k;
    if (count % c->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "DASH-Q needs an N * K that the group size divides");
    }
    qc_set_int(call, "nbits", c->bits);
    qc_set_int(call, "group_size", c->group_size);
    qc_set_int(call, "out_features", c->n);
    qc_set_int(call, "quant_in_features", c->k);
    qc_set_input(call, "W_q_packed", vector_view(NULL, QC_I32, ceil_div(count, 32 / c->bits)));
    qc_set_input(call, "scale", matrix_view(NULL, c->scale_dtype, count / c->group_size, 1));
    qc_set_input(call, "zero", matrix_view(NULL, c->scale_dtype, count / c->group_size, 1));
    if (has_option(c, OPTION_BIAS)) {
        qc_set_input(call, "bias", vector_view(NULL, c->dtype, c->n));
    }
    return QC_OK;
}

static void measure(const qc_call *call, grouped_layer *layer) {
    layer->scale_dtype = qc_input(call, "scale")->dtype;
    layer->row_groups = call->k % call->group_size == 0 ? call->k / call->group_size : 0;
    layer->group_count = call->n * call->k / call->group_size;
}

static qc_status read_layer(const qc_call *call, const grouped_layer *layer, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "W_q_packed")->data;
    int64_t count = layer->n * layer->k;
    int bits = layer->bits;
    int per_word = 32 / bits;
#pragma omp parallel for if (count > THREADED_WEIGHTS)
    for (int64_t i = 0; i < ceil_div(count, per_word); i++) {
        uint8_t *codes = layer->codes + i * per_word;
        uint32_t word = words[i];
        for (int64_t j = 0, held = min_i64(per_word, count - i * per_word); j < held; j++) {
            codes[j] = (uint8_t)(word >> j * bits & ((1u << bits) - 1));
        }
    }
    const qc_tensor *zeros = qc_input(call, "zero");
    const qc_tensor *scales = qc_input(call, "scale");
    for (int64_t i = 0; i < layer->group_count; i++) {
        layer->zeros[i] = tensor_float(zeros, i);
        layer->scales[i] = tensor_float(scales, i);
    }
    return QC_OK;
}

static qc_status write_layer(const grouped_layer *layer, const qc_call *call, qc_error *error) {
    (void)error;
    uint32_t *words = qc_input(call, "W_q_packed")->data;
    int64_t count = layer->n * layer->k;
    int bits = layer->bits;
    int per_word = 32 / bits;
#pragma omp parallel for if (count > THREADED_WEIGHTS)
    for (int64_t i = 0; i < ceil_div(count, per_word); i++) {
        const uint8_t *codes = layer->codes + i * per_word;
        int64_t held = min_i64(per_word, count - i * per_word);
        /* Readers have to ignore the spare bits, so half of the words have them set. */
        uint32_t word = (uint32_t)(UINT64_MAX << held * bits) * (codes[0] & 1u);
        for (int64_t j = 0; j < held; j++) {
            word |= (uint32_t)codes[j] << j * bits;
        }
        words[i] = word;
    }
    const qc_tensor *zeros = qc_input(call, "zero");
    const qc_tensor *scales = qc_input(call, "scale");
    for (int64_t i = 0; i < layer->group_count; i++) {
        tensor_set_float(zeros, i, layer->zeros[i]);
        tensor_set_float(scales, i, layer->scales[i]);
    }
    return QC_OK;
}

const grouped_format grouped_dashq = {
    .family = "dashq",
    .options = QC_BIT(OPTION_ASYMMETRIC),
    .scale_dtype = QC_F16,
    .fractional_zeros = true,
    .fit = fit,
    .describe = describe,
    .measure = measure,
    .read = read_layer,
    .write = write_layer,
};
