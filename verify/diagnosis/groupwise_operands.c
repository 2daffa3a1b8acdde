/* The operands of a groupwise format's call, as its description gives them. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/operands.h"

typedef struct groupwise_call {
    const weight_format *format;
    uint32_t traits; /* those that the operation has in every format */
    layer_dims dims;
    /* A large layer of the call's width, types and variant, with zero points if any layer has. */
    packed_layer sample;
} groupwise_call;

static uint32_t traits_of_operation(const weight_format *format, const char *op) {
    static const struct {
        const char *op;
        uint32_t traits;
    } operations[] = {
        {"dequantize", MOVES_CODES | DECODES | HAS_GROUPS | OUTPUTS_WEIGHTS},
        {"quantize", FITS_GROUPS},
        {"pack", MOVES_CODES | PACKS},
        {"unpack", MOVES_CODES},
        {"make_sequential", SORTS},
    };
    for (size_t i = 0; i < LENGTH(operations); i++) {
        if (strcmp(operations[i].op, op) == 0) {
            return operations[i].traits;
        }
    }
    return format_find_product(format, op) ? MOVES_CODES | DECODES | HAS_GROUPS | SUMS | HAS_DENSE_X
                                           : 0;
}

static const qc_tensor *input_or_output(const qc_call *call, const char *name) {
    return tensor_present(qc_input(call, name)) ? qc_input(call, name) : qc_output(call, name);
}

static const qc_param *param_for(const qc_call *call, const weight_format *format,
                                 dimension meaning) {
    const char *name = format_param_name(format, meaning);
    return qc_parameter(call, name ? name : "");
}

/* These operations lack some of a layer's tensors, so packed_layer_of does not take them. */
static layer_dims dims_of_codec(const qc_call *call, const weight_format *format) {
    const qc_param *variant = param_for(call, format, DIM_VARIANT);
    const qc_param *symmetric = param_for(call, format, DIM_SYMMETRIC);
    layer_dims dims = {.n = call->n,
                       .k = call->k,
                       .group_size = max_i64(call->group_size, 1),
                       .bits = call->bits,
                       .variant = variant->name ? format_find_variant(format, variant->text) : 0,
                       .dtype = is_float_dtype(call->dtype) ? call->dtype : QC_F32,
                       .has_zeros = format->zeros != NEVER_STORED && !symmetric->integer};
    const qc_tensor *run_of_codes = input_or_output(call, "codes");
    if (tensor_present(run_of_codes)) {
        dims.n = 1;
        dims.k = run_of_codes->shape[0];
    }
    const qc_tensor *zeros = input_or_output(call, "zeros");
    dims.row_groups = tensor_present(zeros) ? zeros->shape[format->plain.zeros_by_output]
                                            : ceil_div(dims.k, dims.group_size);
    return dims;
}

static bool lay_out_sample(const weight_format *format, layer_dims dims, packed_layer *sample) {
    dims.n = dims.k = SAMPLE_SIDE;
    dims.group_size = SAMPLE_GROUP_SIZE;
    dims.row_groups = 0;
    dims.has_zeros = true;
    return format_lay_out(format, &dims, sample, NULL) == QC_OK;
}

static int64_t element_at(const packed_layer *layer, plane_role role, int64_t row, int64_t column) {
    bit_run run = layer->format->locate(&layer->layout.dims, role, row, column).low;
    return run.bit / run.width;
}

static bool lies_by_group(const packed_layer *sample, plane_role role) {
    return element_at(sample, role, 1, 0) == 1;
}

/* Whether the floats have a tensor to themselves, as [N, G] or as [G, N]. */
static bool is_plain_matrix(const packed_layer *sample, plane_role role, bool by_group) {
    const layout_field *field = &sample->layout.fields[role];
    return field->kind == FIELD_FLOAT && field->block_rows == 1 &&
           sample->tensors[packed_layer_tensor_of(sample, role)].dtype == field->dtype &&
           element_at(sample, role, 1, 0) == (by_group ? 1 : field->columns) &&
           element_at(sample, role, 0, 1) == (by_group ? field->rows : 1);
}

static bool is_twos_complement(const layout_field *field) {
    return field->wraps && field->addend == 1 << (field->bits - 1);
}

/* The model knows (code - zero) * scale, with one scale and zero point for each group of a row. */
static bool can_be_modelled(const packed_layer *sample) {
    const layer_layout *layout = &sample->layout;
    const layout_field *codes = &layout->fields[ROLE_CODE];
    const layout_field *zeros = &layout->fields[ROLE_ZERO];
    bool by_group = lies_by_group(sample, ROLE_SCALE);
    for (plane_role role = ROLE_SCALE + 1; role < ROLE_COUNT; role++) {
        if (layout->fields[role].kind != FIELD_CONSTANT) {
            return false;
        }
    }
    bool zeros_fit = zeros->kind == FIELD_FLOAT ? is_plain_matrix(sample, ROLE_ZERO, by_group) &&
                                                      layout->step_dtype == layout->weight_dtype
                                                : layout->step_dtype == QC_F32;
    bool fields_are_alike =
        zeros->kind != FIELD_INTEGER ||
        (zeros->bits == codes->bits && zeros->block_rows == 1 && codes->addend == 0);
    return sample->layout.levels == LEVELS_WHOLE &&
           (codes->addend == 0 || is_twos_complement(codes)) &&
           is_plain_matrix(sample, ROLE_SCALE, by_group) && zeros_fit && fields_are_alike;
}

static bool read_call(const qc_call *call, groupwise_call *g) {
    g->format = format_find(call->format);
    g->traits = traits_of_operation(g->format, call->op);
    if (g->traits & DECODES) {
        if (packed_layer_of(call, &g->sample, NULL) != QC_OK) {
            return false;
        }
        g->dims = g->sample.layout.dims;
    } else {
        g->dims = dims_of_codec(call, g->format);
    }
    return g->traits && lay_out_sample(g->format, g->dims, &g->sample) &&
           can_be_modelled(&g->sample);
}

/* "" if the format does not store the role. */
static const char *tensor_name(const groupwise_call *g, plane_role role) {
    int32_t tensor = packed_layer_tensor_of(&g->sample, role);
    return tensor == NO_TENSOR ? "" : g->format->tensors[tensor];
}

void find_groupwise_packing(const qc_call *call, const char *name, view *v) {
    groupwise_call g;
    if (!read_call(call, &g)) {
        return;
    }
    for (plane_role role = ROLE_CODE; role <= ROLE_ZERO; role++) {
        if (g.sample.layout.fields[role].kind == FIELD_INTEGER &&
            strcmp(name, tensor_name(&g, role)) == 0) {
            v->packed = packed_matrix_of(name, &v->tensor, g.format->locate, &g.dims, role);
            v->transposed = role == ROLE_ZERO && !g.format->plain.zeros_by_output;
        }
    }
}

static void read_zero_fields(const qc_call *call, const groupwise_call *g, call_model *s) {
    const char *name = tensor_name(g, ROLE_ZERO);
    s->traits |= HAS_ZEROS | HAS_ZERO_FIELDS;
    s->zeros = input_view(call, model_has(s, PACKS) ? "zeros" : name);
    s->packed_zeros = view_of(call, name, input_or_output(call, name)).packed;
    s->packed_zeros.name = name;
    s->variant = g->dims.variant;
    layer_dims dims = g->dims;
    for (dims.variant = 0; dims.variant < MAX_FORMAT_VARIANTS; dims.variant++) {
        packed_layer sample;
        if ((dims.variant == 0 || g->format->variants[dims.variant].name) &&
            lay_out_sample(g->format, dims, &sample)) {
            s->zero_fields[dims.variant] = sample.layout.fields[ROLE_ZERO];
        }
    }
}

static void read_weights(const qc_call *call, const groupwise_call *g, call_model *s) {
    const char *name = tensor_name(g, ROLE_CODE);
    if (model_has(s, FITS_GROUPS)) {
        name = "weight";
    } else if (model_has(s, PACKS)) {
        name = tensor_present(qc_input(call, "codes")) ? "codes" : "q";
    }
    s->weights = input_view(call, name);

    int32_t middle = 1 << (s->bits - 1);
    bool stored_signed = is_twos_complement(&g->sample.layout.fields[ROLE_CODE]);
    s->traits |= stored_signed ? HAS_SIGNED_CODES : 0;
    s->constant_zero = stored_signed ? 0 : middle;
    s->plain_offset = ((int32_t)g->format->plain.is_signed - stored_signed) * middle;
    s->traits |= s->plain_offset > 0 ? HAS_OFFSET_CODES : 0;
}

static void read_scales(const qc_call *call, const groupwise_call *g, call_model *s) {
    s->scales = input_view(call, tensor_name(g, ROLE_SCALE));
    s->weight_dtype = g->sample.layout.weight_dtype;
    if (g->sample.layout.fields[ROLE_ZERO].kind == FIELD_FLOAT) {
        s->traits |= HAS_ZEROS | HAS_FLOAT_ZEROS;
        s->zeros = input_view(call, tensor_name(g, ROLE_ZERO));
    }
}

void read_groupwise_operands(const qc_call *call, call_model *s) {
    groupwise_call g;
    if (!read_call(call, &g)) {
        return;
    }
    s->traits = g.traits;
    s->n = g.dims.n;
    s->k = g.dims.k;
    s->groups = g.dims.row_groups;
    s->scales_by_group = lies_by_group(&g.sample, ROLE_SCALE);
    s->zeros_by_output = g.format->plain.zeros_by_output;
    read_weights(call, &g, s);
    if (g.format->grouping == FLAT_GROUPS && (s->traits & (DECODES | FITS_GROUPS))) {
        s->traits |= HAS_FLAT_GROUPS;
        s->groups = s->n * s->k / s->group_size;
    }
    if (g.format->group_index != NEVER_STORED) {
        s->g_idx = qc_input(call, g.format->tensors[format_tensor_count(g.format) - 1])->data;
        s->traits |= s->g_idx ? HAS_G_IDX : 0;
    }
    if (model_has(s, DECODES)) {
        read_scales(call, &g, s);
    }
    if (model_has(s, MOVES_CODES) && g.sample.layout.fields[ROLE_ZERO].kind == FIELD_INTEGER) {
        read_zero_fields(call, &g, s);
    }
    if (model_has(s, FITS_GROUPS)) {
        s->grid = g.format->grid(&g.dims);
    }
}
