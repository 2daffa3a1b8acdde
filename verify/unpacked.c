#include "verify/unpacked.h"

#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/experts/stacking.h"
#include "verify/merged_scales.h"
#include "verify/operations/codebook_products.h"

/* What a format with signed codes takes off each code and zero point. */
static int32_t signed_offset(const planes *layer) {
    return layer->format->plain.is_signed ? 1 << (layer->layout.dims.bits - 1) : 0;
}

static void store_zero(const qc_tensor *zeros, int64_t index, float value) {
    if (zeros->dtype == QC_I8) {
        ((int8_t *)zeros->data)[index] = (int8_t)value;
    } else if (zeros->dtype == QC_I32) {
        ((int32_t *)zeros->data)[index] = (int32_t)value;
    } else {
        tensor_set_float(zeros, index, value);
    }
}

static qc_status copy_zeros(const planes *layer, qc_tensor *zeros, qc_error *error) {
    const layout_field *field = &layer->layout.fields[ROLE_ZERO];
    plain_form form = layer->format->plain;
    qc_dtype integer_dtype = form.is_signed ? QC_I8 : QC_I32;
    qc_dtype dtype = field->kind == FIELD_FLOAT ? field->dtype : integer_dtype;
    *zeros = form.zeros_by_output ? matrix_view(NULL, dtype, field->rows, field->columns)
                                  : matrix_view(NULL, dtype, field->columns, field->rows);
    TRY(qc_tensor_allocate(zeros, error));
    for (int64_t n = 0; n < field->rows; n++) {
        for (int64_t group = 0; group < field->columns; group++) {
            int64_t i = n * field->columns + group;
            store_zero(zeros, form.zeros_by_output ? i : group * field->rows + n,
                       layer->values[ROLE_ZERO][i] - (float)signed_offset(layer));
        }
    }
    return QC_OK;
}

/* A format with zero points, or with signed codes, needs no table to say what a code stands for. */
static bool has_table_form(const weight_format *format) {
    return format->zeros == NEVER_STORED && !format->plain.is_signed;
}

/* What reading has added to each stored code, to make it unsigned. */
static uint8_t code_addend(const planes *layer) {
    return (uint8_t)layer->layout.fields[ROLE_CODE].addend;
}

static qc_status list_levels(const planes *layer, qc_tensor *levels, qc_error *error) {
    const layer_layout *layout = &layer->layout;
    uint32_t count = 1u << layout->dims.bits;
    *levels = vector_view(NULL, QC_F32, count);
    TRY(qc_tensor_allocate(levels, error));
    for (uint32_t stored = 0; stored < count; stored++) {
        float level = level_of_code(layout, (stored + code_addend(layer)) % count);
        tensor_set_float(levels, stored, level - layout->fields[ROLE_ZERO].constant);
    }
    return QC_OK;
}

static qc_status merge_groups(const planes *layer, plane_role role, qc_tensor *merged,
                              qc_error *error) {
    const layout_field *groups = &layer->layout.fields[ROLE_SCALE];
    *merged = matrix_view(NULL, QC_F32, groups->rows, groups->columns);
    TRY(qc_tensor_allocate(merged, error));
    merge_levels(layer, role, merged->data);
    return QC_OK;
}

static qc_status add_table_form(const planes *layer, unpacked_call *unpacked, qc_error *error) {
    TRY(list_levels(layer, &unpacked->levels, error));
    if (!layer->layout.groups_cross_rows && !tensor_present(qc_input(&unpacked->call, "scales"))) {
        TRY(merge_groups(layer, ROLE_SCALE, &unpacked->scales, error));
    }
    if (layout_stores(&layer->layout, ROLE_MIN)) {
        TRY(merge_groups(layer, ROLE_MIN, &unpacked->mins, error));
    }
    return QC_OK;
}

/* Moves the codes out of the planes. */
static qc_tensor take_codes(planes *layer) {
    const layer_dims *dims = &layer->layout.dims;
    uint8_t *codes = layer->codes;
    layer->codes = NULL;
    bool is_signed = layer->format->plain.is_signed;
    uint8_t offset =
        has_table_form(layer->format) ? code_addend(layer) : (uint8_t)signed_offset(layer);
    for (int64_t i = 0, count = offset ? dims->n * dims->k : 0; i < count; i++) {
        codes[i] -= offset;
    }
    return matrix_view(codes, is_signed ? QC_I8 : QC_U8, dims->n, dims->k);
}

static qc_status unpack_groupwise(const qc_call *call, unpacked_call *unpacked, qc_error *error) {
    packed_layer packed;
    TRY(packed_layer_of(call, &packed, error));
    planes layer;
    qc_status status = planes_read(&packed, &layer, error);
    if (status == QC_OK) {
        unpacked->codes = take_codes(&layer);
        if (has_table_form(layer.format)) {
            status = add_table_form(&layer, unpacked, error);
        } else if (layer.format->zeros != NEVER_STORED && !layer.layout.groups_cross_rows) {
            status = copy_zeros(&layer, &unpacked->zeros, error);
        }
    }
    planes_free(&layer);
    return status;
}

qc_status unpacked_call_make(const qc_call *call, unpacked_call *unpacked, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    *unpacked = (unpacked_call){.call = *call};
    if (!tensor_present(qc_output(call, "y")) || tensor_present(qc_input(call, "q"))) {
        return QC_OK;
    }
    if (call->experts) {
        return stack_plain_arrays(call, unpacked, error);
    }
    if (format_underlying_product(format_find(call->format), call->op)) {
        TRY(unpack_groupwise(call, unpacked, error));
    } else {
        TRY(unpack_codebook_weights(call, &unpacked->codes, error));
    }
    const qc_argument arrays[] = {{"q", unpacked->codes},
                                  {"zeros", unpacked->zeros},
                                  {"levels", unpacked->levels},
                                  {"scales", unpacked->scales},
                                  {"mins", unpacked->mins}};
    for (size_t i = 0; i < LENGTH(arrays); i++) {
        if (arrays[i].tensor.data) {
            qc_set_input(&unpacked->call, arrays[i].name, arrays[i].tensor);
        }
    }
    return QC_OK;
}

void unpacked_call_free(unpacked_call *unpacked) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&unpacked->stacks[i]);
    }
    qc_tensor_free(&unpacked->codes);
    qc_tensor_free(&unpacked->zeros);
    qc_tensor_free(&unpacked->levels);
    qc_tensor_free(&unpacked->scales);
    qc_tensor_free(&unpacked->mins);
}
