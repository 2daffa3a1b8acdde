#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/grouped/format.h"

/* Turns codes that are moved up by 8 into two's complement, and back. */
static const uint32_t SIGN_BITS = 0x88888888;

static void fit(check_case *c) {
    c->k = round_up(c->k, c->group_size);
    while (c->k % 8 != 0) {
        c->k += c->group_size;
    }
}

static qc_status describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    (void)t;
    if (c->k % 8 != 0 || c->k % c->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "sym4 needs a K that 8 and the group size divide");
    }
    qc_set_int(call, "group_size", c->group_size);
    qc_set_input(call, "q_weight", matrix_view(NULL, QC_I32, c->n, c->k / 8));
    qc_set_input(call, "scales", matrix_view(NULL, c->scale_dtype, c->n, c->k / c->group_size));
    if (has_option(c, OPTION_BIAS)) {
        qc_set_input(call, "bias", vector_view(NULL, QC_F32, c->n));
    }
    return QC_OK;
}

static void measure(const qc_call *call, grouped_layer *layer) {
    layer->bits = 4;
    layer->scale_dtype = QC_F32;
    layer->row_groups = call->k / call->group_size;
    layer->group_count = call->n * layer->row_groups;
}

static qc_status read_layer(const qc_call *call, const grouped_layer *layer, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "q_weight")->data;
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        unpack_row(layer, n, words + n * (layer->k / 8), 1);
        for (int64_t k = 0; k < layer->k; k++) {
            layer->codes[n * layer->k + k] ^= SIGN_BITS & 0xf;
        }
    }
    const qc_tensor *scales = qc_input(call, "scales");
    for (int64_t i = 0; i < layer->group_count; i++) {
        layer->zeros[i] = 8;
        layer->scales[i] = tensor_float(scales, i);
    }
    return QC_OK;
}

static qc_status write_layer(const grouped_layer *layer, const qc_call *call, qc_error *error) {
    (void)error;
    uint32_t *words = qc_input(call, "q_weight")->data;
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        uint32_t *row = words + n * (layer->k / 8);
        pack_row(layer, n, row, 1);
        for (int64_t i = 0; i < layer->k / 8; i++) {
            row[i] ^= SIGN_BITS;
        }
    }
    memcpy(qc_input(call, "scales")->data, layer->scales,
           (size_t)layer->group_count * sizeof *layer->scales);
    return QC_OK;
}

const grouped_format grouped_sym4 = {
    .family = "sym4",
    .scale_dtype = QC_F32,
    .fixed_scale_dtype = true,
    .fit = fit,
    .describe = describe,
    .measure = measure,
    .read = read_layer,
    .write = write_layer,
};
