/* The operands of a groupwise format's call, as its description gives them. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/operands.h"

typedef struct groupwise_call {
    const weight_format *format;
    uint32_t traits; /* those that the operation has in every format */
    layer_dims dims;
    packed_layer layer; /* of an operation that decodes it */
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
    bool is_product = format_find_product(format, op) || strcmp(op, "gemm_quantized") == 0;
    return is_product ? MOVES_CODES | DECODES | HAS_GROUPS | SUMS | HAS_DENSE_X : 0;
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
    int64_t block_rows = param_for(call, format, DIM_BLOCK_ROWS)->integer;
    dims.block_rows = block_rows == -1 ? dims.n : block_rows;
    const qc_tensor *run_of_codes = input_or_output(call, "codes");
    if (run_of_codes->rank == 1) {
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
    dims.group_size = format_fit_group_size(format, SAMPLE_GROUP_SIZE);
    dims.block_rows = 1;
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

/* Whether W is (code - zero) * scale, with one scale and zero point for each group of a row. */
static bool is_affine(const packed_layer *sample) {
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

/* Any other layer is modelled plane by plane, which leaves out stored zero points. */
static bool has_plain_planes(const packed_layer *sample) {
    const layer_layout *layout = &sample->layout;
    const layout_field *codes = &layout->fields[ROLE_CODE];
    return layout->fields[ROLE_ZERO].kind == FIELD_CONSTANT && layout->step_dtype == QC_F32 &&
           sample->format->group_index == NEVER_STORED &&
           (codes->addend == 0 || is_twos_complement(codes));
}

static bool read_call(const qc_call *call, groupwise_call *g) {
    g->format = format_find(call->format);
    g->traits = traits_of_operation(g->format, call->op);
    if (g->traits & DECODES) {
        if (packed_layer_of(call, &g->layer, NULL) != QC_OK) {
            return false;
        }
        g->dims = g->layer.layout.dims;
    } else {
        g->dims = dims_of_codec(call, g->format);
    }
    return g->traits && lay_out_sample(g->format, g->dims, &g->sample) &&
           (is_affine(&g->sample) || has_plain_planes(&g->sample));
}

/* "" if the format does not store the role. */
static const char *tensor_name(const groupwise_call *g, plane_role role) {
    int32_t tensor = packed_layer_tensor_of(&g->sample, role);
    return tensor == NO_TENSOR ? "" : g->format->tensors[tensor];
}

void find_groupwise_packing(const qc_call *call, const char *name, plane_role first, view *v) {
    groupwise_call g;
    if (!read_call(call, &g)) {
        return;
    }
    for (plane_role role = first; role < ROLE_COUNT; role++) {
        const layout_field *field = &g.sample.layout.fields[role];
        if (strcmp(name, tensor_name(&g, role)) != 0) {
            continue;
        }
        if (role <= ROLE_ZERO) {
            v->packed = packed_matrix_of(name, &v->tensor, g.format->locate, &g.dims, role);
            v->transposed = role == ROLE_ZERO && !g.format->plain.zeros_by_output;
        } else if (role == ROLE_SCALE || role == ROLE_MIN) {
            v->packed = packed_values_of(name, &v->tensor, g.format->locate, &g.dims, role, field);
        }
        return;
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
    const layout_field *zeros = &g->sample.layout.fields[ROLE_ZERO];
    s->constant_zero = zeros->kind == FIELD_CONSTANT ? (int32_t)zeros->constant : middle;
    s->constant_zero -= stored_signed ? middle : 0;
    s->plain_offset = ((int32_t)g->format->plain.is_signed - stored_signed) * middle;
    s->traits |= s->plain_offset > 0 ? HAS_OFFSET_CODES : 0;
}

static bool has_sign_bit(const call_model *s) {
    for (int32_t code = 1; code < model_middle(s) - 1; code++) {
        if (s->w_levels[code + model_middle(s)] != -s->w_levels[code]) {
            return false;
        }
    }
    return true;
}

static bool has_tensor_scale(const packed_layer *sample) {
    const layout_field *field = &sample->layout.fields[ROLE_SUPER_SCALE];
    return field->kind != FIELD_CONSTANT && field->rows == 1 && field->columns == 1;
}

static void read_planes(const groupwise_call *g, call_model *s) {
    const layer_layout *layout = &g->layer.layout;
    s->traits |= HAS_PLANES;
    s->layer = g->layer;
    s->has_tensor_scale = has_tensor_scale(&g->sample);
    if (layout->levels != LEVELS_WHOLE) {
        s->traits |= HAS_TABLE;
        for (int32_t code = 0; code <= s->top; code++) {
            s->w_levels[code] = level_of_code(layout, (uint32_t)code);
        }
        s->low_bits -= has_sign_bit(s);
    }
    bit_place first_code = g->format->locate(&layout->dims, ROLE_CODE, 0, 0);
    if (first_code.high.width) {
        s->traits |= HAS_SPLIT_CODES;
        s->low_bits = first_code.low.width;
    }
}

static void read_scales(const qc_call *call, const groupwise_call *g, call_model *s) {
    if (is_float_dtype(qc_input(call, tensor_name(g, ROLE_SCALE))->dtype)) {
        s->scales = input_view(call, tensor_name(g, ROLE_SCALE));
    }
    s->weight_dtype = g->sample.layout.weight_dtype;
    if (!is_affine(&g->sample)) {
        read_planes(g, s);
    }
    if (g->sample.layout.fields[ROLE_ZERO].kind == FIELD_FLOAT) {
        s->traits |= HAS_ZEROS | HAS_FLOAT_ZEROS;
        s->zeros = input_view(call, tensor_name(g, ROLE_ZERO));
    }
}

static void read_quantizer(const qc_call *call, groupwise_call *g, call_model *s) {
    if (g->format->grid) {
        s->grid = g->format->grid(&g->dims);
        return;
    }
    s->traits = 0;
    if (format_lay_out(g->format, &g->dims, &g->layer, NULL) == QC_OK) {
        s->traits = FITS_BLOCKS;
        s->recipe = recipe_of_layer(&g->layer, call);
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
    if (format_has_flat_groups(g.format) && (s->traits & (DECODES | FITS_GROUPS))) {
        s->traits |= HAS_FLAT_GROUPS;
        s->groups = ceil_div(s->n * s->k, s->group_size);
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
        read_quantizer(call, &g, s);
    }
}
