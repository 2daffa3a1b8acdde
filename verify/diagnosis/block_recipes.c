/* The recipe of a quantizer, as far as the description of its result implies it. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/block_quantizer.h"

static void set_float_levels(block_recipe *r, level_kind levels, const float *table) {
    r->levels = levels;
    r->highest = E4M3_LARGEST;
    if (levels == LEVELS_TABLE) {
        memcpy(r->table, table, sizeof r->table);
        r->highest = 0;
        for (int code = 0; code < TABLE_LEVELS; code++) {
            r->highest = fmaxf(r->highest, table[code]);
        }
    }
    r->lowest = -r->highest;
    r->divisor = r->highest;
}

static exponent_rule exponent_rule_of(const qc_call *call) {
    const char *rule = qc_parameter(call, "scale_rule")->text;
    if (strcmp(rule, "up") == 0) {
        return EXPONENT_UP;
    }
    return strcmp(rule, "even") == 0 ? EXPONENT_EVEN : EXPONENT_FLOOR;
}

static float given_value(const qc_call *call, const char *name) {
    const qc_tensor *given = qc_input(call, name);
    return given->data ? (float)tensor_value(given, 0) : 0;
}

/* Whole levels with no grid are ggml's, which multiplies, and rounds its scale last. */
static void set_whole_levels(block_recipe *r, const layer_layout *layout) {
    int32_t half = 1 << (r->bits - 1);
    bool has_min = layout->fields[ROLE_MIN].kind != FIELD_CONSTANT;
    r->lowest = has_min ? 0 : (float)-half;
    r->highest = r->lowest + (float)(2 * half - 1);
    r->divisor = r->highest;
    r->multiplies = r->rounds_scale_last = true;
    r->rounding = ROUND_TIES_UP;
    if (has_min) {
        r->span = SPAN_FROM_MINIMUM;
    } else if (layout->fields[ROLE_CODE].wraps) {
        r->rounding = ROUND_TIES_AWAY;
    } else {
        r->span = SPAN_SIGNED_PEAK;
        r->code_offset = half;
        r->divisor = (float)half;
    }
}

/* A table with a negative zero is a float type's, and so its ties go to even. Any other is searched
 * in order: of its values if it is scaled to 1, and otherwise of its codes. */
static void set_table_rounding(block_recipe *r) {
    if (r->levels == LEVELS_E4M3 || signbit(r->table[TABLE_LEVELS / 2])) {
        return;
    }
    r->multiplies = r->highest == 1;
    r->rounding = r->highest == 1 ? ROUND_TIES_DOWN : ROUND_TIES_TOWARD_ZERO;
}

block_recipe recipe_of_layer(const packed_layer *layer, const qc_call *call) {
    const layer_layout *layout = &layer->layout;
    const layer_dims *dims = &layout->dims;
    const layout_field *scales = &layout->fields[ROLE_SCALE];
    bool is_flat = layout->groups_cross_rows;
    block_recipe r = {
        .values = *qc_input(call, "weight"),
        .rows = is_flat ? 1 : dims->n,
        .columns = is_flat ? dims->n * dims->k : dims->k,
        .block_rows = scales->block_rows,
        .block_columns = scales->block_columns,
        .bits = dims->bits,
        .scale_dtype = scales->kind == FIELD_POWER_OF_TWO ? QC_E8M0 : scales->dtype,
        .exponent_rule = exponent_rule_of(call),
        .least_exponent = scales->addend,
        .has_tensor_scale = layout->fields[ROLE_SUPER_SCALE].kind != FIELD_CONSTANT,
        .given_scale = given_value(call, "given_scale"),
    };
    for (plane_role role = ROLE_CODE; role < ROLE_COUNT; role++) {
        int32_t tensor = packed_layer_tensor_of(layer, role);
        r.outputs[role] = tensor == NO_TENSOR ? NULL : layer->format->tensors[tensor];
    }
    r.scale_dtype = is_float_dtype(r.scale_dtype) && scales->is_whole_tensor
                        ? qc_output(call, r.outputs[ROLE_SCALE])->dtype
                        : r.scale_dtype;
    if (layout->levels == LEVELS_WHOLE) {
        set_whole_levels(&r, layout);
    } else {
        set_float_levels(&r, layout->levels, layout->table);
        set_table_rounding(&r);
    }
    return r;
}

block_recipe recipe_of_x(const activation_facts *facts, const qc_call *call) {
    const activation_scheme *scheme = &facts->scheme;
    tie_rule ties = facts->ties == TIES_EITHER ? scheme->ties : facts->ties;
    block_recipe r = {
        .values = *qc_input(call, "x"),
        .rows = call->m,
        .columns = call->k,
        .block_rows = scheme->extent == EXTENT_TENSOR ? call->m : 1,
        .block_columns = activation_block_length(scheme, call->k),
        .bits = scheme->element == ELEMENT_E2M1 ? NIBBLE_BITS : BYTE_BITS,
        .lowest = activation_has_zeros(scheme) ? 0 : INT8_MIN,
        .highest = activation_largest_level(scheme),
        .scale_dtype = scheme->scale_dtype,
        .exponent_rule = scheme->is_fixed ? exponent_rule_of(call) : EXPONENT_UP,
        .least_exponent = -E8M0_BIAS,
        .rounds_scale_last = scheme->rounds_scale_last,
        .multiplies = scheme->rounds_scale_last || scheme->has_signed_scales,
        .rounding = ties == TIES_AWAY ? ROUND_TIES_AWAY : ROUND_TIES_EVEN,
        .has_tensor_scale = scheme->has_tensor_scale,
        .given_scale = given_value(call, scheme->has_tensor_scale ? "x_tensor_scale" : "x_scales"),
        .given_zero = given_value(call, "x_zeros"),
        .outputs = {[ROLE_CODE] = "x_codes",
                    [ROLE_ZERO] = "x_zeros",
                    [ROLE_SCALE] = "x_scales",
                    [ROLE_SUPER_SCALE] = "x_tensor_scale"},
    };
    if (!is_float_dtype(r.values.dtype)) {
        r.given_scale = 0; /* x is quantized already, and those inputs are its own scales */
    }
    if (activation_is_float(scheme)) {
        set_float_levels(&r, scheme->element == ELEMENT_E4M3 ? LEVELS_E4M3 : LEVELS_TABLE,
                         E2M1_LEVELS);
    } else if (activation_has_zeros(scheme)) {
        r.span = SPAN_WITH_ZERO_POINT;
    } else if (scheme->has_signed_scales) {
        r.span = SPAN_SIGNED_PEAK;
    }
    r.divisor = scheme->divisor;
    return r;
}
