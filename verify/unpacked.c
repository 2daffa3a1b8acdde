#include "verify/unpacked.h"

#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/grouped/format.h"

static qc_status transpose_zeros(const grouped_layer *layer, qc_tensor *zeros, qc_error *error) {
    bool whole = !layer->format->fractional_zeros;
    *zeros = matrix_view(NULL, whole ? QC_I32 : layer->scale_dtype, layer->row_groups, layer->n);
    TRY(qc_tensor_allocate(zeros, error));
    for (int64_t i = 0; i < layer->group_count; i++) {
        int64_t place = i % layer->row_groups * layer->n + i / layer->row_groups;
        if (whole) {
            ((int32_t *)zeros->data)[place] = (int32_t)layer->zeros[i];
        } else {
            tensor_set_float(zeros, place, layer->zeros[i]);
        }
    }
    return QC_OK;
}

static qc_status unpack_grouped(const qc_call *call, unpacked_call *unpacked, qc_error *error) {
    grouped_layer layer;
    qc_status status = grouped_layer_read(call, &layer, error);
    if (status == QC_OK) {
        bool has_zeros = layer.format->options & QC_BIT(OPTION_ASYMMETRIC);
        for (int64_t i = 0; !has_zeros && i < layer.n * layer.k; i++) {
            layer.codes[i] -= (uint8_t)(1 << (layer.bits - 1));
        }
        unpacked->codes = matrix_view(layer.codes, has_zeros ? QC_U8 : QC_I8, layer.n, layer.k);
        layer.codes = NULL;
        if (has_zeros && layer.row_groups) {
            status = transpose_zeros(&layer, &unpacked->zeros, error);
        }
    }
    grouped_layer_free(&layer);
    return status;
}

static qc_status unpack_orbit_stream(const qc_call *call, qc_tensor *codes, qc_error *error) {
    qc_call unpack = {.format = "orbit", .op = "unpack"};
    qc_set_int(&unpack, "bits", call->bits);
    qc_set_int(&unpack, "count", call->n * call->k);
    qc_set_input(&unpack, "packed", *qc_input(call, "packed"));
    TRY(qc_run(qc_reference(), &unpack, NULL, error));
    *codes = matrix_view(qc_output(&unpack, "codes")->data, QC_U8, call->n, call->k);
    return QC_OK;
}

static qc_status unpack_orbit_native(const qc_call *call, qc_tensor *codes, qc_error *error) {
    const uint8_t *native = qc_input(call, "w_native")->data;
    *codes = matrix_view(NULL, QC_U8, call->n, call->k);
    TRY(qc_tensor_allocate(codes, error));
    for (int64_t n = 0; n < call->n; n++) {
        uint8_t *row = (uint8_t *)codes->data + n * call->k;
        for (int64_t k = 0; k < call->k; k++) {
            row[k] = native[k / 2 * call->n + n] >> k % 2 * 4 & 0xf;
        }
    }
    return QC_OK;
}

qc_status unpacked_call_make(const qc_call *call, unpacked_call *unpacked, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    *unpacked = (unpacked_call){.call = *call};
    const check_suite *suite = check_suite_find(call->format, call->op);
    if (!tensor_present(qc_output(call, "y")) || tensor_present(qc_input(call, "q"))) {
        return QC_OK;
    }
    if (suite && suite_is_grouped(suite)) {
        TRY(unpack_grouped(call, unpacked, error));
    } else if (tensor_present(qc_input(call, "packed"))) {
        TRY(unpack_orbit_stream(call, &unpacked->codes, error));
    } else if (tensor_present(qc_input(call, "w_native"))) {
        TRY(unpack_orbit_native(call, &unpacked->codes, error));
    }
    if (unpacked->codes.data) {
        qc_set_input(&unpacked->call, "q", unpacked->codes);
    }
    if (unpacked->zeros.data) {
        qc_set_input(&unpacked->call, "zeros", unpacked->zeros);
    }
    return QC_OK;
}

void unpacked_call_free(unpacked_call *unpacked) {
    qc_tensor_free(&unpacked->codes);
    qc_tensor_free(&unpacked->zeros);
}
