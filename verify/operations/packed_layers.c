/* The operations that write or read a groupwise format's packed tensors: `pack`, `unpack`,
 * `dequantize` and `make_sequential`. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/call.h"
#include "formats/packing.h"
#include "verify/operations/codecs.h"
#include "verify/operations/stored_scales.h"
#include "verify/operations/values.h"

enum {
    MOST_GATHERED_ROWS = 37
};

static qc_status lay_out(const target *t, const check_case *c, packed_layer *layer,
                         qc_error *error) {
    const weight_format *format = codec_format(t);
    const checked_op *op = t->suite->context;
    bool usually_indexed = format->group_index == USUALLY_STORED && !case_has(c, WITHOUT_G_IDX);
    layer_dims dims = codec_dims(t, c);
    dims.scale_dtype = op->uses & USES_SCALE_DTYPE ? c->scale_dtype : c->dtype;
    dims.has_group_index = usually_indexed || case_has(c, WITH_ACT_ORDER);
    return format_lay_out(format, &dims, layer, error);
}

/* The layer with the data of those of its tensors that are inputs of the call. */
static qc_status layer_in(const target *t, const check_case *c, const qc_call *call,
                          packed_layer *layer, qc_error *error) {
    TRY(lay_out(t, c, layer, error));
    for (int32_t i = 0; i < format_tensor_count(layer->format); i++) {
        layer->tensors[i].data = qc_input(call, layer->format->tensors[i])->data;
    }
    return QC_OK;
}

static qc_status check_packed_sizes(const target *t, const check_case *c, qc_error *error) {
    packed_layer layer;
    return lay_out(t, c, &layer, error);
}

static void describe_packed(const target *t, const check_case *c, qc_call *call) {
    packed_layer layer;
    if (lay_out(t, c, &layer, NULL) == QC_OK) {
        packed_layer_set_call(&layer, codec_info(t), call);
    }
}

/* Any value that the field holds, but often one at its ends, where a format's variants differ. */
static int32_t draw_whole_zero(rng *r, const layout_field *field) {
    int32_t least = field_least(field);
    int32_t greatest = field_greatest(field);
    const int32_t ends[] = {least, least + 1, greatest - 1, greatest};
    int64_t choice = rng_below(r, 3 * LENGTH(ends));
    return choice < (int64_t)LENGTH(ends) ? ends[choice] : (int32_t)rng_between(r, least, greatest);
}

/* Mostly a fraction within the range of the codes. A quarter of those are whole. */
static float draw_fractional_zero(rng *r, data_kind kind, int32_t bits) {
    float top = (float)((1 << bits) - 1);
    const float edges[] = {0, -0.0f, top, 0x1p-24f, -1.5f, top + 2.25f, 1000};
    int64_t choice = rng_below(r, 2 * LENGTH(edges));
    if (kind == DATA_EDGES && choice < (int64_t)LENGTH(edges)) {
        return edges[choice];
    }
    float zero = (float)rng_uniform(r) * top;
    return choice % 4 ? zero : rintf(zero);
}

static float draw_zero(const target *t, const check_case *c, const layer_layout *layout, rng *r) {
    const layout_field *field = &layout->fields[ROLE_ZERO];
    if (field->kind == FIELD_FLOAT && t->contract.symmetric != QC_ALWAYS) {
        return draw_fractional_zero(r, c->probe, layout->dims.bits);
    }
    return (float)(case_has(c, WITH_ASYMMETRY) ? draw_whole_zero(r, field)
                                               : 1 << (layout->dims.bits - 1));
}

static void fill_zeros(const target *t, const check_case *c, const packed_layer *layer, rng *r) {
    const layout_field *field = &layer->layout.fields[ROLE_ZERO];
    for (int64_t row = 0; row < field->rows; row++) {
        for (int64_t column = 0; column < field->columns; column++) {
            write_plane_value(layer, ROLE_ZERO, row, column, draw_zero(t, c, &layer->layout, r));
        }
    }
    finish_value_plane(layer, ROLE_ZERO);
}

static void fill_group_index(const check_case *c, const packed_layer *layer, rng *r) {
    int32_t *groups = packed_layer_group_index(layer)->data;
    int64_t group_count = layer->layout.dims.row_groups;
    for (int64_t k = 0; groups && k < c->k; k++) {
        groups[k] =
            (int32_t)(case_has(c, WITH_SHARD) ? rng_below(r, group_count) : k / c->group_size);
    }
    if (groups && case_has(c, WITH_ACT_ORDER)) {
        shuffle(r, groups, c->k);
    }
}

/* The tensor that holds the role, or NULL if the call has none. */
static const qc_tensor *input_of(const packed_layer *layer, plane_role role) {
    int32_t index = packed_layer_tensor_of(layer, role);
    return index != NO_TENSOR && layer->tensors[index].data ? &layer->tensors[index] : NULL;
}

/* Random bytes come first, so that the bits that hold nothing are random too. */
static void fill_layer(const target *t, const check_case *c, const packed_layer *layer, rng *r) {
    for (int32_t i = 0; i < MAX_LAYER_TENSORS; i++) {
        if (layer->tensors[i].data) {
            fill_bytes(r, &layer->tensors[i]);
        }
    }
    if (input_of(layer, ROLE_ZERO)) {
        fill_zeros(t, c, layer, r);
    }
    fill_stored_scales(r, c->probe, &t->contract, layer);
    if (!t->contract.complete) {
        replace_nan_codes(layer);
    }
    fill_group_index(c, layer, r);
}

/* Stores the zero points of the checkpoint's layer again, in the variant that the kernel reads. */
static qc_status convert_zeros(const packed_layer *stored, const packed_layer *layer,
                               qc_error *error) {
    const layout_field *field = &layer->layout.fields[ROLE_ZERO];
    for (int64_t row = 0; row < field->rows; row++) {
        for (int64_t column = 0; column < field->columns; column++) {
            float zero = read_plane_value(stored, ROLE_ZERO, row, column);
            if (!write_plane_value(layer, ROLE_ZERO, row, column, zero)) {
                return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                               "the layer has a zero point of %g, which the kernel's zero rule "
                               "cannot store",
                               (double)zero);
            }
        }
    }
    finish_value_plane(layer, ROLE_ZERO);
    return QC_OK;
}

/* A real layer's data may lie outside the contract. */
static qc_status adopt_stored_layer(const target *t, const qc_call *call, const packed_layer *layer,
                                    qc_error *error) {
    packed_layer stored;
    TRY(loaded_layer_lay_out(t->layer, &stored, error));
    if (t->contract.act_order == QC_NEVER && packed_layer_has_act_order(&stored)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer has act-order");
    }
    if (t->contract.symmetric == QC_ALWAYS && !packed_layer_is_symmetric(&stored)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is asymmetric");
    }
    if (layer->format->zeros == NEVER_STORED &&
        stored.layout.dims.variant != layer->layout.dims.variant) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer's %s is %s",
                       format_param_name(layer->format, DIM_VARIANT),
                       layer->format->variants[stored.layout.dims.variant].name);
    }
    adopt_layer(t, call);
    return input_of(layer, ROLE_ZERO) ? convert_zeros(&stored, layer, error) : QC_OK;
}

static qc_status fill_packed(const target *t, const check_case *c, problem *p, qc_error *error) {
    packed_layer layer;
    TRY(layer_in(t, c, &p->call, &layer, error));
    rng r = case_rng(t, c);
    fill_layer(t, c, &layer, &r);
    const qc_tensor *x = qc_input(&p->call, "x");
    if (tensor_present(x)) {
        fill_scales(&r, c->probe, true, x);
    }
    if (t->layer) {
        TRY(adopt_stored_layer(t, &p->call, &layer, error));
    }
    return answer_from_reference(c, p, error);
}

static void describe_pack(const target *t, const check_case *c, qc_call *call) {
    packed_layer layer;
    if (lay_out(t, c, &layer, NULL) != QC_OK) {
        return;
    }
    const plain_form *plain = &layer.format->plain;
    const layer_dims *dims = &layer.layout.dims;
    qc_dtype zero_dtype = plain->is_signed ? QC_I8 : QC_I32;
    format_set_params(layer.format, dims, codec_info(t), call);
    declare_matrix(call, "q", plain->is_signed ? QC_I8 : QC_U8, c->n, c->k);
    if (dims->has_zeros && plain->zeros_by_output) {
        declare_matrix(call, "zeros", zero_dtype, c->n, dims->row_groups);
    } else if (dims->has_zeros) {
        declare_matrix(call, "zeros", zero_dtype, dims->row_groups, c->n);
    }
}

static void set_plain_zero(const qc_tensor *zeros, int64_t index, int32_t value) {
    if (zeros->dtype == QC_I8) {
        ((int8_t *)zeros->data)[index] = (int8_t)value;
    } else {
        ((int32_t *)zeros->data)[index] = value;
    }
}

static qc_status fill_pack(const target *t, const check_case *c, problem *p, qc_error *error) {
    packed_layer layer;
    TRY(lay_out(t, c, &layer, error));
    int32_t bits = layer.layout.dims.bits;
    int32_t offset = layer.format->plain.is_signed ? 1 << (bits - 1) : 0;
    rng r = case_rng(t, c);
    const qc_tensor *codes = qc_input(&p->call, "q");
    fill_codes(&r, c->probe, bits, codes);
    for (int64_t i = 0; offset && i < c->n * c->k; i++) {
        ((uint8_t *)codes->data)[i] -= (uint8_t)offset;
    }
    const qc_tensor *zeros = qc_input(&p->call, "zeros");
    int64_t count = tensor_present(zeros) ? qc_tensor_count(zeros) : 0;
    for (int64_t i = 0; i < count; i++) {
        set_plain_zero(zeros, i, (int32_t)draw_zero(t, c, &layer.layout, &r) - offset);
    }
    if (c->probe == DATA_BAD_ZERO && count > 0) {
        const layout_field *field = &layer.layout.fields[ROLE_ZERO];
        int32_t outside = rng_bool(&r) ? field_least(field) - 1 : field_greatest(field) + 1;
        set_plain_zero(zeros, telling_index(&r, count), outside - offset);
    }
    return answer_from_reference(c, p, error);
}

static bool has_fractional_zeros(const weight_format *format) {
    packed_layer sample = format_sample_layer(format);
    return sample.layout.fields[ROLE_ZERO].kind == FIELD_FLOAT;
}

static void build_packed(const weight_format *format, checked_op *op) {
    op->uses = matrix_uses(format);
    op->grouping = format->grouping;
    op->is_packed = true;
    op->check_sizes = check_packed_sizes;
    op->describe = describe_packed;
    op->fill = fill_packed;
}

/* Fractional zero points are drawn whenever the contract allows, so they need no option. */
static void add_zero_variants(const weight_format *format, checked_op *op) {
    if (format->zeros == NEVER_STORED || has_fractional_zeros(format)) {
        add_format_variants(format, 0, op);
    } else {
        add_codec_variant(op, WITH_ASYMMETRY);
        add_format_variants(format, WITH_ASYMMETRY, op);
    }
}

void build_pack(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)info;
    build_packed(format, op);
    add_zero_variants(format, op);
    op->probes = QC_BIT(DATA_CODES) | QC_BIT(DATA_BAD_CODE) | QC_BIT(DATA_BAD_ZERO);
    op->describe = describe_pack;
    op->fill = fill_pack;
}

void build_unpack(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)info;
    build_packed(format, op);
    add_zero_variants(format, op);
    op->probes = QC_BIT(DATA_CODES);
}

/* The weight's type is a parameter, or that of the scales, or always the same. */
static uint32_t dtypes_used(const weight_format *format, const qc_op_info *info) {
    bool has_dtype = op_has_param(info, format_param_name(format, DIM_DTYPE));
    if (format->scale_dtype_rule == SCALES_FIXED) {
        return has_dtype ? USES_DTYPE : 0;
    }
    if (has_dtype) {
        return USES_DTYPE | USES_SCALE_DTYPE;
    }
    return format->usual_scale_dtype ? USES_SCALE_DTYPE : USES_DTYPE;
}

void build_dequantize(const weight_format *format, const qc_op_info *info, checked_op *op) {
    build_packed(format, op);
    add_zero_variants(format, op);
    op->uses |= dtypes_used(format, info);
    op->probes = DECODER_PROBES;
    op->serves = layer_is_plain;
    if (format->group_index != NEVER_STORED) {
        add_codec_variant(op, WITH_ASYMMETRY | WITH_ACT_ORDER);
    }
    if (format->group_index == STORED_IF_NEEDED) {
        add_codec_variant(op, WITH_ACT_ORDER);
    }
    if (format->has_shards) {
        add_codec_variant(op, WITH_ASYMMETRY | WITH_ACT_ORDER | WITH_SHARD);
    }
    if (format->group_index == USUALLY_STORED) {
        add_codec_variant(op, WITH_ASYMMETRY | WITHOUT_G_IDX);
    }
}

static void describe_make_sequential(const target *t, const check_case *c, qc_call *call) {
    describe_packed(t, c, call);
    /* x is only gathered, so its rows need not be a dimension of their own. */
    declare_matrix(call, "x", QC_F16, c->k % MOST_GATHERED_ROWS + 1, c->k);
}

void build_make_sequential(const weight_format *format, const qc_op_info *info, checked_op *op) {
    (void)info;
    build_packed(format, op);
    add_codec_variant(op, WITH_ACT_ORDER);
    op->probes = DECODER_PROBES;
    op->describe = describe_make_sequential;
}
