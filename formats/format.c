/* Finding a format, and laying out its layers. The CUDA module links this file too, so it calls
 * nothing else in the library. */
#include "formats/format.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/list.h"

#include <inttypes.h>

enum {
    USUAL_GROUP_SIZE = 128
};

#define DECLARE_FORMAT(name) extern const weight_format name##_format;
#define ADDRESS_OF_FORMAT(name) &name##_format,

FOR_EACH_FORMAT(DECLARE_FORMAT)
static const weight_format *const formats[] = {FOR_EACH_FORMAT(ADDRESS_OF_FORMAT)};

const weight_format *format_at(size_t index) {
    return index < LENGTH(formats) ? formats[index] : NULL;
}

static bool is_named(const char *name, const char *wanted) {
    return name && wanted && strcmp(name, wanted) == 0;
}

const weight_format *format_find(const char *name) {
    for (size_t i = 0; i < LENGTH(formats); i++) {
        bool found = is_named(formats[i]->name, name);
        for (int j = 0; j < MAX_FORMAT_VARIANTS; j++) {
            found = found || is_named(formats[i]->variants[j].format_name, name);
        }
        if (found) {
            return formats[i];
        }
    }
    return NULL;
}

const format_product *format_find_product(const weight_format *format, const char *op) {
    for (int i = 0; format && i < MAX_PRODUCTS; i++) {
        if (is_named(format->products[i].op, op)) {
            return &format->products[i];
        }
    }
    return NULL;
}

const format_product *format_fullest_product(const weight_format *format) {
    for (int i = 0; format && i < MAX_PRODUCTS; i++) {
        if (format->products[i].has_bias) {
            return &format->products[i];
        }
    }
    return NULL;
}

const format_product *format_underlying_product(const weight_format *format, const char *op) {
    bool is_derived = is_named(op, "gemm_quantized") || is_named(op, "gemm_experts");
    return is_derived ? format_fullest_product(format) : format_find_product(format, op);
}

const char *format_param_name(const weight_format *format, dimension meaning) {
    for (int i = 0; i < QC_MAX_PARAMS && format->params[i].name; i++) {
        if (format->params[i].meaning == meaning) {
            return format->params[i].name;
        }
    }
    return NULL;
}

int32_t format_find_variant(const weight_format *format, const char *name) {
    for (int32_t i = 0; i < MAX_FORMAT_VARIANTS; i++) {
        if (is_named(format->variants[i].name, name)) {
            return i;
        }
    }
    return -1;
}

int32_t format_tensor_count(const weight_format *format) {
    int32_t count = 0;
    while (count < MAX_LAYER_TENSORS && format->tensors[count]) {
        count++;
    }
    return count;
}

int64_t codes_in_whole_words(int32_t bits) {
    return WORD_BITS / gcd_i64(WORD_BITS, bits);
}

const float E2M1_LEVELS[TABLE_LEVELS] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                         -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

void set_level_table(layer_layout *layout, const float table[TABLE_LEVELS]) {
    layout->levels = LEVELS_TABLE;
    memcpy(layout->table, table, sizeof layout->table);
    layout->fields[ROLE_ZERO].constant = 0;
}

void set_e4m3_levels(layer_layout *layout) {
    layout->levels = LEVELS_E4M3;
    layout->fields[ROLE_ZERO].constant = 0;
}

qc_dtype format_scale_dtype(const weight_format *format, qc_dtype declared, qc_dtype dtype) {
    if (declared && format->scale_dtype_rule == SCALES_AS_DECLARED) {
        return declared;
    }
    return format->usual_scale_dtype ? format->usual_scale_dtype : dtype;
}

int64_t format_fit_group_size(const weight_format *format, int64_t wanted) {
    int64_t size = format->least_group_size;
    while (size < wanted && size < format->greatest_group_size) {
        size *= 2;
    }
    return size ? size : wanted;
}

int64_t format_usual_group_size(const weight_format *format) {
    int64_t stated = format->usual_group_size;
    return format_fit_group_size(format, stated ? stated : USUAL_GROUP_SIZE);
}

const char *format_declared_variant(const weight_format *format, const qc_contract *contract) {
    const char *fact = format_param_name(format, DIM_VARIANT);
    if (is_named(fact, "zero_rule")) {
        return contract->zero_rule;
    }
    return is_named(fact, "quant_type") ? contract->quant_type : NULL;
}

static bool is_stored(presence rule, bool wanted) {
    return rule == ALWAYS_STORED || (rule != NEVER_STORED && wanted);
}

static layer_dims with_defaults(const weight_format *format, layer_dims dims) {
    dims.has_zeros = is_stored(format->zeros, dims.has_zeros);
    dims.has_group_index = is_stored(format->group_index, dims.has_group_index);
    dims.whole_rows = dims.whole_rows && format->spells_whole_rows && dims.group_size == dims.k;
    bool shares_across_rows = format_param_name(format, DIM_BLOCK_ROWS) != NULL;
    dims.block_rows = shares_across_rows ? max_i64(dims.block_rows, 1) : 1;
    dims.whole_columns = dims.whole_columns && shares_across_rows && dims.block_rows == dims.n;
    if (dims.scale_dtype == QC_NONE || format->scale_dtype_rule == SCALES_FIXED) {
        dims.scale_dtype = format_scale_dtype(format, QC_NONE, dims.dtype);
    }
    if (dims.zero_dtype == QC_NONE) {
        dims.zero_dtype = dims.scale_dtype;
    }
    if (dims.row_groups == 0) {
        dims.row_groups = ceil_div(dims.k, dims.group_size);
    }
    return dims;
}

static void size_planes(layer_layout *layout) {
    const layer_dims *dims = &layout->dims;
    for (int role = 0; role < ROLE_COUNT; role++) {
        layout_field *field = &layout->fields[role];
        field->rows = ceil_div(dims->n, field->block_rows);
        field->columns = ceil_div(dims->k, field->block_columns);
        if (role != ROLE_CODE && layout->groups_cross_rows) {
            field->rows = ceil_div(dims->n * dims->k, field->block_columns);
            field->columns = 1;
        } else if (role != ROLE_CODE && dims->has_group_index) {
            field->columns = dims->row_groups;
        }
    }
}

static void describe(const weight_format *format, const layer_dims *given, packed_layer *layer) {
    layer_dims dims = with_defaults(format, *given);
    *layer = (packed_layer){.format = format};
    layer_layout *layout = &layer->layout;
    *layout = (layer_layout){
        .dims = dims,
        .groups_cross_rows = format_has_flat_groups(format) && dims.k % dims.group_size != 0,
        .step_dtype = QC_F32,
        .weight_dtype = QC_F32,
        .n_multiple = 1,
        .k_multiple = 1,
        .row_period = 1,
    };
    for (int role = 0; role < ROLE_COUNT; role++) {
        layout->fields[role] =
            (layout_field){.block_rows = dims.block_rows, .block_columns = dims.group_size};
    }
    layout->fields[ROLE_CODE] = integer_field(dims.bits, 1);
    layout->fields[ROLE_ZERO].constant = (float)(1 << (dims.bits - 1));
    layout->fields[ROLE_SCALE].constant = 1;
    layout->fields[ROLE_SUPER_SCALE].constant = 1;
    layout->fields[ROLE_SUPER_MIN].constant = 1;
    format->lay_out(layout, layer->tensors);
    if (dims.has_group_index) {
        layer->tensors[format_tensor_count(format) - 1] = vector_view(NULL, QC_I32, dims.k);
    }
    size_planes(layout);
}

void format_fit(const weight_format *format, layer_dims *dims) {
    dims->group_size = format_fit_group_size(format, dims->group_size);
    packed_layer layer;
    describe(format, dims, &layer);
    int64_t k_multiple = layer.layout.k_multiple;
    dims->n = round_up(dims->n, layer.layout.n_multiple);
    dims->k = round_up(dims->k, k_multiple);
    if (format->grouping == WHOLE_GROUPS ||
        (format->grouping == FLAT_GROUPS && dims->n * dims->k % dims->group_size != 0)) {
        dims->k = round_up(dims->k, lcm_i64(k_multiple, dims->group_size));
    }
}

packed_layer format_sample_layer(const weight_format *format) {
    layer_dims dims = {.n = 1,
                       .k = 1,
                       .group_size = WORD_BITS,
                       .bits = __builtin_ctz(format->widths),
                       .dtype = format->serving_dtype,
                       .has_zeros = true,
                       .has_group_index = true};
    format_fit(format, &dims);
    packed_layer layer;
    describe(format, &dims, &layer);
    return layer;
}

static qc_status require_multiple(const weight_format *format, const char *name, int64_t size,
                                  int64_t multiple, qc_error *error) {
    if (size % multiple == 0) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_SHAPE,
                   "%s is %" PRId64
                   "; at this width and group size, %s needs a multiple of %" PRId64,
                   name, size, format->name, multiple);
}

static qc_status check_sizes(const weight_format *format, const layer_dims *dims, qc_error *error) {
    int64_t count = 0;
    if (dims->n < 1 || dims->k < 1 || dims->group_size < 1 || dims->block_rows < 0 ||
        dims->row_groups < 0 || !size_multiply(dims->n, dims->k, &count) ||
        count > TENSOR_MAX_COUNT) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "no layer has N = %" PRId64 ", K = %" PRId64 " and groups of %" PRId64,
                       dims->n, dims->k, dims->group_size);
    }
    if (dims->bits < 1 || dims->bits > BYTE_BITS || !(format->widths & QC_BIT(dims->bits))) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no codes of %d bits", format->name,
                       dims->bits);
    }
    if (dims->group_size != format_fit_group_size(format, dims->group_size)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "%s has no groups of %" PRId64, format->name,
                       dims->group_size);
    }
    bool may_be_a_shard = format->has_shards && dims->has_group_index;
    if (dims->row_groups && dims->row_groups != ceil_div(dims->k, dims->group_size) &&
        !may_be_a_shard) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "K = %" PRId64 " does not make %" PRId64 " groups of %" PRId64, dims->k,
                       dims->row_groups, dims->group_size);
    }
    if (format->grouping == FLAT_GROUPS) {
        return require_multiple(format, "N * K", count, dims->group_size, error);
    }
    int64_t multiple = format->grouping == WHOLE_GROUPS ? dims->group_size : 1;
    return require_multiple(format, "K", dims->k, multiple, error);
}

qc_status format_lay_out(const weight_format *format, const layer_dims *dims, packed_layer *layer,
                         qc_error *error) {
    if (!format_is_groupwise(format)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the format is not a groupwise one");
    }
    TRY(check_sizes(format, dims, error));
    describe(format, dims, layer);
    if (format->scale_dtype_rule != SCALES_FIXED &&
        !(is_float_dtype(layer->layout.dims.scale_dtype) &&
          is_float_dtype(layer->layout.dims.zero_dtype))) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "scales must be f32, f16 or bf16");
    }
    TRY(require_multiple(format, "N", dims->n, layer->layout.n_multiple, error));
    return require_multiple(format, "K", dims->k, layer->layout.k_multiple, error);
}

int32_t packed_layer_tensor_of(const packed_layer *layer, plane_role role) {
    if (layer->layout.fields[role].kind == FIELD_CONSTANT) {
        return NO_TENSOR;
    }
    return layer->format->locate(&layer->layout.dims, role, 0, 0).low.tensor;
}

const qc_tensor *packed_layer_group_index(const packed_layer *layer) {
    static const qc_tensor absent;
    if (!layer->layout.dims.has_group_index) {
        return &absent;
    }
    return &layer->tensors[format_tensor_count(layer->format) - 1];
}

static const qc_param *param_meaning(const qc_call *call, const weight_format *format,
                                     dimension meaning) {
    const char *name = format_param_name(format, meaning);
    return qc_parameter(call, name ? name : "");
}

/* The type of a role's floats, where they have a tensor of their own; otherwise QC_NONE. */
static qc_dtype stored_float_dtype(const qc_call *call, const packed_layer *fullest,
                                   plane_role role) {
    if (fullest->layout.fields[role].kind != FIELD_FLOAT) {
        return QC_NONE;
    }
    const char *name = fullest->format->tensors[packed_layer_tensor_of(fullest, role)];
    qc_dtype dtype = qc_input(call, name)->dtype;
    return is_float_dtype(dtype) ? dtype : QC_NONE;
}

/* A layer with every optional tensor shows which of the call's inputs holds which role. */
static qc_status dims_of(const qc_call *call, const weight_format *format, layer_dims *dims,
                         qc_error *error) {
    *dims = (layer_dims){.n = call->n,
                         .k = call->k,
                         .group_size = call->group_size,
                         .bits = call->bits,
                         .dtype = call->dtype ? call->dtype : QC_F32,
                         .has_zeros = true,
                         .whole_rows = param_meaning(call, format, DIM_GROUP_SIZE)->integer == -1};
    int64_t block_rows = param_meaning(call, format, DIM_BLOCK_ROWS)->integer;
    dims->whole_columns = block_rows == -1;
    dims->block_rows = dims->whole_columns ? call->n : block_rows;
    const qc_param *variant = param_meaning(call, format, DIM_VARIANT);
    dims->variant = variant->name ? format_find_variant(format, variant->text) : 0;
    packed_layer fullest;
    TRY(format_lay_out(format, dims, &fullest, error));
    int32_t zeros = packed_layer_tensor_of(&fullest, ROLE_ZERO);
    const char *last = format->tensors[format_tensor_count(format) - 1];
    dims->has_zeros = zeros != NO_TENSOR && tensor_present(qc_input(call, format->tensors[zeros]));
    dims->has_group_index =
        format->group_index != NEVER_STORED && tensor_present(qc_input(call, last));
    dims->scale_dtype = stored_float_dtype(call, &fullest, ROLE_SCALE);
    dims->zero_dtype = stored_float_dtype(call, &fullest, ROLE_ZERO);
    if (dims->has_group_index) {
        const char *name = format->tensors[packed_layer_tensor_of(&fullest, ROLE_SCALE)];
        dims->row_groups =
            qc_input(call, name)->shape[0] * qc_input(call, name)->shape[1] / call->n;
    }
    return QC_OK;
}

qc_status packed_layer_of(const qc_call *call, packed_layer *layer, qc_error *error) {
    const weight_format *format = format_find(call->format);
    if (!format_is_groupwise(format)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "%s is not a groupwise format", call->format);
    }
    layer_dims dims;
    TRY(dims_of(call, format, &dims, error));
    TRY(format_lay_out(format, &dims, layer, error));
    for (int32_t i = 0; i < format_tensor_count(format); i++) {
        layer->tensors[i].data = qc_input(call, format->tensors[i])->data;
    }
    return QC_OK;
}
